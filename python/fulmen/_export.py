import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fulmen._archive import MAIN_PROGRAM, write_archive
from fulmen._batch import ExampleBatch
from fulmen._check import check, first_difference, leaving_no_trace
from fulmen._error import ExportError
from fulmen._lightning import base_class, metrics_by_batch, run_step, steps_of_lightning_module
from fulmen._optimizer import Optimization, config_text, optimization_of
from fulmen._steps import Loss, Step, parameter_names, steps_of_module
from fulmen._trace import trace


@contextmanager
def _in_mode(model: torch.nn.Module, training: bool) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    # A part that is in eval mode within a model in train mode is meant to be, and stays so.
    if not (training and model.training):
        model.train(training)
    # It runs a whole layer as one operator, which autocast and LoRA cannot see into.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for module, was_training in modes:
            module.training = was_training


def _require_same_at_every_step(model: torch.nn.Module, batch: ExampleBatch) -> None:
    def loss_at(step: int) -> dict[str, torch.Tensor]:
        tensors = {name: tensor.clone() for name, tensor in batch.tensors.items()}
        with leaving_no_trace(model):
            results = run_step(model, "training_step", batch.holding(tensors), [], step)
        return {"loss": results["loss"].detach()}

    first = loss_at(1)
    if any(first_difference(first, loss_at(step)) for step in (2, 99_991)):
        raise ExportError(
            "the loss of training_step depends on batch_idx, global_step or current_epoch, which a "
            "graph holds as constants. Count in a buffer instead."
        )


def _traced(
    model: torch.nn.Module, steps: list[Step], dynamic_shapes: Mapping[str, Any] | None
) -> list[tuple[Step, torch.export.ExportedProgram]]:
    traced = []
    for step in steps:
        try:
            with _in_mode(model, training="train" in step.stages):
                # Run it once as it is, so that its own errors come as they are.
                with leaving_no_trace(model), torch.no_grad():
                    step.run({name: tensor.clone() for name, tensor in step.arguments.items()})
                with leaving_no_trace(model):
                    program = trace(model, step, dynamic_shapes)
                logs = list(step.logs)
                check(model, step, program)
        except Exception:
            if step.is_optional:
                continue
            raise
        step.logs = logs
        traced.append((step, program))
    return traced


def export(
    model: torch.nn.Module,
    example_batch: Any,
    path: str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    names: Sequence[str] | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
) -> None:
    """Writes an archive that fulmen trains with `model: Exported`, and leaves the model as it is.

    For a LightningModule it also writes a config with the optimizer and the schedule, to `path`
    plus ".yaml".

    Args:
        model: An `nn.Module` whose `forward` returns the loss, or a dict with "loss". Or a
            `LightningModule`.
        example_batch: A tensor, or a tuple or a dict of them, as the data loader gives it.
        path: The `.pt2` file to write.
        loss: For a model that returns none. It gets the model's output and the batch's last tensor.
        names: What fulmen's data calls the batch's tensors. By default, a dict's keys. For a tuple
            they are the arguments of `forward`, or "x" and "y" with a LightningModule or `loss`.
        dynamic_shapes: As for `torch.export.export`, by those names. By default every size is free
            that the model leaves free, but of a tensor with four dimensions or more only the first.

    Raises:
        ExportError: The model cannot be traced, or its graph gives another loss or other gradients.
    """
    is_lightning = base_class(model, "LightningModule") is not None
    if is_lightning and loss is not None:
        raise ExportError("a LightningModule has its loss in training_step. Leave loss= out.")
    arguments = parameter_names(model)
    takes_batch_whole = (
        is_lightning
        or loss is not None
        or (
            len(arguments) == 1
            and not isinstance(example_batch, torch.Tensor)
            and len(example_batch) > 1
        )
    )
    batch = ExampleBatch(example_batch, names, ("x", "y") if takes_batch_whole else arguments)
    if unknown := set(dynamic_shapes or ()) - set(batch.tensors):
        raise ExportError(
            f"dynamic_shapes has {sorted(unknown)}. Use the batch's names: {list(batch.tensors)}."
        )

    optimization = Optimization()
    if is_lightning:
        with metrics_by_batch(model):
            traced = _traced(model, steps_of_lightning_module(model, batch), dynamic_shapes)
            with _in_mode(model, training=True):
                _require_same_at_every_step(model, batch)
        optimization = optimization_of(model)
    else:
        traced = _traced(model, steps_of_module(model, batch, loss), dynamic_shapes)

    programs, steps = {}, {}
    for step, program in traced:
        # `torch.export.load` gives the main one, which should be the one for inference.
        name = MAIN_PROGRAM if step is traced[-1][0] else step.stages[0]
        programs[name] = program
        steps.update(dict.fromkeys(step.stages, {"program": name, "logs": step.logs}))
    manifest = {
        "format": 1,
        "logs_itself": is_lightning,
        "steps": steps,
        "groups": optimization.groups,
    }
    write_archive(Path(path), programs, manifest)
    if is_lightning:
        text = config_text(Path(path).name, optimization)
        Path(f"{os.fspath(path)}.yaml").write_text(text, encoding="utf-8")

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fulmen._archive import MAIN_PROGRAM, write_archive
from fulmen._batch import ExampleBatch
from fulmen._check import check
from fulmen._error import ExportError, warn
from fulmen._lightning import steps_of_lightning_module
from fulmen._metrics import metrics_by_batch
from fulmen._optimizer import Optimization, config_text, optimization_of
from fulmen._state import leaving_no_trace
from fulmen._steps import Loss, Step, base_class, parameter_names, steps_of_module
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
    # Its checks branch on the data.
    had_checks = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        torch.distributions.Distribution.set_default_validate_args(had_checks)
        for module, was_training in modes:
            module.training = was_training


def _is_worth_tracing(step: Step, results: dict[str, torch.Tensor]) -> bool:
    if "train" not in step.stages:
        if not results:
            warn(f"{step.description} logs nothing, so fulmen will not run it.")
        return bool(results)
    if not results:
        raise ExportError("the model returns no tensor. Have it return its loss.")
    if not any(
        name in results and results[name].numel() == 1 for name in ("loss", "output", "output.0")
    ):
        warn("the model returns no loss, so only C++ code can train it. Add labels, or pass loss=.")
    return True


def _traced(
    model: torch.nn.Module, steps: list[Step], dynamic_shapes: Mapping[str, Any] | None
) -> list[tuple[Step, torch.export.ExportedProgram]]:
    traced = []
    for step in steps:
        try:
            with _in_mode(model, training="train" in step.stages):
                # Run it once as it is, so that its own errors come as they are.
                with leaving_no_trace(model), torch.no_grad():
                    results = step.run({k: tensor.clone() for k, tensor in step.arguments.items()})
                if not _is_worth_tracing(step, results):
                    continue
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
    if isinstance(loss, torch.nn.Module) and any(each.requires_grad for each in loss.parameters()):
        raise ExportError("loss= has parameters, which would not train. Put it into the model.")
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

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fulmen._batch import ExampleBatch, resized
from fulmen._classes import base_class
from fulmen._config import staged
from fulmen._error import ExportError, Refusals, only_our_messages
from fulmen._graphs import Graphs
from fulmen._host import Host
from fulmen._lightning import METHODS, forward_step, step_of
from fulmen._logs import Logs
from fulmen._module import export_module
from fulmen._optimizer import Optimization
from fulmen._snapshot import Snapshot, forked_random
from fulmen._steps import Loss, Step, parameter_names, set_train_mode, steps_of_module
from fulmen._trainer import callback_sections, own_callbacks


def _with_shapes(steps: list[Step], dynamic_shapes: Mapping[str, Any] | None) -> list[Step]:
    for step in steps:
        step.dynamic_shapes = dynamic_shapes
    return steps


def _export_lightning_module(
    host: Host,
    original: Snapshot,
    batch: ExampleBatch,
    shapes: Mapping[str, Any] | None,
    archive: Path,
    config: Path,
) -> None:
    host.set_up()
    if not host.module.training:
        host.module.train()
    optimization = Optimization(host, None)
    optimization.capture(archive.with_name(f"{archive.name}.schedule.safetensors"))
    optimization.freeze_the_rest()
    own = own_callbacks(host.module) if host.overrides("configure_callbacks") else []
    callbacks = callback_sections(own, host.refusals)

    def steps_for(logs: Logs) -> list[Step]:
        stages = [
            stage for stage, name in METHODS.items() if stage == "train" or host.overrides(name)
        ]
        steps = [step_of(host, logs, stage, batch) for stage in stages]
        return _with_shapes(steps + forward_step(host, batch), shapes)

    sections = {"trainer": {"callbacks": callbacks}} if callbacks else {}
    export_module(host, original, optimization, steps_for, sections, archive, config)


def export(
    model: torch.nn.Module,
    example_batch: Any,
    path: str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    names: Sequence[str] | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
    without: Iterable[str] = (),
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
        without: What you agree to leave behind, by the names that the error gives.

    Raises:
        ExportError: fulmen would train the model otherwise than Python. It lists all the causes.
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
    # Export would take a batch of one for the only size.
    if all(tensor.shape[:1] == (1,) for tensor in batch.tensors.values()):
        batch.tensors = resized(batch.tensors, [0, 0])

    path, refusals = Path(path), Refusals(without)
    with only_our_messages(), forked_random(), staged(path.parent) as work:
        with Snapshot(model) as original:
            if is_lightning:
                host, config = Host(model, None, None, refusals), Path(f"{path}.yaml")
                _export_lightning_module(
                    host, original, batch, dynamic_shapes, work / path.name, config
                )
            else:
                set_train_mode(model)
                graphs = Graphs(model, original, refusals)
                steps = _with_shapes(steps_of_module(model, batch, loss), dynamic_shapes)
                graphs.trace(steps)
                graphs.prove(steps, None)
                graphs.add_for_language_model(packs=loss is None)
                omitted = [name for name in arguments if name not in batch.tensors]
                graphs.write(
                    work / path.name, {"logs_itself": False, "omitted_inputs": omitted}, {}
                )
        refusals.warn_of_unused()

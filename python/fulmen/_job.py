import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fulmen._classes import base_class
from fulmen._config import staged
from fulmen._data import Data, loader_of
from fulmen._error import ExportError, Refusals, only_our_messages
from fulmen._host import Host
from fulmen._lightning import METHODS, forward_step, step_of
from fulmen._logs import Logs
from fulmen._module import export_module
from fulmen._optimizer import Optimization
from fulmen._plan import Plan
from fulmen._snapshot import Snapshot, forked_random
from fulmen._steps import Step
from fulmen._trainer import callbacks_of, refuse_differences, trainer_sections


def _steps(host: Host, data: Data, logs: Logs) -> list[Step]:
    device = host.module.device
    steps = [
        data.fit_step(step_of(host, logs, stage, samples.example), stage, device)
        for stage, samples in data.samples.items()
        if host.overrides(METHODS[stage])
    ]
    if "train" in data.samples and not any("predict" in step.stages for step in steps):
        stage = list(data.samples)[-1]
        example = data.samples[stage].example
        others = forward_step(host, example)
        if host.overrides("predict_step"):
            others = [step_of(host, logs, "predict", example)]
            others[0].is_optional = True
        steps += [data.fit_step(step, stage, device) for step in others]
    return steps


def _export(
    host: Host, loaders: dict[str, Any], original: Snapshot, work: Path, config: Path
) -> None:
    trainer, refusals = host.trainer, host.refusals
    train_loader = functools.cache(lambda: loader_of(host, "train", loaders["train"]))
    host.answers = {
        "train_dataloader": train_loader,
        "world_size": lambda: trainer.num_devices * trainer.num_nodes,
        "num_training_batches": lambda: Plan.of(trainer, train_loader()).batches,
        "estimated_stepping_batches": lambda: Plan.of(
            trainer, train_loader()
        ).estimated_stepping_batches(),
    }
    host.set_up()
    if train_loader() is None:
        raise ExportError("the job has no training data. Pass datamodule= or train_dataloaders=.")
    data = Data(work, host)
    data.add("train", train_loader())
    for stage in ("validation", "test", "predict"):
        is_run = host.overrides(METHODS[stage]) or stage == "predict"
        if is_run and (loader := loader_of(host, stage, loaders[stage])) is not None:
            data.add(stage, loader)
    callbacks = callbacks_of(trainer, host.module)
    sections = trainer_sections(trainer, callbacks, refusals)
    sections["data"] = {"class_path": "TensorData", "init_args": data.options}
    optimization = Optimization(
        host, Plan.of(trainer, train_loader()) if "train" in data.samples else None
    )
    if "train" in data.samples:
        optimization.capture(work / "schedule.safetensors")
    optimization.freeze_the_rest()
    refuse_differences(
        callbacks, host.module, optimization.sections.get("lr_scheduler", {}), refusals
    )
    steps_for = functools.partial(_steps, host, data)
    export_module(host, original, optimization, steps_for, sections, work / "model.pt2", config)


def export_job(
    module: Any,
    folder: str | os.PathLike[str],
    trainer: Any = None,
    datamodule: Any = None,
    without: Iterable[str] = (),
    *,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    test_dataloaders: Any = None,
    predict_dataloaders: Any = None,
) -> None:
    """Writes a folder that `fulmen fit --config FOLDER/config.yaml` trains as `trainer.fit` would.

    The module, the Trainer and the data are left as they are.

    Args:
        module: A `LightningModule`.
        folder: It gets the config, the model, the data and any table of rates.
        trainer: The `Trainer` that you would call `fit` on. By default, one with no arguments.
        datamodule: A `LightningDataModule`; or the training loader, or a list of loaders in
            the order below. By default, the module's own loaders.
        without: What you agree to leave behind, by the names that the error gives.
        train_dataloaders: As for `Trainer.fit`, and so are the loaders after it.

    Raises:
        ExportError: fulmen would train the job otherwise than Lightning. It lists all the causes.
    """
    base = base_class(module, "LightningModule")
    if base is None:
        raise ExportError(
            "export_job takes a LightningModule. For another model, call fulmen.export."
        )
    loaders = dict(
        zip(
            METHODS,
            (train_dataloaders, val_dataloaders, test_dataloaders, predict_dataloaders),
            strict=True,
        )
    )
    if base_class(train_dataloaders, "LightningDataModule"):
        datamodule, loaders["train"] = train_dataloaders, None
    if datamodule is not None and not base_class(datamodule, "LightningDataModule"):
        given = datamodule if isinstance(datamodule, list | tuple) else [datamodule]
        loaders, datamodule = loaders | dict(zip(METHODS, given, strict=False)), None
    refusals = Refusals(without)
    with only_our_messages(), forked_random(), staged(Path(folder)) as work:
        if trainer is None:
            trainer = __import__(base.__module__.partition(".")[0]).Trainer(logger=False)
        with Snapshot(module) as original, Snapshot(datamodule, is_data=True):
            host = Host(module, trainer, datamodule, refusals)
            _export(host, loaders, original, work, Path(folder, "config.yaml"))
        refusals.warn_of_unused()

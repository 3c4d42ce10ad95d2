"""A Lightning Trainer, with its callbacks and loggers, as a config's `trainer` section."""

import datetime
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fulmen._classes import base_class
from fulmen._error import Refusals, warn
from fulmen._groups import plain
from fulmen._hooks import hooks_of

_OPTIONS = {
    "max_epochs": None,
    "min_epochs": None,
    "max_steps": -1,
    "min_steps": None,
    "precision": "32-true",
    "accumulate_grad_batches": 1,
    "gradient_clip_val": None,
    "limit_train_batches": 1.0,
    "limit_val_batches": 1.0,
    "limit_test_batches": 1.0,
    "limit_predict_batches": 1.0,
    "val_check_interval": 1.0,
    "check_val_every_n_epoch": 1,
    "num_sanity_val_steps": 2,
    "log_every_n_steps": 50,
    "overfit_batches": 0.0,
    "num_nodes": 1,
}
#: The arguments of each, which Lightning keeps as `name` or `_name`.
_CALLBACKS = {
    "BackboneFinetuning": "unfreeze_backbone_at_epoch backbone_initial_ratio_lr "
    "backbone_initial_lr should_align train_bn verbose",
    "DeviceStatsMonitor": "cpu_stats",
    "EMAWeightAveraging": "use_buffers update_every_n_steps update_starting_at_step "
    "update_starting_at_epoch",
    "EarlyStopping": "monitor min_delta patience verbose mode strict check_finite "
    "stopping_threshold divergence_threshold check_on_train_epoch_end",
    "GradientAccumulationScheduler": "scheduling",
    "LearningRateMonitor": "logging_interval log_momentum log_weight_decay",
    "ModelCheckpoint": "dirpath filename monitor verbose save_last save_top_k save_on_exception "
    "save_weights_only mode auto_insert_metric_name every_n_train_steps train_time_interval "
    "every_n_epochs save_on_train_epoch_end enable_version_counter",
    "SpikeDetection": "mode warmup atol rtol exclude_batches_path finite_only",
    "StochasticWeightAveraging": "swa_lrs swa_epoch_start annealing_epochs annealing_strategy",
    "Timer": "duration interval verbose",
}
_WITHOUT_EFFECT = ("ProgressBar", "ModelSummary", "OnExceptionCheckpoint", "ThroughputMonitor")


def _is_lightnings(cls: type) -> bool:
    return cls.__module__.startswith(("lightning.", "pytorch_lightning.", "lightning_fabric."))


def _lightnings_base(value: Any) -> type:
    return next(filter(_is_lightnings, type(value).__mro__), object)


def _path(path: Any) -> str:
    """One under the working folder goes under the job's, which may move to another machine."""
    whole = Path(path).resolve()
    return str(whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole)


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.timedelta):
        return {"seconds": value.total_seconds()}
    return str(getattr(value, "value", value)) if isinstance(value, str) else plain(value)


def _arguments(callback: Any, base: type) -> dict[str, Any] | None:
    """None if it was given a function."""
    held, usual = vars(callback), inspect.signature(base).parameters
    found = {
        name: _plain(held.get(name, held.get(f"_{name}")))
        for name in _CALLBACKS[base.__name__].split()
    }
    found = {
        name: value
        for name, value in found.items()
        # fulmen would take the mode from the metric's name.
        if value is not None
        and (name == "mode" or name not in usual or value != usual[name].default)
    }
    for name in {"dirpath", "exclude_batches_path"} & set(found):
        found[name] = _path(found[name])
    match base.__name__:
        case "EarlyStopping" if "min_delta" in found:
            found["min_delta"] = abs(found["min_delta"])
        case "ModelCheckpoint":
            found = {k: v for k, v in found.items() if v != 0 or not k.startswith("every_n")}
            if callback._every_n_epochs == 0 and not {
                "every_n_train_steps",
                "train_time_interval",
            } & set(found):
                found["every_n_epochs"] = 0
            if "save_last" in found:
                found["save_last"] = True
        case "Timer" if "duration" in found:
            found["duration"] = {"seconds": found["duration"]}
        case "SpikeDetection":
            found["window"] = callback.running_mean.window
        case "EMAWeightAveraging":
            # It keeps only a function, whose average of 1 and 0 is the decay.
            found["decay"] = callback._kwargs["avg_fn"](*torch.tensor([1, 0, 1]).double()).item()
        case "StochasticWeightAveraging" if callback._avg_fn is not base.avg_fn:  # type: ignore[attr-defined]
            return None
        case "BackboneFinetuning" if callback.lambda_func is not usual["lambda_func"].default:
            return None
    return found


def _difference(callback: Any, module: Any, schedule: Mapping[str, Any]) -> str | None:
    """Where fulmen's callback of this class would give other numbers."""
    match type(callback).__name__:
        case "BackboneFinetuning":
            if any(base_class(each, "_BatchNorm") for each in module.backbone.modules()):
                return "a backbone with batch norm"
            return "a schedule that goes by steps" if schedule.get("interval") == "step" else None
        case "EMAWeightAveraging" if callback.update_starting_at_step:
            return "the validations before its first update"
        case "StochasticWeightAveraging" if schedule.get("class_path") in (
            "OneCycleLR",
            "CyclicLR",
        ):
            return "a schedule's momentum"
    return None


def refuse_differences(
    callbacks: list[Any], module: Any, schedule: Mapping[str, Any], refusals: Refusals
) -> None:
    for callback in callbacks:
        if what := _difference(callback, module, schedule):
            name = type(callback).__name__
            refusals.add(
                name,
                f"fulmen's {name} treats {what} otherwise than Lightning's. To use it all the "
                "same, leave it behind, and add it to the config.",
            )


def _callback_section(callback: Any, refusals: Refusals) -> dict[str, Any] | None:
    name, base = type(callback).__name__, _lightnings_base(callback)
    if refusals.leaves_out(name):
        return None
    if any(base_class(callback, each) for each in _WITHOUT_EFFECT):
        return None
    if base.__name__ == "Callback":
        if all(hook.only_reports() for hook in hooks_of(callback, base)):
            warn(f"the callback {name} changes no result, and is left out.")
            return None
    elif base.__name__ in _CALLBACKS:
        added = [cls for cls in type(callback).__mro__ if cls not in base.__mro__]
        members = {key for cls in added for key in vars(cls) if not key.startswith("__")}
        if not members and (arguments := _arguments(callback, base)) is not None:
            return {"class_path": base.__name__, "init_args": arguments}
    refusals.add(
        name,
        f"The callback {name} could change a result, and fulmen runs no Python. Use one of "
        "fulmen's own, or write it in C++.",
    )
    return None


def _logger_sections(trainer: Any) -> list[dict[str, Any]]:
    sections = []
    for logger in trainer.loggers:
        name = type(logger).__name__
        if name not in ("CSVLogger", "TensorBoardLogger"):
            warn(f"fulmen has no {name}, and writes the metrics to metrics.csv.")
            continue
        arguments = {}
        if (_path(logger.save_dir), logger.name) != (
            _path(trainer.default_root_dir),
            "lightning_logs",
        ):
            arguments = {"save_dir": _path(logger.save_dir), "name": logger.name}
            if isinstance(logger._version, str):
                arguments["version"] = logger._version
        if arguments or name != "CSVLogger":
            sections.append({"class_path": name, "init_args": arguments})
    return sections


def own_callbacks(module: Any) -> list[Any]:
    own = module.configure_callbacks() or []
    return list(own) if isinstance(own, list | tuple) else [own]


def callbacks_of(trainer: Any, module: Any) -> list[Any]:
    """The module's own take the place of the Trainer's of the same class."""
    own = own_callbacks(module)
    return [each for each in trainer.callbacks if type(each) not in map(type, own)] + own


def callback_sections(callbacks: list[Any], refusals: Refusals) -> list[dict[str, Any]]:
    return [section for each in callbacks if (section := _callback_section(each, refusals))]


def _refuse_other_parts(trainer: Any, refusals: Refusals) -> None:
    for part, known in (
        (trainer.strategy, ("SingleDeviceStrategy", "DDPStrategy")),
        (
            trainer.precision_plugin,
            ("Precision", "MixedPrecision", "HalfPrecision", "DoublePrecision"),
        ),
    ):
        if (name := type(part).__name__) not in known or not _is_lightnings(type(part)):
            refusals.add(
                name, f"fulmen has no {name}. Set trainer.strategy or precision in the config."
            )
    if trainer.reload_dataloaders_every_n_epochs:
        name = "reload_dataloaders_every_n_epochs"
        refusals.add(name, f"The Trainer sets {name}, and fulmen gets the data only once.")


def trainer_sections(trainer: Any, callbacks: list[Any], refusals: Refusals) -> dict[str, Any]:
    """The top of the config. The run always keeps metrics.csv and its last checkpoint."""
    _refuse_other_parts(trainer, refusals)
    section = {name: getattr(trainer, name) for name in _OPTIONS}
    if section["num_sanity_val_steps"] == float("inf"):
        section["num_sanity_val_steps"] = -1
    if seconds := getattr(trainer, "_val_check_time_interval", None):
        section["val_check_interval"] = {"seconds": seconds}
    # 1 is one batch, and 1.0 is all of them.
    section = {
        name: value for name, value in section.items() if repr(value) != repr(_OPTIONS[name])
    }
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm:
        section["gradient_clip_algorithm"] = _plain(trainer.gradient_clip_algorithm)
    section["devices"] = trainer.num_devices
    switches = {
        "fast_dev_run": int(trainer.fast_dev_run),
        "detect_anomaly": trainer._detect_anomaly,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "sync_batchnorm": trainer.strategy._layer_sync is not None
        if hasattr(trainer.strategy, "_layer_sync")
        else False,
        "default_root_dir": _path(trainer.default_root_dir).removeprefix(".")
        and _path(trainer.default_root_dir),
        "logger": _logger_sections(trainer),
        "callbacks": callback_sections(callbacks, refusals),
    }
    section |= {name: value for name, value in switches.items() if value}
    seed = (
        {"seed_everything": int(os.environ["PL_GLOBAL_SEED"])}
        if "PL_GLOBAL_SEED" in os.environ
        else {}
    )
    return {**seed, "trainer": section}

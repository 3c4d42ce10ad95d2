"""What a LightningModule's `configure_optimizers` builds, as a part of a config."""

import inspect
import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.optim import lr_scheduler

from fulmen._error import warn

_OPTIMIZERS = [getattr(torch.optim, name) for name in ("SGD", "Adam", "AdamW", "RMSprop")]
_SCHEDULES = [
    lr_scheduler.ConstantLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
    lr_scheduler.ExponentialLR,
    lr_scheduler.LinearLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.ReduceLROnPlateau,
    lr_scheduler.StepLR,
]
_GROUP_OPTIONS = ("lr", "weight_decay")


class _NotCaptured(Exception):
    pass


@dataclass
class Optimization:
    #: The config's sections `optimizer` and `lr_scheduler`.
    sections: dict[str, Any] = field(default_factory=dict)
    #: Empty for one group of all the parameters.
    groups: list[dict[str, Any]] = field(default_factory=list)
    #: What the sections lack, and why.
    gap: str | None = None


class _Constructions:
    """Records the arguments of optimizers and schedules, which their attributes do not all keep."""

    def __init__(self, patches: ExitStack) -> None:
        self.arguments: dict[int, dict[str, Any]] = {}
        self.groups: dict[int, list[dict[str, Any]]] = {}
        for cls in _OPTIMIZERS + _SCHEDULES:
            patches.enter_context(mock.patch.object(cls, "__init__", self._recording(cls.__init__)))

    def _recording(self, construct: Any) -> Any:
        def record(instance: Any, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(construct).bind(instance, *args, **kwargs).arguments
            self.arguments.setdefault(id(instance), dict(list(given.items())[2:]))
            # Before the schedule changes them.
            if optimizer := given.get("optimizer"):
                self.groups.setdefault(id(optimizer), [*map(dict, optimizer.param_groups)])
            construct(instance, *args, **kwargs)

        return record

    def section(self, instance: Any, classes: list[Any]) -> dict[str, Any]:
        if type(instance) not in classes or id(instance) not in self.arguments:
            raise _NotCaptured(f"fulmen has no {type(instance).__name__}")
        return {"class_path": type(instance).__name__, "init_args": self.arguments[id(instance)]}


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _optimizer_and_schedules(returned: Any) -> tuple[Any, list[Mapping[str, Any]]]:
    parts = _listed(returned)
    shared: Mapping[str, Any] = {}
    if len(parts) == 1 and isinstance(shared := parts[0], Mapping):
        parts = [[shared["optimizer"]], _listed(shared.get("lr_scheduler"))]
    elif not parts or not isinstance(parts[0], list | tuple):
        parts, shared = [parts, []], {}
    optimizers, schedules = parts
    if len(optimizers) != 1:
        raise _NotCaptured(f"configure_optimizers returns {len(optimizers)} optimizers")
    monitor = shared.get("monitor") if isinstance(shared, Mapping) else None
    return optimizers[0], [
        each if isinstance(each, Mapping) else {"scheduler": each, "monitor": monitor}
        for each in schedules
    ]


def _groups(model: torch.nn.Module, groups: list[dict[str, Any]], defaults: Any) -> list[Any]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    listed = []
    for group in groups:
        own = {key: group[key] for key in defaults if group[key] != defaults[key]}
        if others := set(own) - set(_GROUP_OPTIONS):
            raise _NotCaptured(f"a group has its own {', '.join(sorted(others))}")
        listed.append({"parameters": [names[each] for each in group["params"]], **own})
    return [] if listed == [{"parameters": list(names.values())}] else listed


def _capture(model: Any, result: Optimization) -> None:
    with ExitStack() as patches:
        made = _Constructions(patches)
        try:
            returned = model.configure_optimizers()
        except Exception as error:
            raise _NotCaptured(f"configure_optimizers failed ({error})") from error
    optimizer, schedules = _optimizer_and_schedules(returned)
    groups = made.groups.get(id(optimizer), optimizer.param_groups)
    section = made.section(optimizer, _OPTIMIZERS)
    result.groups = _groups(model, groups, optimizer.defaults)
    result.sections["optimizer"] = section
    if not schedules:
        return
    schedule = schedules[0]
    if len(schedules) > 1 or schedule.get("frequency", 1) != 1:
        raise _NotCaptured("fulmen takes one schedule, with a frequency of 1")
    section = made.section(schedule["scheduler"], _SCHEDULES)
    if isinstance(schedule["scheduler"], lr_scheduler.ReduceLROnPlateau):
        section["init_args"]["monitor"] = schedule.get("monitor")
    result.sections["lr_scheduler"] = {**section, "interval": schedule.get("interval", "epoch")}


def optimization_of(model: torch.nn.Module) -> Optimization:
    result = Optimization()
    try:
        _capture(model, result)
    except _NotCaptured as cause:
        lacking = "lr_scheduler" if result.sections else "optimizer or lr_scheduler"
        result.gap = f"This config has no {lacking}, since {cause}. Add your own."
        warn(result.gap.replace("This", "the", 1))
    return result


def config_text(archive_name: str, optimization: Optimization) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else list(value)

    model = {"class_path": "Exported", "init_args": {"path": archive_name.replace("${", r"\${")}}
    lines = ["# Written by fulmen.export, which replaces this file when it runs again."]
    if optimization.gap:
        lines.append(f"# {' '.join(optimization.gap.split())}")
    for name, section in {"model": model, **optimization.sections}.items():
        lines.append(f"{name}:")
        lines += [
            f"  {key}: {json.dumps(value, default=plain, ensure_ascii=False)}"
            for key, value in section.items()
        ]
    return "\n".join(lines) + "\n"

"""A learning-rate schedule as a config's section: by its class, or else as a table."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file
from torch.optim import lr_scheduler

from fulmen._batch import Tensors
from fulmen._groups import base_rate, plain
from fulmen._host import Host
from fulmen._plan import Plan

_CLASSES = (
    lr_scheduler.ConstantLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
    lr_scheduler.CyclicLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.LinearLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.ReduceLROnPlateau,
    lr_scheduler.StepLR,
)
#: The rows of a table for a run whose end is not known, and the most for any.
_USUAL_ROWS = {"epoch": 1_000, "step": 100_000}
_MOST_ROWS = 2_000_000

Schedule = Mapping[str, Any]


@contextmanager
def recording_arguments() -> Iterator[None]:
    """Gives each schedule of a known class `init_args`, which its attributes do not all keep."""

    def recording(construct: Callable[..., None]) -> Callable[..., None]:
        def record(instance: Any, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(construct).bind(instance, *args, **kwargs).arguments
            vars(instance).setdefault("init_args", dict(list(given.items())[2:]))
            construct(instance, *args, **kwargs)

        return record

    with ExitStack() as patches:
        for cls in _CLASSES:
            patches.enter_context(mock.patch.object(cls, "__init__", recording(cls.__init__)))
        yield


def watches_metric(schedule: Schedule) -> bool:
    is_plateau = isinstance(schedule["scheduler"], lr_scheduler.ReduceLROnPlateau)
    return is_plateau or bool(schedule.get("reduce_on_plateau"))


def _frequency(schedule: Schedule) -> int:
    """One that follows a metric has its turn whenever there is a new value."""
    return 1 if watches_metric(schedule) else schedule.get("frequency", 1)


def is_regular(schedules: list[Schedule]) -> bool:
    """Whether all advance together, after every step or after every epoch."""
    kinds = {(each.get("interval", "epoch"), _frequency(each)) for each in schedules}
    return kinds in ({("epoch", 1)}, {("step", 1)})


def interval_of(schedules: list[Schedule]) -> str:
    return schedules[0].get("interval", "epoch") if is_regular(schedules) else "step"


def advances(host: Host, schedules: list[Schedule], plan: Plan | None) -> Iterator[None]:
    """Advances the schedules as Lightning does, and yields after each `interval_of` them."""

    def advance(interval: str, count: int) -> None:
        for each in schedules:
            if each.get("interval", "epoch") == interval and count % _frequency(each) == 0:
                host.module.lr_scheduler_step(
                    each["scheduler"], 1.0 if watches_metric(each) else None
                )

    interval = interval_of(schedules)
    if plan is None:
        for count in range(1, _USUAL_ROWS[interval] + 1):
            position = (
                {"global_step": count} if interval == "step" else {"current_epoch": count - 1}
            )
            host.positions = position
            advance(interval, count)
            yield
        return
    for step, (epoch, batches) in enumerate(plan.steps(), 1):
        host.positions = {"global_step": step, "current_epoch": epoch}
        advance("step", batches)
        if batches == plan.batches:
            advance("epoch", epoch + 1)
        if interval == "step" or batches == plan.batches:
            yield


def _settings(optimizer: Any) -> list[list[float]]:
    groups = optimizer.param_groups
    momentums = [
        group["betas"][0] if "betas" in group else group.get("momentum", 0) for group in groups
    ]
    return [[float(group["lr"]) for group in groups], [float(each) for each in momentums]]


def course_of(optimizer: Any, advancing: Iterator[Any], rows: int = _MOST_ROWS) -> torch.Tensor:
    """[counts, 2, groups]: the rates and momentums at first, and after each advance."""
    course = [_settings(optimizer)]
    try:
        for _ in itertools.islice(advancing, rows):
            course.append(_settings(optimizer))
    except (ValueError, LookupError, ArithmeticError):
        # The schedule ends here. fulmen refuses a longer run.
        pass
    return torch.tensor(course, dtype=torch.float64)


def section_by_class(schedules: list[Schedule]) -> dict[str, Any] | None:
    scheduler = schedules[0]["scheduler"]
    if len(schedules) > 1 or not is_regular(schedules) or type(scheduler) not in _CLASSES:
        return None
    given = vars(scheduler).get("init_args")
    if given is None or given.get("last_epoch", -1) != -1 or any(map(callable, given.values())):
        return None
    arguments = {key: plain(value) for key, value in given.items() if value is not None}
    if watches_metric(schedules[0]):
        # fulmen would go by the metric's name.
        arguments |= {"monitor": schedules[0].get("monitor"), "mode": scheduler.mode}
    interval = interval_of(schedules)
    return {"class_path": type(scheduler).__name__, "interval": interval, "init_args": arguments}


def table_of(optimizer: Any, course: torch.Tensor) -> Tensors:
    """Factors, so that the optimizer's `lr` can still be changed."""
    bases = torch.tensor(
        [base_rate(group) for group in optimizer.param_groups], dtype=torch.float64
    )
    table = {"factors": (course[:, 0] / bases).nan_to_num(0, 0, 0)}
    if not course[:, 1].eq(course[0, 1]).all():
        table["momentum"] = course[:, 1].contiguous()
    return table


def built_schedule(
    optimizer: Any, section: Mapping[str, Any] | None, folder: Path
) -> Iterator[Any]:
    """As fulmen reads the section. Each item is one advance."""
    if section is None:
        return iter(())
    arguments = dict(section["init_args"])
    if section["class_path"] != "TableLR":
        metric = [1.0] if arguments.pop("monitor", None) else []
        scheduler = getattr(lr_scheduler, section["class_path"])(optimizer, **arguments)
        return (scheduler.step(*metric) for _ in itertools.count())
    table = load_file(folder / arguments["path"])
    bases = [group["lr"] for group in optimizer.param_groups]

    def apply(row: int) -> None:
        for index, group in enumerate(optimizer.param_groups):
            group["lr"] = bases[index] * table["factors"][row, index].item()
            if "momentum" in table:
                momentum = table["momentum"][row, index].item()
                is_beta = "betas" in group
                group.update(
                    {"betas": (momentum, group["betas"][1])} if is_beta else {"momentum": momentum}
                )

    apply(0)
    return map(apply, range(1, len(table["factors"])))

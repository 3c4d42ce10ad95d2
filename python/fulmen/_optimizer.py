"""What a LightningModule's `configure_optimizers` builds, as sections of a config."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from fulmen import _groups, _schedule
from fulmen._error import ExportError, summary, warn
from fulmen._host import Host, positions
from fulmen._plan import Plan
from fulmen._proof import Optimize
from fulmen._schedule import Schedule

_ADVANCES_COMPARED = 2000


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _optimizer_and_schedules(returned: Any) -> tuple[Any, list[Schedule]]:
    parts = _listed(returned)
    shared: Mapping[str, Any] = {}
    if len(parts) == 1 and isinstance(parts[0], Mapping):
        shared = parts[0]
        parts = [[shared["optimizer"]], _listed(shared.get("lr_scheduler"))]
    elif not parts or not isinstance(parts[0], list | tuple):
        parts = [parts, []]
    optimizers, schedules = parts
    if len(optimizers) != 1:
        raise ExportError(f"it returns {len(optimizers)} optimizers. Return one")
    return optimizers[0], [
        each if isinstance(each, Mapping) else {"scheduler": each, "monitor": shared.get("monitor")}
        for each in _listed(schedules)
    ]


class Optimization:
    def __init__(self, host: Host, plan: Plan | None) -> None:
        self.host, self.plan = host, plan
        #: The config's `optimizer` and `lr_scheduler`, as far as they come across.
        self.sections: dict[str, Any] = {}
        #: For a config whose optimizer lists no groups. Empty for one of all the parameters.
        self.groups: list[dict[str, Any]] = []

    def _configured(self) -> tuple[Any, list[Schedule]]:
        self.host.stage, self.host.positions = "train", positions(0)
        with _schedule.recording_arguments():
            optimizer, schedules = _optimizer_and_schedules(self.host.module.configure_optimizers())
        leaves_out = self.host.refusals.leaves_out
        if left := [each for each in schedules if leaves_out(type(each["scheduler"]).__name__)]:
            for group in optimizer.param_groups:
                group["lr"] = _groups.base_rate(group)
        return optimizer, [each for each in schedules if each not in left]

    def original(self) -> tuple[torch.optim.Optimizer, Iterator[Any]]:
        optimizer, schedules = self._configured()
        return optimizer, _schedule.advances(
            self.host, schedules, self.plan
        ) if schedules else iter(())

    def written(self, sections: Mapping[str, Any], folder: Path) -> Optimize:
        def build() -> tuple[torch.optim.Optimizer, Iterator[Any]]:
            optimizer = _groups.built_optimizer(self.host.module, sections["optimizer"])
            return optimizer, _schedule.built_schedule(
                optimizer, sections.get("lr_scheduler"), folder
            )

        return build

    def _has_same_course(self, sections: Mapping[str, Any], folder: Path) -> bool:
        ours = _schedule.course_of(*self.original(), _ADVANCES_COMPARED)
        theirs = _schedule.course_of(*self.written(sections, folder)(), len(ours) - 1)
        return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-9, atol=0)

    def _sees_each_validation(self, plateau: Schedule) -> bool:
        """fulmen's looks at each value once, and Lightning's every `frequency` epochs."""
        every = getattr(self.host.trainer, "check_val_every_n_epoch", 1) or 1
        return plateau.get("frequency", 1) == every

    def _capture_schedule(self, schedules: list[Schedule], table: Path) -> None:
        name = type(schedules[-1]["scheduler"]).__name__
        section = _schedule.section_by_class(schedules)
        watches_metric = any(map(_schedule.watches_metric, schedules))
        if section and (
            self._sees_each_validation(schedules[0])
            if watches_metric
            else self._has_same_course({**self.sections, "lr_scheduler": section}, table.parent)
        ):
            self.sections["lr_scheduler"] = section
            return
        if watches_metric:
            problem = (
                "follows a metric. Only a lone ReduceLROnPlateau can, whose frequency is the "
                "Trainer's check_val_every_n_epoch."
            )
        elif self.plan is None and not _schedule.is_regular(schedules):
            problem = (
                "depends on the length of an epoch. Call fulmen.export_job, which takes the data."
            )
        else:
            optimizer, advancing = self.original()
            save_file(
                _schedule.table_of(optimizer, _schedule.course_of(optimizer, advancing)), table
            )
            interval = _schedule.interval_of(schedules)
            section = {
                "class_path": "TableLR",
                "interval": interval,
                "init_args": {"path": table.name},
            }
            self.sections["lr_scheduler"] = section
            if self._has_same_course(self.sections, table.parent):
                return
            problem = "gives other rates each time, or the optimizer's own rate is 0."
        self.host.refusals.add(name, f"The schedule {name} {problem}")

    def capture(self, table: Path) -> None:
        """`table` is the file for a schedule that fulmen has no class for."""
        if not self.host.overrides("configure_optimizers"):
            return
        module, refusals = self.host.module, self.host.refusals
        try:
            optimizer, schedules = self._configured()
            members = _groups.names_of_groups(module, optimizer)
            if section := _groups.optimizer_section(module, optimizer):
                self.sections["optimizer"] = section
                if schedules:
                    self._capture_schedule(schedules, table)
        except ExportError as error:
            refusals.add("configure_optimizers", f"In configure_optimizers, {summary(error)}.")
            return
        if section is None:
            name = type(optimizer).__name__
            refusals.add(
                name,
                f"fulmen has no {name}. Use SGD, Adam, AdamW, RMSprop, Adagrad or Muon; if "
                "you leave it behind, add one of those to the config.",
            )
            return
        if any("name" in each for each in (*optimizer.param_groups, *schedules)):
            warn("fulmen logs a rate under its optimizer's name and its group's number.")
        entries = section.get("groups", [{}])
        self.groups = [
            {"parameters": names, **{key: own[key] for key in ("lr", "weight_decay") if key in own}}
            for names, own in zip(members, entries, strict=True)
        ]

    def freeze_the_rest(self) -> None:
        """The config has one group for all that the others do not name, so this must not train."""
        trained = {name for group in self.groups for name in group["parameters"]}
        for name, parameter in self.host.module.named_parameters():
            if self.groups and name not in trained:
                parameter.requires_grad_(False)

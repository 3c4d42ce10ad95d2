"""Checks that what callbacks and the schedule watch is logged, and is read as in Lightning."""

from typing import Any

from fulmen._error import Refusals
from fulmen._steps import Step


def _names_logged(steps: list[Step], stage: str) -> set[str]:
    names = {log["name"] for step in steps if stage in step.stages for log in step.logs}
    return {name + end for name in names for end in ("", "_step", "_epoch")}


def refuse_monitors(sections: dict[str, Any], steps: list[Step], refusals: Refusals) -> None:
    trainer = sections.get("trainer", {})
    in_training, in_validation = _names_logged(steps, "train"), _names_logged(steps, "validation")
    is_sparse = trainer.get("check_val_every_n_epoch") not in (1, None)
    for section in [*trainer.get("callbacks", ()), sections.get("lr_scheduler", {})]:
        name, arguments = section.get("class_path"), section.get("init_args", {})
        monitor = arguments.get("monitor")
        if monitor in (None, "step", "epoch", *in_training) or monitor.startswith("lr-"):
            continue
        if monitor not in in_validation:
            refusals.add(
                name, f"{name} watches '{monitor}', which fulmen would not log. Log it in a step."
            )
        elif is_sparse and arguments.get("check_on_train_epoch_end"):
            refusals.add(
                name,
                f"{name} would count an old '{monitor}' again in epochs without a validation, and "
                "fulmen counts each once. Leave check_on_train_epoch_end out.",
            )

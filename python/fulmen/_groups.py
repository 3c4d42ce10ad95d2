"""An optimizer and its parameter groups, as a config's section and back."""

import inspect
import re
from fnmatch import fnmatchcase
from typing import Any

import torch

from fulmen._error import ExportError

_CLASSES = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Muon")
_WITHOUT_EFFECT = ("foreach", "fused", "capturable", "differentiable")


def plain(value: Any) -> Any:
    """As YAML can hold it."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [plain(each) for each in value] if isinstance(value, list | tuple | range) else value


def base_rate(group: dict[str, Any]) -> float:
    """A schedule has moved `lr` by now."""
    return float(group.get("initial_lr", group["lr"]))


def _usual_options(cls: type) -> dict[str, Any]:
    parameters = list(inspect.signature(cls).parameters.values())[1:]
    return {
        each.name: plain(each.default) for each in parameters if each.name not in _WITHOUT_EFFECT
    }


def options_of_groups(optimizer: Any) -> list[dict[str, Any]]:
    keys = _usual_options(type(optimizer))
    return [
        {key: plain(group[key]) for key in keys} | {"lr": base_rate(group)}
        for group in optimizer.param_groups
    ]


def _patterns(names: list[str], others: list[str]) -> list[str]:
    """Few patterns that match these names, and none of the others."""
    patterns: list[str] = []
    for name in names:
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            continue
        exact = re.sub(r"([*?[])", r"[\1]", name)
        parts = exact.split(".")
        starts = [".".join([*parts[:count], "*"]) for count in range(1, len(parts))]
        ends = [".".join(["*", *parts[count:]]) for count in range(len(parts) - 1, 0, -1)]
        fitting = [
            each for each in starts + ends if not any(fnmatchcase(other, each) for other in others)
        ]
        counts = {each: sum(fnmatchcase(own, each) for own in names) for each in [exact, *fitting]}
        patterns.append(max(counts, key=counts.__getitem__))
    return patterns


def names_of_groups(model: torch.nn.Module, optimizer: Any) -> list[list[str]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    if any(each not in names for group in optimizer.param_groups for each in group["params"]):
        raise ExportError(
            "the optimizer has a tensor that is no parameter of the module. Register it."
        )
    return [[names[each] for each in group["params"]] for group in optimizer.param_groups]


def optimizer_section(model: torch.nn.Module, optimizer: Any) -> dict[str, Any] | None:
    """None if fulmen lacks the class."""
    name = type(optimizer).__name__
    if name not in _CLASSES or type(optimizer) is not getattr(torch.optim, name):
        return None
    usual, groups = _usual_options(type(optimizer)), options_of_groups(optimizer)
    # Some group must follow each option, or to change it would have no effect.
    shared = {}
    for key in usual:
        values = [group[key] for group in groups]
        given = plain(optimizer.defaults[key])
        shared[key] = (
            max(values) if key == "weight_decay" else given if given in values else values[0]
        )
    arguments = {key: value for key, value in shared.items() if key == "lr" or value != usual[key]}
    section: dict[str, Any] = {"class_path": name, "init_args": arguments}
    if len(groups) == 1:
        return section
    members = names_of_groups(model, optimizer)
    everyone = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    patterns = [_patterns(names, sorted(set(everyone) - set(names))) for names in members]
    # The group that is hardest to name has all the rest.
    rest = max(patterns, key=len)
    section["groups"] = [
        ({} if own is rest else {"parameters": own})
        | {key: value for key, value in group.items() if value != shared[key]}
        for own, group in zip(patterns, groups, strict=True)
    ]
    return section


def built_optimizer(model: torch.nn.Module, section: dict[str, Any]) -> torch.optim.Optimizer:
    """As fulmen reads the section."""
    left = dict(model.named_parameters())
    groups = [dict(entry) for entry in section.get("groups", [{}])]
    for group in sorted(groups, key=lambda group: "parameters" not in group):
        patterns = group.pop("parameters", ["*"])
        names = [name for name in left if any(fnmatchcase(name, each) for each in patterns)]
        group["params"] = [each for each in map(left.pop, names) if each.requires_grad]
    return getattr(torch.optim, section["class_path"])(groups, **section["init_args"])

"""Tells the hooks that only report from those that could change a result.

A run shows only what a hook does this once, so its code is read instead.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

_HARMLESS_NAMES = frozenset(
    "callback_metrics current_epoch float format get global_step is_global_zero item items keys "
    "len logged_metrics print round sanity_checking str super trainer values".split()
)
_METRIC_NAMES = frozenset({"log", "log_dict", "reset"})
_WRITES = (
    "STORE_ATTR",
    "STORE_SUBSCR",
    "STORE_SLICE",
    "STORE_GLOBAL",
    "DELETE",
    "INPLACE",
    "RAISE",
)
_OTHER_HOOKS = (
    "backward",
    "configure_gradient_clipping",
    "optimizer_step",
    "optimizer_zero_grad",
    "setup",
)
#: These are carried in another way, or concern only Lightning's own files and ending.
_NOT_OF_THE_FIT = (
    "on_after_batch_transfer",
    "on_before_batch_transfer",
    "on_exception",
    "on_load_checkpoint",
    "on_save_checkpoint",
)


def _parts(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _parts(constant)


class Hook:
    def __init__(self, owner: Any, base: type, name: str) -> None:
        """It stands for all that the owner's classes have added to `base` under this name."""
        self.name = name
        scopes = [
            vars(owner),
            *(vars(cls) for cls in type(owner).__mro__ if cls not in base.__mro__),
        ]
        self.functions = [inspect.unwrap(scope[name]) for scope in scopes if name in scope]
        self._codes = [each.__code__ for each in self.functions if inspect.isfunction(each)]
        parts = [part for code in self._codes for part in _parts(code)]
        self.names = {each for part in parts for each in part.co_names} - {name}
        self._instructions = [each for part in parts for each in dis.get_instructions(part)]

    @property
    def handles_metrics(self) -> bool:
        return bool(self.names & _METRIC_NAMES)

    def only_reports(self, more_names: frozenset[str] = frozenset()) -> bool:
        """Whether it prints at most, or else uses `more_names` in the same way each time."""
        if len(self._codes) < len(self.functions) or self.names - _HARMLESS_NAMES - more_names:
            return False
        if any(set(code.co_freevars) - {"__class__"} for code in self._codes):
            return False
        for each in self._instructions:
            is_in_place = each.opname == "BINARY_OP" and each.argrepr.endswith("=")
            # This hook's result can end the epoch.
            may_not_branch = self.handles_metrics or self.name == "on_train_batch_start"
            if (
                each.opname.startswith(_WRITES)
                or is_in_place
                or (may_not_branch and "IF_" in each.opname)
            ):
                return False
        return True

    def only_handles_metrics(self, metric_names: set[str]) -> bool:
        return self.only_reports(_METRIC_NAMES | {"compute", "clear"} | metric_names)


def hooks_of(owner: Any, base: type, also: tuple[str, ...] = ()) -> list[Hook]:
    """Those that the owner overrides."""
    names = [name for name in dir(base) if name.startswith("on_") or name in _OTHER_HOOKS + also]
    hooks = (Hook(owner, base, name) for name in names if name not in _NOT_OF_THE_FIT)
    return [hook for hook in hooks if hook.functions]

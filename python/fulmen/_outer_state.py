"""Finds the state that the user's functions keep outside the model: in globals and closures."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from fulmen._error import is_users


def _numbers_in(container: Any) -> dict[Any, Any]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return {key: value for key, value in items if isinstance(value, int | float)}


@contextmanager
def watching_outer_state() -> Iterator[set[str]]:
    """At its end, the set has the names of the variables that the code has counted in."""
    names: set[str] = set()
    seen: set[CodeType] = set()
    containers: dict[str, tuple[Any, dict[Any, Any]]] = {}

    def look(frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if event != "call" or code in seen:
            return
        seen.add(code)
        if not is_users(code.co_filename) or "<" in code.co_name.replace("<lambda>", ""):
            return
        # What a function shares with one that has run in this step lasts only for this step.
        is_inner = any(code in each.co_consts for each in seen)
        for each in dis.get_instructions(code):
            name, is_free = each.argval, each.opname.endswith("_DEREF") and not is_inner
            if not each.opname.endswith("_GLOBAL") and not (is_free and name in code.co_freevars):
                continue
            value = (frame.f_locals if is_free else frame.f_globals).get(name)
            is_iterator = hasattr(type(value), "__next__") and not hasattr(value, "write")
            if each.opname.startswith("STORE") or is_iterator:
                names.add(name)
            elif isinstance(value, dict | list):
                containers.setdefault(name, (value, _numbers_in(value)))

    before = sys.getprofile()
    sys.setprofile(look)
    try:
        yield names
    finally:
        sys.setprofile(before)
    for name, (container, numbers) in containers.items():
        now = _numbers_in(container)
        if any(now.get(key, number) is not number for key, number in numbers.items()):
            names.add(name)

"""Knows classes by name, so that neither Lightning nor torchmetrics has to be installed."""

import inspect
import sys
from typing import Any

from fulmen._error import is_users


def base_class(value: object, name: str) -> Any:
    return next((base for base in type(value).__mro__[::-1] if base.__name__ == name), None)


def is_users_class(cls: type) -> bool:
    if cls.__module__ in sys.builtin_module_names:
        return False
    return is_users(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")


def overrides(value: object, base: type, name: str) -> bool:
    return inspect.getattr_static(value, name, None) is not inspect.getattr_static(base, name, None)

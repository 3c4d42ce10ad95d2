"""Stands in for a value, to find out whether code reads it."""

from typing import Any, NoReturn

_USES = (
    "bool int float index hash len iter contains call format str array neg abs round "
    "eq ne lt le gt ge"
).split()
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_WRITES = ("append", "extend", "add", "update", "clear")


class Read(BaseException):
    """Not an Exception, so that the user's code does not swallow it."""


class Spy:
    """Any use raises Read. If it stands for a container, code may still add to it."""

    __slots__ = ("_container", "spied_name")

    def __init__(self, name: str, container: Any = None) -> None:
        self.spied_name, self._container = name, container

    def _read(self, *_: Any, **__: Any) -> NoReturn:
        raise Read(self.spied_name)

    def __getattr__(self, name: str) -> Any:
        if name in _WRITES and isinstance(self._container, list | dict | set):
            return lambda *_, **__: None
        self._read()

    def __getitem__(self, key: Any) -> "Spy":
        if not isinstance(self._container, dict):
            self._read()
        return Spy(self.spied_name, self._container[key])

    def __setitem__(self, *_: Any) -> None:
        pass


for _name in _USES + _OPERATORS + [f"r{each}" for each in _OPERATORS]:
    setattr(Spy, f"__{_name}__", Spy._read)

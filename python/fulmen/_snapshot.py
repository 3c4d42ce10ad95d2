"""Runs the user's code without changing the user's objects, and tells what it tried to change."""

import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch

from fulmen._classes import base_class

_OPAQUE = ("Trainer", "DataLoader", "Logger", "NonCallableMock", "PreTrainedTokenizerBase")
_REGISTERS = ("_parameters", "_buffers")
_LONGEST_LIST_OF_DATA = 1000
_MOST_BYTES_OF_DATA = 1 << 28


@dataclass(frozen=True)
class Attribute:
    #: From the root, as in "encoder.hidden".
    path: str
    name: str = field(compare=False)
    owner: Any = field(compare=False)


def _random_state(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """The functions that get and set it, if the value is a generator."""
    if value is random or type(value) is random.Random:
        return value.getstate, value.setstate
    if value is numpy.random or isinstance(value, numpy.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, numpy.random.Generator):
        bits = value.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    if value is torch.default_generator or type(value) is torch.Generator:
        return lambda: value.get_state().numpy(), lambda state: value.set_state(torch.tensor(state))
    return None


class RandomState:
    def __init__(self, generator: Any) -> None:
        functions = _random_state(generator)
        assert functions is not None
        self._get, self._set = functions
        self._saved = self._get()

    def has_moved(self) -> bool:
        return pickle.dumps(self._get()) != pickle.dumps(self._saved)

    def restore(self) -> None:
        self._set(self._saved)


def python_random_states() -> dict[str, RandomState]:
    return {"random": RandomState(random), "numpy.random": RandomState(numpy.random)}


@contextmanager
def forked_random(seed: int | None = None) -> Iterator[None]:
    """With a seed, Python's own numbers are the same whatever it is, as they are in a graph."""
    states = python_random_states()
    try:
        with torch.random.fork_rng():
            if seed is not None:
                torch.manual_seed(seed)
                random.seed(0)
                numpy.random.seed(0)
            yield
    finally:
        for state in states.values():
            state.restore()


def same_values(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype or one.device != other.device:
        return False
    return one.equal(other) or torch.allclose(one, other, 0, 0, equal_nan=True)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) in (int, float, str) and one == other)


class _Tensor:
    def __init__(self, tensor: torch.Tensor, earlier: "_Tensor | None") -> None:
        self.tensor, self.data, self.requires_grad = tensor, tensor.data, tensor.requires_grad
        self.grad = tensor.grad if tensor.is_leaf else None
        is_as_before = earlier is not None and same_values(earlier.values, self.data)
        self.values: torch.Tensor = (
            earlier.values if earlier and is_as_before else self.data.clone()
        )

    def is_replaced(self) -> bool:
        return self.tensor.data_ptr() != self.data.data_ptr()

    def restore(self) -> None:
        if not same_values(self.data, self.values):
            self.data.copy_(self.values)
        if self.is_replaced():
            self.tensor.data = self.data
        if self.tensor.is_leaf:
            self.tensor.requires_grad_(self.requires_grad).grad = self.grad


class Snapshot:
    """Of all that an object holds: attributes, containers, tensors and random generators."""

    def __init__(self, root: Any, earlier: "Snapshot | None" = None, is_data: bool = False) -> None:
        """It shares the copies that `earlier` has. Of data, it leaves out what is large."""
        self._earlier = earlier._tensors if earlier else {}
        self._is_data, self._room = is_data, _MOST_BYTES_OF_DATA
        self._objects: dict[int, tuple[str, Any, dict[str, Any]]] = {}
        self._containers: dict[int, tuple[Attribute, Any, list[Any]]] = {}
        self._tensors: dict[int, tuple[Attribute, _Tensor]] = {}
        self._arrays: dict[int, tuple[Attribute, numpy.ndarray, numpy.ndarray]] = {}
        self._generators: dict[int, tuple[Attribute, RandomState]] = {}
        self._visit(root, Attribute("", "", None))

    def _visit(self, value: Any, at: Attribute) -> None:
        key = id(value)
        if key in self._objects or key in self._containers or key in self._tensors:
            return
        if isinstance(value, type | FunctionType | ModuleType | str | int | float):
            return
        if isinstance(value, torch.Tensor):
            has_values = not torch.nn.parameter.is_lazy(value) and not value.is_meta
            if has_values and value.layout == torch.strided and self._has_room(value):
                earlier = self._earlier[key][1] if key in self._earlier else None
                self._tensors[key] = at, _Tensor(value, earlier)
        elif isinstance(value, numpy.ndarray):
            if value.flags.writeable and self._has_room(value):
                self._arrays[key] = at, value, value.copy()
        elif _random_state(value):
            self._generators[key] = at, RandomState(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._visit_container(value, at)
        elif type(value).__dictoffset__ and not any(base_class(value, name) for name in _OPAQUE):
            self._visit_object(value, at)

    def _has_room(self, values: Any) -> bool:
        self._room -= values.nbytes if self._is_data else 0
        return not self._is_data or self._room >= 0

    def _visit_container(self, container: Any, at: Attribute) -> None:
        if self._is_data and len(container) > _LONGEST_LIST_OF_DATA:
            return
        self._containers[id(container)] = at, container, self._items_of(container)
        if at.name in ("_modules", *_REGISTERS) and container is vars(at.owner)[at.name]:
            for name, value in container.items():
                self._visit(
                    value, Attribute(at.path.removesuffix(at.name) + name, at.name, at.owner)
                )
        else:
            for value in list(container.values() if isinstance(container, dict) else container):
                self._visit(value, at)

    def _visit_object(self, owner: Any, at: Attribute) -> None:
        prefix = at.path and at.path + "."
        self._objects[id(owner)] = prefix, owner, dict(vars(owner))
        if not self._is_data and isinstance(owner, torch.utils.data.Dataset):
            return
        for name, value in list(vars(owner).items()):
            self._visit(value, Attribute(f"{prefix}{name}", name, owner))

    @staticmethod
    def _items_of(container: Any) -> list[Any]:
        if isinstance(container, dict):
            return [each for item in dict.items(container) for each in item]
        return list(container)

    def _differs(self, container: Any, items: list[Any]) -> bool:
        now = self._items_of(container)
        return len(now) != len(items) or not all(map(_is_same, now, items))

    def objects(self) -> dict[str, Any]:
        return {prefix[:-1]: owner for prefix, owner, _ in self._objects.values()}

    def changed_attributes(self) -> list[Attribute]:
        """Those that are no parameter or buffer, and now hold something else."""
        changed = [
            Attribute(f"{prefix}{name}", name, owner)
            for prefix, owner, saved in self._objects.values()
            for name, value in vars(owner).items()
            if name not in saved or not _is_same(value, saved[name])
        ]
        changed += [at for at, now, items in self._containers.values() if self._differs(now, items)]
        changed += [
            at
            for at, saved in self._tensors.values()
            if not same_values(saved.tensor, saved.values)
        ]
        changed += [at for at, now, old in self._arrays.values() if now.tobytes() != old.tobytes()]
        return [at for at in changed + self.used_generators() if at.name not in _REGISTERS]

    def earlier_value(self, at: Attribute) -> Any:
        return self._objects[id(at.owner)][2].get(at.name) if at.owner is not None else None

    def used_generators(self) -> list[Attribute]:
        return [at for at, state in self._generators.values() if state.has_moved()]

    def replaced_tensors(self) -> list[Attribute]:
        """Parameters and buffers whose `data` has been assigned to."""
        tensors = self._tensors.values()
        return [at for at, saved in tensors if at.name in _REGISTERS and saved.is_replaced()]

    def restore(self, with_weights: bool = True) -> None:
        for _, owner, saved in self._objects.values():
            for name in set(vars(owner)) - set(saved):
                del vars(owner)[name]
            vars(owner).update(saved)
        for at, container, items in self._containers.values():
            if self._differs(container, items) and (with_weights or at.name not in _REGISTERS):
                container.clear()
                if isinstance(container, dict):
                    container.update(dict(zip(items[::2], items[1::2], strict=True)))
                else:
                    (container.update if isinstance(container, set) else container.extend)(items)
        for at, tensor in self._tensors.values():
            if with_weights or at.name not in _REGISTERS:
                tensor.restore()
        for _, array, values in self._arrays.values():
            array[...] = values
        for _, state in self._generators.values():
            state.restore()

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

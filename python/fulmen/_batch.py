"""An example batch as fulmen has it, which is tensors by name, and as the model wants it."""

import copy
import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fulmen._error import ExportError

Tensors = dict[str, torch.Tensor]
Path = tuple[str | int, ...]


def _branches(tree: Any) -> list[tuple[Any, Any]]:
    """Empty for a list without tensors, such as a batch's texts, which counts as one leaf."""
    if isinstance(tree, Mapping):
        return list(tree.items())
    items = tree if isinstance(tree, list | tuple) else ()
    if any(isinstance(each, torch.Tensor) or _branches(each) for each in items):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    return []


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not (branches := _branches(tree)):
        yield path, tree
    for key, value in branches:
        yield from leaves(value, (*path, key))


def tensors_in(tree: Any) -> dict[Path, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)}


def _with_leaves(tree: Any, leaf_at: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    items = {key: _with_leaves(value, leaf_at, (*path, key)) for key, value in _branches(tree)}
    if not items:
        return leaf_at(path, tree)
    if isinstance(tree, Mapping):
        mapping: Any = copy.copy(tree)
        for key, value in items.items():
            mapping[key] = value
        return mapping
    return type(tree)(*items.values()) if hasattr(tree, "_fields") else type(tree)(items.values())


def _default_names(paths: list[Path], by_place: Sequence[str]) -> list[str]:
    places = dict(enumerate(by_place))
    names: list[str] = []
    for place, path in enumerate(paths):
        name = path[-1] if path and isinstance(path[-1], str) else places.get(place, f"x{place}")
        name = re.sub(r"\W|^(?=\d)", "_", name)
        names.append(f"{name}_{place}" if name in names or keyword.iskeyword(name) else name)
    return names


class ExampleBatch:
    def __init__(self, batch: Any, names: Sequence[str] | None, by_place: Sequence[str]) -> None:
        """`by_place` names the tensors of a tuple."""
        found = tensors_in(batch)
        if not found:
            raise ExportError(
                f"the batch, a {type(batch).__name__}, holds no tensor. Make it a tensor, or a "
                "tuple or a dict of tensors."
            )
        names = _default_names(list(found), by_place) if names is None else names
        if len(set(names)) != len(found) or len(names) != len(found):
            raise ExportError(
                f"the batch has {len(found)} tensors, and the names are {list(names)}. Pass "
                "names= with a different name for each."
            )
        self.names = dict(zip(found, names, strict=True))
        # Copies, since export takes one tensor under two names for one. Files hold them contiguous.
        self.tensors = {
            self.names[path]: tensor.detach().clone(memory_format=torch.contiguous_format)
            for path, tensor in found.items()
        }
        #: The data that is in no tensor. A switch or a word is taken for a setting.
        self.others = {
            self._name_of(path): leaf
            for path, leaf in leaves(batch)
            if not isinstance(leaf, torch.Tensor | bool | str | None)
        }
        #: Where the model wants the first dimensions of a tensor, if not first.
        self.layouts: dict[str, tuple[int, ...]] = {}
        self._batch = batch

    @staticmethod
    def _name_of(path: Path) -> str:
        return path[-1] if isinstance(path[-1], str) else f"batch[{path[-1]}]"

    def holding(self, tensors: Tensors, others: Mapping[str, Any]) -> Any:
        """The batch as it was given, with these values in the place of its own."""

        def leaf_at(path: Path, leaf: Any) -> Any:
            if path not in self.names:
                return others[name] if (name := self._name_of(path)) in self.others else leaf
            tensor = tensors[self.names[path]]
            if layout := self.layouts.get(self.names[path]):
                return tensor.movedim(tuple(range(len(layout))), layout).contiguous()
            return tensor

        return _with_leaves(self._batch, leaf_at)


def resized(tensors: Tensors, places: Sequence[int], dim: int = 0) -> Tensors:
    """Takes these places along `dim`, of each tensor that is as long there as the first."""
    size = next((each.size(dim) for each in tensors.values() if each.dim() > dim), 0)
    return {
        name: each.index_select(dim, torch.tensor(places, device=each.device) % size)
        if size and each.dim() > dim and each.size(dim) == size
        else each
        for name, each in tensors.items()
    }


def named_results(result: Any) -> Tensors:
    """The tensors in what a model returns, under the names that a plain archive would give them."""
    return {
        ".".join(map(str, path if path and isinstance(path[0], str) else ("output", *path))): leaf
        for path, leaf in tensors_in(result).items()
    }

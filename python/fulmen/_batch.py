"""An example batch as fulmen has it, which is tensors by name, and as the model wants it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fulmen._error import ExportError, warn

Tensors = dict[str, torch.Tensor]
Path = tuple[str | int, ...]


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, Mapping):
        items = list(tree.items())
    elif isinstance(tree, list | tuple):
        items = list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    else:
        yield path, tree
        return
    for key, value in items:
        yield from leaves(value, (*path, key))


def _with_tensors(tree: Any, next_tensor: Callable[[], torch.Tensor]) -> Any:
    if isinstance(tree, Mapping):
        mapping: Any = copy.copy(tree)
        for key, value in tree.items():
            mapping[key] = _with_tensors(value, next_tensor)
        return mapping
    if isinstance(tree, list | tuple):
        items = [_with_tensors(item, next_tensor) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return next_tensor() if isinstance(tree, torch.Tensor) else tree


class ExampleBatch:
    def __init__(self, batch: Any, names: Sequence[str] | None, by_place: Sequence[str]) -> None:
        """`by_place` names the tensors of a tuple."""
        found = {path: leaf for path, leaf in leaves(batch) if isinstance(leaf, torch.Tensor)}
        if not found:
            raise ExportError(
                f"the example batch, a {type(batch).__name__}, holds no tensor. Pass a tensor, or "
                "a tuple or a dict of tensors."
            )
        numbers = {str(path[0]) for path, leaf in leaves(batch) if type(leaf) in (int, float)}
        if numbers:
            warn(f"the numbers at {sorted(numbers)} in the batch become constants. Pass tensors.")
        if names is None:
            places = dict(enumerate(by_place))
            names = [
                path[-1] if path and isinstance(path[-1], str) else places.get(place, f"x{place}")
                for place, path in enumerate(found)
            ]
        if len(set(names)) != len(found) or len(names) != len(found):
            raise ExportError(
                f"the batch has {len(found)} tensors, and the names are {list(names)}. Pass "
                "names= with a different name for each."
            )
        # Export would take a batch of one as the only size, and one tensor under two names as one.
        repeats = 2 if all(tensor.shape[:1] == (1,) for tensor in found.values()) else 1
        self.tensors = {
            name: (torch.cat([tensor] * repeats) if tensor.dim() else tensor.clone()).detach()
            for name, tensor in zip(names, found.values(), strict=True)
        }
        self._batch = batch

    def holding(self, tensors: Tensors) -> Any:
        """The batch as it was given, with these tensors in the place of its own."""
        ordered = (tensors[name] for name in self.tensors)
        return _with_tensors(self._batch, lambda: next(ordered))


def named_results(result: Any) -> Tensors:
    """The tensors in what a model returns, under the names that a plain archive would give them."""
    return {
        ".".join(map(str, path if path and isinstance(path[0], str) else ("output", *path))): leaf
        for path, leaf in leaves(result)
        if isinstance(leaf, torch.Tensor)
    }

"""The files of fulmen's TensorData, whose rows may differ in length."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from fulmen._batch import Tensors

_LENGTHS = ".lengths"


def is_ragged(rows: Sequence[torch.Tensor]) -> bool:
    return any(row.shape != rows[0].shape for row in rows)


def save_columns(columns: Mapping[str, Sequence[torch.Tensor]], path: Path) -> None:
    tensors = {}
    for name, rows in columns.items():
        if not is_ragged(rows):
            tensors[name] = torch.stack(list(rows))
        elif all(row.dim() == rows[0].dim() and row.shape[1:] == rows[0].shape[1:] for row in rows):
            # An empty list would make floats of the others.
            tensors[name] = torch.cat([row for row in rows if row.numel()])
            tensors[name + _LENGTHS] = torch.tensor([len(row) for row in rows])
        else:
            raise ValueError(f"the rows of '{name}' may differ only in their first dimension.")
    save_file(tensors, path)


def save_rows(rows: Iterable[Mapping[str, Any]], path: str | os.PathLike[str]) -> None:
    """Writes samples for `TensorData`, which pads each batch to its longest.

    Args:
        rows: For each sample, a dict of numbers, lists or tensors, as a tokenizer returns.
        path: The `.safetensors` file to write.
    """
    columns: dict[str, list[torch.Tensor]] = {}
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping) or (columns and set(row) != set(columns)):
            raise ValueError(f"row {number} must be a dict with the same keys as the first.")
        for name, value in row.items():
            try:
                columns.setdefault(name, []).append(torch.as_tensor(value))
            except (TypeError, ValueError, RuntimeError):
                raise ValueError(
                    f"'{name}' in row {number} is not numbers. Leave it out."
                ) from None
    if not columns:
        raise ValueError("there are no rows to save.")
    save_columns(columns, Path(path))


def padded(rows: Sequence[torch.Tensor], value: float, side: str) -> torch.Tensor:
    if not is_ragged(rows):
        return torch.stack(list(rows))
    return torch.nn.utils.rnn.pad_sequence(list(rows), True, value, side)


def load_batch(path: Path, places: Sequence[int], options: Mapping[str, Any]) -> Tensors:
    """As TensorData gives it with these options."""
    batch = {}
    with safe_open(path, "pt") as file:
        names = file.keys()
        for name in (name for name in names if not name.endswith(_LENGTHS)):
            values = file.get_slice(name)
            if name + _LENGTHS in names:
                starts = [0, *file.get_tensor(name + _LENGTHS).cumsum(0).tolist()]
                rows = [values[starts[place] : starts[place + 1]] for place in places]
            else:
                rows = [values[place : place + 1][0] for place in places]
            value = options.get("padding", {}).get(name, 0)
            batch[name] = padded(rows, value, options.get("padding_side", "right"))
    return batch

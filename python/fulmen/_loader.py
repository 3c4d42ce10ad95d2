"""Reads a DataLoader's samples, and finds out how it makes batches of them."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch.utils import data

from fulmen._batch import ExampleBatch, Tensors, tensors_in
from fulmen._error import ExportError, Refusals, summary
from fulmen._rows import is_ragged, padded
from fulmen._snapshot import RandomState, Snapshot, forked_random, python_random_states, same_values

_MOST_BYTES = 32 << 30
_BATCHES_COMPARED = 50


def _name(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _order(loader: Any, sampler: Any, refusals: Refusals) -> tuple[list[Any], bool]:
    """The samples' indices, and whether each epoch shuffles them."""
    everything = list(range(len(loader.dataset)))
    if type(sampler) is data.SubsetRandomSampler:
        return [int(index) for index in sampler.indices], True
    if type(sampler) is data.SequentialSampler or isinstance(sampler, list | tuple | range):
        return list(sampler), False
    is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
    if not is_shuffle or len(sampler) != len(everything):
        refusals.add(
            _name(sampler),
            f"The sampler {_name(sampler)} chooses the samples, and fulmen takes each once in an "
            "epoch. Use shuffle=True, and weigh the loss if some should count for more.",
        )
    return everything, True


class Samples:
    """Of one loader."""

    def __init__(self, loader: Any, source: str, refusals: Refusals) -> None:
        """`source` names the loader for the user. Raises ExportError if it has no such samples."""
        if not isinstance(loader, data.DataLoader):
            raise ExportError(f"{source} gives a {_name(loader)}. fulmen takes one DataLoader.")
        if isinstance(loader.dataset, data.IterableDataset) or loader.batch_sampler is None:
            raise ExportError(
                f"{source} reads a stream, or whole batches, from {_name(loader.dataset)}. Give it "
                "a Dataset with a sample for each index, and a batch_size."
            )
        batches: Any = loader.batch_sampler
        if type(batches) is not data.BatchSampler:
            raise ExportError(f"{source} has the batch sampler {_name(batches)}. Use a batch_size.")
        self.source, self._loader, self._refusals = source, loader, refusals
        self.batch_size, self.drop_last = batches.batch_size, batches.drop_last
        self._indices, self.shuffles = _order(loader, batches.sampler, refusals)
        if not self._indices:
            raise ExportError(f"{source} has no samples.")
        #: For each tensor of a batch, a row for each sample, with the length first.
        self.columns: dict[str, list[torch.Tensor]] = {}
        self.padding: dict[str, Any] = {}
        self.sides: set[str] = set()
        self.is_random = False
        with forked_random(), Snapshot([loader.dataset, loader.collate_fn], is_data=True) as before:
            self._before = before
            self.example = ExampleBatch(self._collated([0]), None, ("x", "y"))
            self._read_rows()
            self._refuse_state()
            self._find_padding()
            self._compare_batches()

    def __len__(self) -> int:
        return len(self._indices)

    def _watching(self, owner: Any, function: Any, argument: Any) -> Any:
        """Calls it, and refuses a draw, even one that leaves this sample as it is."""
        states = [*python_random_states().values(), RandomState(torch.default_generator)]
        result = function(argument)
        if any(state.has_moved() for state in states) or self._before.used_generators():
            # Code that seeds itself, as with the index, ends in one state from any other.
            ends = [*python_random_states().values(), RandomState(torch.default_generator)]
            function(argument)
            if any(state.has_moved() for state in ends) or self._before.used_generators():
                self._refuse_randomness(owner)
        return result

    def _refuse_state(self) -> None:
        """A cache may grow, but a count or a change in place makes the next epoch another."""
        for at in self._before.changed_attributes():
            if isinstance(
                self._before.earlier_value(at), int | float | tuple | torch.Tensor | numpy.ndarray
            ):
                self.is_random = True
                self._refusals.add(
                    _name(at.owner),
                    f"{_name(at.owner)} of {self.source} changes its '{at.name}' as it is read, "
                    "and fulmen would keep the first epoch's samples. "
                    "Have each index give one sample.",
                )

    def _refuse_randomness(self, owner: Any) -> None:
        self.is_random = True
        while isinstance(owner, data.Subset):
            owner = owner.dataset
        parts = [_name(each) for each in Snapshot(owner, is_data=True).objects().values()]
        named = [
            name
            for name in parts[1:]
            if any(word in name for word in ("Rand", "Jitter", "Augment"))
        ]
        if not named or not all([self._refusals.leaves_out(name) for name in named]):
            where = f", in {' and '.join(named)}" if named else ""
            self._refusals.add(
                _name(owner),
                f"{_name(owner)} of {self.source} is random{where}, and fulmen would keep one draw "
                "of each sample. Augment with torch in on_after_batch_transfer, or train on "
                "ImageFolderData.",
            )

    def _load(self, places: Sequence[int]) -> list[Any]:
        return [self._loader.dataset[self._indices[place]] for place in places]

    def _collate(self, samples: list[Any]) -> Any:
        # A collate function may take keys out of the samples.
        return self._loader.collate_fn(
            [copy.copy(s) if isinstance(s, dict | list) else s for s in samples]
        )

    def _collated(self, places: Sequence[int]) -> Any:
        return self._collate(self._load(places))

    def _refuse_collate(self, what: str) -> ExportError:
        return ExportError(
            f"The collate_fn of {self.source}, {_name(self._loader.collate_fn)}, {what}. fulmen "
            "only stacks and pads samples. Do the rest in the Dataset or in the step."
        )

    def _named(self, batch: Any) -> Tensors:
        found = tensors_in(batch)
        if set(found) != set(self.example.names):
            raise self._refuse_collate("gives batches with different tensors")
        return {name: found[path].detach().cpu() for path, name in self.example.names.items()}

    def _arranged(self, batch: Any) -> Tensors:
        """With the samples first, and then the length."""
        layouts = self.example.layouts
        return {
            name: each.movedim(layouts[name], tuple(range(len(layouts[name]))))
            if name in layouts
            else each
            for name, each in self._named(batch).items()
        }

    def _read_rows(self) -> None:
        sample = self._load([0])
        one, two = (self._named(self._collate(sample * count)) for count in (1, 2))
        if sum(each.nbytes for each in one.values()) * len(self) > _MOST_BYTES:
            raise ExportError(
                f"{self.source} has over {_MOST_BYTES >> 30} GB of tensors, which fulmen would "
                "hold in memory. Call fulmen.export, and train on ImageFolderData or TextData."
            )
        dims = {}
        for name, tensor in one.items():
            grown = [
                dim
                for dim in range(tensor.dim())
                if (tensor.size(dim), two[name].size(dim)) == (1, 2)
            ]
            if len(grown) != 1:
                raise self._refuse_collate(f"gives a tensor '{name}' without a row for each sample")
            dims[name] = grown[0]
        self.columns = {name: [] for name in one}
        for start in range(0, len(self), 1024):
            places = range(start, min(start + 1024, len(self)))
            samples = self._watching(self._loader.dataset, self._load, places)
            batches = self._watching(
                self._loader.collate_fn, lambda all: [self._collate([s]) for s in all], samples
            )
            for batch in batches:
                for name, tensor in self._named(batch).items():
                    self.columns[name].append(tensor.select(dims[name], 0))
        for name, rows in self.columns.items():
            free = [
                dim
                for dim in range(rows[0].dim())
                if any(row.size(dim) != rows[0].size(dim) for row in rows)
            ]
            if len(free) > 1:
                raise self._refuse_collate(f"gives rows of '{name}' that differ in two dimensions")
            layout = (dims[name], *(dim + (dim >= dims[name]) for dim in free))
            if layout != tuple(range(len(layout))):
                self.example.layouts[name] = layout
            self.columns[name] = [row.movedim(free[0], 0) for row in rows] if free else rows

    def shortest_and_longest(self) -> dict[str, tuple[int, int]]:
        """The places of those samples, for each tensor whose rows differ in length."""
        lengths = {
            name: [len(row) for row in rows]
            for name, rows in self.columns.items()
            if is_ragged(rows)
        }
        return {name: (own.index(min(own)), own.index(max(own))) for name, own in lengths.items()}

    def _find_padding(self) -> None:
        for name, places in self.shortest_and_longest().items() if self.batch_size > 1 else ():
            try:
                both = self._arranged(self._collated(places))[name]
            except RuntimeError as error:
                raise self._refuse_collate(f"cannot pad '{name}' ({summary(error)})") from None
            short = self.columns[name][places[0]]
            tail = both[0, len(short) :].flatten()
            is_right = (
                tail.eq(tail[0]).all()
                if self.is_random
                else same_values(both[0, : len(short)], short)
            )
            side = "right" if is_right else "left"
            self.padding[name] = both[0, -1 if side == "right" else 0].flatten()[0].item()
            self.sides.add(side)

    def _compare_batches(self) -> None:
        """The second read also shows a dataset that changes, or draws from a source of its own."""
        starts = range(0, len(self), self.batch_size)
        groups = [range(start, min(start + self.batch_size, len(self))) for start in starts]
        groups = groups[:: len(groups) // _BATCHES_COMPARED + 1]
        groups.append(range(0, len(self), len(self) // self.batch_size + 1))
        side = min(self.sides, default="right")
        for places in groups if not self.is_random else ():
            for name, tensor in self._arranged(self._collated(places)).items():
                rows = [self.columns[name][place] for place in places]
                if same_values(padded(rows, self.padding.get(name, 0), side), tensor):
                    continue
                alone = (self._arranged(self._collated([place]))[name][0] for place in places)
                if not all(map(same_values, alone, rows)):
                    return self._refuse_randomness(self._loader.dataset)
                if name == "decoder_input_ids":
                    raise self._refuse_collate(
                        "makes decoder_input_ids, which the model can make itself "
                        "if you leave model= out"
                    )
                raise self._refuse_collate(
                    f"makes a row of '{name}' depend on the others in its batch"
                )

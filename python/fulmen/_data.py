"""A job's loaders, as the files and the options of fulmen's TensorData."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

from fulmen._batch import Tensors
from fulmen._error import ExportError, warn
from fulmen._host import Host
from fulmen._loader import Samples
from fulmen._rows import load_batch, save_columns
from fulmen._steps import Step

#: For each stage, what Lightning and TensorData call it.
SPLITS = {"train": "train", "validation": "val", "test": "test", "predict": "predict"}
_NO_INPUTS = ("y", "labels", "sample_weight")


def loader_of(host: Host, stage: str, given: Any) -> Any:
    """None if the job has no data for the stage."""
    name = f"{SPLITS[stage]}_dataloader"
    if given is None and (owner := host.owner_of(name)):
        if stage in ("test", "predict"):
            owner.setup(stage)
        given = getattr(owner, name)()
    if isinstance(given, list | tuple) and len(given) <= 1:
        return given[0] if given else None
    return None if host.refusals.leaves_out(name) else given


def _fingerprints(samples: Samples) -> list[bytes]:
    names = [name for name in sorted(samples.columns) if name not in _NO_INPUTS] or list(
        samples.columns
    )
    hashes = [hashlib.sha1() for _ in range(len(samples))]
    for name in names:
        for own, row in zip(hashes, samples.columns[name], strict=True):
            own.update(row.flatten().contiguous().view(torch.uint8).numpy())
    return [each.digest() for each in hashes]


class Data:
    def __init__(self, folder: Path, host: Host) -> None:
        self.folder, self.host, self.refusals = folder, host, host.refusals
        self.samples: dict[str, Samples] = {}
        self.options: dict[str, Any] = {}
        self._counts: dict[str, int] = {}

    def add(self, stage: str, loader: Any) -> None:
        split = SPLITS[stage]
        source = f"{split}_dataloader"
        try:
            with self.host.noting_positions() as names:
                samples = Samples(loader, source, self.refusals)
            for name in sorted(names):
                self.refusals.add(
                    name,
                    f"The data of {source} reads {name}, and fulmen would keep what it is at 0.",
                )
            self._add_padding(samples)
        except ExportError as error:
            self.refusals.add(None if stage == "train" else source, str(error))
            return
        count, size = len(samples), samples.batch_size
        self.options[split] = f"{split}.safetensors"
        if stage == "train":
            self.options |= {
                "batch_size": size,
                "shuffle": samples.shuffles,
                "drop_last": samples.drop_last,
            }
        else:
            count -= count % size if samples.drop_last else 0
            if size != self.options.get("batch_size"):
                self.options[f"{split}_batch_size"] = size
            self._allow_overlap(samples, stage)
        columns = {name: rows[:count] for name, rows in samples.columns.items()}
        if any(rows[0].dtype == torch.float64 for rows in samples.columns.values()):
            self.options["keep_float64"] = True
        save_columns(columns, self.folder / self.options[split])
        self.samples[stage], self._counts[stage] = samples, count

    def _add_padding(self, samples: Samples) -> None:
        known = self.options.get("padding", {})
        sides = samples.sides | ({self.options["padding_side"]} if known else set())
        if len(sides) > 1 or any(
            known.get(name, value) != value for name, value in samples.padding.items()
        ):
            raise ExportError(f"{samples.source} pads in another way than the rest. Pad all alike.")
        if samples.padding:
            padding = {
                name: int(v) if isinstance(v, bool) else v for name, v in samples.padding.items()
            }
            self.options |= {"padding": known | padding, "padding_side": sides.pop()}

    @cached_property
    def _training_fingerprints(self) -> set[bytes]:
        return set(_fingerprints(self.samples["train"]))

    def _allow_overlap(self, samples: Samples, stage: str) -> None:
        """fulmen would leave training samples out of a score, where Lightning has them in it."""
        if stage == "predict" or "train" not in self.samples:
            return
        if shared := sum(each in self._training_fingerprints for each in _fingerprints(samples)):
            self.options["allow_overlap"] = True
            warn(
                f"{shared} of the {len(samples)} samples of {samples.source} are training samples "
                "too. fulmen scores them, as Lightning does."
            )

    def _batch(self, stage: str, places: list[int]) -> Tensors:
        batch = load_batch(self.folder / self.options[SPLITS[stage]], places, self.options)
        return {name: batch[name] for name in self.samples[stage].columns}

    def fit_step(self, step: Step, stage: str, device: torch.device) -> Step:
        """Gives the step its example, and a batch of each size, from the written files."""
        samples, count = self.samples[stage], self._counts[stage]
        size = min(samples.batch_size, count)
        groups = [[(start + place) % count for place in range(size)] for start in (0, size)]
        ragged = samples.shortest_and_longest()
        for shortest, longest in list(ragged.values())[:1]:
            groups += [[place] * size for place in (longest, shortest) if place < count]
            # A length of 1 would be traced as the only one.
            if any(
                each.size(1) < 2
                for name, each in self._batch(stage, groups[0]).items()
                if name in ragged
            ):
                groups[0][0] = min(longest, count - 1)
        if count % size and not samples.drop_last:
            groups.append(list(range(count - count % size, count)))
        step.batches = [
            {name: t.to(device) for name, t in self._batch(stage, own).items()} for own in groups
        ]
        step.arguments = step.batches[0]
        step.dynamic_shapes = {
            name: dict.fromkeys(range(1 + (name in ragged)), Dim.AUTO) for name in step.arguments
        }
        return step

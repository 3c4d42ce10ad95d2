"""How many batches, steps and epochs a job has, as Lightning counts them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fulmen._classes import base_class


@dataclass
class Plan:
    batches: int
    #: -1 for no limit.
    max_epochs: int
    max_steps: int
    #: The batches in a step, from each of these epochs on.
    accumulation: dict[int, int]

    @staticmethod
    def of(trainer: Any, loader: Any) -> "Plan":
        batches = len(loader)
        if (ranks := trainer.num_devices * trainer.num_nodes) > 1 and loader.batch_size:
            share = math.ceil(len(loader.sampler) / ranks) / loader.batch_size
            batches = math.floor(share) if loader.drop_last else math.ceil(share)
        limit = trainer.limit_train_batches
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        accumulation = {0: trainer.accumulate_grad_batches}
        for callback in trainer.callbacks:
            if base_class(callback, "GradientAccumulationScheduler"):
                accumulation = {0: 1, **callback.scheduling}
        epochs = trainer.max_epochs
        if epochs is None:
            has_timer = any(base_class(callback, "Timer") for callback in trainer.callbacks)
            epochs = -1 if trainer.max_steps != -1 or has_timer else 1000
        return Plan(batches, epochs, trainer.max_steps, accumulation)

    def estimated_stepping_batches(self) -> float:
        steps = math.inf
        if self.max_epochs != -1:
            steps = math.ceil(self.batches / self.accumulation[0]) * max(self.max_epochs, 1)
        return steps if self.max_steps == -1 else min(steps, self.max_steps)

    def steps(self) -> Iterator[tuple[int, int]]:
        """For each, its epoch and the batches of that epoch so far."""

        def of_epoch(epoch: int) -> Iterator[tuple[int, int]]:
            window = self.accumulation[max(each for each in self.accumulation if each <= epoch)]
            return (
                (epoch, min(done + window, self.batches)) for done in range(0, self.batches, window)
            )

        epochs = (
            itertools.count() if self.max_epochs == -1 and self.batches else range(self.max_epochs)
        )
        steps = itertools.chain.from_iterable(map(of_epoch, epochs))
        return itertools.islice(steps, None if self.max_steps == -1 else self.max_steps)

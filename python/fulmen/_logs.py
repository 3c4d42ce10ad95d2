"""What a LightningModule logs, as results of its graphs and entries of the archive's manifest."""

from collections import defaultdict
from typing import Any

import torch

from fulmen._batch import tensors_in
from fulmen._classes import base_class
from fulmen._error import ExportError, Refusals
from fulmen._metrics import StandIn
from fulmen._spy import Spy

_OPTIONS = ("prog_bar", "logger", "add_dataloader_idx")
_TRAINERS_COLUMNS = ("step", "epoch", "lr", "grad_norm", "loss_scale", "step_skipped")
_Call = dict[str, Any]


class Logs:
    def __init__(self, metrics: dict[int, StandIn], refusals: Refusals) -> None:
        self.metrics, self.refusals = metrics, refusals
        #: For each stage, the metrics that its hooks log when an epoch ends.
        self.of_hooks: dict[str, list[tuple[_Call, StandIn]]] = defaultdict(list)
        # The stages in which each metric is updated, is logged for an epoch, and starts afresh.
        self._updated: dict[StandIn, set[str]] = defaultdict(set)
        self._totalled: dict[StandIn, set[str]] = defaultdict(set)
        self.reset: dict[StandIn, set[str]] = defaultdict(set)

    def begin_step(self) -> None:
        for metric in self.metrics.values():
            metric.calls.clear()

    def take_from_hook(self, stage: str, calls: list[_Call]) -> bool:
        """False unless each logs a metric, or what its `compute` has returned."""
        tokens = {metric.token.item(): metric for metric in self.metrics.values()}
        found = []
        for call in calls:
            value = call["value"]
            if metric := self.metrics.get(id(value)):
                self.reset[metric].add(stage)
            elif not isinstance(value, float | torch.Tensor) or not (
                metric := tokens.get(float(value))
            ):
                return False
            found.append(({**call, "on_step": False, "on_epoch": True}, metric))
        self.of_hooks[stage] += found
        return True

    def _refuse_metric(self, name: str, class_name: str) -> None:
        self.refusals.add(
            class_name,
            f"'{name}' is a {class_name}, which fulmen lacks with these options, and whose code no "
            "graph can hold. Use one that fulmen has.",
        )

    def _entries(self, call: _Call, metric: StandIn | None, stage: str, batch: Any) -> list[_Call]:
        """With the values themselves, in the place of the names of the results."""
        name, value = call["name"], call["value"]
        entry = {key: call[key] for key in _OPTIONS if call.get(key) is not None} | {"name": name}
        for key, usual in (("on_step", stage == "train"), ("on_epoch", stage != "train")):
            entry[key] = usual if call.get(key) is None else bool(call[key])
        if name in _TRAINERS_COLUMNS:
            self.refusals.add(name, f"fulmen writes the column '{name}' itself. Log another name.")
            return []
        if self.refusals.leaves_out(name) or (
            metric and self.refusals.leaves_out(metric.class_name)
        ):
            return []
        if metric is not None:
            if not metric.calls:
                self.refusals.add(
                    name, f"'{name}' logs self.{metric.path}, which its step does not update."
                )
                return []
            if entry["on_epoch"]:
                self._totalled[metric].add(stage)
                if (feeds := metric.feeds()) is None:
                    self._refuse_metric(name, metric.class_name)
                return [entry | feed for feed in feeds or ()]
            value = metric.batch_value()
        if isinstance(value, Spy):
            self._refuse_metric(name, value.spied_name)
            return []
        if not isinstance(value, torch.Tensor):
            value = torch.scalar_tensor(value, dtype=torch.float64)
        size = call.get("batch_size")
        if size is None:
            size = next((each.size(0) for each in tensors_in(batch).values() if each.dim()), 1)
        reduce_fx = _reduction(call.get("reduce_fx", "mean"), name)
        weight = {"weight": size} if entry["on_epoch"] else {}
        return [entry | weight | {"output": value.detach(), "reduce_fx": reduce_fx}]

    def end_step(self, stage: str, calls: list[_Call], batch: Any) -> tuple[_Call, list[_Call]]:
        """Returns the graph's results, and the manifest's entries that name them."""
        logged = [(call, self.metrics.get(id(call["value"]))) for call in calls]
        for call, metric in logged:
            if metric is not None:
                self.reset[metric].add(stage)
            elif base_class(call["value"], "Metric"):
                raise ExportError(f"'{call['name']}' logs a metric that the module does not hold.")
        for metric in self.metrics.values():
            if metric.calls:
                self._updated[metric].add(stage)
        entries = [
            entry
            for call, metric in logged + self.of_hooks[stage]
            for entry in self._entries(call, metric, stage, batch)
        ]
        results = {}
        for number, entry in enumerate(entries):
            for key in ("output", "target", "weight"):
                if key in entry:
                    results[f"log.{number}.{key}"] = entry[key]
                    entry[key] = f"log.{number}.{key}"
        return results, entries

    def refuse_mixed_totals(self) -> None:
        """fulmen starts each total afresh in each epoch, and keeps one for each stage."""
        for metric, stages in self._totalled.items():
            for stage in stages & {"train", "validation"}:
                if self._updated[metric] >= {"train", "validation"}:
                    self.refusals.add(
                        metric.path,
                        f"self.{metric.path} is updated in training and in validation, so "
                        "Lightning mixes the two. Give each its own.",
                    )
                elif stage not in self.reset[metric]:
                    self.refusals.add(
                        metric.path,
                        f"self.{metric.path} is never reset, so Lightning adds up all epochs. Call "
                        "its reset() after compute().",
                    )


def _reduction(reduce_fx: Any, name: str) -> str:
    word = getattr(reduce_fx, "__name__", reduce_fx).lower().replace("avg", "mean")
    if word not in ("mean", "sum", "min", "max"):
        raise ExportError(f"'{name}' is logged with reduce_fx={word}. Use mean, sum, min or max.")
    return word

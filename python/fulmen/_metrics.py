"""A graph keeps no totals, so it returns what each metric was given, and fulmen keeps those."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram

from fulmen._classes import base_class
from fulmen._error import ExportError
from fulmen._metric_specs import FUNCTIONS, batch_value, inputs_for, spec_of
from fulmen._spy import Spy

_Call = tuple[tuple[Any, ...], dict[str, Any]]


def _traced(function: Callable[..., Any], call: _Call) -> ExportedProgram | None:
    class Function(torch.nn.Module):
        def forward(self, inputs: Any) -> Any:
            return {"value": function(*inputs[0], **inputs[1])}

    with suppress(Exception):
        return torch.export.export(Function(), (call,))
    return None


class StandIn:
    """Takes the calls of one torchmetrics object."""

    def __init__(self, path: str, metric: Any, number: int) -> None:
        self.path, self.class_name, self._class = path, type(metric).__name__, type(metric)
        is_stock = type(metric).__module__.startswith("torchmetrics.")
        self.spec = spec_of(self.class_name, vars(metric)) if is_stock else None
        self._template = copy.deepcopy(metric)
        self._template.reset()
        # Its checks branch on the data.
        self._template.validate_args, self._template.nan_strategy = False, "disable"
        self._program_name = f"metric_{number}"
        #: What `compute` returns in a hook. The value is known again even after `item`.
        self.token = torch.tensor(0.31415 + number / 1024, dtype=torch.float64)
        #: Of the step that is running.
        self.calls: list[_Call] = []
        self._example: _Call = ((), {})
        self.may_compute = False
        self.resets = 0

    def _fresh(self) -> Any:
        metric = object.__new__(self._class)
        vars(metric).update(vars(self._template))
        for name, empty in metric._defaults.items():
            vars(metric)[name] = empty.clone() if isinstance(empty, torch.Tensor) else []
        return metric

    def _value(self, *args: Any, **kwargs: Any) -> Any:
        metric = self._fresh()
        self._class.update(metric, *args, **kwargs)
        value = self._class.compute(metric)
        return value.squeeze() if torch.is_tensor(value) and value.numel() == 1 else value

    def _states(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        metric = self._fresh()
        self._class.update(metric, *args, **kwargs)
        return {name: vars(metric)[name].detach() for name in metric._defaults}

    def _preds_and_target(self, call: _Call) -> list[Any]:
        bound = inspect.signature(self._class.update).bind(None, *call[0], **call[1])
        return list(bound.arguments.values())[1:]

    @cached_property
    def _can_trace_value(self) -> bool:
        return _traced(self._value, self._example) is not None

    @cached_property
    def program(self) -> ExportedProgram | None:
        """For a metric that fulmen lacks, and whose states are sums: from those to its value."""
        template = self._template
        are_sums = all(
            getattr(f, "__name__", "") == "dim_zero_sum" for f in template._reductions.values()
        )
        if (
            not template._defaults
            or not are_sums
            or any(t.any() for t in template._defaults.values())
        ):
            return None
        if _traced(self._states, self._example) is None:
            return None
        states = self._states(*self._example[0], **self._example[1])
        outer = self

        class Compute(torch.nn.Module):
            def forward(self, sums: torch.Tensor) -> Any:
                metric = outer._fresh()
                parts = sums.split([each.numel() for each in states.values()])
                for (name, like), part in zip(states.items(), parts, strict=True):
                    vars(metric)[name] = part.reshape(like.shape).to(like.dtype)
                return {"value": outer._class.compute(metric).reshape(())}

        with suppress(Exception):
            return torch.export.export(Compute(), (self._joined(states),))
        return None

    @staticmethod
    def _joined(states: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.cat([each.flatten().double() for each in states.values()])

    def update(self, *args: Any, **kwargs: Any) -> None:
        self.calls.append((args, kwargs))
        if not torch.compiler.is_compiling():
            self._example = torch.utils._pytree.tree_map_only(
                torch.Tensor, torch.detach, (args, kwargs)
            )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.update(*args, **kwargs)
        return self.batch_value()

    def batch_value(self) -> Any:
        """A Spy if no graph can compute it. Outside a trace, torchmetrics' own code runs."""
        call = self.calls[-1]
        if self.spec is None:
            return (
                self._value(*call[0], **call[1]) if self._can_trace_value else Spy(self.class_name)
            )
        # A mean error is plain arithmetic, and may serve as the loss.
        if torch.compiler.is_compiling() and not self.spec["name"].endswith("Error"):
            return batch_value(self.spec, *self._preds_and_target(call))
        return self._value(*call[0], **call[1])

    def compute(self) -> torch.Tensor:
        if not self.may_compute:
            raise ExportError(
                f"a step calls self.{self.path}.compute(), whose total so far a graph "
                "does not have. Log the metric itself, with on_epoch=True."
            )
        return self.token.clone()

    def reset(self) -> None:
        if not self.may_compute:
            raise ExportError(
                f"a step calls self.{self.path}.reset(). Leave that to the end of the epoch."
            )
        self.resets += 1

    def feeds(self) -> list[dict[str, Any]] | None:
        """For each update in this step, what fulmen's metric gets. None if it can have none."""
        if self.spec is not None:
            pairs = (inputs_for(self.spec, *self._preds_and_target(call)) for call in self.calls)
            return [
                {"metric": self.spec, "output": preds, "target": target} for preds, target in pairs
            ]
        if self.program is None:
            return None
        sums = (self._joined(self._states(*args, **kwargs)) for args, kwargs in self.calls)
        return [{"metric": {"program": self._program_name}, "output": each} for each in sums]

    def programs(self) -> dict[str, ExportedProgram]:
        program = vars(self).get("program")
        return {self._program_name: program} if program else {}


def stand_ins_for(objects: dict[str, Any]) -> dict[int, StandIn]:
    """Redirects the metrics among these objects, by the metrics' ids. A Snapshot undoes it."""
    found: dict[int, StandIn] = {}
    for path, each in objects.items():
        if base_class(each, "MetricCollection"):
            # It would take metrics whose states stay empty for equal, and update only one.
            each._enable_compute_groups = each._groups_checked = False
        elif base_class(each, "Metric"):
            found[id(each)] = StandIn(path, each, len(found))
    for each in (each for each in objects.values() if id(each) in found):
        for name in ("forward", "update", "compute", "reset"):
            vars(each)[name] = _as_function(getattr(found[id(each)], name))
    return found


def _as_function(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: method(*args, **kwargs)


def traceable(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """For one of torchmetrics' functions, one that a trace can go through."""
    if function.__name__ not in FUNCTIONS or not function.__module__.startswith("torchmetrics."):
        return None

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        spec = spec_of(FUNCTIONS[function.__name__], bound.arguments)
        if spec is None or not torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return batch_value(spec, bound.arguments["preds"], bound.arguments["target"])

    return stand_in

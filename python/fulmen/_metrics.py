"""A graph keeps no totals, so a torchmetrics metric is computed for each batch by itself."""

import copy
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any
from unittest import mock

import torch

from fulmen._error import warn
from fulmen._steps import base_class

#: The value of a metric that cannot be traced. It is not logged.
LEFT_OUT = torch.tensor(torch.nan)


class _BatchMetric(torch.nn.Module):
    def __init__(self, name: str, metric: Any) -> None:
        super().__init__()
        metric = copy.deepcopy(metric)
        metric.reset()
        # Its checks branch on the data.
        metric.validate_args, metric.nan_strategy = False, "disable"
        self.name, self.template, self.latest = name, vars(metric), [LEFT_OUT]
        self.cls: Any = type(metric)
        self.can_be_traced: bool | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        metric = object.__new__(self.cls)
        vars(metric).update(self.template)
        for name, empty in metric._defaults.items():
            vars(metric)[name] = empty.clone() if isinstance(empty, torch.Tensor) else []
        self.cls.update(metric, *args, **kwargs)
        return self.cls.compute(metric)

    def _try_tracing(self, args: Any, kwargs: Any) -> bool:
        try:
            # A failed trace prints its graph.
            with redirect_stderr(io.StringIO()):
                torch.export.export(self, args, kwargs)
        except Exception:
            warn(f"the metric '{self.name}' cannot be traced, so fulmen will not log it.")
            return False
        warn(
            f"fulmen logs the mean over the batches for {self.name}. That is right for plain "
            "accuracy, but not for scores such as F1."
        )
        return True

    def update(self, *args: Any, **kwargs: Any) -> Any:
        """Its first call is outside any trace."""
        if self.can_be_traced is None:
            self.can_be_traced = self._try_tracing(args, kwargs)
        self.latest[0] = self.forward(*args, **kwargs) if self.can_be_traced else LEFT_OUT
        return self.latest[0]

    def compute(self) -> Any:
        return self.latest[0]


@contextmanager
def metrics_by_batch(model: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as patches:
        for name, metric in model.named_modules():
            if base_class(metric, "Metric"):
                own = _BatchMetric(name, metric)
                patch = {"forward": own.update, "update": own.update, "compute": own.compute}
                patches.enter_context(mock.patch.dict(vars(metric), patch))
        yield

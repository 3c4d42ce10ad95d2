"""The steps of a LightningModule, as functions that return what they would log."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from fulmen._batch import ExampleBatch, Tensors, named_results
from fulmen._error import ExportError, warn
from fulmen._steps import Step, call

_STAGES = {
    "training_step": "train",
    "validation_step": "validation",
    "test_step": "test",
    "predict_step": "predict",
}
_LOG_OPTIONS = ("on_step", "on_epoch", "prog_bar", "logger", "add_dataloader_idx")
_HOOKS = (
    "backward",
    "configure_callbacks",
    "configure_gradient_clipping",
    "lr_scheduler_step",
    "optimizer_step",
    "optimizer_zero_grad",
    "transfer_batch_to_device",
)


def base_class(value: object, name: str) -> type | None:
    """By name, so that neither Lightning nor torchmetrics has to be installed."""
    return next((base for base in type(value).__mro__[::-1] if base.__name__ == name), None)


def _overrides(model: torch.nn.Module, name: str) -> bool:
    base = base_class(model, "LightningModule")
    return inspect.getattr_static(model, name, None) is not inspect.getattr_static(base, name, None)


def _stand_in(model: torch.nn.Module, step: int) -> Any:
    """Shares the model's layers, and keeps for itself what a step appends or assigns."""
    twin: Any = object.__new__(
        type(
            type(model).__name__,
            (type(model),),
            dict.fromkeys(("current_epoch", "global_step"), step),
        )
    )
    for name, value in vars(model).items():
        vars(twin)[name] = value.copy() if isinstance(value, list) else value
    return twin


def _reduction(reduce_fx: Any, name: str) -> str:
    word = getattr(reduce_fx, "__name__", reduce_fx).lower().replace("avg", "mean")
    if word not in ("mean", "sum", "min", "max"):
        raise ExportError(f"'{name}' is logged with reduce_fx={word}. Use mean, sum, min or max.")
    return word


def run_step(
    model: torch.nn.Module, method: str, batch: Any, logs: list[dict[str, Any]], step: int = 1
) -> dict[str, Any]:
    """`step` is the batch's index and the epoch. At 0, many modules would save pictures."""
    twin = _stand_in(model, step)
    signature = inspect.signature(twin.log)
    results: dict[str, Any] = {}
    logs.clear()

    def log(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        name, value = given["name"], given["value"]
        entry = {key: given[key] for key in _LOG_OPTIONS if given.get(key) is not None}
        entry.update(name=name, output=f"log.{len(logs)}")
        entry["reduce_fx"] = _reduction(given.get("reduce_fx", "mean"), name)
        # A size that is traced stands for the batch's own, which is fulmen's default.
        if type(given.get("batch_size")) is int:
            entry["batch_size"] = given["batch_size"]
        value = value.compute() if base_class(value, "Metric") else value
        if not isinstance(value, torch.Tensor):
            value = torch.scalar_tensor(value, dtype=torch.float64)
        results[entry["output"]] = value.detach()
        logs.append(entry)

    vars(twin)["log"] = log
    function = getattr(twin, method)
    takes_index = len(inspect.signature(function).parameters) > 1
    result = function(batch, step) if takes_index else function(batch)
    if method == "predict_step":
        return named_results(result)
    if method == "training_step":
        results["loss"] = result.get("loss") if isinstance(result, Mapping) else result
        if not isinstance(results["loss"], torch.Tensor):
            raise ExportError("training_step returned no loss. Return it, or a dict with 'loss'.")
    return results


def steps_of_lightning_module(model: torch.nn.Module, batch: ExampleBatch) -> list[Step]:
    if not model.automatic_optimization:
        raise ExportError(
            "the module optimizes manually, which a graph cannot hold. Export its networks one by "
            "one, and write the step in C++ around them."
        )
    base = base_class(model, "LightningModule")
    hooks = [name for name in dir(base) if name.startswith("on_") or name in _HOOKS]
    if overridden := [name for name in hooks if _overrides(model, name)]:
        warn(f"only the steps are exported, so fulmen will not run {', '.join(overridden)}.")

    def step_of(method: str) -> Step:
        logs: list[dict[str, Any]] = []

        def run(tensors: Tensors) -> dict[str, Any]:
            return run_step(model, method, batch.holding(tensors), logs)

        return Step(method, [_STAGES[method]], batch.tensors, run, logs)

    steps = [
        step_of(name) for name in _STAGES if name == "training_step" or _overrides(model, name)
    ]
    if _overrides(model, "forward") and not _overrides(model, "predict_step"):
        names = set(inspect.signature(model.forward).parameters) & set(batch.tensors)
        first = next(iter(batch.tensors))
        inputs = {name: batch.tensors[name] for name in sorted(names) or [first]}

        def forward(tensors: Tensors) -> Tensors:
            return named_results(call(_stand_in(model, 1), tensors if names else tensors[first]))

        steps.append(Step("forward", ["predict"], inputs, forward, is_optional=True))
    return steps


class _BatchMetric:
    """Gives a torchmetrics metric's value for the latest batch alone: a graph keeps no totals."""

    def __init__(self, metric: Any) -> None:
        self.metric = copy.deepcopy(metric)
        self.metric.reset()
        # Its checks branch on the data.
        self.metric.validate_args = False
        self.value: Any = None

    def update(self, *args: Any, **kwargs: Any) -> Any:
        metric = copy.copy(self.metric)
        for name, empty in metric._defaults.items():
            vars(metric)[name] = empty.clone() if isinstance(empty, torch.Tensor) else []
        type(metric).update(metric, *args, **kwargs)
        self.value = type(metric).compute(metric)
        return self.value

    def compute(self) -> Any:
        return self.value


@contextmanager
def metrics_by_batch(model: torch.nn.Module) -> Iterator[None]:
    metrics = {name: each for name, each in model.named_modules() if base_class(each, "Metric")}
    if metrics:
        warn(
            f"fulmen logs the mean over the batches for {', '.join(metrics)}. That is right for "
            "plain accuracy, but not for scores such as F1 or AUROC."
        )
    with ExitStack() as patches:
        for metric in metrics.values():
            own = _BatchMetric(metric)
            patch = {"forward": own.update, "update": own.update, "compute": own.compute}
            patches.enter_context(mock.patch.dict(vars(metric), patch))
        yield

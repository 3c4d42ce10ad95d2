"""The steps of a LightningModule, as functions that return what they would log."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from fulmen._batch import ExampleBatch, Tensors, named_results
from fulmen._error import ExportError, warn
from fulmen._metrics import LEFT_OUT
from fulmen._steps import Step, base_class, call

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
    "configure_model",
    "lr_scheduler_step",
    "optimizer_step",
    "optimizer_zero_grad",
    "setup",
    "transfer_batch_to_device",
)


def _overrides(model: torch.nn.Module, name: str) -> bool:
    base = base_class(model, "LightningModule")
    return inspect.getattr_static(model, name, None) is not inspect.getattr_static(base, name, None)


def _no_trainer(_self: Any) -> None:
    raise ExportError(
        "a step uses the Trainer or its optimizers, which a graph does not have. Take that line "
        "out; to log the learning rate, use fulmen's LearningRateMonitor."
    )


def _stand_in(model: torch.nn.Module, **overrides: Any) -> Any:
    """The very same model, as an object of a subclass."""
    members = {"trainer": property(_no_trainer), **overrides}
    twin: Any = object.__new__(type(type(model).__name__, (type(model),), members))
    object.__setattr__(twin, "__dict__", vars(model))
    return twin


def _reduction(reduce_fx: Any, name: str) -> str:
    word = getattr(reduce_fx, "__name__", reduce_fx).lower().replace("avg", "mean")
    if word not in ("mean", "sum", "min", "max"):
        raise ExportError(f"'{name}' is logged with reduce_fx={word}. Use mean, sum, min or max.")
    return word


def _run_step(model: Any, step: Step, batch: Any) -> dict[str, Any]:
    method, position = step.description, step.position
    signature = inspect.signature(model.log)
    results: dict[str, Any] = {}
    logs: dict[str, Any] = {}

    def log(_self: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        name, value = given["name"], given["value"]
        entry = {key: given[key] for key in _LOG_OPTIONS if given.get(key) is not None}
        entry.update(name=name, output=f"log.{name}")
        entry["reduce_fx"] = _reduction(given.get("reduce_fx", "mean"), name)
        # A size that is traced stands for the batch's own, which is fulmen's default.
        if type(given.get("batch_size")) is int:
            entry["batch_size"] = given["batch_size"]
        value = value.compute() if base_class(value, "Metric") else value
        if value is LEFT_OUT:
            return
        if not isinstance(value, torch.Tensor):
            value = torch.scalar_tensor(value, dtype=torch.float64)
        results[entry["output"]] = value.detach()
        logs[name] = entry

    twin = _stand_in(model, log=log, current_epoch=position, global_step=position)
    function = getattr(twin, method)
    dataloader_idx = 0 if position == 1 else 1
    count = len(inspect.signature(function).parameters)
    result = function(*(batch, position, dataloader_idx)[: max(count, 1)])
    step.logs = list(logs.values())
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
        def run(tensors: Tensors) -> dict[str, Any]:
            return _run_step(model, step, batch.holding(tensors))

        step = Step(method, [_STAGES[method]], batch.tensors, run, position=1)
        return step

    steps = [
        step_of(name) for name in _STAGES if name == "training_step" or _overrides(model, name)
    ]
    if _overrides(model, "forward") and not _overrides(model, "predict_step"):
        names = set(inspect.signature(model.forward).parameters) & set(batch.tensors)
        first = next(iter(batch.tensors))
        inputs = {name: batch.tensors[name] for name in sorted(names) or [first]}

        def forward(tensors: Tensors) -> Tensors:
            return named_results(call(model, tensors if names else tensors[first]))

        steps.append(Step("forward", ["predict"], inputs, forward, is_optional=True))
    return steps

"""The steps of a LightningModule, as functions that return what they would log."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch

from fulmen._batch import ExampleBatch, Tensors, named_results
from fulmen._classes import base_class
from fulmen._error import ExportError, warn
from fulmen._hooks import Hook, hooks_of
from fulmen._host import Host, positions
from fulmen._logs import Logs
from fulmen._steps import Step, call

METHODS = {
    "train": "training_step",
    "validation": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}
_INSTEAD = {
    "configure_gradient_clipping": "Set the Trainer's gradient_clip_val.",
    "optimizer_step": "For a warm-up, use a schedule such as LambdaLR.",
    "_epoch_end": "To log a mean or a metric, call self.log in the step, with on_epoch=True.",
}


def _carries(hook: Hook, host: Host, logs: Logs) -> bool:
    """True for a hook that only prints, or that logs and resets metrics between epochs."""
    held = {**vars(host.module), **host.module._modules}
    names = {
        name
        for name, value in held.items()
        if isinstance(value, list)
        or any(base_class(value, kind) for kind in ("Metric", "MetricCollection", "ModuleDict"))
    }
    if not hook.only_handles_metrics(names):
        return False
    if not hook.handles_metrics:
        return hook.only_reports(frozenset({"clear", "compute", *names}))
    when = re.fullmatch("on_(fit|train|validation|test)(_epoch)?_(start|end)", hook.name)
    if when is None:
        return False
    stage, is_of_epoch = when[1], when[2] or when[1] in ("validation", "test")
    host.logged = []
    for metric in logs.metrics.values():
        metric.may_compute, metric.resets = True, 0
    try:
        getattr(host.module, hook.name)()
    except Exception:
        return False
    finally:
        for metric in logs.metrics.values():
            metric.may_compute = False
            if metric.resets and is_of_epoch:
                logs.reset[metric].add(stage)
    if not is_of_epoch or when[3] == "start":
        return not host.logged
    return logs.take_from_hook(stage, host.logged)


def carry_hooks(host: Host, logs: Logs) -> None:
    if not host.module.automatic_optimization:
        raise ExportError(
            "the module optimizes manually, which a graph cannot hold. Export its networks one by "
            "one, and write the step in C++ around them."
        )
    for hook in hooks_of(host.module, base_class(host.module, "LightningModule")):
        if hook.name == "setup" or host.refusals.leaves_out(hook.name):
            continue
        if not _carries(hook, host, logs):
            instead = (text for end, text in _INSTEAD.items() if hook.name.endswith(end))
            host.refusals.add(
                hook.name,
                f"The hook {hook.name} could change a result, and fulmen runs no Python. "
                + next(instead, "Move its work into the step, or write it as a callback in C++."),
            )
        elif "print" in hook.names:
            warn(f"what {hook.name} prints is left out.")


def step_of(host: Host, logs: Logs, stage: str, batch: ExampleBatch) -> Step:
    method = METHODS[stage]

    def function(tensors: Tensors, constants: dict[str, Any]) -> dict[str, Any]:
        host.stage, host.logged = stage, []
        host.positions = {name: constants[name] for name in positions(0)}
        logs.begin_step()
        given = host.transformed(batch.holding(tensors, constants))
        own = getattr(host.module, method)
        count = max(len(inspect.signature(own).parameters), 1)
        result = own(*(given, constants["batch_idx"], constants["dataloader_idx"])[:count])
        if stage == "predict":
            return named_results(result)
        results, step.logs = logs.end_step(stage, host.logged, given)
        if stage == "train":
            results["loss"] = result.get("loss") if isinstance(result, Mapping) else result
            if not isinstance(results["loss"], torch.Tensor):
                raise ExportError(
                    "training_step returned no loss. Return it, or a dict with 'loss'."
                )
        return results

    # Many modules save pictures at 0.
    constants = {**batch.others, **positions(1), "batch_idx": 1, "dataloader_idx": 0}
    step = Step(method, [stage], batch.tensors, function, constants)
    return step


def forward_step(host: Host, batch: ExampleBatch) -> list[Step]:
    """To predict with, for a module that has no predict_step."""
    module = host.module
    if not host.overrides("forward") or host.overrides("predict_step"):
        return []
    parameters = inspect.signature(module.forward).parameters
    names = set(parameters) & set(batch.tensors)
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    required = sum(each.default is each.empty for each in parameters.values())

    def forward(tensors: Tensors, constants: dict[str, Any]) -> Tensors:
        host.stage = "predict"
        given = host.transformed(batch.holding(tensors, constants))
        if isinstance(given, Mapping) and (names or takes_all):
            inputs = {name: each for name, each in given.items() if takes_all or name in names}
            return named_results(call(module, inputs))
        found = list(named_results(given).values())
        return named_results(module(*found[: max(required, 1)]))

    return [
        Step("forward", ["predict"], batch.tensors, forward, dict(batch.others), is_optional=True)
    ]

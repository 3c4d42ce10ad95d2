"""The functions to trace: one for each of training, validation, testing and prediction."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fulmen._batch import ExampleBatch, Tensors, named_results
from fulmen._error import ExportError

Loss = Callable[[Any, torch.Tensor], torch.Tensor]


@dataclass
class Step:
    description: str
    stages: list[str]
    arguments: Tensors
    run: Callable[[Tensors], dict[str, Any]]
    #: What `run` last passed to `self.log`, with the name under which it returned each value.
    logs: list[dict[str, Any]] = field(default_factory=list)
    #: One that cannot be exported is left out.
    is_optional: bool = False
    #: What a LightningModule gets as batch_idx, global_step and current_epoch. It is traced at 1,
    #: since many modules save pictures at 0.
    position: int | None = None


def base_class(value: object, name: str) -> type | None:
    """By name, so that neither Lightning nor torchmetrics has to be installed."""
    return next((base for base in type(value).__mro__[::-1] if base.__name__ == name), None)


def parameter_names(model: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]


def call(model: torch.nn.Module, batch: Any) -> Any:
    """Spreads the batch over the arguments of `forward`, unless that takes it whole."""
    signature = inspect.signature(model.forward)
    if isinstance(batch, Mapping | list | tuple):
        args, kwargs = ((), batch) if isinstance(batch, Mapping) else (batch, {})
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            if len(parameter_names(model)) != 1:
                raise ExportError(
                    f"the batch does not fit the model's forward{signature}: {error}."
                ) from None
        else:
            return model(*args, **kwargs)
    return model(batch)


def steps_of_module(model: torch.nn.Module, batch: ExampleBatch, loss: Loss | None) -> list[Step]:
    evaluation = ["validation", "test", "predict"]
    if loss is None:

        def forward(tensors: Tensors) -> Tensors:
            return named_results(call(model, batch.holding(tensors)))

        return [
            Step("forward in train mode", ["train"], batch.tensors, forward),
            Step("forward in eval mode", evaluation, batch.tensors, forward),
        ]

    *names, target = batch.tensors
    if not names:
        raise ExportError("with loss=, the batch's last tensor is the target. Add the inputs.")
    by_name = set(names) <= set(parameter_names(model))

    def output(tensors: Tensors) -> Any:
        inputs = {name: tensors[name] for name in names}
        return call(model, inputs if by_name else list(inputs.values()))

    def with_loss(tensors: Tensors) -> Tensors:
        return {"loss": loss(output(tensors), tensors[target])}

    inputs = {name: batch.tensors[name] for name in names}
    return [
        Step("forward and the loss in train mode", ["train"], batch.tensors, with_loss),
        Step("forward and the loss in eval mode", evaluation[:2], batch.tensors, with_loss),
        Step("forward in eval mode", ["predict"], inputs, lambda each: named_results(output(each))),
    ]

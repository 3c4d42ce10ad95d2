"""The functions to trace: one for each of training, validation, testing and prediction."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from fulmen._batch import ExampleBatch, Tensors, named_results
from fulmen._classes import base_class
from fulmen._error import ExportError
from fulmen._packed import padded_for_packed, recurrent_layers
from fulmen._snapshot import forked_random

Loss = Callable[[Any, torch.Tensor], torch.Tensor]


@dataclass(eq=False)
class Step:
    description: str
    stages: list[str]
    arguments: Tensors
    #: It gets the batch's tensors, and the `constants`.
    function: Callable[[Tensors, dict[str, Any]], dict[str, Any]]
    #: The Python values that it may read, by name. They change in Python, but not in a graph.
    constants: dict[str, Any] = field(default_factory=dict)
    #: What it last passed to `self.log`, with the name under which it returned each value.
    logs: list[dict[str, Any]] = field(default_factory=list)
    #: One that cannot be exported is left out.
    is_optional: bool = False
    dynamic_shapes: Mapping[str, Any] | None = None
    #: The batches of a job's data to prove it on, with each size that the graph must take.
    batches: list[Tensors] = field(default_factory=list)
    program: ExportedProgram | None = None
    #: The dimensions in which a size of 1 takes Python another way than the graph.
    dims_above_one: list[int] = field(default_factory=list)

    @property
    def trains(self) -> bool:
        return "train" in self.stages

    def run(self, tensors: Tensors) -> dict[str, Any]:
        return self.function(tensors, self.constants)


def copied(tensors: Tensors) -> Tensors:
    """A step may change its batch in place."""
    return {name: tensor.clone() for name, tensor in tensors.items()}


def loss_in(results: Mapping[str, Any]) -> torch.Tensor | None:
    """transformers puts the loss first when it returns a tuple."""
    found = (results[name] for name in ("loss", "output", "output.0") if name in results)
    return next((each for each in found if each.numel() == 1 and each.is_floating_point()), None)


@contextmanager
def running(model: torch.nn.Module, step: Step, seed: int = 0) -> Iterator[None]:
    """In the step's mode, from fixed random numbers."""
    modes = [(module, module.training) for module in model.modules()]
    if not step.trains:
        model.eval()
    # Its checks branch on the data.
    had_checks = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        with forked_random(seed), torch.set_grad_enabled(step.trains), ExitStack() as patches:
            # Dropout between layers draws other numbers for a packed sequence than a graph can.
            if any(each.dropout and each.training for each in recurrent_layers(model)):
                patches.enter_context(padded_for_packed(model))
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(had_checks)
        for module, was_training in modes:
            module.training = was_training


def set_train_mode(model: torch.nn.Module) -> None:
    """A part that is in eval mode is meant to be, unless `from_pretrained` has left it so."""
    if not model.training:
        model.train()
        return
    for module in model.children():
        is_trained = any(each.requires_grad for each in module.parameters())
        if module.training or (base_class(module, "PreTrainedModel") and is_trained):
            set_train_mode(module)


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

        def forward(tensors: Tensors, constants: dict[str, Any]) -> Tensors:
            return named_results(call(model, batch.holding(tensors, constants)))

        return [
            Step("forward in train mode", ["train"], batch.tensors, forward, dict(batch.others)),
            Step("forward in eval mode", evaluation, batch.tensors, forward, dict(batch.others)),
        ]

    *names, target = batch.tensors
    if not names:
        raise ExportError("with loss=, the batch's last tensor is the target. Add the inputs.")
    by_name = set(names) <= set(parameter_names(model))

    def output(tensors: Tensors) -> Any:
        inputs = {name: tensors[name] for name in names}
        return call(model, inputs if by_name else list(inputs.values()))

    def with_loss(tensors: Tensors, _: Any) -> Tensors:
        return {"loss": loss(output(tensors), tensors[target])}

    def predict(tensors: Tensors, _: Any) -> Tensors:
        return named_results(output(tensors))

    inputs = {name: batch.tensors[name] for name in names}
    return [
        Step("forward and the loss in train mode", ["train"], batch.tensors, with_loss),
        Step("forward and the loss in eval mode", evaluation[:2], batch.tensors, with_loss),
        Step("forward in eval mode", ["predict"], inputs, predict),
    ]

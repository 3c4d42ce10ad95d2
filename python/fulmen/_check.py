"""Compares a graph with the Python code that it was traced from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from fulmen._batch import Tensors
from fulmen._error import ExportError, warn
from fulmen._steps import Step


@contextmanager
def leaving_no_trace(model: torch.nn.Module) -> Iterator[None]:
    """Starts from fixed random numbers and no gradients. Puts those back, and the buffers."""
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    model.zero_grad()
    try:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, name, buffer, values in buffers:
            setattr(module, name, buffer)
            buffer.data.copy_(values)


@dataclass
class _Outcome:
    results: Tensors
    gradients: Tensors
    custom_functions: list[str]


def _custom_functions(loss: torch.Tensor) -> list[str]:
    seen, todo = set(), [loss.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [parent for parent, _ in node.next_functions]
    custom = (node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction))
    return sorted({type(node).__name__.removesuffix("Backward") for node in custom})


def _outcome(model: torch.nn.Module, step: Step, run: Callable[[Tensors], Tensors]) -> _Outcome:
    with leaving_no_trace(model), torch.set_grad_enabled("train" in step.stages):
        results = run({name: tensor.clone() for name, tensor in step.arguments.items()})
        # Random weights for a model without a loss, since a plain sum can have no gradient.
        outputs = [results["loss"]] if "loss" in results else results.values()
        terms = [
            (each * torch.rand(each.shape).to(each.device)).sum()
            for each in outputs
            if each.requires_grad
        ]
        functions = []
        if terms:
            total = torch.stack(terms).sum()
            functions = _custom_functions(total)
            total.backward()
        gradients = {
            name: parameter.grad.to_dense()
            for name, parameter in model.named_parameters()
            if parameter.grad is not None
        }
        return _Outcome(
            {name: each.detach().clone() for name, each in results.items()}, gradients, functions
        )


def first_difference(original: Tensors, traced: Tensors, scale: float = 0) -> str | None:
    """`scale` is the size of the values beside which one of these is mere rounding."""
    for name in {**original, **traced}:
        ours = original[name] if name in original else torch.zeros_like(traced[name])
        theirs = traced[name] if name in traced else torch.zeros_like(ours)
        tolerance = 5e-2 if ours.element_size() == 2 else 1e-3
        if ours.shape != theirs.shape:
            return name
        ours, theirs = (each.double().nan_to_num(0, 0, 0) for each in (ours, theirs))
        if (ours - theirs).norm() > tolerance * (ours.norm() + 1e-4 * scale):
            return name
    return None


def check(model: torch.nn.Module, step: Step, program: ExportedProgram) -> None:
    module = program.module()
    original = _outcome(model, step, step.run)
    traced = _outcome(model, step, lambda tensors: module(**tensors))
    if name := first_difference(original.results, traced.results):
        logged = {entry["output"]: entry["name"] for entry in step.logs}
        raise ExportError(
            f"the graph of {step.description} gives another '{logged.get(name, name)}' than the "
            "model. A graph holds Python's own values as constants, such as a counter or a number "
            "from `random` or NumPy. Keep them in buffers, and draw them with torch."
        )
    scale = max((each.norm().item() for each in original.gradients.values()), default=0)
    name = first_difference(original.gradients, traced.gradients, scale)
    functions = ", ".join(original.custom_functions)
    dropped = f"torch.export drops the backward of a custom autograd.Function, here {functions}"
    if name:
        cause = dropped if functions else "torch.export drops hooks on tensors and backward hooks"
        raise ExportError(
            f"the graph of {step.description} gives another gradient for '{name}' than the model: "
            f"{cause}. Get the same effect from plain operations, as in x + (f(x) - x).detach()."
        )
    if functions:
        warn(f"{dropped}. On this batch, the derivative of its forward gives the same gradients.")

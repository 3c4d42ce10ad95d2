"""Compares a graph with the Python code that it was traced from."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from fulmen._batch import Tensors
from fulmen._error import ExportError, warn
from fulmen._state import leaving_no_trace, numbers_of
from fulmen._steps import Step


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


def _first_difference(original: Tensors, traced: Tensors, scale: float = 0) -> str | None:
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


def _other_gradient(original: _Outcome, other: _Outcome) -> str | None:
    scale = max((each.norm().item() for each in original.gradients.values()), default=0)
    return _first_difference(original.gradients, other.gradients, scale)


def _check_later_steps(model: torch.nn.Module, step: Step, first: _Outcome) -> None:
    """A graph holds the step's position, and any counter of the model's, as a constant."""
    before = numbers_of(model)
    with leaving_no_trace(model), torch.no_grad():
        step.run({name: tensor.clone() for name, tensor in step.arguments.items()})
        gains = {key: n - before[key] for key, n in numbers_of(model).items() if key in before}
    gains = {key: gain for key, gain in gains.items() if gain}
    causes = [f"self.{name}" for _, name in gains]
    causes += ["batch_idx, global_step, current_epoch or dataloader_idx"] if step.position else []

    def run_at(position: int) -> Callable[[Tensors], Tensors]:
        def run(tensors: Tensors) -> Tensors:
            for (module, name), gain in gains.items():
                vars(module)[name] += position * gain
            traced_at, step.position = step.position, position
            try:
                return step.run(tensors)
            finally:
                step.position = traced_at

        return run

    # The last is a multiple of most round numbers, for code that acts on every nth batch.
    positions = (2, 99_991, 0, 720_720_000) if "train" in step.stages else (2, 99_991)
    changed = None
    for position in positions if causes else ():
        try:
            later = _outcome(model, step, run_at(position))
        except Exception:
            # It has tried to reach a logger, most likely.
            continue
        losses = (
            {k: v for k, v in each.results.items() if not k.startswith("log.")}
            for each in (first, later)
        )
        if _first_difference(next(losses), next(losses)) or _other_gradient(first, later):
            raise ExportError(
                f"{step.description} depends on {' or '.join(causes)}, which a graph holds as a "
                "constant. Count in a buffer, and choose with torch.where."
            )
        changed = changed or _first_difference(first.results, later.results)
    if changed:
        warn(
            f"'{changed.removeprefix('log.')}' depends on {' or '.join(causes)}, so fulmen will "
            "not log it as Lightning does."
        )


def check(model: torch.nn.Module, step: Step, program: ExportedProgram) -> None:
    module = program.module()
    original = _outcome(model, step, step.run)
    traced = _outcome(model, step, lambda tensors: module(**tensors))
    if name := _first_difference(original.results, traced.results):
        raise ExportError(
            f"the graph of {step.description} gives another '{name.removeprefix('log.')}' than the "
            "model. A graph holds Python's own values as constants, such as a number from "
            "`random` or NumPy. Draw it with torch."
        )
    name = _other_gradient(original, traced)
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
    _check_later_steps(model, step, original)

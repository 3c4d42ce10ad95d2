"""Turns a step into an ExportedProgram that fulmen can run."""

import inspect
import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from fulmen._error import ExportError, summary, warn
from fulmen._packed import padded_for_packed
from fulmen._patches import FREE_LENGTH, FREE_NUMBERS, WithoutImpossibleBranches, for_tracing
from fulmen._spy import Read
from fulmen._steps import Step

_CONTROL_FLOW = ("cond", "while_loop", "wrap_with_autocast", "wrap_with_set_grad_enabled")


def _as_module(model: torch.nn.Module, step: Step) -> torch.nn.Module:
    """Runs the step, and has the model's own layers, so that the weights keep their names."""

    def forward(**tensors: torch.Tensor) -> dict[str, Any]:
        with WithoutImpossibleBranches():
            return step.run(tensors)

    wrapper = torch.nn.Module()
    for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(wrapper)[name] = vars(model)[name]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in step.arguments])
    vars(forward)["__signature__"] = signature
    wrapper.forward = forward
    return wrapper


def _shapes_to_try(step: Step, given: Mapping[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Some models can be traced only with fewer free sizes."""
    if given is not None:
        yield {name: given.get(name) for name in step.arguments}
        return
    for free in (3, 1, 0):
        # A picture's height and width stay fixed, since leaving them free can take many minutes.
        yield {
            name: dict.fromkeys(range(tensor.dim() if tensor.dim() <= 3 else 1)[:free], Dim.AUTO)
            for name, tensor in step.arguments.items()
        }


def _is_foreign(target: Any) -> bool:
    if hasattr(target, "namespace"):
        return target.namespace not in ("aten", "fulmen") and target.name() not in _CONTROL_FLOW
    return target.__module__ not in ("_operator", "math", "torch")


def _foreign_operators(program: ExportedProgram) -> list[str]:
    targets = {
        node.target
        for module in program.graph_module.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
        if node.op == "call_function"
    }
    foreign = filter(_is_foreign, targets)
    return sorted(str(each) if hasattr(each, "namespace") else each.__name__ for each in foreign)


def _fixed_rows(program: ExportedProgram) -> int | None:
    first = program.graph_signature.user_inputs[0]
    shape = next(node for node in program.graph.nodes if node.name == first).meta["val"].shape
    return int(shape[0]) if shape and str(shape[0]).isdigit() else None


def _tidy(module: torch.fx.GraphModule) -> None:
    """Drops unread metrics, and spells the rounding of sizes as an archive can hold it."""
    graph = module.graph
    for node in list(graph.nodes):
        if getattr(node.target, "namespace", "") == "fulmen" and not node.users:
            graph.erase_node(node)
        if node.target not in (math.floor, math.ceil):
            continue
        number = node.args[0]
        with graph.inserting_before(node):

            def add(function: Any, *args: Any, like: torch.fx.Node = node) -> torch.fx.Node:
                added = graph.call_function(function, args)
                values = (
                    each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in args
                )
                added.meta = {**like.meta, "val": function(*values)}
                return added

            # Truncation is one off where it has moved the number the other way.
            whole = add(math.trunc, number)
            is_up = node.target is math.ceil
            is_off = add(operator.lt if is_up else operator.gt, whole, number)
            moved = add(operator.add, whole, 1 if is_up else -1)
            node.target, node.args = torch.sym_ite, (is_off, moved, whole)
    module.recompile()


def _exported(model: torch.nn.Module, step: Step, builtins: Mapping[str, Any]) -> ExportedProgram:
    module = _as_module(model, step)
    for shapes in _shapes_to_try(step, step.dynamic_shapes):
        try:
            with for_tracing(model, builtins, step.trains), padded_for_packed(model):
                return torch.export.export(module, (), step.arguments, dynamic_shapes=shapes)
        except Read as read:
            raise ExportError(f"{step.description} uses {read}, which no graph can hold.") from None
        except Exception as error:
            failure = summary(error)
    raise ExportError(
        f"torch.export cannot trace {step.description}: {failure}. A graph cannot branch on a "
        "tensor's values, take gradients, or hand tensors to other libraries. Use torch.where or "
        "torch.cond."
    )


def trace(model: torch.nn.Module, step: Step) -> ExportedProgram:
    program = _exported(model, step, FREE_LENGTH)
    if (_fixed_rows(program) or 0) > 1:
        with suppress(ExportError):
            second = _exported(model, step, FREE_NUMBERS)
            program = program if _fixed_rows(second) else second
    if _foreign_operators(program):
        # This turns `torch.vmap` and the like into plain operations.
        with suppress(Exception):
            program = program.run_decompositions({})
    if foreign := _foreign_operators(program):
        raise ExportError(
            f"{step.description} calls operators that LibTorch lacks: {', '.join(foreign)}. "
            "Replace them with plain PyTorch operations."
        )
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            _tidy(part)
    if step.dynamic_shapes is None and (rows := _fixed_rows(program)):
        warn(
            f"{step.description} fixes the batch size, so a batch needs {rows} rows. Code that "
            "loops over the rows, or has their number written into it, does that."
        )
    return program

"""Turns a step into an ExportedProgram that fulmen can run."""

import importlib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from fulmen._error import ExportError, warn
from fulmen._steps import Step

_CONTROL_FLOW = ("cond", "while_loop", "wrap_with_autocast", "wrap_with_set_grad_enabled")


def _as_module(model: torch.nn.Module, step: Step) -> torch.nn.Module:
    """Runs the step, and has the model's own layers, so that the weights keep their names."""

    def forward(**tensors: torch.Tensor) -> dict[str, Any]:
        with _WithoutImpossibleBranches():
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
        return target.namespace != "aten" and target.name() not in _CONTROL_FLOW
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


def _warn_of_fixed_batch(program: ExportedProgram, step: Step) -> None:
    first = program.graph_signature.user_inputs[0]
    shape = next(node for node in program.graph.nodes if node.name == first).meta["val"].shape
    if shape and str(shape[0]).isdigit():
        warn(
            f"{step.description} fixes the batch size, so a batch needs {shape[0]} rows. "
            "If it calls len(x), write x.size(0)."
        )


@contextmanager
def _recurrent_layers_of_any_length() -> Iterator[None]:
    """To find their shapes, export would otherwise unroll them for the example's length."""
    with ExitStack() as stack:
        # PyTorch has these from 2.10 on.
        for name in ("lstm", "gru"):
            with suppress(ImportError):
                patches = importlib.import_module("torch.export._patches")
                stack.enter_context(getattr(patches, f"register_{name}_while_loop_decomposition")())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The tensor attribute.*_flat_weights")
        warnings.filterwarnings("ignore", "_check_is_size will be removed")
        yield


class _WithoutImpossibleBranches(TorchFunctionMode):
    """Decides LayerDrop's `if torch.rand([]) < 0.0`, which export takes for a branch on data."""

    draw: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_below = getattr(func, "__name__", "") in ("lt", "__lt__") and args[0] is self.draw
        if is_below and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        result = func(*args, **(kwargs or {}))
        self.draw = result if func is torch.rand and result.dim() == 0 else None
        return result


def trace(model: torch.nn.Module, step: Step, shapes: Mapping[str, Any] | None) -> ExportedProgram:
    module = _as_module(model, step)
    for dynamic_shapes in _shapes_to_try(step, shapes):
        try:
            with _recurrent_layers_of_any_length():
                program = torch.export.export(
                    module, (), step.arguments, dynamic_shapes=dynamic_shapes
                )
            break
        except Exception as error:
            failure = error
    else:
        cause = str(failure).strip().partition("\n")[0]
        raise ExportError(
            f"torch.export cannot trace {step.description}: {cause}\nA graph cannot branch on a "
            "tensor's values, take gradients, or hand tensors to other libraries. The traceback "
            "above shows the line."
        ) from failure
    if _foreign_operators(program):
        # This turns `torch.vmap` and the like into plain operations.
        with suppress(Exception):
            program = program.run_decompositions({})
    if foreign := _foreign_operators(program):
        raise ExportError(
            f"{step.description} calls operators that LibTorch lacks: {', '.join(foreign)}. "
            "Replace them with plain PyTorch operations."
        )
    if shapes is None:
        _warn_of_fixed_batch(program, step)
    return program

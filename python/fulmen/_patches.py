"""Has a trace go through code that branches on values or sizes, where the result does not."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch.fx import config as fx_config
from torch.overrides import TorchFunctionMode

from fulmen._classes import is_users_class


@contextmanager
def redirected(
    stand_in_for: Callable[[Any], Any], owners: list[Any] | None = None
) -> Iterator[None]:
    """Replaces functions, under whichever names they have been imported. None keeps one."""
    with ExitStack() as patches:
        held = (
            getattr(owner, "__dict__", {}) for owner in [*sys.modules.values(), *(owners or ())]
        )
        for scope in {id(each): each for each in held if isinstance(each, dict)}.values():
            for name, value in list(scope.items()):
                if type(value) is type(redirected) and (stand_in := stand_in_for(value)):
                    scope[name] = stand_in
                    patches.callback(scope.__setitem__, name, value)
        yield


class WithoutImpossibleBranches(TorchFunctionMode):
    """Decides LayerDrop's `if torch.rand([]) < 0.0`, which export takes for a branch on data."""

    draw: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_below = getattr(func, "__name__", "") in ("lt", "__lt__") and args[0] is self.draw
        if is_below and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        result = func(*args, **(kwargs or {}))
        self.draw = result if func is torch.rand and result.dim() == 0 else None
        return result


def _length(value: Any) -> Any:
    return value.size(0) if isinstance(value, torch.Tensor) and value.dim() else len(value)


#: Python's own must return a plain number, which fixes a size.
FREE_LENGTH = {"len": _length}
#: These break code that uses the names as types, so they are a second try.
FREE_NUMBERS = FREE_LENGTH | {"float": torch.sym_float, "int": torch.sym_int}


@contextmanager
def _with_builtins(model: torch.nn.Module, builtins: Mapping[str, Any]) -> Iterator[None]:
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    members = [each for cls in filter(is_users_class, classes) for each in vars(cls).values()]
    scopes = {
        id(each.__globals__): each.__globals__ for each in members if inspect.isfunction(each)
    }
    with ExitStack() as patches:
        for scope in scopes.values():
            for name in set(builtins) - set(scope):
                scope[name] = builtins[name]
                patches.callback(scope.pop, name)
        yield


def _zero_the_padding(encoder: torch.nn.TransformerEncoder, patches: ExitStack) -> None:
    """As its fast path does in evaluation, where no row has padding before a token."""
    given: dict[str, Any] = {}

    def note_masks(_module: Any, args: Any, kwargs: Any) -> None:
        given.clear()
        given.update(zip(("src", "mask", "src_key_padding_mask"), args, strict=False), **kwargs)

    def zeroed(_module: Any, _args: Any, output: torch.Tensor) -> torch.Tensor:
        padding = given.get("src_key_padding_mask")
        if padding is None or given.get("mask") is not None or output.dim() != 3:
            return output
        padding = padding != 0
        is_at_the_end = (padding[:, 1:] >= padding[:, :-1]).all()
        return output.masked_fill((padding & is_at_the_end).unsqueeze(-1), 0)

    patches.enter_context(encoder.register_forward_pre_hook(note_masks, with_kwargs=True))
    patches.enter_context(encoder.layers[-1].register_forward_hook(zeroed))


@contextmanager
def for_tracing(
    model: torch.nn.Module, builtins: Mapping[str, Any], trains: bool
) -> Iterator[None]:
    with ExitStack() as patches:
        patches.enter_context(_with_builtins(model, builtins))
        # Source lines take a third of a trace's time, and half of a graph's size.
        patches.enter_context(
            mock.patch.object(fx_config, "do_not_emit_stack_traces", True, create=True)
        )
        # To find their shapes, export would unroll these. PyTorch has the cure from 2.10 on.
        for name in ("lstm", "gru"):
            with suppress(ImportError):
                cures = importlib.import_module("torch.export._patches")
                patches.enter_context(getattr(cures, f"register_{name}_while_loop_decomposition")())
        # It reads the mask's values only to choose a kernel.
        layers = torch.nn.modules.transformer
        patches.enter_context(
            mock.patch.object(
                layers, "_detect_is_causal_mask", lambda _, hint=None, *__: bool(hint)
            )
        )
        # The fast path runs a whole layer as one operator, which autocast and LoRA cannot see into.
        has_fast_path = torch.backends.mha.get_fastpath_enabled()
        patches.callback(torch.backends.mha.set_fastpath_enabled, has_fast_path)
        torch.backends.mha.set_fastpath_enabled(False)
        for module in model.modules():
            is_nested = isinstance(module, layers.TransformerEncoder) and module.use_nested_tensor
            is_unwatched = not trains or not any(each.requires_grad for each in module.parameters())
            if has_fast_path and is_nested and not module.training and is_unwatched:
                _zero_the_padding(module, patches)
        yield

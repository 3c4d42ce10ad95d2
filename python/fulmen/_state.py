"""Runs a model without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def _containers(value: Any, found: dict[int, tuple[Any, Any]]) -> None:
    if isinstance(value, dict | list) and id(value) not in found:
        items = list(value.items() if isinstance(value, dict) else value)
        found[id(value)] = value, items
        for item in value.values() if isinstance(value, dict) else value:
            _containers(item, found)


@contextmanager
def leaving_no_trace(model: torch.nn.Module) -> Iterator[None]:
    """Starts from fixed random numbers and no gradients, and puts back what a step may change."""
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    values = [(tensor, tensor.detach().clone()) for tensor in [*model.buffers(), *frozen]]
    containers: dict[int, tuple[Any, Any]] = {}
    for module in model.modules():
        _containers(vars(module), containers)
    model.zero_grad()
    try:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            yield
    finally:
        for container, items in containers.values():
            if isinstance(container, list):
                container[:] = items
            elif [(key, id(each)) for key, each in container.items()] != [
                (key, id(each)) for key, each in items
            ]:
                container.clear()
                container.update(items)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for tensor, earlier in values:
            tensor.data = earlier if tensor.shape != earlier.shape else tensor.data.copy_(earlier)


def numbers_of(model: torch.nn.Module) -> dict[tuple[torch.nn.Module, str], float]:
    """The attributes that may be counters."""
    return {
        (module, name): value
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) in (int, float)
    }

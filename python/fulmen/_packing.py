"""Graphs for a causal model's rows laid end to end, if that gives the same loss and gradients."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fulmen._batch import Tensors, named_results
from fulmen._proof import Proof, first_difference, graph_of
from fulmen._steps import Step, parameter_names, running

_NO_LABEL = -100
_LENGTHS = (7, 2, 5, 4)


class _WithoutDropout(TorchFunctionMode):
    """Its random numbers depend on the shapes, though their effect does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.dropout:
            return args[0]
        if func is torch.nn.functional.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


def _padded(rows: list[torch.Tensor], like: Tensors) -> Tensors:
    def pad(parts: list[torch.Tensor], value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(parts, True, value)

    masks = [torch.ones_like(row) for row in rows]
    batch = {"input_ids": pad(rows, 0), "attention_mask": pad(masks, 0)}
    batch["labels"] = pad(rows, _NO_LABEL)
    return {name: batch[name].to(tensor.dtype) for name, tensor in like.items()}


def _packed(rows: list[torch.Tensor], count: int = 1) -> Tensors:
    ids = torch.cat(rows).view(count, -1)
    positions = torch.cat([torch.arange(len(row)) for row in rows]).to(ids.device).view(count, -1)
    labels = ids.masked_fill(positions == 0, _NO_LABEL)
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def _sees_other_rows(step: Step, rows: list[torch.Tensor]) -> bool:
    """Exact, since a loss in 16 bits could hide a leak."""
    # The first row changes, and the last token of the third.
    changed = [rows[0].flip(0), rows[1], torch.cat([rows[2][:-1], rows[0][:1]]), *rows[3:]]
    start = len(rows[0])
    end = start + len(rows[1]) + len(rows[2]) - 1
    first, second = (step.run(_packed(each))["logits"][0, start:end] for each in (rows, changed))
    return not torch.equal(first, second)


def packed_step(
    model: Any, step: Step, proof: Proof, trace: Callable[[Step], None], known: Step | None
) -> Step | None:
    """The same as `step`, traced for `input_ids`, `position_ids` and `labels`.

    It is `known` if that will do, as the one for training does for a model without dropout.
    """
    names = set(step.arguments)
    if (
        step.constants
        or not {"input_ids", "labels"} <= names <= {"input_ids", "labels", "attention_mask"}
        or step.arguments["labels"].shape != step.arguments["input_ids"].shape
        or "position_ids" not in parameter_names(model)
    ):
        return None

    def forward(tensors: Tensors, _: Any) -> Tensors:
        return named_results(model(**tensors, use_cache=False))

    vocabulary = model.get_input_embeddings().weight
    drawn = torch.randint(
        len(vocabulary), (sum(_LENGTHS),), generator=torch.Generator().manual_seed(0)
    )
    rows = list(drawn.to(vocabulary.device).split(_LENGTHS))
    packed = replace(step, arguments=_packed(rows, 2), function=forward, program=None)
    packed.dynamic_shapes = dict.fromkeys(
        packed.arguments, dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    )

    def scalars_of(run: Callable[[Tensors], Any], tensors: Tensors) -> Any:
        with proof.start:
            return proof.record(
                step, lambda own: {k: v for k, v in run(own).items() if v.dim() == 0}, tensors
            )

    with _WithoutDropout():
        with proof.start, running(model, step), torch.no_grad():
            if _sees_other_rows(packed, rows):
                return None
        usual = scalars_of(step.run, _padded(rows, step.arguments))
        if first_difference(usual, scalars_of(packed.run, _packed(rows))):
            return None
    if known is not None:
        with proof.start, running(model, known), torch.no_grad():
            in_its_mode = known.run(packed.arguments)["logits"]
        with proof.start, running(model, step), torch.no_grad():
            if torch.equal(in_its_mode, packed.run(packed.arguments)["logits"]):
                return known
    trace(packed)
    tensors = _packed(rows[::-1] + rows[:1])
    is_right = not first_difference(
        *(scalars_of(run, tensors) for run in (packed.run, graph_of(packed)))
    )
    return packed if is_right else None

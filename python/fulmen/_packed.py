"""Packed sequences, whose shapes depend on the data, as padded ones that give the same results."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.utils import rnn

from fulmen._patches import redirected
from fulmen._spy import Spy

_ORIGINALS = rnn.pack_padded_sequence, rnn.pad_packed_sequence


@dataclass
class _Padded:
    #: With the time first.
    values: torch.Tensor
    lengths: torch.Tensor


def _pack(input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Any:
    return _Padded(input.transpose(0, 1) if batch_first else input, lengths.long())


def _unpack(
    sequence: _Padded, batch_first: bool = False, padding_value: float = 0, total_length: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    values, lengths = sequence.values, sequence.lengths
    steps = torch.arange(values.size(0), device=values.device)
    is_padding = steps[:, None] >= lengths.to(values.device)
    values = values.masked_fill(is_padding.unsqueeze(-1), padding_value)
    return values.transpose(0, 1) if batch_first else values, lengths


def _reversed(values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Each row's own steps. The padding stays at the end."""
    steps = torch.arange(values.size(0), device=values.device)[:, None]
    order = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return values.gather(0, order.unsqueeze(-1).expand_as(values))


def _run_padded(layers: Any, usual: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, _Padded):
        return usual(input, hx)
    values, lengths = input.values, input.lengths.to(input.values.device)
    is_lstm, directions = layers.mode == "LSTM", 1 + layers.bidirectional
    if hx is None:
        zeros = values.new_zeros(len(layers.all_weights), values.size(1), layers.hidden_size)
        hx = (zeros, zeros) if is_lstm else zeros
    last_states = []
    for layer in range(layers.num_layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            is_backward = index % directions == 1
            start = [each[index : index + 1] for each in hx] if is_lstm else hx[index : index + 1]
            output = getattr(torch, layers.mode.lower())(
                _reversed(values, lengths) if is_backward else values,
                start,
                layers.all_weights[index],
                *(layers.bias, 1, 0.0, layers.training, False, False),
            )[0]
            last_states.append(output.gather(0, (lengths - 1)[None, :, None].expand_as(output[:1])))
            outputs.append(_reversed(output, lengths) if is_backward else output)
        values = torch.cat(outputs, 2)
        if layer + 1 < layers.num_layers:
            values = torch.nn.functional.dropout(values, layers.dropout, layers.training)
    hidden = torch.cat(last_states)
    # LibTorch gives the cell's state only for the last step of all.
    cell = Spy("the last cell state of an LSTM on a packed sequence")
    return _Padded(values, input.lengths), (hidden, cell) if is_lstm else hidden


def recurrent_layers(model: torch.nn.Module) -> list[torch.nn.RNNBase]:
    return [each for each in model.modules() if isinstance(each, torch.nn.RNNBase)]


@contextmanager
def padded_for_packed(model: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as patches:
        if found := [each for each in recurrent_layers(model) if "forward" not in vars(each)]:
            stand_ins = dict(zip(_ORIGINALS, (_pack, _unpack), strict=True))
            patches.enter_context(redirected(stand_ins.get))
        for layers in found:
            vars(layers)["forward"] = partial(_run_padded, layers, layers.forward)
            patches.callback(vars(layers).pop, "forward", None)
        yield

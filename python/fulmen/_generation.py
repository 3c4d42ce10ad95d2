"""Graphs that generate: "start" takes a prompt, and "next" one token and the cache."""

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import Dim

from fulmen._batch import Tensors
from fulmen._proof import graph_of
from fulmen._steps import Step, running

#: These change no greedy or sampled text, or only count beside `num_beams`.
_IDLE_SETTINGS = {
    "_from_model_config",
    "bos_token_id",
    "cache_implementation",
    "early_stopping",
    "length_penalty",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "transformers_version",
    "use_cache",
}


def _places(cache: Any) -> Iterator[tuple[Any, str]]:
    """The objects that hold a cache's tensors, each with the name of its attribute."""
    for name, value in vars(cache).items():
        if isinstance(value, torch.Tensor) and value.dim() > 0:
            yield cache, name
        for part in value if isinstance(value, list) else [value]:
            if type(part).__module__.startswith("transformers"):
                yield from _places(part)


def _as_tensors(cache: Any) -> Tensors:
    return {f"cache_{n}": getattr(*place) for n, place in enumerate(_places(cache))}


def _like(cache: Any, tensors: Tensors) -> Any:
    return copy.deepcopy(
        cache, {id(old): tensors[name] for name, old in _as_tensors(cache).items()}
    )


def settings_of(model: Any) -> dict[str, Any]:
    config = model.generation_config
    usual: dict[str, Any] = getattr(config, "_get_default_generation_params", dict)()
    settings = {
        name: value
        for name, value in config.to_diff_dict().items()
        if name not in _IDLE_SETTINGS and value is not None and value != usual.get(name)
    }
    if model.config.is_encoder_decoder:
        settings.setdefault("decoder_start_token_id", config.bos_token_id)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return {"settings": settings, **({"positions": positions} if positions else {})}


class _Decoder:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.has_encoder = model.config.is_encoder_decoder
        self.first_token = settings_of(model)["settings"].get("decoder_start_token_id")
        self.example_cache: Any = None

    def _call(self, ids: torch.Tensor, cache: Any, **others: Any) -> Any:
        others["decoder_input_ids" if self.has_encoder else "input_ids"] = ids
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            others["logits_to_keep"] = 1
        return self.model(past_key_values=cache, use_cache=cache is not None, **others)

    def begin(self, ids: torch.Tensor) -> Any:
        from transformers import DynamicCache, EncoderDecoderCache

        # Without a config it keeps all keys, and leaves a sliding window to the mask.
        if not self.has_encoder:
            return self._call(ids, DynamicCache())
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        return self._call(ids.new_full((1, 1), self.first_token), cache, input_ids=ids)

    def start(self, tensors: Tensors, _: Any = None) -> Tensors:
        output = self.begin(tensors["input_ids"])
        encoded = {"encoded": output.encoder_last_hidden_state} if self.has_encoder else {}
        return {"logits": output.logits[:, -1], **_as_tensors(output.past_key_values), **encoded}

    def next(self, tensors: Tensors, _: Any = None) -> Tensors:
        encoded = {"encoder_outputs": (tensors["encoded"],)} if self.has_encoder else {}
        output = self._call(tensors["input_ids"], _like(self.example_cache, tensors), **encoded)
        cache = _as_tensors(output.past_key_values)
        changed = {name: each for name, each in cache.items() if each is not tensors[name]}
        return {"logits": output.logits[:, -1], **changed}

    def without_cache(self, prompt: torch.Tensor, more: torch.Tensor) -> torch.Tensor:
        if not self.has_encoder:
            return self._call(torch.cat([prompt, more], 1), None).logits[:, -1]
        ids = torch.cat([more.new_full((1, 1), self.first_token), more], 1)
        return self._call(ids, None, input_ids=prompt).logits[:, -1]


def _decoded(start: Any, step: Any, prompt: torch.Tensor, more: torch.Tensor) -> Tensors:
    """The last results, which are also what the next call takes."""
    state = dict(start({"input_ids": prompt}))
    for token in more.split(1, 1) if more.numel() else ():
        del state["logits"]
        state |= step({"input_ids": token, **state})
    return state


def generation_steps(model: Any, trace: Callable[[Step], None]) -> dict[str, Step]:
    """Raises an exception if the graphs would not give Python's logits."""
    decoder = _Decoder(model)
    vocabulary = model.get_input_embeddings().weight
    drawn = torch.randint(len(vocabulary), (1, 12), generator=torch.Generator().manual_seed(0))
    ids = drawn.to(vocabulary.device)
    start = Step(
        "the start of generation", ["predict"], {"input_ids": ids[:, :5].clone()}, decoder.start
    )
    start.dynamic_shapes = {"input_ids": {1: Dim.AUTO}}
    with running(model, start):
        decoder.example_cache = decoder.begin(ids[:, :5]).past_key_values
        state = _decoded(decoder.start, decoder.next, ids[:, :5], ids[:, :2])
        longer = _decoded(decoder.start, decoder.next, ids[:, :6], ids[:, :3])
    del state["logits"]
    arguments = {"input_ids": ids[:, :1], **state}
    arguments = {
        name: each.clone(memory_format=torch.contiguous_format) for name, each in arguments.items()
    }
    step = Step("a step of generation", ["predict"], arguments, decoder.next)
    step.dynamic_shapes = {
        name: {
            dim: Dim.AUTO for dim, size in enumerate(each.shape) if size != longer[name].size(dim)
        }
        for name, each in state.items()
    }
    trace(start)
    trace(step)
    with running(model, start):
        graphs = graph_of(start), graph_of(step)
        for prompt, more in ((ids[:, :1], ids[:, 1:3]), (ids[:, :9], ids[:, 9:])):
            ours = _decoded(*graphs, prompt, more)["logits"].float()
            theirs = decoder.without_cache(prompt, more).float()
            tolerance = 5e-2 if vocabulary.element_size() == 2 else 1e-3
            if not (ours - theirs).norm() <= tolerance * theirs.norm():
                raise ValueError("its logits differ with a cache")
    return {"start": start, "next": step}

"""What a model of transformers knows of itself, and its graph does not show."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import torch

from fulmen._classes import base_class

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "normalizer.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


def _only_pretrained(model: torch.nn.Module) -> tuple[str, Any]:
    found = [(name, m) for name, m in model.named_modules() if base_class(m, "PreTrainedModel")]
    is_alone = found and all(name.startswith(found[0][0]) for name, _ in found)
    return found[0] if is_alone else ("", None)


def _foreign_weight(pretrained: Any) -> str:
    """As after peft has wrapped its layers, or a head was replaced."""
    try:
        with torch.device("meta"):
            usual = type(pretrained)(copy.deepcopy(pretrained.config))
    except Exception:
        return next(iter(pretrained.state_dict()))
    shapes = [{(k, v.shape) for k, v in each.state_dict().items()} for each in (pretrained, usual)]
    return min((name for name, _ in shapes[0] - shapes[1] or shapes[1] - shapes[0]), default="")


def _some_words(source: str) -> list[tuple[int, str]]:
    """Enough of its tokenizer to tell another one from it."""
    vocabulary = (
        json.loads(_file_beside(source, "tokenizer.json") or "{}").get("model", {}).get("vocab", {})
    )
    if isinstance(vocabulary, list):
        vocabulary = {token: place for place, (token, _) in enumerate(vocabulary)}
    words = sorted(
        (place, found[1])
        for token, place in vocabulary.items()
        if (found := re.fullmatch("(?:Ġ|▁|##)?([a-z]{3,})", token))
    )
    return words[:: len(words) // 8 + 1]


def facts_of(model: torch.nn.Module) -> dict[str, Any]:
    """For the manifest."""
    name, pretrained = _only_pretrained(model)
    if pretrained is None:
        return {}
    config = pretrained.config
    labels = [str(label) for _, label in sorted((config.id2label or {}).items())]
    has_names = "Classification" in type(pretrained).__name__ and labels[:1] != ["LABEL_0"]
    weights = pretrained.state_dict(keep_vars=True)
    tied = getattr(pretrained, "all_tied_weights_keys", {})
    return {
        "classes": labels if has_names else [],
        "is_encoder_decoder": bool(getattr(config, "is_encoder_decoder", False)),
        "pretrained": {
            "submodule": name,
            "name_or_path": str(config.name_or_path),
            "class": type(pretrained).__name__,
            "library": type(pretrained).__module__,
            "foreign_weight": _foreign_weight(pretrained),
            "words": _some_words(str(config.name_or_path)),
            "tied": [
                key for key, source in tied.items() if weights.get(key) is weights.get(source)
            ],
        },
    }


def _file_beside(source: str, name: str) -> bytes | None:
    """From the model's folder, or from what has been downloaded already."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = (
            Path(source, name)
            if source and Path(source).is_dir()
            else try_to_load_from_cache(source, name)
        )
        return Path(path).read_bytes() if isinstance(path, str | Path) else None
    except (OSError, ValueError):
        return None


def files_of(model: torch.nn.Module) -> dict[str, bytes]:
    """Those of its folder but the weights, by their records in the archive."""
    _, pretrained = _only_pretrained(model)
    if pretrained is None:
        return {}
    config = json.loads(pretrained.config.to_json_string())
    config["architectures"] = [type(pretrained).__name__]
    if "Classification" in type(pretrained).__name__:
        config["id2label"] = pretrained.config.id2label
    files = {"config.json": json.dumps(config).encode()}
    if pretrained.can_generate():
        files["generation_config.json"] = pretrained.generation_config.to_json_string().encode()
    source = str(pretrained.config.name_or_path)
    files |= {name: text for name in _PROCESSOR_FILES if (text := _file_beside(source, name))}
    # A model whose embeddings were resized has another tokenizer than its base.
    original = json.loads(_file_beside(source, "config.json") or "{}")
    if original.get("vocab_size", config.get("vocab_size")) == config.get("vocab_size"):
        files |= {
            f"tokenizer/{name}": text
            for name in _TOKENIZER_FILES
            if (text := _file_beside(source, name))
        }
    return {f"pretrained/{name}": text for name, text in files.items()}

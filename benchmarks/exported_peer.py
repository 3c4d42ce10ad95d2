"""The parts of exported.py that need PyTorch: exported_peer.py TASK ARGUMENT..."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import EXPORTED_SIZES, Json
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python"))
import fulmen  # noqa: E402


def build_model(name: str) -> Any:
    torch.manual_seed(0)
    if name == "smollm2":
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
        )
    elif name == "gpt":
        shape = {"n_layer": 12, "n_embd": 384, "n_head": 6, "vocab_size": 256}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
    else:
        shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
        config = transformers.LlamaConfig(**shape, num_hidden_layers=2, vocab_size=256)
        model = transformers.LlamaForCausalLM(config)
    model.config.use_cache = False
    return model.train()


def train_eagerly(name: str, data: str) -> Json:
    """A plain loop, with a fused optimizer and batches that are cut beforehand."""
    model, (rows, _, warm_up, _) = build_model(name), EXPORTED_SIZES[name]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    batches = load_file(data)["input_ids"].split(rows)
    for step, ids in enumerate(batches):
        if step == warm_up:
            start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
    seconds = (time.perf_counter() - start) / (len(batches) - warm_up)
    return {"seconds": seconds, "loss": loss.item()}


def prepare(name: str, folder: str) -> Json:
    rows, length, warm_up, timed = EXPORTED_SIZES[name]
    text = torch.tensor(list((Path(__file__).parent.parent / "LICENSE").read_bytes()))
    ids = text.unfold(0, length, 5)[: rows * (warm_up + timed)].contiguous()
    save_file({"input_ids": ids, "labels": ids.clone()}, f"{folder}/data")
    example = ids[:2, :12]
    fulmen.export(build_model(name), {"input_ids": example, "labels": example}, f"{folder}/m.pt2")
    return {}


def prepare_chain(layers: str, folder: str) -> Json:
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(int(layers))))
    torch.export.save(torch.export.export(model, (torch.ones(2, 4),)), f"{folder}/{layers}.pt2")
    return {}


def adapter_bytes(checkpoint: str) -> Json:
    saved = load_file(checkpoint)
    names = [name for name in saved if name.startswith("model.") and "lora_" in name]
    return {"bytes": sum(saved[name].nbytes for name in names)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

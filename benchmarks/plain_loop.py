"""PyTorch's side of real_size.py. Answers each line of JSON on stdin with one on stdout."""

import json
import resource
import sys
import time
import timeit
from collections.abc import Callable
from functools import cache
from pathlib import Path

import peer_models
import torch
from harness import LOOP_CASES, Json
from safetensors.torch import load_file, save_file
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "python"))


class WithLoss(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        case = LOOP_CASES[name]
        self.is_built_in = hasattr(peer_models, case.model)
        if self.is_built_in:
            self.net = getattr(peer_models, case.model)(**case.options)
            return
        # Only here, since it adds to the process's memory.
        from transformers import AutoConfig, AutoModelForCausalLM

        self.net = (
            AutoModelForCausalLM.from_config(AutoConfig.for_model(case.model, **case.options))
            if case.options
            else AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.float32)
        ).train()
        self.net.config.use_cache = False

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if self.is_built_in:
            return torch.nn.functional.cross_entropy(self.net(x), y.flatten())
        return self.net(input_ids=x, labels=x).loss


def prepare(name: str, folder: str, exports: bool) -> Json:
    """Writes the first weights, the data, and perhaps an archive."""
    import fulmen

    case, model = LOOP_CASES[name], WithLoss(name)
    rows = case.batch_size * (case.warm_up + case.timed)
    if case.model == "ResNet":
        x, y = torch.randn(rows, 3, case.length, case.length), torch.randint(10, (rows,))
    else:
        blocks = torch.tensor(list((ROOT / "LICENSE").read_bytes())).unfold(0, case.length + 1, 5)
        x, y = blocks[:rows, :-1].clone(), blocks[:rows, 1:].clone()
    save_file({"x": x.contiguous(), "y": y.contiguous()}, f"{folder}/data")
    if not model.is_built_in:
        fulmen.export(model.net, {"input_ids": x[:2, :12], "labels": x[:2, :12]}, f"{folder}/m.pt2")
        return {}
    model.to(memory_format=torch.contiguous_format)
    save_file(model.net.state_dict(), f"{folder}/weights")
    if exports:
        example = (x[: case.batch_size], y[: case.batch_size])
        torch.export.save(torch.export.export(model, example), f"{folder}/m.pt2")
    return {}


@cache
def loss_function(name: str, compiles: bool) -> tuple[WithLoss, Callable[..., Tensor]]:
    model = WithLoss(name)
    return model, torch.compile(model) if compiles else model


def train(name: str, folder: str, precision: str, compiles: bool) -> Json:
    """With a fused optimizer, and batches that are cut beforehand. A second call trains on."""
    case, (model, loss_of) = LOOP_CASES[name], loss_function(name, compiles)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)
    data = load_file(f"{folder}/data")
    batches = list(zip(*(data[key].split(case.batch_size) for key in "xy"), strict=True))
    for step, (x, y) in enumerate(batches):
        if step == case.warm_up:
            start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16-mixed"):
            loss = loss_of(x, y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
    return {
        "seconds": (time.perf_counter() - start) / case.timed,
        "loss": loss.item(),
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }


def product(precision: str) -> Json:
    """The shortest time for 1024 x 768 by 768 x 3072, by either of LibTorch's libraries."""
    dtype = torch.bfloat16 if precision == "bf16-mixed" else torch.float32
    x, weight = torch.randn(1024, 768, dtype=dtype), torch.randn(3072, 768, dtype=dtype)
    ways = [
        lambda: x @ weight.T,
        lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""),
    ]
    return {"seconds": min(min(timeit.repeat(way, number=1, repeat=10)) for way in ways)}


def prepare_chain(layers: int, folder: str) -> Json:
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))
    torch.export.save(torch.export.export(model, (torch.ones(2, 4),)), f"{folder}/{layers}.pt2")
    return {}


def adapter_bytes(checkpoint: str) -> Json:
    saved = load_file(checkpoint)
    names = [name for name in saved if name.startswith("model.") and "lora_" in name]
    return {"bytes": sum(saved[name].nbytes for name in names)}


if __name__ == "__main__":
    for line in sys.stdin:
        task, *arguments = json.loads(line)
        print(json.dumps(globals()[task](*arguments)), flush=True)

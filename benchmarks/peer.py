"""Lightning's side of each measurement. Answers each line of JSON with one on stdout.

The lines come as arguments, or else on stdin.
"""

import json
import logging
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import peer_models
import torch
from safetensors.torch import load_file, save_file

try:
    import lightning.pytorch as pl
except ImportError:
    import pytorch_lightning as pl

Json = dict[str, Any]
SCALE = 65536.0


def build_model(config: Json) -> torch.nn.Module:
    return getattr(peer_models, config["model"]["class_path"])(**config["model"]["init_args"])


def prepare(config: Json, rows: int) -> Json:
    """Writes the first weights and the data, which both sides then read."""
    torch.manual_seed(0)
    weights = build_model(config).state_dict()
    save_file({k: v.contiguous() for k, v in weights.items()}, config["weights_path"])
    name = config["model"]["class_path"]
    if name in ("Gpt", "Lstm"):
        text = torch.tensor(list((Path(__file__).parent.parent / "LICENSE").read_bytes()))
        blocks = text.unfold(0, 65, 1)[torch.randint(len(text) - 65, (rows,))]
        x, y = blocks[:, :-1].contiguous(), blocks[:, 1:].contiguous()
    else:
        y = torch.randint(10, (rows,))
        classes = torch.randn((10, 49) if name == "Mlp" else (10, 1, 28, 28))
        x = 0.3 * classes[y] + torch.randn_like(classes[y])
    save_file({"x": x, "y": y}, config["data"]["init_args"]["train"])
    return {}


class Timed(pl.LightningModule):
    def __init__(self, config: Json) -> None:
        super().__init__()
        self.config = config
        self.net = build_model(config)
        self.net.load_state_dict(load_file(config["weights_path"]))
        if config.get("compile"):
            self.net.compile()
        self.warm_up = config["trainer"]["callbacks"][0]["init_args"]["warm_up"]

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1].flatten())
        self.log("train_loss", loss, batch_size=len(batch[0]))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups: list[Json] = [{"params": list(self.parameters())}]
        if isinstance(self.net, peer_models.Gpt | peer_models.Lstm):
            matrices, rest = ([p for p in self.parameters() if p.dim() == n] for n in (2, 1))
            groups = [{"params": matrices}, {"params": rest, "weight_decay": 0}]
        # Fused is fastest, but Lightning refuses to clip for it under mixed precision.
        speed = "fused" if self.config["trainer"]["precision"] == "32-true" else "foreach"
        section = self.config["optimizer"]
        make = getattr(torch.optim, section["class_path"])
        return make(groups, **section["init_args"], **{speed: True})

    def on_train_batch_end(self, outputs: Json, batch: Any, index: int) -> None:
        if index + 1 not in (self.warm_up, self.trainer.max_steps):
            return
        # Also waits for a GPU to catch up.
        loss = outputs["loss"].item()
        if index + 1 == self.warm_up:
            self.start = time.perf_counter()
        if index + 1 == self.trainer.max_steps:
            seconds = (time.perf_counter() - self.start) / max(1, index + 1 - self.warm_up)
            self.result = {"seconds": seconds, "loss": loss}
            self.result["ended"] = time.time()


def float16_plugin() -> pl.plugins.MixedPrecision:
    # Left to itself, Lightning would turn 16-mixed into bfloat16 on a CPU.
    return pl.plugins.MixedPrecision(
        "16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=SCALE)
    )


def fit(config: Json) -> Json:
    options = {k: v for k, v in config["trainer"].items() if k != "callbacks"}
    has_native_type = {
        "16-mixed": torch.ops.mkldnn._is_mkldnn_fp16_supported(),
        "bf16-mixed": torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    }.get(options["precision"], True)
    if options["precision"] == "16-mixed" and options["accelerator"] == "cpu":
        del options["precision"]
        options["plugins"] = [float16_plugin()]
    data = config["data"]["init_args"]
    tensors = load_file(data["train"])
    # Batches that are cut beforehand are faster than any DataLoader.
    ranks = options["devices"]
    wholes = zip(*(tensors[name].split(ranks * data["batch_size"]) for name in "xy"), strict=True)
    batches = [(x[r::ranks].clone(), y[r::ranks].clone()) for x, y in wholes for r in range(ranks)]
    if options["accelerator"] == "cuda":
        batches = [(x.pin_memory(), y.pin_memory()) for x, y in batches]
    module = Timed(config)
    # oneDNN's LSTM throws where the CPU lacks the type.
    torch.backends.mkldnn.enabled = has_native_type or not isinstance(module.net, peer_models.Lstm)
    logger = pl.loggers.CSVLogger(options["default_root_dir"])
    trainer = pl.Trainer(**options, logger=logger, use_distributed_sampler=False)
    sampler = range(trainer.global_rank, len(batches), ranks)
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None, sampler=sampler))
    if not trainer.is_global_zero:
        sys.exit()
    return module.result


def update(tensors: int, size: int, foreach: bool) -> Json:
    """What MixedPrecision.optimizer_step does after its closure."""
    weights = [torch.ones(size, requires_grad=True) for _ in range(tensors)]
    optimizer = torch.optim.AdamW(weights, foreach=foreach)
    plugin = float16_plugin()
    plugin.scaler.scale(torch.ones(()))
    scaled = torch.linspace(-SCALE, SCALE, size)
    times = []
    for _ in range(9):
        for weight in weights:
            weight.grad = scaled.clone()
        start = time.perf_counter()
        plugin.scaler.unscale_(optimizer)
        plugin.clip_gradients(optimizer, 1.0)
        plugin.scaler.step(optimizer)
        plugin.scaler.update()
        times.append(time.perf_counter() - start)
    last = {"weight": weights[-1][0].item(), "gradient": weights[-1].grad[0].item()}
    return {"seconds": statistics.median(times[2:]), **last}


def best_update(tensors: int, size: int) -> Json:
    results = [update(tensors, size, foreach) for foreach in (False, True)]
    return min(results, key=lambda result: result["seconds"])


if __name__ == "__main__":
    logging.getLogger(pl.__name__).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    tasks: Json = {"prepare": prepare, "fit": fit, "update": best_update}
    for line in sys.argv[1:] or sys.stdin:
        task, *arguments = json.loads(line)
        print(json.dumps(tasks[task](*arguments)), flush=True)

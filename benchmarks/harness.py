"""What the benchmarks share: the models, the two sides, and taking turns.

The sides take turns, round after round, so that a machine that speeds up or slows down affects them
alike. A ratio is that of the two sides' medians.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]
Results = dict[str, list[Json]]

PEER_SCRIPT = str(Path(__file__).parent / "peer.py")
ROUNDS = int(os.environ.get("FULMEN_BENCH_ROUNDS", "15"))
# For a comparison that takes long, and whose result is far from close.
FEW_ROUNDS = min(ROUNDS, 3)
TOLERANCE = {"32-true": 2e-3, "16-mixed": 1e-2, "bf16-mixed": 3e-2}
GPT = {"block_size": 64, "bias": False, "activation": "gelu"}
ADAMW = {"class_path": "AdamW", "init_args": {"lr": 1e-3}}
SGD = {"class_path": "SGD", "init_args": {"lr": 0.05, "momentum": 0.9}}
# The class, its options, the optimizer, the batch size, and the steps to time.
MODELS: dict[str, tuple[str, Json, Json, int, int]] = {
    "mlp": ("Mlp", {"sizes": [49, 32, 10]}, ADAMW, 16, 600),
    "gpt": ("Gpt", {**GPT, "n_layer": 4, "n_head": 4, "n_embd": 128}, ADAMW, 12, 15),
    "gpt_25m": ("Gpt", {**GPT, "n_layer": 8, "n_head": 8, "n_embd": 512}, ADAMW, 8, 15),
    "gpt_gpu": ("Gpt", {**GPT, "n_layer": 6, "n_head": 6, "n_embd": 384}, ADAMW, 64, 60),
    "lstm": ("Lstm", {"embedding_size": 64, "hidden_size": 192}, SGD, 16, 30),
    "resnet": ("ResNet", {"depth": 8, "width": 16}, SGD, 64, 15),
}
GPT_768 = {"n_layer": 4, "n_head": 12, "n_embd": 768, "bias": True, "activation": "gelu_new"}
GPT_2 = {**GPT_768, "n_layer": 12, "block_size": 512, "vocab_size": 50257}
RESNET_18 = {"depth": 18, "width": 64, "in_channels": 3, "num_classes": 1000, "stem": "imagenet"}


class LoopCase(NamedTuple):
    """A model for plain_loop.py: a built-in class with its options, or one of `transformers`."""

    model: str
    options: Json
    batch_size: int
    length: int
    warm_up: int = 2
    timed: int = 3


LOOP_CASES = {
    "gpt_768": LoopCase("Gpt", {**GPT_768, "block_size": 512}, 2, 512),
    "short": LoopCase("Gpt", {**GPT_768, "block_size": 512}, 8, 512, 1, 1),
    "long": LoopCase("Gpt", {**GPT_768, "block_size": 4096}, 1, 4096, 1, 1),
    "gpt2": LoopCase("Gpt", GPT_2, 1, 512),
    "smollm2": LoopCase("HuggingFaceTB/SmolLM2-135M-Instruct", {}, 1, 512),
    "resnet18": LoopCase("ResNet", RESNET_18, 16, 224),
    "tiny": LoopCase(
        "llama",
        {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_attention_heads": 4,
            "num_hidden_layers": 2,
            "vocab_size": 256,
        },
        4,
        16,
        100,
        300,
    ),
    "deep": LoopCase(
        "gpt2", {"n_layer": 12, "n_embd": 384, "n_head": 6, "vocab_size": 256}, 8, 256, 1, 2
    ),
}


class Peer:
    """A process that stays up between rounds, since it takes seconds to import and to compile."""

    def __init__(self, *command: str) -> None:
        self.command = list(command)
        self.process = subprocess.Popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, *request: Any) -> Json:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        time.sleep(0.25)  # Its threads spin for 0.2 s before they sleep.
        return answer


class Lightning(Peer):
    def __init__(self, python: str) -> None:
        super().__init__(python, PEER_SCRIPT)


def launch(command: list[str], request: str = "", threads: int | None = None) -> Json:
    """Adds the process's peak memory, and the time from its launch to its last step."""
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)} if threads else None
    start = time.time()
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=environment,
        )
        assert process.stdin and process.stdout
        with process.stdin:
            process.stdin.write(request)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        errors.seek(0)
        assert status == 0, f"{' '.join(command)} failed:\n{errors.read()}"
    result = json.loads(output.splitlines()[0])
    return {**result, "memory": usage.ru_maxrss, "launch": result.get("ended", start) - start}


def take_turns(rounds: int, sides: Mapping[str, Callable[[], Json]]) -> Results:
    results: Results = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            results[name].append(sides[name]())
    return results


def report(work: str, results: Results, ours: str, theirs: str, key: str = "seconds") -> None:
    factor, unit = {"seconds": (1e3, "ms"), "launch": (1e3, "ms"), "memory": (1 / 1024, "MB")}[key]
    a, b = ([result[key] * factor for result in results[side]] for side in (ours, theirs))
    ratios = [y / x for x, y in zip(a, b, strict=True)]
    own, other = statistics.median(a), statistics.median(b)
    print(
        f"{work:26}{theirs:18}{own:9.5g} {unit}{other:9.5g} {unit}"
        f"{other / own:8.2f}  ({min(ratios):.2f} to {max(ratios):.2f} in "
        f"{len(ratios)} rounds)",
        flush=True,
    )


def require_same(key: str, ours: Json, theirs: Json, tolerance: float) -> None:
    if not math.isclose(ours[key], theirs[key], rel_tol=tolerance):
        sys.exit(f"The two sides did not do the same work: {key} {ours[key]} and {theirs[key]}.")


def run_config(folder: Path, precision: str, batch_size: int, warm_up: int, timed: int) -> Json:
    """The trainer and the data of a timed run."""
    off = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    data = {"train": str(folder / "data"), "batch_size": batch_size, "shuffle": False}
    return {
        "trainer": {
            "precision": precision,
            "accelerator": "cpu",
            "devices": 1,
            "max_steps": warm_up + timed,
            "gradient_clip_val": 1.0,
            "log_every_n_steps": 50,
            "default_root_dir": str(folder),
            "callbacks": [{"class_path": "Stopwatch", "init_args": {"warm_up": warm_up}}],
            **dict.fromkeys(off, False),
        },
        "data": {"class_path": "TensorData", "init_args": data},
    }


class Case:
    """One model, with its weights and data on disk for both sides."""

    def __init__(self, name: str, folder: Path, lightning: Lightning, bench: str) -> None:
        self.name, self.folder, self.lightning, self.bench = name, folder, lightning, bench
        self.model, self.options, self.optimizer, self.batch_size, self.steps = MODELS[name]
        self.warm_up = self.steps // 3
        # Enough for two ranks.
        rows = 2 * self.batch_size * (self.warm_up + self.steps)
        lightning.ask("prepare", self.config("32-true"), rows)

    def config(self, precision: str, steps: tuple[int, int] | None = None) -> Json:
        warm_up, timed = steps or (self.warm_up, self.steps)
        return {
            **run_config(self.folder, precision, self.batch_size, warm_up, timed),
            "model": {"class_path": self.model, "init_args": self.options},
            "optimizer": self.optimizer,
            "weights_path": str(self.folder / "weights"),
        }

    def command(self, config: Json) -> list[str]:
        (self.folder / "run.yaml").write_text(json.dumps(config))
        return [self.bench, "fit", "--config", str(self.folder / "run.yaml")]

    def fulmen(self, config: Json, threads: int | None = None) -> Json:
        return launch(self.command(config), threads=threads)

"""Times fulmen beside Lightning and plain LibTorch: run.py BUILD_DIR PEER_PYTHON [NAME...]

The sides take turns, round after round, so that a machine that speeds up or slows down affects them
alike. A ratio is the median of the rounds' ratios.
"""

import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Results = dict[str, list[Json]]

BENCH = str(Path(sys.argv[1]) / "benchmarks/fulmen_bench")
PEER = [sys.argv[2], str(Path(__file__).parent / "peer.py")]
ROUNDS = int(os.environ.get("FULMEN_BENCH_ROUNDS", "15"))
# For a comparison that takes long, and whose result is far from close.
FEW_ROUNDS = min(ROUNDS, 3)
TOLERANCE = {"32-true": 2e-3, "16-mixed": 1e-2, "bf16-mixed": 3e-2}
GPT = {"n_layer": 4, "n_head": 4, "n_embd": 128, "block_size": 64}
ADAMW = {"class_path": "AdamW", "init_args": {"lr": 1e-3}}
SGD = {"class_path": "SGD", "init_args": {"lr": 0.05, "momentum": 0.9}}
# The class, its options, the optimizer, the batch size, and the steps to time.
MODELS: dict[str, tuple[str, Json, Json, int, int]] = {
    "mlp": ("Mlp", {"sizes": [49, 32, 10]}, ADAMW, 16, 600),
    "gpt": ("Gpt", {**GPT, "bias": False, "activation": "gelu"}, ADAMW, 12, 15),
    "lstm": ("Lstm", {"embedding_size": 64, "hidden_size": 192}, SGD, 16, 30),
    "resnet": ("ResNet", {"depth": 8, "width": 16}, SGD, 64, 15),
}


class Lightning:
    """A process that stays up between rounds, since Lightning takes seconds to import."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            PEER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, *request: Any) -> Json:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        time.sleep(0.25)  # Its threads spin for 0.2 s before they sleep.
        return answer


def launch(command: list[str], request: str = "") -> Json:
    """Adds the process's peak memory, and the time from its launch to its last step."""
    start = time.time()
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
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
    print(
        f"{work:26}{theirs:18}{statistics.median(a):9.4g} {unit}{statistics.median(b):9.4g} {unit}"
        f"{statistics.median(ratios):8.2f}  ({min(ratios):.2f} to {max(ratios):.2f} in "
        f"{len(ratios)} rounds)",
        flush=True,
    )


def require_same(key: str, ours: Json, theirs: Json, tolerance: float) -> None:
    if not math.isclose(ours[key], theirs[key], rel_tol=tolerance):
        sys.exit(f"The two sides did not do the same work: {key} {ours[key]} and {theirs[key]}.")


def compare_updates(lightning: Lightning) -> None:
    def update(way: str, tensors: int, size: int = 250_000) -> Json:
        return launch([BENCH, "update", way, str(tensors), str(size)])

    def tenfold() -> Json:
        return {"seconds": update("fulmen", 1000)["seconds"] / 10}

    ours = partial(update, "fulmen", 100)
    pairs: list[tuple[str, int, Callable[[], Json]]] = [
        ("Lightning", FEW_ROUNDS, partial(lightning.ask, "update", 100, 250_000)),
        ("ATen fused", ROUNDS, partial(update, "aten", 100)),
        ("ATen, two passes", ROUNDS, partial(update, "aten_2", 100)),
        ("moving the bytes", ROUNDS, partial(update, "bytes", 100)),
        ("a tenth of 250M", FEW_ROUNDS, tenfold),
    ]
    for name, rounds, theirs in pairs:
        results = take_turns(rounds, {"fulmen": ours, name: theirs})
        if name.startswith(("Lightning", "ATen")):
            require_same("weight", results["fulmen"][0], results[name][0], 1e-5)
            require_same("gradient", results["fulmen"][0], results[name][0], 1e-3)
        report("update, 25M", results, "fulmen", name)
    small = {way: partial(update, way, 10_000, 64) for way in ("fulmen", "aten")}
    results = take_turns(FEW_ROUNDS, {"fulmen": small["fulmen"], "ATen fused": small["aten"]})
    report("update, 10,000 tensors", results, "fulmen", "ATen fused")


class Case:
    def __init__(self, name: str, folder: Path, lightning: Lightning) -> None:
        self.name, self.folder, self.lightning = name, folder, lightning
        self.model, self.options, self.optimizer, self.batch_size, self.steps = MODELS[name]
        self.warm_up = self.steps // 3
        rows = self.batch_size * (self.warm_up + self.steps)
        lightning.ask("prepare", self.config("32-true"), rows)

    def config(self, precision: str, steps: tuple[int, int] | None = None) -> Json:
        warm_up, timed = steps or (self.warm_up, self.steps)
        off = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        data = {"train": str(self.folder / "data"), "batch_size": self.batch_size}
        return {
            "trainer": {
                "precision": precision,
                "max_steps": warm_up + timed,
                "gradient_clip_val": 1.0,
                "log_every_n_steps": 50,
                "default_root_dir": str(self.folder),
                "callbacks": [{"class_path": "Stopwatch", "init_args": {"warm_up": warm_up}}],
                **dict.fromkeys(off, False),
            },
            "model": {"class_path": self.model, "init_args": self.options},
            "data": {"class_path": "TensorData", "init_args": data},
            "optimizer": self.optimizer,
            "weights_path": str(self.folder / "weights"),
        }

    def fulmen(self, config: Json) -> Json:
        (self.folder / "run.yaml").write_text(json.dumps(config))
        return launch([BENCH, "fit", "--config", str(self.folder / "run.yaml")])

    def compare_with_lightning(self, precision: str) -> None:
        config = theirs = self.config(precision)
        rounds = ROUNDS
        # Without native 16-bit arithmetic, one of Lightning's steps takes up to seconds.
        trial = self.lightning.ask("fit", self.config(precision, (1, 1)))
        if precision != "32-true" and trial["seconds"] > 0.2:
            theirs, rounds = self.config(precision, (1, 2)), FEW_ROUNDS
        results = take_turns(
            rounds,
            {
                "fulmen": partial(self.fulmen, config),
                "Lightning": partial(self.lightning.ask, "fit", theirs),
            },
        )
        require_same("loss", self.fulmen(theirs), results["Lightning"][0], TOLERANCE[precision])
        report(f"{self.name} step, {precision}", results, "fulmen", "Lightning")

    def compare_with_float32(self) -> None:
        sides = {
            f"own {name}": partial(self.fulmen, self.config(name))
            for name in ("16-mixed", "32-true", "bf16-mixed")
        }
        results = take_turns(ROUNDS, sides)
        for name in ("16-mixed", "bf16-mixed"):
            report(f"{self.name} step, {name}", results, f"own {name}", "own 32-true")

    def compare_with_plain_loop(self) -> None:
        words = (
            self.folder / "data",
            self.folder / "weights",
            self.warm_up,
            self.warm_up + self.steps,
        )
        plain = partial(launch, [BENCH, "plain_mlp", *map(str, words)])
        results = take_turns(
            ROUNDS,
            {"fulmen": partial(self.fulmen, self.config("32-true")), "plain LibTorch": plain},
        )
        require_same("loss", results["fulmen"][0], results["plain LibTorch"][0], 2e-3)
        report(f"{self.name} step, 32-true", results, "fulmen", "plain LibTorch")

    def compare_processes(self) -> None:
        for work, steps, key in (("first step", (1, 0), "launch"), ("peak memory", None, "memory")):
            config = self.config("32-true", steps)
            theirs = partial(launch, PEER, json.dumps(["fit", config]))
            results = take_turns(
                FEW_ROUNDS, {"fulmen": partial(self.fulmen, config), "Lightning": theirs}
            )
            report(f"{self.name}, {work}", results, "fulmen", "Lightning", key)


def main() -> None:
    known = ["update", *MODELS, "start"]
    if unknown := set(sys.argv[3:]) - set(known):
        sys.exit(f"There is no case {', '.join(unknown)}. Choose from: {', '.join(known)}, memory.")
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{cpu[1] if cpu else platform.machine()}, {threads} threads")
    print(f"{'Work':26}{'Against':18}{'fulmen':>12}{'Other':>12}  Other / fulmen")
    lightning = Lightning()
    with lightning.process, tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[3:] or known:
            if name == "update":
                compare_updates(lightning)
            elif name == "start":
                Case("gpt", Path(folder), lightning).compare_processes()
            else:
                case = Case(name, Path(folder), lightning)
                for precision in ["32-true"] if name == "mlp" else TOLERANCE:
                    case.compare_with_lightning(precision)
                if name == "mlp":
                    case.compare_with_plain_loop()
                if name == "gpt":
                    case.compare_with_float32()


if __name__ == "__main__":
    main()

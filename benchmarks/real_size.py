"""The cases of run.py that time fulmen beside a plain PyTorch loop, eager and compiled.

The case smollm2 downloads HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import json
import os
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import (
    FEW_ROUNDS,
    LOOP_CASES,
    ROUNDS,
    TOLERANCE,
    Json,
    Peer,
    Results,
    launch,
    report,
    require_same,
    run_config,
    take_turns,
)

Sides = dict[str, Callable[[], Json]]

# What fulmen's program sets for itself. It makes PyTorch faster too, and larger.
KEEP_FREED_MEMORY = ("env", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**40}")
PRODUCT_OPERATIONS = 2 * 1024 * 768 * 3072
# 6 x tokens x (matrix weights + layers x context x width).
GPT_768_OPERATIONS = 6 * 1024 * (4 * 12 * 768**2 + 256 * 768 + 4 * 512 * 768)


class Bench:
    def __init__(self, program: str, python: str, folder: Path) -> None:
        self.program, self.folder = program, folder
        self.loop = [python, str(Path(__file__).parent / "plain_loop.py")]

    def in_python(self, *request: Any) -> Json:
        return launch(self.loop, json.dumps(request))

    def prepare(self, name: str, exports: bool = False) -> None:
        self.in_python("prepare", name, str(self.folder), exports)

    def fulmen(self, name: str, model: str, *callbacks: Json, **trainer: Any) -> Json:
        case = LOOP_CASES[name]
        config = run_config(self.folder, "32-true", case.batch_size, case.warm_up, case.timed)
        config["trainer"].update(trainer)
        config["trainer"]["callbacks"] += callbacks
        if trainer.get("precision") == "16-mixed":
            # At the usual first scale, some of these few steps would be skipped.
            config["amp"] = {"init_scale": 1024}
        options: Json = case.options if model == case.model else {}
        if model != "Exported":
            config["weights_path"] = str(self.folder / "weights")
        else:
            options["path"] = str(self.folder / "m.pt2")
            if case.model not in ("Gpt", "ResNet"):
                options["inputs"] = {"input_ids": "x", "labels": "x"}
        config["model"] = {"class_path": model, "init_args": options}
        config["optimizer"] = {"class_path": "AdamW", "init_args": {"lr": 1e-4, "weight_decay": 0}}
        (self.folder / "run.yaml").write_text(json.dumps({"seed_everything": 1, **config}))
        return launch([self.program, "fit", "--config", str(self.folder / "run.yaml")])

    def against_pytorch(
        self, name: str, model: str, precision: str = "32-true", **more: Callable[[], Json]
    ) -> Results:
        """Takes turns with both of PyTorch's modes, and any more sides."""
        eager, compiled = (Peer(*KEEP_FREED_MEMORY, *self.loop) for _ in range(2))
        request = ("train", name, str(self.folder), precision)
        sides: Sides = {
            "fulmen": partial(self.fulmen, name, model, precision=precision),
            "eager": partial(eager.ask, *request, False),
            "torch.compile": partial(compiled.ask, *request, True),
            **more,
        }
        with eager.process, compiled.process:
            results = take_turns(min(ROUNDS, 5), sides)
        for peer in ("eager", "torch.compile"):
            require_same("loss", results["fulmen"][0], results[peer][0], TOLERANCE[precision])
            report(f"{name} step, {precision}", results, "fulmen", peer)
        return results

    def report_memory(self, name: str, results: Results) -> None:
        # The later rounds of a peer that stays up would add to its peak.
        first = {side: rounds[:1] for side, rounds in results.items()}
        first["eager, usual heap"] = [
            self.in_python("train", name, str(self.folder), "32-true", False)
        ]
        for peer in ("eager", "torch.compile", "eager, usual heap"):
            report(f"{name} memory", first, "fulmen", peer, "memory")

    def limit(self, precision: str) -> Json:
        times = [self.in_python("product", precision)]
        if precision == "32-true":
            times.append(launch([self.program, "product"]))
        return min(times, key=lambda result: result["seconds"])

    def gpt_768(self) -> None:
        run = partial(self.fulmen, "gpt_768")
        self.prepare("gpt_768", exports=True)
        others: Sides = {
            "own 16-mixed": partial(run, "Gpt", precision="16-mixed"),
            "as torch::nn": partial(run, "UserGpt"),
            "as Exported": partial(run, "Exported"),
            "no fast kernels": partial(run, "Gpt", fast_kernels=False),
        }
        has_bfloat16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
        has_bfloat16 &= os.environ.get("ATEN_CPU_CAPABILITY", "avx512") == "avx512"
        for precision in ["32-true", "bf16-mixed"] if has_bfloat16 else ["32-true"]:
            more = others if precision == "32-true" else {}
            limit = partial(self.limit, precision)
            results = self.against_pytorch("gpt_768", "Gpt", precision, limit=limit, **more)
            for other in more:
                tolerance = TOLERANCE["16-mixed" if "16" in other else precision]
                require_same("loss", results["fulmen"][0], results[other][0], tolerance)
                report("gpt_768 step, 32-true", results, "fulmen", other)
            rates = [PRODUCT_OPERATIONS / result["seconds"] for result in results["limit"]]
            shares = [
                GPT_768_OPERATIONS / result["seconds"] / rate
                for result, rate in zip(results["fulmen"], rates, strict=True)
            ]
            print(
                f"gpt_768 step, {precision}: {statistics.median(shares):.0%} of "
                f"{statistics.median(rates) / 1e9:.0f} GFLOP/s "
                f"({min(shares):.0%} to {max(shares):.0%})",
                flush=True,
            )

    def gpt2(self) -> None:
        self.prepare("gpt2")
        self.report_memory("gpt2", self.against_pytorch("gpt2", "Gpt"))

    def smollm2(self) -> None:
        self.prepare("smollm2")
        self.report_memory("smollm2", self.against_pytorch("smollm2", "Exported"))
        lora = {"class_path": "Lora", "init_args": {"target_modules": ["q_proj", "v_proj"]}}
        self.fulmen(
            "smollm2", "Exported", lora, enable_checkpointing=True, save_frozen_weights=False
        )
        (path,) = self.folder.rglob("last.safetensors")
        size = self.in_python("adapter_bytes", str(path))["bytes"]
        print(
            f"LoRA checkpoint: {path.stat().st_size / 1e6:.2f} MB, of {size / 1e6:.2f} MB adapters"
        )

    def resnet18(self) -> None:
        self.prepare("resnet18", exports=True)
        exported = partial(self.fulmen, "resnet18", "Exported")
        results = self.against_pytorch("resnet18", "ResNet", exported=exported)
        require_same("loss", results["fulmen"][0], results["exported"][0], TOLERANCE["32-true"])
        report("resnet18 step, 32-true", results, "fulmen", "exported")

    def context(self) -> None:
        results: Results = {}
        for side, name in (("512", "short"), ("4,096", "long")):
            self.prepare(name)
            results[side] = [self.fulmen(name, "Gpt")]
        report("context 512, memory", results, "512", "4,096", "memory")

    def tiny(self) -> None:
        self.prepare("tiny")
        self.against_pytorch("tiny", "Exported")

    def recompute(self) -> None:
        self.prepare("deep")
        callback = {"class_path": "Recompute", "init_args": {"modules": ["transformer.h.*"]}}
        kept = partial(self.fulmen, "deep", "Exported")
        results = take_turns(FEW_ROUNDS, {"recomputed": partial(kept, callback), "kept": kept})
        require_same("loss", results["recomputed"][0], results["kept"][0], 0)
        report("12 layers, recomputed", results, "recomputed", "kept")
        report("12 layers, recomputed", results, "recomputed", "kept", "memory")

    def load(self) -> None:
        sides: Sides = {}
        for layers in (300, 3000):
            self.in_python("prepare_chain", layers, str(self.folder))
            archive = f"{self.folder}/{layers}.pt2"
            sides[f"{layers:,} layers"] = partial(launch, [self.program, "load", archive])
        report("loading 300 layers", take_turns(ROUNDS, sides), "300 layers", "3,000 layers")


CASES = ["gpt_768", "gpt2", "smollm2", "resnet18", "context", "tiny", "recompute", "load"]

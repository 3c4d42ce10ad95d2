"""Times exported models beside eager PyTorch, and recomputation: exported.py BUILD_DIR [NAME...]

It downloads HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import (
    EXPORTED_SIZES,
    FEW_ROUNDS,
    ROUNDS,
    Json,
    launch,
    report,
    require_same,
    take_turns,
)

PEER = [sys.executable, str(Path(__file__).parent / "exported_peer.py")]
# What fulmen's program sets for itself. It makes eager PyTorch faster too.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def in_python(*words: str) -> Json:
    """Not in this process, since a child's peak memory starts at its parent's."""
    return launch([*PEER, *words])


class ExportedCase:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        in_python("prepare", name, str(folder))

    def fulmen(self, *callbacks: Json, **trainer: Any) -> Json:
        rows, _, warm_up, timed = EXPORTED_SIZES[self.name]
        stopwatch = {"class_path": "Stopwatch", "init_args": {"warm_up": warm_up}}
        off = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        config = {
            "seed_everything": 1,
            "trainer": {
                "accelerator": "cpu",
                "max_steps": warm_up + timed,
                "gradient_clip_val": 1.0,
                "default_root_dir": "runs",
                "callbacks": [stopwatch, *callbacks],
                **dict.fromkeys(off, False),
                **trainer,
            },
            "model": {"class_path": "Exported", "init_args": {"path": "m.pt2"}},
            "data": {
                "class_path": "TensorData",
                "init_args": {"train": "data", "batch_size": rows},
            },
            "optimizer": {"class_path": "AdamW", "init_args": {"lr": 1e-4}},
        }
        (self.folder / "run.yaml").write_text(json.dumps(config))
        bench = f"{sys.argv[1]}/benchmarks/fulmen_bench"
        return launch([bench, "fit", "--config", str(self.folder / "run.yaml")])

    def compare_with_eager(self) -> None:
        def eager(keeps_memory: bool) -> Json:
            settings = [f"{key}={value}" for key, value in KEEP_FREED_MEMORY.items()]
            words = [*PEER, "train_eagerly", self.name, str(self.folder / "data")]
            return launch(["env", *(settings if keeps_memory else []), *words])

        sides: dict[str, Callable[[], Json]] = {
            "fulmen": self.fulmen,
            "eager": partial(eager, False),
            "eager, our malloc": partial(eager, True),
        }
        results = take_turns(min(ROUNDS, 5) if self.name == "tiny" else FEW_ROUNDS, sides)
        for peer in list(sides)[1:]:
            require_same("loss", results["fulmen"][0], results[peer][0], 2e-3)
            report(f"{self.name} step", results, "fulmen", peer)
            report(f"{self.name} memory", results, "fulmen", peer, "memory")

    def measure_lora_checkpoint(self) -> None:
        lora = {"class_path": "Lora", "init_args": {"target_modules": ["q_proj", "v_proj"]}}
        self.fulmen(lora, enable_checkpointing=True, save_frozen_weights=False)
        (path,) = self.folder.rglob("last.safetensors")
        size = in_python("adapter_bytes", str(path))["bytes"]
        print(
            f"LoRA checkpoint: {path.stat().st_size / 1e6:.2f} MB, of {size / 1e6:.2f} MB adapters"
        )

    def compare_with_recomputation(self) -> None:
        recompute = {"class_path": "Recompute", "init_args": {"modules": ["transformer.h.*"]}}
        sides: dict[str, Callable[[], Json]] = {
            "recomputed": partial(self.fulmen, recompute),
            "kept": self.fulmen,
        }
        results = take_turns(FEW_ROUNDS, sides)
        require_same("loss", results["recomputed"][0], results["kept"][0], 0)
        report("12 layers, recomputed", results, "recomputed", "kept")
        report("12 layers, recomputed", results, "recomputed", "kept", "memory")


def compare_loading(folder: Path) -> None:
    def load(layers: int) -> Json:
        return launch([f"{sys.argv[1]}/benchmarks/fulmen_bench", "load", f"{folder}/{layers}.pt2"])

    for layers in (300, 3000):
        in_python("prepare_chain", str(layers), str(folder))
    results = take_turns(ROUNDS, {"300": partial(load, 300), "3,000 layers": partial(load, 3000)})
    report("loading 300 layers", results, "300", "3,000 layers")


def main() -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    for name in sys.argv[2:] or [*EXPORTED_SIZES, "load"]:
        with tempfile.TemporaryDirectory() as folder:
            if name == "load":
                compare_loading(Path(folder))
                continue
            case = ExportedCase(name, Path(folder))
            case.compare_with_recomputation() if name == "gpt" else case.compare_with_eager()
            if name == "smollm2":
                case.measure_lora_checkpoint()


if __name__ == "__main__":
    main()

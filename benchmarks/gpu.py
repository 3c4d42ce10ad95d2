"""The figures of `./dev gpu-check`, against their targets: gpu.py BUILD_DIR cuda|cpu PART

With cpu it rehearses: the same cases at the same sizes, for fewer steps, and judges no speed.
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import FEW_ROUNDS, TOLERANCE, Case, Json, Lightning, launch, require_same, take_turns

BUILD, ACCELERATOR, PART = sys.argv[1:]
BENCH = str(Path(BUILD) / "benchmarks/fulmen_bench")
ON_GPU = ACCELERATOR == "cuda"
KERNELS = ("aten", "cuda")


def judge(what: str, figure: float, target: str, is_met: bool) -> bool:
    verdict = ("met" if is_met else "MISSED") if ON_GPU else "rehearsal"
    print(f"{what:64}{figure:8.3g}  target {target:14}{verdict}")
    return is_met or not ON_GPU


def check_update() -> bool:
    """The target is for the better of the two kinds of kernels."""
    sizes = ["100", "2500000", "20" if ON_GPU else "1"]
    results = {k: launch([BENCH, "device_update", ACCELERATOR, k, *sizes]) for k in KERNELS}
    require_same("weight", results["aten"], results["cuda"], 1e-5)
    for kernels, result in results.items():
        milliseconds, share = result["seconds"] * 1e3, result["share_of_copy"]
        print(f"{kernels} kernels: {milliseconds:.2f} ms, {share:.0%} of the bandwidth of a copy")
    best = max(result["share_of_copy"] for result in results.values())
    return judge("update, share of the copy bandwidth", best, "0.8 or more", best >= 0.8)


def on_device(case: Case, precision: str, **more: object) -> Json:
    config = case.config(precision, None if ON_GPU else (1, 1))
    config["trainer"].update(accelerator=ACCELERATOR, **more)
    return config


def check_speed(case: Case, precision: str) -> bool:
    sides = {
        kernels: partial(case.fulmen, on_device(case, precision, update_kernels=kernels))
        for kernels in KERNELS
    }
    sides["Lightning"] = partial(case.lightning.ask, "fit", on_device(case, precision))
    compiled = {**on_device(case, precision), "compile": True}
    sides["torch.compile"] = partial(case.lightning.ask, "fit", compiled)
    results = take_turns(FEW_ROUNDS if ON_GPU else 1, sides)
    seconds = {side: statistics.median(r["seconds"] for r in rs) for side, rs in results.items()}
    print(", ".join(f"{side} {value * 1e3:.2f} ms" for side, value in seconds.items()))
    for kernels in KERNELS:
        require_same("loss", results[kernels][0], results["Lightning"][0], TOLERANCE["bf16-mixed"])
    require_same("loss", results["aten"][0], results["torch.compile"][0], TOLERANCE["bf16-mixed"])
    compiled = seconds["torch.compile"] / seconds["aten"]
    print(f"Lightning with torch.compile over the default: {compiled:.3g}")
    ratio = seconds["Lightning"] / seconds["aten"]
    what = f"{case.name} step in {precision}, eager Lightning over the default"
    return judge(what, ratio, "1.5 or more", ratio >= 1.5)


def main() -> int:
    if PART == "update":
        return 0 if check_update() else 1
    lightning = Lightning(sys.executable)
    with lightning.process, tempfile.TemporaryDirectory() as folder:
        return 0 if check_speed(Case("gpt_gpu", Path(folder), lightning, BENCH), "16-mixed") else 1


if __name__ == "__main__":
    sys.exit(main())

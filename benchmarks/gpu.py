"""The figures of `./dev gpu-check`, against their targets: gpu.py BUILD_DIR cuda|cpu

With cpu it only rehearses, on small sizes, and judges nothing.
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import FEW_ROUNDS, TOLERANCE, Case, Json, Lightning, launch, require_same, take_turns

BENCH = str(Path(sys.argv[1]) / "benchmarks/fulmen_bench")
ACCELERATOR = sys.argv[2]
ON_GPU = ACCELERATOR == "cuda"
KERNELS = ("aten", "cuda")


def judge(what: str, figure: float, target: str, is_met: bool) -> bool:
    verdict = ("met" if is_met else "MISSED") if ON_GPU else "rehearsal"
    print(f"{what:64}{figure:8.3g}  target {target:14}{verdict}", flush=True)
    return is_met or not ON_GPU


def check_update() -> bool:
    """ATen's figure is for comparison; the target is for the better of the two."""
    size = 2_500_000 if ON_GPU else 10_000
    results = {
        kernels: launch([BENCH, "device_update", ACCELERATOR, kernels, "100", str(size)])
        for kernels in KERNELS
    }
    require_same("weight", results["aten"], results["cuda"], 1e-5)
    shares = {kernels: result["share_of_copy"] for kernels, result in results.items()}
    for kernels, share in shares.items():
        print(f"update with {kernels} kernels: {share:.0%} of the bandwidth of a copy")
    best = max(shares.values())
    return judge("update, share of the copy bandwidth", best, "0.8 or more", best >= 0.8)


def on_device(case: Case, precision: str, **more: str) -> Json:
    config = case.config(precision, None if ON_GPU else (1, 1))
    config["trainer"].update(accelerator=ACCELERATOR, **more)
    return config


def check_waits(case: Case) -> bool:
    waits = max(
        case.fulmen(on_device(case, precision, update_kernels=kernels))["waits"]
        for precision in ("32-true", "16-mixed", "O2")
        for kernels in KERNELS
    )
    return judge(f"{case.name}, host waits per step", waits, "0", waits == 0)


def check_speed(case: Case, precision: str) -> bool:
    sides = {
        kernels: partial(case.fulmen, on_device(case, precision, update_kernels=kernels))
        for kernels in KERNELS
    }
    sides["Lightning"] = partial(case.lightning.ask, "fit", on_device(case, precision))
    results = take_turns(FEW_ROUNDS, sides)
    require_same("loss", results["aten"][0], results["Lightning"][0], TOLERANCE["bf16-mixed"])
    seconds = {side: statistics.median(r["seconds"] for r in rs) for side, rs in results.items()}
    print(", ".join(f"{side} {value * 1e3:.2f} ms" for side, value in seconds.items()))
    ratio = seconds["Lightning"] / seconds["aten"]
    what = f"{case.name} step in {precision}, eager Lightning over the default"
    return judge(what, ratio, "1.5 or more", ratio >= 1.5)


def main() -> int:
    met = [check_update()]
    lightning = Lightning(sys.executable)
    with lightning.process, tempfile.TemporaryDirectory() as folder:
        for name in ("mlp", "resnet", "lstm", "gpt_gpu" if ON_GPU else "gpt"):
            case = Case(name, Path(folder), lightning, BENCH)
            met.append(check_waits(case))
        met.append(check_speed(case, "16-mixed"))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

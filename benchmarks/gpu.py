"""The figures of `./dev gpu-check`, against their targets: gpu.py BUILD_DIR cuda|cpu PART

With cpu it rehearses: the same cases at the same sizes, for fewer steps, and judges no speed.
"""

import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from harness import FEW_ROUNDS, TOLERANCE, Case, Json, Lightning, launch, require_same, take_turns

BUILD, ACCELERATOR, PART = sys.argv[1:]
BENCH = str(Path(BUILD) / "benchmarks/fulmen_bench")
ON_GPU = ACCELERATOR == "cuda"
KERNELS = ("aten", "cuda")
Check = Callable[[], bool]
MakeCase = Callable[[str], Case]


def judge(what: str, figure: float, target: str, is_met: bool, needs_gpu: bool = True) -> bool:
    is_judged = ON_GPU or not needs_gpu
    verdict = ("met" if is_met else "MISSED") if is_judged else "rehearsal"
    print(f"{what:64}{figure:8.3g}  target {target:14}{verdict}")
    return is_met or not is_judged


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


def check_no_waits(case: Case) -> bool:
    waits = max(
        case.fulmen(on_device(case, precision, update_kernels=kernels))["waits"]
        for precision in ("32-true", "16-mixed", "bf16-mixed", "O2")
        for kernels in KERNELS
    )
    return judge(f"{case.name}, host waits per step", waits, "0", waits == 0, needs_gpu=False)


def check_one_wait(case: Case, callback: str, precision: str, needs_gpu: bool) -> bool:
    """A count of 0 means something only if the counter can count."""
    config = on_device(case, precision, update_kernels="aten")
    config["trainer"]["callbacks"].insert(0, callback)
    waits = case.fulmen(config)["waits"]
    what = f"{callback} in {precision}, host waits per step"
    return judge(what, waits, "1", waits == 1, needs_gpu)


def check_speed(case: Case, precision: str) -> bool:
    sides = {
        kernels: partial(case.fulmen, on_device(case, precision, update_kernels=kernels))
        for kernels in KERNELS
    }
    sides["Lightning"] = partial(case.lightning.ask, "fit", on_device(case, precision))
    results = take_turns(FEW_ROUNDS if ON_GPU else 1, sides)
    seconds = {side: statistics.median(r["seconds"] for r in rs) for side, rs in results.items()}
    print(", ".join(f"{side} {value * 1e3:.2f} ms" for side, value in seconds.items()))
    for kernels in KERNELS:
        require_same("loss", results[kernels][0], results["Lightning"][0], TOLERANCE["bf16-mixed"])
    ratio = seconds["Lightning"] / seconds["aten"]
    what = f"{case.name} step in {precision}, eager Lightning over the default"
    return judge(what, ratio, "1.5 or more", ratio >= 1.5)


def checks_of(part: str, case_of: MakeCase) -> Iterator[Check]:
    if part == "update":
        yield check_update
    elif part == "speed":
        yield lambda: check_speed(case_of("gpt_gpu"), "16-mixed")
    else:
        for name in ("mlp", "resnet", "lstm", "gpt_gpu"):
            yield partial(lambda model: check_no_waits(case_of(model)), name)
        yield lambda: check_one_wait(case_of("mlp"), "ReadsLoss", "32-true", needs_gpu=True)
        yield lambda: check_one_wait(case_of("mlp"), "LearningRateMonitor", "O2", needs_gpu=False)


def passes(check: Check) -> bool:
    try:
        return check()
    except (Exception, SystemExit):
        traceback.print_exc()
        return False


def main() -> int:
    lightning = Lightning(sys.executable)
    with lightning.process, tempfile.TemporaryDirectory() as folder:
        case_of = partial(Case, folder=Path(folder), lightning=lightning, bench=BENCH)
        met = [passes(check) for check in checks_of(PART, case_of)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Times fulmen on the CPU beside its peers: run.py BUILD_DIR PEER_PYTHON [NAME...]"""

import json
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import language_models
import real_size
from harness import (
    FEW_ROUNDS,
    ROUNDS,
    TOLERANCE,
    Case,
    Json,
    Lightning,
    launch,
    report,
    require_same,
    take_turns,
)

BENCH = str(Path(sys.argv[1]) / "benchmarks/fulmen_bench")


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


class CpuCase(Case):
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
            theirs = partial(launch, self.lightning.command, json.dumps(["fit", config]))
            results = take_turns(
                FEW_ROUNDS, {"fulmen": partial(self.fulmen, config), "Lightning": theirs}
            )
            report(f"{self.name}, {work}", results, "fulmen", "Lightning", key)

    def compare_ranks(self) -> None:
        """Every rank has one thread and a whole batch, so a step of two does twice the work."""
        one = self.config("32-true")
        two = {**one, "trainer": {**one["trainer"], "devices": 2}}

        def two_steps_alone() -> Json:
            return {"seconds": 2 * self.fulmen(one, threads=1)["seconds"]}

        def side_by_side() -> Json:
            """What this machine's cores give two processes that never wait for each other."""
            run = partial(launch, self.command(one), threads=1)
            with ThreadPoolExecutor() as pool:
                runs = [pool.submit(run), pool.submit(run)]
            return {"seconds": max(each.result()["seconds"] for each in runs)}

        ours = partial(self.fulmen, two, threads=1)
        sides: dict[str, Callable[[], Json]] = {
            "one rank": two_steps_alone,
            "fulmen": ours,
            "two lone runs": side_by_side,
        }
        results = take_turns(ROUNDS, sides)
        report(f"{self.name}, 2 ranks", results, "fulmen", "one rank")
        report(f"{self.name}, 2 ranks", results, "fulmen", "two lone runs")
        # As an argument, since Lightning starts its second rank by running the command again.
        ddp = partial(launch, [*self.lightning.command, json.dumps(["fit", two])], threads=1)
        results = take_turns(min(ROUNDS, 7), {"fulmen": ours, "Lightning's DDP": ddp})
        require_same("loss", results["fulmen"][0], results["Lightning's DDP"][0], 2e-3)
        report(f"{self.name}, 2 ranks", results, "fulmen", "Lightning's DDP")

    def compare_strategies(self) -> None:
        """The memory is that of the larger rank."""
        config = self.config("32-true", (2, 6))

        def under(strategy: str) -> Json:
            trainer = {**config["trainer"], "devices": 2, "strategy": strategy}
            return self.fulmen({**config, "trainer": trainer}, threads=1)

        results = take_turns(
            min(ROUNDS, 7), {"zero": partial(under, "zero"), "own ddp": partial(under, "ddp")}
        )
        require_same("loss", results["zero"][0], results["own ddp"][0], 0)
        report(f"{self.name} step, zero", results, "zero", "own ddp")
        report(f"{self.name} memory, zero", results, "zero", "own ddp", "memory")


def main() -> None:
    known = ["update", "mlp", "gpt", "lstm", "resnet", "start", "ranks", "zero"]
    known += real_size.CASES + language_models.CASES
    if unknown := set(sys.argv[3:]) - set(known):
        sys.exit(f"There is no case {', '.join(unknown)}. Choose from: {', '.join(known)}, memory.")
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{cpu[1] if cpu else platform.machine()}, {threads} threads")
    print(f"{'Work':26}{'Against':18}{'fulmen':>12}{'Other':>12}  Other / fulmen")
    lightning = Lightning(sys.argv[2])
    with lightning.process, tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[3:] or known:
            if name in real_size.CASES:
                with tempfile.TemporaryDirectory() as own:
                    getattr(real_size.Bench(BENCH, sys.argv[2], Path(own)), name)()
            elif name in language_models.CASES:
                getattr(language_models.LanguageBench(BENCH, sys.argv[2], Path(folder)), name)()
            elif name == "update":
                compare_updates(lightning)
            elif name == "start":
                CpuCase("gpt", Path(folder), lightning, BENCH).compare_processes()
            elif name == "ranks":
                CpuCase("gpt", Path(folder), lightning, BENCH).compare_ranks()
            elif name == "zero":
                CpuCase("gpt_25m", Path(folder), lightning, BENCH).compare_strategies()
            else:
                case = CpuCase(name, Path(folder), lightning, BENCH)
                for precision in ["32-true"] if name == "mlp" else TOLERANCE:
                    case.compare_with_lightning(precision)
                if name == "mlp":
                    case.compare_with_plain_loop()
                if name == "gpt":
                    case.compare_with_float32()


if __name__ == "__main__":
    main()

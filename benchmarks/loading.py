"""Times the reading of tables and pictures beside Python's libraries.

loading.py BUILD_DIR PYTHON_WITH_TORCHVISION [tables | pictures]
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import ROUNDS, Json, Results, launch, report, require_same, take_turns

BUILD, TORCHVISION, *CHOSEN = sys.argv[1:]
BENCH = f"{BUILD}/benchmarks/fulmen_bench"
ENGINES = ("c", "pyarrow")


def peer(python: str, *words: object) -> Json:
    return launch([python, str(Path(__file__).parent / "loading_peer.py"), *map(str, words)])


def first_batch(path: Path) -> Json:
    """A whole run of one step, from the program's launch."""
    result = launch(
        [
            *(BENCH, "fit", "--model=Mlp", "--trainer.max_steps=1", "--trainer.logger=false"),
            *("--trainer.enable_checkpointing=false", "--trainer.callbacks=Stopwatch"),
            *("--data=TableData", f"--data.path={path}", "--data.target=label"),
        ]
    )
    return {**result, "seconds": result["launch"]}


def median(results: Results, side: str, key: str) -> float:
    return statistics.median(result[key] for result in results[side])


def tables(folder: Path) -> None:
    for numbers, texts in [(16, 4), (20, 0), (50, 0)]:
        paths = {rows: folder / f"{rows}.csv" for rows in (100, 10**6, 10**7)}
        for rows, path in paths.items():
            peer(sys.executable, "write_table", path, rows, numbers, texts)
        sides = {str(rows): partial(first_batch, path) for rows, path in paths.items()}
        sides |= {
            engine: partial(peer, sys.executable, "table", paths[10**6], engine)
            for engine in ENGINES
        }
        results = take_turns(min(ROUNDS, 5), sides)
        work = f"{numbers} numbers, {texts} texts"
        for key in ("seconds", "memory"):
            for other in (*ENGINES, str(10**7)):
                report(work, results, str(10**6), other, key)
        # Python's side is timed without its start, too.
        own = median(results, str(10**6), "seconds") - median(results, "100", "seconds")
        ratios = (f"{median(results, engine, 'seconds') / own:.2f}" for engine in ENGINES)
        print(f"{work:26}{own:.2f} s more than a run on 100 rows: ratios {' and '.join(ratios)}")
        tensors = results["c"][0]["tensors"]
        peak, idle = (median(results, str(rows), "memory") for rows in (10**6, 100))
        print(
            f"{work:26}peak: {peak / tensors:.2f} times the tensors' {tensors / 1024:.0f} MB; "
            f"{(peak - idle) / tensors:.2f} without the {idle / 1024:.0f} MB of a run on 100 rows"
        )


def pictures(folder: Path) -> None:
    peer(sys.executable, "write_pictures", folder / "pictures")
    for workers in ("1", "2"):
        sides = {
            "fulmen": partial(launch, [BENCH, "pictures", str(folder / "pictures"), workers]),
            "torchvision": partial(peer, TORCHVISION, "pictures", folder / "pictures", workers),
        }
        results = take_turns(min(ROUNDS, 5), sides)
        require_same("mean", results["fulmen"][0], results["torchvision"][0], 0.2)
        report(f"2048 JPEGs, {workers} worker(s)", results, "fulmen", "torchvision")


if __name__ == "__main__":
    for case in (tables, pictures):
        if case.__name__ in CHOSEN or not CHOSEN:
            with tempfile.TemporaryDirectory() as temporary:
                case(Path(temporary))

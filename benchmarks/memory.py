"""Measures memory over 100,000 steps, and its start on large text: memory.py FULMEN"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def megabytes(pid: int) -> dict[str, float]:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    cells = [line.split() for line in lines if line.endswith(" kB")]
    return {name.rstrip(":"): int(size) / 1024 for name, size, _ in cells}


def watch(options: list[str], steps: list[int]) -> Iterator[tuple[float, dict[str, float]]]:
    """Yields the time since the launch and the memory, as the run's log passes each step."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.argv[1], "fit", *options, f"--trainer.default_root_dir={folder}"]
        command += ["--trainer.log_every_n_steps=1", "--trainer.max_epochs=-1"]
        log = Path(folder) / "version_0/metrics.csv"
        start = time.monotonic()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                for step in steps:
                    while last_step(log) < step - 1:
                        assert process.poll() is None, f"this failed: {' '.join(command)}"
                        time.sleep(0.002 if step == 1 else 0.05)
                    yield time.monotonic() - start, megabytes(process.pid)
            finally:
                process.kill()


def last_step(log: Path) -> int:
    if not log.exists():
        return -1
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 1000))
        cell = file.read().split(b"\n")[-2].split(b",")[0]
    return int(cell) if cell.isdigit() else -1


def over_many_steps() -> None:
    case = ROOT / "tests/reference/cases/fp32_sgd"
    options = [f"--config={case}/config.yaml", f"--data.val={case}/data.safetensors"]
    options += ["--trainer.precision=16-mixed", "--optimizer=AdamW", "--optimizer.lr=1e-3"]
    options += ["--data.batch_size=1", "--data.shuffle=true", "--trainer.limit_val_batches=2"]
    options += ["--trainer.gradient_clip_val=1", "--trainer.callbacks=ModelCheckpoint"]
    steps = [1_000, 10_000, 50_000, 100_000]
    print("Mlp in 16-mixed, with validation, checkpoints and a log row per step")
    for step, (_, memory) in zip(steps, watch(options, steps), strict=True):
        print(f"  step {step:7,}: {memory['VmRSS']:6.1f} MB resident")


def on_large_text() -> None:
    piece = ((ROOT / "LICENSE").read_bytes() * 100)[:1_000_000]
    results: dict[int, list[tuple[float, float]]] = {100: [], 1000: []}
    with tempfile.TemporaryDirectory() as folder:
        for size in results:
            with open(f"{folder}/{size}.txt", "wb") as file:
                file.writelines([piece] * size)
        for _ in range(7):
            for size, runs in results.items():
                options = ["--model=Gpt", "--data=TextData", f"--data.path={folder}/{size}.txt"]
                runs += [(seconds, memory["RssAnon"]) for seconds, memory in watch(options, [1])]
    print("Gpt on TextData, at the first step (medians of 7)")
    for size, runs in results.items():
        seconds, private = (statistics.median(column) for column in zip(*runs, strict=True))
        print(f"  {size:4} MB of text: {seconds:.2f} s after launch, {private:.1f} MB private")


if __name__ == "__main__":
    on_large_text()
    over_many_steps()

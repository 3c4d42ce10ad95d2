"""Trains a reference case as two nodes on loopback: under_torchrun.py FULMEN

Run it with a Python that has PyTorch, whose torchrun starts each node.
"""

import csv
import math
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

CASE = Path(__file__).parent / "reference/cases/fp16_accumulate_overflow"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def steps_in(path: Path) -> list[tuple[float, float]]:
    with path.open() as file:
        rows = [row for row in csv.DictReader(file) if row["step_skipped"]]
    return [(float(row["train_loss"]), float(row["loss_scale"])) for row in rows]


def train(meeting: list[str], per_node: int, wrapper: tuple[str, ...] = ()) -> None:
    with tempfile.TemporaryDirectory() as runs:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", *meeting]
        torchrun += [f"--nproc-per-node={per_node}", "--no-python"]
        fit = [
            *wrapper,
            sys.argv[1],
            "fit",
            f"--config={CASE}/config.yaml",
            "--trainer.num_nodes=2",
        ]
        fit += [f"--data.batch_size={8 // per_node}", f"--trainer.default_root_dir={runs}"]
        nodes = [subprocess.Popen([*torchrun, f"--node-rank={rank}", *fit]) for rank in (0, 1)]
        try:
            assert [node.wait(timeout=120) for node in nodes] == [0, 0]
        finally:
            for node in nodes:
                node.terminate()
        folders = sorted(Path(runs).iterdir())
        assert len(folders) == (3 if wrapper else 1)
        ours = steps_in(folders[-1] / "metrics.csv")
    for step, wanted in zip(ours, steps_in(CASE / "expected/metrics.csv"), strict=True):
        assert step[1] == wanted[1], (step, wanted)
        assert math.isclose(step[0], wanted[0], rel_tol=1e-2) or math.isnan(wanted[0]), (
            step,
            wanted,
        )


if __name__ == "__main__":
    train(["--master-addr=127.0.0.1", f"--master-port={free_port()}"], per_node=1)
    # As after restarts, later jobs meet in a store that holds the keys of earlier ones.
    thrice = ("sh", "-c", '"$@" && "$@" && "$@"', "sh")
    train(["--master-addr=127.0.0.1", f"--master-port={free_port()}"], per_node=1, wrapper=thrice)
    elastic = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    train([*elastic, "--local-addr=127.0.0.1"], per_node=2)
    print("Under torchrun, two nodes agree with Lightning's one process.")

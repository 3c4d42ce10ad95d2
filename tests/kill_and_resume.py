"""Kills a run that saves often with SIGKILL at random moments, and resumes it each time.

Fails if a checkpoint is ever unreadable, if a log is torn, if a temporary file stays, or if the
final state differs from an unbroken run's. It reads checkpoints as docs/formats.md says to.
"""

import argparse
import csv
import json
import random
import struct
import subprocess
import tempfile
import time
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STEPS_PER_KILL = 12
CONFIG = """
seed_everything: 3
trainer:
  precision: 16-mixed
  accumulate_grad_batches: 2
  gradient_clip_val: 1
  val_check_interval: 7
  limit_val_batches: 2
  log_every_n_steps: 1
  enable_model_summary: false
  callbacks: [AutoClip, {class_path: ModelCheckpoint, init_args: {every_n_train_steps: 1}}]
amp: {init_scale: 1.0e+6, growth_interval: 9}
model: {class_path: Gpt, init_args: {n_layer: 1, n_embd: 32, block_size: 16, dropout: 0.1}}
data: {class_path: TextData, init_args: {block_size: 16, batch_size: 16}}
optimizer: AdamW
lr_scheduler: {class_path: WarmupCosineLR, interval: step}
ckpt_path: last
"""


def read_checkpoint(path: Path) -> tuple[dict[str, bytes], int]:
    """Checks the checksum. Returns each tensor's bytes, and the number of batches trained on."""
    file = path.read_bytes()
    (size,) = struct.unpack_from("<Q", file)
    header = json.loads(file[8 : 8 + size])
    metadata = header.pop("__metadata__")
    checksum = metadata.pop("fulmen_checksum")
    fields = [text.encode() for entry in sorted(metadata.items()) for text in entry]
    tensors = {}
    for name, entry in sorted(header.items()):
        begin, end = entry["data_offsets"]
        tensors[name] = file[8 + size + begin : 8 + size + end]
        shape = struct.pack(f"<{len(entry['shape'])}q", *entry["shape"])
        fields += [name.encode(), entry["dtype"].encode(), shape, tensors[name]]
    crc = zlib.crc32(b"".join(struct.pack("<Q", len(field)) + field for field in fields))
    assert f"{crc:08x}" == checksum, f"{path} is damaged"
    return tensors, int(metadata["fulmen_batches"])


def newest_run(root: Path) -> Path:
    return max(root.glob("version_*"), key=lambda run: int(run.name[8:]), default=root)


def check_files(run: Path) -> int:
    """Returns the batches in the run's newest checkpoint."""
    for log in run.glob("metrics.csv"):
        lines = log.read_text().split("\n")[:-1]
        assert len({len(row) for row in csv.reader(lines)}) == 1, f"{log} is torn"
    return max((read_checkpoint(path)[1] for path in run.rglob("*.safetensors")), default=0)


def run_to_end(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def kill_after(command: list[str], seconds: float, *, from_launch: bool) -> None:
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        assert process.stderr
        # The first line says where the run starts from.
        said = b"" if from_launch else process.stderr.readline()
        time.sleep(seconds)
        process.kill()
        said += process.stderr.read()
    assert process.returncode in (0, -9) and b"falling back" not in said, said.decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "run.yaml").write_text(CONFIG)

        def command(root: Path, steps: int = STEPS_PER_KILL * arguments.kills) -> list[str]:
            options = {
                "config": folder / "run.yaml",
                "data.path": ROOT / "LICENSE",
                "trainer.max_steps": steps,
                "trainer.default_root_dir": root,
            }
            return [arguments.program, "fit", *(f"--{k}={v}" for k, v in options.items())]

        def seconds_for(whole_run: list[str]) -> float:
            start = time.monotonic()
            run_to_end(whole_run)
            return time.monotonic() - start

        start_up = seconds_for(command(folder / "short", steps=4))
        per_kill = abs(seconds_for(command(folder / "unbroken")) - start_up) / arguments.kills
        root = folder / "killed"
        reached = set()
        caught_writing = 0
        for _ in range(arguments.kills):
            from_launch = chance.random() < 0.15
            longest = start_up if from_launch else 2 * per_kill
            kill_after(command(root), chance.uniform(0, longest), from_launch=from_launch)
            reached.add(check_files(newest_run(root)))
            caught_writing += any(newest_run(root).rglob(".*.tmp"))
        run_to_end(command(root))

        assert not list(root.rglob(".*.tmp")), "temporary files were left"
        for run in root.iterdir():
            check_files(run)
        last = "checkpoints/last.safetensors"
        final, _ = read_checkpoint(newest_run(root) / last)
        wanted, batches = read_checkpoint(folder / "unbroken/version_0" / last)
        different = [
            key for key in wanted.keys() | final.keys() if wanted.get(key) != final.get(key)
        ]
        assert not different, f"the runs differ in {different}"
        print(
            f"{arguments.kills} kills, {caught_writing} of them during a write, left the run at "
            f"{len(reached)} different points, up to batch {max(reached)} of {batches}. "
            f"All {len(wanted)} tensors equal the unbroken run's."
        )


if __name__ == "__main__":
    main()

"""Has real TensorBoard and a real validator read what fulmen writes: read_back.py BUILD_DIR"""

import csv
import json
import math
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from time import sleep
from typing import Any

import jsonschema
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.program import TensorBoard

ROOT = Path(__file__).parent.parent
BUILD = Path(sys.argv[1])
CASE = ROOT / "tests/reference/cases/fp16_scale_too_high/config.yaml"


def output_of(program: Path, *words: object) -> str:
    return subprocess.check_output(
        [program, *map(str, words)], text=True, stderr=subprocess.DEVNULL
    )


def check_schema() -> None:
    schema = json.loads(output_of(BUILD / "fulmen", "schema"))
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    paths = [*ROOT.glob("configs/*.yaml"), *ROOT.glob("tests/reference/**/*.yaml")]
    assert len(paths) >= 20
    for path in paths:
        validator.validate(yaml.safe_load(path.read_text()))
    for path in [
        *ROOT.glob("configs/gpt*.yaml"),
        ROOT / "tests/reference/printed_by_lightning.yaml",
    ]:
        printed = output_of(BUILD / "fulmen", "fit", "--config", path, "--print_config")
        validator.validate(yaml.safe_load(printed))
    for path in ROOT.glob("examples/*.yaml"):
        if "run(argc, argv)" not in path.with_suffix(".cpp").read_text():
            continue  # It has none of the commands.
        own = json.loads(output_of(BUILD / "examples" / path.stem, "schema"))
        jsonschema.validate(yaml.safe_load(path.read_text()), own)

    good = [
        "trainer: {precision: 16, logger: [TensorBoardLogger, CSVLogger], callbacks: ZClip}",
        "optimizer: {class_path: torch.optim.adamw, init_args: {lr: 1e-3, fused: true}}",
        "trainer: {strategy: {class_path: DDPStrategy, init_args: {timeout: 0:05:00}}}",
    ]
    bad = [
        "trainr: {}",
        "trainer: {gradient_clip_vall: 1}",
        "trainer: {gradient_clip_val: -1}",
        "trainer: {max_epochs: many}",
        "trainer: {gradient_clip_algorithm: nrom}",
        "trainer: {callbacks: [{class_path: EarlyStopping, init_args: {patiense: 1}}]}",
        "trainer: {strategy: {init_args: {time_out: 1}}}",
        "amp: {init_scal: 1}",
        "model: Gtp",
        "model: {class_path: Gpt, init_args: {sizes: [1]}}",
        "model: {class_path: Gpt, n_layer: 2}",
        "optimizer: {class_path: AdamW, init_args: {betas: [0.9]}}",
        "lr_scheduler: {class_path: StepLR, interval: batch}",
    ]
    for text in good + bad:
        assert validator.is_valid(yaml.safe_load(text)) == (text in good), text
    print(f"The validator accepts {len(paths)} configs, and rejects {len(bad)} mistakes.")


def session_groups(logs: Path) -> Any:
    """What the HParams page of a running TensorBoard asks for."""
    board = TensorBoard()
    board.configure(
        ["", "--logdir", str(logs), "--host=127.0.0.1", "--port=0", "--load_fast=false"]
    )
    query = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10}
    address = board.launch() + "data/plugin/hparams/session_groups"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(address, json.dumps(query).encode(), headers)
    for _ in range(100):
        with opener.open(request) as answer:
            groups = json.load(answer).get("sessionGroups")
        if groups and all(group.get("metricValues") for group in groups):
            return groups
        sleep(0.2)
    sys.exit("TensorBoard shows no hyperparameters.")


def check_tensorboard(runs: Path) -> None:
    second = f"{{class_path: TensorBoardLogger, init_args: {{save_dir: {runs}/own, prefix: p}}}}"
    words = ["--trainer.default_root_dir", runs, "--trainer.callbacks=Histograms"]
    words += ["--trainer.logger", f"[TensorBoardLogger, {second}]"]
    output_of(BUILD / "tests/write_events", "fit", "--config", CASE, *words)
    with (runs / "version_0/metrics.csv").open(errors="replace") as file:
        rows = list(csv.DictReader(file))

    for folder, prefix in (("version_0", ""), ("own/lightning_logs/version_0", "p-")):
        events = EventAccumulator(str(runs / folder), {"histograms": 0}).Reload()
        for name in set(rows[0]) - {"step"}:
            wanted = [row for row in rows if row[name]]
            for row, event in zip(wanted, events.Scalars(prefix + name), strict=True):
                value = float(row[name])
                assert event.step == int(row["step"])
                assert math.isclose(event.value, value, rel_tol=1e-6) or math.isnan(value), name
        assert set(events.Tags()["histograms"]) == {
            prefix + n for n in ("gradient", "ramp", "flat")
        }
        applied = [int(row["step"]) for row in rows if row["step_skipped"] == "0"]
        assert [event.step for event in events.Histograms(prefix + "gradient")] == applied
        ramp = events.Histograms(prefix + "ramp")[0].histogram_value
        assert (ramp.min, ramp.max, ramp.num, ramp.sum) == (0, 127, 128, 8128)
        assert ramp.bucket == [2] * 64
        assert ramp.bucket_limit[-1] == 127
        assert events.Histograms(prefix + "flat")[0].histogram_value.bucket == [5]

    group = session_groups(runs)[0]
    assert group["hparams"]["trainer.precision"] == "16-mixed"
    assert group["hparams"]["optimizer.init_args.lr"] == 0.2
    assert any(metric["name"]["tag"].endswith("train_loss") for metric in group["metricValues"])
    print("TensorBoard reads back the scalars, histograms and hyperparameters.")


if __name__ == "__main__":
    check_schema()
    with tempfile.TemporaryDirectory() as temporary:
        check_tensorboard(Path(temporary))

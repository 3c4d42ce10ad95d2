"""Runs one job in Lightning and in fulmen."""

import collections
import csv

import lightning
import pytest
import torch

import fulmen


def trainer_with(folder, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    return lightning.Trainer(accelerator="cpu", default_root_dir=folder, **quiet, **options)


def logged_in(folder):
    """For each name, its values by step."""
    (path,) = folder.rglob("metrics.csv")
    logged = collections.defaultdict(dict)
    with open(path) as file:
        for row in csv.DictReader(file):
            for name in (
                name for name, cell in row.items() if cell and name not in ("step", "epoch")
            ):
                logged[name][int(row["step"])] = float(row[name])
    return logged


def largest_gap(work, module, data, options, without=()):
    """Asserts that every value that Lightning logs is fulmen's too."""
    logger = lightning.pytorch.loggers.CSVLogger(work.folder / "lightning")
    trainer = trainer_with(work.folder / "lightning", logger=logger, **options)
    fulmen.export_job(module, work.folder / "job", trainer, without=without, **data)
    work.fulmen(
        "fit",
        "--config=job/config.yaml",
        "--trainer.default_root_dir=fulmen",
        "--trainer.logger=true",
        "--trainer.accelerator=cpu",
    )
    trainer.fit(module, **data)
    theirs, ours = logged_in(work.folder / "lightning"), logged_in(work.folder / "fulmen")
    assert theirs
    gaps = []
    for name, values in theirs.items():
        assert ours[name] == pytest.approx(values, rel=1e-5, abs=1e-4), name
        gaps += [abs(ours[name][step] - value) for step, value in values.items()]
    return torch.tensor(gaps).max().item(), trainer.global_step

"""Writes loop_traces.json: what Lightning's loops do under many Trainer options.

A trace has "[" and "]" around an epoch, "b" for a training batch, "S" for an optimizer step and
"v" for a validation batch.
"""

import csv
import json
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch

Options = dict[str, Any]

# Of the first validation, the second, and so on.
VAL_LOSSES = [5.0, 4.0, 4.5, 3.0, 2.95, 3.5, 3.6, 1.0, 6.0, 7.0, 8.0, 9.0]


def stop(**options: Any) -> Options:
    return {"class_path": "EarlyStopping", "init_args": {"monitor": "val_loss", **options}}


def save(**options: Any) -> Options:
    return {"class_path": "ModelCheckpoint", "init_args": options}


CASES: list[Options] = [
    {"max_epochs": 2},
    {"max_epochs": 0},
    {"max_steps": 13},
    {"max_steps": 10},
    {"max_steps": 6, "max_epochs": 5, "accumulate_grad_batches": 3},
    {"max_epochs": 2, "accumulate_grad_batches": 4, "log_every_n_steps": 2},
    {"max_epochs": 2, "limit_train_batches": 0.35, "limit_val_batches": 1},
    {"max_epochs": 1, "limit_train_batches": 1, "limit_val_batches": 1.0},
    {"max_epochs": 1, "limit_train_batches": 50, "limit_val_batches": 0},
    {"max_epochs": 1, "limit_train_batches": 0},
    {"max_epochs": 2, "val_check_interval": 4},
    {"max_epochs": 2, "val_check_interval": 0.3, "accumulate_grad_batches": 2},
    {"max_epochs": 3, "val_check_interval": 13, "check_val_every_n_epoch": None},
    {"max_epochs": 4, "check_val_every_n_epoch": 2, "val_check_interval": 0.5},
    {"max_epochs": 1, "num_sanity_val_steps": -1},
    {"max_epochs": 1, "num_sanity_val_steps": 3, "limit_val_batches": 2},
    {"max_epochs": 1, "num_sanity_val_steps": 0, "log_every_n_steps": 0},
    {"fast_dev_run": True},
    {"fast_dev_run": 3, "max_epochs": 9},
    {"max_epochs": 2, "overfit_batches": 2},
    {"max_epochs": 2, "overfit_batches": 0.5},
    {"max_time": "00:00:00:00"},
    {"max_time": "00:00:00:00", "min_steps": 13},
    {"max_time": "00:00:00:00", "min_steps": 3},
    {"max_time": "00:00:00:00", "min_epochs": 2},
    {"max_epochs": 11, "callbacks": [stop(patience=2)]},
    {"max_epochs": 11, "callbacks": [stop(patience=2, min_delta=0.1)]},
    {"max_epochs": 11, "callbacks": [stop(patience=1)], "min_epochs": 5},
    {"max_epochs": 11, "callbacks": [stop(patience=3, mode="max")]},
    {"max_epochs": 11, "callbacks": [stop(stopping_threshold=3.1)]},
    {"max_epochs": 11, "callbacks": [stop(patience=9, divergence_threshold=5.5)]},
    {"max_epochs": 3, "callbacks": [stop(patience=1)], "val_check_interval": 4},
    {"max_epochs": 3, "callbacks": [save()]},
    {"max_steps": 13, "callbacks": [save(save_top_k=-1)]},
    {"max_epochs": 7, "callbacks": [save(monitor="val_loss", save_top_k=3)]},
    {"max_epochs": 7, "callbacks": [save(monitor="val_loss", save_top_k=2, mode="max")]},
    {"max_epochs": 5, "callbacks": [save(every_n_epochs=2, save_top_k=-1)]},
    {"max_epochs": 2, "callbacks": [save(every_n_train_steps=6, save_top_k=-1)]},
    {"max_epochs": 2, "callbacks": [save(every_n_train_steps=2)], "accumulate_grad_batches": 3},
    {"max_epochs": 2, "callbacks": [save(monitor="val_loss")], "val_check_interval": 3},
    {"max_epochs": 3, "callbacks": [save(filename="best", monitor="val_loss", save_top_k=2)]},
    {"max_epochs": 3, "callbacks": [save(filename="{epoch:02d}-{val_loss:.2f}", save_top_k=-1)]},
    {"max_epochs": 2, "callbacks": [save(filename="s{step}", auto_insert_metric_name=False)]},
    {"max_epochs": 3, "callbacks": [save(every_n_train_steps=4, monitor="val_loss", save_top_k=2)]},
]


class Scripted(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trace = ""
        self.validations = 0

    def on_train_epoch_start(self) -> None:
        self.trace += "["

    def on_train_epoch_end(self) -> None:
        self.trace += "]"

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.trace += "S"

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        self.trace += "b"
        self.log("train_loss", 1.0)
        return self.weight * 1

    def validation_step(self, batch: torch.Tensor) -> None:
        self.trace += "v"
        self.log("val_loss", VAL_LOSSES[self.validations])

    def on_validation_end(self) -> None:
        self.validations += not self.trainer.sanity_checking

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


def run(case: Options, root: Path) -> Options:
    options = {"log_every_n_steps": 3, **case}
    callbacks = [
        getattr(pl.callbacks, spec["class_path"])(**spec["init_args"])
        for spec in case.get("callbacks", [])
    ]
    saves = any(isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks)
    module = Scripted()
    pl.Trainer(
        **{**options, "callbacks": callbacks},
        logger=pl.loggers.CSVLogger(root),
        enable_checkpointing=saves,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, *(torch.utils.data.DataLoader(torch.ones(size, 1)) for size in (10, 4)))
    rows = [
        row
        for path in root.rglob("metrics.csv")
        for row in csv.DictReader(path.read_text().splitlines())
    ]
    return {
        "trainer": options,
        "trace": module.trace,
        "train_rows": [int(row["step"]) for row in rows if row.get("train_loss")],
        "val_rows": [int(row["step"]) for row in rows if row.get("val_loss")],
        "checkpoints": sorted(path.stem for path in root.rglob("*.ckpt")),
    }


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    results = []
    for each in CASES:
        with tempfile.TemporaryDirectory() as folder:
            results.append(json.dumps(run(each, Path(folder))))
    lines = ",\n".join(results)
    text = f'{{"val_loss": {VAL_LOSSES}, "runs": [\n{lines}\n]}}\n'
    Path(__file__).with_name("loop_traces.json").write_text(text)

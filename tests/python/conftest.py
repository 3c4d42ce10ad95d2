"""The tests that need Python's libraries beside fulmen. FULMEN names the program."""

import csv
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file


class Workspace:
    def __init__(self, folder):
        self.folder = folder
        self.archive = folder / "model.pt2"
        self.runs = 0

    def fulmen(self, *words):
        command = [os.environ["FULMEN"], *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder)
        assert done.returncode == 0, done.stderr
        return done

    def inside(self, name):
        (self.folder / name).mkdir()
        return Workspace(self.folder / name)

    def run(self, *words):
        """Fits as the words say."""
        self.runs += 1
        root = self.folder / f"run_{self.runs}"
        usual = ("--trainer.accelerator=cpu", "--trainer.log_every_n_steps=1")
        self.stderr = self.fulmen("fit", *words, *usual, "--trainer.default_root_dir", root).stderr
        return Run(root / "version_0")

    def fit(self, data, *words, batch_size=None, **trainer):
        """Fits model.pt2 on these rows, in order. The words override the config."""
        save_file({k: v.clone().contiguous() for k, v in data.items()}, self.folder / "data")
        loader = {"train": "data", "batch_size": batch_size or len(next(iter(data.values())))}
        config = {
            "trainer": trainer,
            "model": {"class_path": "Exported", "init_args": {"path": "model.pt2"}},
            "data": {"class_path": "TensorData", "init_args": {**loader, "shuffle": False}},
            "optimizer": {"class_path": "AdamW", "init_args": {"lr": 0.003}},
        }
        (self.folder / "run.yaml").write_text(json.dumps(config))
        return self.run("--config", "run.yaml", *words)

    def record(self, command, data_class, data, *words, status=0):
        """Runs tests/data/write_batches.cpp. Returns the batches, as a list for each split."""
        self.runs += 1
        root = self.folder / f"run_{self.runs}"
        saved = self.folder / "batches.safetensors"
        config = {
            "seed_everything": 1,
            "trainer": {"max_epochs": 1, "default_root_dir": str(root), "accelerator": "cpu"},
            "model": {"class_path": "Recorder", "init_args": {"path": str(saved)}},
            "data": {"class_path": data_class, "init_args": {"shuffle": False, **data}},
        }
        (self.folder / "run.yaml").write_text(json.dumps(config, default=str))
        program = Path(os.environ["FULMEN"]).parent / "tests/write_batches"
        words = [program, command, "--config", "run.yaml", *map(str, words)]
        done = subprocess.run(words, capture_output=True, text=True, cwd=self.folder)
        assert done.returncode == status, done.stderr
        self.stderr, self.run_folder = done.stderr, root / "version_0"
        if status != 0:
            assert not root.exists(), "bad input must be refused before a run folder is made"
            return {}
        batches = {}
        for key, tensor in load_file(saved).items():
            split, index, name = key.split(".")
            batches.setdefault(split, {}).setdefault(int(index), {})[name] = tensor.clone()
        return {split: [each[i] for i in range(len(each))] for split, each in batches.items()}

    def gradients(self, data, *words):
        """After one step, SGD's momentum is the gradient."""
        run = self.fit(data, "--optimizer=SGD", "--optimizer.momentum=0.5", *words, max_steps=1)
        state = load_file(run.checkpoint)
        prefix, suffix = "optimizer.0.state.", ".momentum_buffer"
        found = {k[len(prefix) : -len(suffix)]: v for k, v in state.items() if k.endswith(suffix)}
        return run.column("train_loss")[0], found


def joined(batches, name):
    return torch.cat([batch[name] for batch in batches])


class Run:
    def __init__(self, folder):
        self.checkpoint = folder / "checkpoints/last.safetensors"
        with open(folder / "metrics.csv") as file:
            self.rows = list(csv.DictReader(file))

    def column(self, name):
        return [float(row[name]) for row in self.rows if row[name]]


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=12, help="the random jobs to try")


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return Workspace(tmp_path)

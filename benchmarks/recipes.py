"""Runs the recipes of configs/, and the same jobs in Lightning, on the same rows.

recipes.py BUILD_DIR PYTHON_WITH_TORCHVISION [table | pictures | lora]
"""

import csv
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import transformers
from huggingface_hub import hf_hub_download
from sklearn.model_selection import train_test_split

ROOT = Path(__file__).resolve().parent.parent
BUILD, TORCHVISION, *CHOSEN = sys.argv[1:]
FULMEN = f"{BUILD}/fulmen"
Scores = dict[str, float]


def timed(*words: object) -> tuple[str, Scores]:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, {"seconds": time.perf_counter() - start}


def with_fulmen(name: str, words: list[str], seed: int) -> Scores:
    shutil.rmtree("runs", ignore_errors=True)
    _, cost = timed(
        FULMEN, "fit", f"--config=configs/{name}.yaml", "--seed_everything", seed, *words
    )
    with open(f"runs/{name}/version_0/metrics.csv") as file:
        *_, last = (row for row in csv.DictReader(file) if row["val_loss"])
    return {key: float(cell) for key, cell in last.items() if cell} | cost


def with_lightning(python: str, name: str, seed: int) -> Scores:
    output, cost = timed(python, ROOT / "benchmarks/recipes_peer.py", name, seed)
    return json.loads(output.splitlines()[-1]) | cost


def compare(name: str, seeds: int, run_both: Callable[[int], tuple[Scores, Scores]]) -> None:
    runs = [run_both(seed) for seed in range(1, seeds + 1)]
    for key in runs[0][1]:
        sides = [[run[side][key] for run in runs] for side in (0, 1)]
        ours, theirs = (f"{statistics.mean(s):.4g} ({min(s):.4g} to {max(s):.4g})" for s in sides)
        print(f"{name:10}{key:12}fulmen {ours:36}Lightning {theirs}", flush=True)


def sample_data(kind: str) -> None:
    timed(sys.executable, "configs/sample_data.py", kind)


def table(seed: int) -> tuple[Scores, Scores]:
    sample_data("table")
    rows = pd.read_csv("inputs/penguins.csv").dropna(subset="sex")
    parts = train_test_split(rows, test_size=0.25, stratify=rows.sex, random_state=seed)
    for split, part in zip(("train", "val"), parts, strict=True):
        part.to_csv(f"inputs/{split}.csv", index=False)
    files = ["--data.path=inputs/train.csv", "--data.val=inputs/val.csv", "--data.val_fraction=0"]
    return with_fulmen("table", files, seed), with_lightning(sys.executable, "table", seed)


def pictures(seed: int) -> tuple[Scores, Scores]:
    sample_data("pictures")
    hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", local_dir="inputs/resnet18")
    return with_fulmen("pictures", [], seed), with_lightning(TORCHVISION, "pictures", seed)


def words_in_common(answer: str, expected: str) -> float:
    """The F1 score of their words."""
    ours, theirs = (Counter(re.findall(r"\w+", text.lower())) for text in (answer, expected))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def lora() -> None:
    """The model before and after, on the held-out chats."""
    sample_data("chats")
    timed(sys.executable, "configs/export_smollm2.py")
    chats = pd.read_json("inputs/chats_val.jsonl", lines=True).messages
    config = "--config=configs/lora.yaml"
    print(timed(FULMEN, "validate", config)[0], with_fulmen("lora", [], 1))
    for name, words in (("before", []), ("after", ["--ckpt_path=last"])):
        held_out = ("--data.predict=inputs/chats_val.jsonl", "--trainer.precision=32-true")
        timed(FULMEN, "predict", config, *words, *held_out, f"--output={name}.parquet")
        answers = pd.read_parquet(f"{name}.parquet").text
        scores = map(words_in_common, answers, (chat[-1]["content"] for chat in chats))
        print(f"lora      words in common, {name}: {statistics.mean(scores):.3f}", flush=True)
    timed(FULMEN, "export", config, "--ckpt_path=last", "--output=tuned")
    pipeline = transformers.pipeline("text-generation", "tuned", do_sample=False, max_new_tokens=60)
    theirs = [pipeline(chat[:-1])[0]["generated_text"][-1]["content"] for chat in chats]
    print(f"lora      the same answer from the folder: {(answers == theirs).sum()} of {len(chats)}")


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(ROOT / "python")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "configs", f"{folder}/configs")
        os.chdir(folder)
        for recipe, seeds in ((table, 10), (pictures, 3)):
            if recipe.__name__ in CHOSEN or not CHOSEN:
                compare(recipe.__name__, seeds, recipe)
        if "lora" in CHOSEN or not CHOSEN:
            lora()

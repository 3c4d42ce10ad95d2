"""Runs the recipes of configs/, and the same jobs in Lightning, on the same rows.

recipes.py BUILD_DIR PYTHON_WITH_TORCHVISION [table | pictures | lora]
"""

import csv
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import peft
import transformers
from huggingface_hub import hf_hub_download
from recipes_peer import SMOLLM2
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


def exact_answers(rows: pd.DataFrame) -> Scores:
    """The share that transformers gives to the letter, with the adapters in ./adapters."""
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    model = peft.PeftModel.from_pretrained(base, "adapters").merge_and_unload()
    shutil.rmtree("adapters")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in rows.prompt]
    asked = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**asked, max_new_tokens=40)[:, asked["input_ids"].shape[1] :]
    return {"exact": (rows.answer == tokenizer.batch_decode(ids, skip_special_tokens=True)).mean()}


def lora(seed: int) -> tuple[Scores, Scores]:
    sample_data("pairs")
    if not Path("inputs/smollm2.pt2").exists():
        timed(sys.executable, "configs/export_smollm2.py")
    # A prompt that is there twice would be on both sides.
    rows = pd.read_json("inputs/pairs.jsonl", lines=True).drop_duplicates("prompt")
    train, val = train_test_split(rows, test_size=0.1, random_state=seed)
    for split, part in (("train", train), ("val", val)):
        part.to_json(f"inputs/{split}.jsonl", orient="records", lines=True)
    ours = with_fulmen(
        "lora", ["--data.path=inputs/train.jsonl", "--data.val=inputs/val.jsonl"], seed
    )
    export = ("--config=configs/lora.yaml", "--ckpt_path=last", "--adapters=true")
    timed(FULMEN, "export", *export, "--output=adapters")
    return ours | exact_answers(val), with_lightning(sys.executable, "lora", seed) | exact_answers(
        val
    )


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(ROOT / "python")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "configs", f"{folder}/configs")
        os.chdir(folder)
        for recipe, seeds in ((table, 10), (pictures, 3), (lora, 2)):
            if recipe.__name__ in CHOSEN or not CHOSEN:
                compare(recipe.__name__, seeds, recipe)

"""Times `fulmen report` and the tokenizer beside Python's: tools.py FULMEN

It downloads distilbert/distilgpt2's tokenizer.
"""

import csv
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

ROOT = Path(__file__).parent.parent
ROUNDS = 5


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fulmen(*words: object) -> None:
    subprocess.run([sys.argv[1], *map(str, words)], check=True, capture_output=True)


def race(title: str, ours: Callable[[], object], peer: str, theirs: Callable[[], object]) -> None:
    rounds = [(seconds_for(ours), seconds_for(theirs)) for _ in range(ROUNDS)]
    own = statistics.median(pair[0] for pair in rounds)
    ratio = statistics.median(pair[1] for pair in rounds) / own
    print(f"{title}: {own:.2f} s with the program's start; {ratio:.1f} times as fast as {peer}")


def report(folder: Path) -> None:
    chance = random.Random(0)
    with (folder / "metrics.csv").open("w") as file:
        file.write("step,epoch,lr,grad_norm,loss_scale,step_skipped,train_loss\n")
        for step in range(1_000_000):
            rate, norm = 1e-3 * (1 - step / 1e6), chance.lognormvariate(0, 0.5)
            loss = 2 + 1e4 / (step + 2e3) + chance.gauss(0, 0.1)
            file.write(f"{step},0,{rate},{norm},65536,{int(step % 2000 == 1999)},{loss}\n")

    def read_in_python() -> None:
        with (folder / "metrics.csv").open() as file:
            next(file)
            for row in csv.reader(file):
                list(map(float, row))

    page = folder / "report.html"
    race(
        "A report on a million steps",
        lambda: fulmen("report", folder, "--output", page),
        "Python's csv only reads them",
        read_in_python,
    )
    print(f"The page has {page.stat().st_size / 1e3:.0f} kB.")


def tokenize(folder: Path) -> None:
    vocabulary = Path(hf_hub_download("distilbert/distilgpt2", "tokenizer.json"))
    pages = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    text = (pages * (1 + 10**7 // len(pages)))[: 10**7]
    (folder / "text.txt").write_text(text)
    race(
        "Tokenizing 10 MB",
        lambda: fulmen(
            *("fit", "--trainer.fast_dev_run=1", "--data=TextData", "--data.batch_size=1"),
            *("--data.path", folder / "text.txt", "--data.tokenizer", vocabulary.parent),
            *("--model=Gpt", "--model.vocab_size=50257", "--model.n_embd=4"),
        ),
        "Hugging Face's tokenizers, line by line",
        lambda: Tokenizer.from_file(str(vocabulary)).encode_batch_fast(text.splitlines(True)),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        report(Path(temporary))
        tokenize(Path(temporary))

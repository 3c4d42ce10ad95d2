"""What 16 bits give and cost: sixteen_bits.py BUILD_DIR [t5] [memory] [update]

`t5` also draws docs/t5.svg.
"""

import csv
import math
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(sys.argv[1]).resolve()
STEPS = 100


def fit(folder: Path, *options: str) -> tuple[str, int]:
    """What the run says, and its peak memory in bytes."""
    command = [str(BUILD / "fulmen"), "fit", "--trainer.accelerator=cpu", *options]
    command += [f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr
        said = process.stderr.read()
        _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0 or "--amp.cure_overflows=false" in options, said
    return said, usage.ru_maxrss * 1024


def export_t5(folder: Path) -> None:
    """The task is to continue the licence's text: 16 tokens from the 32 before them."""
    sys.path.insert(0, str(ROOT / "python"))
    from safetensors.torch import save_file
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    import fulmen

    name = "google/flan-t5-small"
    text = (ROOT / "LICENSE").read_text()
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    rows = ids.unfold(0, 48, 5)
    data = {"input_ids": rows[:, :32].contiguous(), "labels": rows[:, 32:].contiguous()}
    save_file(data, folder / "text.safetensors")
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype="float32")
    fulmen.export(model, {key: value[:2] for key, value in data.items()}, folder / "t5.pt2")


def t5_losses(folder: Path, name: str, *options: str) -> list[float]:
    said, _ = fit(
        folder / name,
        *["--model=Exported", f"--model.path={folder}/t5.pt2", "--data=TensorData"],
        *[f"--data.train={folder}/text.safetensors", "--data.batch_size=4", "--optimizer=AdamW"],
        *["--optimizer.lr=1e-4", f"--trainer.max_steps={STEPS}", "--trainer.log_every_n_steps=1"],
        *["--trainer.enable_checkpointing=false", "--seed_everything=1", *options],
    )
    for line in re.findall(r"^amp: .*", said, re.MULTILINE)[-1:]:
        print(f"  {line}")
    with (folder / name / "version_0/metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["train_loss"]]
    print(f"  {name}: {sum(float(row.get('step_skipped') or 0) for row in rows):.0f} steps skipped")
    return [float(row["train_loss"]) for row in rows]


def draw(curves: dict[str, list[float]]) -> str:
    """A loss that is not finite is a cross at the top."""
    top = math.ceil(max(loss for curve in curves.values() for loss in curve if loss < math.inf))
    pens = ['stroke="#999" stroke-width="5"', 'stroke="#0072B2"', 'stroke="#D55E00"']

    def x(step: float) -> float:
        return round(50 + step * 7.2, 1)

    def y(loss: float) -> float:
        return round(250 - loss * 190 / top, 1)

    parts = ['<rect width="800" height="290" fill="white"/>']
    for level in [*range(top + 1), top * 1.1]:
        label = level if level <= top else "NaN"
        parts.append(f'<text x="42" y="{y(level) + 4}" text-anchor="end">{label}</text>')
        parts.append(f'<path d="M50 {y(level)}h720" stroke="#eee"/>')
    for step in range(0, STEPS + 1, 20):
        parts.append(f'<text x="{x(step)}" y="268" text-anchor="middle">{step}</text>')
    parts.append('<text x="410" y="285" text-anchor="middle">step</text>')
    for place, ((name, curve), pen) in enumerate(zip(curves.items(), pens, strict=True)):
        line = " ".join(f"{x(i)},{y(loss)}" for i, loss in enumerate(curve) if loss < math.inf)
        lost = [step for step, loss in enumerate(curve) if not math.isfinite(loss)]
        crosses = "".join(f"M{x(step) - 2} {y(top * 1.1) - 2}l4 4m0 -4l-4 4" for step in lost)
        parts.append(f'<polyline points="{line}" fill="none" {pen}/>')
        parts.append(f'<path d="M{50 + place * 220} 14h24{crosses}" {pen}/>')
        parts.append(f'<text x="{80 + place * 220}" y="18">{name}</text>')
    head = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 290"'
    return "\n".join([f'<svg {head} font-family="sans-serif" font-size="13">', *parts, "</svg>\n"])


def t5(folder: Path) -> None:
    export_t5(folder)
    exact = t5_losses(folder, "32-true")
    curves = {}
    for precision in ("16-mixed", "O2"):
        curves[precision] = t5_losses(folder, precision, f"--trainer.precision={precision}")
        distance = max(abs(a - b) for a, b in zip(curves[precision], exact, strict=True))
        print(f"flan-t5-small in {precision}: each loss is within {distance:.4f} of float32's")
    off = ["--amp.cure_overflows=false", f"--amp.max_consecutive_skips={STEPS + 1}"]
    uncured = t5_losses(folder, "uncured", "--trainer.precision=16-mixed", *off)
    shown = {"float32": exact, "fulmen's 16-mixed": curves["16-mixed"]}
    (ROOT / "docs/t5.svg").write_text(draw({**shown, "float16 without the cure": uncured}))


def memory(folder: Path) -> None:
    """The growth of the peak from a Gpt of 4 layers to one of 16, with batches of 8 tokens."""
    width = 768
    added = 12 * 12 * width**2
    for optimizer in ("AdamW", "AdamW8bit"):
        peaks = []
        for layers in (4, 16):
            options = ["--model=Gpt", f"--model.n_layer={layers}", f"--model.n_embd={width}"]
            options += ["--data=TextData", f"--data.path={ROOT}/LICENSE", "--data.block_size=8"]
            options += ["--data.batch_size=1", "--trainer.limit_val_batches=1", "--ckpt_path=last"]
            options += ["--trainer.precision=bf16-true", f"--optimizer={optimizer}"]
            root = folder / f"{optimizer}_{layers}"
            peaks.append([fit(root, *options, f"--trainer.max_steps={end}")[1] for end in (3, 6)])
        fresh, resumed = ((large - small) / added for small, large in zip(*peaks, strict=True))
        print(f"bf16-true, {optimizer}: {fresh:.2f} bytes a parameter, and {resumed:.2f} resumed")


def update(_folder: Path) -> None:
    for weights, prefix in (("float32", ""), ("bfloat16", "bf16_")):
        command = [str(BUILD / "benchmarks/fulmen_bench"), "update"]
        sides = {
            name: partial(harness.launch, [*command, prefix + way, "100", "250000"])
            for name, way in (("AdamW8bit", "8bit"), ("AdamW", "fulmen"))
        }
        results = harness.take_turns(harness.ROUNDS, sides)
        harness.report(f"AdamW8bit, 25M {weights}", results, "AdamW8bit", "AdamW")


if __name__ == "__main__":
    # A child's peak starts at this process's size, so `memory` comes before PyTorch is imported.
    parts = {"memory": memory, "update": update, "t5": t5}
    for part in sorted(sys.argv[2:] or parts, key=list(parts).index):
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))

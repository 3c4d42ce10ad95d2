"""transformers with peft at its best, for language_models.py. It answers one line of JSON."""

import json
import math
import random
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from harness import Json

import fulmen

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 8
PROMPT = "Write a long story about a lighthouse keeper who finds a map."


def rows_of(count: int, stretch: float) -> list[dict[str, list[int]]]:
    """Pieces of the manual, as prompts and answers with log-normal lengths."""
    pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    text = tokenizer("".join(page.read_text() for page in pages), verbose=False).input_ids
    # The lengths do not depend on the text.
    draws, starts, rows = random.Random(66), random.Random(0), []
    for _ in range(count):
        prompt, answer = (
            2 + round(stretch * draws.lognormvariate(math.log(median), 0.7)) for median in (34, 55)
        )
        start = starts.randrange(len(text) - prompt - answer)
        ids = text[start : start + prompt + answer]
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def export(folder: str) -> Json:
    transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(f"{folder}/tokenizer")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    ids = torch.randint(1000, (2, 8))
    fulmen.export(model, {"input_ids": ids, "labels": ids}, f"{folder}/model.pt2")
    return {}


def write_rows(folder: str, steps: int, stretch: float) -> Json:
    """Also counts the tokens of each step."""
    rows = rows_of(steps * BATCH_SIZE, stretch)
    fulmen.save_rows(rows, f"{folder}/data")
    Path(folder, "rows.json").write_text(json.dumps(rows))
    batches = [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]
    return {
        "real": [sum(len(row["labels"]) for row in batch) for batch in batches],
        "padded": [BATCH_SIZE * max(len(row["labels"]) for row in batch) for batch in batches],
        "labelled": [sum(t >= 0 for row in batch for t in row["labels"]) for batch in batches],
    }


def train(folder: str, rank: int, warm_up: int, compiles: bool) -> Json:
    torch.manual_seed(1)
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="bfloat16")
    adapters = peft.LoraConfig(target_modules="all-linear", r=rank, lora_alpha=2 * rank)
    model: Any = peft.get_peft_model(base, adapters).train()
    for layer in base.model.layers if compiles else ():
        layer.compile(dynamic=True)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 2e-4, weight_decay=0, fused=True)
    collate = transformers.DataCollatorWithFlattening()
    rows = json.loads(Path(folder, "rows.json").read_text())
    steps = len(rows) // BATCH_SIZE
    for step in range(steps):
        if step == warm_up:
            start = time.perf_counter()
        batch = collate(rows[step * BATCH_SIZE : (step + 1) * BATCH_SIZE])
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return {"seconds": (time.perf_counter() - start) / (steps - warm_up), "loss": loss.item()}


def generate(tokens: int) -> Json:
    chat = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    asked = chat.apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )
    model.generate(**asked, max_new_tokens=4)
    start = time.perf_counter()
    ids = model.generate(**asked, max_new_tokens=tokens)[0, asked["input_ids"].size(1) :]
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "tokens": ids.tolist(), "prompt": PROMPT}


if __name__ == "__main__":
    name, *arguments = json.loads(sys.stdin.readline())
    print(json.dumps(globals()[name](*arguments)))

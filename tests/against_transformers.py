"""Checks tokens, losses and exports against transformers: against_transformers.py FULMEN

It downloads distilbert/distilgpt2.
"""

import csv
import json
import random
import shutil
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
CONFIG = ROOT / "configs/finetune_gpt2.yaml"
TEXTS = [
    "It's 3:45pm; they'll've said \"don't\"... I'M sure, O'Neil's 1,000,000th try isn't.",
    "  two spaces,\ttab,\n\n\nblank lines \n and trailing   ",
    "Größenwahn, déjà vu, naïve façade; e\u0301 Привет, мир! Γειά σου. مرحبا بالعالم ١٢٣",
    "日本語のテキスト。\u3000中文，한국어. हिन्दी ไทย ½ Ⅷ x² \u00a0\u2003\u0085\u180e\u200b.",
    "👩‍👩‍👧 🙂🙂 𝔘𝔫𝔦 <|endoftext|>next <|endoftext|> <|endoftext\x1c\x1f \x7f",
    "a" * 1001 + " " * 300 + "=" * 200,
]


def fulmen(*words: object) -> str:
    done = subprocess.run([sys.argv[1], *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def random_texts() -> list[str]:
    """Of characters as old as Unicode 3.2: for the newest, the libraries' tables may differ."""
    known = [chr(code) for code in range(1, 0x20000)]
    known = [c for c in known if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs", "Co")]
    common = [*" \n\t'stdmab1.", "  ", "'ll", "'re", "<|endoftext|>"]
    chance = random.Random(1)
    return [
        "".join(chance.choice(known if chance.random() < 0.3 else common) for _ in range(200))
        for _ in range(200)
    ]


def predicted(folder: Path, prompts: list[str], *words: object) -> list[list[int]]:
    with tempfile.TemporaryDirectory() as root:
        config = {
            "trainer": {"default_root_dir": root},
            "model": {"class_path": "Gpt", "init_args": {"max_new_tokens": 1, "temperature": 0}},
            "data": {
                "class_path": "TextData",
                "init_args": {"path": root, "tokenizer": str(folder), "prompts": prompts},
            },
        }
        # YAML takes no surrogate pairs, and few control characters as they stand.
        text = "".join(
            c if " " <= c <= "~" else f"\\U{ord(c):08x}"
            for c in json.dumps(config, ensure_ascii=False)
        )
        (Path(root) / "run.yaml").write_text(text)
        fulmen("predict", "--config", Path(root) / "run.yaml", "--allow_untrained=true", *words)
        saved = load_file(Path(root) / "version_0/predictions.safetensors")
    return [saved[f"tokens.{number}"][0].tolist() for number in range(len(prompts))]


def check_tokens(folder: Path) -> None:
    texts = [*TEXTS, *random_texts(), (ROOT / "README.md").read_text()]
    wanted = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    older = folder.with_name("without_tokenizer_json")
    shutil.copytree(folder, older, symlinks=True, ignore=shutil.ignore_patterns("tokenizer.json"))
    for source in (folder, older):
        ours = predicted(source, texts, "--model.vocab_size=50257", "--model.n_embd=4")
        for text, own, theirs in zip(texts, ours, wanted, strict=True):
            assert own[:-1] == theirs, ascii(text)
    print(f"All {sum(map(len, wanted))} token ids of {len(texts)} texts equal transformers'.")


def check_special_tokens(folder: Path) -> None:
    """Tokens that are named only by their role, in either of the two files."""
    texts = ["<s>Hello</s> there<pad> <extra> <|endoftext|>", "so<s>"]
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "sep_token": "Hello"}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        copy = folder.with_name(f"named_in_{Path(file).stem}")
        shutil.copytree(folder, copy, symlinks=True)
        (copy / file).write_text(json.dumps({**names, "additional_special_tokens": ["<extra>"]}))
        wanted = transformers.AutoTokenizer.from_pretrained(copy)(texts).input_ids
        ours = predicted(copy, texts, "--model.vocab_size=50300", "--model.n_embd=4")
        assert [own[:-1] for own in ours] == wanted, (file, ours, wanted)


def fit(folder: Path, root: Path, text: str, *words: object) -> tuple[float, Path]:
    """The first loss, and the last checkpoint."""
    root.mkdir()
    (root / "text.txt").write_text(text)
    fulmen(
        *("fit", "--config", CONFIG, "--model.pretrained", folder, "--data.tokenizer", folder),
        *("--data.path", root / "text.txt", "--trainer.default_root_dir", root),
        *("--data.shuffle=false", "--data.block_size=64", "--data.batch_size=2"),
        *("--trainer.limit_val_batches=0", "--trainer.callbacks=[]", "--lr_scheduler=null"),
        *words,
    )
    with (root / "version_0/metrics.csv").open() as file:
        first = float(next(csv.DictReader(file))["train_loss"])
    return first, root / "version_0/checkpoints/last.safetensors"


def their_loss(folder: Path, text: str) -> float:
    """On the first two blocks."""
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids[:129])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    logits = model(ids[:-1].view(2, 64)).logits
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[1:]))


def check_export(checkpoint: Path, folder: Path, text: str) -> None:
    fulmen("export", "--ckpt_path", checkpoint, "--output", folder)
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(problems.values()), problems
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    logits_program = Path(sys.argv[1]).parent / "tests/write_logits"
    output = folder.with_suffix(".safetensors")
    subprocess.run([logits_program, checkpoint, folder, output, *map(str, ids)], check=True)
    theirs = model(torch.tensor([ids])).logits
    distance = (load_file(output)["logits"] - theirs).abs().max().item()
    assert distance < 1e-5 * max(1, theirs.abs().max().item()), distance
    print(f"{folder.name}: transformers' logits are within {distance:.1e} of fulmen's.")


def main(temporary: Path) -> None:
    folder = temporary / "distilgpt2"
    folder.mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "vocab.json", "merges.txt"):
        (folder / name).symlink_to(hf_hub_download("distilbert/distilgpt2", name))
    check_tokens(folder)
    check_special_tokens(folder)

    text = TEXTS[2] + (ROOT / "LICENSE").read_text()
    once = ("--trainer.max_steps=1", "--trainer.precision=32", "--trainer.enable_checkpointing=no")
    before = their_loss(folder, text)
    first, _ = fit(folder, temporary / "float32", text, *once)
    assert abs(first - before) < 1e-3, (first, before)
    print(f"The first float32 loss is {first:.6f}, and transformers' is {before:.6f}.")

    _, checkpoint = fit(folder, temporary / "mixed", text, "--trainer.max_steps=3")
    check_export(checkpoint, temporary / "fine_tuned", TEXTS[0])
    assert their_loss(temporary / "fine_tuned", text) < before - 0.1

    of_bytes = ("--model.pretrained=null", "--data.tokenizer=null", "--model.bias=false")
    _, checkpoint = fit(folder, temporary / "small", text, *of_bytes, "--model.activation=gelu")
    check_export(checkpoint, temporary / "of_bytes", "Größe 語")
    tokenizer = transformers.AutoTokenizer.from_pretrained(temporary / "of_bytes")
    assert tokenizer(TEXTS[4]).input_ids == list(TEXTS[4].encode())


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad(), tempfile.TemporaryDirectory() as name:
        main(Path(name))

"""The tokenizers and the text data against transformers. It downloads three small tokenizers."""

import functools
import json
import random
import shutil
import unicodedata
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from conftest import Run, joined
from huggingface_hub import hf_hub_download

import fulmen

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "distilbert/distilbert-base-uncased"
CASED_BERT = "google-bert/bert-base-multilingual-cased"
TEXTS = [
    "It's 3:45pm; they'll've paid $1,000,000.50 in  2024,\n\n7 ½ x² Ⅷ ١٢٣ \t9",
    "Größenwahn, déjà vu, naïve e\u0301; İstanbul ΟΔΥΣΣΕΥΣ Привет, мир! مرحبا بالعالم שָׁלוֹם",
    "日本語のテキスト。\u3000中文，한국어. हिन्दी ไทย \u00a0\u2003\u0085\u180e\u200b\ufffd\x00\x04.",
    "👩‍👩‍👧 🙂🙂 🇩🇪 ❤️ 🫠 𝔘𝔫𝔦 [CLS]a[MASK] [mask] <|im_start|>user\n<|endoftext|> <|im_end",
    "a" * 100 + " " + "b" * 101 + " unaffable",
]


@functools.cache
def folder_of(name):
    files = ("config.json", "tokenizer.json", "tokenizer_config.json")
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in files}
    return folder


def random_texts():
    """Of characters as old as Unicode 3.2: for the newest, the libraries' tables may differ."""
    known = [chr(code) for code in range(0x30000)]
    known = [c for c in known if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs")]
    common = [*" \n\t'stA19.", "  ", "the", "ing", "[SEP]", "<|im_end|>"]
    chance = random.Random(1)
    return [
        "".join(chance.choice(known if chance.random() < 0.2 else common) for _ in range(200))
        for _ in range(300)
    ]


def write_lines(work, **columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    (work.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": "rows.jsonl", "val_fraction": 0, "batch_size": 1000}


def ids_of(work, tokenizer, texts):
    data = write_lines(work, text=texts, label=[i % 2 for i in range(len(texts))])
    data |= {"tokenizer": tokenizer, "max_length": 10_000}
    return [
        ids[mask == 1].tolist()
        for batch in work.record("fit", "TextClassificationData", data)["train"]
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]


@pytest.mark.parametrize("name", [SMOL, BERT, CASED_BERT])
def test_ids_are_those_of_transformers(work, name):
    texts = TEXTS + random_texts()
    wanted = transformers.AutoTokenizer.from_pretrained(folder_of(name))(texts).input_ids
    for text, ours, theirs in zip(texts, ids_of(work, folder_of(name), texts), wanted, strict=True):
        assert ours == theirs, ascii(text)


@pytest.mark.parametrize("name", [SMOL, BERT])
def test_a_tokenizer_json_by_itself_is_followed_to_the_letter(work, name):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder_of(name) / "tokenizer.json"))
    tokenizer.add_tokens(["Naïve", "déjà"])
    tokenizer.save(str(work.folder / "own.json"))
    texts = TEXTS + random_texts()
    assert ids_of(work, "own.json", texts) == [each.ids for each in tokenizer.encode_batch(texts)]


def test_running_text_has_the_same_ids_in_pieces(work):
    text = " ".join(TEXTS + random_texts()).replace("\0", "") * 8
    (work.folder / "text.txt").write_text(text)
    data = {"path": "text.txt", "tokenizer": folder_of(BERT), "val_fraction": 0, "block_size": 1}
    ours = joined(work.record("fit", "TextData", {**data, "batch_size": 10**7})["train"], "x")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(BERT))
    assert ours.flatten().tolist() == tokenizer(text, add_special_tokens=False).input_ids[:-1]


@pytest.mark.parametrize(
    ("stage", "step"),
    [
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}),
        ("pre_tokenizer", {"type": "Metaspace"}),
        ("post_processor", {"type": "RobertaProcessing"}),
        ("model", {"type": "Unigram"}),
    ],
)
def test_another_stage_is_refused_by_its_name(work, stage, step):
    shutil.copytree(folder_of(BERT), work.folder / "other")
    file = work.folder / "other/tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {stage: step}))
    data = write_lines(work, text=["a", "b"], label=[0, 1]) | {"tokenizer": "other"}
    work.record("fit", "TextClassificationData", data, status=2)
    assert f"has the {stage} {step.get('normalizers', [step])[0]['type']}" in work.stderr


@pytest.mark.parametrize("padding", ["longest", "max_length"])
def test_pairs_are_cut_padded_and_masked_as_by_transformers(work, padding):
    pairs = [("yes " * a, "no " * b) for a in range(1, 13) for b in range(1, 13)]
    first, second = map(list, zip(*pairs, strict=True))
    data = write_lines(work, text=first, other=second, label=["spam", "ham"] * 72)
    data |= {"tokenizer": folder_of(CASED_BERT), "text_pair": "other", "batch_size": 3}
    options = {"max_length": 14, "padding": padding}
    batches = work.record("fit", "TextClassificationData", data | options)["train"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(CASED_BERT))
    assert joined(batches, "labels").tolist() == [1, 0] * 72
    for start, batch in zip(range(0, 144, 3), batches, strict=True):
        texts = first[start : start + 3], second[start : start + 3]
        for name, wanted in tokenizer(*texts, truncation=True, **options).items():
            assert batch[name].tolist() == wanted, (name, texts)


def test_the_loss_is_on_the_answers_alone_and_each_token_weighs_the_same(work):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(SMOL))
    prompts = ["Two and two?", "Name a colour, any colour at all.", "Hi", "Bye"]
    answers = ["Four.", "Blue", "Hello there, how can I help you today?", "See you"]
    rows = [
        (tokenizer(f"Q: {prompt}\nA:").input_ids, tokenizer(answer + "<|im_end|>").input_ids)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    batch = dict(tokenizer.pad({"input_ids": [p + a for p, a in rows]}, return_tensors="pt"))
    labels = [torch.tensor([-100] * len(p) + a) for p, a in rows]
    batch["labels"] = torch.nn.utils.rnn.pad_sequence(labels, True, -100)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    fulmen.export(model, batch, work.archive)

    data = write_lines(work, prompt=prompts, answer=answers)
    data |= {"tokenizer": folder_of(SMOL), "prompt_template": "Q: {prompt}\nA:"}
    (ours,) = work.record("fit", "PromptAnswerData", data)["train"]
    torch.testing.assert_close({name: ours[name] for name in batch}, batch)
    assert ours["y"][:, :-1].equal(batch["labels"][:, 1:])

    work.fulmen(
        *("fit", "--config=run.yaml", "--model=Exported", "--model.path=model.pt2"),
        *("--optimizer=SGD", "--optimizer.lr=0", "--data.val=rows.jsonl", "--data.batch_size=2"),
        *("--trainer.accumulate_grad_batches=2", "--trainer.log_every_n_steps=1"),
    )
    run, loss = Run(work.run_folder.with_name("version_1")), model(**batch).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert run.column("val_loss") == [pytest.approx(loss.item())]
    assert run.column("grad_norm") == [pytest.approx(norm.item(), rel=1e-4)]

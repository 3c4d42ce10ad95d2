"""The tokenizers and the text data against transformers. It downloads five small tokenizers."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import tokenizer_kinds as kinds
import tokenizers
import torch
import transformers
from conftest import Run, joined
from huggingface_hub import hf_hub_download

import fulmen

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "distilbert/distilbert-base-uncased"
CASED_BERT = "google-bert/bert-base-multilingual-cased"
ROBERTA = "FacebookAI/roberta-base"
T5 = "google/flan-t5-small"
TEXTS = kinds.TEXTS + kinds.random_texts(300)


@functools.cache
def folder_of(name):
    files = ("config.json", "tokenizer.json", "tokenizer_config.json")
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in files}
    return folder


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


def assert_ids_of_transformers(work, folder):
    wanted = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    for text, ours, theirs in zip(TEXTS, ids_of(work, folder, TEXTS), wanted, strict=True):
        assert ours == theirs, ascii(text)


@pytest.mark.parametrize("name", [SMOL, BERT, CASED_BERT, ROBERTA, T5])
def test_ids_are_those_of_transformers(work, name):
    assert_ids_of_transformers(work, folder_of(name))


def test_a_saved_tokenizer_has_them_too(work):
    transformers.AutoTokenizer.from_pretrained(folder_of(T5)).save_pretrained("saved")
    assert_ids_of_transformers(work, "saved")


@pytest.mark.parametrize(
    ("kind", "name", "settings", "files"),
    [
        (kinds.qwen, "Qwen2", {"split_special_tokens": True}, {}),
        (kinds.byte_level, "GPT2", {}, {"model_type": "qwen2"}),
        (kinds.byte_level, "Qwen2", {"add_eos_token": True}, {"has_json": False}),
        (kinds.byte_level, "Roberta", {"add_prefix_space": True}, {"has_json": False}),
        (
            kinds.byte_level,
            "GPT2",
            {"add_bos_token": True, "bos_token": "<new>"},
            {"has_json": False},
        ),
        (kinds.llama_3, "PreTrained", {"add_bos_token": False}, {"model_type": "llama"}),
        (kinds.llama_2, "Llama", {}, {}),
        (kinds.llama_2, "Llama", {"legacy": True}, {}),
        (kinds.llama_2, "Llama", {}, {"model_type": "mistral"}),
        (kinds.llama_2, "Gemma", {}, {}),
        (kinds.unigram, "XLMRoberta", {}, {}),
        (
            kinds.word_pieces,
            "Bert",
            {"unk_token": "<unk>", "do_lower_case": False},
            {"has_json": False},
        ),
    ],
)
def test_a_folders_class_and_settings_are_followed(work, kind, name, settings, files):
    settings = settings | {"tokenizer_class": name + "TokenizerFast"}
    folder = kinds.write_folder(work.folder / "own", kind(), settings, **files)
    assert_ids_of_transformers(work, folder)


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_a_tokenizer_json_by_itself_is_followed_to_the_letter(work, kind):
    folder = kinds.write_folder(work.folder / "own", kind(), {"tokenizer_class": "GPT2Tokenizer"})
    wanted = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(TEXTS)
    assert ids_of(work, folder / "tokenizer.json", TEXTS) == [each.ids for each in wanted]


@pytest.mark.parametrize("kind", [kinds.qwen, kinds.llama_2, kinds.unigram, kinds.word_pieces])
def test_running_text_has_the_same_ids_in_pieces(work, kind):
    text = " ".join(TEXTS).replace("\0", "").replace("\r", "") * 12
    (work.folder / "text.txt").write_text(text)
    kind().save("own.json")
    data = {"path": "text.txt", "tokenizer": "own.json", "val_fraction": 0, "block_size": 1}
    ours = joined(work.record("fit", "TextData", {**data, "batch_size": 10**7})["train"], "x")
    wanted = tokenizers.Tokenizer.from_file("own.json").encode(text, add_special_tokens=False)
    assert ours.flatten().tolist() == wanted.ids[:-1]


@pytest.mark.parametrize(
    ("name", "padding", "side"),
    [
        (CASED_BERT, "longest", "right"),
        (CASED_BERT, "max_length", "left"),
        (ROBERTA, "longest", "right"),
        (T5, "max_length", "right"),
    ],
)
def test_pairs_are_cut_padded_and_masked_as_by_transformers(work, name, padding, side):
    settings = (
        shutil.copytree(
            folder_of(name), work.folder / "own", ignore=shutil.ignore_patterns("*.safetensors")
        )
        / "tokenizer_config.json"
    )
    sides = {"padding_side": side, "truncation_side": side}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | sides))
    words = "one two three four five six seven eight nine ten yes no".split()
    pairs = [(" ".join(words[: a + 1]), " ".join(words[b:])) for a in range(12) for b in range(12)]
    first, second = map(list, zip(*pairs, strict=True))
    data = write_lines(work, text=first, other=second, label=["spam", "ham"] * 72)
    data |= {"tokenizer": "own", "text_pair": "other", "batch_size": 3}
    options = {"max_length": 14, "padding": padding}
    batches = work.record("fit", "TextClassificationData", data | options)["train"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("own")
    assert joined(batches, "labels").tolist() == [1, 0] * 72
    for start, batch in zip(range(0, 144, 3), batches, strict=True):
        texts = first[start : start + 3], second[start : start + 3]
        theirs = tokenizer(*texts, truncation=True, return_token_type_ids=True, **options)
        for key, wanted in theirs.items():
            assert batch[key].tolist() == wanted, (key, texts)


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

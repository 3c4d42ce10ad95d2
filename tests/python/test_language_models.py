"""Packed rows, generation and the folder for transformers, beside transformers."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import fulmen

TINY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] end good bad film very not a the is".split()
WORDS += [f"w{n}" for n in range(50)]
VOCABULARY = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
PROMPTS = ["w7", "the film is not very w3 w4 w5 w6 good"]


@pytest.fixture
def tokenizer(work):
    made = transformers.BertTokenizer({word: place for place, word in enumerate(WORDS)})
    made.save_pretrained("tokenizer")
    return made


def causal(kind, **options):
    config = transformers.AutoConfig.for_model(
        kind, **TINY, **VOCABULARY, initializer_range=0.3, **options
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def export(model):
    ids = torch.randint(5, 50, (2, 6))
    fulmen.export(model, {"input_ids": ids, "labels": ids}, "model.pt2")
    with zipfile.ZipFile("model.pt2") as archive:
        return json.loads(archive.read("model/extra/fulmen.json"))


def write_lines(name, rows):
    with open(name, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def answers(work, *words):
    write_lines("prompts.jsonl", ({"prompt": prompt} for prompt in PROMPTS))
    work.runs += 1
    work.fulmen(
        "predict", "--model=Exported", "--model.path=model.pt2", "--model.max_new_tokens=14",
        "--data=PromptAnswerData", "--data.tokenizer=tokenizer", "--data.answer_end=''",
        "--data.predict=prompts.jsonl", f"--output={work.runs}.safetensors", *words,
    )  # fmt: skip
    return [
        row.tolist()
        for _, rows in sorted(load_file(f"{work.runs}.safetensors").items())
        for row in rows
    ]


def generated(model, tokenizer, **settings):
    found = []
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        # A decoder alone gets no token after its prompt.
        ids = ids if model.config.is_encoder_decoder else ids[:, :-1]
        new = model.generate(ids, max_new_tokens=14, **settings)[0].tolist()
        new = new[1 if model.config.is_encoder_decoder else ids.size(1) :]
        found.append(new[:-1] if new[-1] == 3 else new)
    return found


@pytest.mark.parametrize(
    ("kind", "options", "packs"),
    [
        ("gpt2", {"n_positions": 24}, True),
        ("mistral", {"sliding_window": 5, "num_key_value_heads": 2}, True),
        # Its convolutions reach from one row into the next.
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*cannot trace its cache")
def test_uneven_rows_have_the_gradients_of_padded_ones(work, tokenizer, kind, options, packs):
    model = causal(kind, **options)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    manifest = export(model)
    assert ("packed" in manifest["steps"]["train"]) == packs
    ids = torch.randint(5, 50, (5, 20))
    places = torch.arange(20)
    ends = torch.tensor([[20], [3], [11], [0], [9]])
    batch = {"input_ids": ids, "labels": ids.masked_fill((places >= ends) | (places == 1), -100)}
    loss, gradients = work.gradients(batch)
    expected = model(**batch).loss
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(gradients[name], weight.grad, rtol=1e-3, atol=1e-4)
    if packs:
        assert answers(work) == generated(model, tokenizer)


def test_a_tuned_llama_follows_its_generation_config_and_loads_in_a_pipeline(work, tokenizer):
    model = causal("llama", tie_word_embeddings=True)
    model.generation_config.update(
        do_sample=True, top_k=5, repetition_penalty=1.3, no_repeat_ngram_size=2, min_new_tokens=4,
        suppress_tokens=[9], begin_suppress_tokens=[11],
    )  # fmt: skip
    export(model)
    greedy = generated(model, tokenizer, do_sample=False)
    assert answers(work, "--model.temperature=0") == greedy
    assert answers(work, "--model.top_p=0.001") == greedy
    sampled = answers(work, "--seed_everything=1")
    assert greedy != sampled == answers(work, "--seed_everything=1")

    write_lines("pairs.jsonl", ({"prompt": f"w{n} is", "answer": "very good"} for n in range(40)))
    run = work.run(
        "--model=Exported", "--model.path=model.pt2", "--data=PromptAnswerData",
        "--data.path=pairs.jsonl", "--data.tokenizer=tokenizer", "--data.answer_end=end",
        "--optimizer=AdamW", "--optimizer.lr=0.02", "--trainer.max_epochs=8",
        "--trainer.precision=bf16-mixed", "--seed_everything=1",
    )  # fmt: skip
    work.fulmen("export", "--ckpt_path", run.checkpoint, "--output=tuned/")
    tuned = transformers.pipeline("text-generation", "tuned")
    ids = tuned.tokenizer("w3 is", return_tensors="pt").input_ids[:, :-1]
    plain = {
        "do_sample": False,
        "min_new_tokens": 0,
        "suppress_tokens": [0],
        "repetition_penalty": 1.0,
    }
    assert tuned.tokenizer.decode(tuned.model.generate(ids, **plain)[0, 3:]) == "very good end"


def test_bart_forces_its_tokens_and_beams_are_refused(work, tokenizer):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
    sizes |= {
        f"{side}_{name}": 4
        for side in ("encoder", "decoder")
        for name in ("ffn_dim", "attention_heads")
    }
    config = transformers.BartConfig(
        **sizes, **VOCABULARY, decoder_start_token_id=3, forced_eos_token_id=3
    )
    model = transformers.BartForConditionalGeneration(config).eval()
    model.generation_config.update(forced_bos_token_id=2, min_length=6, num_beams=3)
    ids = torch.randint(5, 50, (2, 6))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids[:, :4].clone()}
    fulmen.export(model, batch, "model.pt2")
    with pytest.raises(AssertionError, match="sets num_beams, which fulmen lacks"):
        answers(work)
    assert answers(work, "--model.temperature=0") == generated(model, tokenizer, num_beams=1)


def tune_and_export(work, *data):
    run = work.run(
        "--model=Exported",
        "--model.path=model.pt2",
        *data,
        "--optimizer=SGD",
        "--trainer.max_steps=2",
    )
    work.fulmen("export", "--ckpt_path", run.checkpoint, "--output=tuned")
    return run.checkpoint


def predicted(work, checkpoint, source):
    work.fulmen(
        "predict", "--ckpt_path", checkpoint, f"--data.predict={source}", "--output=out.csv"
    )
    with open("out.csv") as file:
        return next(csv.DictReader(file))


@pytest.mark.parametrize("labels", [("sad", "glad", "mad"), (1200.5, 1900.25, 800.75)])
def test_a_pipeline_gives_the_predictions_of_a_text_model(work, tokenizer, labels):
    is_class = isinstance(labels[0], str)
    config = transformers.BertConfig(
        **TINY, vocab_size=len(WORDS), num_labels=3 if is_class else 1, initializer_range=0.3
    )
    batch = dict(tokenizer(PROMPTS, padding=True, return_tensors="pt"))
    batch["labels"] = torch.tensor([0, 1] if is_class else [0.5, 1.5])
    fulmen.export(transformers.BertForSequenceClassification(config), batch, "model.pt2")
    write_lines("rows.jsonl", ({"text": f"w{n} good", "label": labels[n % 3]} for n in range(30)))
    data = ("--data=TextClassificationData", "--data.path=rows.jsonl", "--data.tokenizer=tokenizer")
    ours = predicted(work, tune_and_export(work, *data), "rows.jsonl")
    (theirs,) = transformers.pipeline("text-classification", "tuned")("w0 good")
    score = ours[f"probability_{theirs['label']}" if is_class else "prediction"]
    assert theirs["score"] == pytest.approx(float(score), rel=1e-4)


def test_another_tokenizer_and_a_folder_that_would_not_load_are_refused(work, tokenizer):
    config = transformers.BertConfig(**TINY, vocab_size=len(WORDS))
    transformers.BertForSequenceClassification(config).save_pretrained("tokenizer")
    base = transformers.BertForSequenceClassification.from_pretrained("tokenizer")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["query"]))
    batch = dict(tokenizer(PROMPTS, padding=True, return_tensors="pt"), labels=torch.tensor([0, 1]))
    fulmen.export(model, batch, "model.pt2")
    other = WORDS[:5] + WORDS[:4:-1]
    transformers.BertTokenizer({word: n for n, word in enumerate(other)}).save_pretrained("other")
    write_lines("rows.jsonl", ({"text": f"w{n} good", "label": n % 2} for n in range(30)))
    data = ("--data=TextClassificationData", "--data.path=rows.jsonl")
    with pytest.raises(AssertionError, match="the id 5 means 'end' to the model, and 'w49'"):
        tune_and_export(work, *data, "--data.tokenizer=other")
    with pytest.raises(AssertionError, match="would not load .*query.base_layer"):
        tune_and_export(work, *data, "--data.tokenizer=tokenizer")
    assert not (work.folder / "tuned").exists()


def test_the_folders_chat_template_keeps_the_arguments_of_the_training(work, tokenizer):
    with open("tokenizer/chat_template.jinja", "w") as file:
        file.write("{{ mood }} {% for m in messages %}{{ m.content }}[SEP]{% endfor %}")
    shutil.copy(Path(__file__).parents[1] / "reference/archives/llama.pt2", "model.pt2")
    write_lines("chats.jsonl", ({"prompt": f"w{n}", "answer": "good"} for n in range(30)))
    data = ("--data=ChatData", "--data.path=chats.jsonl", "--data.tokenizer=tokenizer")
    tune_and_export(work, *data, "--data.template_arguments={mood: bad}")
    saved = transformers.AutoTokenizer.from_pretrained("tuned")
    chat = [{"role": "user", "content": "film"}]
    assert saved.apply_chat_template(chat, tokenize=False) == "bad film[SEP]"
    assert saved.apply_chat_template(chat, tokenize=False, mood="good") == "good film[SEP]"


def test_a_pipeline_prepares_pictures_as_the_data_did(work):
    config = transformers.ViTConfig(**TINY, image_size=16, patch_size=8, initializer_range=0.3)
    batch = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}
    fulmen.export(transformers.ViTForImageClassification(config), batch, "model.pt2")
    for number in range(8):
        folder = work.folder / "pictures" / ("cat", "dog")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(torch.randint(256, (30, 40, 3)).byte().numpy()).save(
            folder / f"{number}.png"
        )
    data = ("--data=ImageFolderData", "--data.train=pictures", "--data.size=16", "--data.resize=18")
    inputs = "--model.inputs={pixel_values: x, labels: y}"
    ours = predicted(work, tune_and_export(work, *data, inputs), "pictures/cat")
    theirs = transformers.pipeline("image-classification", "tuned")("pictures/cat/0.png")[0]
    assert theirs["score"] == pytest.approx(float(ours[f"probability_{theirs['label']}"]), abs=0.01)

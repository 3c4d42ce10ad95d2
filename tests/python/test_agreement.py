"""An exported model and the data, or peft, mean the same by each tensor and option."""

import csv
import re

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import fulmen

EXPORTED = "--model=Exported --model.path=model.pt2"
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] red green blue sky sea".split()
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def llama(vocab_size=32):
    config = tf.LlamaConfig(vocab_size=vocab_size, initializer_range=0.5, use_cache=False, **SIZES)
    return tf.LlamaForCausalLM(config)


def table_of(path):
    with open(path) as file:
        return list(csv.DictReader(file))


class Scored(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embedding, self.loss = nn.Embedding(32, 32), loss
        self.register_buffer("weights", torch.rand(32))

    def forward(self, input_ids, labels):
        return self.loss(self, self.embedding(input_ids), labels)


def masked_mean(self, logits, labels):
    each = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return each.sum() / labels.ne(-100).float().sum().clamp(min=1)


@pytest.mark.parametrize(
    "build",
    [
        llama,
        lambda: Scored(
            lambda self, z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), self.weights)
        ),
        lambda: Scored(masked_mean),
    ],
)
def test_uneven_rows_make_the_same_step_and_score_in_any_batches(work, build):
    model = build()
    rows = [
        {"input_ids": ids, "labels": ids} for ids in (torch.randint(32, (n,)) for n in (3, 20, 9))
    ]
    fulmen.save_rows(rows, work.folder / "rows")
    whole = {
        name: nn.utils.rnn.pad_sequence([row[name] for row in rows], True, value)
        for name, value in (("input_ids", 0), ("labels", -100))
    }
    fulmen.export(model, whole, work.archive)
    common = f"{EXPORTED} --data=TensorData --data.train=rows --data.val=rows"
    one_step = "--optimizer=SGD --optimizer.lr=0.1 --trainer.max_steps=1"
    run = work.run(*common.split(), *one_step.split(), "--trainer.accumulate_grad_batches=3")

    def loss():
        result = model(**whole)
        return getattr(result, "loss", result)

    loss().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    saved = load_file(run.checkpoint)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(saved[f"model.{name}"], weight.detach())
    assert run.column("val_loss") == pytest.approx([loss().item()], rel=1e-5)


def test_a_model_that_shifts_its_labels_learns_the_next_token_of_text_data(work):
    model, ids = llama(256), torch.tensor([list(b"abcdefghijabcdef")] * 2)
    fulmen.export(
        model, {"input_ids": ids, "attention_mask": ids.gt(0).long(), "labels": ids}, work.archive
    )
    (work.folder / "text").write_text("abcdefghij" * 400)
    words = f"{EXPORTED} --data=TextData --data.path=text --data.block_size=16"
    run = work.run(
        *words.split(), "--optimizer=AdamW", "--optimizer.lr=0.02", "--trainer.max_epochs=4"
    )
    work.fulmen("export", "--ckpt_path", run.checkpoint, "--output=trained.safetensors")
    model.load_state_dict(load_file(work.folder / "trained.safetensors"))
    assert model(ids, labels=ids).loss < 0.5
    save_file(
        {"input_ids": ids[:, :9].clone(), "attention_mask": ids[:, :9].gt(0)}, work.folder / "new"
    )
    work.fulmen(
        "predict",
        *EXPORTED.split(),
        "--data=TensorData",
        "--data.predict=new",
        "--output=p.safetensors",
    )
    assert load_file(work.folder / "p.safetensors")["logits"].shape == (2, 9, 256)


def test_a_classifier_keeps_its_names_needs_no_labels_and_misses_no_input(work):
    tokenizer = tf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    tokenizer.save_pretrained(work.folder / "tokenizer")
    config = tf.BertConfig(
        vocab_size=10, id2label={0: "Positive", 1: "Negative"}, initializer_range=0.5, **SIZES
    )
    model = tf.BertForSequenceClassification(config).eval()
    texts = ["red sky", "blue", "green sea sea", "sky"]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False))
    labels = torch.tensor([0, 1, 1, 1])
    fulmen.export(model, {**batch, "labels": labels}, work.archive)
    expected = model(**batch, labels=labels)
    lines = [
        f"{text},{text},{config.id2label[y].lower()}"
        for text, y in zip(texts, labels.tolist(), strict=True)
    ]
    (work.folder / "rows.csv").write_text("\n".join(["text,again,label", *lines]))
    words = f"{EXPORTED} --optimizer=SGD --optimizer.lr=0 --trainer.max_epochs=1".split()
    data = "--data=TextClassificationData --data.path=rows.csv --data.val=rows.csv".split()
    data.append("--data.tokenizer=tokenizer")

    run = work.run(*words, *data, "--model.metrics=[accuracy]")
    assert run.column("val_loss") == pytest.approx([expected.loss.item()])
    assert run.column("val_accuracy") == [expected.logits.argmax(1).eq(labels).float().mean()]
    work.fulmen("predict", "--ckpt_path", run.checkpoint, "--output=named.csv")
    chances = [float(row["probability_positive"]) for row in table_of(work.folder / "named.csv")]
    assert chances == pytest.approx(expected.logits.softmax(1)[:, 0].tolist(), rel=1e-4)
    with pytest.raises(AssertionError, match="'model.classes' is needed"):
        work.run(*words, *data, "--model.classes=[good, bad]")
    with pytest.raises(AssertionError, match="the data has token_type_ids"):
        work.run(*words, *data, "--data.text_pair=again")

    save_file(batch, work.folder / "unlabelled")
    unlabelled = ("--data=TensorData", "--data.predict=unlabelled", "--data.batch_size=3")
    work.fulmen("predict", *words[:2], *unlabelled, "--output=logits.safetensors")
    torch.testing.assert_close(
        load_file(work.folder / "logits.safetensors")["logits"], expected.logits
    )


def test_probabilities_are_taken_as_they_are(work):
    model, x = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid(), nn.Flatten(0)), 3 * torch.randn(40, 2)
    y = model(x).gt(0.5).long()
    fulmen.export(
        model, (x, y), work.archive, loss=lambda p, y: F.binary_cross_entropy(p, y.float())
    )
    lines = [f"{a},{b},{label}" for (a, b), label in zip(x.tolist(), y.tolist(), strict=True)]
    (work.folder / "rows.csv").write_text("\n".join(["a,b,y", *lines]))
    words = (
        "--model=Exported --model.path=model.pt2 --model.metrics=[accuracy] --data=TableData "
        "--data.path=rows.csv --data.val=rows.csv --data.target=y --data.standardize=false "
        "--optimizer=SGD --optimizer.lr=0 --trainer.max_epochs=1"
    )
    run = work.run(*words.split())
    assert run.column("val_accuracy") == [1]
    work.fulmen("predict", "--ckpt_path", run.checkpoint, "--output=out.csv")
    chances = [float(row["probability_1"]) for row in table_of(work.folder / "out.csv")]
    assert chances == pytest.approx(model(x).tolist(), rel=1e-4)


def test_lora_trains_what_peft_would_and_autopeftmodel_gives_its_loss(work):
    config = tf.DistilBertConfig(vocab_size=10, dim=16, hidden_dim=16, n_layers=1, n_heads=2)
    tf.DistilBertModel(config).save_pretrained(work.folder / "base")

    def base():
        """Its head is new each time."""
        return tf.DistilBertForSequenceClassification.from_pretrained(work.folder / "base")

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = base()

        def forward(self, input_ids, labels):
            return self.model(input_ids, labels=labels).loss

    batch = {"input_ids": torch.randint(1, 10, (6, 5)), "labels": torch.arange(6) % 2}
    fulmen.export(Wrapper(), batch, work.archive)
    still = work.fit(batch, "--optimizer.lr=0", max_steps=2).column("train_loss")
    assert still[0] != still[1], "dropout is off"

    for number, options in enumerate(
        [
            {"target_modules": "all-linear"},
            {"target_modules": ["q_lin"], "task_type": "SEQ_CLS"},
            {"target_modules": r".*\.(q|v)_lin", "modules_to_save": ["classifier"]},
            {"target_modules": ["lin1", "pre_classifier"]},
        ]
    ):
        lora = {"class_path": "Lora", "init_args": options}
        run = work.fit(
            batch, "--data.val=data", "--optimizer.lr=0.03", max_epochs=8, callbacks=[lora]
        )
        stepped = [key for key in load_file(run.checkpoint) if key.endswith(".exp_avg")]
        ours = {
            key.removeprefix("optimizer.0.state.model.").removesuffix(".exp_avg") for key in stepped
        }
        adapted = peft.get_peft_model(base(), peft.LoraConfig(**options)).base_model.model
        trained = (name for name, each in adapted.named_parameters() if each.requires_grad)
        theirs = {re.sub(r"\.(default|modules_to_save|base_layer)", "", name) for name in trained}
        assert ours == theirs
        folder = work.folder / f"adapters_{number}"
        work.fulmen(
            "export",
            "--ckpt_path",
            run.checkpoint,
            "--adapters=true",
            "--submodule=model",
            "--output",
            folder,
        )
        for auto in (peft.AutoPeftModel, peft.AutoPeftModelForSequenceClassification):
            loss = auto.from_pretrained(folder)(**batch).loss.item()
            assert loss == pytest.approx(run.column("val_loss")[-1], rel=1e-3), options


def test_lora_refuses_a_layer_whose_weight_is_also_read_outside_it(work):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(8, 8)

        def forward(self, x):
            return F.mse_loss(torch.einsum("bh,hi->bi", self.encoder(x), self.encoder.weight), x)

    data = {"x": torch.randn(4, 8)}
    fulmen.export(Tied(), data, work.archive)
    lora = {"class_path": "Lora", "init_args": {"target_modules": "encoder"}}
    with pytest.raises(AssertionError, match="'encoder', whose weight the model also reads"):
        work.fit(data, max_steps=1, callbacks=[lora])

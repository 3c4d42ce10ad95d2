"""The metrics against torchmetrics, with ties and absent classes, over uneven batches and ranks."""

import json

import pytest
import torch
import torchmetrics.functional.classification as classification
import torchmetrics.functional.regression as regression
import transformers
from conftest import Run
from safetensors.torch import save_file
from torchmetrics.functional.text import perplexity

import fulmen

pytestmark = pytest.mark.filterwarnings("ignore")
SCORES = ["accuracy", "precision", "recall", "f1", "auroc", "average_precision"]
FUNCTIONS = {"f1": "f1_score"}


def check(work, x, y, wanted, ranks):
    save_file({"x": x, "y": y}, work.folder / "rows")
    names = json.dumps(list(wanted))
    work.record(
        *("fit", "TensorData", {"train": "rows", "val": "rows", "batch_size": 7}),
        *("--model.metrics", names, "--model.train_metrics", names, "--trainer.devices", ranks),
    )
    run = Run(work.run_folder)
    plots = (
        json.loads((work.run_folder / "plots.json").read_text())
        if y.dtype == torch.long and "perplexity" not in wanted
        else {}
    )
    for name, value in wanted.items():
        for key in (f"train_{name}", f"val_{name}"):
            if value.dim() == 2:
                assert plots[key]["rows"] == value.tolist(), key
                continue
            keys = [f"{key}/{label}" for label in range(len(value))] if value.dim() else [key]
            got = [run.column(each)[-1] for each in keys]
            numbers = value.flatten().tolist()
            assert got == pytest.approx(numbers, rel=1e-5, abs=1e-6, nan_ok=True), key
    return plots


# 43 rows leave the second of two ranks without a sample in the last batch.
@pytest.mark.parametrize(("ranks", "true_classes"), [(1, 4), (2, 4), (1, 1)])
def test_of_many_classes(work, ranks, true_classes):
    x, y = torch.randint(-2, 3, (43, 6)).float(), torch.randint(true_classes, (43,))
    # Class 4 is predicted but never true, and class 5 is neither.
    x[:, 5], x[20:30], y[::9] = -9, x[:10], -100
    options = {"num_classes": 6, "ignore_index": -100}
    scores = x.softmax(1)
    wanted = {"confusion_matrix": classification.multiclass_confusion_matrix(scores, y, **options)}
    for name in SCORES:
        function = getattr(classification, "multiclass_" + FUNCTIONS.get(name, name))
        counts = name not in ("auroc", "average_precision")
        default = "micro" if name == "accuracy" else "macro"
        wanted[name] = function(scores, y, average=default, **options)
        for average in ["macro", "weighted", "none"] + ["micro"] * counts:
            ending = "per_class" if average == "none" else average
            wanted[f"{name}_{ending}"] = function(scores, y, average=average, **options)
            if counts:
                top = function(scores, y, average=average, top_k=3, **options)
                wanted[f"top_3_{name}_{ending}"] = top
    check(work, x, y, wanted, ranks)


@pytest.mark.parametrize("labels", ["mixed", "all 0", "all 1"])
@pytest.mark.parametrize("columns", [1, 2])
def test_of_two_classes(work, labels, columns):
    x, y = torch.randint(-3, 4, (43, columns)) / 2, torch.randint(2, (43,))
    if labels != "mixed":
        y.fill_(int(labels[-1]))
    scores = x[:, 0].sigmoid() if columns == 1 else x.softmax(1)[:, 1]
    wanted = {
        name: getattr(classification, "binary_" + FUNCTIONS.get(name, name))(scores, y)
        for name in [*SCORES, "confusion_matrix"]
    }
    plots = check(work, x, y, wanted, ranks=1)
    curve = torch.stack(classification.binary_roc(scores, y)[:2], 1).flatten()
    assert plots["val_auroc"]["rows"][0] == pytest.approx(curve.tolist())


@pytest.mark.parametrize("shape", [(43,), (43, 3)])
def test_of_regression(work, shape):
    y = torch.randn(shape) * 5 + 3
    x = y + torch.randn(shape)
    wanted = {
        "mae": regression.mean_absolute_error(x, y),
        "mse": regression.mean_squared_error(x, y),
        "rmse": regression.mean_squared_error(x, y, squared=False),
        "r2": regression.r2_score(x, y),
    }
    check(work, x, y, wanted, ranks=2)


def test_of_tokens(work):
    x, y = torch.randn(43, 5, 11), torch.randint(11, (43, 5))
    y[:20, 2:] = -100
    check(work, x, y, {"perplexity": perplexity(x, y, ignore_index=-100)}, ranks=2)


def test_an_exported_model_whose_step_returns_only_its_loss(work):
    model, data = torch.nn.Linear(4, 3), {"x": torch.randn(30, 4), "y": torch.randint(3, (30,))}
    fulmen.export(model, tuple(data.values()), work.archive, loss=torch.nn.CrossEntropyLoss())
    words = ("--data.val=data", "--optimizer.lr=0", "--model.metrics=[f1, auroc]")
    run = work.fit(data, *words, batch_size=7, max_epochs=1)
    logits = model(data["x"]).detach()
    for name in ("f1_score", "auroc"):
        wanted = getattr(classification, "multiclass_" + name)(logits, data["y"], 3).item()
        assert run.column("val_" + name.removesuffix("_score")) == [pytest.approx(wanted)]


def test_an_exported_language_model_is_scored_on_the_next_token(work):
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (9, 6))
    data = {"input_ids": ids, "labels": ids.masked_fill(torch.rand(9, 6) < 0.3, -100)}
    fulmen.export(model, data, work.archive)
    words = ("--data.val=data", "--optimizer.lr=0", "--model.metrics=perplexity")
    run = work.fit(data, *words, batch_size=4, max_epochs=1)
    assert run.column("val_perplexity") == [pytest.approx(model(**data).loss.exp().item())]

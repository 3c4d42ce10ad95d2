import collections
import copy
import math
import random
import time
import zipfile

import lightning
import pytest
import torch
import torchmetrics
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import fulmen


def rows(count):
    x = torch.randn(count, 6)
    return {"x": x, "y": (x[:, 0] > 0).long() + (x[:, 1] > 0)}


def network(dropout=0.0):
    # A bias before batch norm has only rounding for a gradient, which Adam would blow up.
    hidden = nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(dropout)
    return nn.Sequential(*hidden, nn.Linear(16, 3))


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("loss", loss, batch_size=x.size(0))
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.accuracy(self(x), y)
        self.log_dict({"val/loss": F.cross_entropy(self(x), y).item(), "val/acc": self.accuracy})

    def configure_optimizers(self):
        matrices, rest = ([p for p in self.parameters() if p.dim() == n] for n in (2, 1))
        groups = [{"params": matrices}, {"params": rest, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, 0.01, weight_decay=0.1, eps=1e-5)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=100)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Curve(lightning.Callback):
    def __init__(self):
        self.losses = []

    def on_before_optimizer_step(self, trainer, *_):
        self.losses.append(trainer.callback_metrics["loss"].item())


def test_an_unchanged_lightning_module_follows_lightnings_curve(work):
    model, data, curve = Lit(), rows(157), Curve()
    loader = DataLoader(TensorDataset(*data.values()), batch_size=8)
    fulmen.export(model, next(iter(loader)), work.archive)
    options = {"max_steps": 100, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    run = work.fit(data, "--config", "model.pt2.yaml", "--data.val=data", batch_size=8, **options)
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[curve],
        **options,
    )
    trainer.fit(model, loader, loader)

    assert len(curve.losses) == 100
    assert run.column("loss") == pytest.approx(curve.losses, rel=1e-4)
    gaps = torch.tensor(run.column("loss")) - torch.tensor(curve.losses)
    print(f"\nThe curve is within {gaps.abs().max():.1e}")
    for name in ("val/loss", "val/acc"):
        assert run.column(name)[-1] == pytest.approx(trainer.callback_metrics[name], rel=1e-3)
    work.fulmen(
        "export", "--ckpt_path", run.checkpoint, "--output", "w.safetensors", "--submodule", "net"
    )
    weights = load_file(work.folder / "w.safetensors")
    torch.testing.assert_close(weights, dict(model.net.state_dict()), rtol=0, atol=1e-5)


def test_a_loss_can_be_added_and_evaluation_has_its_own_graph(work):
    model, data = network(dropout=0.5), rows(9)
    before = copy.deepcopy(model.state_dict())
    fulmen.export(model, (data["x"][:1], data["y"][:1]), work.archive, loss=F.cross_entropy)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())
    with zipfile.ZipFile(work.archive) as archive:
        assert sum("weights/weight_" in name for name in archive.namelist()) == len(before)

    run = work.fit(data, "--data.val=data", max_epochs=3)
    assert "baked" not in work.stderr
    work.fulmen("export", "--ckpt_path", run.checkpoint, "--output", "w.safetensors")
    model.load_state_dict(load_file(work.folder / "w.safetensors"))
    logits = model.eval()(data["x"])
    assert run.column("val_loss")[-1] == pytest.approx(F.cross_entropy(logits, data["y"]).item())
    work.fulmen("predict", "--ckpt_path", run.checkpoint, "--data.predict=data")
    (predictions,) = work.folder.rglob("predictions.safetensors")
    torch.testing.assert_close(load_file(predictions)["output"], logits)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@torch.library.custom_op("tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(6, 3), function

    def forward(self, x, y):
        return F.cross_entropy(self.function(self.linear(x)), y)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (Reverse.apply, "autograd.Function, here Reverse"),
        (lambda x: x * (1 + (random.random() < 1e-9)), "draws from `random`"),
        (lambda x: x * (time.perf_counter_ns() % 997), "another 'output' than Python"),
        (lambda x: (x.requires_grad and x.register_hook(torch.clone), x)[1], "drops the hook"),
        (lambda x: x if x.sum() > 0 else -x, "cannot trace forward in train mode"),
        (double, "LibTorch lacks: tests.double"),
    ],
)
def test_a_graph_that_would_train_otherwise_is_refused(work, capfd, function, cause):
    random.seed(0)
    work.archive.write_text("an earlier file")
    with pytest.raises(fulmen.ExportError, match=cause):
        fulmen.export(Through(function), rows(4), work.archive)
    assert work.archive.read_text() == "an earlier file"
    assert capfd.readouterr() == ("", "")


def test_vmap_becomes_plain_operations(work):
    model, data = Through(torch.vmap(lambda row: row * row.sum())), rows(5)
    fulmen.export(model, rows(4), work.archive)
    assert work.gradients(data)[0] == pytest.approx(model(**data).item())


Result = collections.namedtuple("Result", ["logits", "loss"])
torch.utils._pytree._register_namedtuple(Result, serialized_type_name="tests.Result")


def test_a_plain_archive_may_return_a_named_tuple(work):
    class Both(Through):
        def forward(self, x, y):
            return Result(self.linear(x), super().forward(x, y))

    model, data = Both(torch.tanh), rows(5)
    torch.export.save(torch.export.export(model, (), data), work.archive)
    assert work.gradients(data)[0] == pytest.approx(model(**data).loss.item())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda self, loss, index: loss * min(1, self.current_epoch / 10), "current_epoch"),
        (
            lambda self, loss, index: loss * (2 if 3 <= self.current_epoch < 6 else 1),
            "current_epoch",
        ),
        (lambda self, loss, index: loss * 2 if index % 10 == 0 else loss, "batch_idx"),
        (lambda self, loss, index: loss.detach() if self.global_step == 0 else loss, "global_step"),
        (lambda self, loss, index: loss * min(1, self.count / 100), "self.count"),
        (lambda self, loss, index: self.optimizers(), "uses the Trainer"),
    ],
)
def test_a_step_that_changes_with_time_is_refused(work, change, cause):
    class Changing(Lit):
        def training_step(self, batch, batch_idx):
            self.count += 1
            return change(self, super().training_step(batch, batch_idx)["loss"], batch_idx)

    model = Changing()
    model.count = 0
    with pytest.raises(fulmen.ExportError, match=cause):
        fulmen.export(model, tuple(rows(4).values()), work.archive)
    assert model.count == 0


def test_state_that_a_step_changes_moves_in_fulmen_and_not_in_the_export(work):
    class Student(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.teacher = nn.Linear(6, 3), nn.Linear(6, 3).requires_grad_(False)
            self.register_buffer("seen", torch.zeros(()), persistent=False)
            self.kept = {"losses": []}
            self.mean, self.auroc = torchmetrics.MeanMetric(), torchmetrics.AUROC("binary")

        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                self.teacher.weight.lerp_(self.net.weight, 0.1)
                self.seen.add_(1)
            normal = torch.distributions.Normal(self.net(batch[0]), 1.0)
            return -normal.log_prob(self.teacher(batch[0])).mean()

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("seen", self.mean(self.seen))
            self.log("auroc", self.auroc(batch[0][:, 0], batch[1] > 0))

        def test_step(self, batch, batch_idx):
            self.kept["losses"].append(self.net(batch[0]))

    model, data = Student(), rows(8)
    before = model.teacher.weight.clone()
    with pytest.warns(match="test_step logs nothing"):
        fulmen.export(model, tuple(data.values()), work.archive)
    assert torch.equal(model.teacher.weight, before) and model.kept == {"losses": []}
    run = work.fit(data, "--data.val=data", batch_size=4, max_epochs=2)
    assert run.column("seen") == [2, 4]
    assert not torch.equal(load_file(run.checkpoint)["model.teacher.weight"], before)


def test_a_plain_archive_keeps_validation_out_of_its_buffers_and_narrows_no_value(work):
    class Counting(Through):
        def forward(self, x, y):
            self.seen.add_(1)
            return super().forward(x, y.long())

    model, data = Counting(torch.tanh), rows(4)
    model.register_buffer("seen", torch.zeros(()))
    torch.export.save(torch.export.export(model, (data["x"], data["y"].byte())), work.archive)
    run = work.fit(data, "--data.val=data", max_epochs=3)
    assert load_file(run.checkpoint)["model.seen"] == model.seen + 3
    with pytest.raises(AssertionError, match="'y' has values that do not fit uint8"):
        work.fit(data | {"y": data["y"] + 256}, max_epochs=1)


@pytest.mark.parametrize(
    ("way", "cause"),
    [
        (lambda self, mean: setattr(self, "attribute", mean), "reads self.attribute"),
        (lambda self, mean: self.attribute.lerp_(mean, 0.5), "reads self.attribute"),
        (lambda self, mean: setattr(self.buffer, "data", mean), "self.buffer.data"),
        (lambda self, mean: setattr(self, "is_first", self.is_first and False), "self.is_first"),
        (lambda self, mean: self.queue.append(mean), "reads self.queue"),
    ],
)
def test_state_outside_a_buffer_is_refused_by_its_name(work, way, cause):
    def shifted(x):
        result = x - model.attribute - model.buffer.clone() - sum(model.queue)
        way(model, x.detach().mean(0))
        return result

    model = Through(shifted)
    model.attribute, model.is_first, model.queue = torch.zeros(3), True, []
    model.register_buffer("buffer", torch.zeros(3))
    with pytest.raises(fulmen.ExportError, match=cause):
        fulmen.export(model, rows(4), work.archive)
    assert model.is_first and not model.queue and not (model.attribute + model.buffer).any()


def test_any_schedule_comes_across_without_a_trainer(work):
    class WarmedUp(Lit):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 4))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    fulmen.export(WarmedUp(), tuple(rows(4).values()), work.archive)
    run = work.fit(rows(8), "--config=model.pt2.yaml", max_steps=6)
    assert run.column("lr") == pytest.approx([0, 0.0025, 0.005, 0.0075, 0.01, 0.01])


def test_sizes_are_computed_as_in_python_and_a_branch_on_one_row_is_refused(work):
    class Padding(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(2, 3, 1)

        def forward(self, x):
            rows = (
                self.conv(F.pad(x, (0, -x.size(2) & 7))).permute(0, 2, 1).contiguous().view(-1, 3)
            )
            halves = math.ceil(x.size(2) / 2) + math.floor(-x.size(2) / 5)
            return rows.square().mean() / halves * (1 if x.size(0) > 1 else 0)

    model, data = Padding(), {"x": torch.randn(3, 2, 11)}
    fulmen.export(model, torch.randn(4, 14, 2).transpose(1, 2), work.archive)
    assert work.gradients(data)[0] == pytest.approx(model(**data).item())
    with pytest.raises(AssertionError, match="drop_last.*another branch at 1"):
        work.fit(data, batch_size=2, max_epochs=1)


def test_16_bit_weights_train_in_float32(work):
    class Weights(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))

        def forward(self, x):
            return -self.w[x].to(self.w.dtype).mean()

    data = {"x": torch.arange(4).repeat(2, 1)}
    fulmen.export(Weights(), data, work.archive)
    run = work.fit(data, "--optimizer.lr=1e-4", "--optimizer.weight_decay=0", max_epochs=20)
    assert run.column("train_loss")[-1] == pytest.approx(-1.0019, abs=1e-5)

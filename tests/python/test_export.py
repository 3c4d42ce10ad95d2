import collections
import copy
import random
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
    with pytest.warns(match="mean over the batches for accuracy"):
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
        (Reverse.apply, "gradient for 'linear.weight'.*autograd.Function, here Reverse"),
        (lambda x: x * 5 * random.random(), "another 'output'.*`random`"),
        (lambda x: x if x.sum() > 0 else -x, "cannot trace forward in train mode"),
        (double, "LibTorch lacks: tests.double"),
    ],
)
def test_a_graph_that_would_train_otherwise_is_refused(work, function, cause):
    random.seed(0)
    work.archive.write_text("an earlier file")
    with pytest.raises(fulmen.ExportError, match=cause):
        fulmen.export(Through(function), rows(4), work.archive)
    assert work.archive.read_text() == "an earlier file"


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


def test_a_loss_that_depends_on_the_epoch_is_refused(work):
    class Annealed(Lit):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)["loss"] * min(1, self.current_epoch / 10)

    with pytest.raises(fulmen.ExportError, match="current_epoch"):
        fulmen.export(Annealed(), tuple(rows(4).values()), work.archive)


def test_what_is_not_captured_is_named(work):
    class Other(Lit):
        def on_train_epoch_end(self):
            pass

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)]

    with pytest.warns() as caught:
        fulmen.export(Other(), tuple(rows(4).values()), work.archive)
    text = " ".join(str(warning.message) for warning in caught)
    assert "will not run on_train_epoch_end." in text
    assert "no lr_scheduler, since fulmen has no LambdaLR" in text
    assert "SGD" in (work.folder / "model.pt2.yaml").read_text()

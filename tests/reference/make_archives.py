"""Writes the files in `archives`, with the losses and gradients that PyTorch gets from them.

lightning.pt2 is kept as the first release wrote it, in format 1. It wraps the same classifier.
"""

import io
import json
import sys
import zipfile
from pathlib import Path

import lightning
import torch
import torchmetrics
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "python"))
import fulmen  # noqa: E402


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.25)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.dropout(self.norm(self.linear(x)).tanh())


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(8, 3)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.head(self.blocks(self.first(x)))
        return {"loss": F.cross_entropy(logits, y), "logits": logits}


class Oddities(nn.Module):
    """Tied and frozen weights, constants, control flow, arithmetic on sizes, and baked types."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad = False
        self.register_buffer("gain", torch.tensor([1.0, 2, 3, 4]), persistent=False)

    def forward(self, x: torch.Tensor, batch: dict[str, torch.Tensor], power: int) -> torch.Tensor:
        h = self.first(x)
        h = h.masked_fill(h < -1, torch.finfo(h.dtype).min).softmax(1) * self.gain
        with torch.no_grad():
            mean = h.mean()
        with torch.autocast("cpu", enabled=False):
            spread = (h.float() @ h.float().t()).mean()
        h = self.second(h.float().to(x.dtype) - mean)
        h = torch.cond(h.sum() > 0, lambda a: a * 2, lambda a: a.sin(), (h,))
        left, right = h.split(2, 1)
        picked = h[torch.arange(x.shape[0]), batch["y"]]
        return (left * right).mean() + picked.pow(power).sum() / x.shape[0] ** 0.5 + spread


class Recurrent(nn.Module):
    """Tokens, a GRU, a view of attention's result, and a mean over the labelled next tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 6), nn.Linear(6, 7)
        self.gru = nn.GRU(6, 6, batch_first=True)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        heads = self.gru(self.embedding(x))[0].unflatten(2, (2, 3)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        logits = self.head(mixed.transpose(1, 2).contiguous().view(*x.shape, 6))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), y[:, 1:].flatten())


class Norms(nn.Module):
    """Batch norms with and without weights and statistics, and an instance norm."""

    def __init__(self) -> None:
        super().__init__()
        plain = nn.BatchNorm2d(3, affine=False, track_running_stats=False)
        self.first = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU())
        self.second = nn.Sequential(nn.InstanceNorm2d(3), nn.Conv2d(3, 3, 3), plain, nn.ReLU())

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.second(self.first(x)).mean((2, 3)), y)


class Scored(lightning.LightningModule):
    """One metric that fulmen has, one that it lacks, and one for each batch."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=3)
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch: list[torch.Tensor], _index: int) -> torch.Tensor:
        return self.net(*batch)["loss"]

    def validation_step(self, batch: list[torch.Tensor], _index: int) -> None:
        logits, labels = self.net(*batch)["logits"], batch[1]
        self.auroc.update(logits, labels)
        self.mean.update(logits)
        f1 = torchmetrics.functional.f1_score(
            logits, labels, "multiclass", num_classes=3, average="macro"
        )
        self.log_dict({"auroc": self.auroc, "mean": self.mean, "f1": f1})


def without_stack_traces(path: Path) -> None:
    """They name this machine's folders."""
    drop = ("stack_trace", "torch_fn", "from_node")
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if "/models/" in name:
                plain = json.loads(
                    content, object_hook=lambda o: {k: o[k] for k in o if k not in drop}
                )
                content = json.dumps(plain, separators=(",", ":")).encode()
            new.writestr(zipfile.ZipInfo(name), content)


def main() -> None:
    folder = HERE / "archives"
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    x, y = torch.randn(5, 4), torch.randint(3, (5,))
    rows = {0: Dim.AUTO}
    classifier, oddities = Classifier(), Oddities()
    example = (torch.randn(6, 4), torch.zeros(6, dtype=torch.long))
    export = torch.export.export
    programs = {
        "classifier": export(classifier, example, dynamic_shapes=(rows, rows)),
        "oddities": export(
            oddities, (example[0], {"y": example[1]}, 2), dynamic_shapes=(rows, {"y": rows}, None)
        ),
        "fixed_batch": export(classifier.eval(), example),
    }
    with torch.random.fork_rng():
        tokens, images = torch.ones(6, 5, dtype=torch.long), torch.randn(6, 1, 12, 12)
        both = (rows, rows)
        programs["recurrent"] = export(
            Recurrent().eval(), (tokens, tokens + 1), dynamic_shapes=both
        )
        programs["norms"] = export(Norms(), (images, example[1]), dynamic_shapes=both)
        programs["norms_decomposed"] = programs["norms"].run_decompositions()
    for name, program in programs.items():
        torch.export.save(program, folder / f"{name}.pt2")
    scored = Scored(classifier.train())
    fulmen.export(scored, example, folder / "metrics.pt2")
    (folder / "metrics.pt2.yaml").unlink()
    for path in folder.glob("*.pt2"):
        without_stack_traces(path)

    expected = {"x": x, "y": y, "classifier.val_loss": classifier.eval()(x, y)["loss"]}
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    (logged,) = trainer.validate(
        scored, torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 3)
    )
    expected |= {f"metrics.{name}": torch.tensor(value) for name, value in logged.items()}
    torch.manual_seed(1)
    losses = {"classifier": classifier.train()(x, y)["loss"], "oddities": oddities(x, {"y": y}, 2)}
    models: list[nn.Module] = [classifier, oddities]
    for (name, loss), model in zip(losses.items(), models, strict=True):
        loss.backward()
        expected[f"{name}.loss"] = loss
        expected |= {f"{name}.buffer.{key}": value for key, value in model.named_buffers()}
        for key, parameter in model.named_parameters():
            if parameter.grad is not None:
                expected[f"{name}.gradient.{key}"] = parameter.grad
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    main()

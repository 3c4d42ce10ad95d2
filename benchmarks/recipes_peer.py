"""The recipes of configs/ as one would write them for Lightning: recipes_peer.py NAME SEED

It reads ./inputs, and prints the last validation scores as a line of JSON.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import lightning
import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset


class Task(lightning.LightningModule):
    def __init__(self, net: torch.nn.Module, lr: float, cycles: bool) -> None:
        super().__init__()
        self.net, self.lr, self.cycles = net.train(), lr, cycles

    def configure_optimizers(self) -> Any:
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, self.lr, fused=True)
        if not self.cycles:
            return optimizer
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Classifier(Task):
    def __init__(self, net: torch.nn.Module, lr: float, cycles: bool, **scores: Any) -> None:
        super().__init__(net, lr, cycles)
        self.scores = torchmetrics.MetricCollection(scores, prefix="val_")

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        chances = self.net(batch[0]).softmax(1)
        self.scores.update(chances[:, 1] if chances.shape[1] == 2 else chances, batch[1])
        self.log_dict(self.scores)


def fit(task: Task, loader: Callable[[str], DataLoader], **options: Any) -> dict[str, float]:
    trainer = lightning.Trainer(enable_progress_bar=False, default_root_dir="runs", **options)
    trainer.fit(task, loader("train"), loader("val"))
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def table() -> dict[str, float]:
    import pandas as pd
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    width = encoder.fit_transform(pd.read_csv("inputs/train.csv").drop(columns="sex")).shape[1]

    def loader(split: str) -> DataLoader:
        rows = pd.read_csv(f"inputs/{split}.csv")
        y = torch.tensor((rows.pop("sex") == "male").tolist()).long()
        x = torch.tensor(encoder.transform(rows)).float()
        return DataLoader(TensorDataset(x, y), 32, shuffle=split == "train")

    net = torch.nn.Sequential(torch.nn.Linear(width, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    scores = {"auroc": torchmetrics.AUROC("binary"), "f1": torchmetrics.F1Score("binary")}
    return fit(Classifier(net, 3e-3, False, **scores), loader, max_epochs=30)


def pictures() -> dict[str, float]:
    from safetensors.torch import load_file
    from torchvision import datasets, models
    from torchvision import transforms as t

    def loader(split: str) -> DataLoader:
        steps = [t.Resize(256), t.CenterCrop(224)]
        if split == "train":
            steps = [t.RandomResizedCrop(224, scale=(0.5, 1)), t.RandomHorizontalFlip()]
        steps += [t.ToTensor(), t.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
        samples = datasets.ImageFolder(f"inputs/clothes/{split}", t.Compose(steps))
        return DataLoader(samples, 32, shuffle=split == "train", num_workers=2)

    net = models.resnet18()
    net.load_state_dict(load_file("inputs/resnet18/model.safetensors"))
    net.fc = torch.nn.Linear(512, 10)
    scores = {
        "acc": torchmetrics.Accuracy("multiclass", num_classes=10),
        "f1": torchmetrics.F1Score("multiclass", num_classes=10, average="macro"),
    }
    net = net.to(memory_format=torch.channels_last)
    return fit(Classifier(net, 4e-3, True, **scores), loader, max_epochs=3)


if __name__ == "__main__":
    lightning.seed_everything(int(sys.argv[2]), verbose=False)
    print(json.dumps(globals()[sys.argv[1]]()))

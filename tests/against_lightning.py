"""Trains with each callback and with Muon, here and in Lightning: against_lightning.py FULMEN"""

import json
import logging
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
from safetensors.torch import load_file

CASE = Path(__file__).parent / "reference/cases/fp32_sgd"
EPOCHS = 6
# A number that each window divides, since the two treat a short window differently.
BATCHES = 8
CALLBACKS: list[tuple[str, dict[str, Any]]] = [
    ("EMAWeightAveraging", {"decay": 0.9}),
    ("EMAWeightAveraging", {"decay": 0.7, "update_every_n_steps": 3, "update_starting_at_step": 7}),
    ("EMAWeightAveraging", {"decay": 0.5, "update_starting_at_epoch": 4}),
    ("StochasticWeightAveraging", {"swa_lrs": 0.3, "swa_epoch_start": 0.5, "annealing_epochs": 3}),
    ("StochasticWeightAveraging", {"swa_lrs": 0.3, "swa_epoch_start": 1, "annealing_epochs": 0}),
    (
        "StochasticWeightAveraging",
        {"swa_lrs": 0.01, "swa_epoch_start": 2, "annealing_strategy": "linear"},
    ),
    ("GradientAccumulationScheduler", {"scheduling": {1: 4, 3: 2}}),
    ("BackboneFinetuning", {"unfreeze_backbone_at_epoch": 1}),
    ("BackboneFinetuning", {"unfreeze_backbone_at_epoch": 0, "should_align": False}),
]
MUONS: list[dict[str, Any]] = [
    {"lr": 0.02},
    {"lr": 0.01, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"},
]


class Mlp(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(49, 33), torch.nn.Linear(33, 10)])
        self.load_state_dict(load_file(CASE / "init.safetensors"))

    @property
    def backbone(self) -> torch.nn.Module:
        return self.layers[0]

    def training_step(self, batch: list[torch.Tensor], _index: int) -> torch.Tensor:
        logits = self.layers[1](self.layers[0](batch[0]).tanh())
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(trained, lr=0.1, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)]


def in_lightning(name: str, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    data = load_file(CASE / "data.safetensors")
    rows = torch.utils.data.TensorDataset(data["x"], data["y"])
    model = Mlp()
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        limit_train_batches=BATCHES,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[getattr(lightning.pytorch.callbacks, name)(**options)],
    ).fit(model, torch.utils.data.DataLoader(rows, batch_size=16))
    return dict(model.state_dict())


def in_fulmen(name: str, options: dict[str, Any], root: Path) -> dict[str, torch.Tensor]:
    if name == "BackboneFinetuning":
        options = options | {"backbone": "layers.0"}
    callback = {"class_path": f"lightning.pytorch.callbacks.{name}", "init_args": options}
    words = [
        f"--config={CASE / 'config.yaml'}",
        f"--trainer.default_root_dir={root}",
        f"--trainer.max_epochs={EPOCHS}",
        f"--trainer.limit_train_batches={BATCHES}",
        f"--trainer.callbacks={json.dumps([callback])}",
        "--optimizer.momentum=0.5",
        "--lr_scheduler=ExponentialLR",
        "--lr_scheduler.gamma=0.9",
    ]
    subprocess.run([sys.argv[1], "fit", *words], check=True, capture_output=True)
    saved = load_file(root / "version_0/checkpoints/last.safetensors")
    return {key.removeprefix("model."): value for key, value in saved.items()}


def distance_from_muon(options: dict[str, Any], root: Path) -> float:
    """As a share of how far the weights have moved. PyTorch's Muon takes only matrices."""
    data = load_file(CASE / "data.safetensors")
    model = Mlp()
    optimizers = [
        torch.optim.Muon([layer.weight for layer in model.layers], **options),
        torch.optim.AdamW([layer.bias for layer in model.layers], options["lr"], weight_decay=0.1),
    ]
    for index in range(BATCHES):
        model.zero_grad()
        model.training_step([data[key].split(16)[index] for key in "xy"], index).backward()
        for optimizer in optimizers:
            optimizer.step()
    words = [
        f"--config={CASE / 'config.yaml'}",
        f"--trainer.default_root_dir={root}",
        f"--trainer.max_steps={BATCHES}",
        f"--optimizer={json.dumps({'class_path': 'torch.optim.Muon', 'init_args': options})}",
    ]
    subprocess.run([sys.argv[1], "fit", *words], check=True, capture_output=True)
    ours = load_file(root / "version_0/checkpoints/last.safetensors")
    start = load_file(CASE / "init.safetensors")
    return max(
        float(ours["model." + key].dist(theirs) / start[key].dist(theirs))
        for key, theirs in model.state_dict().items()
    )


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    worst = 0.0
    for name, options in CALLBACKS:
        with tempfile.TemporaryDirectory() as root:
            ours = in_fulmen(name, options, Path(root))
        for key, theirs in in_lightning(name, options).items():
            distance = (ours[key] - theirs).abs().max().item()
            assert distance < 1e-5, (name, options, key, distance)
            worst = max(worst, distance)
    print(f"{len(CALLBACKS)} runs with callbacks end within {worst:.1e} of Lightning's weights.")
    for options in MUONS:
        with tempfile.TemporaryDirectory() as root:
            distance = distance_from_muon(options, Path(root))
        # It orthogonalizes in bfloat16, which enlarges a gradient's last bit.
        assert distance < 0.03, (options, distance)
        print(f"Muon with {options} is within {distance:.1e} of PyTorch's move.")


if __name__ == "__main__":
    main()

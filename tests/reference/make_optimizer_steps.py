"""Writes optimizer_steps.json: what PyTorch's optimizers and schedules do to a small problem."""

import json
from pathlib import Path
from typing import Any

import torch

Options = dict[str, Any]

START = [0.5, -1.5, 2.0]
LOSSES = [3.0, 2.0, 2.0, 1.99999, 2.5, 1.0, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6]
OPTIMIZERS: list[tuple[str, Options]] = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.5, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.3, "betas": [0.5, 0.6], "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.5, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.5, "maximize": True, "amsgrad": True, "fused": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.5, "momentum": 0.7, "centered": True, "weight_decay": 0.2}),
    ("RMSprop", {"eps": 0.1, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.3, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 2}),
    ("Adagrad", {"eps": 0.1, "maximize": True}),
]
SCHEDULES: list[tuple[str, Options]] = [
    ("MultiStepLR", {"milestones": [0, 3, 3]}),
    ("LinearLR", {"start_factor": 1.0, "end_factor": 0.0, "total_iters": 7}),
    ("CosineAnnealingWarmRestarts", {"T_0": 4, "eta_min": 0.01}),
    ("OneCycleLR", {"max_lr": 0.2, "epochs": 3, "steps_per_epoch": 4}),
    ("OneCycleLR", {"max_lr": 0.2, "total_steps": 12, "three_phase": True}),
    ("OneCycleLR", {"max_lr": 0.2, "total_steps": 14, "anneal_strategy": "linear"}),
    ("CyclicLR", {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 2}),
    (
        "CyclicLR",
        {
            "base_lr": 0.1,
            "max_lr": 0.2,
            "step_size_up": 1,
            "step_size_down": 3,
            "mode": "triangular2",
        },
    ),
    (
        "CyclicLR",
        {"base_lr": 0.0, "max_lr": 0.2, "step_size_up": 3, "mode": "exp_range", "gamma": 0.9},
    ),
    ("ReduceLROnPlateau", {"patience": 1}),
    ("ReduceLROnPlateau", {"patience": 0, "cooldown": 2, "factor": 0.5, "min_lr": 0.02}),
    ("ReduceLROnPlateau", {"patience": 0, "mode": "max", "eps": 1e-4}),
    ("ReduceLROnPlateau", {"patience": 2, "threshold": 1.5, "threshold_mode": "abs"}),
]


def train(
    optimizer_spec: tuple[str, Options], schedule_spec: tuple[str, Options] | None
) -> Options:
    weight = torch.tensor(START, requires_grad=True)
    name, options = optimizer_spec
    optimizer = getattr(torch.optim, name)([weight], **options)
    config: Options = {"optimizer": {"class_path": name, "init_args": options}}
    schedule = None
    if schedule_spec:
        name, options = schedule_spec
        schedule = getattr(torch.optim.lr_scheduler, name)(optimizer, **options)
        config["lr_scheduler"] = {"class_path": name, "init_args": options}
    rates = []
    for loss in LOSSES:
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.zero_grad()
        weight.sin().sum().backward()
        optimizer.step()
        if isinstance(schedule, torch.optim.lr_scheduler.ReduceLROnPlateau):
            schedule.step(loss)
        elif schedule:
            schedule.step()
    return {"config": config, "lr": rates, "weight": weight.tolist()}


if __name__ == "__main__":
    runs = [train(spec, None) for spec in OPTIMIZERS]
    runs += [train(("SGD", {"lr": 0.1, "momentum": 0.5}), spec) for spec in SCHEDULES]
    runs.append(train(("AdamW", {}), ("OneCycleLR", {"max_lr": 0.2, "total_steps": 12})))
    lines = ",\n".join(json.dumps(run) for run in runs)
    text = f'{{"start": {START}, "val_loss": {LOSSES}, "runs": [\n{lines}\n]}}\n'
    Path(__file__).with_name("optimizer_steps.json").write_text(text)

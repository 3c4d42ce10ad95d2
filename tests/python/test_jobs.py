import copy
import random

import lightning
import pytest
import torch
import torchmetrics
import yaml
from jobs import largest_gap, trainer_with
from lightning.pytorch import callbacks as c
from projects import PROJECTS, loaders
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

import fulmen


@pytest.mark.parametrize("project", PROJECTS)
def test_a_project_logs_lightnings_values(work, project):
    gap, steps = largest_gap(work, *project())
    assert steps >= 100
    print(f"\n{project.__name__}: within {gap:.1e} over {steps} steps")


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 5), nn.Linear(5, 3)

    def logits(self, batch):
        return self.last(self.first(batch[0]).tanh())

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.logits(batch), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def rows(count=40):
    x = torch.randn(count, 4)
    return TensorDataset(x, x[:, :3].argmax(1))


OPTIMIZERS = (
    lambda groups: torch.optim.SGD(groups, 0.1, momentum=0.8, dampening=0.1),
    lambda groups: torch.optim.Adam(groups, 0.01, amsgrad=True),
    lambda groups: torch.optim.AdamW(groups, 0.01, eps=1e-6),
    lambda groups: torch.optim.RMSprop(groups, 0.01, eps=1e-4, momentum=0.5, centered=True),
    lambda groups: torch.optim.Adagrad(groups, 0.1, weight_decay=0.01),
    lambda groups: torch.optim.NAdam(groups, 0.01),
)
SCHEDULES = (
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, 2),
    lambda o: lr_scheduler.MultiplicativeLR(o, lambda _: 0.9),
    lambda o: lr_scheduler.CyclicLR(
        o, 0.001, 0.05, 3, mode="exp_range", gamma=0.9, cycle_momentum=False
    ),
    lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(o), lr_scheduler.ExponentialLR(o, 0.95)]
    ),
    lambda o: lr_scheduler.LambdaLR(o, lambda count: min(count / 3, 1)),
    lambda o: lr_scheduler.PolynomialLR(o, 20, 2),
)
METRICS = (
    lambda: torchmetrics.Precision("multiclass", num_classes=3, average="weighted"),
    lambda: torchmetrics.Accuracy("multiclass", num_classes=3, average="macro", ignore_index=1),
    lambda: torchmetrics.AUROC("multiclass", num_classes=3),
    lambda: torchmetrics.F1Score("multiclass", num_classes=3),
    lambda: torchmetrics.Specificity("multiclass", num_classes=3, average="macro"),
    lambda: torchmetrics.CalibrationError("multiclass", num_classes=3),
)
HOOKS = (
    {},
    {"on_after_batch_transfer": lambda self, batch, index: (batch[0] * 2, batch[1])},
    {"on_train_epoch_start": lambda self: self.metric.reset()},
    {"on_before_zero_grad": lambda self, optimizer: self.last.bias.data.clamp_(-9, 9)},
    {},
)


def drawn_job(seed):
    draw = random.Random(seed)
    optimizer, schedule, metric, hooks = map(draw.choice, (OPTIMIZERS, SCHEDULES, METRICS, HOOKS))
    own = draw.choice([None, {"lr": 0.02}, {"weight_decay": 0.2, "maximize": True}])
    timing = {"interval": draw.choice(["step", "epoch"]), "frequency": draw.choice([1, 1, 2])}
    when = draw.choice([{"on_epoch": True}, {"on_step": False, "on_epoch": True}, {}])

    class Drawn(type("Hooked", (Line,), hooks)):
        def training_step(self, batch, batch_idx):
            self.metric(self.logits(batch), batch[1])
            self.log("score", self.metric, **when)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self.logits(batch), batch[1]))

        def configure_optimizers(self):
            groups = [
                {"params": self.first.parameters(), **(own or {})},
                {"params": self.last.parameters()},
            ]
            built = optimizer(groups if own else self.parameters())
            return [built], [{"scheduler": schedule(built), **timing}]

    module = Drawn()
    module.metric = metric()
    options = {"max_epochs": 4, "accumulate_grad_batches": draw.choice([1, 2, 3])}
    return module, loaders(rows(), 29, draw.choice([4, 6])), options


def test_a_drawn_job_gives_lightnings_numbers_or_is_refused(work, request):
    outcomes = []
    for seed in range(request.config.getoption("draws")):
        torch.manual_seed(seed)
        try:
            outcomes.append(largest_gap(work.inside(str(seed)), *drawn_job(seed))[0])
        except fulmen.ExportError as error:
            assert any(
                name in str(error)
                for name in ("NAdam", "Calibration", "Specificity", "on_before_zero_grad")
            )
            outcomes.append(None)
    gaps = [gap for gap in outcomes if gap is not None]
    assert len(outcomes) / 4 < len(gaps) < len(outcomes)
    print(f"\n{len(gaps)} of {len(outcomes)} are within {max(gaps):.1e}; the others are refused")


def test_transformer_layers_give_in_validation_what_their_fast_path_does(work):
    class Pooled(Line):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
            self.embedding, self.encoder = nn.Embedding(9, 4), nn.TransformerEncoder(layer, 1)

        def logits(self, batch):
            x = self.embedding(batch[0])
            causal = nn.Transformer.generate_square_subsequent_mask(x.size(1))
            states = self.encoder(x, src_key_padding_mask=batch[0] == 0) + self.encoder(x, causal)
            return super().logits([states.mean(1)])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self.logits(batch), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return [optimizer], [{"scheduler": plateau, "monitor": "val_loss", "frequency": 2}]

    tokens = torch.randint(1, 9, (12, 5)) * (torch.arange(5) < torch.randint(2, 6, (12, 1)))
    data = loaders(TensorDataset(tokens, tokens[:, 0] % 3), 8, 4)
    largest_gap(work, Pooled(), data, {"max_epochs": 6, "check_val_every_n_epoch": 2})


def test_data_and_closures_that_change_with_time_and_lost_monitors_are_refused(work):
    trainer = trainer_with(work.folder, callbacks=[c.EarlyStopping("val_loss")])
    counts = {"steps": 0}

    class Curriculum(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x.mul_(2) * (trainer.current_epoch < 50), y

    module, dataset = Line(), Curriculum(*rows().tensors)
    with_step(module, lambda self, _: counts.update(steps=counts["steps"] + 1))
    before = dataset.tensors[0].clone()
    with pytest.raises(fulmen.ExportError) as caught:
        fulmen.export_job(module, work.folder, trainer, DataLoader(dataset, 4))
    for cause in (
        "variable 'counts'",
        "reads current_epoch",
        "changes its 'tensors'",
        "watches 'val_loss'",
    ):
        assert cause in str(caught.value)
    assert dataset.tensors[0].equal(before)


class Halving(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 7:
            trainer.optimizers[0].param_groups[0]["lr"] /= 2


class RarelyFlipped(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return (x.flip(0) if random.random() < 1e-9 else x), y


def with_step(module, change):
    step = type(module).training_step

    def training_step(self, batch, batch_idx):
        change(self, batch_idx)
        return step(self, batch, batch_idx)

    module.__class__ = type("Planted", (type(module),), {"training_step": training_step})


def count_steps(self, index):
    self.seen = getattr(self, "seen", 0) + 1


def plant_dataset(module, data, options):
    loader = data["train_dataloaders"]
    data["train_dataloaders"] = DataLoader(
        RarelyFlipped(loader.dataset), 4, collate_fn=loader.collate_fn
    )


def plant_sampler(module, data, options):
    dataset = data["train_dataloaders"].dataset
    data["train_dataloaders"] = DataLoader(
        dataset, 8, sampler=WeightedRandomSampler([1] * len(dataset), 9)
    )


def plant_hook(module, data, options):
    hooks = {"on_after_backward": lambda self: nn.utils.clip_grad_norm_(self.parameters(), 1e9)}
    module.__class__ = type("Planted", (type(module),), hooks)


PLANTS = {
    "Halving": lambda module, data, options: options["callbacks"].append(Halving()),
    "RarelyFlipped": plant_dataset,
    "WeightedRandomSampler": plant_sampler,
    "current_epoch": lambda module, *_: with_step(
        module, lambda self, _: self.current_epoch == 50 and self.eval()
    ),
    "on_after_backward": plant_hook,
    "random": lambda module, *_: with_step(
        module, lambda self, _: random.random() < 1e-9 and self.eval()
    ),
    "seen": lambda module, *_: with_step(module, count_steps),
    "batch_idx": lambda module, *_: with_step(
        module, lambda self, index: index == 777 and self.eval()
    ),
}


@pytest.mark.parametrize(("project", "name"), zip(PROJECTS, PLANTS, strict=True))
def test_what_is_planted_is_refused_by_its_name_though_no_sample_shows_it(work, project, name):
    module, data, options = project()
    PLANTS[name](module, data, options)
    with pytest.raises(fulmen.ExportError, match=rf'pass without=\["{name}"\]'):
        fulmen.export_job(module, work.folder / "job", trainer_with(work.folder, **options), **data)
    assert not list(work.folder.iterdir())


def test_all_causes_come_at_once_and_without_accepts_them(work, capfd):
    module, data = Line(), {"train_dataloaders": DataLoader(rows(), 4)}
    names = ["Halving", "RarelyFlipped", "on_after_backward", "random", "seen", "batch_idx"]
    options = {"max_epochs": 2, "callbacks": []}
    for name in names:
        PLANTS[name](module, data, options)
    before = copy.deepcopy(module.state_dict()), torch.get_rng_state(), random.getstate()
    trainer = trainer_with(work.folder, **options)
    capfd.readouterr()
    with pytest.raises(fulmen.ExportError) as caught:
        fulmen.export_job(module, work.folder / "job", trainer, **data)
    assert sorted(yaml.safe_load(str(caught.value).partition("without=")[2][:-1])) == sorted(names)
    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(
        before[:2], (module.state_dict(), torch.get_rng_state()), rtol=0, atol=0
    )
    assert before[2] == random.getstate() and not {"seen", "log"} & set(vars(module))
    largest_gap(work, module, data, options, without=names)


def test_a_collate_function_that_does_more_than_pad_is_refused(work):
    def centred(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x - x.mean(0), y

    with pytest.raises(
        fulmen.ExportError, match="centred, makes a row of 'x' depend on the others"
    ):
        fulmen.export_job(Line(), work.folder, datamodule=DataLoader(rows(), 4, collate_fn=centred))


@pytest.mark.parametrize(
    ("resets", "cause"), [(False, "never reset"), (True, "training and in validation")]
)
def test_a_metric_that_lightning_adds_up_across_epochs_or_stages_is_refused(work, resets, cause):
    class Mixing(Line):
        def validation_step(self, batch, batch_idx):
            self.metric.update(self.logits(batch), batch[1])

        def on_validation_epoch_end(self):
            self.log("score", self.metric.compute())

    module = Mixing()
    module.metric = METRICS[0]()
    if resets:
        with_step(module, lambda self, _: self.metric(torch.ones(1, 3), torch.ones(1).long()))
    with pytest.raises(fulmen.ExportError, match=cause):
        fulmen.export_job(module, work.folder, **loaders(rows(), 30, 5))


def test_the_config_can_be_changed_and_another_export_keeps_the_edits(work):
    class Grouped(Line):
        lr = 0.01

        def configure_optimizers(self):
            weights, biases = ([p for p in self.parameters() if p.dim() == n] for n in (2, 1))
            groups = [
                {"params": weights, "weight_decay": 0.1},
                {"params": biases, "weight_decay": 0},
            ]
            optimizer = torch.optim.AdamW(groups, self.lr)
            return [optimizer], [lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)]

    def export():
        trainer = trainer_with(work.folder, max_epochs=2)
        fulmen.export_job(module, work.folder, trainer, DataLoader(rows(), 20, shuffle=True))

    module, config = Grouped(), work.folder / "config.yaml"
    export()
    written = yaml.safe_load(config.read_text())
    assert written["optimizer"]["groups"] == [{}, {"parameters": ["*.bias"], "weight_decay": 0}]
    assert written["data"]["init_args"]["shuffle"]
    config.write_text(config.read_text().replace("weight_decay: 0.1", "weight_decay: 0.3"))
    export()
    monitor = (
        "--trainer.callbacks={class_path: LearningRateMonitor, init_args: {log_weight_decay: true}}"
    )
    run = work.run("--config=config.yaml", "--optimizer.lr=0.2", monitor)
    assert run.column("lr") == [0.2, 0.2, 0.1, 0.1]
    assert [run.column(f"lr-AdamW/pg{n}-weight_decay")[0] for n in (1, 2)] == [0.3, 0]
    with pytest.raises(
        AssertionError, match="has rates for 3 steps or epochs, and this run needs 9"
    ):
        work.run("--config=config.yaml", "--trainer.max_epochs=9")
    module.lr = 0.02
    with pytest.raises(fulmen.ExportError, match="config.yaml has edits"):
        export()
    assert "weight_decay: 0.3" in config.read_text()


def test_lightnings_callbacks_come_across_with_their_arguments(work):
    own = [
        c.ModelCheckpoint("best", "{step}", "loss", save_top_k=2, every_n_train_steps=3),
        c.EMAWeightAveraging(decay=0.9),
        c.SpikeDetection(window=5, rtol=9),
        c.DeviceStatsMonitor(),
        c.ModelSummary(),
    ]
    trainer = trainer_with(work.folder, callbacks=own, max_epochs=1, max_time="00:01:00:00")
    fulmen.export_job(Line(), work.folder, trainer, DataLoader(rows(), 4))
    written = yaml.safe_load((work.folder / "config.yaml").read_text())["trainer"]["callbacks"]
    found = {each["class_path"]: each["init_args"] for each in written}
    assert found["EMAWeightAveraging"] == {"decay": 0.9}
    assert found["Timer"] == {"duration": {"seconds": 3600}}
    assert found["SpikeDetection"] == {"mode": "min", "rtol": 9, "window": 5}
    work.run("--config=config.yaml")
    assert len(list((work.folder / "best").iterdir())) == 2

"""Lightning projects in the styles that people write. Each returns a module, its data and the
Trainer's arguments."""

import lightning as L
import torch
import torchmetrics as tm
import transformers
from lightning.pytorch import callbacks
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torchmetrics.functional import accuracy


def loaders(rows, split, size, val_size=None, **options):
    train, val = ([rows[i] for i in part] for part in (range(split), range(split, len(rows))))
    return {
        "train_dataloaders": DataLoader(train, size, **options),
        "val_dataloaders": DataLoader(val, val_size or size, **options),
    }


class Pictures(L.LightningDataModule):
    def setup(self, stage):
        seed = torch.Generator().manual_seed(1)
        labels = torch.randint(3, (110,), generator=seed)
        pixels = torch.randint(150, (110, 1, 8, 8), generator=seed) + 40 * labels.view(-1, 1, 1, 1)
        self.train, self.val = random_split(TensorDataset(pixels.byte(), labels), [83, 27], seed)

    def train_dataloader(self):
        return DataLoader(self.train, 8)

    def val_dataloader(self):
        return DataLoader(self.val, 16)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] / 255 - (0.5 if self.trainer.training else 0.45), batch[1]


class Cnn(L.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        convolution = nn.Conv2d(1, 4, 3, bias=False)
        self.net = nn.Sequential(
            convolution, nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(144, 3)
        )

    def forward(self, x):
        return F.log_softmax(self.net(x), dim=1)

    def training_step(self, batch, batch_idx):
        loss = F.nll_loss(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", F.nll_loss(self(x), y), batch_size=len(x))
        self.log("val_zeros", y.eq(0).sum() / float(y.size(0)))
        self.log("val_acc", 100 * accuracy(self(x).argmax(1), y, "multiclass", num_classes=3))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, 0.9, weight_decay=5e-4)
        steps = self.trainer.estimated_stepping_batches
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def pictures():
    monitors = [callbacks.LearningRateMonitor("step", log_momentum=True)]
    return Cnn(), {"datamodule": Pictures()}, {"max_epochs": 10, "callbacks": monitors}


class Sentiment(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding, self.out = nn.Embedding(20, 8, padding_idx=1), nn.Linear(8, 1)
        self.gru = nn.GRU(8, 4, 2, bidirectional=True)
        self.train_acc = tm.Accuracy("binary")
        self.scores = tm.MetricCollection([tm.F1Score("binary"), tm.AUROC("binary")], prefix="val_")

    def logits(self, tokens, lengths):
        packed = pack_padded_sequence(self.embedding(tokens), lengths.cpu(), enforce_sorted=False)
        states, last = self.gru(packed)
        pooled = pad_packed_sequence(states)[0].mean(0)
        return self.out(pooled + torch.cat([last[-2], last[-1]], 1)).squeeze(1)

    def training_step(self, batch, batch_idx):
        tokens, lengths, labels = batch
        logits = self.logits(tokens, lengths)
        self.train_acc(logits, labels)
        self.log("train_acc", self.train_acc, on_step=True, on_epoch=True)
        loss = F.binary_cross_entropy_with_logits(logits, labels.float())
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.scores.update(self.logits(*batch[:2]), batch[2])

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute())
        self.scores.reset()

    def configure_optimizers(self):
        return torch.optim.Adagrad(
            self.parameters(), 0.05, lr_decay=0.01, initial_accumulator_value=0.1
        )


def time_first(samples):
    texts, labels = zip(*samples, strict=True)
    return (
        pad_sequence(texts, padding_value=1),
        torch.tensor([len(t) for t in texts]),
        torch.tensor(labels),
    )


def uneven_text():
    texts = [torch.randint(2, 20, (3 + row % 7,)) for row in range(70)]
    rows = [(text, int(text[-1] > 10)) for text in texts]
    return Sentiment(), loaders(rows, 50, 6, collate_fn=time_first), {"max_steps": 100}


class Houses(Dataset):
    def __init__(self):
        self.numbers, self.towns = (
            (torch.randn(90, 4).double() + 1e9).numpy(),
            torch.randint(5, (90,)).numpy(),
        )

    def __len__(self):
        return 90

    def __getitem__(self, row):
        price = (self.numbers[row] - 1e9).sum() + self.towns[row] + 3
        return {
            "numbers": self.numbers[row],
            "town": self.towns[row],
            "price": price,
            "id": f"h{row}",
        }


class Prices(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.towns = nn.Embedding(5, 2)
        self.net = nn.Sequential(nn.Linear(6, 16), nn.SiLU(), nn.Linear(16, 1))
        self.r2, self.rmse = tm.R2Score(), tm.MeanSquaredError(squared=False)
        self.mape = tm.MeanAbsolutePercentageError()

    def guess(self, batch):
        return self.net(
            torch.cat([(batch["numbers"] - 1e9).float(), self.towns(batch["town"])], 1)
        ).squeeze()

    def training_step(self, batch, batch_idx):
        loss = F.smooth_l1_loss(self.guess(batch), batch["price"].float())
        self.log("train_loss", loss)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        for metric in (self.r2, self.rmse, self.mape):
            metric.update(self.guess(batch), batch["price"].float())
        self.log_dict({"val_r2": self.r2, "val_rmse": self.rmse, "val_mape": self.mape})

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.02)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.2)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_rmse"}


def table():
    own = [
        callbacks.EarlyStopping("val_r2", 0.001, 20, mode="max"),
        callbacks.ModelCheckpoint(monitor="val_r2", mode="max"),
    ]
    return Prices(), loaders(Houses(), 68, 8, 10), {"max_epochs": 12, "callbacks": own}


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 8), nn.GELU(), nn.Linear(8, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 12), nn.Sigmoid())
        self.rows = torch.rand(70, 3, 4)
        self.mean = tm.MeanMetric()

    def train_dataloader(self):
        return DataLoader(self.rows[:52], 4)

    def val_dataloader(self):
        return DataLoader(self.rows[52:], 5, drop_last=True)

    def loss(self, x):
        x = x.view(x.size(0), -1)
        return F.mse_loss(self.decoder(self.encoder(x)), x)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean(loss)
        self.log("train/loss", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/worst", self.loss(batch), reduce_fx="max")

    def configure_optimizers(self):
        groups = [
            {"params": self.encoder.parameters(), "alpha": 0.9},
            {"params": self.decoder.parameters(), "lr": 0.02},
        ]
        optimizer = torch.optim.RMSprop(groups, 0.005, eps=1e-4)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 5, 0.5)]


def autoencoder():
    return (
        Autoencoder(),
        {},
        {"max_steps": 100, "accumulate_grad_batches": 3, "gradient_clip_val": 0.02},
    )


class Bert(L.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 16,
        }
        config = transformers.BertConfig(vocab_size=30, num_labels=3, **sizes)
        # As from_pretrained leaves it, and as Lightning then trains it.
        self.model = transformers.BertForSequenceClassification(config).eval()
        self.f1 = tm.F1Score("multiclass", num_classes=3, average="macro")

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        output = self.model(**batch)
        self.f1(output.logits, batch["labels"])
        self.log_dict({"val_loss": output.loss, "val_f1": self.f1})

    def configure_optimizers(self):
        named = list(self.named_parameters())
        plain = [p for name, p in named if name.endswith(("bias", "LayerNorm.weight"))]
        decayed = [p for name, p in named if not name.endswith(("bias", "LayerNorm.weight"))]
        groups = [{"params": decayed, "weight_decay": 0.1}, {"params": plain, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, 3e-3, eps=1e-6)
        steps = self.trainer.estimated_stepping_batches
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 10, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def bert():
    tokenizer = transformers.BertTokenizer(
        vocab={w: i for i, w in enumerate(["[UNK]", "[PAD]", *"abcdefgh"])}
    )
    texts = [torch.randint(2, 30, (4 + row % 9,)).tolist() for row in range(60)]
    rows = [{"input_ids": t, "attention_mask": [1] * len(t), "label": t[1] % 3} for t in texts]
    collator = transformers.DataCollatorWithPadding(tokenizer)
    return (
        Bert(),
        loaders(rows, 40, 4, collate_fn=collator),
        {"max_epochs": 10, "gradient_clip_val": 1.0},
    )


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 8), nn.Linear(8, 12, bias=False)
        self.head.weight = self.embedding.weight
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.perplexity = tm.text.Perplexity(ignore_index=-100)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch["tokens"]).transpose(1, 2), batch["next"])
        self.log("loss", loss, on_epoch=True, batch_size=batch["next"].ne(-100).sum())
        return loss

    def validation_step(self, batch, batch_idx):
        self.perplexity(self(batch["tokens"]), batch["next"])
        self.log("perplexity", self.perplexity)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, betas=(0.9, 0.95))
        parts = [
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10),
            lr_scheduler.CosineAnnealingLR(optimizer, 90, 1e-4),
        ]
        schedule = lr_scheduler.SequentialLR(optimizer, parts, [10])
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def padded_on_the_left(texts):
    return {
        "tokens": pad_sequence([text[:-1] for text in texts], True, 0, "left"),
        "next": pad_sequence([text[1:] for text in texts], True, -100, "left"),
    }


def language_model():
    rows = [torch.randint(1, 12, (3 + row % 8,)) for row in range(60)]
    options = {"max_steps": 100, "val_check_interval": 5, "limit_val_batches": 2}
    return LanguageModel(), loaders(rows, 45, 4, collate_fn=padded_on_the_left), options


class Transfer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh()
        )
        self.register_buffer("weights", torch.tensor([1.0, 2.0, 0.5, 1.0]))
        self.top2 = tm.Accuracy("multiclass", num_classes=4, top_k=2)
        self.ranking = tm.AveragePrecision("multiclass", num_classes=4)
        self.outputs = []

    def setup(self, stage):
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        self.backbone.eval()
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1], self.weights, label_smoothing=0.1)
        self.log("train_loss", loss.item())
        return loss

    def validation_step(self, batch, batch_idx):
        self.outputs.append(self(batch[0]))
        self.top2.update(self(batch[0]), batch[1])
        self.ranking.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.log("val_top2", self.top2.compute().item())
        self.log("val_ap", self.ranking)
        self.top2.reset()
        self.outputs.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.head.parameters(), 0.1, 0.9, nesterov=True)
        schedule = lr_scheduler.CyclicLR(optimizer, 0.01, 0.2, 7, 13, "triangular2")
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def transfer_learning():
    x = torch.randn(80, 6)
    own = [callbacks.GradientAccumulationScheduler({0: 2, 3: 1})]
    return (
        Transfer(),
        loaders(TensorDataset(x, x[:, :4].argmax(1)), 57, 8),
        {"max_steps": 100, "callbacks": own},
    )


class Dice(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("both", torch.tensor(0.0), "sum")
        self.add_state("either", torch.tensor(0), "sum")

    def update(self, masks, target):
        self.both += (masks * target).sum()
        self.either += (masks + target).sum()

    def compute(self):
        return 2 * self.both / self.either


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.ELU(), nn.ConvTranspose2d(4, 1, 2, 2))
        self.dice, self.recall = Dice(), tm.Recall("binary", threshold=0.4)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0].permute(0, 3, 1, 2), batch[1].unsqueeze(1).long()

    def training_step(self, batch, batch_idx):
        loss = F.binary_cross_entropy_with_logits(self.net(batch[0]), batch[1].float())
        self.log("train_loss", loss)
        self.log("train_recall", self.recall(self.net(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch, batch_idx):
        self.dice(self.net(batch[0]).gt(0).long(), batch[1])
        self.log("val_dice", self.dice)

    def on_train_epoch_end(self):
        print(f"epoch {self.current_epoch}: {self.trainer.callback_metrics['train_loss']:.3f}")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.02, weight_decay=1e-3)
        warm_up = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 20))
        decay = lr_scheduler.MultiStepLR(optimizer, [2, 5])
        return [optimizer], [{"scheduler": warm_up, "interval": "step", "frequency": 2}, decay]


def segmentation():
    x = torch.randn(50, 6, 6, 2)
    options = {
        "max_steps": 100,
        "check_val_every_n_epoch": 2,
        "gradient_clip_val": 0.05,
        "gradient_clip_algorithm": "value",
    }
    return Segmenter(), loaders(TensorDataset(x, x.sum(3) > 0.3), 41, 4), options


PROJECTS = (
    pictures,
    uneven_text,
    table,
    autoencoder,
    bert,
    language_model,
    transfer_learning,
    segmentation,
)

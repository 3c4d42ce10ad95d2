"""An exported model that leaves float16's range, beside PyTorch in float32."""

import re

import pytest
import torch
import torch.nn.functional as F
from transformers import T5Config, T5ForConditionalGeneration

import fulmen


@pytest.mark.parametrize("precision", ["16-mixed", "O2"])
def test_a_t5_with_padding_follows_pytorchs_float32_curve(work, precision):
    config = T5Config(
        vocab_size=40, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, dropout_rate=0.0
    )
    config.decoder_start_token_id = 0
    model = T5ForConditionalGeneration(config)
    culprit = "encoder.block.1.layer.1.DenseReluDense.wo"
    model.get_submodule(culprit).weight.data.mul_(6e4)
    batch = {
        "input_ids": torch.randint(2, 40, (4, 9)),
        "attention_mask": (torch.arange(9) < torch.tensor([[9], [5], [7], [3]])).long(),
        "labels": torch.randint(2, 40, (4, 5)),
    }
    fulmen.export(model, batch, work.archive)
    run = work.fit(batch, "--optimizer=SGD", "--optimizer.lr=0.1", precision=precision, max_steps=6)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    wanted = []
    for _ in range(6):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        wanted.append(loss.item())
    assert run.column("train_loss") == pytest.approx(wanted, abs=0.02)
    assert re.findall(r"keep_fp32: \[(.*)\]", work.stderr) == [culprit]


class Root(torch.nn.Module):
    def forward(self, x):
        return x.sqrt()


class WithRoot(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.root, self.head = Root(), torch.nn.Linear(3, 1)

    def forward(self, x, y):
        return F.mse_loss(self.head(self.root(x)), y)


def test_a_nan_is_named_by_the_module_that_it_comes_from(work):
    data = {"x": torch.rand(16, 3), "y": torch.rand(16, 1)}
    fulmen.export(WithRoot(), {name: rows[:4] for name, rows in data.items()}, work.archive)
    data["x"][9, 0] = -1
    work.fit(data, batch_size=4, max_epochs=1)
    assert "in the forward pass, sqrt in 'root' gave NaN" in work.stderr

"""Graphs at sizes where the fast kernels take over, against PyTorch in float64."""

import copy

import pytest
import torch
import transformers as hf
from architectures import GROUPED, TEXT, causal, for_pictures, loss_of, tokens
from torch import nn
from torch.nn import functional as F

import fulmen

VOCABULARY = 9001


def expect_pythons_gradients(work, model, batch, *words, tolerance=2e-5):
    exact = copy.deepcopy(model).double()
    wanted = loss_of(
        exact, {k: v.double() if v.is_floating_point() else v for k, v in batch.items()}
    )
    wanted.backward()
    loss, gradients = work.gradients(batch, *words)
    assert loss == pytest.approx(wanted.item(), rel=tolerance / 10)
    for name, weight in exact.named_parameters():
        assert (gradients[name] - weight.grad).norm() <= tolerance * weight.grad.norm() + 1e-7, name
    return gradients


def llama():
    sizes = GROUPED | {"vocab_size": VOCABULARY}
    return causal(hf.LlamaConfig(**sizes, tie_word_embeddings=True))


def gpt2():
    rates = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return causal(hf.GPT2Config(**TEXT | {"vocab_size": VOCABULARY}, **rates))


@pytest.mark.parametrize("build", [llama, gpt2])
def test_a_language_model_with_a_large_vocabulary(work, build):
    model, batch = build(), tokens(3, 71)
    fulmen.export(model, tokens(4, 8), work.archive)
    fused = expect_pythons_gradients(work, model, batch)
    plain = expect_pythons_gradients(work, model, batch, "--trainer.fast_kernels=false")
    assert not any(fused[name].equal(plain[name]) for name in fused)


@pytest.mark.parametrize(
    "callback",
    [
        "{class_path: Lora, init_args: {target_modules: [lm_head, gate_proj]}}",
        "{class_path: Recompute, init_args: {modules: [lm_head, '*.act_fn', '*norm']}}",
    ],
)
def test_callbacks_still_reach_the_layers_of_a_fused_group(work, callback):
    model = causal(hf.LlamaConfig(**GROUPED | {"vocab_size": VOCABULARY}))
    batch = tokens(3, 71)
    fulmen.export(model, tokens(4, 8), work.archive)
    words = ("--seed_everything=1", f"--trainer.callbacks+={callback}")
    fused = work.gradients(batch, *words)
    assert "no effect" not in work.stderr
    assert any(gradient.any() for name, gradient in fused[1].items() if "lm_head" in name)
    plain = work.gradients(batch, *words, "--trainer.fast_kernels=false")
    torch.testing.assert_close(fused, plain, rtol=1e-4, atol=1e-6)


def test_a_resnet_on_pictures_that_run_channels_last(work):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[12, 256], depths=[1, 1])
    batch = {"pixel_values": torch.randn(5, 3, 191, 189), "labels": torch.randint(2, (5,))}
    model = for_pictures(config)
    fulmen.export(model, batch, work.archive)
    # Among this many values, rounding moves some across ReLU's kink.
    expect_pythons_gradients(work, model, batch, tolerance=1e-2)


class Convolutional(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.ending = ending

    def forward(self, x):
        features = self.ending(self.norm(self.conv(x)), x).flatten(1)
        return (features * torch.arange(features.size(1)).remainder(7)).square().mean()


def write_through_a_view(features, _x):
    features = features * 2
    features.view(-1)[::3] = 0
    return features


def add_into_the_shortcut(features, x):
    shortcut = x * 2
    other_name = shortcut[:, :]
    shortcut += features
    return other_name


@pytest.mark.parametrize(
    "ending",
    [
        lambda features, x: features.view(x.size(0), -1),
        lambda features, x: features + x[:, :1],
        lambda features, x: torch.add(features, x, alpha=2),
        lambda features, _x: features.relu() * features,
        write_through_a_view,
        add_into_the_shortcut,
    ],
)
def test_graphs_that_only_resemble_a_residual_block(work, ending):
    model, batch = Convolutional(ending), {"x": torch.randn(3, 4, 210, 211)}
    torch.export.save(torch.export.export(model, (), batch), work.archive)
    # LibTorch's batch norm, which some of these fall back to, is less exact channels-last.
    expect_pythons_gradients(work, model, batch, tolerance=1e-3)


class Head(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(50, 16), nn.Linear(16, VOCABULARY)
        self.ending = ending

    def forward(self, x, y):
        return self.ending(self.layer(self.embedding(x)), y)


def flat_loss(logits, y, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), y.reshape(-1), **options)


@pytest.mark.parametrize(
    "ending",
    [
        lambda logits, y: flat_loss(logits, y, label_smoothing=0.1, ignore_index=3),
        lambda logits, y: flat_loss(logits[:, :-1].contiguous(), y[:, 1:]),
        lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y, reduction="sum"),
        lambda logits, y: flat_loss(logits[..., :60], y),
        lambda logits, y: flat_loss(logits, y) + logits.square().mean(),
        lambda logits, y: flat_loss(logits, y, reduction="none").square().mean(),
        lambda logits, y: flat_loss(logits, y, weight=torch.arange(VOCABULARY).to(logits)),
        lambda logits, y: F.cross_entropy(logits.view(y.numel(), 1, -1)[:, 0], y.flatten()),
    ],
)
def test_ways_to_spell_an_output_layer_and_its_loss(work, ending):
    model, batch = Head(ending), {name: torch.randint(50, (3, 71)) for name in "xy"}
    torch.export.save(torch.export.export(model, (), batch), work.archive)
    expect_pythons_gradients(work, model, batch)


class WidenedHead(Head):
    """As in a traced Llama, where the last norm casts its result to float32."""

    def forward(self, x, y):
        return self.ending(self.layer(self.embedding(x).float()), y)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "O2"])
def test_an_output_layer_is_fused_though_its_input_is_wider_than_its_weight(work, precision):
    batch, results = {name: torch.randint(50, (3, 71)) for name in "xy"}, []
    for build in (Head, WidenedHead):
        torch.manual_seed(0)
        model = build(lambda logits, y: flat_loss(logits.float(), y))
        torch.export.save(torch.export.export(model, (), batch), work.archive)
        results.append(work.gradients(batch, f"--trainer.precision={precision}"))
    assert results[0][1]
    torch.testing.assert_close(*results, rtol=0, atol=0)

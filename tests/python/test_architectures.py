import copy

import pytest
import torch
from architectures import ARCHITECTURES, loss_of
from safetensors.torch import load_file

import fulmen


def loss_in_16_bits(model, batch, precision):
    model = copy.deepcopy(model)
    # oneDNN's LSTM throws where the CPU lacks the type.
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False):
        if precision == "O2":
            halves = {k: v.half() if v.is_floating_point() else v for k, v in batch.items()}
            return loss_of(model.half(), halves).item()
        with torch.autocast("cpu", torch.float16 if precision == "16-mixed" else torch.bfloat16):
            return loss_of(model, batch).item()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_trains_as_in_python_in_every_precision(work, name):
    build, make_batch = ARCHITECTURES[name]
    model = build()
    fulmen.export(model, make_batch(4, 8), work.archive)
    batch = make_batch(3, 11)
    expected = loss_of(model, batch)
    expected.backward()

    loss, gradients = work.gradients(batch)
    assert loss == pytest.approx(expected.item(), rel=1e-6)
    wanted = {k: v.grad for k, v in model.named_parameters() if v.grad is not None}
    torch.testing.assert_close(gradients, wanted, rtol=1e-5, atol=1e-7)
    largest = max((gradients[name] - wanted[name]).abs().max() for name in wanted)
    print(f"\n{name}: the gradients are within {largest:.1e}")

    for precision, step in (("16-mixed", 2**-11), ("bf16-mixed", 2**-8), ("O2", 2**-11)):
        run = work.fit(batch, precision=precision, max_steps=16)
        losses = run.column("train_loss")
        ours = abs(losses[0] - loss)
        pythons = abs(loss_in_16_bits(model, batch, precision) - loss)
        print(f"  {precision}: the loss is off by {ours:.1e}, and Python's by {pythons:.1e}")
        # Python's error may be near 0 by chance, so one rounding of the loss is allowed too.
        assert ours <= max(pythons, step * loss), precision
        assert losses[-1] < 0.95 * losses[0], precision

    work.fulmen("export", "--ckpt_path", run.checkpoint, "--output", "trained.safetensors")
    model.load_state_dict(load_file(work.folder / "trained.safetensors"), strict=True)
    assert loss_of(model, batch).item() < 0.95 * loss


def test_a_decomposed_graph_updates_its_buffers(work):
    build, make_batch = ARCHITECTURES["resnet"]
    model, batch = build(), make_batch(4, 0)
    torch.export.save(torch.export.export(model, (), batch).run_decompositions({}), work.archive)
    run = work.fit(batch, max_steps=1)
    assert run.column("train_loss") == pytest.approx([loss_of(model, batch).item()])
    saved = load_file(run.checkpoint)
    for name, buffer in model.named_buffers():
        torch.testing.assert_close(saved[f"model.{name}"], buffer)


def test_a_pt2_file_takes_the_trained_weights_back(work):
    build, make_batch = ARCHITECTURES["llama"]
    batch = make_batch(4, 8)
    fulmen.export(build(), batch, work.archive)
    run = work.fit(batch, "--data.val=data", max_epochs=5)
    work.fulmen("export", "--ckpt_path", run.checkpoint, "--output", "trained.pt2")
    trained = torch.export.load(work.folder / "trained.pt2").module()
    assert trained(**batch)["loss"].item() == pytest.approx(run.column("val_loss")[-1])


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", "[q_proj, v_proj]"),
        ("gpt2", "[c_attn], modules_to_save: [lm_head]"),
        ("resnet", "[classifier.1]"),
    ],
)
def test_peft_loads_the_adapters_and_agrees_with_the_merged_weights(work, name, targets):
    import peft

    build, make_batch = ARCHITECTURES[name]
    model, batch = build(), make_batch(4, 8)
    fulmen.export(model, batch, work.archive)
    lora = f"{{class_path: Lora, init_args: {{target_modules: {targets}, r: 4, lora_alpha: 16}}}}"
    words = ("--data.val=data", f"--trainer.callbacks+={lora}", "--optimizer.lr=0.02")
    run = work.fit(batch, *words, max_epochs=5, save_frozen_weights=False)
    words += (f"--weights_path={run.checkpoint}",)
    run = work.fit(batch, *words, max_epochs=5, save_frozen_weights=False)
    model.eval()
    trained = run.column("val_loss")[-1]
    assert trained < 0.995 * loss_of(model, batch).item()

    work.fulmen("export", "--ckpt_path", run.checkpoint, "--output", "lora", "--adapters", "true")
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(model), work.folder / "lora")
    assert loss_of(adapted, batch).item() == pytest.approx(trained, rel=1e-5)
    work.fulmen("export", "--ckpt_path", run.checkpoint, "--output", "merged.safetensors")
    model.load_state_dict(load_file(work.folder / "merged.safetensors"), strict=True)
    assert loss_of(model, batch).item() == pytest.approx(trained, rel=1e-5)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "O2"])
def test_recomputation_gives_equal_gradients_with_dropout(work, precision):
    build, make_batch = ARCHITECTURES["llama"]
    model, batch = build(), make_batch(4, 8)
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.3
    fulmen.export(model, batch, work.archive)
    words = ["--seed_everything=1", f"--trainer.precision={precision}"]
    words += ["--amp.init_scale=64"] if precision == "O2" else []
    kept = work.gradients(batch, *words)
    callback = "{class_path: Recompute, init_args: {modules: [model.layers.*]}}"
    recomputed = work.gradients(batch, *words, f"--trainer.callbacks+={callback}")
    assert "no effect" not in work.stderr
    assert kept[1]
    torch.testing.assert_close(recomputed, kept, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["ddp", "zero"])
def test_two_ranks_give_the_curve_of_one(work, strategy):
    build, make_batch = ARCHITECTURES["transformer_encoder"]
    data = make_batch(12, 8)
    fulmen.export(build(), data, work.archive)
    one = work.fit(data, batch_size=4, max_epochs=2)
    two = work.fit(data, batch_size=2, max_epochs=2, devices=2, strategy=strategy)
    assert two.column("train_loss") == pytest.approx(one.column("train_loss"), rel=1e-4)

"""Writes a tiny Llama and a tiny T5 to `archives`, with what transformers gets from them."""

import sys
from pathlib import Path

import torch
import transformers
from make_archives import without_stack_traces
from safetensors.torch import save_file

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "python"))
import fulmen  # noqa: E402

PROMPT = torch.tensor([list(b"Why?")])
PAIRS = (
    (b"Why?", b"Because.\n"),
    (b"And what comes next?", b"Nothing at all.\n"),
    (b"So", b"No\n"),
)


def padded(rows: list[list[int]], value: int) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)


def batch_of(inputs: list[list[int]], labels: list[list[int]]) -> dict[str, torch.Tensor]:
    mask = padded([[1] * len(row) for row in inputs], 0)
    return {"input_ids": padded(inputs, 0), "attention_mask": mask, "labels": padded(labels, -100)}


def main() -> None:
    torch.manual_seed(0)
    llama = transformers.LlamaConfig(
        vocab_size=256, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True,
        initializer_range=0.5, max_position_embeddings=64,
    )  # fmt: skip
    t5 = transformers.T5Config(
        vocab_size=256, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, dropout_rate=0.0,
        decoder_start_token_id=0, initializer_factor=4.0,
    )  # fmt: skip
    joined = batch_of(
        [list(p + a) for p, a in PAIRS], [[-100] * len(p) + list(a) for p, a in PAIRS]
    )
    apart = batch_of([list(p) for p, _ in PAIRS], [list(a) for _, a in PAIRS])
    expected = {}
    for name, model, batch in (
        ("llama", transformers.LlamaForCausalLM(llama), joined),
        ("t5", transformers.T5ForConditionalGeneration(t5), apart),
    ):
        fulmen.export(model.eval(), batch, HERE / f"archives/{name}.pt2")
        without_stack_traces(HERE / f"archives/{name}.pt2")
        expected[f"{name}.loss"] = model(**batch).loss
        expected[f"{name}.answer"] = model.generate(PROMPT, max_new_tokens=12)[:, -12:].clone()
    save_file(expected, HERE / "archives/language_models.safetensors")


if __name__ == "__main__":
    main()

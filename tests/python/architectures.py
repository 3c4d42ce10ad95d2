"""Small models with random weights and no dropout, each with a function that makes a batch."""

import torch
import transformers as hf
from torch import nn

TEXT = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {**TEXT, "intermediate_size": 48}
GROUPED = {**WIDE, "num_key_value_heads": 2, "pad_token_id": 0}
BERT = {**WIDE, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokens(rows, length):
    ids = torch.randint(3, 50, (rows, length))
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None] % 3).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def sentences(rows, length):
    return tokens(rows, length) | {"labels": torch.randint(2, (rows,))}


def translations(rows, length):
    return tokens(rows, length) | {"labels": torch.randint(3, 50, (rows, length - 2))}


def pictures(rows, _length):
    return {"pixel_values": torch.randn(rows, 3, 32, 32), "labels": torch.randint(2, (rows,))}


def plain(rows, length):
    return {"x": torch.randint(50, (rows, length)), "y": torch.randint(50, (rows, length))}


class Sequence(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(50, 32), body, nn.Linear(32, 50)

    def forward(self, x, y):
        hidden = self.body(self.embedding(x))
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), y.flatten())


def causal(config):
    return hf.AutoModelForCausalLM.from_config(config)


def for_pictures(config):
    return hf.AutoModelForImageClassification.from_config(config)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def gpt2():
    rates = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return causal(hf.GPT2Config(**TEXT, **rates, n_positions=32, bos_token_id=1, eos_token_id=1))


def t5():
    sizes = {
        "vocab_size": 50,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
    }
    config = hf.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config)


ARCHITECTURES = {
    "llama": (lambda: causal(hf.LlamaConfig(**GROUPED, tie_word_embeddings=True)), tokens),
    "gpt2": (gpt2, tokens),
    "gemma2": (lambda: causal(hf.Gemma2Config(**GROUPED, head_dim=8)), tokens),
    "gpt_neox": (lambda: causal(hf.GPTNeoXConfig(**WIDE)), tokens),
    "opt": (lambda: causal(hf.OPTConfig(**TEXT, ffn_dim=48, dropout=0.0)), tokens),
    "bert": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT)), sentences),
    "roberta": (lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**BERT)), tokens),
    "t5": (t5, translations),
    "vit": (lambda: for_pictures(hf.ViTConfig(**WIDE, image_size=32, patch_size=8)), pictures),
    "resnet": (
        lambda: for_pictures(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
        ),
        pictures,
    ),
    "convnext": (
        lambda: for_pictures(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
        pictures,
    ),
    "lstm": (lambda: Sequence(nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True)), plain),
    "gru": (lambda: Sequence(nn.GRU(32, 32, batch_first=True)), plain),
    "transformer_encoder": (lambda: Sequence(encoder()), plain),
}


def loss_of(model, batch):
    result = model(**batch)
    return result if isinstance(result, torch.Tensor) else result["loss"]

"""Writes what lora.yaml needs into ./inputs: the model as a .pt2 file, and its tokenizer."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fulmen

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
AutoTokenizer.from_pretrained(name).save_pretrained("inputs/smollm2")
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
# No mask is needed: the padding comes last, and no token looks ahead.
ids = torch.randint(1000, (2, 8))
fulmen.export(model, {"input_ids": ids, "labels": ids}, "inputs/smollm2.pt2")

"""Writes torch_files/: the same weights, in each form in which torch.save may hold them."""

import argparse
import os
from pathlib import Path

import torch


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)
        self.register_buffer("count", torch.tensor(7))
        with torch.no_grad():
            self.layer.weight.copy_(torch.arange(6.0).view(2, 3))
            self.layer.bias.copy_(torch.tensor([-1.0, -2.0]))


class MakesAFolder:
    """Unpickling this in Python makes the folder 'code-ran'."""

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return os.mkdir, ("code-ran",)


def main() -> None:
    folder = Path(__file__).parent / "torch_files"
    model = Model()
    weights = model.state_dict()
    pool = torch.tensor([9.0, 0, 3, 1, 4, 2, 5, -1, -2])
    contents = {
        "state_dict": weights,
        "parameters": model.state_dict(keep_vars=True),
        "bfloat16": {k: v.bfloat16() if v.is_floating_point() else v for k, v in weights.items()},
        "views": {**weights, "layer.weight": pool[1:7].view(3, 2).T, "layer.bias": pool[7:]},
        "wrapped": {f"module._orig_mod.{name}": value for name, value in weights.items()},
        "lightning": {
            "epoch": 3,
            "state_dict": weights,
            "optimizer_states": [torch.optim.Adam(model.parameters()).state_dict()],
            "hyper_parameters": argparse.Namespace(seed=2**70, tags={"a"}, raw=b"x"),
        },
        "own_key": {"epoch": 3, "net": weights, "best": 0.5},
        "nested": {"model": {"state_dict": {**weights, "layer._extra_state": {"a": 1}}}},
        "compiled_part": {n.replace("layer.", "layer._orig_mod."): v for n, v in weights.items()},
        "submodule": {"state_dict": {f"model.{name}": value for name, value in weights.items()}},
        "two_networks": {"generator": weights, "critic": {"bias": torch.zeros(1)}},
        "whole_model": model,
        "code": {**weights, "extra": MakesAFolder()},
    }
    for name, content in contents.items():
        torch.save(content, folder / f"{name}.pt")
    torch.save(contents["lightning"], folder / "protocol_5.pt", pickle_protocol=5)
    torch.save(contents["views"], folder / "legacy.pt", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    main()

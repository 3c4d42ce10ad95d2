"""fulmen's built-in models in PyTorch, with the same parameter names."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Mlp(nn.Module):
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))
        self.in_order = list(self.layers)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.in_order[:-1]:
            x = layer(x).relu()
        return self.in_order[-1](x)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, bias: bool, gelu: str) -> None:
        super().__init__()
        self.heads, self.gelu = heads, gelu
        self.ln_1, self.ln_2 = nn.LayerNorm(width, bias=bias), nn.LayerNorm(width, bias=bias)

        def pair(name: str, outputs: int, inputs: int) -> nn.ModuleDict:
            layers = nn.Linear(width, outputs, bias), nn.Linear(inputs, width, bias)
            return nn.ModuleDict(zip((name, "c_proj"), layers, strict=True))

        self.attn, self.mlp = pair("c_attn", 3 * width, width), pair("c_fc", 4 * width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attn["c_attn"](self.ln_1(x)).unflatten(2, (3 * self.heads, -1)).chunk(3, 2)
        mixed = F.scaled_dot_product_attention(*(p.transpose(1, 2) for p in parts), is_causal=True)
        x = x + self.attn["c_proj"](mixed.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate=self.gelu)
        return x + self.mlp["c_proj"](hidden)


class Gpt(nn.Module):
    def __init__(
        self,
        n_layer: int,
        n_head: int,
        n_embd: int,
        block_size: int,
        bias: bool,
        activation: str,
        vocab_size: int = 256,
    ) -> None:
        super().__init__()
        gelu = "none" if activation == "gelu" else "tanh"
        self.wte, self.wpe = nn.Embedding(vocab_size, n_embd), nn.Embedding(block_size, n_embd)
        self.h = nn.Sequential(*(Block(n_embd, n_head, bias, gelu) for _ in range(n_layer)))
        self.ln_f = nn.LayerNorm(n_embd, bias=bias)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.h(self.wte(tokens) + self.wpe.weight[: tokens.size(1)])
        return F.linear(self.ln_f(x), self.wte.weight).flatten(0, 1)


class Lstm(nn.Module):
    def __init__(self, embedding_size: int, hidden_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, embedding_size)
        self.lstm = nn.LSTM(embedding_size, hidden_size, batch_first=True)
        self.output = nn.Linear(hidden_size, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.output(self.lstm(self.embedding(tokens))[0]).flatten(0, 1)


def convolution(inputs: int, outputs: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = convolution(inputs, width, 3, stride)
        self.conv2, self.bn2 = convolution(width, width, 3, 1)
        self.downsample = nn.Sequential(*convolution(inputs, width, 1, 2) if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet(nn.Module):
    def __init__(
        self,
        depth: int,
        width: int,
        in_channels: int = 1,
        num_classes: int = 10,
        stem: str = "small",
    ) -> None:
        super().__init__()
        stages, blocks = {8: (3, 1), 18: (4, 2)}[depth]
        self.pools = stem == "imagenet"
        self.conv1, self.bn1 = convolution(in_channels, width, *((7, 2) if self.pools else (3, 1)))
        self.stages = []
        for stage in range(stages):
            inputs = [width << max(stage - 1, 0)] + [width << stage] * (blocks - 1)
            self.stages.append(nn.Sequential(*(Residual(n, width << stage) for n in inputs)))
            self.add_module(f"layer{stage + 1}", self.stages[-1])
        self.fc = nn.Linear(width << stages - 1, num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        x = self.bn1(self.conv1(images)).contiguous(memory_format=torch.channels_last).relu_()
        if self.pools:
            x = F.max_pool2d(x, 3, 2, 1)
        for stage in self.stages:
            x = stage(x)
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))

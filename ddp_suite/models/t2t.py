"""Tokens-to-Token ViT (Yuan et al. 2021, arXiv:2101.11986)."""

import math
from contextlib import nullcontext
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from ddp_suite.errors import UserError
from ddp_suite.models.small import Probability

_TOKEN_WIDTH = 64
_RANDOM_FEATURES = 32


def _mlp(width: int, ratio: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width),
        nn.Linear(width, ratio * width),
        nn.GELU(),
        nn.Dropout(dropout),
        nn.Linear(ratio * width, width),
        nn.Dropout(dropout),
    )


class _TokenLayer(nn.Module):
    """One-head attention between soft splits. It changes the width, so its residual adds V."""

    def __init__(self, inputs: int, performer: bool, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(inputs)
        self.qkv = nn.Linear(inputs, 3 * _TOKEN_WIDTH, bias=performer)
        self.projection = nn.Sequential(nn.Linear(_TOKEN_WIDTH, _TOKEN_WIDTH), nn.Dropout(dropout))
        self.mlp = _mlp(_TOKEN_WIDTH, 1, dropout)
        directions = nn.init.orthogonal_(torch.empty(_RANDOM_FEATURES, _TOKEN_WIDTH))
        self.directions: Tensor | None
        self.register_buffer("directions", directions * math.sqrt(_RANDOM_FEATURES) if performer else None)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(tokens)).chunk(3, dim=-1)
        if self.directions is None:
            attended = functional.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None])
            attended = attended[:, 0]
        else:
            attended = _linear_attention(query, key, value, self.directions)
        tokens = value + self.projection(attended)
        return tokens + self.mlp(tokens)  # type: ignore[no-any-return]


def _linear_attention(query: Tensor, key: Tensor, value: Tensor, directions: Tensor) -> Tensor:
    """Softmax attention estimated with positive random features, at a cost linear in the tokens."""
    device = query.device.type
    with torch.autocast(device, enabled=False) if device != "meta" else nullcontext():
        query = query.float()
        key = key.float()
        directions = directions.float()
        key_logits = key @ directions.T - key.square().sum(dim=-1, keepdim=True) / 2
        # Factors that all keys, or all features of a query, share cancel; softmax drops them safely.
        summaries = key_logits.softmax(dim=1).transpose(1, 2) @ value.float()
        weights = (query @ directions.T + key_logits.logsumexp(dim=1, keepdim=True)).softmax(dim=-1)
        return (weights @ summaries).to(value.dtype)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp_ratio: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.projection = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mlp = _mlp(width, mlp_ratio, dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = (
            self.qkv(self.norm(tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.projection(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)  # type: ignore[no-any-return]


def _sinusoids(count: int, width: int) -> Tensor:
    angles = torch.arange(count)[:, None] / 10000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


class T2TViT(nn.Module):
    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        image_size: int,
        blocks: list[_Block],
        performer: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        width = blocks[0].qkv.in_features
        kernel, stride, padding = (3, 1, 1) if image_size <= 64 else (7, 4, 2)
        self.splits = nn.ModuleList(
            [nn.Unfold(kernel, padding=padding, stride=stride), *(nn.Unfold(3, 1, 1, 2) for _ in range(2))]
        )
        first = (image_size + 2 * padding - kernel) // stride + 1
        self.sides = [first, (first + 1) // 2, (first + 3) // 4]
        self.token_layers = nn.ModuleList(
            _TokenLayer(inputs, performer, dropout) for inputs in (in_channels * kernel**2, 9 * _TOKEN_WIDTH)
        )
        self.embedding = nn.Linear(9 * _TOKEN_WIDTH, width)
        self.class_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, width), std=0.02))
        self.positions: Tensor
        self.register_buffer("positions", _sinusoids(self.sides[2] ** 2 + 1, width), persistent=False)
        self.blocks = nn.Sequential(nn.Dropout(dropout), *blocks, nn.LayerNorm(width))
        self.head = nn.Linear(width, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, maps: Tensor) -> Tensor:
        for split, layer, side in zip(self.splits, self.token_layers, self.sides, strict=False):
            maps = layer(split(maps).transpose(1, 2)).transpose(1, 2).unflatten(2, (side, side))
        tokens = self.embedding(self.splits[2](maps).transpose(1, 2))
        tokens = torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        return self.head(self.blocks(tokens + self.positions)[:, 0])  # type: ignore[no-any-return]


def t2t_vit(
    *,
    num_classes: int = 1000,
    in_channels: int = 3,
    image_size: int = 224,
    depth: PositiveInt = 14,
    width: PositiveInt = 384,
    heads: PositiveInt = 6,
    mlp_ratio: PositiveInt = 3,
    tokens: Literal["transformer", "performer"] = "performer",
    dropout: Probability = 0.0,
) -> nn.Module:
    """Up to 64 px, the first soft split keeps every pixel."""
    if width % heads or width % 2:
        raise UserError(f"model.width={width} must be even and a multiple of model.heads={heads}.")
    blocks = [_Block(width, heads, mlp_ratio, dropout) for _ in range(depth)]
    return T2TViT(num_classes, in_channels, image_size, blocks, tokens == "performer", dropout)

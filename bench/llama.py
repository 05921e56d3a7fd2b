"""One step of a Llama-style decoder, with a key and value cache that it updates in place."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class LlamaConfig:
    """The defaults are the sizes of Llama 3.2 1B."""

    layers: int = 16
    width: int = 2048
    heads: int = 32
    cache_heads: int = 8
    hidden: int = 8192
    vocabulary: int = 128256
    context: int = 512
    sequences: int = 1

    @property
    def head_size(self) -> int:
        return self.width // self.heads


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding, in which element i pairs with element i + size / 2."""
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin


def write(cache: Tensor, position: Tensor, new: Tensor) -> None:
    if position.ndim == 1:
        cache.index_copy_(2, position, new)
    else:
        cache.scatter_(2, position[:, None, :, None].expand_as(new), new)


class CachedAttention(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.widths = [config.width, *[config.cache_heads * config.head_size] * 2]
        self.project_in = nn.Linear(config.width, sum(self.widths), bias=False)
        self.project_out = nn.Linear(config.width, config.width, bias=False)
        for name in ("keys", "values"):
            shape = config.sequences, config.cache_heads, config.context, config.head_size
            self.register_buffer(name, torch.randn(shape))

    def forward(self, x: Tensor, position: Tensor, angles: tuple[Tensor, Tensor], visible: Tensor) -> Tensor:
        projected = self.project_in(x).split(self.widths, dim=-1)
        query, key, value = (each.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for each in projected)
        write(self.keys, position, rotate(key, *angles))
        write(self.values, position, value)
        attended = F.scaled_dot_product_attention(
            rotate(query, *angles), self.keys, self.values, attn_mask=visible, enable_gqa=True
        )
        return self.project_out(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.width, eps=1e-5)
        self.attention = CachedAttention(config)
        self.mlp_norm = nn.RMSNorm(config.width, eps=1e-5)
        self.gate = nn.Linear(config.width, config.hidden, bias=False)
        self.up = nn.Linear(config.width, config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, config.width, bias=False)

    def forward(self, x: Tensor, position: Tensor, angles: tuple[Tensor, Tensor], visible: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), position, angles, visible)
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """Takes tokens of shape [sequences, count] and their positions, and gives the logits.

    The positions have the same shape, or the shape [count] if all sequences share them.
    """

    cosines: Tensor
    sines: Tensor
    places: Tensor

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, eps=1e-5)
        self.logits = nn.Linear(config.width, config.vocabulary, bias=False)
        self.register_buffer("places", torch.arange(config.context))
        half = config.head_size // 2
        frequencies = 10000.0 ** (-torch.arange(half) / half)
        angles = self.places[:, None] * torch.cat([frequencies, frequencies])
        self.register_buffer("cosines", angles.cos())
        self.register_buffer("sines", angles.sin())

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        per_head = position.view(-1, 1, token.shape[1])
        angles = self.cosines[per_head], self.sines[per_head]
        visible = self.places <= per_head[..., None]
        x = self.tokens(token)
        for block in self.blocks:
            x = block(x, position, angles, visible)
        return self.logits(self.norm(x))

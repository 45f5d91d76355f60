"""GPT-2 and Llama in plain PyTorch, so that the check needs no other library and no download."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Shape:
    """With `kv_heads` it is a Llama: rotary positions, RMS norms, a gated MLP and no biases."""

    width: int
    depth: int
    heads: int
    hidden: int
    vocab: int
    seq: int
    kv_heads: int | None = None
    dropout: float = 0.0


GPT2 = Shape(width=768, depth=12, heads=12, hidden=3072, vocab=50304, seq=1024)
LLAMA_1B = Shape(width=2048, depth=16, heads=32, hidden=8192, vocab=128256, seq=2048, kv_heads=8)
TINY_GPT2 = Shape(width=64, depth=2, heads=4, hidden=96, vocab=61, seq=16)
TINY_LLAMA = Shape(width=64, depth=2, heads=4, hidden=96, vocab=61, seq=16, kv_heads=2)


def _norm(shape: Shape) -> nn.Module:
    return nn.RMSNorm(shape.width, 1e-5) if shape.kv_heads else nn.LayerNorm(shape.width)


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * turns[0] + torch.cat([-second, first], -1) * turns[1]).to(x.dtype)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size, self.dropout, self.is_llama = shape.width // shape.heads, shape.dropout, bool(shape.kv_heads)
        width, bias = shape.width, not self.is_llama
        self.attn_norm, self.mlp_norm = _norm(shape), _norm(shape)
        self.q, self.o = nn.Linear(width, width, bias), nn.Linear(width, width, bias)
        self.k, self.v = (nn.Linear(width, (shape.kv_heads or shape.heads) * self.head_size, bias) for _ in "kv")
        self.up, self.down = nn.Linear(width, shape.hidden, bias), nn.Linear(shape.hidden, width, bias)
        self.gate = nn.Linear(width, shape.hidden, bias) if self.is_llama else None

    def forward(self, x: Tensor, turns: Tensor, mask: Tensor | None) -> Tensor:
        h = self.attn_norm(x)
        q, k, v = (proj(h).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for proj in (self.q, self.k, self.v))
        if self.is_llama:
            q, k = _rotated(q, turns), _rotated(k, turns)
        dropout = self.dropout * self.training
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=self.is_llama)
        x = x + F.dropout(self.o(mixed.transpose(1, 2).flatten(2)), dropout)
        h = self.mlp_norm(x)
        h = F.gelu(self.up(h), approximate="tanh") if self.gate is None else F.silu(self.gate(h)) * self.up(h)
        return x + F.dropout(self.down(h), dropout)


class LanguageModel(nn.Module):
    """Returns its loss. The head is tied to the embedding."""

    turns: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embed = nn.Embedding(shape.vocab, shape.width)
        self.positions = None if shape.kv_heads else nn.Embedding(shape.seq, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.norm = _norm(shape)
        rates = 10000.0 ** -torch.arange(0, 1, 2 * shape.heads / shape.width)
        angles = torch.outer(torch.arange(shape.seq), rates).repeat(1, 2)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]), persistent=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor, labels: Tensor, is_real: Tensor | None = None) -> Tensor:
        x, length, mask = self.embed(tokens), tokens.shape[1], None
        if is_real is not None:
            mask = is_real[:, None, None] & is_real.new_ones(length, length).tril()
        if self.positions is not None:
            x = x + self.positions(torch.arange(length, device=tokens.device))
        for block in self.blocks:
            x = block(x, self.turns[:, :length], mask)
        return F.cross_entropy(F.linear(self.norm(x), self.embed.weight).flatten(0, 1), labels.flatten())

    def flops_per_token(self) -> int:
        """Of forward and backward, as the PaLM paper counts them: attention in full, although it is causal."""
        multiplied = sum(p.numel() for p in (self.embed.weight, *self.blocks.parameters()) if p.ndim == 2)
        return 6 * multiplied + 12 * self.shape.depth * self.shape.width * self.shape.seq


def token_batch(shape: Shape, samples: int, seed: int, length: int | None = None) -> tuple[Tensor, Tensor]:
    """Random tokens on the host, and the token that follows each."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(shape.vocab, (samples, (length or shape.seq) + 1), generator=generator)
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


class Mixture(nn.Module):
    """Four experts, each of which picks its tokens in a loop."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.router(x).softmax(-1).topk(2)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == number)
            mixed.index_add_(0, token, (expert(x[token]) * weights[token, slot, None]).to(x.dtype))
        return x + mixed

"""The demo's model and data: a small GPT, and the text of Python's own help topics."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONTEXT = 64
VOCAB = 128
WIDTH = 96
HEADS = 4


class Block(nn.Module):
    """Causal self-attention, then an MLP."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        result: Tensor = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return result


class TinyGPT(nn.Module):
    """A character-level language model. It knows nothing of Meshpass."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        scores: Tensor = self.head(self.norm(self.blocks(x)))
        return scores


def next_token_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy over all positions."""
    return F.cross_entropy(scores.flatten(0, 1), targets.flatten())


def make_job(device: torch.device | str = "cpu") -> tuple[TinyGPT, torch.optim.Optimizer]:
    """The same model and optimizer on every call."""
    torch.manual_seed(0)
    model = TinyGPT().to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3)


def batches(count: int, size: int = 16) -> Iterator[tuple[Tensor, Tensor]]:
    """The same random windows of the text on every call."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, 1)
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        chosen = windows[torch.randint(len(windows), (size,), generator=generator)]
        yield chosen[:, :-1], chosen[:, 1:]


@torch.no_grad()
def continue_text(model: TinyGPT, prompt: str, length: int) -> str:
    """`prompt`, and what the model writes after it."""
    generator, tokens = torch.Generator().manual_seed(0), list(prompt.encode("ascii"))
    for _ in range(length):
        scores = model(torch.tensor([tokens[-CONTEXT:]], device=model.head.weight.device))[0, -1].float().cpu()
        tokens.append(int(torch.multinomial((scores / 0.5).softmax(0), 1, generator=generator)))
    return "".join(character if character.isprintable() else " " for character in map(chr, tokens))

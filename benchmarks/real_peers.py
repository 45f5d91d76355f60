"""The peers of `real_jobs.py`. Each is given only its rank's rows, padded to their own longest."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import RANKS, make_optimizer
from real import Batch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

Step = Callable[[Batch, Batch], Tensor]
"""Takes the global batch and this rank's share. The mean over the ranks of what it returns is the loss."""


def weight_of(share: Batch, batch: Batch) -> Tensor | float:
    """A rank's mean times this, averaged over the ranks, is the mean over all labels."""
    if "input_ids" not in batch:
        return 1.0
    own, everyone = ((one["labels"][:, 1:] != -100).sum() for one in (share, batch))
    return RANKS * own / everyone


def loop(model: Callable[..., Any], optimizer: torch.optim.Optimizer, **settings: Any) -> Step:
    """The usual script."""

    def step(batch: Batch, share: Batch) -> Tensor:
        loss: Tensor = model(**share, **settings).loss * weight_of(share, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def with_ddp(model: nn.Module, compiled: bool = False, **settings: Any) -> Step:
    """Under `torch.compile` sizes are dynamic once they vary, as they are by default."""
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return loop(torch.compile(wrapped) if compiled else wrapped, make_optimizer(model.parameters()), **settings)


def with_fsdp(model: nn.Module) -> Step:
    """Each repeated block is a unit."""
    mesh = init_device_mesh("cpu", (RANKS,))
    for blocks in (module for module in model.modules() if isinstance(module, nn.ModuleList)):
        for block in blocks:
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return loop(model, make_optimizer(model.parameters()))


def with_trl_head(model: nn.Module) -> Step:
    """The fused head that TRL's trainers give a model."""
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model)
    return with_ddp(model, fused_lm_head=True)


class PackedLlama(nn.Module):
    """The limit: a Llama rewritten by hand, with its rows packed, and only labelled ones through the head."""

    def __init__(self, llama: Any) -> None:
        super().__init__()
        self.llama = llama

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        """The summed loss."""
        body, real, lengths = self.llama.model, attention_mask.bool(), attention_mask.sum(1).tolist()
        x = body.embed_tokens(input_ids[real])
        cos, sin = (one[0, :, None] for one in body.rotary_emb(x, (attention_mask.cumsum(1) - 1)[real][None]))
        for layer in body.layers:
            x = x + self._attend(layer.self_attn, layer.input_layernorm(x), cos, sin, lengths)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)[real]
        logits = self.llama.lm_head(body.norm(x[targets != -100]))
        return F.cross_entropy(logits, targets[targets != -100], reduction="sum")

    @staticmethod
    def _attend(layer: Any, x: Tensor, cos: Tensor, sin: Tensor, lengths: list[int]) -> Tensor:
        def turned(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat([-second, first], -1) * sin

        query, key, value = (
            f(x).unflatten(1, (-1, layer.head_dim)) for f in (layer.q_proj, layer.k_proj, layer.v_proj)
        )
        samples = zip(
            *(one.transpose(0, 1)[None].split(lengths, 2) for one in (turned(query), turned(key), value)), strict=True
        )
        mixed = [
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
            for q, k, v in samples
        ]
        result: Tensor = layer.o_proj(torch.cat(mixed).flatten(1))
        return result


def by_hand(model: nn.Module) -> Step:
    """`PackedLlama` under DDP, on the most even split of the samples."""
    wrapped = DistributedDataParallel(PackedLlama(model), gradient_as_bucket_view=True)
    optimizer = make_optimizer(model.parameters())

    def step(batch: Batch, _share: Batch) -> Tensor:
        lengths = batch["attention_mask"].sum(1).tolist()
        halves = combinations(range(len(lengths)), len(lengths) // RANKS)
        first = min(halves, key=lambda half: abs(sum(lengths) - 2 * sum(lengths[i] for i in half)))
        own = [i for i in range(len(lengths)) if (i in first) == (dist.get_rank() == 0)]
        loss: Tensor = wrapped(**{key: entry[own] for key, entry in batch.items()})
        loss = loss * RANKS / (batch["labels"][:, 1:] != -100).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step

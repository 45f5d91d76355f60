"""Layers and functions for models that are written to be split. Shapes in `forward` stay the global ones."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshpass.plugin import Placement, Replicate, Shard, current_mesh, reshard, shard_tensor
from meshpass_mpu import vocabulary_ops
from meshpass_mpu.graph import AXIS


def _is_parallel() -> bool:
    mesh = current_mesh()
    return mesh is not None and mesh.size(AXIS) > 1


def _lying(x: Tensor, placement: Placement) -> Tensor:
    return shard_tensor(x, current_mesh(), {AXIS: placement}) if _is_parallel() else x


def _moved(x: Tensor, placement: Placement) -> Tensor:
    return reshard(x, current_mesh(), {AXIS: placement}) if _is_parallel() else x


def split(x: Tensor, dim: int = -1) -> Tensor:
    """`x`, of which each `mp` rank keeps a shard along `dim`."""
    x.size(dim)  # A dim that it lacks is an error with or without a mesh.
    return _moved(x, Shard(dim))


def gather(x: Tensor) -> Tensor:
    """`x`, with its shards joined on every `mp` rank."""
    return _moved(x, Replicate())


def all_reduce(x: Tensor) -> Tensor:
    """`x`, with the `mp` ranks' terms added up here. A value that is no partial sum is not multiplied."""
    return _moved(x, Replicate())


class ColumnParallelLinear(nn.Linear):
    """`nn.Linear` with its output features split over `mp`, and gathered again if `gather_output`."""

    def __init__(self, *args: Any, gather_output: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gather_output = gather_output

    def forward(self, input: Tensor) -> Tensor:
        output = F.linear(input, _lying(self.weight, Shard(0)), self.bias)
        return gather(output) if self.gather_output else output

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gather_output={self.gather_output}"


class RowParallelLinear(nn.Linear):
    """`nn.Linear` with its input features split over `mp`. The bias is added once.

    With `input_is_parallel` the ops that make the input are split too; without, it is cut here.
    """

    def __init__(self, *args: Any, input_is_parallel: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.input_is_parallel = input_is_parallel

    def forward(self, input: Tensor) -> Tensor:
        shards = _lying(input, Shard(-1)) if self.input_is_parallel else split(input)
        return F.linear(shards, _lying(self.weight, Shard(1)), self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, input_is_parallel={self.input_is_parallel}"


class VocabParallelEmbedding(nn.Embedding):
    """`nn.Embedding` with its rows split over `mp`. On a mesh, `max_norm` and `scale_grad_by_freq` are refused."""

    def forward(self, input: Tensor) -> Tensor:
        if not _is_parallel():
            return super().forward(input)
        if self.max_norm is not None or self.scale_grad_by_freq:
            raise ValueError("VocabParallelEmbedding cannot split max_norm or scale_grad_by_freq; use nn.Embedding.")
        if input.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"VocabParallelEmbedding needs ids of int32 or int64, not {input.dtype}.")
        table, size = _lying(self.weight, Shard(0)), self.weight.shape[0]
        padding_idx = -1 if self.padding_idx is None else self.padding_idx
        rows: Tensor = vocabulary_ops.embedding(
            table, input, torch.arange(size, device=input.device), size, padding_idx
        )
        return rows


class ParallelCrossEntropy(nn.CrossEntropyLoss):
    """`nn.CrossEntropyLoss` on logits whose classes, along dim 1, are split over `mp` and never gathered."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        plain = super().forward(input, target)  # On a mesh this only checks the arguments: nothing uses it.
        if not _is_parallel() or input.dim() < 2:
            return plain
        logits, size = _lying(input, Shard(1)), input.shape[1]
        terms = vocabulary_ops.cross_entropy_terms(
            *(logits, logits.detach().amax(1), target, torch.arange(size, device=input.device), self.weight),
            *(size, self.ignore_index, self.label_smoothing),
        )
        loss: Tensor = vocabulary_ops.cross_entropy_from(terms)
        if self.reduction != "none":
            loss = loss.sum() / self._count(loss, target) if self.reduction == "mean" else loss.sum()
        return loss.to(plain.dtype)

    def _count(self, losses: Tensor, target: Tensor) -> Tensor | int:
        if target.is_floating_point():
            return losses.numel()
        counted = target != self.ignore_index
        return counted.sum() if self.weight is None else (self.weight[target.long() * counted] * counted).sum()

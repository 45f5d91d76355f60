"""Torch ops whose results are sums over the vocabulary, so that each rank can compute a term.

Each takes `arange(vocabulary)`, which is split like the table or the logits and so tells a rank which
entries it holds. They are composite: tracing expands them into ATen kernels, forward and backward.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshpass.plugin import Op, OpRecord, Rule, Value

_library = torch.library.Library("meshpass_mpu", "DEF")


def _define(schema: str, function: Callable[..., Tensor]) -> Any:
    name = _library.define(schema)
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.meshpass_mpu, name).default


def _locate(ids: Tensor, entries: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """An index into this rank's entries for each id, and whether the id is really there.

    An id outside the vocabulary gets an index out of range, so that the lookup fails as torch's would.
    """
    ids = ids.long().contiguous()
    # A search, since a rank's entries ascend but need not be one run.
    nearest = torch.searchsorted(entries, ids).clamp(max=entries.shape[0] - 1)
    return nearest + (ids - ids.clamp(0, vocabulary - 1)), entries[nearest] == ids


def _embedding(table: Tensor, ids: Tensor, entries: Tensor, vocabulary: int, padding_idx: int) -> Tensor:
    index, held = _locate(ids, entries, vocabulary)
    rows = torch.embedding(table, index)
    if padding_idx >= 0:
        rows = torch.where((ids == padding_idx).unsqueeze(-1), rows.detach(), rows)
    return torch.where(held.unsqueeze(-1), rows, 0)


class _SumAndPick(torch.autograd.Function):
    """The sum of `exp(logits - peak)`, and the logits at `index`. Autograd would keep and add more tensors."""

    @staticmethod
    def forward(context: Any, logits: Tensor, peak: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        powers = (logits - peak).exp_()
        context.save_for_backward(powers, index)
        return powers.sum(1, keepdim=True), logits.gather(1, index)

    @staticmethod
    def backward(context: Any, of_sum: Tensor, of_picked: Tensor) -> tuple[Tensor, None, None]:
        powers, index = context.saved_tensors
        return (powers * of_sum).scatter_add_(1, index, of_picked), None, None


def _cross_entropy_terms(
    logits: Tensor,
    peak: Tensor,
    target: Tensor,
    entries: Tensor,
    weight: Tensor | None,
    vocabulary: int,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    """Three sums over the classes, along dim 1: of `exp(logit - peak)`, of `q`, and of `q * (peak - logit)`.

    `q` is the share of a class in the target, smoothed and weighted, and zero for an ignored target.
    """
    dtype = torch.promote_types(logits.dtype, torch.float32)
    logits, peak = logits.to(dtype), peak.unsqueeze(1).to(dtype).clamp(min=torch.finfo(dtype).min)
    per_class = logits.new_ones(entries.shape) if weight is None else weight.to(dtype)
    weights = per_class.reshape(-1, *[1] * (logits.dim() - 2))
    if target.is_floating_point():
        shares = (target.to(dtype) * (1 - label_smoothing) + label_smoothing / vocabulary) * weights
        gaps = peak - logits
        return torch.stack([(-gaps).exp().sum(1), shares.sum(1), (shares * gaps).sum(1)], 1)
    target = target.unsqueeze(1).long()
    counted = target != ignore_index
    index, held = _locate(target * counted, entries, vocabulary)
    total, picked = _SumAndPick.apply(logits, peak, index)  # type: ignore[no-untyped-call]
    held = held & counted
    share = held.to(dtype) if weight is None else held * per_class[index]
    gap = share * torch.where(held, peak - picked, 0)
    if label_smoothing:
        spread = label_smoothing / vocabulary
        all_gaps = ((peak - logits) * weights).sum(1, keepdim=True)
        share = share * (1 - label_smoothing) + counted * (per_class.sum() * spread)
        gap = gap * (1 - label_smoothing) + torch.where(counted, all_gaps * spread, 0)
    return torch.cat([total, share, gap], 1)


def _cross_entropy_from(terms: Tensor) -> Tensor:
    total, share, gap = terms.unbind(1)
    return torch.xlogy(share, total) + gap


embedding = _define(
    "embedding(Tensor table, Tensor ids, Tensor entries, int vocabulary, int padding_idx) -> Tensor", _embedding
)
cross_entropy_terms = _define(
    "cross_entropy_terms(Tensor logits, Tensor peak, Tensor target, Tensor entries, Tensor? weight, "
    "int vocabulary, int ignore_index, float label_smoothing) -> Tensor",
    _cross_entropy_terms,
)
cross_entropy_from = _define("cross_entropy_from(Tensor terms) -> Tensor", _cross_entropy_from)


def _terms_rule(op: Op) -> Rule:
    target = "nv..." if op["target"].is_differentiable else "n..."
    return Rule.of(op, ["nv...", "n...", target, "v", "v"], ["n_..."])


def _ignored(op: Op) -> list[tuple[Value, int]]:
    """The sum of exponentials of such a row is not zero, but counts for nothing in `cross_entropy_from`."""
    return [] if op["target"].is_differentiable else [(op["target"], op["ignore_index"])]


RECORDS = {
    "meshpass_mpu.embedding": OpRecord(lambda op: Rule.of(op, ["ve", "...", "v"], ["...e"])),
    "meshpass_mpu.cross_entropy_terms": OpRecord(_terms_rule, ignores=_ignored),
    "meshpass_mpu.cross_entropy_from": OpRecord(lambda op: Rule.of(op, ["n_..."], ["n..."])),
}
RULES = {kind: record.rule for kind, record in RECORDS.items()}

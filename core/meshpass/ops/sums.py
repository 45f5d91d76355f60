"""Rewrites that turn means into sums, whose shards can simply be added across ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from meshpass.ir import Builder, Op, Value
from meshpass.layout import SymbolicSize
from meshpass.ops.rule import broadcast_shape

aten = torch.ops.aten
NO_REDUCTION, MEAN, SUM = range(3)
COUNT = "mean.count"
"""Tags a sum's division by its number of terms, with the name of the result and what was taken off that number."""


def reduced_dims(op: Op) -> list[int]:
    """The dims that a reduction removes; all of them if it names none."""
    rank = len(op.operands[0].shape)
    dims = op.args.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({dim % rank for dim in dims}) if rank else []


def _wide(dtype: torch.dtype) -> torch.dtype:
    """A sum can overflow half precision where the mean would not."""
    return torch.promote_types(dtype, torch.float32)


def _sum(builder: Builder, value: Value, dims: Sequence[int], keepdim: bool, dtype: torch.dtype) -> Value:
    return builder.call(aten.sum.dim_IntList, value, dims, keepdim, dtype=None if dtype == value.dtype else dtype)


def divided(builder: Builder, total: Value, count: Value | int, dtype: torch.dtype, less: int = 0) -> Value:
    """`total` over its number of terms, of which `less` do not count."""
    quotient = builder.call_op(
        aten.div.Tensor, total, count - less if less and isinstance(count, int | SymbolicSize) else count
    )
    quotient.tags[COUNT] = quotient.result.name, less
    return builder.cast(quotient.result, dtype)


def mean(builder: Builder, op: Op) -> Value:
    """A sum over a count."""
    value, dims, dtype = op["self"], reduced_dims(op), op.result.tensor_dtype
    total = _sum(builder, value, dims, op.args.get("keepdim", False), _wide(dtype))
    return divided(builder, total, math.prod(value.shape[dim] for dim in dims), dtype)


def _summed_loss(builder: Builder, op: Op) -> Value:
    dtype = op.result.tensor_dtype
    assert op.target is not None
    if _wide(dtype) == dtype:
        return builder.call(op.target, **{**op.args, "reduction": SUM})
    each = builder.call(op.target, **{**op.args, "reduction": NO_REDUCTION})
    return _sum(builder, each, [], False, _wide(dtype))


def elementwise_loss(builder: Builder, op: Op) -> Value | None:
    """The summed loss over the number of elements."""
    if op["reduction"] != MEAN:
        return None
    count = math.prod(broadcast_shape(op["self"].shape, op["target"].shape))
    return divided(builder, _summed_loss(builder, op), count, op.result.tensor_dtype)


def classification_loss(builder: Builder, op: Op) -> Value | None:
    """The summed loss over the number, or the total weight, of the targets that are not ignored."""
    scores, target, weight = op["self"], op["target"], op["weight"]
    if op["reduction"] != MEAN or len(scores.shape) < 2:
        return None
    count: Value | int = scores.numel // scores.shape[1]
    if not target.is_differentiable:
        counted = builder.call(aten.ne.Scalar, target, op["ignore_index"])
        if weight is None:
            count = builder.call(aten.sum.default, counted)
        else:
            classes = builder.call(aten.mul.Tensor, builder.cast(target, torch.int64), counted)
            weights = builder.call(aten.index.Tensor, builder.call(aten.detach.default, weight), [classes])
            count = _sum(builder, builder.call(aten.mul.Tensor, weights, counted), [], False, _wide(weight.dtype))
    return divided(builder, _summed_loss(builder, op), count, op.result.tensor_dtype)

"""Rewriting `x[arange(batch), i]`, which looks as if it mixed samples but does not."""

from __future__ import annotations

import math

import torch

from meshpass.ir import Builder, Op, Value
from meshpass.ops.rule import broadcast_shape

aten = torch.ops.aten
_MOST_CLASSES = 1024


def index_by_sample(builder: Builder, op: Op) -> Value | None:
    """Turn it into a gather within each row. Attention masks and last-token pooling are written this way."""
    source, indices = op["self"], op["indices"]
    if len(indices) == 1 and indices[0].numel == source.shape[0] and _counts_up_to(indices[0], source.shape[0]):
        return builder.reshape(source, op.result.shape)
    if len(indices) != 2 or None in indices or source.numel == 0:
        return None
    rows, columns = indices
    picked = broadcast_shape(rows.shape, columns.shape)
    samples, width, *rest = source.shape
    if not _counts_up_to(rows, samples) or rows.shape != (samples, *[1] * (len(picked) - 1)) or picked[0] != samples:
        return None
    columns = builder.cast(columns, torch.int64)
    from_end = builder.call(aten.lt.Scalar, columns, 0)
    columns = builder.call(aten.where.self, from_end, builder.call(aten.add.Tensor, columns, width), columns)
    per_row = math.prod(picked[1:])
    columns = builder.reshape(builder.call(aten.expand.default, columns, picked), (samples, per_row, *[1] * len(rest)))
    columns = builder.call(aten.expand.default, columns, (samples, per_row, *rest))
    return builder.reshape(builder.call(aten.gather.default, source, 1, columns), op.result.shape)


def put_by_sample(builder: Builder, op: Op) -> Value | None:
    """`x[arange(batch), i] = v` is a scatter within each row."""
    target, indices, values = op["self"], op["indices"], op["values"]
    if len(indices) != 2 or None in indices or indices[1].dtype is torch.bool:
        return None
    samples, width, *rest = target.shape
    if not _counts_up_to(indices[0], samples) or any(index.shape != (samples,) for index in indices):
        return None
    from_start = builder.call(
        aten.add.Tensor, indices[1], builder.call(aten.mul.Tensor, builder.call(aten.lt.Scalar, indices[1], 0), width)
    )
    column = builder.reshape(builder.cast(from_start, torch.int64), (samples, 1, *[1] * len(rest)))
    column = builder.call(aten.expand.default, column, (samples, 1, *rest))
    values = builder.call(aten.expand.default, builder.cast(values, target.tensor_dtype), (samples, *rest))
    scatter = aten.scatter_add.default if op["accumulate"] else aten.scatter.src
    return builder.call(scatter, target, 1, column, builder.reshape(values, column.shape))


def _counts_up_to(value: Value, count: int) -> bool:
    op = value.producer
    if op is not None and op.kind == "aten.reshape":
        op = op.operands[0].producer
    if op is None or op.kind != "aten.arange":
        return False
    return (op.args.get("start", 0), op["end"], op.args.get("step", 1)) == (0, count, 1)


def tally(builder: Builder, op: Op) -> Value | None:
    """Adding up a weight for each class that a `topk` or the like has chosen, as a sum over the samples."""
    totals, index, terms = op.operands
    chooser = index.producer
    while chooser is not None and (chooser.record.rearranges or chooser.kind == "aten.detach"):
        chooser = chooser.operands[0].producer
    if chooser is None or not chooser.record.gives_positions or not chooser.operands[0].shape:
        return None
    classes = chooser.operands[0].shape[-1]
    if (
        totals.shape != (classes,)
        or len(index.shape) != 1
        or terms.shape != index.shape
        or op.args.get("alpha", 1) != 1
    ):
        return None
    if (
        type(classes) is not int
        or classes > _MOST_CLASSES
        or chooser.args.get("dim") not in (-1, len(chooser.operands[0].shape) - 1)
    ):
        return None
    column, numbers = (*index.shape, 1), builder.call(aten.arange.default, classes, dtype=index.dtype)
    is_other = builder.call(aten.ne.Tensor, builder.reshape(index, column), numbers)
    spread = builder.call(aten.expand.default, builder.reshape(terms, column), is_other.shape)
    own = builder.call(aten.masked_fill.Scalar, spread, is_other, 0)
    return builder.call(aten.add.Tensor, totals, builder.call(aten.sum.dim_IntList, own, [0], dtype=totals.dtype))

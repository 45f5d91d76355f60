"""Decompositions that bring captured ops into a small set that splits cleanly."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from meshpass.ir import Builder, Op, Value

aten = torch.ops.aten

Rewrite = Callable[[Builder, Op], Value | Sequence[Value | None] | None]
"""Returns what replaces the op's results (None for an unused one), or None to keep the op."""


def same(_builder: Builder, op: Op) -> Value:
    """The op changes no value."""
    return op.operands[0]


def reshape(builder: Builder, op: Op) -> Value | None:
    """`view` would freeze strides that do not survive partitioning."""
    value = op.operands[0]
    if value.dtype != op.result.dtype:
        return None
    if value.producer is not None and value.producer.kind == "aten.reshape":
        value = value.producer.operands[0]
    return builder.reshape(value, op.result.shape)


def transpose(builder: Builder, op: Op) -> Value:
    """Every transposition is a `permute`."""
    value = op.operands[0]
    dims = list(range(len(value.shape)))
    if len(dims) < 2:
        return value
    first, second = op.args.get("dim0", 0), op.args.get("dim1", 1)
    dims[first], dims[second] = dims[second], dims[first]
    return builder.call(aten.permute.default, value, dims)


def _broadcast(builder: Builder, value: Value, like: Value) -> Value:
    value = builder.cast(value, like.tensor_dtype)
    return value if value.shape == like.shape else builder.call(aten.expand.default, value, like.shape)


def convert(builder: Builder, op: Op) -> Value:
    """Devices and memory formats are the runtime's business."""
    return _broadcast(builder, op.operands[0], op.result)


def dropout(builder: Builder, op: Op) -> Value:
    """The form that returns its mask too, if anything is dropped."""
    if not (op["train"] and op["p"]):
        return op.operands[0]
    return builder.call_op(aten.native_dropout.default, op["input"], op["p"], True).results[0]


def broadcast_each(builder: Builder, op: Op) -> list[Value]:
    """Each result is an `expand`."""
    return [_broadcast(builder, value, result) for value, result in zip(op.operands, op.results, strict=True)]


def overwrite(builder: Builder, op: Op) -> Value:
    """`copy` and `fill` ignore their first operand, and `copy` has no derivative."""
    source = op["src" if "src" in op.args else "value"]
    if isinstance(source, Value):
        return _broadcast(builder, source, op.result)
    return builder.full(op.result.shape, source, op.result.tensor_dtype)


def constant(builder: Builder, op: Op) -> Value:
    """Every constant is a `full`."""
    fill = op.args.get("fill_value", op.args.get("s", int("ones" in op.kind)))
    return builder.full(op.result.shape, fill, op.result.tensor_dtype)


def neutral(number: int) -> Rewrite:
    """Drops an op whose other operand is this number."""

    def rewrite(_builder: Builder, op: Op) -> Value | None:
        unchanged = len(op.operands) == 1 and op["other"] == number and op.operands[0].dtype == op.result.dtype
        return op.operands[0] if unchanged else None

    return rewrite


def whole_slice(_builder: Builder, op: Op) -> Value | None:
    """A slice of everything is its operand."""
    return op["self"] if op["self"].shape == op.result.shape else None


def slice_scatter(builder: Builder, op: Op) -> Value | None:
    """Writing all of a tensor replaces it."""
    return builder.cast(op["src"], op.result.tensor_dtype) if op["src"].shape == op.result.shape else None


def cat(builder: Builder, op: Op) -> Value | None:
    """Empty key/value caches are concatenated with tensors of another rank."""
    parts = [value for value in op.operands if value.numel]
    if not parts or len(op.operands) == len(parts) > 1:
        return None
    joined = parts[0] if len(parts) == 1 else builder.call(aten.cat.default, parts, op["dim"])
    return builder.cast(joined, op.result.tensor_dtype)


def split(builder: Builder, op: Op) -> Sequence[Value] | None:
    """Equal parts become a factor of their own, so that a fused QKV can be split within each part."""
    shape = op.results[0].shape
    if any(result.shape != shape for result in op.results) or 0 in shape:
        return None
    dim = op["dim"] % len(shape)
    stacked = builder.reshape(op["self"], (*shape[:dim], len(op.results), *shape[dim:]))
    return builder.call_op(aten.unbind.int, stacked, dim).results


def fill_by_mask(builder: Builder, op: Op) -> Value | None:
    """To fill with a 0-d tensor, a GPU's kernel has the host read that tensor, or count the mask."""
    target, fill = op["self"], op.args.get("value", op.args.get("values"))
    masks = op.args.get("indices", [op.args.get("mask")])
    if not isinstance(fill, Value) or fill.shape or op.args.get("accumulate") or len(masks) != 1:
        return None
    (mask,) = masks
    if mask is None or mask.dtype is not torch.bool:
        return None
    if "indices" in op.args:  # An index covers the leading dims.
        mask = builder.reshape(mask, (*mask.shape, *[1] * (len(target.shape) - len(mask.shape))))
    return builder.call(aten.where.self, mask, builder.cast(fill, target.tensor_dtype), target)


def dense_embedding(_builder: Builder, op: Op) -> None:
    """Gradients are reduced as dense tensors."""
    op.set_args(sparse=False)


def repeat(builder: Builder, op: Op) -> Value | None:
    """Repeating a dim of size 1, as a learned token is for each sample, is an `expand`, which follows the batch."""
    shape = (*[1] * (len(op["repeats"]) - len(op["self"].shape)), *op["self"].shape)
    times = [count if size != 1 else 1 for size, count in zip(shape, op["repeats"], strict=True)]
    if times == op["repeats"]:
        return None
    value = builder.reshape(op["self"], shape)
    value = builder.call(aten.repeat.default, value, times) if set(times) != {1} else value
    return builder.call(aten.expand.default, value, op.result.shape)


def cat_of_parts(builder: Builder, op: Op) -> Value | None:
    """Equal parts, such as two views of each sample, become a factor of their own."""
    if len({(value.shape, value.dtype) for value in op.operands}) > 1:
        return None
    stacked = builder.call(aten.stack.default, op.operands, op["dim"] % len(op.result.shape))
    return builder.reshape(stacked, op.result.shape)


def slice_of_parts(builder: Builder, op: Op) -> Value | None:
    """The reverse: one of the equal parts of a dim."""
    whole, dim = op["self"].shape, op["dim"] % len(op.result.shape)
    size, start = op.result.shape[dim], op["start"] or 0
    if op["step"] != 1 or size in (0, 1) or whole[dim] % size or start % size:
        return None
    stacked = builder.reshape(op["self"], (*whole[:dim], whole[dim] // size, size, *whole[dim + 1 :]))
    return builder.call(aten.select.int, stacked, dim, start // size)


def triangle(builder: Builder, op: Op) -> Value:
    """A row needs only its own number."""
    rows, columns = (builder.call(aten.arange.default, size) for size in op.result.shape[-2:])
    above = builder.call(aten.sub.Tensor, columns, builder.reshape(rows, (*rows.shape, 1)))
    kept = builder.call(aten.ge.Scalar if op.kind == "aten.triu" else aten.le.Scalar, above, op["diagonal"])
    return builder.call(aten.where.self, kept, op["self"], builder.full((), 0, op.result.tensor_dtype))


def positions(builder: Builder, op: Op) -> Value | Sequence[Value] | None:
    """`where` of one tensor, and its other names, are `nonzero`."""
    if len(op.args) > 1:
        return None
    (source,), (count, *_) = op.operands, op.results[0].shape
    result = ((count, len(source.shape)), torch.int64, None)
    found = builder.create("aten.nonzero", [result], None, aten.nonzero.default, self=source).result
    return found if op.kind == "aten.argwhere" else builder.call_op(aten.unbind.int, found, 1).results


def one_row(builder: Builder, op: Op) -> Value:
    """`x[i]` of integers as a sum over the dim, so that only that row travels."""
    source, dim = op["self"], op["dim"] % len(op["self"].shape)
    size = source.shape[dim]
    is_it = builder.call(
        aten.eq.Scalar, builder.call(aten.arange.default, size), op["index"] + size * (op["index"] < 0)
    )
    is_it = builder.reshape(is_it, (size, *[1] * (len(source.shape) - dim - 1)))
    total = builder.call(aten.sum.dim_IntList, builder.call(aten.mul.Tensor, source, is_it), [dim])
    return builder.cast(total, source.tensor_dtype)

"""Slicing, padding and picking positions without gathering them, as `logits[:, :-1]` and `hidden[:, 0]` would."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from meshpass.plugin import Builder, Op, Shard, SymbolicSize, Value
from meshpass_context.axis import AXIS, enter, leave, longest_shard, mesh_of, numbers, split

aten = torch.ops.aten


@dataclass(frozen=True)
class Window:
    """An op whose position `i` is its operand's `start + i`, or `fill` where there is none.

    Attributes:
        left, right: how many positions a rank needs from the one before it, and from the one after.
    """

    op: Op
    dim: int
    start: int
    left: int
    right: int
    fill: float | None

    @classmethod
    def of(cls, op: Op, shard: Shard, ranks: int) -> Window | None:
        """None unless it moves positions so little that a rank finds all it needs on its neighbours."""
        dim = shard.dim
        if shard != Shard(dim) or (found := _start_and_fill(op, dim)) is None:
            return None
        (start, fill), old, new = found, op["self"].shape[dim], op.result.shape[dim]
        if isinstance(lost := old - new, SymbolicSize) or isinstance(start, SymbolicSize) or new == 1:
            return None
        # How much shorter a shard gets, at least and at most. Each rank's positions drift by that from the last one's.
        least, most = lost // ranks, longest_shard(lost, ranks)
        if not isinstance(old, SymbolicSize):
            least = most = longest_shard(old, ranks) - longest_shard(new, ranks)
        left = max(0, -start, (ranks - 1) * most - start)
        right = max(0, start - least, start - ranks * least)
        fits = max(left, right) <= longest_shard(old, ranks)
        return cls(op, dim, start, left, right, fill) if fits else None

    def rewrite(self, builder: Builder) -> None:
        """A rank joins its neighbours' edges to its own positions, and picks from those."""
        op, dim, ranks = self.op, self.dim, mesh_of(builder).size(AXIS)
        old, new = op["self"].shape[dim], op.result.shape[dim]
        rows, own = enter(builder, split(builder, op["self"], Shard(dim)), dim), longest_shard(old, ranks)
        if self.start or longest_shard(new, ranks) != own:
            parts = [rows]
            if self.left:
                parts.insert(0, builder.shift(builder.call(aten.slice.Tensor, rows, dim, own - self.left, own), AXIS))
            if self.right:
                parts.append(builder.shift(builder.call(aten.slice.Tensor, rows, dim, 0, self.right), AXIS, -1))
            first = builder.call(aten.mul.Tensor, enter(builder, numbers(builder, ranks), 0), own)
            wanted = builder.call(aten.add.Tensor, enter(builder, numbers(builder, new), 0), self.start + self.left)
            # Only padding, which is dropped again, can fall below 0.
            picks = builder.call(aten.clamp_min.default, builder.call(aten.sub.Tensor, wanted, first), 0)
            joined = builder.call(aten.cat.default, parts, dim) if len(parts) > 1 else rows
            rows = builder.call(aten.index_select.default, joined, dim, picks)
        result = leave(builder, rows, dim, new)
        if self.fill is not None:
            positions = _positions(builder, result, dim)
            before = builder.call(aten.lt.Scalar, positions, -self.start)
            outside = builder.call(
                aten.logical_or.default, before, builder.call(aten.ge.Scalar, positions, old - self.start)
            )
            result = builder.call(aten.masked_fill.Scalar, result, outside, self.fill)
        op.result.replace_uses(result)


def _start_and_fill(op: Op, dim: int) -> tuple[int, float | None] | None:
    if op.kind == "aten.slice" and op["dim"] % len(op.result.shape) == dim and op["step"] == 1:
        start, length = op["start"] or 0, op["self"].shape[dim]
        return (max(start + length, 0) if start < 0 else start), None
    if op.kind in ("aten.pad", "aten.constant_pad_nd") and op.args.get("mode", "constant") == "constant":
        at = 2 * (len(op.result.shape) - 1 - dim)
        if len(op["pad"]) > at and not any(amount != 0 for amount in (*op["pad"][:at], *op["pad"][at + 2 :])):
            return -op["pad"][at], op["value"] or 0
    return None


def is_pick(op: Op, shard: Shard) -> bool:
    """Whether it takes one position."""
    if op.kind not in ("aten.select", "aten.slice") or shard != Shard(op["dim"] % len(op["self"].shape)):
        return False
    return op.kind == "aten.select" or op.result.shape[shard.dim] == 1


def rewrite_pick(builder: Builder, op: Op, dim: int) -> None:
    """The position is a sum over all, of which the others count as zeros."""
    source, index = split(builder, op["self"], Shard(dim)), op.args.get("index", op.args.get("start")) or 0
    index = max(index + source.shape[dim], 0) if index < 0 else index
    others = builder.call(aten.ne.Scalar, _positions(builder, source, dim), index)
    alone = builder.call(aten.masked_fill.Scalar, source, others, 0)
    total = builder.call(aten.sum.dim_IntList, alone, [dim], op.kind == "aten.slice")
    op.result.replace_uses(builder.cast(total, op.result.tensor_dtype))


def _positions(builder: Builder, value: Value, dim: int) -> Value:
    length = value.shape[dim]
    return builder.reshape(numbers(builder, length), (length, *[1] * (len(value.shape) - dim - 1)))

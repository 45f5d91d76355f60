"""Which collectives can become one, and making them so."""

from __future__ import annotations

from collections.abc import Hashable

from meshpass.plugin import Op, RankBuilder, largest_shard


def relabels(op: Op) -> bool:
    """Whether the op only changes the layout's name or the dtype, and so can go wherever its operand does."""
    return op.kind == "alias" or op.record.is_cast


def bucket_key(op: Op) -> Hashable:
    """Equal for collectives that can share a bucket."""
    first = op.operands[0]
    reduction = None if op.kind == "all_gather" else first.layout[op["axes"][0]]
    return op.kind, op.layout.mesh, op["axes"], first.dtype, reduction, op.job, op.phase


def nbytes_of(op: Op) -> int:
    """By the largest shard, not this rank's, so that ranks with short shards draw the same buckets."""
    whole_side = op.results if op.kind == "all_gather" else op.operands
    return sum(largest_shard(value.shape, value.layout) * value.tensor_dtype.itemsize for value in whole_side)


def merge(builder: RankBuilder, members: list[Op]) -> Op:
    """Replace `members` by one collective, at the builder's point."""
    first = members[0]
    operands = [value for op in members for value in op.operands]
    results = [value for op in members for value in op.results]
    bucket = builder.collective(first.kind, operands, [value.layout for value in results], first["axes"])
    for old, new in zip(results, bucket.results, strict=True):
        new.name = old.name
        old.replace_uses(new)
    for op in members:
        builder.program.erase(op)
    return bucket

"""Reducing a gradient into shards, as early on its way to the update as the stage allows."""

from __future__ import annotations

import torch

from meshpass.plugin import Builder, OpDist, Phase, Program, Value
from meshpass_sharding.casts import cast_source
from meshpass_sharding.layouts import Slicing


class ShardedGradient:
    """Rebuilds on shards the ops between backward and the update, walking back from the update.

    `accumulate, cast, all-reduce, cast, unscale` becomes `accumulate, cast, reduce-scatter, cast, unscale`,
    or with `in_each_micro_batch`, `reduce-scatter, cast, accumulate, unscale`.

    Attributes:
        rebuilt: the shard that stands for each value on the way.
    """

    def __init__(self, program: Program, slicing: Slicing, in_each_micro_batch: bool) -> None:
        self._program, self._builder = program, Builder(program)
        self._slicing, self._in_each_micro_batch = slicing, in_each_micro_batch
        self.rebuilt: dict[Value, Value] = {}

    def shard_of(self, value: Value, travels_as: torch.dtype | None = None) -> Value:
        """`value` in shards. `travels_as` is the dtype in which the program meant to reduce it."""
        shard = self._rebuild(value, travels_as) or self._scatter(value, travels_as or value.tensor_dtype)
        self.rebuilt[value] = shard
        return shard

    def _rebuild(self, value: Value, travels_as: torch.dtype | None) -> Value | None:
        op, slicing = value.producer, self._slicing
        if op is None or self._program.phase_of(value) is not Phase.AFTER or _has_other_readers(value):
            return None
        tensors = [operand for operand in op.operands if operand.shape]
        if not all(operand.shape == value.shape and slicing.fits(operand) for operand in tensors):
            return None
        builder, dist = self._builder.after(op), slicing.sharded(value.layout)
        if op.kind == "accumulate" and self._in_each_micro_batch:
            return builder.accumulate(builder.reshard(self.shard_of(op["value"], travels_as), dist), op["key"])
        if op.kind == "reshard":
            reduces = any(op["value"].layout[axis] != value.layout[axis] for axis in slicing.axes)
            return builder.reshard(self.shard_of(op["value"], value.dtype if reduces else travels_as), dist)
        if op.kind == "widen":
            return builder.relayout("widen", self.shard_of(op["value"], travels_as), dist)
        if op.record.is_cast:
            return _cast(builder, self.shard_of(op.operands[0], travels_as), value.tensor_dtype)
        # On a partial sum such an op is linear, or it would not stand there, so the reduction may come first.
        scalars_are_whole = all(slicing.is_replicated(v.layout) for v in op.operands if not v.shape)
        if op.record.is_pointwise and scalars_are_whole and tensors:
            operands = [self.shard_of(v, travels_as) if v.shape else slicing.regroup(builder, v) for v in op.operands]
            twin = builder.clone(op, operands)
            twin.result.dist = dist
            twin.dist = OpDist(dist.mesh, tuple(operand.layout for operand in operands), (dist,))
            return twin.result
        return None

    def _scatter(self, value: Value, travels_as: torch.dtype) -> Value:
        assert value.producer is not None
        builder = self._builder.after(value.producer, phase=self._program.phase_of(value))
        shard = self._slicing.scatter(builder, _cast(builder, value, travels_as))
        return builder.cast(shard, value.tensor_dtype)


def _has_other_readers(value: Value) -> bool:
    """The op that makes such a value has to stay, and a sum over micro-batches must not be kept twice."""
    return sum(user.kind != "grad_norm" for user in value.users) > 1


def _cast(builder: Builder, value: Value, dtype: torch.dtype) -> Value:
    """There and back again is no cast, now that nothing travels in between."""
    source = cast_source(value)
    return source if source is not None and source.dtype == dtype != value.dtype else builder.cast(value, dtype)

"""Rounding a tensor to float8 as it lies, by the maxima of the global tensor."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from meshpass.plugin import Builder, DistAttr, OpDist, Partial, PerRank, Placement, Replicate, Shape, Shard, Value
from meshpass_float8.ops import MAXIMUM, ROUNDED, SCALE
from meshpass_float8.recipes import Rounding


class Scaled(NamedTuple):
    """Float8 numbers, and what the tensor was multiplied by to give them."""

    numbers: Value
    scale: Value


def call(builder: Builder, target: Any, shape: Shape, dist: DistAttr, *args: Any) -> Value:
    """Insert a torch op that takes its operands as they lie. Its sizes may be ragged."""
    op = builder.ragged_call(target, [shape], *args)
    op.result.dist = dist
    op.dist = OpDist(dist.mesh, tuple(value.layout for value in op.operands), (dist,))
    return op.result


def summed_axes(dist: DistAttr) -> list[str]:
    """The axes along which the ranks hold terms. Those cannot be rounded one by one."""
    return [axis for axis in dist.partial_axes if axis not in dist.per_rank_axes]


def replicated(dist: DistAttr, axes: Collection[str]) -> DistAttr:
    """`dist`, but whole along `axes`."""
    return DistAttr(dist.mesh, {axis: p for axis, p in dist.items() if axis not in axes}, dist.order)


def scale_shape(shape: Shape, dims: Collection[int]) -> Shape:
    """The shape of the scale that `dims` share."""
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape))


def scale_layout(dist: DistAttr, dims: Collection[int], across: Placement = Replicate()) -> DistAttr:  # noqa: B008
    """How that scale lies, with `across` on each axis whose ranks share it.

    The ranks of a per-rank region each have rows of their own, so they share a scale if the first dim does.
    """

    def is_shared(placement: Placement) -> bool:
        return placement.dim in dims if isinstance(placement, Shard) else placement == PerRank() and 0 in dims

    return DistAttr(dist.mesh, [across if is_shared(one) else one for one in dist.placements], dist.order)


def round_to_float8(builder: Builder, value: Value, rounding: Rounding, dims: tuple[int, ...]) -> Scaled:
    """`value`, which is no partial sum, with one scale along `dims`."""
    shape, dist = scale_shape(value.shape, dims), scale_layout(value.layout, dims)
    may_be_empty = any(not isinstance(value.shape[dim], int) for dim in dims)
    own = scale_layout(value.layout, dims, Partial("max"))
    maximum = builder.reshard(call(builder, MAXIMUM, shape, own, value, dims, may_be_empty), dist)
    scale = call(builder, SCALE, shape, dist, maximum, rounding.dtype, rounding.in_powers_of_two)
    return Scaled(call(builder, ROUNDED, value.shape, value.layout, value, scale, rounding.dtype), scale)

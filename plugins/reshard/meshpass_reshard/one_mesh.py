"""Resharding on one mesh: the cheapest path of single-axis steps."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, groupby
from typing import NamedTuple

from meshpass.plugin import (
    DistAttr,
    Partial,
    RankBuilder,
    Replicate,
    ReshardFunction,
    Shape,
    Shard,
    Value,
    axis_owners,
    equivalent,
    largest_shard,
)


class Step(NamedTuple):
    """A change of one axis."""

    axis: str
    src: DistAttr
    dst: DistAttr


class Collectives(ReshardFunction):
    """Slices, all-gathers, all-reduces, reduce-scatters and all-to-alls, in the order that moves least."""

    name = "collectives"
    symbolic_sizes = True

    def is_suitable(self, src: DistAttr, dst: DistAttr) -> bool:
        return src.mesh == dst.mesh

    def cost(self, src: DistAttr, dst: DistAttr, value: Value) -> float:
        return bytes_moved(value, src, dst)

    def reshard(self, builder: RankBuilder, src: DistAttr, dst: DistAttr, value: Value) -> Value:
        return move(builder, value, dst)


def bytes_moved(value: Value, src: DistAttr, dst: DistAttr) -> float:
    """What the busiest rank receives on the cheapest path."""
    return _cheapest_path(value.shape, src, dst)[0] * value.tensor_dtype.itemsize


def move(builder: RankBuilder, value: Value, dst: DistAttr) -> Value:
    """Insert the cheapest path to a layout on the value's own mesh."""
    for reduction, run in groupby(_cheapest_path(value.shape, value.layout, dst)[1], key=_all_reduced):
        steps = list(run)
        if reduction is not None:
            value = builder.all_reduce(value, [step.axis for step in steps])
            continue
        for step in steps:
            renames = equivalent(value.shape, step.src, step.dst)
            value = builder.alias(value, step.dst) if renames else builder.change_axis(value, step.axis, step.dst)
    return builder.alias(value, dst)


def _all_reduced(step: Step) -> Partial | None:
    old = step.src[step.axis]
    return old if isinstance(old, Partial) and step.dst[step.axis] == Replicate() else None


@lru_cache(maxsize=4096)
def _cheapest_path(shape: Shape, src: DistAttr, dst: DistAttr) -> tuple[float, tuple[Step, ...]]:
    """Dijkstra's search, by elements moved and then by steps. Making everything whole is always a way."""
    tiebreak, seen = count(), set()
    frontier: list[tuple[float, int, int, DistAttr, tuple[Step, ...]]] = [(0, 0, next(tiebreak), src, ())]
    while True:
        moved, length, _, layout, path = heapq.heappop(frontier)
        if equivalent(shape, layout, dst):
            return moved, path
        if layout not in seen:
            seen.add(layout)
            for step in _steps_from(shape, layout, dst):
                heapq.heappush(
                    frontier, (moved + _elements(shape, step), length + 1, next(tiebreak), step.dst, (*path, step))
                )


def _steps_from(shape: Shape, layout: DistAttr, goal: DistAttr) -> Iterator[Step]:
    for axis, old in layout.items():
        for new in dict.fromkeys((goal[axis], Replicate())):
            following = layout.replace(axis, new)
            if new == old or following.problem(shape):
                continue
            if equivalent(shape, layout, following) or _one_op_does(shape, Step(axis, layout, following)):
                yield Step(axis, layout, following)


def _one_op_does(shape: Shape, step: Step) -> bool:
    old, new = step.src[step.axis], step.dst[step.axis]
    if isinstance(old, Partial) and isinstance(new, Partial):
        return {old.op, new.op} == {"sum", "avg"}
    if isinstance(old, Shard):
        cuts_last = [axis for axis, shard in step.src.shards if shard == old][-1] == step.axis
        if not cuts_last or (isinstance(new, Shard) and not old.disjoint_from(new, shape)):
            return False
    others = (axis for axis in step.src.mesh.dim_names if axis != step.axis)
    return all(axis_owners(shape, step.src, axis) == axis_owners(shape, step.dst, axis) for axis in others)


def _elements(shape: Shape, step: Step) -> float:
    """What a rank receives, by ring algorithms."""
    old, new, size = step.src[step.axis], step.dst[step.axis], step.src.mesh.size(step.axis)
    if isinstance(old, Replicate) or isinstance(new, Partial) or equivalent(shape, step.src, step.dst):
        return 0
    held = largest_shard(shape, step.src)
    if isinstance(new, Replicate):
        return held * (size - 1) * (1 if isinstance(old, Shard) else 2 / size)
    # Short shards of a reduce-scatter are padded to the largest.
    return largest_shard(shape, step.dst) * (size - 1) / (1 if isinstance(old, Partial) else size)

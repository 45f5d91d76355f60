"""Sequence parallelism: between the regions, each rank keeps some of the positions."""

from __future__ import annotations

from collections.abc import Sequence

from meshpass.plugin import (
    Builder,
    Context,
    DistAttr,
    Partial,
    RankBuilder,
    ReshardFunction,
    Shard,
    Value,
    largest_shard,
    typical,
)
from meshpass_mpu.graph import AXIS, Graph, Projection, asked_of


class ScatterSums(ReshardFunction):
    """The reduce-scatter that sequence parallelism is made of. The core alone would all-reduce, then slice."""

    name = "mpu.reduce_scatter"
    symbolic_sizes = True

    def is_suitable(self, src: DistAttr, dst: DistAttr) -> bool:
        if src.mesh != dst.mesh or src[AXIS] != Partial() or not isinstance(dst[AXIS], Shard):
            return False
        return src.replace(AXIS, dst[AXIS]) == dst

    def cost(self, src: DistAttr, dst: DistAttr, value: Value) -> float:
        return largest_shard(value.shape, dst) * (dst.mesh.size(AXIS) - 1) * value.tensor_dtype.itemsize

    def reshard(self, builder: RankBuilder, src: DistAttr, dst: DistAttr, value: Value) -> Value:
        return builder.change_axis(value, AXIS, dst)


def split_sequence(
    graph: Graph, columns: Sequence[Projection], partial_sums: Sequence[Value], context: Context
) -> None:
    """Annotate what leaves and what enters a region. Completion splits the norms and dropout in between.

    A partial sum is then reduce-scattered and a column's input all-gathered, and in backward the reverse.
    """
    samples = _sample_shards(graph)
    entering: dict[Value, list[Projection]] = {}
    for column in columns:
        if column.input in graph.from_parameters and asked_of(column.input.producer) is None:
            entering.setdefault(column.input, []).append(column)
    leaving = [value for value in partial_sums if not any(map(asked_of, value.users))]
    shards = {value: shard for value in (*entering, *leaving) if (shard := _positions(value, samples.get(value)))}
    for value, shard in shards.items():
        assert value.producer is not None
        users = set(value.users) if value in leaving else {column.op for column in entering[value]}
        builder = Builder(graph.program).after(value.producer)
        value.replace_uses(graph.annotated(builder, value, shard), users.__contains__)
    if not shards:
        context.note("mpu.sequence_parallel changes nothing: no split layer has a sequence dim")


def _sample_shards(graph: Graph) -> dict[Value, Shard]:
    """Where the samples of the batch lie in each value."""
    inputs = [entry.value for entry in graph.program.inputs if entry.value.dist and entry.value.shape]
    shards: dict[Value, Shard] = {}
    for size in dict.fromkeys(value.shape[0] for value in inputs):
        shards |= graph.follow({value: Shard(0) for value in inputs if value.shape[0] == size != 1}, size)
    return shards


def _positions(value: Value, samples: Shard | None) -> Shard | None:
    """The longest factor that is neither the samples nor the features, which are the last dim."""
    lengths: dict[Shard, int] = {}
    for dim, size in enumerate(value.shape[:-1]):
        if samples is None or samples.dim != dim:
            lengths[Shard(dim)] = size
        else:
            lengths[Shard(dim, outer=size // samples.inner)] = samples.inner
            lengths[Shard(dim, inner=size // samples.outer)] = samples.outer
    return max((shard for shard in lengths if lengths[shard] != 1), key=lambda s: typical(lengths[s]), default=None)

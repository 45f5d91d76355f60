"""The moves that sharding depends on, so that they are cheap whichever other plugins are installed."""

from __future__ import annotations

import torch

from meshpass.plugin import (
    BATCH_AXIS,
    DistAttr,
    Partial,
    ProcessMesh,
    RankBuilder,
    Replicate,
    ReshardFunction,
    Shard,
    Value,
    largest_shard,
)
from meshpass_sharding.layouts import SHARD_AXIS


def _shard_axis(dist: DistAttr) -> str:
    return SHARD_AXIS if SHARD_AXIS in dist.mesh.dim_names else BATCH_AXIS


class AlongShardAxis(ReshardFunction):
    """One reduce-scatter into shards, or one all-gather out of them."""

    name = "sharding.shards"
    symbolic_sizes = True

    def is_suitable(self, src: DistAttr, dst: DistAttr) -> bool:
        axis = _shard_axis(src)
        if src[axis] == Partial() and isinstance(dst[axis], Shard):
            return src.replace(axis, dst[axis]) == dst
        return dst[axis] == Replicate() and isinstance(src[axis], Shard) and _cut(dst, axis, src) == src

    def cost(self, src: DistAttr, dst: DistAttr, value: Value) -> float:
        shard = min(largest_shard(value.shape, src), largest_shard(value.shape, dst))
        return shard * value.tensor_dtype.itemsize * (src.mesh.size(_shard_axis(src)) - 1)

    def reshard(self, builder: RankBuilder, src: DistAttr, dst: DistAttr, value: Value) -> Value:
        return builder.change_axis(value, _shard_axis(src), dst)


def _cut(whole: DistAttr, axis: str, like: DistAttr) -> DistAttr | None:
    return whole.replace(axis, like[axis]) if whole.mesh == like.mesh else None


def _part_of(mesh: ProcessMesh, refined: ProcessMesh) -> ProcessMesh | None:
    """The sub-mesh of `mesh` that has the ranks of `refined`, if there is one."""
    if not all(rank in mesh for rank in refined.ranks):
        return None
    ids = torch.tensor(mesh.ids, device="cpu")
    for dim, axis in enumerate(mesh.dim_names):
        ids = ids.index_select(dim, ids.new_tensor(sorted({mesh.index(rank, axis) for rank in refined.ranks})))
    part = ProcessMesh(ids.tolist(), mesh.dim_names)
    return part if len(part.ranks) == len(refined.ranks) and mesh.narrowed_axes(part) is not None else None


class TotalOfGroups(ReshardFunction):
    """A sum over hybrid shards, such as their squared norm, back to the program's own mesh."""

    name = "sharding.total"
    symbolic_sizes = True

    def is_suitable(self, src: DistAttr, dst: DistAttr) -> bool:
        if _shard_axis(src) != SHARD_AXIS or src.order or not src.partial_axes or not dst.is_whole:
            return False
        return all(src[axis] == Partial() for axis in src.partial_axes) and _part_of(dst.mesh, src.mesh) is not None

    def cost(self, src: DistAttr, dst: DistAttr, value: Value) -> float:
        # It has to win: a general function would give each rank a program of its own.
        return 0

    def reshard(self, builder: RankBuilder, src: DistAttr, dst: DistAttr, value: Value) -> Value:
        mesh = _part_of(dst.mesh, src.mesh)
        assert mesh is not None
        if builder.holds(src.mesh):
            value = builder.alias(builder.all_reduce(value, src.partial_axes), DistAttr(mesh))
        return builder.broadcast(value, mesh, dst) if dst.mesh.narrowed_axes(mesh) else value

"""Resharding between a mesh and a part of it, such as one pipeline stage."""

from __future__ import annotations

from meshpass.plugin import DistAttr, Partial, RankBuilder, Replicate, ReshardFunction, Value, largest_shard
from meshpass_reshard.one_mesh import bytes_moved, move


class ToSubMesh(ReshardFunction):
    """The part already has a replica, so the other ranks do nothing."""

    name = "to_sub_mesh"
    symbolic_sizes = True

    def is_suitable(self, src: DistAttr, dst: DistAttr) -> bool:
        axes = src.mesh.narrowed_axes(dst.mesh)
        return bool(axes) and all(src[axis] == Replicate() for axis in axes or ())

    def cost(self, src: DistAttr, dst: DistAttr, value: Value) -> float:
        return bytes_moved(value, src.on(dst.mesh), dst)

    def reshard(self, builder: RankBuilder, src: DistAttr, dst: DistAttr, value: Value) -> Value | None:
        if not builder.holds(dst.mesh):
            return None
        return move(builder, builder.alias(value, src.on(dst.mesh)), dst)


class FromSubMesh(ReshardFunction):
    """The part lays the value out, then broadcasts it; for a partial sum the others just hold zeros."""

    name = "from_sub_mesh"
    symbolic_sizes = True

    def is_suitable(self, src: DistAttr, dst: DistAttr) -> bool:
        axes = dst.mesh.narrowed_axes(src.mesh)
        if not axes or any(src.mesh.size(axis) > 1 for axis in src.mesh.dim_names if axis not in dst.mesh.dim_names):
            return False
        return {dst[axis] for axis in axes} in ({Replicate()}, {Partial()})

    def cost(self, src: DistAttr, dst: DistAttr, value: Value) -> float:
        broadcast = largest_shard(value.shape, dst) * value.tensor_dtype.itemsize * _is_broadcast(src, dst)
        return bytes_moved(value, src, dst.on(src.mesh)) + broadcast

    def reshard(self, builder: RankBuilder, src: DistAttr, dst: DistAttr, value: Value) -> Value:
        if builder.holds(src.mesh):
            value = move(builder, value, dst.on(src.mesh))
        if _is_broadcast(src, dst):
            return builder.broadcast(value, src.mesh, dst)
        if builder.holds(src.mesh):
            return builder.alias(value, dst)
        return builder.full(value.shape, 0, value.tensor_dtype, dst)


def _is_broadcast(src: DistAttr, dst: DistAttr) -> bool:
    return all(dst[axis] == Replicate() for axis in dst.mesh.narrowed_axes(src.mesh) or ())

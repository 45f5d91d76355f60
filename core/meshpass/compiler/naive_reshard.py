"""The core's own reshard function, which suits every pair of layouts."""

from __future__ import annotations

from meshpass.hooks import RankBuilder, ReshardFunction
from meshpass.ir import Value
from meshpass.layout import DistAttr, ProcessMesh, Replicate, Shard, held_box


class NaiveReshard(ReshardFunction):
    """Make the value whole, send it whole if the mesh differs, and cut it again.

    On one mesh, an axis that both layouts use alike is left alone.
    """

    name = "naive"

    def is_suitable(self, src: DistAttr, dst: DistAttr) -> bool:
        return True

    def cost(self, src: DistAttr, dst: DistAttr, value: Value) -> float:
        changing = [axis for axis, p in src.items() if p != Replicate() and axis not in _kept_axes(src, dst)]
        receivers = sum(rank not in src.mesh for rank in dst.mesh.ranks)
        return value.nbytes * (2 * len(changing) + receivers)

    def reshard(self, builder: RankBuilder, src: DistAttr, dst: DistAttr, value: Value) -> Value | None:
        kept = _kept_axes(src, dst)
        if builder.holds(src.mesh):
            for axis in (*src.partial_axes, *reversed(src.order)):
                if axis not in kept:
                    value = builder.change_axis(value, axis, value.layout.replace(axis, Replicate()))
        if src.mesh != dst.mesh:
            value = _send_whole(builder, value, src.mesh, dst.mesh)
        if not builder.holds(dst.mesh):
            return None
        for axis in (*dst.order, *dst.partial_axes):
            if axis not in kept:
                value = builder.change_axis(value, axis, value.layout.replace(axis, dst[axis]))
        return value


def _kept_axes(src: DistAttr, dst: DistAttr) -> set[str]:
    def alone(shard: Shard) -> bool:
        return src.placements.count(shard) == dst.placements.count(shard) == 1

    if src.mesh != dst.mesh:
        return set()
    return {axis for axis, p in src.items() if p == dst[axis] and (not isinstance(p, Shard) or alone(p))}


def _send_whole(builder: RankBuilder, value: Value, src: ProcessMesh, dst: ProcessMesh) -> Value:
    def alone(rank: int) -> ProcessMesh:
        return ProcessMesh([rank], ["rank"])

    whole, sender = DistAttr(dst), src.ranks[0]
    everything = held_box(value.shape, whole, dst.ranks[0])
    receivers = [rank for rank in dst.ranks if rank not in src]
    if receivers and builder.rank == sender:
        shard = builder.take(value, everything)
        for receiver in receivers:
            builder.send(shard, alone(receiver))
    if not builder.holds(dst):
        return value
    if builder.holds(src):
        return builder.alias(value, whole)
    shard = builder.recv(value, DistAttr(alone(builder.rank)), alone(sender))
    return builder.assemble(value, whole, [(shard, everything)])

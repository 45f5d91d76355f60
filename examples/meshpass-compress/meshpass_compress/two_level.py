"""A sum over two mesh axes that spares the outer, slower one."""

import math

from meshpass.plugin import DistAttr, Partial, RankBuilder, Replicate, ReshardFunction, Shard, Value


class TwoLevelSum(ReshardFunction):
    """Scatter along the inner axis, sum each shard along the outer one, and gather again."""

    name = "compress.two_level"

    def is_suitable(self, src: DistAttr, dst: DistAttr) -> bool:
        sums = [axis for axis in src.partial_axes if src[axis] == Partial("sum")]
        return src.mesh == dst.mesh and dst.is_whole and not src.shards and len(sums) == len(src.partial_axes) == 2

    def cost(self, src: DistAttr, dst: DistAttr, value: Value) -> float:
        ranks = math.prod(src.mesh.size(axis) for axis in src.partial_axes)
        return 2 * value.nbytes * (ranks - 1) / ranks if value.shape else math.inf  # A scalar cannot be cut.

    def reshard(self, builder: RankBuilder, src: DistAttr, dst: DistAttr, value: Value) -> Value:
        outer, inner = src.partial_axes
        for axis, placement in ((inner, Shard(0)), (outer, Replicate()), (inner, Replicate())):
            value = builder.change_axis(value, axis, value.layout.replace(axis, placement))
        return value

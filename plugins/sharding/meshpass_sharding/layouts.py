"""Where the shards of a tensor lie, and the ops that take it into and out of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from meshpass.plugin import (
    BATCH_AXIS,
    Builder,
    DistAttr,
    Partial,
    Placement,
    ProcessMesh,
    Replicate,
    Shard,
    Value,
    largest_shard,
)

REPLICA_AXIS, SHARD_AXIS = f"{BATCH_AXIS}_replica", f"{BATCH_AXIS}_shard"
"""What sharding sees its axes as, unless they are just `dp`: across the groups, and within one."""

_TOLERATED_IMBALANCE = 1.03


@lru_cache(maxsize=256)
def _refined(mesh: ProcessMesh, axes: tuple[str, ...], degree: int) -> ProcessMesh:
    others = [name for name in mesh.dim_names if name not in axes]
    at = min(map(mesh.axis_index, axes))
    ids = torch.tensor(mesh.ids, device="cpu").permute(
        [mesh.axis_index(name) for name in (*others[:at], *axes, *others[at:])]
    )
    names = (*others[:at], REPLICA_AXIS, SHARD_AXIS, *others[at:])
    return ProcessMesh(ids.flatten(at, at + len(axes) - 1).unflatten(at, (-1, degree)).tolist(), names)


@dataclass(frozen=True)
class Slicing:
    """Cutting a tensor by `shard` over `degree` neighbours, of the `ranks` along `axes`.

    Unless that is all of `dp`, shards lie on a mesh of the same ranks that has two other axes in the place of `axes`.
    The rest of the program keeps its mesh, and values cross over by an `alias`, which moves nothing.
    """

    shard: Shard
    degree: int
    ranks: int
    axes: tuple[str, ...]

    @classmethod
    def choose(cls, value: Value, degree: int, axes: Sequence[str]) -> Slicing | None:
        """The first dim that cuts almost evenly, else the one that cuts best; None if there is none to cut.

        Of `axes`, those count on which `value` is replicated.
        """
        dist = value.layout
        free = tuple(axis for axis in axes if dist.mesh.size(axis) > 1 and dist[axis] == Replicate())
        if not free:
            return None
        ranks = math.prod(map(dist.mesh.size, free))
        degree = ranks if ranks % degree else degree
        # A dim that another axis cuts by a factor of it can only be cut again by that factor.
        shards = dict.fromkeys([*map(Shard, range(len(value.shape))), *(shard for _, shard in dist.shards)])
        options = [cls(shard, degree, ranks, free) for shard in sorted(shards, key=lambda shard: shard.dim)]
        tolerated = _TOLERATED_IMBALANCE * largest_shard(value.shape, dist) / degree
        return min(
            (option for option in options if option.fits(value)),
            key=lambda option: max(largest_shard(value.shape, option.sharded(dist)), tolerated),
            default=None,
        )

    @property
    def has_own_mesh(self) -> bool:
        return self.degree < self.ranks or self.axes != (BATCH_AXIS,)

    def is_replicated(self, dist: DistAttr) -> bool:
        """Whether all ranks along the axes hold the same."""
        return all(dist[axis] == Replicate() for axis in self.axes)

    def fits(self, value: Value) -> bool:
        """Whether `value` can be cut this way, on top of how it lies."""
        dist = value.layout
        return math.prod(map(dist.mesh.size, self.axes)) == self.ranks and not self.sharded(dist).problem(value.shape)

    def regrouped(self, dist: DistAttr) -> DistAttr:
        """A layout that is replicated or partial along the axes, on the mesh that shards lie on."""
        if not self.has_own_mesh:
            return dist
        along: Placement = Replicate() if self.is_replicated(dist) else Partial()
        placements = {**dict(dist.items()), REPLICA_AXIS: along, SHARD_AXIS: along}
        return DistAttr(_refined(dist.mesh, self.axes, self.degree), placements, dist.order)

    def sharded(self, dist: DistAttr) -> DistAttr:
        """`dist` in shards. A partial sum is then reduced within each group, but not yet across them."""
        return self.regrouped(dist).replace(SHARD_AXIS if self.has_own_mesh else BATCH_AXIS, self.shard)

    def regroup(self, builder: Builder, value: Value) -> Value:
        """`value` on the mesh that shards lie on."""
        if not self.has_own_mesh:
            return value
        if not self.is_replicated(dist := value.layout):
            terms = {**dict(dist.items()), **dict.fromkeys(self.axes, Partial())}
            value = builder.reshard(value, DistAttr(dist.mesh, terms, dist.order))
        return builder.relayout("alias", value, self.regrouped(value.layout))

    def scatter(self, builder: Builder, value: Value) -> Value:
        """The shard of `value`: a reduce-scatter of a partial sum, or a slice of a replicated tensor."""
        return builder.reshard(self.regroup(builder, value), self.sharded(value.layout))

    def gather(self, builder: Builder, shard: Value, dist: DistAttr) -> Value:
        """A tensor in shards as `dist`, which is replicated along the axes."""
        whole = builder.reshard(shard, self.regrouped(dist))
        return builder.relayout("alias", whole, dist) if self.has_own_mesh else whole

"""A value's dist attribute: its mesh, and a placement for each axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations

from meshpass.errors import LayoutError
from meshpass.layout.mesh import ProcessMesh
from meshpass.layout.placement import Partial, PerRank, Placement, Replicate, Shard

BATCH_AXIS = "dp"


@lru_cache(maxsize=1024)
def in_cutting_order(axes: tuple[str, ...]) -> tuple[str, ...]:
    """The order in which the compiler treats axes, so that a mesh's own order decides only who is a neighbour."""
    return tuple(sorted(axes, key=lambda axis: (axis != BATCH_AXIS, axis)))


@dataclass(frozen=True, slots=True, init=False, repr=False)
class DistAttr:
    """How one tensor lies on a mesh.

    Several axes may shard one factor, each cutting the previous one's shard. `order` lists the sharding axes, first
    cut first, and defaults to mesh order. An axis of length 1 always replicates.
    """

    mesh: ProcessMesh
    placements: tuple[Placement, ...]
    order: tuple[str, ...]
    _hash: int = field(compare=False)

    def __init__(
        self,
        mesh: ProcessMesh,
        placements: Sequence[Placement] | Mapping[str, Placement] | None = None,
        order: Sequence[str] = (),
    ) -> None:
        if placements is None or isinstance(placements, Mapping):
            named = placements or {}
            placements = [named.get(axis, Replicate()) for axis in mesh.dim_names]
        if len(placements) != len(mesh.shape):
            raise LayoutError(f"The mesh {mesh} needs one placement an axis, not {list(placements)}.")
        placed = tuple(p if size > 1 else Replicate() for p, size in zip(placements, mesh.shape, strict=True))
        by_axis = dict(zip(mesh.dim_names, placed, strict=True))
        sharding = [a for a in dict.fromkeys((*order, *mesh.dim_names)) if isinstance(by_axis.get(a), Shard)]
        # Only the order within a factor means anything, so equal layouts compare equal.
        sharding.sort(key=lambda axis: placed.index(by_axis[axis]))
        object.__setattr__(self, "mesh", mesh)
        object.__setattr__(self, "placements", placed)
        object.__setattr__(self, "order", tuple(sharding))
        # Layouts key most of the compiler's caches.
        object.__setattr__(self, "_hash", hash((mesh, placed, self.order)))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            type(other) is DistAttr
            and (self.mesh, self.placements, self.order) == (other.mesh, other.placements, other.order)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return DistAttr, (self.mesh, self.placements, self.order)

    def __getitem__(self, axis: str) -> Placement:
        """The placement on `axis`; `Replicate()` if the mesh lacks it."""
        names = self.mesh.dim_names
        return self.placements[names.index(axis)] if axis in names else Replicate()

    def items(self) -> list[tuple[str, Placement]]:
        """Each axis with its placement."""
        return list(zip(self.mesh.dim_names, self.placements, strict=True))

    @property
    def shards(self) -> list[tuple[str, Shard]]:
        """The sharding axes with their shards, in cutting order."""
        return [(axis, shard) for axis in self.order if isinstance(shard := self[axis], Shard)]

    @property
    def partial_axes(self) -> tuple[str, ...]:
        """The axes along which the tensor still has to be reduced."""
        return tuple(axis for axis, placement in self.items() if isinstance(placement, Partial))

    @property
    def per_rank_axes(self) -> tuple[str, ...]:
        """Those of `partial_axes` that a per-rank region has taken over."""
        return tuple(axis for axis in self.partial_axes if isinstance(self[axis], PerRank))

    @property
    def is_whole(self) -> bool:
        """Whether every rank of the mesh holds the full tensor."""
        return all(isinstance(placement, Replicate) for placement in self.placements)

    def replace(self, axis: str, placement: Placement) -> DistAttr:
        """This layout with `placement` on `axis`. A new shard cuts last."""
        self.mesh.axis_index(axis)
        order = [*(a for a in self.order if a != axis), axis]
        return DistAttr(self.mesh, {**dict(self.items()), axis: placement}, order)

    def on(self, mesh: ProcessMesh) -> DistAttr:
        """The same placements, matched by axis name, on another mesh."""
        return self if mesh == self.mesh else DistAttr(mesh, dict(self.items()), self.order)

    def problem(self, shape: tuple[int, ...]) -> str | None:
        """Why a tensor of `shape` cannot lie this way, or None if it can."""
        return _problem(self, shape)

    def __repr__(self) -> str:
        return f"{self.describe() or 'whole'} on {self.mesh}"

    def describe(self) -> str:
        """The axes that do not replicate, as in `dp:Shard(0) mp:Partial(sum)`."""
        return " ".join(f"{axis}:{self[axis]}" for axis in (*self.order, *self.partial_axes))


@lru_cache(maxsize=65536)
def _problem(dist: DistAttr, shape: tuple[int, ...]) -> str | None:
    shards = [shard for _, shard in dist.shards]
    for shard in shards:
        if not 0 <= shard.dim < len(shape):
            return f"{shard} names a dim that shape {list(shape)} lacks"
        if shape[shard.dim] == 0 or shape[shard.dim] % (shard.outer * shard.inner):
            return f"{shard} does not divide a dim of size {shape[shard.dim]}"
    for first, second in combinations(shards, 2):
        if first != second and not first.disjoint_from(second, shape):
            return f"{first} and {second} cut factors that overlap without being the same"
    reductions = {p.op.replace("avg", "sum") for p in dist.placements if isinstance(p, Partial)} - {"none"}
    if len(reductions) > 1:
        return f"the reductions {' and '.join(sorted(reductions))} do not commute"
    return None


def laid_in_order(mesh: ProcessMesh, placements: tuple[Placement, ...]) -> DistAttr:
    """The layout whose axes cut `in_cutting_order`. Equal ones are one object, and so are quick to compare."""
    # A symbol belongs to one program, so a layout that holds one is not shared.
    is_plain = all(type(p) is not Shard or type(p.outer) is type(p.inner) is int for p in placements)
    return (_shared_layout if is_plain else _shared_layout.__wrapped__)(mesh, placements)


@lru_cache(maxsize=4096)
def _shared_layout(mesh: ProcessMesh, placements: tuple[Placement, ...]) -> DistAttr:
    return DistAttr(mesh, placements, in_cutting_order(mesh.dim_names))

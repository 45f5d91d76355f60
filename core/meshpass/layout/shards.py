"""Which elements of a tensor each rank holds."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from meshpass.layout.dist_attr import DistAttr
from meshpass.layout.mesh import ProcessMesh
from meshpass.layout.placement import Shard
from meshpass.layout.symbolic import SymbolicSize, sizes_in, typical

Shape = tuple[int, ...]
Runs = tuple[tuple[int, int], ...]
Box = tuple[Runs, ...]
"""For each dim, the `[start, stop)` runs of indices in a shard; the shard is their product."""

Indices = NDArray[np.int64]


def chunk(size: int, count: int, index: int) -> tuple[int, int]:
    """Start and stop of shard `index` of `count`, cut as `torch.chunk` does and padded with empty ones."""
    step = -(-size // count)
    return min(index * step, size), min((index + 1) * step, size)


def _held_ranges(shape: Shape, dist: DistAttr, rank: int) -> dict[Shard, tuple[int, int]]:
    ranges: dict[Shard, tuple[int, int]] = {}
    for axis, shard in dist.shards:
        start, stop = ranges.get(shard, (0, _factor_size(shape, shard)))
        low, high = chunk(stop - start, dist.mesh.size(axis), dist.mesh.index(rank, axis))
        ranges[shard] = start + low, start + high
    return ranges


def _held_lengths(shape: Shape, dist: DistAttr, rank: int) -> dict[Shard, int]:
    lengths: dict[Shard, int] = {}
    for axis, shard in dist.shards:
        lengths[shard] = _chunk_length(lengths.get(shard, _factor_size(shape, shard)), dist.mesh, axis, rank)
    return lengths


def _chunk_length(size: Any, mesh: ProcessMesh, axis: str, rank: int) -> int:
    if isinstance(size, SymbolicSize):
        length: int = size.symbols.share(size, mesh, axis)
        return length
    start, stop = chunk(size, mesh.size(axis), mesh.index(rank, axis))
    return stop - start


def _factor_size(shape: Shape, shard: Shard) -> int:
    return shape[shard.dim] // (shard.outer * shard.inner)


def local_factors(shape: Shape, dist: DistAttr, rank: int) -> tuple[int, ...]:
    """How much `rank` holds of each sharded factor. Ranks that agree here can share a program."""
    return tuple(_held_lengths(shape, dist, rank).values())


@lru_cache(maxsize=65536)
def local_shape(shape: Shape, dist: DistAttr, rank: int) -> Shape:
    """The shape of the shard that `rank` holds."""
    local = list(shape)
    for shard, length in _held_lengths(shape, dist, rank).items():
        local[shard.dim] = local[shard.dim] // _factor_size(shape, shard) * length
    return tuple(local)


def largest_shard(shape: Shape, dist: DistAttr) -> int:
    """The element count of the largest shard, which is always the first rank's. It is for costs, and never symbolic."""
    count: int = typical(math.prod(local_shape(shape, dist, dist.mesh.ranks[0])))
    return count


@lru_cache(maxsize=16384)
def held_box(shape: Shape, dist: DistAttr, rank: int) -> Box:
    """The global indices that `rank` holds. Its local tensor has them in ascending order."""
    cut = {shard.dim for _, shard in dist.shards}
    shape = tuple(int(size) if dim in cut else size for dim, size in enumerate(shape))
    box: list[Runs] = [((0, size),) if size else () for size in shape]
    for shard, (start, stop) in _held_ranges(shape, dist, rank).items():
        start, stop = int(start), int(stop)
        box[shard.dim] = _narrowed(box[shard.dim], int(shard.inner), int(_factor_size(shape, shard)), start, stop)
    return tuple(box)


@lru_cache(maxsize=16384)
def _narrowed(runs: Runs, inner: int, size: int, start: int, stop: int) -> Runs:
    indices = _expand(runs)
    digit = indices // inner % size
    return _compress(indices[(digit >= start) & (digit < stop)])


def _expand(runs: Runs) -> Indices:
    return np.concatenate([np.arange(start, stop, dtype=np.int64) for start, stop in runs or ((0, 0),)])


def _compress(indices: Indices) -> Runs:
    stretches = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in stretches if len(run))


def box_shape(box: Box) -> Shape:
    """The shape of a shard."""
    return tuple(sum(stop - start for start, stop in runs) for runs in box)


def box_index(box: Box) -> tuple[Any, ...]:
    """An index that reads or writes the shard in a tensor: slices if they suffice, else open grids."""
    if all(len(runs) <= 1 for runs in box):
        return tuple(slice(*runs[0]) if runs else slice(0, 0) for runs in box)
    return np.ix_(*(_expand(runs) for runs in box))


def overlap(first: Box, second: Box) -> tuple[Box, Box] | None:
    """Where the elements common to two shards lie within each of them, or None if there are none."""
    in_first, in_second = [], []
    for ours, theirs in zip(first, second, strict=True):
        if (common := _common_runs(ours, theirs)) is None:
            return None
        in_first.append(common[0])
        in_second.append(common[1])
    return tuple(in_first), tuple(in_second)


@lru_cache(maxsize=16384)
def _common_runs(first: Runs, second: Runs) -> tuple[Runs, Runs] | None:
    """Cached by dim, since the shards of a grid of ranks have few distinct runs in each."""
    common, here, there = np.intersect1d(_expand(first), _expand(second), True, return_indices=True)
    return (_compress(here), _compress(there)) if len(common) else None


@lru_cache(maxsize=65536)
def axis_owners(shape: Shape, dist: DistAttr, axis: str) -> object:
    """A token that is equal for two layouts exactly when `axis` deals out the same elements in both.

    `Shard(0)` and `Shard(0, inner=2)` of 8 rows on 2 ranks differ in text but not here.
    """
    shard = dist[axis]
    if not isinstance(shard, Shard):
        return shard
    size = _factor_size(shape, shard)
    if isinstance(shape[shard.dim], SymbolicSize):
        cutters = [a for a, s in dist.shards if s == shard]
        counts = tuple(dist.mesh.size(a) for a in cutters[: cutters.index(axis) + 1])
        if size % math.prod(counts) == 0:
            return shard.dim, size // math.prod(counts) * shard.inner, counts[-1]
        return shard, counts
    position, length = np.arange(size), np.full(size, size)
    for cutter in (a for a, s in dist.shards if s == shard):
        step = -(-length // dist.mesh.size(cutter))
        owner = position // step
        if cutter == axis:
            break
        position, length = position - owner * step, np.minimum(step, length - owner * step)
    along_dim = np.tile(np.repeat(owner.astype(np.int32), shard.inner), shard.outer)
    return shard.dim, hashlib.blake2b(along_dim.tobytes(), digest_size=16).digest()


def equivalent(shape: Shape, first: DistAttr, second: DistAttr) -> bool:
    """Whether every rank's local tensor is the same under both layouts."""
    return first == second or (
        first.mesh == second.mesh
        and all(axis_owners(shape, first, a) == axis_owners(shape, second, a) for a in first.mesh.dim_names)
    )


@lru_cache(maxsize=16384)
def already_holds(shape: Shape, src: DistAttr, dst: DistAttr) -> bool:
    """Whether each rank of `dst` has under `src` the very tensor that `dst` asks of it."""
    if src.mesh == dst.mesh:
        return equivalent(shape, src, dst)
    if src.partial_axes or dst.partial_axes:
        return False
    held = _cuts_to if sizes_in(shape) else held_box
    return all(rank in src.mesh and held(shape, src, rank) == held(shape, dst, rank) for rank in dst.mesh.ranks)


def _cuts_to(_shape: Shape, dist: DistAttr, rank: int) -> list[tuple[Shard, int, int]]:
    return [(shard, dist.mesh.size(axis), dist.mesh.index(rank, axis)) for axis, shard in dist.shards]


@dataclass(frozen=True, slots=True)
class Cut:
    """A local tensor of `shape` seen as `[lead, size, trail]`, where a further shard chunks `size`."""

    shape: Shape
    dim: int
    lead: int
    size: int
    trail: int

    holds_sizes: ClassVar[bool] = True

    @classmethod
    def of(cls, shape: Shape, dist: DistAttr, rank: int, shard: Shard) -> Cut:
        """How `shard`, applied last, would cut what `rank` holds under `dist`."""
        local = local_shape(shape, dist, rank)
        outer, size, inner = shard.outer, _factor_size(shape, shard), shard.inner
        for other, length in _held_lengths(shape, dist, rank).items():
            whole = _factor_size(shape, other)
            if other == shard:
                size = length
            elif other.dim == shard.dim and shard.outer % (other.outer * whole) == 0:
                outer = outer // whole * length
            elif other.dim == shard.dim:
                inner = inner // whole * length
        lead, trail = math.prod(local[: shard.dim]) * outer, inner * math.prod(local[shard.dim + 1 :])
        return cls(local, shard.dim, lead, size, trail)

    def piece_shape(self, count: int, index: int) -> Shape:
        """The shape of shard `index` of `count`."""
        start, stop = chunk(self.size, count, index)
        length = self.shape[self.dim] // max(self.size, 1) * (stop - start)
        return (*self.shape[: self.dim], length, *self.shape[self.dim + 1 :])

    def padded_numel(self, count: int) -> int:
        """The element count of the largest of `count` shards."""
        return self.lead * -(-self.size // count) * self.trail

    @staticmethod
    def total(cuts: Iterable[Cut], count: int) -> int:
        """The room that one rank's shards of several tensors need, side by side."""
        return sum(cut.padded_numel(count) for cut in cuts)

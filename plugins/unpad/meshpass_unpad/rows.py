"""Where the rows lie in a tensor. Those of `[batch, heads, length, width]` are numbered by dims 0 and 2."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from meshpass.plugin import Builder, DistAttr, Placement, Shape, Shard, Value, typical

Dims = Sequence[Sequence[tuple[str | None, int]]]
"""The factors of each dim, as a `Rule` has them."""


class Part(NamedTuple):
    """The middle factor of a dim that is seen as `[outer, size, inner]`."""

    dim: int
    outer: int
    size: int
    inner: int


Rows = tuple[Part, ...]
"""The factors that number the rows, from the slowest to the fastest."""


def rows_along(shape: Shape, dims: Iterable[int]) -> Rows:
    """The rows that these whole dims number."""
    return tuple(Part(dim, 1, shape[dim], 1) for dim in dims if shape[dim] != 1)


def count_of(rows: Rows) -> int:
    """How many there are."""
    return math.prod(part.size for part in rows)


def pieces_in(rows: Rows, source: Dims, target: Dims) -> list[Part | None] | None:
    """Where another tensor of the same op has each factor of the rows. None if the op does not treat them alone."""
    places = {name: (dim, start, stop) for dim, factors in enumerate(target) for name, start, stop in _spans(factors)}
    found: list[Part | None] = []
    for part in rows:
        for name, start, stop in _spans(source[part.dim]):
            low, high = max(start, part.outer, key=typical), min(stop, part.outer * part.size, key=typical)
            if typical(low) >= typical(high):
                continue
            if name is None or any(a % b != 0 for a, b in ((low, start), (high, low), (stop, high))):
                return None
            if name not in places:
                found.append(None)
                continue
            dim, before, _ = places[name]
            outer, size = before * (low // start), high // low
            found.append(Part(dim, outer, size, math.prod(n for _, n in target[dim]) // (outer * size)))
    return found


def carried(rows: Rows, source: Dims, target: Dims) -> Rows | None:
    """The same rows in another tensor of the op, if it has all their factors."""
    joined: list[Part] = []
    for piece in pieces_in(rows, source, target) or [None]:
        if piece is None:
            return None
        if joined and (last := joined[-1]).dim == piece.dim and last.outer * last.size == piece.outer:
            joined[-1] = Part(last.dim, last.outer, last.size * piece.size, piece.inner)
        else:
            joined.append(piece)
    return tuple(joined)


def _spans(factors: Sequence[tuple[str | None, int]]) -> Iterator[tuple[str | None, int, int]]:
    start = 1
    for name, size in factors:
        yield name, start, start * size
        start *= size


def flat_shards(rows: Rows, laid: DistAttr) -> dict[str, Placement] | None:
    """How the rows are split, once they are one dim. None if a split cuts across their factors."""
    shards: dict[str, Placement] = {}
    for axis, shard in laid.shards:
        for number, part in enumerate(rows):
            is_apart = shard.outer % (part.outer * part.size) == 0 or shard.inner % (part.inner * part.size) == 0
            if shard.dim != part.dim or is_apart:
                continue
            if shard.outer % part.outer != 0 or shard.inner % part.inner != 0:
                return None
            before, after = count_of(rows[:number]), count_of(rows[number + 1 :])
            shards[axis] = Shard(0, before * (shard.outer // part.outer), after * (shard.inner // part.inner))
    return shards


class Form:
    """A shape with the factors of its rows as dims of their own. With a `count`, the fastest has all rows, packed."""

    def __init__(self, shape: Shape, rows: Rows, count: int | None = None) -> None:
        sizes = [part.size for part in rows] if count is None else [*[1] * (len(rows) - 1), count]
        factors: list[tuple[int, int, int | None]] = []
        for dim, size in enumerate(shape):
            done, own = 1, sorted((part for part in rows if part.dim == dim), key=lambda part: typical(part.outer))
            for part in own:
                factors += [(dim, part.outer // done, None)] * (part.outer != done)
                factors.append((dim, sizes[rows.index(part)], rows.index(part)))
                done = part.outer * part.size
            factors += [(dim, size // done, None)] * (size != done or not own)
        self._order = sorted(range(len(factors)), key=lambda i: len(rows) if (n := factors[i][2]) is None else n)
        self._factored = tuple(size for _, size, _ in factors)
        self.shape = tuple(math.prod(n for dim, n, _ in factors if dim == own) for own in range(len(shape)))
        self.flat = (math.prod(sizes), *(self._factored[i] for i in self._order[len(rows) :]))

    def flatten(self, builder: Builder, value: Value) -> Value:
        """The rows along dim 0."""
        return builder.reshape(_permuted(builder, value, self._factored, self._order), self.flat)

    def restore(self, builder: Builder, flat: Value) -> Value:
        """The reverse."""
        back = [self._order.index(i) for i in range(len(self._order))]
        moved = _permuted(builder, flat, tuple(self._factored[i] for i in self._order), back)
        return builder.reshape(moved, self.shape)


def _permuted(builder: Builder, value: Value, shape: Shape, order: list[int]) -> Value:
    if order == sorted(order):
        return value
    permuted = tuple(shape[i] for i in order)
    return builder.ragged_call(torch.ops.aten.permute.default, [permuted], builder.reshape(value, shape), order).result

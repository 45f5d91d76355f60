"""Ranks arranged along named axes."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from meshpass.errors import LayoutError, suggest


class ProcessMesh:
    """An immutable grid of ranks, as in `ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])`.

    Ids may come in any order. The shards of a tensor follow position in the grid, not rank number.
    """

    __slots__ = ("_coordinates", "_grid", "_hash", "dim_names", "ranks", "shape")

    def __init__(self, ids: Any, dim_names: Sequence[str] | None = None) -> None:
        try:
            grid = np.array(ids)
        except ValueError:
            raise LayoutError(f"The mesh {ids!r} is ragged.\n  Give its rows one length.") from None
        if grid.ndim == 0 or grid.size == 0 or grid.dtype.kind not in "iu" or grid.min() < 0:
            raise LayoutError(f"The mesh {ids!r} is not a grid of ranks.\n  Use nested lists of ints from 0.")
        names = [dim_names] if isinstance(dim_names, str) else dim_names
        self.dim_names: tuple[str, ...] = tuple(names or (f"d{i}" for i in range(grid.ndim)))
        self.shape: tuple[int, ...] = grid.shape
        self.ranks: tuple[int, ...] = tuple(grid.flatten().tolist())
        if not len(set(self.dim_names)) == len(self.dim_names) == grid.ndim:
            raise LayoutError(
                f"A mesh of shape {self.shape} is given the names {list(self.dim_names)}.\n"
                "  Give each axis one name of its own."
            )
        if len(set(self.ranks)) != len(self.ranks):
            raise LayoutError(f"The mesh {grid.tolist()} repeats a rank.\n  List each rank once.")
        self._grid = grid
        self._coordinates = dict(zip(self.ranks, np.ndindex(*self.shape), strict=True))
        self._hash = hash((self.ranks, self.shape, self.dim_names))

    @classmethod
    def of(cls, **sizes: int) -> ProcessMesh:
        """The mesh over ranks 0, 1, ... with these axis sizes, outermost first."""
        shape = tuple(sizes.values())
        return cls(np.arange(math.prod(shape)).reshape(shape), list(sizes))

    @classmethod
    def parse(cls, text: str) -> ProcessMesh:
        """Read what `repr` writes."""
        try:
            ids, names = ast.literal_eval(text.strip().removeprefix("ProcessMesh"))
        except (SyntaxError, TypeError, ValueError):
            raise LayoutError(f"{text!r} is not a mesh.\n  Write ProcessMesh([0, 1], ['dp']).") from None
        return cls(ids, names)

    @property
    def ids(self) -> list[Any]:
        """The ranks as nested lists."""
        return list(self._grid.tolist())

    def axis_index(self, axis: str) -> int:
        """The position of `axis` among the names."""
        if axis not in self.dim_names:
            raise LayoutError(f"The mesh {self} has no axis {axis!r}.\n  {suggest(axis, self.dim_names)}")
        return self.dim_names.index(axis)

    def size(self, axis: str) -> int:
        """The length of `axis`; 1 if the mesh lacks it."""
        return self.shape[self.dim_names.index(axis)] if axis in self.dim_names else 1

    def index(self, rank: int, axis: str) -> int:
        """Where `rank` lies along `axis`; 0 if the mesh lacks the axis."""
        return self._coordinates[rank][self.dim_names.index(axis)] if axis in self.dim_names else 0

    def group(self, rank: int, axes: Iterable[str]) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, in mesh order."""
        free = set(axes)
        at = zip(self.dim_names, self._coordinates[rank], strict=True)
        return tuple(self._grid[tuple(slice(None) if a in free else i for a, i in at)].flatten().tolist())

    def groups(self, axes: Iterable[str]) -> list[tuple[int, ...]]:
        """Every group along `axes`."""
        free = sorted(self.axis_index(axis) for axis in axes)
        moved = np.moveaxis(self._grid, free, range(-len(free), 0))
        return [tuple(row) for row in moved.reshape(-1, math.prod(self.shape[i] for i in free)).tolist()]

    def select(self, axis: str, indices: int | Sequence[int]) -> ProcessMesh:
        """The sub-mesh at these positions of `axis`, which it keeps, even at length 1."""
        chosen = [indices] if isinstance(indices, int) else list(indices)
        if not all(-self.size(axis) <= index < self.size(axis) for index in chosen):
            raise LayoutError(f"The mesh {self} has no position {indices} along {axis!r}.")
        return ProcessMesh(self._grid.take(chosen, self.axis_index(axis)), self.dim_names)

    def narrowed_axes(self, part: ProcessMesh) -> tuple[str, ...] | None:
        """The axes along which `part` takes only some positions, or None if it is no such sub-mesh.

        Along every other axis, each of its ranks keeps its position, under the same axis name.
        """
        return _narrowed_axes(self, part)

    def __contains__(self, rank: object) -> bool:
        return rank in self._coordinates

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, ProcessMesh)
            and (self._hash, self.shape, self.dim_names) == (other._hash, other.shape, other.dim_names)
            and self.ranks == other.ranks
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessMesh, (self.ids, self.dim_names)

    def __repr__(self) -> str:
        return f"ProcessMesh({self.ids}, {list(self.dim_names)})"

    def __str__(self) -> str:
        axes = " x ".join(f"{name}{size}" for name, size in zip(self.dim_names, self.shape, strict=True))
        first, count = self.ranks[0], len(self.ranks)
        if count > 2 and self.ranks == tuple(range(first, first + count)):
            return f"{axes} [{first}..{first + count - 1}]"
        return f"{axes} {list(self.ranks)}"


@lru_cache(maxsize=4096)
def _narrowed_axes(whole: ProcessMesh, part: ProcessMesh) -> tuple[str, ...] | None:
    if not all(rank in whole for rank in part.ranks):
        return None
    taken = {axis: len({whole.index(rank, axis) for rank in part.ranks}) for axis in whole.dim_names}
    if math.prod(taken.values()) != len(part.ranks):
        return None
    narrowed = tuple(axis for axis, count in taken.items() if count < whole.size(axis))
    kept = [axis for axis in whole.dim_names if axis not in narrowed]
    aligned = all(whole.index(rank, axis) == part.index(rank, axis) for rank in part.ranks for axis in kept)
    return narrowed if aligned else None

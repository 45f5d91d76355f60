"""How a tensor lies along one mesh axis."""

from __future__ import annotations

import re
from dataclasses import dataclass

from meshpass.errors import LayoutError, suggest
from meshpass.layout.symbolic import typical

REDUCTIONS = ("sum", "max", "min", "avg")


@dataclass(frozen=True, slots=True, repr=False)
class Replicate:
    """Every rank along the axis holds the same elements."""

    def __repr__(self) -> str:
        return "Replicate()"


@dataclass(frozen=True, slots=True, repr=False)
class Shard:
    """Each rank holds a shard: `dim` is seen as `[outer, n, inner]` and `n` is cut as `torch.chunk` does.

    `outer=3` splits each third of a fused QKV weight; `inner=head_size` keeps heads whole.
    """

    dim: int
    outer: int = 1
    inner: int = 1

    def __post_init__(self) -> None:
        factors = typical((self.outer, self.inner))
        if not all(type(n) is int for n in (self.dim, *factors)) or min(factors) < 1:
            raise LayoutError(f"{self} is malformed.\n  Give an int dim, and outer and inner of at least 1.")

    def disjoint_from(self, other: Shard, shape: tuple[int, ...]) -> bool:
        """Whether the two cut factors that have nothing in common, so that their order is immaterial."""
        if self.dim != other.dim:
            return True
        size = shape[self.dim]
        return other.outer % (size // self.inner) == 0 or self.outer % (size // other.inner) == 0

    def __repr__(self) -> str:
        outer = f", outer={self.outer}" if self.outer != 1 else ""
        inner = f", inner={self.inner}" if self.inner != 1 else ""
        return f"Shard({self.dim}{outer}{inner})"


@dataclass(frozen=True, slots=True, repr=False)
class Partial:
    """Each rank holds a term; the tensor is their "sum", "max", "min" or "avg"."""

    op: str = "sum"

    def __post_init__(self) -> None:
        if self.op not in REDUCTIONS:
            raise LayoutError(f"Partial has no reduction {self.op!r}.\n  {suggest(str(self.op), REDUCTIONS)}")

    def __repr__(self) -> str:
        return f"Partial({self.op})"


@dataclass(frozen=True, slots=True, repr=False)
class PerRank(Partial):
    """Inside a per-rank region: each rank holds a tensor of its own, and nothing combines them."""

    op: str = "none"

    def __post_init__(self) -> None:
        pass

    def __repr__(self) -> str:
        return "PerRank()"


Placement = Replicate | Shard | Partial

_SHARD = re.compile(r"Shard\((?:dim=)?(-?\d+)(?:,outer=(\d+))?(?:,inner=(\d+))?\)")
_PARTIAL = re.compile(r"Partial(?:\((?:op=)?['\"]?(\w*)['\"]?\))?")


def parse_placement(text: str) -> Placement:
    """Read what `repr` writes, such as `Shard(0, outer=3)`, `Replicate()` or `Partial(max)`."""
    compact = "".join(text.split())
    if compact in ("Replicate", "Replicate()"):
        return Replicate()
    if shard := _SHARD.fullmatch(compact):
        return Shard(*(int(number or 1) for number in shard.groups()))
    if partial := _PARTIAL.fullmatch(compact):
        return Partial(partial[1] or "sum")
    raise LayoutError(f"{text!r} is not a placement.\n  Write Replicate(), Partial(sum) or Shard(0, outer=1, inner=1).")

"""Which batches a compiled step takes, and how each is cut into micro-batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from meshpass.layout import Shape, chunk
from meshpass.layout.symbolic import SymbolicSize, Symbols, Values, at, sizes_in, typical

MICRO = "micro"


class StepSizes(NamedTuple):
    """One batch on one rank: for each segment the samples of its micro-batches, and for each such count the symbols."""

    samples: int
    cuts: tuple[tuple[int, ...], ...]
    values: dict[int, Values]


@dataclass
class BatchForm:
    """The shapes that a step was compiled for.

    Attributes:
        data_ranks: how many ranks each micro-batch is split over.
        in_any_order: the micro-batches add up exactly, so it does not matter which samples make up each.
        fewest: if the shapes are those of a rank's own share, the samples of the smallest share.
        is_as_joined: a share was captured as if it had several samples.
        can_be_dealt: the result is the same for the samples in any order.
        compiled_for: the samples of the batch at hand.
    """

    shapes: Sequence[Shape]
    per_sample: Sequence[bool]
    accumulate_steps: int
    data_ranks: int
    symbols: Symbols
    fewest: int | None = None
    in_any_order: bool = True
    compiled_for: int = 0
    is_as_joined: bool = True
    can_be_dealt: bool = False

    @property
    def samples(self) -> Any:
        """The size of the batch."""
        return next(shape[0] for shape, rows in zip(self.shapes, self.per_sample, strict=True) if rows)

    @property
    def is_symbolic(self) -> bool:
        """Whether it fits more than one shape."""
        return bool(sizes_in(list(self.shapes)))

    def runs(self) -> list[tuple[Any, int]]:
        """For each segment, the size and the number of its micro-batches."""
        cuts = self._cuts(self.compiled_for, self.fewest)
        if isinstance(self.samples, SymbolicSize):
            return [(self.symbols.new(MICRO, cuts[0]) if len(cuts) > 1 else self.samples, len(cuts))]
        return [(size, len(list(run))) for size, run in groupby(cuts)]

    def _cuts(self, samples: int, fewest: int | None) -> list[int]:
        count = self.accumulate_steps
        if fewest is None and not (self.in_any_order and isinstance(self.samples, SymbolicSize)):
            return [stop - start for start, stop in (chunk(samples, count, i) for i in range(count)) if stop > start]
        # As even as can be, so that their number stays the same and every rank has a sample in each.
        rounds, rest = divmod(samples, self.data_ranks)
        count = max(min(count, rounds if fewest is None else fewest), 1)
        cuts = [(rounds // count + (i < rounds % count)) * self.data_ranks for i in range(count)]
        return [cuts[0] + rest, *cuts[1:]]

    def sizes_for(self, shapes: Sequence[Shape], rank: int, fewest: int | None = None) -> StepSizes | None:
        """The sizes of a step on a batch of these shapes, or None if the programs do not hold for it."""
        given: dict[str, int] = {}
        for ours, theirs in zip(self.shapes, shapes, strict=True):
            given |= {repr(size): n for size, n in zip(ours, theirs, strict=True) if type(size) is not int}
        if at(list(self.shapes), given) != list(shapes) or 0 in given.values():
            return None
        samples, counts = at(self.samples, given), [count for _, count in self.runs()]
        cuts = self._cuts(samples, fewest)
        if len(cuts) != sum(counts):
            return None
        values: dict[int, Values] = {m: self.symbols.on_rank({**given, MICRO: m}, rank) for m in set(cuts)}
        # The model's Python was run as on the joined batch, so a share of one sample is no special case.
        is_padded = fewest and self.is_as_joined
        as_joined = [self.samples.formula.name, MICRO] if is_padded and self.samples != typical(self.samples) else []
        if not all(self.symbols.hold({**one, **{n: max(one[n], 2) for n in as_joined}}) for one in values.values()):
            return None
        parts = (cuts[: counts[0]], cuts[counts[0] :])
        return StepSizes(samples, tuple(tuple(part) for part in parts if part), values)

"""Sets of rows that follow from the batch alone. They are compared by how they are made, and computed only if used."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch

from meshpass.plugin import Builder, Shape, Value

aten = torch.ops.aten

HIDDEN = -1e4
"""A score that has this added gets a weight of exactly zero beside one that has less than half of it added."""


class Mask(NamedTuple):
    """One of the masks of a softmax. A boolean `value` hides where it equals `hides`; any other is added."""

    value: Value
    hides: bool = False
    is_finite: bool = True


@dataclass(frozen=True, eq=False)
class Term:
    """A set of rows, as a boolean for each.

    Attributes:
        sources: the values that it is read from, each with the number that marks a dead row there.
        covers: the terms that it is known to include.
        is_keys: it has the rows that attention may look at.
    """

    number: int
    build: Callable[[Maker], Value]
    sources: tuple[tuple[Value, float], ...]
    covers: frozenset[Term]
    is_keys: bool


Live = frozenset[Term]
"""The union of its terms."""


def union(*sets: Live) -> Live:
    """Without the terms that others cover."""
    terms = frozenset[Term]().union(*sets)
    return terms.difference(*(term.covers for term in terms))


def in_order(live: Iterable[Term]) -> list[Term]:
    """The same on every rank."""
    return sorted(live, key=lambda term: term.number)


class Maker:
    """Computes sets at one place of a program. `fetch` makes a value of the batch available there."""

    def __init__(self, builder: Builder, fetch: Callable[[Value], Value], made: dict[Hashable, Value]) -> None:
        self.builder, self.fetch, self._made = builder, fetch, made

    def call(self, target: Any, *args: Any) -> Value:
        """As `Builder.call`."""
        return self.builder.call(target, *args)

    def of(self, live: Live, shape: Shape | None = None) -> Value:
        """Flat, or in this shape."""
        for term in (term for term in in_order(live) if term not in self._made):
            made = term.build(self)
            self._made[term] = self.builder.reshape(made, (made.numel,))
        if live not in self._made:
            masks = (self._made[term] for term in in_order(live))
            self._made[live] = reduce(lambda a, b: self.call(aten.logical_or.default, a, b), masks)
        return self._made[live] if shape is None else self.builder.reshape(self._made[live], shape)


class Sets:
    """Gives the same term for the same recipe."""

    def __init__(self) -> None:
        self._terms: dict[Hashable, Term] = {}
        self._closed: dict[Term, set[tuple[Mask, ...]]] = {}

    def _term(
        self,
        key: Hashable,
        build: Callable[[Maker], Value],
        sources: Iterable[tuple[Value, float]] = (),
        within: Live = frozenset(),
        covers: Live = frozenset(),
        is_keys: bool = False,
    ) -> Live:
        if key not in self._terms:
            inherited = (source for term in in_order(within) for source in term.sources)
            is_keys = is_keys or any(term.is_keys for term in within)
            self._terms[key] = Term(len(self._terms), build, (*sources, *inherited), covers, is_keys)
        return frozenset([self._terms[key]])

    def everything(self, count: int) -> Live:
        """All of `count` rows."""
        return self._term(("all", count), lambda maker: maker.builder.full((count,), True, torch.bool))

    def unlike(self, value: Value, number: float) -> Live:
        """Where `value` is not `number`."""

        def build(maker: Maker) -> Value:
            return maker.call(aten.ne.Scalar, maker.fetch(value), number)

        return self._term(("unlike", value, number), build, [(value, number)])

    def both(self, first: Live, second: Live) -> Live:
        """The intersection."""

        def build(maker: Maker) -> Value:
            return maker.call(aten.logical_and.default, maker.of(first), maker.of(second))

        return self._term(("both", first, second), build, within=first | second)

    def reordered(self, live: Live, sizes: Shape, order: tuple[int, ...]) -> Live:
        """The same rows, with their factors in another order."""

        def build(maker: Maker) -> Value:
            return maker.call(aten.permute.default, maker.of(live, sizes), order)

        return self._term(("reordered", live, sizes, order), build, within=live)

    def padded(self, live: Live, sizes: Shape, dim: int, before: int, after: int) -> Live:
        """The rows of a slice, among those that it was cut from."""

        def build(maker: Maker) -> Value:
            def dead(count: int) -> list[Value]:
                return (
                    [maker.builder.full((*sizes[:dim], count, *sizes[dim + 1 :]), False, torch.bool)]
                    if count != 0
                    else []
                )

            return maker.call(aten.cat.default, [*dead(before), maker.of(live, sizes), *dead(after)], dim)

        return self._term(("padded", live, sizes, dim, before, after), build, within=live)

    def picked(self, index: Value, length: int) -> Live:
        """The positions of each sample that an index names."""

        def build(maker: Maker) -> Value:
            flat = maker.builder.reshape(maker.fetch(index), (index.shape[0], index.numel // index.shape[0]))
            none = maker.builder.full((index.shape[0], length), False, torch.bool)
            return maker.call(aten.scatter.value, none, 1, flat, True)

        return self._term(("picked", index, length), build)

    def up_to(self, live: Live, samples: int, length: int, masks: tuple[Mask, ...] = ()) -> Live:
        """The rows of each sample up to its last live one, which is what causal attention looks at.

        If `masks` turn out not to make it causal, all rows.
        """
        if len(live) == 1 and masks in self._closed.get(next(iter(live)), ()):
            return live

        def build(maker: Maker) -> Value:
            positions = maker.call(aten.add.Tensor, maker.call(aten.arange.default, length), 1)
            ends = maker.call(aten.mul.Tensor, maker.of(live, (samples, length)), positions)
            found = maker.call(aten.le.Tensor, positions, maker.call(aten.amax.default, ends, [1], True))
            if not masks:
                return found
            is_later = maker.call(aten.gt.Tensor, positions, maker.builder.reshape(positions, (length, 1)))
            ahead = maker.call(aten.logical_and.default, _allowed_by(maker, masks, HIDDEN), is_later)
            has_others = maker.call(aten.logical_or.default, ahead, _blind(maker, masks))
            return maker.call(aten.logical_or.default, found, maker.call(aten.any.default, has_others))

        covers = live.union(*(term.covers for term in live))
        (made,) = self._term(("up to", live, length, masks), build, within=live, covers=covers, is_keys=True)
        # It has either all rows or a prefix of each sample, so it also serves the masks that those before it served.
        self._closed[made] = {masks}.union(*(self._closed.get(term, ()) for term in live))
        return frozenset([made])

    def attended(self, masks: tuple[Mask, ...], samples: int, length: int) -> Live:
        """The keys that some query may look at."""

        def build(maker: Maker) -> Value:
            keys = maker.call(aten.any.dims, _allowed_by(maker, masks, HIDDEN), [1, 2])
            if any(mask.is_finite for mask in masks):
                keys = maker.call(
                    aten.logical_or.default, keys, maker.call(aten.any.dims, _blind(maker, masks), [1, 2])
                )
            return maker.call(aten.expand.default, keys, (samples, length))

        sources = [(mask.value, 0) for mask in masks]
        return self._term(("attended", masks, samples, length), build, sources, is_keys=True)


def _blind(maker: Maker, masks: tuple[Mask, ...]) -> Value:
    """The queries from which every key is hidden. If a finite number hides them, such a query looks at them all."""
    return maker.call(
        aten.logical_not.default, maker.call(aten.any.dim, _allowed_by(maker, masks, HIDDEN / 2), 3, True)
    )


def _allowed_by(maker: Maker, masks: tuple[Mask, ...], threshold: float) -> Value:
    each = (_allowed(maker, mask, threshold) for mask in masks)
    found = reduce(lambda a, b: maker.call(aten.logical_and.default, a, b), each)
    return maker.builder.reshape(found, (*[1] * (4 - len(found.shape)), *found.shape))


def _allowed(maker: Maker, mask: Mask, threshold: float) -> Value:
    value = maker.fetch(mask.value)
    if value.dtype is not torch.bool:
        return maker.call(aten.logical_not.default, maker.call(aten.le.Scalar, value, threshold))
    return maker.call(aten.logical_not.default, value) if mask.hides else value

"""Training steps like the last one, which a vote checks in place of an exchange between the hosts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from meshpass._torch import foreach_copy
from meshpass.capture import Batch
from meshpass.capture.placeholders import values_of
from meshpass.capture.sizes import FROM_DATA
from meshpass.codegen import Runtime
from meshpass.distributed.consistency import digest
from meshpass.engine.feed import Feed
from meshpass.engine.running import RunningPlan
from meshpass.errors import MeshpassError
from meshpass.ir.kinds import COMMUNICATION
from meshpass.ir.signature import mutated_by
from meshpass.layout.symbolic import RAGGED, names_in, sizes_in
from meshpass.state.model_view import ModelView
from meshpass.state.store import Store

_DIGEST_RANGE = 2**44
"""Sums over half a million ranks still fit in 64 bits."""


class _Traits(NamedTuple):
    """Of one rank's program.

    Attributes:
        is_repeatable: what it sends does not depend on the values in the batch, and it runs no island.
        is_sized: what it sends depends on the batch's shapes.
        written: the states that it changes whether or not there is an update.
    """

    is_repeatable: bool
    is_sized: bool
    written: list[str]


class _Step(NamedTuple):
    running: RunningPlan
    feed: Feed
    batch: Batch
    local: bool


def _traits_of(running: RunningPlan) -> _Traits:
    symbols, written = set[str](), set[str]()
    for program in running.programs:
        for op in program.find(*COMMUNICATION):
            names = names_in(sizes_in([value.shape for value in (*op.operands, *op.results)]))
            # An exchange sends as many rows as counts say that all its members have.
            symbols |= {name for name in names if op.kind != "exchange" or not name.startswith(RAGGED)}
        updated = program.downstream([value for op in program.find("update") for value in op.results])
        written |= {op["state"].name for op in program.find("write_state") if op["value"] not in updated}
        written |= {value.name for op in program.ops for value in mutated_by(op)}
    follows_data = any(name.startswith((RAGGED, FROM_DATA)) for name in symbols)
    return _Traits(not follows_data and not running.checks.islands, bool(symbols), sorted(written))


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        foreach_copy(targets, sources)


class Steady:
    """One Engine's side of a `Streak`."""

    def __init__(self, store: Store, view: ModelView, runtime: Runtime) -> None:
        self._store, self._view, self._runtime, self._world = store, view, runtime, store.shards.world
        self._traits: WeakKeyDictionary[RunningPlan, _Traits] = WeakKeyDictionary()
        self._last: _Step | None = None
        self._world.streak.forget()
        self._copies: tuple[object, list[torch.Tensor]] = None, []

    def _traits_for(self, running: RunningPlan) -> _Traits:
        if running not in self._traits:
            self._traits[running] = _traits_of(running)
        return self._traits[running]

    def can_repeat(self, running: RunningPlan) -> bool:
        """Whether this plan's collectives meet those of ranks that have another batch."""
        return self._world.size > 1 and self._traits_for(running).is_repeatable

    def note_calm(self, running: RunningPlan, batch: Batch, local: bool) -> None:
        """The hosts have agreed on a step that every rank can repeat."""
        self._last = _Step(running, running.feed, batch, local)
        self._world.streak.note_calm(self._stand_in)

    def can_go_along(self, running: RunningPlan, batch: Batch, local: bool, may_switch: bool) -> bool:
        """Whether the step communicates just as the last did. With `may_switch` it may have another plan."""
        if (last := self._last) is None or not self._world.streak.is_kept_by(self._stand_in) or local != last.local:
            return False
        if running is not last.running and not (may_switch and running.crossing == last.running.crossing):
            return False
        return not self._traits_for(running).is_sized or batch.shapes == last.batch.shapes

    def go_along(self, step: tuple[RunningPlan, Batch, bool], common: object, own: object, leaders: list[int]) -> None:
        """Start the vote: `common` must be the same on all ranks, and `own` on those with one leader."""
        (running, batch, local), rank, size = step, self._world.rank, self._world.size
        self._last, leader = _Step(running, running.feed, batch, local), leaders[rank]
        # Each group's first rank takes away what the others add.
        weights = 1 - size if rank == 0 else 1, 1 - leaders.count(rank) if rank == leader else 1
        imbalances = weights[0] * (digest(common) % _DIGEST_RANGE), weights[1] * (digest(leader, own) % _DIGEST_RANGE)
        self._world.streak.go_along(size, imbalances, batch.size if rank == leader else 0)

    @contextmanager
    def undone_unless(self, running: RunningPlan, agreement: Callable[[], bool]) -> Iterator[None]:
        """Run a step inside. Without `agreement()` it makes no update, and its buffers are put back."""
        store = self._store
        written = [store.tensors[name] for name in self._traits_for(running).written if name in store.tensors]
        if self._copies[0] != (key := (self._traits_for(running).written, store.generation)):
            self._copies = key, [torch.empty_like(tensor) for tensor in written]
        _copy(self._copies[1], written)
        self._runtime.agreement = agreement
        try:
            yield
        finally:
            self._runtime.agreement = None
        if not agreement():
            _copy(written, self._copies[1])

    def _stand_in(self) -> None:
        """Repeat the last step for the sake of its collectives, and leave no trace."""
        assert self._last is not None
        (running, feed, batch, local), edited = self._last, None
        with suppress(MeshpassError):  # The call that follows raises it, on every rank.
            edited = self._view.edited()
        tensors = [values_of(self._store.subject.tensors[name].tensor).detach() for name in edited or ()]
        edits, wanted_feed, running.feed = [tensor.clone() for tensor in tensors], running.feed, feed
        with (
            torch.inference_mode(False),
            torch.autocast(self._world.device.type, enabled=False),
            self.undone_unless(running, lambda: False),
        ):
            running.run(batch, local, self._store)
        running.feed = wanted_feed
        _copy(tensors, edits)
        if edited is not None:
            self._view.note_unedited(but=edited)

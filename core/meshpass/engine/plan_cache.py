"""The plans that a rank has, and the one of them that all ranks agree on for a batch."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from meshpass.capture import Batch, Capturer, Task
from meshpass.compiler import Request
from meshpass.compiler.lending import Caller
from meshpass.distributed import Communicator
from meshpass.distributed.consistency import all_or_none, all_or_none_slowly
from meshpass.engine.plan_maker import PlanMaker
from meshpass.engine.running import RunningPlan
from meshpass.layout import Shape


class Wanted(NamedTuple):
    """A step. With `fewest`, the batch is this rank's own share, as in `Request`."""

    batch: Batch
    task: Task
    trainable: tuple[str, ...]
    fewest: int | None
    averages: bool
    caller: Caller | None = None

    @property
    def key(self) -> tuple[Hashable, Caller | None]:
        """Equal for steps that differ only in their sizes and in Python state."""
        kind = self.batch.signature(sizes=False), self.task, self.trainable, self.fewest is None, self.averages
        return kind, self.caller


class PlanCache(OrderedDict[RunningPlan, Hashable]):
    """Plans with their keys, the last used last."""

    def __init__(self, world: Communicator, capturer: Capturer, maker: PlanMaker) -> None:
        super().__init__()
        self._world, self._capturer, self._maker = world, capturer, maker

    def fitting(self, wanted: Wanted) -> Iterator[RunningPlan]:
        """The plans for these shapes and constants, and for the Python state as it is, the last used first."""
        key, shapes, paths = wanted.key, wanted.batch.shapes, self._capturer.paths
        self._capturer.see(wanted.batch)
        for running, known in reversed(self.items()):
            fits = known == key and paths.lead_to(running.checks.recording) and running.take(shapes, wanted.fewest)
            if fits and all(guards.hold() for guards in running.guards):
                yield running

    def agreed(
        self,
        wanted: Wanted,
        seen: list[tuple[Shape, ...]],
        leaders: Sequence[int],
        request: Callable[[], Request],
        is_slow: bool,
    ) -> tuple[RunningPlan, bool]:
        """A plan that all ranks with this batch have, or else a new one, and whether it is new. Collective.

        `seen` has the shapes of every rank's batch, and `leaders` for each rank the first with the same one.
        """
        world, maker, key, batch = self._world, self._maker, wanted.key[0], wanted.batch
        maker.note(key, seen)
        own = all_or_none(world, lambda: {one.digest: one for one in reversed([*self.fitting(wanted)])})
        is_peer = [leader == leaders[world.rank] for leader in leaders]
        peers = list(compress(world.gather_objects(list(own)), is_peer))
        common = [own[one] for one in reversed(peers[0]) if all(one in theirs for theirs in peers)]
        if all(world.gather_objects(bool(common))):
            return common[0], False

        def for_share() -> Request:
            # The model is captured as for the joined batch, which has several samples.
            is_padded = wanted.fewest is not None and batch.has_only_samples and wanted.caller is None
            return replace(
                request(),
                batch=batch.resized(max(batch.size, 2)) if is_padded else batch,
                fewest=wanted.fewest,
                averages=wanted.averages,
                caller=wanted.caller,
            )

        together = all_or_none_slowly if is_slow else all_or_none
        first = together(world, lambda: common[0] if common else maker.make(key, for_share(), batch))
        outcomes = list(compress(world.gather_objects(maker.outcome(key, first)), is_peer))
        running = together(world, lambda: first if common else maker.agreed(key, for_share(), batch, first, outcomes))
        if not common:
            for superseded in own.values():
                del self[superseded]
            self[running] = wanted.key
        return running, not common

"""A schedule is data: a list of work for each rank of `pp`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

from meshpass.plugin import StrategyError

Kind = Literal["forward", "backward", "weights"]


class Work(NamedTuple):
    """One stage's part of one micro-batch.

    `backward` includes the weight gradients, unless the schedule lists `weights` for that stage too.
    """

    kind: Kind
    stage: int
    micro: int


class Schedule(ABC):
    """Subclass this, and return an instance from the hook `meshpass_pipeline_schedules`."""

    name: ClassVar[str]

    @abstractmethod
    def work(self, ranks: int, micro_batches: int, vpp_degree: int | None) -> Sequence[Sequence[Work]]:
        """For each of the `ranks` positions along `pp`, its work in running order.

        Stages are numbered from 0 in the order of `forward`. Each stays on one rank, whatever the number
        of micro-batches, and takes them in rising order. Transfers are derived from this.
        """


class Timeline:
    """A schedule played out with free transfers, where forward and each half of backward take one tick.

    Attributes:
        positions: the position along `pp` of each stage.
        apart: the stages that run their weight gradients as work of their own.
        end: the tick at which each shard of work is over.
    """

    def __init__(self, name: str, lists: Sequence[Sequence[Work]], micro_batches: int, trains: bool = True) -> None:
        self._name, self.micro_batches = name, micro_batches
        self.lists = [[Work(*work) for work in works] for works in lists]
        self.apart = {work.stage for works in self.lists for work in works if work.kind == "weights"}
        self.positions = self._positions()
        self._require_all_work(micro_batches)
        if not trains:
            self.lists = [[work for work in works if work.kind == "forward"] for works in self.lists]
        self.end: dict[Work, int] = {}
        self._play()

    def _fault(self, what: str, remedy: str) -> StrategyError:
        return StrategyError(f"The pipeline schedule {self._name!r} {what}.\n  {remedy}.")

    def _positions(self) -> tuple[int, ...]:
        held = sorted({(work.stage, position) for position, works in enumerate(self.lists) for work in works})
        if [stage for stage, _ in held] != list(range(len(held))) or not all(self.lists):
            raise self._fault(
                f"has the (stage, rank) pairs {held}",
                "Number the stages from 0, keep each on one rank, and give every rank one",
            )
        return tuple(position for _, position in held)

    def _require_all_work(self, micro_batches: int) -> None:
        done: Counter[tuple[str, int]] = Counter()
        for work in (work for works in self.lists for work in works):
            if work.micro != done[work.kind, work.stage] or work.kind not in ("forward", "backward", "weights"):
                raise self._fault(
                    f"lists {work} out of turn", "List each forward, backward and weights once, by rising micro-batch"
                )
            done[work.kind, work.stage] += 1
        for stage in range(len(self.positions)):
            for kind in ("forward", "backward", *(["weights"] if stage in self.apart else [])):
                if done[kind, stage] != micro_batches:
                    raise self._fault(
                        f"lists {kind} of stage {stage} for {done[kind, stage]} of {micro_batches} micro-batches",
                        "List it for each",
                    )

    def _needs(self, work: Work) -> Work | None:
        kind, stage, micro = work
        if kind == "weights":
            return Work("backward", stage, micro)
        if kind == "forward":
            return Work(kind, stage - 1, micro) if stage else None
        return Work(kind, stage + 1, micro) if stage + 1 < len(self.positions) else Work("forward", stage, micro)

    def ticks(self, work: Work) -> int:
        """How long a shard of work takes."""
        return 2 if work.kind == "backward" and work.stage not in self.apart else 1

    def _play(self) -> None:
        played, clock = [0] * len(self.lists), [0] * len(self.lists)
        blocked: dict[Work, list[int]] = {}
        ready = list(range(len(self.lists)))
        while ready:
            rank = ready.pop()
            while played[rank] < len(self.lists[rank]):
                work = self.lists[rank][played[rank]]
                needed = self._needs(work)
                if needed is not None and needed not in self.end:
                    blocked.setdefault(needed, []).append(rank)
                    break
                start = max(clock[rank], self.end[needed] if needed else 0)
                self.end[work] = clock[rank] = start + self.ticks(work)
                played[rank] += 1
                ready += blocked.pop(work, [])
        if blocked:
            waits = "; ".join(f"rank {ranks[0]} waits for {needed}" for needed, ranks in blocked.items())
            raise self._fault(f"never finishes: {waits}", "List work after all that it depends on")

    @property
    def bubble(self) -> float:
        """The largest share of the step for which a rank is idle."""
        return 1 - min(sum(map(self.ticks, works)) for works in self.lists) / max(self.end.values())

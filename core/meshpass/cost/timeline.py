"""When each class of ranks computes, communicates and waits.

One rank stands for its class. Communication begins when all its members have started it and the link is
free, and a rank stops only where it uses a result, so overlap and pipeline bubbles follow from the schedule.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from meshpass.codegen.calls import Intrinsic
from meshpass.cost.cluster import Cluster
from meshpass.cost.kernels import call_seconds
from meshpass.cost.kinds import local_bytes
from meshpass.cost.optimizer import OptimizerCost
from meshpass.cost.transfers import members, staging, transfer_seconds
from meshpass.cost.unrolled import Run, Unrolled
from meshpass.ir import COLLECTIVES, POINT_TO_POINT, Op, Phase, Role


class Span(NamedTuple):
    """A stretch of a rank's time. `kind` is the role of the ops that it computes, or `communication` beside them."""

    kind: str
    name: str
    micro: int | None
    start: float
    stop: float


@dataclass(frozen=True)
class _Traffic:
    """A communication op as one class sees it. The nth start on a `channel` meets the nth on each of `others`."""

    op: Op
    seconds: float
    crosses_nodes: bool
    channel: Hashable
    others: tuple[tuple[int, Hashable], ...]


@dataclass
class _Stretch:
    """Calls up to the one at `index` in their job, which may start or await communication."""

    index: int = 0
    role: Role = Role.FORWARD
    host: float = 0.0
    device: float = 0.0
    starts: _Traffic | None = None
    awaits: Op | None = None
    after_job: bool = False


@dataclass
class _Flight:
    traffic: _Traffic
    micro: int | None
    number: int = 0
    start: float = 0.0
    stop: float | None = None


@dataclass
class Timeline:
    """One class's step.

    Attributes:
        marks: pairs of a call's position and the time at which it is over.
        computing: the device's busy seconds, and on a CPU the host's.
        communicating: the seconds of all its communication, hidden or not.
    """

    spans: list[Span] = field(default_factory=list)
    marks: list[tuple[int, float]] = field(default_factory=lambda: [(0, 0.0)])
    seconds: float = 0.0
    computing: float = 0.0
    communicating: float = 0.0


def play(
    classes: Sequence[Sequence[Unrolled]], class_of: Mapping[int, int], optimizer: OptimizerCost, cluster: Cluster
) -> list[Timeline]:
    """The timeline of each class."""
    started: dict[tuple[int, Hashable], list[float]] = defaultdict(list)
    players = [_Player(index, class_of, started, optimizer, cluster) for index in range(len(classes))]
    running = {player: player.play(segments) for player, segments in zip(players, classes, strict=True)}
    while running:
        before = sum(player.progress for player in players)
        running = {player: steps for player, steps in running.items() if next(steps, False)}
        if running and before == sum(player.progress for player in players):
            # The check has shown that the ranks cannot hang, but the stand-ins of two classes need not be peers.
            min(running, key=lambda player: player.timeline.seconds).is_impatient = True
    return [player.timeline for player in players]


class _Player:
    def __init__(
        self,
        index: int,
        class_of: Mapping[int, int],
        started: dict[tuple[int, Hashable], list[float]],
        optimizer: OptimizerCost,
        cluster: Cluster,
    ) -> None:
        self.timeline, self.progress, self.is_impatient = Timeline(), 0, False
        self._index, self._class_of, self._started = index, class_of, started
        self._optimizer, self._cluster = optimizer, cluster
        self._host = 0.0
        self._flights: dict[tuple[Op, int | None], _Flight] = {}
        self._queues: dict[Hashable, list[_Flight]] = defaultdict(list)
        self._link_free: dict[Hashable, float] = defaultdict(float)

    def play(self, segments: Sequence[Unrolled]) -> Iterator[bool]:
        """Advance through the step, yielding whenever another class has to catch up."""
        for segment in segments:
            stretches: dict[tuple[str, bool], list[_Stretch]] = {}
            for runs in segment.entries:
                unwaited: list[_Flight] = []
                for run in runs:
                    key = run.job.name, run.is_last
                    if key not in stretches:
                        stretches[key] = self._stretches(segment, *key)
                    yield from self._run(run, stretches[key], unwaited)
                for flight in unwaited:
                    yield from self._wait(flight)
        for flight in self._flights.values():
            yield from self._wait(flight)

    def _stretches(self, segment: Unrolled, job: str, is_last: bool) -> list[_Stretch]:
        cluster, rank = self._cluster, segment.program.rank
        stretches = [_Stretch()]
        for index, call in enumerate(segment.jobs[job]):
            op, stretch = call.op, stretches[-1]
            if op is None or (op.phase is Phase.AFTER and not is_last):
                continue
            if stretch.host and op.role is not stretch.role:
                stretches.append(stretch := _Stretch())
            stretch.index, stretch.role = index, op.role
            stretch.host += cluster.call_overhead
            if call in segment.starts:
                staged = staging(op, rank, cluster)
                stretch.host += staged.messages * cluster.message_overhead + len(op.results) * cluster.call_overhead
                stretch.device += cluster.device_seconds(0, 2 * staged.nbytes, torch.float32)
                fresh = 0 if op.kind == "all_reduce" else sum(local_bytes(value, rank) for value in op.results)
                stretch.device += cluster.allocation_seconds(staged.nbytes + fresh)
                stretch.starts = self._traffic(op, rank)
            elif call.function in (Intrinsic.WAIT, Intrinsic.WAIT_AFTER_JOB):
                stretch.awaits, stretch.after_job = call.args[0].call.op, call.function != Intrinsic.WAIT
            elif call.function in (Intrinsic.UPDATE, Intrinsic.UPDATE_EARLY):
                host, device = self._optimizer.seconds(op, rank, cluster)
                stretch.host, stretch.device = stretch.host + host, stretch.device + device
            else:
                stretch.device += call_seconds(call, cluster)
            if stretch.starts or stretch.awaits:
                stretches.append(_Stretch(index))
        return stretches

    def _traffic(self, op: Op, rank: int) -> _Traffic:
        ranks, mesh = members(op, rank), op.layout.mesh
        seconds = transfer_seconds(op, rank, self._cluster)
        channel: Hashable
        theirs: Hashable
        if op.kind in COLLECTIVES:
            channel = theirs = mesh, op["axes"]
        else:
            ends = (mesh, op["to"]) if op.kind == "send" else (op["source"], mesh)
            channel, theirs = (ends, op.kind == "send"), (ends, op.kind != "send")
        others = {(self._class_of[other], theirs) for other in ranks if other != rank}
        return _Traffic(op, seconds, self._cluster.crosses_nodes(ranks), channel, tuple(others))

    def _run(self, run: Run, stretches: list[_Stretch], unwaited: list[_Flight]) -> Iterator[bool]:
        timeline, micro = self.timeline, run.job.micro
        timeline.marks.append((run.start, timeline.seconds))
        for stretch in stretches:
            start = timeline.seconds
            if self._cluster.device == "cpu":
                timeline.seconds += stretch.host + stretch.device
            else:
                # The host runs ahead of a GPU, which idles when kernels are shorter than their launches.
                self._host += stretch.host
                timeline.seconds = max(start + stretch.device, self._host)
            timeline.computing += timeline.seconds - start
            self._record(stretch.role.name.lower(), run.job.name, micro, start, timeline.seconds)
            timeline.marks.append((run.start + stretch.index, timeline.seconds))
            if stretch.starts:
                self._start(stretch.starts, micro)
            elif op := stretch.awaits:
                flight = self._flights[op, micro if op.phase is Phase.MICRO else None]
                if stretch.after_job:
                    unwaited.append(flight)
                else:
                    yield from self._wait(flight)
                    timeline.marks.append((run.start + stretch.index, timeline.seconds))

    def _start(self, traffic: _Traffic, micro: int | None) -> None:
        timeline, starts = self.timeline, self._started[self._index, traffic.channel]
        flight = _Flight(traffic, micro if traffic.op.phase is Phase.MICRO else None, len(starts), timeline.seconds)
        self._flights[traffic.op, flight.micro] = flight
        self._queues[traffic.channel].append(flight)
        starts.append(timeline.seconds)
        self.progress += 1
        timeline.communicating += traffic.seconds
        if self._cluster.device == "cpu":  # The ranks' own cores move the bytes: both ways in a collective.
            timeline.seconds += traffic.seconds / (2 if traffic.op.kind in POINT_TO_POINT else 1)

    def _wait(self, flight: _Flight) -> Iterator[bool]:
        queue = self._queues[flight.traffic.channel]
        while flight.stop is None:
            first = queue[0]
            peers = [self._started[other] for other in first.traffic.others]
            while not self.is_impatient and any(len(starts) <= first.number for starts in peers):
                yield True
            self._land(queue.pop(0), [starts[first.number] for starts in peers if len(starts) > first.number])
        self.timeline.seconds = max(self.timeline.seconds, flight.stop)

    def _land(self, flight: _Flight, peers_start: list[float]) -> None:
        traffic, kind = flight.traffic, flight.traffic.op.kind
        link = traffic.channel
        start = max(flight.start, *peers_start, self._link_free[link])
        self._link_free[link] = flight.stop = start + traffic.seconds
        self.progress, self.is_impatient = self.progress + 1, False
        name = kind if kind in POINT_TO_POINT else f"{kind} over {' x '.join(traffic.op['axes'])}"
        self._record("communication", name, flight.micro, start, flight.stop)

    def _record(self, kind: str, name: str, micro: int | None, start: float, stop: float) -> None:
        if stop > start:
            self.timeline.spans.append(Span(kind, name, micro, start, stop))

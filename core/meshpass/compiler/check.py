"""The cross-rank check: nothing runs until the ranks' programs are known to fit together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from meshpass.compiler.matching import Channel, Matcher, Part, Started, deadlock
from meshpass.compiler.partition import RankClass
from meshpass.compiler.symmetry import representatives
from meshpass.errors import CompileError
from meshpass.ir import COLLECTIVES, COMMUNICATION, Exchange, Op, Phase, RankProgram

Instance = tuple[Op, int | None]
"""A communication op, in one micro-batch or outside the loop."""

_Start = tuple[Instance, ...]
"""A collective, or a batch of sends and receives."""


def check(classes: Sequence[RankClass]) -> None:
    """Raise `CompileError`, naming the ops, if any communication would mismatch or hang."""
    class_of = {rank: one for one in classes for rank in one.ranks}
    matcher, playing = Matcher(), representatives(classes)
    runs: dict[int, Iterator[set[int] | None]] = {}
    for one in classes:
        starts = _condensed(_starts(one.program), one, class_of)
        runs |= {rank: _run(rank, starts, matcher, playing) for rank in one.ranks if rank in playing}
    ready = set(runs)
    while ready:
        rank = ready.pop()
        for woken in runs[rank]:
            if woken is None:
                break
            ready |= woken
    if stuck := matcher.stuck():
        raise deadlock(stuck)


def _run(rank: int, starts: list[_Start], matcher: Matcher, playing: set[int]) -> Iterator[set[int] | None]:
    """Yields the ranks that a start has woken, or None while this one is blocked.

    Each start blocks until its peers have joined it. NCCL's do whenever they need a new connection, and it asks
    for one order of starts over all communicators. Where a rank then waits makes no difference.
    """

    @cache
    def side(op: Op) -> _Side:
        return _side(rank, op, playing)

    for start in starts:
        parts = [
            Part(rank, (*side(op).signature, micro), _Label(op, micro), side(op).peer, op.kind == "send")
            for op, micro in start
        ]
        batch = Started(side(start[0][0]).communicator, parts)
        yield matcher.start(rank, batch)
        while not batch.done:
            yield None


def _starts(program: RankProgram) -> Iterator[_Start]:
    """A rank's starts, in the order in which the generated code reaches them."""
    by_job: dict[str, list[tuple[Op, list[Op]]]] = defaultdict(list)
    for op in program.ops:
        awaited = [v.producer for v in op.operands if v.producer and v.producer.kind in COMMUNICATION]
        if awaited or op.kind in COMMUNICATION:
            by_job[op.job].append((op, list(dict.fromkeys(awaited))))
    last = {job.name: job for job in program.jobs}
    for entry in program.schedule:
        held: list[Instance] = []
        for job in entry.jobs if isinstance(entry, Exchange) else [entry]:
            for op, awaited in by_job[job.name]:
                if op.phase is Phase.AFTER and job != last[job.name]:
                    continue
                for source in awaited:
                    if (source, job.micro if source.phase is Phase.MICRO else None) in held:
                        raise CompileError(f"{op} waits for {source} inside the exchange that has yet to start it.")
                if op.kind in COMMUNICATION:
                    instance = op, job.micro if op.phase is Phase.MICRO else None
                    if isinstance(entry, Exchange) and op.kind not in COLLECTIVES:
                        held.append(instance)
                    else:
                        yield (instance,)
        if held:
            yield tuple(held)


def _condensed(starts: Iterable[_Start], one: RankClass, class_of: dict[int, RankClass]) -> list[_Start]:
    """Drop collectives within the class, which match by construction, but for those that order other starts."""
    inside: dict[Hashable, bool] = {}
    kept: list[_Start] = []
    seen: set[Hashable] = set()
    for start in starts:
        op = start[0][0]
        key = (op.layout.mesh, op["axes"]) if op.kind in COLLECTIVES else None
        if key is not None and key not in inside:
            groups = [group for group in key[0].groups(key[1]) if any(class_of[rank] is one for rank in group)]
            inside[key] = all(class_of[rank] is one for group in groups for rank in group)
        if not inside.get(key):
            seen.clear()
        elif key in seen:
            continue
        else:
            seen.add(key)
        kept.append(start)
    return kept


class _Side(NamedTuple):
    """What one rank brings to an op, in any micro-batch."""

    communicator: Channel
    signature: tuple[Hashable, ...]
    peer: int = -1


def _side(rank: int, op: Op, playing: set[int]) -> _Side:
    identity = op.tags.get("reshard.value")
    if op.kind not in COLLECTIVES:
        value, other = (op["value"], op["to"]) if op.kind == "send" else (op.result, op["source"])
        peer = other.ranks[op.layout.mesh.ranks.index(rank)]
        return _Side(None, (value.dtype, value.local_shape(rank), identity), peer)
    group = op.layout.mesh.group(rank, op["axes"])
    # The side on which a collective is replicated along its axes has one shape on every member.
    values = op.operands if op.kind == "reduce_scatter" else op.results
    types = tuple((v.dtype, v.shape if op.kind == "all_to_all" else v.local_shape(rank)) for v in values)
    reductions = tuple(value.layout[op["axes"][0]] for value in op.operands if "reduce" in op.kind)
    signature = (op.kind, group, types, reductions, identity, op.args.get("offset"), op.args.get("returns"))
    return _Side(tuple(sorted(playing.intersection(group))), signature)


@dataclass(frozen=True)
class _Label:
    op: Op
    micro: int | None

    def __str__(self) -> str:
        values = ", ".join(map(repr, (self.op.operands or self.op.results)[:3]))
        micro = "" if self.micro is None else f" in micro-batch {self.micro}"
        return f"{self.op.kind} of {values}{micro} {self.op.origin}".strip()

"""One rank's jobs, with its transfers in an order that cannot deadlock.

A rank's sends and receives complete in the order in which it starts them, and a send blocks. So each
transfer gets the tick at which the timeline makes its value, and every rank starts its transfers by
rising tick, those of one tick as one batch. Both sides of the earliest open transfer are then always
at the head of their queues. That holds for any schedule, and for values that skip stages.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from meshpass.plugin import (
    POINT_TO_POINT,
    Context,
    Exchange,
    Job,
    Phase,
    PostPass,
    RankBuilder,
    RankProgram,
)
from meshpass_pipeline.order import Turn
from meshpass_pipeline.pipeline import AXIS, Pipeline
from meshpass_pipeline.schedule import Timeline, Work
from meshpass_pipeline.transfers import SENDING, SOURCE, TURN


class _Channel(NamedTuple):
    """This rank's side of all that goes from one turn to another."""

    source: Turn
    target: Turn
    sends: bool

    def job(self, verb: str) -> str:
        return f"{verb}.{self.source}.to.{self.target}"


@dataclass(frozen=True)
class OrderJobs(PostPass):
    """Puts each op in its job, and the jobs in the schedule's order."""

    name = "pipeline.schedule"
    symbolic_sizes = True
    before = ("schedule fixed",)

    def apply(self, program: RankProgram, context: Context) -> None:
        pipeline = Pipeline(program, context.strategy)
        position = program.position(AXIS)
        channels = _assign_jobs(program, pipeline.stages_at(position))
        timeline = pipeline.timeline(program.micro_batches, trains=bool(program.find("update")))
        sending = next((op.tags[SENDING] for op in program.ops if SENDING in op.tags), frozenset[Turn]())
        program.schedule = [Job("before"), *_loop(timeline, position, channels, sending), Job("after")]
        program.report_last()  # Stages finish at different times.


def _assign_jobs(program: RankProgram, own_stages: list[int]) -> list[_Channel]:
    channels: set[_Channel] = set()
    for op in program.ops:
        if op.phase is not Phase.MICRO:
            continue
        turn, source = op.tags[TURN], op.tags.get(SOURCE)
        sends = turn.stage not in own_stages
        if source is None or op.kind not in POINT_TO_POINT:
            op.job = str(source if sends else turn)
            continue
        channel = _Channel(source, turn, sends)
        channels.add(channel)
        op.job = channel.job(op.kind)
        if sends:
            RankBuilder(program).after(op, job=channel.job("wait")).wait(op.result)
    return sorted(channels)


def _loop(
    timeline: Timeline, position: int, channels: list[_Channel], sending: frozenset[Turn]
) -> list[Job | Exchange]:
    by_tick: dict[int, list[tuple[_Channel, int]]] = defaultdict(list)
    for channel in channels:
        for micro in range(timeline.micro_batches):
            by_tick[timeline.end[Work(*channel.source, micro)]].append((channel, micro))
    ticks = deque(sorted(by_tick))
    entries: list[Job | Exchange] = []
    in_flight: list[Job] = []

    def start_next() -> None:
        batch = by_tick[ticks.popleft()]
        entries.append(Exchange(tuple(Job(one.job("send" if one.sends else "recv"), micro) for one, micro in batch)))
        in_flight.extend(Job(one.job("wait"), micro) for one, micro in batch if one.sends)

    for work in timeline.lists[position]:
        end, turn = timeline.end[work], Turn(work.kind, work.stage)
        # Whatever arrives during this work is asked for before it, unless it shares a batch with its result.
        # That goes by the whole stage: a rank that asked early could hold up a collective with one that sends.
        while ticks and ticks[0] <= end - (turn in sending):
            start_next()
        # A send is waited for, and its buffer freed, only after work that it could overlap.
        entries += [Job(str(turn), work.micro), *in_flight]
        in_flight.clear()
    while ticks:
        start_next()
    return entries + in_flight

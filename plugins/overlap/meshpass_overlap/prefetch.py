"""Gathering weights that are stored in shards ahead of their use, within a memory limit."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from itertools import zip_longest

from meshpass.plugin import Op, Phase, RankBuilder, RankProgram
from meshpass_overlap.merging import bucket_key, merge, nbytes_of
from meshpass_overlap.sizes import Sizes
from meshpass_overlap.streams import in_micro_batch, streams_of

Stream = list[list[Op]]


def weight_gathers(program: RankProgram) -> list[Op]:
    """The gathers, in micro-batches, of tensors that stay the same all through them."""
    written = [op["state"] for op in program.find("write_state") if op.phase is not Phase.AFTER]
    changing = program.downstream([*written, *(entry.value for entry in program.inputs)])
    return [
        op
        for op in in_micro_batch(program, "all_gather")
        if all(value not in changing and program.phase_of(value) is Phase.BEFORE for value in op.operands)
    ]


def stream_weights(program: RankProgram, gathers: list[Op], sizes: Sizes) -> set[Op]:
    """Pack each job's gathers into buckets, and start those as early as the limit allows. Returns the buckets."""
    # Within a limit there should be room for one bucket on its way and another behind it.
    widest = sizes.prefetch / 2 if sizes.prefetch else math.inf
    streams: dict[str, list[Stream]] = defaultdict(list)
    for stream in streams_of(gathers, lambda total, block: min(sizes.of_stream(total, block, True), widest)):
        streams[stream[0][0].job].append(stream)
    users_of_kept = {
        user
        for earlier, later in _back_to_back(program, list(streams))
        for user in _keep(program, streams[earlier], streams[later], sizes.prefetch)
    }
    members = [bucket for own in streams.values() for stream in own for bucket in stream if bucket]
    made = {merge(RankBuilder(program).before(bucket[0]), bucket) for bucket in members}
    by_job: dict[str, list[Op]] = defaultdict(list)
    for op in program.ops:
        if op.phase is Phase.MICRO:
            by_job[op.job].append(op)
    for job in streams:
        # A job that begins with weights in hand asks for no more until it needs those: backward starts at the peak.
        has_kept = not users_of_kept.isdisjoint(by_job[job])
        first = next(op for op in by_job[job] if not has_kept or op in users_of_kept or op in made)
        _start_ahead(program, first, [op for op in by_job[job] if op in made], sizes.prefetch)
    return made


def _back_to_back(program: RankProgram, jobs: list[str]) -> list[tuple[str, str]]:
    """The pairs of these jobs in which the second always runs next, on the same micro-batch."""
    runs = [job for job in program.jobs if job.name in jobs]
    followers: dict[str, set[str | None]] = defaultdict(set)
    for run, following in zip_longest(runs, runs[1:]):
        followers[run.name].add(following.name if following and following.micro == run.micro else None)
    return [(job, only) for job, found in followers.items() if len(found) == 1 and (only := found.pop())]


def _keep(program: RankProgram, earlier: list[Stream], later: list[Stream], limit: int | None) -> list[Op]:
    """Let a job's first buckets use what the last ones of the job before gathered. Returns the ops that now do.

    That takes the memory that gathering them ahead would, and moves nothing.
    """
    last = [op for stream in earlier for op in stream[-1]]
    if limit is not None and sum(map(nbytes_of, last)) > limit:
        return []
    at_hand = {(op.operands, *(value.layout for value in op.results)): op for op in last}
    users: list[Op] = []
    for first, *_ in later:
        for op in list(first):
            if same := at_hand.get((op.operands, *(value.layout for value in op.results))):
                for old, new in zip(op.results, same.results, strict=True):
                    users += old.users
                    old.replace_uses(new)
                program.erase(op)
                first.remove(op)
    return users


def _start_ahead(program: RankProgram, first: Op, buckets: list[Op], limit: int | None) -> None:
    """The buckets stand where they are needed. At `first`, and at each of those places, start the next that fit."""

    def fits(ahead: list[Op]) -> bool:
        if limit is None:
            return len(set(map(bucket_key, ahead))) == len(ahead)
        return sum(map(nbytes_of, ahead)) <= limit

    def place_of(op: Op) -> Op | None:
        following: Op | None = op
        while following in unstarted:
            following = following and following.next
        return following

    unstarted = set(buckets)
    stops = [(None, place_of(first)), *((bucket, place_of(bucket)) for bucket in buckets)]
    waiting, ahead = deque(buckets), list[Op]()
    for needed, place in stops:
        if needed in ahead:
            ahead.remove(needed)
        elif needed is not None:
            program.insert(waiting.popleft(), place)
        while waiting and fits([*ahead, waiting[0]]):
            ahead.append(waiting.popleft())
            program.insert(ahead[-1], place)

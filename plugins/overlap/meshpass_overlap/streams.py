"""Collectives that run all through a micro-batch, on tensors too large to hold at once.

Gradients that are summed in shards are reduce-scattered one bucket behind backward, so two buckets are whole at a time.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from meshpass.plugin import Op, Phase, RankBuilder, RankProgram
from meshpass_overlap.merging import bucket_key, merge, nbytes_of, relabels
from meshpass_overlap.ordering import may_move
from meshpass_overlap.sizes import Sizes

_NEARLY_EMPTY = 1 / 8
_IN_A_LIST = re.compile(r"(.*?\.)??\d+(?=\.|$)")


def stream_gradients(program: RankProgram, sizes: Sizes, weights_are_whole: bool) -> set[Op]:
    """Put off summing each bucket of shards until the next is ready to start. Returns the buckets.

    The sum is what waits for the bucket, and the wait is what frees its full gradients.
    """
    sums = {op: tail for op in in_micro_batch(program, "reduce_scatter") if (tail := _way_to_sum(op))}
    made = set()
    for buckets in streams_of(list(sums), lambda total, block: sizes.of_stream(total, block, not weights_are_whole)):
        waiting: list[Op] = []
        for members in buckets:
            bucket = merge(RankBuilder(program).before(members[-1]), members)
            for op in waiting:
                program.insert(op, bucket)
            waiting = [op for member in members for op in sums[member]]
            made.add(bucket)
        end = _end_of_job(program, bucket, waiting)
        for op in waiting:
            program.insert(op, end)
    return made


def in_micro_batch(program: RankProgram, kind: str) -> list[Op]:
    """The collectives of a kind that each micro-batch runs, and that may move."""
    return [op for op in program.find(kind) if op.phase is Phase.MICRO and may_move(program, op)]


def streams_of(ops: list[Op], limit_for: Callable[[int, int], float]) -> list[list[list[Op]]]:
    """For each set of collectives that can share buckets, those buckets in order.

    The limit goes by the job's bytes, and those of its largest block.
    """
    totals: Counter[str] = Counter()
    blocks: dict[str, Counter[str]] = defaultdict(Counter)
    for op in ops:
        totals[op.job] += nbytes_of(op)
        if block := _IN_A_LIST.match(op.origin.module):
            blocks[op.job][block[0]] += nbytes_of(op)
    limits = {job: limit_for(total, max(blocks[job].values(), default=0)) for job, total in totals.items()}
    streams: dict[Hashable, list[list[Op]]] = defaultdict(lambda: [[]])
    held: Counter[Hashable] = Counter()
    for op in ops:
        key, limit = bucket_key(op), limits[op.job]
        # A norm's weight between two large tensors would be a bucket with no work to hide the next behind.
        if held[key] + nbytes_of(op) > limit and held[key] > limit * _NEARLY_EMPTY:
            streams[key].append([])
            held[key] = 0
        streams[key][-1].append(op)
        held[key] += nbytes_of(op)
    return list(streams.values())


def _way_to_sum(op: Op) -> list[Op]:
    """The ops that take the result to an `accumulate`, that one included, if it goes nowhere else."""
    way = [op]
    while len(way[-1].results) == 1 and len(way[-1].result.users) == 1:
        (user,) = way[-1].result.users
        if user.job != op.job or not (relabels(user) or user.kind == "accumulate"):
            break
        way.append(user)
        if user.kind == "accumulate":
            return way[1:]
    return []


def _end_of_job(program: RankProgram, start: Op, sums: list[Op]) -> Op | None:
    """The op that follows the rest of `start`'s job, or an earlier one that needs one of the sums."""
    moving = set(sums)
    needing = {user for op in sums for user in op.result.users} - moving
    staying = [op for op in program.ops_after(start) if op not in moving]
    last = max((i for i, op in enumerate(staying) if op.job == start.job and op.phase is Phase.MICRO), default=-1)
    return next((op for i, op in enumerate(staying) if i > last or op in needing), None)

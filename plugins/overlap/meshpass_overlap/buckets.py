"""Packing collectives into buckets, and starting each one early."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from meshpass.plugin import COLLECTIVES, Context, Op, Phase, PostPass, RankBuilder, RankProgram
from meshpass_overlap.merging import bucket_key, merge, nbytes_of, relabels
from meshpass_overlap.ordering import delay_writes, may_move, order_collectives
from meshpass_overlap.prefetch import stream_weights, weight_gathers
from meshpass_overlap.sizes import Sizes
from meshpass_overlap.streams import stream_gradients
from meshpass_overlap.weight_gradients import delay_weight_gradients


@dataclass(frozen=True)
class BucketCollectives(PostPass):
    """Collectives of one kind, group and dtype become one, with work between each start and its wait."""

    name = "overlap"
    symbolic_sizes = True
    after = ("schedule fixed",)

    bucket_size: int | None
    prefetch_limit: int | None

    def apply(self, program: RankProgram, context: Context) -> None:
        sizes = Sizes.on(context.device, self.bucket_size, self.prefetch_limit)
        gathers = weight_gathers(program)
        delay_weight_gradients(program, set(gathers))
        streamed = stream_weights(program, gathers, sizes)
        streamed |= stream_gradients(program, sizes, weights_are_whole=not streamed)
        delay_writes(program)
        order_collectives(program)
        _hoist_casts(program)
        alike: dict[Hashable, list[Op]] = defaultdict(list)
        for op in program.find("all_reduce", "all_gather", "reduce_scatter"):
            if may_move(program, op) and op not in streamed:
                alike[bucket_key(op)].append(op)
        for ops in alike.values():
            timeline, bucket = _Timeline(program), _Bucket()
            limit = sizes.largest if ops[0].kind == "all_gather" else sizes.of_reductions(sum(map(nbytes_of, ops)))
            for op in ops:
                if bucket.ops and not bucket.accepts(op, timeline, limit):
                    timeline.start_early(bucket.ops)
                    bucket = _Bucket()
                bucket.add(op, timeline)
            timeline.start_early(bucket.ops)
        program.report_last()


def _hoist_casts(program: RankProgram) -> None:
    """Move a cast that stands between a sum over micro-batches and its reduction into the sum's job."""
    for total in program.find("accumulate"):
        last = total
        while len(last.result.users) == 1:
            (user,) = last.result.users
            if not relabels(user) or user.phase is not Phase.AFTER or not _leads_to_reduction(program, user):
                break
            user.job = total.job
            program.insert(user, last.next)
            last = user


def _leads_to_reduction(program: RankProgram, op: Op) -> bool:
    if relabels(op):
        return any(_leads_to_reduction(program, user) for user in op.result.users)
    return op.kind != "all_gather" and may_move(program, op)


class _Bucket:
    def __init__(self) -> None:
        self.ops: dict[Op, None] = {}
        self.nbytes = 0
        self.first_use = math.inf

    def accepts(self, op: Op, timeline: _Timeline, limit: float) -> bool:
        """There must be room, and a moment when all inputs exist and no result has been needed."""
        depends = any(value.producer in self.ops for value in op.operands)
        return self.nbytes + nbytes_of(op) <= limit and not depends and timeline.ready(op) < self.first_use

    def add(self, op: Op, timeline: _Timeline) -> None:
        self.ops[op] = None
        self.nbytes += nbytes_of(op)
        self.first_use = min(
            [self.first_use, *(timeline.position[user] for value in op.results for user in value.users)]
        )


class _Timeline:
    """The positions of a program's ops, kept true as buckets are put in."""

    def __init__(self, program: RankProgram) -> None:
        self._program = program
        self.position: dict[Op, float] = {op: index for index, op in enumerate(program.ops)}
        self._last_run = {job.name: index for index, job in enumerate(program.jobs)}

    def ready(self, op: Op) -> float:
        """The position of the last op that `op` needs."""
        return max((self.position[value.producer] for value in op.operands if value.producer), default=-1)

    def start_early(self, members: dict[Op, None]) -> None:
        """Replace `members` by one collective, right after the last of their inputs is made."""
        first = next(iter(members))
        operands = [value for op in members for value in op.operands]
        makers = [value.producer for value in operands if value.producer]
        job = first.job
        # Started inside backward, a bucket that needs another collective's result would hold backward up.
        hoists = all(maker.phase is not Phase.BEFORE and maker.kind not in COLLECTIVES for maker in makers)
        if first.phase is Phase.AFTER and hoists:
            job = max((maker.job for maker in makers), key=self._last_run.__getitem__, default=job)
        within = [maker for maker in makers if maker.job == job]
        anchor = max(makers if within else [*makers, first], key=self.position.__getitem__)
        if first.kind == "all_gather" and self.position[anchor] < self.position[first]:
            anchor = first
        following = self.position.get(anchor.next, self.position[anchor] + 1)  # type: ignore[arg-type]
        bucket = merge(RankBuilder(self._program).after(anchor).like(first, job=job), list(members))
        self.position[bucket] = (self.position[anchor] + following) / 2

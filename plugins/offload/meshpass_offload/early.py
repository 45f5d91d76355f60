"""Cutting the update into parts, and moving each to where backward is done with its weights."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from meshpass.plugin import (
    COLLECTIVES,
    COMMUNICATION,
    Builder,
    Context,
    Op,
    Phase,
    PostPass,
    RankProgram,
    Role,
    Value,
    largest_shard,
)
from meshpass_offload.obstacles import MAY_BE_EARLY
from meshpass_offload.reads import START, Time, last_reads, times_of
from meshpass_offload.section import OffloadSection

_NEVER: Time = (2**62, 0)


@dataclass(frozen=True)
class _Weight:
    """A column of the update.

    Attributes:
        tail: the ops between backward and the update that make its gradient, such as casts. They move with it.
        ready: from then on the gradient can be had without a stall, and the old weight is not needed.
    """

    name: str
    parameter: Value
    gradient: Value
    updated: Value
    tail: list[Op]
    ready: Time

    @property
    def nbytes(self) -> int:
        return largest_shard(self.parameter.shape, self.parameter.layout) * self.parameter.tensor_dtype.itemsize


@dataclass(frozen=True)
class UpdateEarly(PostPass):
    """Each part becomes an `update` in the last run of a backward job. The original keeps the rest, and ends them."""

    name = "offload"
    symbolic_sizes = True
    after = ("collectives placed",)

    options: OffloadSection

    def apply(self, program: RankProgram, context: Context) -> None:
        for update in program.find("update"):
            if update.tags.get(MAY_BE_EARLY) and update["names"]:
                mover = _Mover(program, update)
                limit = self.options.part_bytes(sum(weight.nbytes for weight in mover.weights))
                moved = [mover.move(part) for part in _parts(mover.weights, limit)]
                context.note(
                    "offload updates weights during backward, a part at a time"
                    if any(moved)
                    else "offload updates after backward on ranks where no whole part of the gradients is ready earlier"
                )


def _parts(weights: list[_Weight], limit: int) -> Iterator[list[_Weight]]:
    part, held = [], 0
    for weight in sorted(weights, key=lambda weight: weight.ready):
        part.append(weight)
        held += weight.nbytes
        if held >= limit:
            yield part
            part, held = [], 0


class _Mover:
    def __init__(self, program: RankProgram, update: Op) -> None:
        self._program, self._update, self._times = program, update, times_of(program)
        in_order = sorted(program.ops, key=self._times.__getitem__)
        self._places = [op for op in in_order if op.kind == "backward" and op.phase is Phase.MICRO]
        self._next_start = self._following_collectives(in_order)
        self._moved: set[Op] = set()
        reads = last_reads(program, update, self._times)
        self.weights = []
        for name, parameter, gradient, updated in zip(
            update["names"], update["parameters"], update["gradients"], update.results, strict=True
        ):
            tail, ready = self._tail_of(gradient)
            self.weights.append(_Weight(name, parameter, gradient, updated, tail, max(ready, reads[parameter])))

    def _following_collectives(self, in_order: list[Op]) -> dict[Op, Time]:
        """For each collective, when the next like it starts. Until then a wait for it would hold backward up."""
        alike: dict[object, list[Op]] = defaultdict(list)
        for op in in_order:
            if op.kind in COLLECTIVES and op.role is not Role.FORWARD:
                alike[op.kind, op["axes"] if "axes" in op.args else None].append(op)
        return {op: self._times[following] for ops in alike.values() for op, following in pairwise(ops)}

    def _tail_of(self, gradient: Value) -> tuple[list[Op], Time]:
        tail: set[Op] = set()
        ready, unseen = START, [gradient]
        while unseen:
            op = unseen.pop().producer
            if op is None:  # A state may yet be written.
                return [], _NEVER
            if op.kind in COMMUNICATION:
                ready = max(ready, self._next_start.get(op, _NEVER))
            elif op.job != self._update.job or op.kind == "backward" or op.record.has_effect or op.is_random:
                ready = max(ready, self._times[op])
            elif op not in tail:
                tail.add(op)
                unseen += op.operands
        return sorted(tail, key=self._times.__getitem__), ready

    def move(self, part: list[_Weight]) -> bool:
        """Update these weights before the first backward op that follows their being ready, if there is one."""
        ops = [op for weight in part for op in weight.tail]
        taken = [*(weight.gradient for weight in part), *(value for op in ops for value in op.operands)]
        staying = {value.producer for value in taken if value.producer} - (set(ops) - self._moved)
        # Jobs take turns, so an op that runs later may stand earlier in the program.
        defined = max((self._times[op][1] for op in staying), default=-1)
        first = bisect_right(self._places, part[-1].ready, key=self._times.__getitem__)
        place = next((op for op in self._places[first:] if self._times[op][1] >= defined), None)
        if place is None or place in staying:
            return False
        for op in ops:
            if op not in self._moved:
                self._moved.add(op)
                op.job, self._times[op] = place.job, self._times[place]
                self._program.insert(op, place)
        builder = Builder(self._program).before(place).like(self._update, job=place.job)
        self._split_norm(builder, {weight.gradient for weight in part})
        self._split_update(builder, part)
        return True

    def _split_norm(self, builder: Builder, gradients: set[Value]) -> None:
        """Take these gradients' share of the reported norm first, so that their memory can go with their update."""
        sums = {op for value in gradients for op in value.users if op.kind == "square_sum" and op.job != builder.job}
        for total in sorted((op for op in sums if op in self._times), key=self._times.__getitem__):
            rest, whole = [value for value in total.operands if value not in gradients], total.result
            values, type_ = [v for v in total.operands if v in gradients], (whole.shape, whole.dtype, whole.dist)
            share = builder.create("square_sum", [type_], total.layout.mesh, values=values).result
            if rest:
                _keep_only(total, values=rest)
                later = Builder(self._program).after(total)
                whole.replace_uses(later.call(torch.ops.aten.add.Tensor, whole, share, dist=whole.layout))
            else:
                whole.replace_uses(share)
                self._program.erase(total)

    def _split_update(self, builder: Builder, part: list[_Weight]) -> None:
        update, names = self._update, {weight.name for weight in part}
        early = builder.create("update", [], update.layout.mesh, **_columns(part))
        early.tags["update.early"] = True
        rest = self.weights = [weight for weight in self.weights if weight.name not in names]
        for op, weights in ((early, part), (update, rest)):
            op.results = tuple(weight.updated for weight in weights)
            for value in op.results:
                value.producer = op
            _keep_only(op, **_columns(weights))


def _columns(weights: list[_Weight]) -> dict[str, Any]:
    return {
        "parameters": [weight.parameter for weight in weights],
        "gradients": [weight.gradient for weight in weights],
        "scale": None,
        "skip": None,
        "names": tuple(weight.name for weight in weights),
    }


def _keep_only(op: Op, **args: Any) -> None:
    op.set_args(**args)
    operands, results = (tuple(value.layout for value in values) for values in (op.operands, op.results))
    op.dist = replace(op.layout, operands=operands, results=results)

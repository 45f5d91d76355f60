"""Computing weight gradients while backward would otherwise wait for an activation's collective.

Nothing in backward needs them, so `dx, dw, reduce dx, use dx` can become `dx, reduce dx, dw, use dx`.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from meshpass.plugin import COMMUNICATION, Op, Phase, RankProgram
from meshpass_overlap.ordering import may_move

_MOST_DELAYED = 4
"""A delayed gradient holds on to its operands. This many is an attention block's worth."""


@dataclass
class _Stretch:
    """Collectives with no loose weight gradient between them, and the loose ones that come before.

    Attributes:
        hidden: for each collective, how many weight gradients already run between its start and its wait.
    """

    loose: list[Op] = field(default_factory=list)
    hidden: dict[Op, int] = field(default_factory=dict)


def delay_weight_gradients(program: RankProgram, prefetched: set[Op]) -> None:
    """Move loose weight gradients behind the start of whichever of the next collectives has least to hide it."""
    jobs: dict[str, list[Op]] = defaultdict(list)
    for op in program.ops:
        if op.phase is Phase.MICRO:
            jobs[op.job].append(op)
    for ops in jobs.values():
        for stretch in _stretches(program, ops, prefetched):
            if stretch.loose and stretch.hidden:
                target = min(stretch.hidden, key=stretch.hidden.__getitem__)
                _move_behind(program, target, stretch.loose[-_MOST_DELAYED:])


def _stretches(program: RankProgram, ops: list[Op], prefetched: set[Op]) -> list[_Stretch]:
    stretches, under_way, of_weights = [_Stretch()], set[Op | None](), set[Op | None]()
    for op in ops:
        makers = {value.producer for value in op.operands}
        under_way -= makers
        if op.kind == "backward" and op.tags.get("gradient.of_weights"):
            of_weights.add(op)
            covered = [collective for collective in stretches[-1].hidden if collective in under_way]
            for collective in covered:
                stretches[-1].hidden[collective] += 1
            if not covered:
                stretches += [_Stretch()] * bool(stretches[-1].hidden)
                stretches[-1].loose.append(op)
        elif not of_weights.isdisjoint(makers):
            of_weights.add(op)
        elif may_move(program, op) and op not in prefetched and _holds_up_its_job(op):
            under_way.add(op)
            stretches[-1].hidden[op] = 0
    return stretches


def _holds_up_its_job(op: Op) -> bool:
    """A parameter's gradient does not count, since its wait can be put off instead."""
    users = [user for value in op.results for user in value.users]
    return "gradient.of" not in op.tags and any((user.job, user.phase) == (op.job, op.phase) for user in users)


def _move_behind(program: RankProgram, target: Op, gradients: list[Op]) -> None:
    """Move the gradients, and the ops before `target` that follow from them, unless one has to keep its place."""
    moving: dict[Op, None] = {}
    op: Op | None = gradients[0]
    while op is not None and op is not target:
        if op in gradients or any(value.producer in moving for value in op.operands):
            moving[op] = None
        if op.kind == "write_state" or (op in moving and op.kind in COMMUNICATION and not may_move(program, op)):
            return
        op = op.next
    for op in reversed(moving):
        program.insert(op, target.next)

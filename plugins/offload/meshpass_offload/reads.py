"""When a rank's step is done with the old values of a weight."""

from __future__ import annotations

import math
from collections import defaultdict

from meshpass.plugin import COMMUNICATION, Op, RankProgram, Value
from meshpass.plugin.kernels import is_composite

Time = tuple[int, float]
"""The place of a job's last run in the schedule, and a position among the program's ops."""

START: Time = (-1, 0)
_RUN_EAGERLY = ("function", "island")


def times_of(program: RankProgram) -> dict[Op, Time]:
    """When each op runs for the last time in a step."""
    last_run = {job.name: number for number, job in enumerate(program.jobs)}
    return {op: (last_run[op.job], position) for position, op in enumerate(program.ops)}


def last_reads(program: RankProgram, update: Op, times: dict[Op, Time]) -> dict[Value, Time]:
    """For each parameter, the last op before `update` that may read its memory.

    That includes ops on its views, backward ops whose residuals may hold it, and ops on the other copies that it may
    be a part of, as a shard is of the full weight.
    """
    latest: dict[Value, Time] = defaultdict(lambda: START)
    for op in reversed(program.ops):
        if times[op] >= times[update]:
            continue
        is_awaited = op.kind not in COMMUNICATION or any(value.users for value in op.results)
        time = times[op] if is_awaited else (times[op][0], math.inf)
        time = max(time, latest[op.residuals]) if op.residuals else time
        for value in op.operands:
            passed_on = [latest[result] for result in op.results] if _may_pass_on(op, value) else []
            latest[value] = max(latest[value], time, *passed_on)
    by_memory: dict[object, Time] = defaultdict(lambda: START)
    for state in program.states.values():
        key = state.source, state.value.dtype
        by_memory[key] = max(by_memory[key], latest[state.value])
    return {value: by_memory[program.states[value.name].source, value.dtype] for value in update["parameters"]}


def _may_pass_on(op: Op, operand: Value) -> bool:
    """False only where the results are sure to have memory of their own."""
    if op.kind == "backward":
        forward: Op = op["residuals"].producer
        return forward.kind in _RUN_EAGERLY or (operand in op["cotangents"] and not _multiplies(forward))
    if op.target is None or op.record.is_view or op.target.is_view or op.kind == "aten.pow":  # x ** 1 is left out.
        return True
    # A composite op may return its operand, as dropout does outside training.
    return op.record.has_effect or (is_composite(op.target) and not _multiplies(op))


def _multiplies(op: Op) -> bool:
    return len(op.operands) > 1 and op.record.flops is not None

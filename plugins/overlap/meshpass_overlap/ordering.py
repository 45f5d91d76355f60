"""Ordering the end of the step so that independent collectives stand side by side."""

from __future__ import annotations

from meshpass.plugin import COLLECTIVES, COMMUNICATION, Op, Phase, RankProgram, Value

_PASSED_BY_WRITES = ("write_state", "all_reduce", "to_local", "from_local", "alias")


def may_move(program: RankProgram, op: Op) -> bool:
    """Whether `op` is a collective whose members would all move it alike."""
    return op.kind in COLLECTIVES and (op.layout.mesh, op["axes"]) in program.lockstep


def delay_writes(program: RankProgram) -> None:
    """Move each write of a reduced value, such as a running mean, past the pure ops and the writes that follow it.

    The reductions can then share a bucket.
    """
    for write in program.find("write_state"):
        source = write["value"].producer
        if write.phase is Phase.AFTER or source is None or source.kind != "all_reduce" or not may_move(program, source):
            continue
        for stop in (*program.ops_after(write), None):
            if stop is None or not _may_pass(write, stop):
                break
        program.insert(write, stop)


def _may_pass(write: Op, op: Op) -> bool:
    is_harmless = op.kind in _PASSED_BY_WRITES or (op.target is not None and not op.record.has_effect)
    return is_harmless and (op.job, op.phase) == (write.job, write.phase) and write["state"] not in op.operands


def order_collectives(program: RankProgram) -> None:
    """Sort the ops that follow the micro-batches by how many collectives they have to wait for.

    `reduce a, use a, reduce b, use b` becomes `reduce a, reduce b, use a, use b`. Nothing crosses the
    update, which changes parameters in place, or communication that must keep its place.
    """
    stretch: list[Op] = []
    for op in program.ops:
        if op.phase is not Phase.AFTER:
            continue
        if op.kind in ("update", "wait") or (op.kind in COMMUNICATION and not may_move(program, op)):
            _sort(program, stretch, before=op)
            stretch = []
        else:
            stretch.append(op)
    _sort(program, stretch, before=None)


def _sort(program: RankProgram, ops: list[Op], before: Op | None) -> None:
    # Even waves compute and odd ones communicate.
    wave: dict[Op | None, int] = {}
    last_read: dict[Value, int] = {}
    for op in ops:
        ready = max((wave.get(value.producer, -1) + _lag(value) for value in op.operands), default=0)
        if op.kind == "write_state":
            ready = max(ready, last_read.get(op["state"], 0))
        ready = max(ready, 0)
        wave[op] = ready + (ready % 2 != (op.kind in COLLECTIVES))
        last_read |= {value: max(wave[op], last_read.get(value, 0)) for value in op.operands}
    for op in sorted(ops, key=wave.__getitem__):
        program.insert(op, before)


def _lag(value: Value) -> int:
    return int(value.producer is not None and value.producer.kind in COLLECTIVES)

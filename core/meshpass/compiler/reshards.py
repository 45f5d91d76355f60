"""Making each mismatch between a value and its use a `reshard` op."""

from __future__ import annotations

from meshpass.errors import CompileError
from meshpass.ir import Builder, Op, Phase, Program, Value
from meshpass.ir.signature import mutated_by
from meshpass.layout import DistAttr, equivalent


def insert_reshards(program: Program) -> None:
    """Each value is moved to each layout once, for all the users that want it so."""
    moved: dict[tuple[Value, DistAttr], Value] = {}
    for op in program.ops:
        operands = list(op.operands)
        for position, (value, needed) in enumerate(zip(op.operands, op.layout.operands, strict=True)):
            if not equivalent(value.shape, value.layout, needed):
                if value in mutated_by(op):
                    raise CompileError(
                        f"{op} changes {value} in place, but needs it as {needed}, which would be a copy.\n"
                        f"  Give it a rule that takes it as {value.dist}.",
                        op,
                    )
                copy = moved.get((value, needed))
                if copy is None or not _usable(program, copy, op):
                    copy = moved[value, needed] = _builder_for(program, value, op).reshard(value, needed)
                operands[position] = copy
        if operands != list(op.operands):
            op.set_operands(operands)


def _usable(program: Program, value: Value, user: Op) -> bool:
    return program.phase_of(value) in (Phase.BEFORE, user.phase)


def _builder_for(program: Program, value: Value, user: Op) -> Builder:
    """A computed value moves as soon as it exists; a stored one, which is there all along, when it is needed."""
    producer = value.producer
    if producer is None:
        return Builder(program).before(user)
    return Builder(program).after(producer, phase=program.phase_of(value))

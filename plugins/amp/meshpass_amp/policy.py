"""The precision that each op of a forward program is to run in."""

from __future__ import annotations

import math
from enum import Enum, auto
from fnmatch import fnmatchcase

import torch

from meshpass.plugin import Op, Program, StrategyError, suggest
from meshpass_amp.op_lists import names_of
from meshpass_amp.section import AmpSection

HALVES = (torch.bfloat16, torch.float16)
CASTABLE = (torch.float32, *HALVES)


class Precision(Enum):
    """What an op asks of its floating-point operands."""

    LOW = auto()
    FULL = auto()
    FOLLOW = auto()
    AS_CAPTURED = auto()


def choose_precisions(program: Program, options: AmpSection) -> dict[Op, Precision]:
    """The precision of every op, in program order."""
    black_modules = _black_modules(program, options.custom_black_modules)
    from_weights = program.downstream([state.value for state in program.states.values() if state.kind == "parameter"])
    reported = set(program.upstream(list(program.outputs.values())))

    def choose(op: Op) -> Precision:
        if op.target is None and op.record.precision == "full":
            return Precision.FULL
        # Positions, masks and the upkeep of buffers cost little, and rounding them does harm.
        if op not in reported or from_weights.isdisjoint(op.operands):
            return Precision.AS_CAPTURED
        if op.tags.get("autocast.enabled") is False or _has_fixed_dtypes(op):
            return Precision.AS_CAPTURED
        if op.origin.module in black_modules or _has_number_beyond(op, torch.finfo(options.low).max):
            return Precision.FULL
        return Precision.FOLLOW if op.target is None else _by_list(op, options)

    return {op: choose(op) for op in program.ops}


def _by_list(op: Op, options: AmpSection) -> Precision:
    name, call = names_of(op)
    for listed in (name, call):
        if listed in options.custom_black_list:
            return Precision.FULL
        if listed in options.custom_white_list:
            return Precision.LOW
    if op.record.precision == "low":
        return Precision.LOW
    if "full" in (op.record.precision, op.table.of(f"aten.{call}").precision) or op.tags.get("autocast.float32"):
        return Precision.FULL
    return Precision.FOLLOW if op.record.precision else Precision.AS_CAPTURED


def _has_fixed_dtypes(op: Op) -> bool:
    """Autograd functions, reinterpreted bits, and arithmetic in float64 or on complex numbers."""
    if op.target is None:
        return op.record.precision is None
    wide = any(value.is_differentiable and value.dtype not in CASTABLE for value in (*op.operands, *op.results))
    return wide or (op.record.is_view and op.results[0].dtype is not op.operands[0].dtype)


def _has_number_beyond(op: Op, limit: float) -> bool:
    """As in `masked_fill(scores, mask, finfo(scores.dtype).min)`, which was captured in float32."""
    numbers = [op.args.get(name) for name in ("value", "other", "self", "min", "max")]
    return any(isinstance(number, int | float) and limit < abs(number) < math.inf for number in numbers)


def _black_modules(program: Program, globs: list[str]) -> set[str]:
    """The paths of the modules that a glob matches, or that lie inside one that it matches."""
    lineages = {path: _lineage(path) for path in dict.fromkeys(op.origin.module for op in program.ops)}
    # Evaluation and prediction leave out modules that training runs.
    trains = any(state.trainable for state in program.states.values())
    found: set[str] = set()
    for glob in globs:
        matched = {path for path, lineage in lineages.items() if any(fnmatchcase(outer, glob) for outer in lineage)}
        if trains and not matched:
            known = [outer for lineage in lineages.values() for outer in lineage if outer]
            raise StrategyError(
                f"amp.custom_black_modules: {glob!r} matches no module that runs an op.\n  {suggest(glob, known)}"
            )
        found |= matched
    return found


def _lineage(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]

"""A rough cost for each forward op, in multiply-adds. Only the ratios matter."""

from __future__ import annotations

from meshpass.plugin import COMMUNICATION, Op, typical

PER_ELEMENT = 8
"""Reading or writing an element takes about as long as this many multiply-adds in a matmul."""

PER_WEIGHT = 16
"""A weight's gradient is written, summed and applied however few samples use it, an embedding's too."""

PER_OP = 20_000
"""The host's time for a call."""


def multiply_adds(op: Op) -> int:
    """The op's matrix arithmetic."""
    return round(op.flops / 2)


def _elements(op: Op) -> int:
    return sum(typical(value.numel) for value in (*op.operands, *op.results))


def is_cheap(op: Op) -> bool:
    """Whether making the op's result again costs about as little as copying it."""
    is_repeatable = op.kind != "function" and op.kind not in COMMUNICATION and not op.record.has_effect
    return is_repeatable and multiply_adds(op) <= PER_ELEMENT * _elements(op)


def cost(op: Op, weights: int) -> int:
    """The cost of an op that reads `weights` elements of parameters."""
    moved = 0 if op.record.is_view else max(_elements(op) - weights, 0)
    return PER_OP + multiply_adds(op) + PER_ELEMENT * moved + PER_WEIGHT * weights

"""The means that a loss is made of, each with its count, so that batches add up to the loss of a whole data set."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from meshpass.capture.called_module import OUTPUT
from meshpass.ir import Builder, Op, Program, Value
from meshpass.layout import SymbolicSize
from meshpass.ops.sums import COUNT, SUM

aten = torch.ops.aten

MEAN, WEIGHT, TOTAL, REST = "(mean", "(weight", "(total", "(rest"
"""They start the names of outputs: a mean and its count, a sum over the samples, and any other term."""
LOSS_COUNT = "loss_count"
_PASSED_THROUGH = ("aten.neg", "aten.nan_to_num")
"""A mean over nothing is NaN, and has no weight whatever a script puts in its place."""


def report_loss_terms(program: Program) -> None:
    """Add an output for each term. A loss that has no mean or sum among them gets none."""
    (output,) = (op for op in program.find("output") if op["name"] == "loss")
    from_batch = program.downstream([entry.value for entry in program.inputs])
    terms = [(value, factor, _count_of(value, from_batch)) for value, factor in _terms(output["value"], 1.0)]
    if all(count is None and not _is_summed_loss(value) for value, _, count in terms):
        return
    builder = Builder(program).before(output)
    for number, (value, factor, count) in enumerate(terms):
        kind = MEAN if count is not None else TOTAL if _is_summed_loss(value) else REST
        scaled = builder.call(aten.mul.Tensor, builder.reshape(value, ()), factor)
        builder.output(scaled, f"{kind} {number})")
        if count is not None:
            weight = builder.reshape(count, ()) if isinstance(count, Value) else builder.full((), count, torch.float64)
            builder.output(builder.cast(weight, torch.float64), f"{WEIGHT} {number})")


def report_loss_count(program: Program) -> None:
    """If the first scalar that a model returns is one mean, add an output for the count that it is over."""
    scalars = [op for op in program.find("output") if op["name"].startswith(OUTPUT) and op["value"].numel == 1]
    terms = list(_terms(scalars[0]["value"], 1.0)) if scalars else []
    from_batch = program.downstream([entry.value for entry in program.inputs])
    if len(terms) == 1 and isinstance(count := _count_of(terms[0][0], from_batch), Value):
        builder = Builder(program).before(scalars[0])
        builder.output(builder.call(aten.detach.default, count), LOSS_COUNT)


def _terms(value: Value, factor: float) -> Iterator[tuple[Value, float]]:
    op = value.producer
    if op is None or any(operand.numel != 1 for operand in op.operands) or _is_division_by_count(op):
        yield value, factor
    elif op.record.is_cast or (op.record.rearranges and len(op.operands) == 1) or op.kind in _PASSED_THROUGH:
        yield from _terms(op.operands[0], -factor if op.kind == "aten.neg" else factor)
    elif op.kind in ("aten.add", "aten.sub") and len(op.operands) == 2 and _is_number(alpha := op.args.get("alpha", 1)):
        yield from _terms(op["self"], factor)
        yield from _terms(op["other"], factor * alpha * (1 if op.kind == "aten.add" else -1))
    elif op.kind == "aten.mul" and isinstance(op["self"], Value) and _is_number(op["other"]):
        yield from _terms(op["self"], factor * op["other"])
    elif op.kind == "aten.div" and _is_true_division(op) and _is_number(op["other"]) and _has_a_mean(op["self"]):
        yield from _terms(op["self"], factor / op["other"])
    else:
        yield value, factor


def _has_a_mean(value: Value) -> bool:
    """A sum over a plain number may be a mean over the samples, written out."""
    return all(term.producer is not None and _is_division_by_count(term.producer) for term, _ in _terms(value, 1.0))


def _is_number(item: Any) -> bool:
    return type(item) in (int, float) and item != 0


def _is_true_division(op: Op) -> bool:
    return op.kind == "aten.div" and isinstance(op["self"], Value) and op.args.get("rounding_mode") is None


def _is_division_by_count(op: Op) -> bool:
    if not _is_true_division(op):
        return False
    return isinstance(op["other"], Value | SymbolicSize) or op.tags.get(COUNT, (None,))[0] == op.result.name


def _count_of(value: Value, from_batch: set[Value]) -> Any:
    op = value.producer
    if op is None or value not in from_batch or not _is_division_by_count(op):
        return None
    if not isinstance(count := op["other"], Value):
        return count
    # A count is often clamped, or given a little extra, to keep it from being zero.
    while (source := count.producer) is not None and len(source.operands) == 1 and _only_guards(source):
        count = source.operands[0]
    is_mean = op.tags.get(COUNT, (None,))[0] == op.result.name
    return count if count in from_batch and (is_mean or _counts(count)) else None


def _counts(value: Value) -> bool:
    """Whether it is a sum, or the size of what a mask has picked."""
    if (op := value.producer) is None:
        return False
    if op.kind == "meshpass.formula":
        return all(map(_counts, op.operands))
    return op.kind == "aten.sum" or (op.kind == "function" and not value.is_differentiable)


def _only_guards(op: Op) -> bool:
    return op.record.is_cast or op.record.rearranges or op.kind in ("aten.clamp", "aten.clamp_min", "aten.add")


def _is_summed_loss(value: Value) -> bool:
    return value.producer is not None and value.producer.args.get("reduction") == SUM

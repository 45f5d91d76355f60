"""Which values of a forward program need a gradient."""

from __future__ import annotations

from meshpass.ir import Program, Role, Value
from meshpass.ops import differentiable_results


def micro_loss(program: Program) -> Value:
    """One micro-batch's term of the loss."""
    term: Value = next(op["value"] for op in program.find("accumulate") if op["key"] == "loss")
    return term


def needing_gradient(program: Program) -> set[Value]:
    """The values on a differentiable path from a trainable parameter to the loss."""
    reached = {state.value for state in program.states.values() if state.trainable}
    if not reached:  # A program that only predicts has no loss.
        return set()
    ops = [op for op in program.ops if op.role is Role.FORWARD and op.results]
    for op in ops:
        if wrt := tuple(i for i, value in enumerate(op.operands) if value in reached):
            carries = differentiable_results(op, wrt)
            reached.update(value for value, carried in zip(op.results, carries, strict=True) if carried)
    needed = {micro_loss(program)} & reached
    for op in reversed(ops):
        if not needed.isdisjoint(op.results):
            needed.update(value for value in op.operands if value in reached)
    return needed

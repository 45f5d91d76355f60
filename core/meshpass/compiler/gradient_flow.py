"""Which values of a forward program need a gradient."""

from __future__ import annotations

from meshpass.ir import Program, Role, Value
from meshpass.ops import differentiable_results

GIVEN_AS = "gradient.given_as"
"""The tag of an op whose result's gradient the caller wants, under this name."""


def micro_loss(program: Program) -> Value:
    """One micro-batch's term of the loss."""
    term: Value = next(op["value"] for op in program.find("accumulate") if op["key"] == "loss")
    return term


def sources_of_gradient(program: Program) -> dict[Value, str]:
    """The trainable parameters, and the inputs that need a gradient, each with its name."""
    inputs = {op.result: op.tags[GIVEN_AS] for op in program.find("to_local") if GIVEN_AS in op.tags}
    return {state.value: name for name, state in program.states.items() if state.trainable} | inputs


def carrying_gradient(program: Program) -> set[Value]:
    """The values from which a differentiable path leads back to one of those."""
    reached = set(sources_of_gradient(program))
    for op in program.ops if reached else ():
        if (
            op.role is Role.FORWARD
            and op.results
            and (wrt := tuple(i for i, v in enumerate(op.operands) if v in reached))
        ):
            carries = differentiable_results(op, wrt)
            reached.update(value for value, carried in zip(op.results, carries, strict=True) if carried)
    return reached


def needing_gradient(program: Program) -> set[Value]:
    """Those of them that lead on to the loss."""
    if not (reached := carrying_gradient(program)):  # A program that only predicts has no loss.
        return set()
    needed = {micro_loss(program)} & reached
    for op in reversed(program.ops):
        if op.role is Role.FORWARD and not needed.isdisjoint(op.results):
            needed.update(value for value in op.operands if value in reached)
    return needed

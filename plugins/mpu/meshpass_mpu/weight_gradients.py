"""Computing weight gradients while the input gradient is being reduced."""

from __future__ import annotations

from dataclasses import dataclass

from meshpass.plugin import Context, Op, Phase, PrePass, Program, Role, Value
from meshpass_mpu.graph import AXIS


@dataclass(frozen=True)
class DelayWeightGradients(PrePass):
    """Moves the columns' weight gradients to just after the start of their input gradient's reduction.

    `dx, dw, reduce dx, use dx` becomes `dx, reduce dx, dw, use dx`, and only the use waits.
    """

    name = "mpu.weight_gradients"
    symbolic_sizes = True
    when = "step"
    before = ("gradients formed",)

    def apply(self, program: Program, context: Context) -> None:
        since_last: list[Op] = []
        for op in program.ops:
            if op.role is not Role.BACKWARD or op.phase is not Phase.MICRO:
                continue
            if op.kind == "reshard" and _is_partial(op["value"]) and not _is_partial(op.result):
                for delayed in reversed(_delayable(op, since_last)):
                    program.insert(delayed, op.next)
                since_last = []
            else:
                since_last.append(op)


def _is_partial(value: Value) -> bool:
    return AXIS in value.layout.partial_axes


def _terms(reduction: Op) -> set[Op]:
    """The ops that compute the partial sum which `reduction` takes."""
    found: set[Op] = set()
    pending = [reduction["value"]]
    while pending:
        op = pending.pop().producer
        if op is not None and op not in found:
            found.add(op)
            pending += filter(_is_partial, op.operands)
    return found


def _delayable(reduction: Op, earlier: list[Op]) -> list[Op]:
    """Among `earlier`, the weight gradients beside the terms of `reduction`, and the ops that use those."""
    siblings = {user for term in _terms(reduction) if term.kind == "backward" for user in term["residuals"].users}
    delayed: dict[Op | None, None] = {}
    for op in (*earlier, reduction):
        is_weight_gradient = op in siblings and op.tags.get("gradient.of_weights")
        if is_weight_gradient or any(value.producer in delayed for value in op.operands):
            delayed[op] = None
    return [] if reduction in delayed else [op for op in earlier if op in delayed]

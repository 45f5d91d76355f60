"""The values that follow from the batch alone, and the masks among them."""

from __future__ import annotations

import math

import torch

from meshpass.plugin import Op, Phase, Program, Value, typical
from meshpass_unpad.live import HIDDEN, Mask

_PLAIN = ("annotate", "to_local")


class Known:
    """Answers for one forward program.

    Attributes:
        samples: how many a micro-batch has.
        weighted: the values that are computed from a parameter.
        from_batch: those that are computed from the batch.
        masked: the ops that `masks_in` has found to mask scores. What they give for a hidden key has to stay.
    """

    def __init__(self, program: Program) -> None:
        states = program.states.values()
        self.weighted = program.downstream([state.value for state in states if state.kind == "parameter"])
        self.from_batch = program.downstream([entry.value for entry in program.inputs])
        inputs = [entry for entry in program.inputs if entry.value.shape and entry.position is not None]
        sizes = [e.value.shape[0] for e in inputs if e.phase is Phase.MICRO] or [e.value.shape[0] for e in inputs]
        self.samples: int = max(sizes, key=sizes.count, default=1)
        # A buffer lies on one stage, and a mask is made again on each.
        has_stages = any(op.stage for op in program.ops)
        unsteady = [state.value for state in states if state.kind != "constant" and has_stages]
        unsteady += [op["state"] for op in program.find("write_state")]
        for op in program.ops:
            if op.is_random or op.record.has_effect or (op.target is None and op.kind not in _PLAIN):
                unsteady += op.results
        self.masked: set[Op] = set()
        self._unknown = self.weighted | program.downstream(unsteady)

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and value not in self._unknown

    def is_data(self, value: object) -> bool:
        """Whether it is known, and depends on what the batch holds."""
        return value in self and value in self.from_batch

    def flops_of(self, op: Op) -> float:
        """Foreign code that takes a matrix of weights is taken to multiply its rows by that."""
        weights = [v for v in op.operands if v not in self.from_batch and len(v.shape) == 2] if is_function(op) else []
        rows = [v for v in op.operands if v in self.from_batch and v.is_differentiable and v.shape] if weights else []
        return 2.0 * typical(weights[0].numel) * math.prod(typical(rows[0].shape[:-1])) if rows else op.flops

    def masks_in(self, scores: Value) -> tuple[Mask, ...] | None:
        """The masks that have been applied to attention scores. None if there may be one that cannot be read."""
        if scores in self:
            return (Mask(scores, is_finite=scores.dtype is not torch.bool),)
        if (op := scores.producer) is None:
            return ()
        own, sources = self._mask_of(op)
        if not sources:
            return None if self._may_be_masked(scores) else ()
        self.masked.add(op)
        for source in sources:
            if (found := self.masks_in(source)) is None:
                return None
            own += found
        return own

    def _mask_of(self, op: Op) -> tuple[tuple[Mask, ...], tuple[Value, ...]]:
        """The mask that the op applies, and the scores that it hands on."""
        if op.record.is_cast or op.kind in ("annotate", "aten.expand") or (op.kind == "aten.add" and op["alpha"] == 1):
            return (), () if len(op.operands) < 2 and op.kind == "aten.add" else op.operands
        choices = []
        if op.kind == "aten.masked_fill":
            choices = [(op["mask"], True, op["value"], op["self"])]
        elif op.kind == "aten.where":
            choices = [
                (op["condition"], True, op["self"], op["other"]),
                (op["condition"], False, op["other"], op["self"]),
            ]
        for condition, hides, fill, scores in choices:
            number = constant_of(fill)
            if condition in self and number is not None and number <= HIDDEN and isinstance(scores, Value):
                return (Mask(condition, hides, math.isfinite(number)),), (scores,)
        return (), ()

    def _may_be_masked(self, value: Value) -> bool:
        op = value.producer
        if value in self:
            return value.is_differentiable and len(value.shape) > 1
        if op is None or op.record.flops or op.record.is_lookup:
            return False
        is_choice = op.kind in ("aten.masked_fill", "aten.where") or op.target is None
        return is_choice or any(map(self._may_be_masked, op.operands))


def is_function(op: Op) -> bool:
    """Whether it is an `autograd.Function` that takes only tensors and constants."""
    return op.kind == "function" and op["call"].body is None and not op["call"].check and not op.args.get("sizes")


def constant_of(item: object) -> float | None:
    """The number that a tensor is filled with, or that `item` is."""
    if isinstance(item, Value) and (op := item.producer) is not None:
        if op.record.is_cast or op.record.rearranges or op.kind == "aten.expand":
            return constant_of(op.operands[0])
        item = op.args.get("fill_value") if op.kind == "aten.full" else None
    return item if isinstance(item, int | float) else None

"""Rounding a weight where it is stored, once a step, so that it travels in float8."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from meshpass.plugin import Builder, Op, Phase, Program, Role, Value
from meshpass_float8.recipes import Rounding
from meshpass_float8.scaled import Scaled, call, round_to_float8, scale_layout, scale_shape

_PERMUTE = torch.ops.aten.permute.default


class Weights:
    """Turns `stored, cast, gather, product` into `stored, round, gather, product`.

    The float8 numbers take the way that the weight took, and at the same places, so they are freed as it was.
    The scales are small, and take it once, ahead of the micro-batches.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._builder = program, Builder(program)
        writes = [op["state"] for op in program.find("write_state") if op.phase is not Phase.AFTER]
        self._changing = program.downstream([*writes, *(entry.value for entry in program.inputs)])
        self._known = set(program.ops)
        self._made: dict[Hashable, Scaled] = {}
        self._scales: dict[Hashable, Value] = {}
        self._transpositions: dict[Op, None] = {}
        self.gathered: set[Value] = set()
        """The stored weights that travel in float8."""

    def is_steady(self, value: Value) -> bool:
        """Whether `value` is a weight that the micro-batches find ready, however it is moved or cast on its way."""
        while (op := _step_to(value)) is not None:
            value = op.operands[0]
        is_ready = self._program.phase_of(value) is Phase.BEFORE and value not in self._changing
        return is_ready and not value.layout.partial_axes

    def rounded(self, value: Value, rounding: Rounding, dims: tuple[int, ...], reader: Op) -> Scaled:
        """A steady weight in float8, with one scale along `dims`."""
        if (key := (value, rounding, dims)) not in self._made:
            if (op := _step_to(value)) is None:
                early = self._builder.before(reader, phase=Phase.BEFORE, role=Role.FORWARD, tags={})
                self._made[key] = round_to_float8(early, value, rounding, dims)
            else:
                self._made[key] = self._along(op, rounding, dims)
        return self._made[key]

    def _along(self, op: Op, rounding: Rounding, dims: tuple[int, ...]) -> Scaled:
        """What `op` does to a weight, done to its float8 numbers and its scale."""
        source, dist = op.operands[0], op.result.layout
        here, early = self._builder.before(op), self._builder.before(op, phase=Phase.BEFORE, role=Role.FORWARD, tags={})
        if op.kind == "aten.permute":
            self._transpositions[op] = None
            numbers, scale = self.rounded(source, rounding, tuple(sorted(1 - dim for dim in dims)), op)
            shape, laid = scale_shape(op.result.shape, dims), scale_layout(dist, dims)
            scale = call(early, _PERMUTE, shape, laid, scale, [1, 0])
            return Scaled(call(here, _PERMUTE, op.result.shape, dist, numbers, [1, 0]), scale)
        numbers, scale = self.rounded(source, rounding, dims, op)
        if op.record.is_cast or op.kind == "annotate":
            return Scaled(numbers, scale)
        if set(source.layout.order) - set(dist.order):
            self.gathered.add(_origin(source))
        if (laid := scale_layout(dist, dims)) != scale.layout:
            if (scale, laid) not in self._scales:
                self._scales[scale, laid] = early.relayout(op.kind, scale, laid)
            scale = self._scales[scale, laid]
        return Scaled(here.relayout(op.kind, numbers, dist), scale)

    def finish(self) -> None:
        """Call it once all products are in place."""
        for op in self._transpositions:
            _spell_out_backward(self._program, op)
        self._sort_into_waves()

    def _sort_into_waves(self) -> None:
        """All maxima, then all their reductions, and so on. Collectives that stand side by side can become one."""
        program = self._program
        first = next((op for op in program.ops if op.phase is not Phase.BEFORE), None)
        # A linear may itself run ahead of the micro-batches, and then what it needs has to stay ahead of its users.
        older = [op for op in self._known if op.phase is Phase.BEFORE]
        staying = self._known.union(program.upstream([value for op in older for value in op.operands]))
        waves: dict[Op | None, int] = {}
        for op in program.ops:
            if op.phase is Phase.BEFORE and op not in staying:
                ready = max((waves.get(value.producer, -1) + 1 for value in op.operands), default=0)
                waves[op] = ready + (ready % 2 != (op.kind == "reshard"))
        for op in sorted(filter(None, waves), key=waves.__getitem__):
            program.insert(op, first)


def _step_to(value: Value) -> Op | None:
    """The op that gives `value`, if it only moves, casts or transposes a matrix."""
    op = value.producer
    if op is None or len(op.operands) != 1 or value.layout.partial_axes or op.operands[0].layout.partial_axes:
        return None
    is_transposition = op.kind == "aten.permute" and op["dims"] == [1, 0]
    keeps_layout = op.kind == "annotate" or (op.record.is_cast and op.operands[0].is_differentiable)
    if keeps_layout:
        return op if op.operands[0].layout == value.layout else None
    return op if is_transposition or op.kind in ("reshard", "alias") else None


def _origin(value: Value) -> Value:
    return value if (op := _step_to(value)) is None else _origin(op.operands[0])


def _spell_out_backward(program: Program, transposition: Op) -> None:
    """Its backward ops would keep it, and so the gather of its operand in high precision."""
    for op in list(transposition.residuals.users if transposition.residuals else ()):
        (cotangent,), gradient = op["cotangents"], op.result
        gradient.replace_uses(
            call(Builder(program).before(op), _PERMUTE, gradient.shape, gradient.layout, cotangent, [1, 0])
        )
        program.erase(op)

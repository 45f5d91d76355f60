"""Shares as DDP has them: a rank's results are its own, and only `SyncBatchNorm` looks at the others' samples."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from meshpass.capture.paths import CHECK
from meshpass.compiler.shares.by_totals import ByTotals, is_count
from meshpass.ir import Builder, Op, Program, Value
from meshpass.layout import Replicate, Shard
from meshpass.ops import RuleTable
from meshpass.ops.batch_norm import MOMENTS, NORMALISE, note_alone

aten = torch.ops.aten


class OwnShares(ByTotals):
    """`synchronised` has the paths of the modules whose batch statistics are those of all ranks."""

    def __init__(
        self, program: Program, rules: RuleTable, samples: Sequence[Value], synchronised: Collection[str]
    ) -> None:
        super().__init__(program, rules, samples, False)
        self._synchronised = synchronised
        self._is_first: Value | None = None

    def as_own(self, builder: Builder, value: Value) -> Value:
        """The value inside the region, so that its gradient may differ from rank to rank."""
        return value if value in self.own else self.enter(builder, value)

    def leave(self, builder: Builder, value: Value) -> Value:
        """The value outside the region, where each rank still has its own."""
        return self._edge(builder, "from_local", self.as_own(builder, value), Replicate())

    def visit(self, op: Op) -> None:
        builder = Builder(self.program).before(op)
        if op.kind == "write_state" and op["value"] in self.own:
            op.set_args(value=self._of_first_rank(builder, op["value"]))
        elif op.kind == "output" and op["name"].startswith(CHECK):
            super().visit(op)
        elif op.results:
            # Each rank draws its own numbers, and gives eager code its own gradients.
            if op.is_random:
                op.set_operands([self.as_own(builder, value) for value in op.operands])
            super().visit(op)
            if op.is_random and not op.operands:
                op.tags["random.own_axes"] = tuple(self.axes)
                op.result.replace_uses(self.enter(Builder(self.program).after(op), op.result))

    def rewrite(self, op: Op, builder: Builder) -> None:
        if op.operands and op.operands[0] in self._statistics and is_count(op):
            op.result.replace_uses(self._over_count(builder, op.operands[0], op))
        elif self.own.isdisjoint(op.operands):
            return
        elif op.target is MOMENTS and op.origin.module in self._synchronised:
            self._statistics.add(total := self.total(Builder(self.program).after(op), op.result))
            op.result.replace_uses(total)
        else:
            if op.target is NORMALISE and op["means"] in self.own:
                note_alone(op)
            self.own.update(op.results)

    def _of_first_rank(self, builder: Builder, value: Value) -> Value:
        """DDP broadcasts rank 0's buffers. As a sum, that can share a bucket with the others."""
        if not self.axes:
            return value
        for axis in self.axes if self._is_first is None else ():
            positions = builder.call(aten.arange.default, self.program.mesh.size(axis))
            position = builder.reshape(builder.to_local(positions, {axis: Shard(0)}, (1,)), ())
            here = builder.call(aten.eq.Scalar, position, 0)
            self._is_first = builder.call(aten.logical_and.default, here, self._is_first) if self._is_first else here
        wide = builder.cast(value, torch.uint8) if value.dtype is torch.bool else value
        term = builder.call(aten.where.self, self._is_first, wide, builder.full((), 0, wide.tensor_dtype))
        return builder.cast(self.total(builder, term), value.tensor_dtype)

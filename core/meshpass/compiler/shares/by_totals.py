"""Shares in which the samples cannot be followed: an entry has no row for each, or their number is static.

Each share is then computed alone, but for batch norm and for the sums and counts that the results are made of.
"""

from __future__ import annotations

from typing import Any

import torch

from meshpass.compiler.shares.region import Shares
from meshpass.ir import Builder, Op, Value
from meshpass.layout import SymbolicSize
from meshpass.layout.symbolic import sizes_in
from meshpass.ops.batch_norm import MOMENTS
from meshpass.ops.sums import COUNT, reduced_dims

aten = torch.ops.aten


class ByTotals(Shares):
    """`_of_one_sample` has the values of a loop over the samples, and `_scaled` those that may hold a count already."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._of_one_sample: set[Value] = set()
        self._scaled: set[Value] = set()
        self._statistics: set[Value] = set()

    def rewrite(self, op: Op, builder: Builder) -> None:
        if op.operands and op.operands[0] in self._statistics and is_count(op):
            op.result.replace_uses(self._over_count(builder, op.operands[0], op))
        if self.own.isdisjoint(op.operands):
            return
        if op.target is MOMENTS:
            self._statistics.add(total := self.total(Builder(self.program).after(op), op.result))
            op.result.replace_uses(total)
            return
        self.own.update(op.results)
        picks_one = op.kind in ("aten.select", "aten.unbind") and op["dim"] == 0 and self.has_only_samples
        if picks_one or (op.kind not in ("aten.stack", "aten.cat") and not self._of_one_sample.isdisjoint(op.operands)):
            self._of_one_sample.update(op.results)
        scales = op.kind in ("aten.div", "aten.mul") and (
            len(op.operands) == 1 or not all(v.shape for v in op.operands)
        )
        if scales or not (op.record.flops or self._scaled.isdisjoint(op.operands)):
            self._scaled.update(op.results)
        has_rows = bool(op.results[0].shape)
        pools = op.kind == "aten.sum" and has_rows and 0 in reduced_dims(op) and op.result not in self._of_one_sample
        spreads = has_rows and any(v in self.own and v in self.weighted and not v.shape for v in op.operands)
        if pools or (spreads and op.kind not in ("aten.stack", "aten.reshape")):
            self.alone = self.alone or op

    def combined(self, builder: Builder, value: Value) -> Value:
        op = value.producer
        if value not in self.own:
            return value
        if op is None or value.shape or value in self._of_one_sample or not self._of_one_sample.isdisjoint(op.operands):
            return super().combined(builder, value)
        if op.kind == "aten.div" and op.args.get("rounding_mode") is None and self._is_sum(op["self"]):
            total, count = op["self"], op["other"]
            if is_count(op):
                return self._over_count(builder, self.total(builder, total), op)
            if count in self.own and not count.shape:
                return builder.call(aten.div.Tensor, self.total(builder, total), self.total(builder, count))
            # That number may be this share's count, or a constant. A mean over the ranks suits the first.
            return super().combined(builder, value)
        own = frozenset(position for position, operand in enumerate(op.operands) if operand in self.own)
        rule = self.rules.rule(op)
        is_linear = op.record.adds or (rule is not None and any(own <= group for group in rule.linear))
        if is_linear and not any(operand.shape for operand in op.operands) and not sizes_in(dict(op.args)):
            if op.kind == "aten.mul" and self._is_sum(op.operands[min(own)]):
                return super().combined(builder, value)
            return builder.clone(op, [self.combined(builder, operand) for operand in op.operands]).result
        if self._is_sum(value) and value not in self._scaled:
            return self.total(builder, value)
        return super().combined(builder, value)

    def _is_sum(self, value: Value) -> bool:
        """Whether it is one number that adds up rows."""
        if (op := value.producer) is None or value.shape or value not in self.own:
            return False
        if op.record.is_cast or (op.record.adds and len(op.operands) == 2):
            return all(map(self._is_sum, op.operands))
        rule = self.rules.rule(op)
        return (
            rule is not None
            and rule.reduction == "sum"
            and any(operand.shape for operand in op.operands)
            and ("call" in op.args or op.kind == "aten.sum" or any(map(rule.is_reduced, rule.factors)))
        )

    def _over_count(self, builder: Builder, total: Value, division: Op) -> Value:
        number: Any = division["other"]
        less = -int(number.formula.as_coeff_Add()[0]) if isinstance(number, SymbolicSize) else division.tags[COUNT][1]
        count = builder.call(aten.sub.Tensor, self.summed(builder, number + less), less)
        return builder.call(aten.div.Tensor, total, builder.cast(count, division.result.tensor_dtype))


def is_count(op: Op) -> bool:
    """Whether it divides by a number of elements."""
    is_division = op.kind == "aten.div" and len(op.operands) == 1
    return is_division and (op.tags.get(COUNT, (None,))[0] == op.result.name or isinstance(op["other"], SymbolicSize))

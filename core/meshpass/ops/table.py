"""Looking up the rule of an op."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from meshpass.ir import Op, OpTable
from meshpass.ir.signature import freeze
from meshpass.ops.elementwise import pointwise
from meshpass.ops.rule import Rule, RuleFunction


class RuleTable:
    """Rules by op kind. Ops that torch marks as pointwise need no entry."""

    def __init__(self, functions: Mapping[str, RuleFunction]) -> None:
        self.functions = dict(functions)
        self._rules: dict[Hashable, Rule | None] = {}

    @classmethod
    def of(cls, table: OpTable) -> RuleTable:
        """The rules in these records."""
        return cls({kind: record.rule for kind, record in table.records.items() if record.rule})

    def rule(self, op: Op) -> Rule | None:
        """The rule of `op`, or None if it must run on full operands."""
        function = self.functions.get(op.kind)
        if function is None and op.record.is_pointwise:
            function = pointwise
        if function is None:
            return None
        if op.target is None:
            return function(op)
        key = (op.target, freeze(op.args))
        if key not in self._rules:
            self._rules[key] = function(op)
        return self._rules[key]

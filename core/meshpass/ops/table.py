"""Looking up the rule of an op."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from meshpass.ir import Op, OpTable
from meshpass.ir.signature import freeze
from meshpass.ops.derived import derived_rule
from meshpass.ops.elementwise import pointwise
from meshpass.ops.probe import rule_of_rows
from meshpass.ops.rule import Rule, RuleFunction

ROWS = "samples.rows"
"""Tags foreign code that is known to treat samples alone, with that code and its `RowDims`. None keeps an op whole."""

OTHER_ROWS = "probe.rows"
"""The same for a second dim, such as the positions."""


class RuleTable:
    """Rules by op kind. An ATen op with no entry gets the rule that a probe finds."""

    def __init__(self, functions: Mapping[str, RuleFunction]) -> None:
        self.functions = dict(functions)
        self._rules: dict[Hashable, Rule | None] = {}

    @classmethod
    def of(cls, table: OpTable) -> RuleTable:
        """The rules in these records."""
        return cls({kind: record.rule for kind, record in table.records.items() if record.rule})

    def rule(self, op: Op) -> Rule | None:
        """The rule of `op`, or None if it must run on full operands."""
        if ROWS in op.tags or OTHER_ROWS in op.tags:
            code, tagged = op.args.get("call", op.target), filter(None, map(op.tags.get, (ROWS, OTHER_ROWS)))
            if found := [rows for own, rows in tagged if own == code]:
                return None if None in found else rule_of_rows(op, found)
        function = self.functions.get(op.kind)
        if function is None and op.record.is_pointwise:
            function = pointwise
        if op.target is None:
            return function(op) if function else None
        key = (op.target, freeze(op.args))
        if key not in self._rules:
            self._rules[key] = (function(op) if function else None) or derived_rule(op)
        return self._rules[key]

"""Telling when two values are computed in the same way."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from meshpass.ir.op import Op, Value, map_values
from meshpass.ir.signature import freeze


class Spellings:
    """Numbers values by how they are computed, so that one that is computed twice is seen to be the same."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Value, int] = {}

    def number(self, key: Hashable) -> int:
        """The number of any key."""
        return self._numbers.setdefault(key, len(self._numbers))

    def of_op(self, op: Op, operands: Sequence[Hashable]) -> Hashable:
        """The key of an op on operands with these keys."""
        static = freeze({name: map_values(argument, lambda _: None) for name, argument in op.args.items()})
        return op.target or op.kind, static, tuple(operands)

    def of(self, value: Value) -> int:
        """The number of a value."""
        unseen = [value]
        while unseen:
            op = (last := unseen[-1]).producer
            if last in self._known or op is None or op.is_random:
                self._known.setdefault(unseen.pop(), self.number(last))
            elif missing := [operand for operand in op.operands if operand not in self._known]:
                unseen += missing
            else:
                key = self.of_op(op, [self._known[operand] for operand in op.operands])
                self._known[unseen.pop()] = self.number((key, op.results.index(last)))
        return self._known[value]

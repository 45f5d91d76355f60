"""Experts that apply the same ops to rows of their own, as one set of ops on all rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshpass.capture.experts.idle_turns import routed_tags
from meshpass.capture.experts.turns import Expert
from meshpass.capture.spans import found_in
from meshpass.ir import Builder, Value
from meshpass.ir.spellings import Spellings

aten = torch.ops.aten
_PRODUCTS = {"aten.linear": "weight", "aten.matmul": "other", "aten.mm": "mat2"}


class Stacked:
    """The experts' weights, side by side.

    Attributes:
        slots: for each use of a weight, what each expert has there. It has one entry where all have the same.
        numbers: the experts' places in the tensors that their weights are slices of, if they all are.
        count: the length of those tensors, or else the number of experts.
    """

    def __init__(self, experts: Sequence[Expert], spellings: Spellings) -> None:
        self._first = experts[0]
        columns = zip(*(expert.weights for expert in experts), strict=True)
        self.slots = [column if len(set(map(spellings.of, column))) > 1 else column[:1] for column in columns]
        places = {_places(slot) for slot in self.slots if len(slot) > 1}
        self.numbers: tuple[int, ...] | None
        self.count, self.numbers = (places.pop() if len(places) == 1 else None) or (len(experts), None)

    def fits(self) -> bool:
        """Whether each weight that differs between them is the matrix of a product, or an entry for each feature."""
        slots = iter(self.slots)
        for op in self._first.ops:
            own = [value for value in op.operands if not found_in(value.shape) and len(next(slots)) > 1]
            is_product = op.kind in _PRODUCTS and op[_PRODUCTS[op.kind]] in own and found_in(op.operands[0].shape)
            is_routed = is_product and all(len(value.shape) == 2 for value in op.operands[:2])
            is_scaled = op.record.is_pointwise and all(len(v.shape) + 1 == len(op.results[0].shape) for v in own)
            if own and not (is_routed or is_scaled):
                return False
        return True

    def _table(self, builder: Builder, slot: Sequence[Value]) -> Value:
        if self.numbers is not None and (select := slot[0].producer) is not None:
            return select.operands[0]
        return builder.call(aten.stack.default, list(slot))

    def applied(self, start: Builder, rows: Value, choices: Value) -> list[Value]:
        """The first expert's values, for all choices."""
        made, slots = {self._first.rows: rows}, iter(self.slots)
        for op in self._first.ops:
            builder, operands, product = start.like(op, tags=routed_tags(op)), [], None
            for value in op.operands:
                if value in made or len(slot := next(slots)) == 1:
                    operands.append(made.get(value, value))
                elif op.kind in _PRODUCTS and value is op[_PRODUCTS[op.kind]]:
                    table = self._table(builder, slot)
                    table = builder.call(aten.transpose.int, table, 1, 2) if op.kind == "aten.linear" else table
                    product = builder.call(torch.ops.meshpass.routed_product.default, operands.pop(), table, choices)
                else:
                    operands.append(builder.call(aten.index.Tensor, self._table(builder, slot), [choices]))
            if product is not None:
                made[op.result] = builder.call(aten.add.Tensor, product, *operands) if operands else product
            else:
                twin = builder.clone(op, operands, [(rows.shape[0], *value.shape[1:]) for value in op.results])
                made.update(zip(op.results, twin.results, strict=True))
        return [made[value] for value in self._first.values]


def _places(slot: Sequence[Value]) -> tuple[int, tuple[int, ...]] | None:
    """The length of the one tensor that these are slices of, and where each lies in it."""
    selects = [op for value in slot if (op := value.producer) and op.kind == "aten.select" and op["dim"] == 0]
    if (
        len(selects) < len(slot)
        or len({op["self"] for op in selects}) > 1
        or any(type(op["index"]) is not int for op in selects)
    ):
        return None
    count = selects[0]["self"].shape[0]
    return count, tuple(op["index"] % count for op in selects)

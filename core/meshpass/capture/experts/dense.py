"""A layer that runs every expert on every token, with a gate of exactly zero where the router has not chosen it.

The sum over all experts is then the sum over the chosen. So the ops before it get `k` in the place of the number of
experts, and a product with all experts' weights becomes a `routed_product`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import torch

from meshpass.capture.experts.grids import Grid, Places, sums_of_chosen_pairs
from meshpass.ir import Builder, Op, Program, Value
from meshpass.layout import Replicate, Shape, Shard
from meshpass.ops import RuleTable

aten = torch.ops.aten


def route_dense_layers(program: Program) -> None:
    """Replace each such sum. The ops before it stay for any other use."""
    if not program.find("aten.scatter"):
        return
    for grid, total, laid in sums_of_chosen_pairs(program, RuleTable.of(program.records)):
        from_batch = program.downstream([entry.value for entry in program.inputs])
        narrowing = _Narrowing(grid, Builder(program).before(total), from_batch)
        if len(total.results) == 1 and (made := narrowing.twins(total, laid)) and narrowing.has_routed:
            total.result.replace_uses(made[0])


class _Narrowing:
    """Makes, for a tensor of all pairs, its twin of the chosen ones."""

    def __init__(self, grid: Grid, builder: Builder, from_batch: Collection[Value]) -> None:
        self._grid, self._builder, self._from_batch = grid, builder, from_batch
        self._sizes = tuple(grid.chosen.shape[dim] for dim in grid.dims)
        self._twins: dict[tuple[Value, Places], Value] = {}
        self._choices: dict[tuple[int, ...], Value] = {}
        self.has_routed = False

    def twins(self, op: Op, laid: dict[Value, Places]) -> Sequence[Value] | None:
        """Of the op's results, if it can run on the chosen pairs."""
        if any(self._grid.factors(value.shape, places) is None for value, places in laid.items()):
            return None
        per_expert = [value for value in op.operands if isinstance(laid[value][0], Shard) and not _is_full(laid[value])]
        builder, shapes = self._builder.like(op), [self._shape(value, laid[value]) for value in op.results]
        if not per_expert:
            return builder.clone(op, [self._twin(value, laid[value]) for value in op.operands], shapes).results
        order = self._order(op.results[0], laid[op.results[0]])
        if order is None or any(v in self._from_batch or set(laid[v][1:]) - {Replicate()} for v in per_expert):
            return None
        if op.kind in ("aten.bmm", "aten.matmul", "aten.einsum") and (len(op.operands), len(per_expert)) == (2, 1):
            return self._product(builder, op, per_expert[0], laid, order)
        if not op.record.is_pointwise or len(op.results) != 1:
            return None
        last = max(place.dim for place in laid[op.result] if isinstance(place, Shard))
        lead, row_dims = shapes[0][: last + 1], len(shapes[0]) - last - 1

        def operand(value: Value) -> Value:
            if value not in per_expert:
                return self._twin(value, laid[value])
            row = value.shape[len(value.shape) - row_dims :]
            table = builder.reshape(value, (self._grid.sizes[0], *row))
            return builder.reshape(builder.call(aten.index.Tensor, table, [self._flat_choices(order)]), (*lead, *row))

        return builder.clone(op, [*map(operand, op.operands)], shapes).results

    def _twin(self, value: Value, places: Places) -> Value:
        if not isinstance(places[0], Shard):
            return value
        if (value, places) not in self._twins:
            op = value.producer
            laid = op and self._grid.through(op, value, places)
            if op and laid and (made := self.twins(op, laid)):
                self._twins.update({(old, laid[old]): new for old, new in zip(op.results, made, strict=True)})
            else:
                self._twins[value, places] = self._repeated(value, places[0]) or self._gathered(value, places)
        return self._twins[value, places]

    def _shape(self, value: Value, places: Places) -> Shape:
        shape, experts = list(value.shape), places[0]
        if isinstance(experts, Shard):
            shape[experts.dim] = shape[experts.dim] // self._grid.sizes[0] * self._sizes[0]
        return tuple(shape)

    def _repeated(self, value: Value, experts: Shard) -> Value | None:
        op = value.producer
        if (
            op is None
            or op.kind != "aten.repeat"
            or (experts.outer, op["repeats"][experts.dim]) != (1, self._grid.sizes[0])
        ):
            return None
        repeats = [self._sizes[0] if dim == experts.dim else times for dim, times in enumerate(op["repeats"])]
        return self._builder.like(op).call(aten.repeat.default, op["self"], repeats)

    def _gathered(self, value: Value, places: Places) -> Value:
        builder, factors = self._builder, self._grid.factors(value.shape, places) or []
        numbers = [number for number, _ in factors]
        index = self._chosen_in([number for number in numbers if number is not None])
        index = builder.reshape(index, [1 if number is None else self._sizes[number] for number in numbers])
        if None in numbers:
            index = builder.call(aten.expand.default, index, [n if i is None else self._sizes[i] for i, n in factors])
        apart = builder.reshape(value, [size for _, size in factors])
        picked = builder.call(aten.gather.default, apart, numbers.index(0), index)
        return builder.reshape(picked, self._shape(value, places))

    def _order(self, value: Value, places: Places) -> tuple[int, ...] | None:
        """The numbers of the places that it has, outermost first, if they come before all features."""
        numbers = [number for number, _ in self._grid.factors(value.shape, places) or []]
        order = tuple(number for number in numbers if number is not None)
        is_whole = all(isinstance(place, Shard) for place in places[1:])
        return order if is_whole and None not in numbers[: len(order)] else None

    def _chosen_in(self, order: Sequence[int]) -> Value:
        dims = self._grid.dims
        chosen = self._builder.reshape(self._grid.chosen, [self._grid.chosen.shape[dim] for dim in sorted(dims)])
        permutation = [sorted(dims).index(dims[number]) for number in order]
        is_kept = permutation == sorted(permutation)
        return chosen if is_kept else self._builder.call(aten.permute.default, chosen, permutation)

    def _flat_choices(self, order: tuple[int, ...]) -> Value:
        if order not in self._choices:
            self._choices[order] = self._builder.reshape(self._chosen_in(order), (math.prod(self._sizes),))
        return self._choices[order]

    def _product(
        self, builder: Builder, op: Op, weights: Value, laid: dict[Value, Places], order: tuple[int, ...]
    ) -> list[Value] | None:
        position, rule = op.operands.index(weights), self._grid.rules.rule(op)
        rows = op.operands[1 - position]
        own = self._order(rows, laid[rows])
        if rule is None or own not in (order, tuple(number for number in order if number)) or own is None:
            return None
        if (
            len(weights.shape) != 3
            or laid[weights][0] != Shard(0)
            or not rows.dtype == weights.dtype == op.result.dtype
        ):
            return None
        (_, first, second), summed, kept = rule.operands[position], rule.operands[1 - position][-1], rule.results[0][-1]
        width, pairs = rows.shape[-1], math.prod(self._grid.sizes)
        if (
            not first
            or first == second
            or {first, second} != {summed, kept}
            or any(n is None for n, _ in first + second)
        ):
            return None
        if (
            op.result.numel != pairs * op.result.shape[-1]
            or rows.numel != math.prod(self._grid.sizes[n] for n in own) * width
        ):
            return None
        picked = self._twin(rows, laid[rows])
        if own != order:
            picked = builder.reshape(picked, [*(self._sizes[number] if number else 1 for number in order), width])
            picked = builder.call(aten.expand.default, picked, [*(self._sizes[number] for number in order), width])
        product = builder.call(
            torch.ops.meshpass.routed_product.default,
            builder.reshape(picked, (math.prod(self._sizes), width)),
            weights if first == summed else builder.call(aten.transpose.int, weights, 1, 2),
            self._flat_choices(order),
        )
        self.has_routed = True
        return [builder.reshape(product, self._shape(op.result, laid[op.result]))]


def _is_full(places: Places) -> bool:
    return all(isinstance(place, Shard) for place in places)

"""Sending a layer's rows to their experts' ranks, and the results back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from meshpass.plugin import Builder, DistAttr, Op, PerRank, Placement, Program, Replicate, Shape, Shard, Value, typical
from meshpass_expert.layers import AXIS, PRODUCT, Layer, leading_dims
from meshpass_expert.ops import ARRIVALS, REORDER, SORT


class Dispatch:
    """Rewrites one layer as a per-rank region, over every axis that its rows are split along.

    Attributes:
        counts: how many rows this rank has for each expert, as `[1, ranks, experts of a rank]`.
        axes: the axes of the region.
        sent, returned: the rows as they arrive, and the results as they are back in their place.
        first: the first op that runs on what has arrived.
    """

    def __init__(self, program: Program, layer: Layer, layouts: Mapping[Value, DistAttr]) -> None:
        self._program, self._layer = program, layer
        laid, rows = layouts[layer.product.result], layer.choices.shape[0]
        for op in layer.ops:  # Rows that are away from home cannot change meshes.
            op.mesh = laid.mesh
        self._ranks, self._edges = laid.mesh.size(AXIS), _row_placements(laid)
        self.axes = (*self._edges, *laid.per_rank_axes)
        usual = -(-typical(rows) // math.prod(map(laid.mesh.size, self._edges)))
        self._own = program.ragged("own", usual) if self._edges else rows
        self._arrived = program.ragged("arrived", usual)
        self._inside: dict[Value, Value] = {}
        self._by_expert: Sequence[Value] = ()
        self.sent: list[Value] = []
        self.returned: list[Value] = []
        self.first: Op | None = None
        self._count(Builder(program).before(next(iter(layer.ops))))

    def _count(self, builder: Builder) -> None:
        layer, ranks = self._layer, self._ranks
        sort = builder.call_op(SORT, builder.to_local(layer.choices, self._edges, (self._own,)), layer.experts, ranks)
        self._order, self._places, self.counts = sort.results
        shape = (ranks, *self.counts.shape[1:])
        table = builder.from_local(self.counts, {AXIS: Shard(0)}, shape)
        table = builder.annotate(table, builder.mesh or self._program.mesh, {AXIS: Replicate()}, spread=False)
        self._moves = builder.call(
            torch.ops.aten.sum.dim_IntList, builder.to_local(table, {AXIS: Replicate()}, shape), [2]
        )
        self._arriving = builder.to_local(table, {AXIS: Shard(1)}, (ranks, 1, shape[2]))

    def rewrite(self) -> None:
        """Put a copy of each op, on the rows that arrive, in its place."""
        layer = self._layer
        ops = self._lookups_last()
        for op in ops:
            builder, table = Builder(self._program).before(op), layer.tables.get(op)
            operands = [
                self._share(builder, value) if value is table else self._rows(builder, value) if by_rows else value
                for value, by_rows in zip(op.operands, layer.ops[op], strict=True)
            ]
            twin = builder.clone(op, operands, [self._shape_inside(value) for value in op.results])
            if op.kind == PRODUCT:
                twin.set_args(is_sorted=True)
            self.first = self.first or twin
            self._inside.update(zip(op.results, twin.results, strict=True))
            for value in op.results:
                if not value.users.keys() <= layer.ops.keys():
                    value.replace_uses(self._home(builder, value), lambda user: user not in layer.ops)
        for op in reversed(ops):
            self._program.erase(op)

    def _lookups_last(self) -> list[Op]:
        """A bias may be looked up before the first product. It can wait, and then needs no exchange of its own."""
        ops, product = list(self._layer.ops), self._layer.product
        early = ops[: ops.index(product)]
        users = {user for op in early for value in op.results for user in value.users}
        if product in users or not users <= self._layer.ops.keys():
            return ops
        for op in early:
            self._program.insert(op, product)
        self._rows(Builder(self._program).before(ops[0]), product["rows"])
        return ops

    def _share(self, builder: Builder, table: Value) -> Value:
        slots, rest = divmod(self._layer.experts, self._ranks)
        count = self._program.ragged("experts", slots + 1) if rest else slots
        return builder.to_local(table, {AXIS: Shard(0)}, (count, *table.shape[1:]))

    def _row_shape(self, value: Value) -> Shape:
        return value.shape[len(leading_dims(value.shape, self._layer.choices.shape[0]) or ()) :]

    def _shape_inside(self, value: Value) -> Shape:
        """With as many dims as outside, so that the ops' arguments still fit."""
        row = self._row_shape(value)
        return (*[1] * (len(value.shape) - len(row) - 1), self._arrived, *row)

    def _rows(self, builder: Builder, value: Value) -> Value:
        if value in self._inside:
            return self._inside[value]
        row = self._row_shape(value)
        flat = builder.reshape(value, (*self._layer.choices.shape, *row))
        leaving = builder.call(
            REORDER, builder.to_local(flat, self._edges, (self._own, *row)), self._order, self._places
        )
        self.sent.append(arrived := builder.exchange(leaving, self._moves, AXIS, self._arrived))
        if not self._by_expert:
            self._sort_arrivals(builder, arrived)
        if value is not self._layer.choices:
            ordered = builder.call(REORDER, arrived, *self._by_expert)
            self._inside[value] = builder.reshape(ordered, self._shape_inside(value))
        return self._inside[value]

    def _sort_arrivals(self, builder: Builder, arrived: Value) -> None:
        """Rows arrive sender by sender. Sorted once here, they need no sorting in each product and its backward."""
        choices = builder.call(ARRIVALS, self._arriving, arrived)
        self._by_expert = builder.call_op(SORT, choices, self._arriving.shape[-1], 1).results[:2]
        self._inside[self._layer.choices] = builder.call(REORDER, choices, *self._by_expert)

    def _home(self, builder: Builder, value: Value) -> Value:
        row = self._row_shape(value)
        flat = builder.reshape(self._inside[value], (self._arrived, *row))
        flat = builder.call(REORDER, flat, *reversed(self._by_expert))
        back = builder.exchange(flat, self._moves, AXIS, self._own, returns=True)
        own = builder.call(REORDER, back, self._places, self._order)
        self.returned.append(builder.from_local(own, self._edges, (*self._layer.choices.shape, *row)))
        return builder.reshape(self.returned[-1], value.shape)


def _row_placements(laid: DistAttr) -> dict[str, Placement]:
    """Rows that all ranks of `ep` have alike, as those of a batch of one sample, are dealt out here."""
    placements: dict[str, Placement] = {axis: shard for axis, shard in laid.shards if shard.dim == 0}
    if laid[AXIS] != PerRank():
        placements.setdefault(AXIS, next(iter(placements.values()), Shard(0)))
    return placements

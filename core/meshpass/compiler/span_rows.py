"""Showing that a span treats samples alone, so that each rank can run it on its own.

A tensor such as `x[mask]` is a bag of rows, each of one sample. Ops may work on it row by row, add it up, put its
rows back where they came from, or pair it with another bag that the same mask has picked.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from meshpass.capture.spans import Span, found_in, picks_by_mask
from meshpass.compiler.samples import along_samples
from meshpass.errors import CompileError
from meshpass.ir import Op, Value
from meshpass.ir.spellings import Spellings
from meshpass.layout import Partial, Shard
from meshpass.ops import RuleTable
from meshpass.ops.probe import RowDims


class _MixesError(Exception):
    """Nothing shows that an op keeps the samples apart."""


def span_rows(
    op: Op, rules: RuleTable, rows: Mapping[Value, Shard], count: Any
) -> tuple[RowDims, dict[Value, Shard]] | None:
    """Where the samples lie in the op's operands and results, and in the span's own values. None if it mixes them."""
    span: Span = op["call"].body
    flow = _Flow(span, dict(zip(span.operands, op.operands, strict=True)), rules, rows, count)
    try:
        for inner in span.ops:
            flow.visit(inner)
        if not all(value in flow.rows or value in flow.sums for value in span.results):
            raise _MixesError
    except (_MixesError, CompileError):  # A rule refuses to pair bags whose sizes it cannot tell to be equal.
        return None
    operands, results = (tuple(map(flow.rows.get, values)) for values in (span.operands, span.results))
    static = {value: shard for value, shard in flow.rows.items() if value not in flow.bags}
    return RowDims(operands, (*results, None)), static


class _Flow:
    """What is known of each value of a span.

    Attributes:
        rows: where the samples, or the rows of a bag, lie.
        bags: for a bag, what picked its rows.
        positions: for integers that number the samples' rows, how those lie in the dim that they number.
        columns: for a result of `nonzero`, the column that has such integers.
    """

    def __init__(
        self, span: Span, outside: Mapping[Value, Value], rules: RuleTable, rows: Mapping[Value, Shard], count: Any
    ) -> None:
        self._span, self._outside, self._rules, self._count = span, outside, rules, count
        self._spellings = Spellings()
        self.rows = {inner: rows[outer] for inner, outer in outside.items() if outer in rows}
        self.bags: dict[Value, tuple[Any, ...]] = {}
        self.positions: dict[Value, tuple[Any, Any, Any]] = {}
        self.columns: dict[Value, tuple[int, tuple[Any, Any, Any]]] = {}
        self.sums: set[Value] = set()
        self._shared: set[Value] = set()

    def visit(self, op: Op) -> None:
        sized = op.record.shape_argument
        counts = found_in([argument for name, argument in op.args.items() if name != sized]) - self._span.numbers.keys()
        if counts or not self.sums.isdisjoint(op.operands):  # A rank would take its own count or sum for the whole one.
            raise _MixesError
        self._need_shared(*self._span.numbers.values())
        if any(value in self.columns or value in self.positions for value in op.operands):
            self._with_positions(op)
        elif op.kind in ("aten.nonzero", "aten.masked_select") or picks_by_mask(op):
            self._pick(op)
        elif (
            op.kind == "aten.repeat_interleave" and op.operands[-1] in self.rows and op.args.get("repeats") in self.rows
        ):
            self._repeat(op)
        elif op.kind == "aten.masked_scatter" or (op.kind == "aten.index_put" and _mask_of(op)):
            self._put_back(op)
        elif op.record.is_pointwise and len(found_in([value.shape for value in op.operands if value in self.bags])) > 1:
            self._pair(op)
        else:
            self._by_rule(op)

    def _need(self, value: Value, shard: Shard) -> None:
        """A tensor from outside that the samples have not reached, such as zeros, can be cut to fit."""
        if value in self._outside and value not in self.rows and value not in self._shared:
            self.rows[value] = shard
        if self.rows.get(value) != shard:
            raise _MixesError

    def _need_shared(self, *values: Value) -> None:
        if any(value in self.rows for value in values):
            raise _MixesError
        self._shared.update(values)

    def _mask_key(self, mask: Value) -> tuple[tuple[int, int], int]:
        """Equal for masks that pick the same rows; and among how many elements of this one at most one is set."""
        outer = self._outside.get(mask, mask)
        while outer.producer is not None and outer.producer.kind in ("aten.expand", "aten.reshape"):
            if outer.producer.kind == "aten.expand" and _widens_early(outer.producer):
                break
            outer = outer.producer.operands[0]
        op = outer.producer
        is_any = op is not None and op.kind == "aten.any" and op.args.get("dim") in (-1, len(op["self"].shape) - 1)
        if op and is_any and _choices_in(op["self"]) > 1:
            return (self._spellings.of(op["self"]), outer.numel), 1
        among = _choices_in(outer)
        return (self._spellings.of(outer), outer.numel // among), among

    def _bag(self, value: Value, key: tuple[Any, ...]) -> None:
        dims = [dim for dim, size in enumerate(value.shape) if found_in(size)]
        if len(dims) != 1:
            raise _MixesError
        self.rows[value], self.bags[value] = Shard(dims[0]), key

    def _mask_rows(self, mask: Value, source: Value, offset: int) -> Shard:
        """The mask covers the dims of `source` from `offset` on, and the samples are among them."""
        if mask not in self.rows and (shard := self.rows.get(source)) and 0 <= shard.dim - offset < len(mask.shape):
            self._need(mask, Shard(shard.dim - offset, shard.outer, shard.inner))
        if (shard := self.rows.get(mask)) is None:
            raise _MixesError
        self._need(source, Shard(shard.dim + offset, shard.outer, shard.inner))
        return shard

    def _pick(self, op: Op) -> None:
        source, mask = op.operands[0], op.operands[-1]
        if not any(value in self.rows for value in op.operands):
            return self._need_shared(*op.operands)
        if len(op.operands) > 2 or (mask in self.bags and self.bags.get(source) != self.bags[mask]):
            raise _MixesError
        offset = op["indices"].index(mask) if "indices" in op.args else len(source.shape) - len(mask.shape)
        if (
            mask not in self.rows
            and "indices" in op.args
            and not 0 <= (shard := self.rows[source]).dim - offset < len(mask.shape)
        ):
            self._need_shared(mask)  # It picks features, the same for each sample.
            dim = shard.dim if shard.dim < offset else shard.dim - len(mask.shape) + 1
            self.rows[op.result] = Shard(dim, shard.outer, shard.inner)
            self.bags.update({op.result: self.bags[source]} if source in self.bags else {})
            return None
        shard = self._mask_rows(mask, source, offset)
        key, among = self._mask_key(mask)
        self._bag(op.result, (*key, mask.numel // among))
        if op.kind == "aten.nonzero":
            if mask in self.bags:
                raise _MixesError
            self.columns[op.result] = shard.dim, (mask.shape[shard.dim], shard.outer, shard.inner)
        return None

    def _repeat(self, op: Op) -> None:
        repeats, dim = op["repeats"], (op.args.get("dim") or 0)
        shard = self.rows[repeats]
        if "self" in op.args:
            if op["dim"] is None and len(op["self"].shape) > 1:
                raise _MixesError
            self._need(op["self"], Shard(dim % len(op["self"].shape), shard.outer, shard.inner))
        else:
            self.positions[op.result] = repeats.shape[0], shard.outer, shard.inner
        self._bag(op.result, ("repeats", self._spellings.of(self._outside.get(repeats, repeats))))

    def _put_back(self, op: Op) -> None:
        target, mask, source = op.operands
        if source not in self.bags and (
            op.kind == "aten.masked_scatter" or len(source.shape) > len(target.shape) - len(mask.shape)
        ):
            raise _MixesError
        self._mask_rows(mask, target, len(target.shape) - len(mask.shape) if "mask" in op.args else 0)
        if source in self.bags:
            *key, picked = self.bags[source]
            each = math.prod(size for size in source.shape if not found_in(size))
            covered = target.numel if "mask" in op.args else mask.numel * each
            wanted, among = self._mask_key(mask)
            if tuple(key) != wanted or self.rows[source].dim or picked * each * among != covered:
                raise _MixesError
        else:
            self._need_shared(source)
        self.rows[op.result] = self.rows[target]
        self.bags.update({op.result: self.bags[target]} if target in self.bags else {})

    def _with_positions(self, op: Op) -> None:
        first = op.operands[0]
        if first in self.columns or first in self.positions:
            self._rearrange_positions(op, first)
        elif op.kind in ("aten.index", "aten.index_put", "aten.index_select", "aten.index_add", "aten.index_copy"):
            self._index(op, first)
        else:
            raise _MixesError

    def _rearrange_positions(self, op: Op, first: Value) -> None:
        column, along = self.columns.get(first, (0, self.positions.get(first)))
        assert along is not None
        if op.kind == "aten.reshape" and (first in self.positions or first.shape[1] == 1):
            self.positions[op.result] = along
        elif op.kind in ("aten.select", "aten.unbind") and first in self.columns and op["dim"] in (1, -1):
            numbers = [op["index"] % first.shape[1]] if "index" in op.args else range(first.shape[1])
            self.positions |= {value: along for value, n in zip(op.results, numbers, strict=True) if n == column}
        else:
            raise _MixesError
        for value in op.results:
            self._bag(value, self.bags[first])

    def _index(self, op: Op, table: Value) -> None:
        indices = op.args.get("indices") or [*[None] * (op["dim"] % len(table.shape)), op["index"]]
        (dim, lead), *others = [(dim, index) for dim, index in enumerate(indices) if index in self.positions] or [
            (0, None)
        ]
        if lead is None or others or table in self.bags or self.positions[lead][0] != table.shape[dim]:
            raise _MixesError
        self._need(table, Shard(dim, *self.positions[lead][1:]))
        for value in op.operands[1:]:
            if value in self.bags and self.bags[value] == self.bags[lead] and value not in self.columns:
                if value is not lead and value in self.positions:
                    raise _MixesError
            elif value.numel == 1:
                self._need_shared(value)
            else:
                raise _MixesError
        if op.record.is_lookup:
            self._bag(op.result, self.bags[lead])
        else:
            self.rows[op.result] = self.rows[table]

    def _pair(self, op: Op) -> None:
        """Bags of the same rows may have different symbols for their number, which a rule would refuse."""
        bags = [value for value in op.operands if value in self.bags]
        alike = {(self.bags[bag], len(bag.shape) - self.rows[bag].dim) for bag in bags}
        (key, from_end), *others = alike
        rest = [value for value in op.operands if value not in self.bags]
        if others or any(len(value.shape) >= from_end and value.shape[-from_end] != 1 for value in rest):
            raise _MixesError
        self._need_shared(*rest)
        for value in op.results:
            self._bag(value, key)

    def _by_rule(self, op: Op) -> None:
        bags = {self.bags.get(value) for value in op.operands if value in self.rows}
        if not bags:
            self._need_shared(*op.operands)
            sources = [bag for bag in self.bags if found_in(bag.shape) & found_in([v.shape for v in op.results])]
            if sources and op.kind in ("aten.full", "aten.expand", "aten.rand", "aten.randn"):
                return self._bag(op.result, self.bags[sources[0]])
            if sources:
                raise _MixesError
            return None
        if len(bags) > 1 or (placements := along_samples(op, self._rules.rule(op), self.rows, self._count)) is None:
            raise _MixesError
        for value, placement in zip(op.operands, placements[0], strict=True):
            if isinstance(placement, Partial):
                raise _MixesError
            self._need(value, placement) if isinstance(placement, Shard) else self._need_shared(value)
        (bag,) = bags
        for value, placement in zip(op.results, placements[1], strict=True):
            if isinstance(placement, Shard):
                self.rows[value] = placement
                self.bags.update({} if bag is None else {value: bag})
            elif placement == Partial():
                self.sums.add(value)
            else:  # A rank with no rows would have no maximum.
                raise _MixesError
        return None


def _mask_of(op: Op) -> Value | None:
    indices = op["indices"]
    return indices[0] if len(indices) == 1 and indices[0].dtype is torch.bool else None


def _choices_in(mask: Value) -> int:
    """`k` for `x.topk(k).indices == n`, which marks at most one choice of each row. Otherwise 1."""
    op = mask.producer
    if op is None or op.kind != "aten.eq" or not mask.shape or any(value.numel != 1 for value in op.operands[1:]):
        return 1
    chosen, k = op.operands[0], mask.shape[-1]
    while (op := chosen.producer) and op.kind in ("aten.reshape", "aten.detach") and chosen.shape[-1:] == (k,):
        chosen = op.operands[0]
    is_chosen = op is not None and op.kind == "aten.topk" and chosen is op.results[1] and chosen.shape[-1:] == (k,)
    return k if op and is_chosen and op["dim"] in (-1, len(chosen.shape) - 1) else 1


def _widens_early(expand: Op) -> bool:
    """Whether it repeats a dim that is followed by one that it does not, which changes the order of what is picked."""
    shape = (*[1] * len(expand.result.shape), *expand["self"].shape)[-len(expand.result.shape) :]
    repeated = [dim for dim, sizes in enumerate(zip(shape, expand.result.shape, strict=True)) if sizes[0] != sizes[1]]
    return bool(repeated) and math.prod(shape[repeated[0] :]) != 1

"""Undoing a sort of tokens by expert, which looks as if it mixed samples but does not.

Between the sort and its inverse every op treats rows alone, so each can as well run on the rows in their first order.
A grouped product over the sorted rows then becomes a `routed_product`, which any rank can compute on its own tokens.
"""

from __future__ import annotations

import torch

from meshpass.capture.spans import found_in
from meshpass.ir import Builder, Op, Program, Value
from meshpass.layout import Partial, Replicate, Shard
from meshpass.ops import Rule, RuleTable

aten = torch.ops.aten


def undo_sorts(program: Program) -> None:
    """Replace what comes out of each such span. Its ops stay for any other use."""
    rules = RuleTable.of(program.records)
    for op in program.find("aten.sort", "aten.argsort"):
        if len(op["self"].shape) == 1 and not op["self"].is_differentiable and not op["descending"]:
            _Unsorting(program, rules, op).run()


class _Unsorting:
    """`_twins` has, for each value in sorted order, the same rows in their first order."""

    def __init__(self, program: Program, rules: RuleTable, sort: Op) -> None:
        self._program, self._rules, self._sort = program, rules, sort
        self._keys, self._order = sort["self"], sort.results[-1]
        self._count = self._keys.shape[0]
        self._numbers = Builder(program).before(sort).call(aten.arange.default, self._count, dtype=torch.int64)
        self._twins = {self._order: self._numbers} | dict.fromkeys(sort.results[:-1], self._keys)
        self._inverses: set[Value] = set()

    def run(self) -> None:
        for op in self._program.ops_after(self._sort):
            if any(value in self._twins or value in self._inverses for value in op.operands) and op.results:
                builder = Builder(self._program).before(op)
                if (plain := self._leaving(builder, op)) is not None:
                    op.result.replace_uses(plain)
                elif (twins := self._inside(builder, op)) is not None:
                    self._twins.update(zip(op.results, twins, strict=True))

    def _leaving(self, builder: Builder, op: Op) -> Value | None:
        """The result, if it does not depend on the order."""
        twins, index = self._twins, _row_index(op)
        source = op.args.get("source", op.args.get("values"))
        if op.kind in ("aten.histc", "aten.bincount") and all(value in twins for value in op.operands):
            return builder.clone(op, [twins[value] for value in op.operands]).result
        if op.kind in ("aten.argsort", "aten.sort") and op["self"] is self._order and not op["descending"]:
            self._inverses.add(op.results[-1])
        if op.kind in ("aten.index", "aten.index_select") and index in self._inverses:
            return twins.get(op["self"])
        if (
            op.kind in ("aten.index_copy", "aten.index_put")
            and index is self._order
            and source.shape == op.result.shape
        ):
            if _counts_up(source):
                self._inverses.add(op.result)
            if op.args.get("accumulate"):
                return (source in twins and builder.call(aten.add.Tensor, op["self"], twins[source])) or None
            return twins.get(source)
        if op.kind == "aten.index_add" and source in twins and (copies := self._copies(index, op["self"])):
            by_token = builder.reshape(twins[source], (op["self"].shape[0], copies, *source.shape[1:]))
            return builder.call(
                aten.add.Tensor, op["self"], builder.call(aten.sum.dim_IntList, by_token, [1]), alpha=op["alpha"]
            )
        return None

    def _copies(self, index: Value | None, table: Value) -> int | None:
        """How often `index` names each row of `table`, if its twin names them in order."""
        twin = self._twins.get(index) if index else None
        op, copies = twin.producer if twin else None, 1
        if op and (op.kind == "aten.floor_divide" or op.args.get("rounding_mode")) and type(op["other"]) is int:
            twin, copies = op["self"], op["other"]
        return copies if twin is self._numbers and table.shape[0] * copies == self._count else None

    def _inside(self, builder: Builder, op: Op) -> list[Value] | None:
        twins = self._twins
        if op.kind in ("aten.index", "aten.index_select") and op["self"] not in twins:
            table = op["self"]
            if (copies := self._copies(_row_index(op), table)) == 1:
                return [table]
            if copies:
                rows, *rest = table.shape
                spread = builder.call(
                    aten.expand.default, builder.reshape(table, (rows, 1, *rest)), (rows, copies, *rest)
                )
                return [builder.reshape(spread, op.result.shape)]
        if self._is_grouped_product(op):
            rows, weights, _ = op.operands
            return [builder.call(torch.ops.meshpass.routed_product.default, twins[rows], weights, self._keys)]
        is_ragged = found_in([value.shape for value in op.operands])
        if op.is_random or op.target is None or is_ragged or (rule := self._rules.rule(op)) is None:
            return None
        first = next((i for i, value in enumerate(op.operands) if value in twins), None)
        if first is None or (split := Rule.split_for(rule.operands[first], Shard(0), self._count)) is None:
            return None
        taken, given = rule.placements(split)
        wanted = [Shard(0) if value in twins else Replicate() for value in op.operands]
        if taken != wanted or any(isinstance(p, Partial) or p != Shard(0) for p in given):
            return None
        return list(builder.clone(op, [twins.get(value, value) for value in op.operands]).results)

    def _is_grouped_product(self, op: Op) -> bool:
        """torch's own op, or another library's stand-in for it, on groups that end where the sorted keys change."""
        if "grouped_mm" not in op.kind or [len(value.shape) for value in op.operands] != [2, 3, 1]:
            return False
        rows, weights, ends = op.operands
        if (
            rows not in self._twins
            or op.result.shape != (rows.shape[0], weights.shape[2])
            or op.result.dtype != rows.dtype
        ):
            return False
        total = _before_casts(ends).producer
        counts = _before_casts(total["self"]).producer if total and total.kind == "aten.cumsum" else None
        if (
            counts is None
            or len(counts.operands) != 1
            or _before_casts(counts.operands[0]) is not _before_casts(self._keys)
        ):
            return False
        groups = weights.shape[0]
        if counts.kind == "aten.histc":
            return counts["bins"] == groups and counts["min"] == 0 and counts["max"] in (groups - 1, groups)
        return counts.kind == "aten.bincount"


def _row_index(op: Op) -> Value | None:
    """The 1-D tensor by which an op picks or places rows."""
    indices = op.args.get("indices") or [op.args.get("index") if op.args.get("dim") == 0 else None]
    return indices[0] if isinstance(indices, list) and len(indices) == 1 else None


def _counts_up(value: Value) -> bool:
    op = value.producer
    return op is not None and op.kind == "aten.arange" and (op.args.get("start", 0), op.args.get("step", 1)) == (0, 1)


def _before_casts(value: Value) -> Value:
    while value.producer is not None and value.producer.record.is_cast:
        value = value.producer.operands[0]
    return value

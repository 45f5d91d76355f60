"""Shares whose number of samples is a symbol. The rules then show each sum over them, and each count."""

from __future__ import annotations

from functools import partial
from itertools import takewhile
from typing import Any

import sympy
import torch

from meshpass.compiler.samples import along_samples, rows_among
from meshpass.compiler.shares.region import Shares, is_ragged
from meshpass.ir import Builder, Op, Value
from meshpass.layout import Partial, Shard, SymbolicSize
from meshpass.layout.symbolic import names_in, sizes_in
from meshpass.ops.numbers import with_number_operands

aten = torch.ops.aten


class BySamples(Shares):
    """`_totals` has the values that are computed from a sum over the ranks."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._totals: set[Value] = set()

    def enter(self, builder: Builder, value: Value) -> Value:
        local = super().enter(builder, value)
        self._note_rows(local)
        return local

    def total(self, builder: Builder, value: Value, reduction: str = "sum") -> Value:
        self._totals.add(made := super().total(builder, value, reduction))
        return made

    def combined(self, builder: Builder, value: Value) -> Value:
        return self.averaged(builder, value)

    def _note_rows(self, value: Value) -> None:
        """Zeros, noise or positions have a row for each sample too."""
        dims = [
            dim for dim, size in enumerate(value.shape) if isinstance(size, SymbolicSize) and size % self.count == 0
        ]
        if dims and value not in self.rows:
            self.rows[value] = Shard(dims[0], inner=value.shape[dims[0]] // self.count)

    def rewrite(self, op: Op, builder: Builder) -> None:
        names = names_in(sizes_in([op.args.get(name) for name in ("other", "fill_value", "exponent")]))
        counts = self.count.formula.name in names
        if not any(value in self.rows or is_ragged(value) for value in (*op.operands, *op.results)):
            # What a rank has for all its samples alike, such as their length, meets a total as its mean over all.
            if counts and op.kind == "aten.mul" and op["self"] in self.own and op["other"] % self.count == 0:
                op.result.replace_uses(self.total(Builder(self.program).after(op), op.result))
                self.own.add(op.result)
                return
            if counts or not self._totals.isdisjoint(op.operands):
                op.set_operands([self._mean_for(op, builder, v) if v in self.own else v for v in op.operands])
            counts |= bool(names) and self.own.isdisjoint(op.operands)
        previous, following = op.previous, op.next
        is_replaced = counts and with_number_operands(op, builder, partial(self._global, builder)) is not None
        made = takewhile(lambda one: one is not following, self.program.ops_after(previous)) if is_replaced else [op]
        for new in (new for new in made if new.kind != "from_local"):
            if not self.own.isdisjoint(new.operands):
                self._follow(new)
            elif not self._totals.isdisjoint(new.operands):
                self._totals.update(new.results)

    def _mean_for(self, op: Op, builder: Builder, value: Value) -> Value:
        if value.is_differentiable:
            return self.averaged(builder, value)
        if op.record.is_pointwise and op.result.is_differentiable:
            return builder.cast(self.averaged(builder, value, rounds=False), op.result.tensor_dtype)
        self.alone = self.alone or op
        return self.averaged(builder, value)

    def _follow(self, op: Op) -> None:
        placements = along_samples(op, self.rules.rule(op), self.rows, self.count)
        if placements is None or any(isinstance(placement, Partial) for placement in placements[0]):
            self.alone = self.alone or (op if any(value in self.rows for value in op.operands) else None)
            self.own.update(op.results)
            for value in op.results:
                self._note_rows(value)
            return
        self.rows |= rows_among(op.results, placements[1])
        for value, placement in zip(op.results, placements[1], strict=True):
            if (
                isinstance(placement, Partial)
                and not is_ragged(value)
                and (placement.op == "sum" or self._is_detached(value))
            ):
                value.replace_uses(self.total(Builder(self.program).after(op), value, placement.op))
            else:
                self.alone = self.alone or (op if isinstance(placement, Partial) else None)
                self.own.add(value)

    def _is_detached(self, value: Value) -> bool:
        """Whether no gradient comes back to it. Only sums over the ranks have one."""
        stops = (
            u.kind == "aten.detach" or (u.results and not any(v.is_differentiable for v in u.results))
            for u in value.users
        )
        return value not in self.weighted or not value.is_differentiable or all(stops)

    def _global(self, builder: Builder, part: Any) -> Value | None:
        """`a * samples + b` becomes the sum of the first term over the ranks, plus the average of the second."""
        samples, symbols = self.count.formula, self.count.symbols
        if not part.is_integer or (slope := sympy.expand(part).coeff(samples)).has(samples):
            return None
        if (rest := sympy.expand(part - slope * samples)).has(samples):
            return None
        if rest.free_symbols:
            total = self.averaged(builder, builder.full((), symbols.of(rest), torch.float64))
        else:
            total = builder.full((), int(rest), torch.float64)
        if slope != 0:
            total = builder.call(aten.add.Tensor, self.summed(builder, symbols.of(slope * samples)), total)
        return total

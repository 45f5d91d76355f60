"""The step pass: how queries, keys and values travel under `gather` and `ring`, in forward and in backward.

Backward is written out here because a derived one would keep all that arrives in forward, which is every position's
keys and values. This one keeps a rank's own, and fetches the others again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from meshpass.plugin import Builder, Context, Op, Partial, PrePass, Program, Value
from meshpass_context.axis import AXIS, enter, leave, longest_shard, mesh_of, numbers
from meshpass_context.fused import BALANCED, MODE
from meshpass_context.kernels import wide
from meshpass_context.ops import ATTEND, ATTEND_BACKWARD, COMMON, DEAL

aten = torch.ops.aten


class ScheduleKeys(PrePass):
    """It follows recompute, which then sees each attention as one op."""

    name = "context.travel"
    symbolic_sizes = True
    when = "step"
    after = ("activations chosen",)
    before = ("layouts final",)

    def apply(self, program: Program, context: Context) -> None:
        dealt: dict[tuple[Value, bool], Value] = {}
        for op in program.find("context.attend", "backward"):
            source = op["residuals"].producer if op.kind == "backward" else op
            if source.kind == "context.attend" and MODE in source.tags:
                attention = _Attention(Builder(program).before(op, mesh=op.layout.mesh), source, dealt)
                if op is source:
                    attention.forward()
                else:
                    attention.backward(op)


class _Attention:
    """Rewrites the forward or the backward of one `attend` as a per-rank region.

    Under a causal mask a later position has more work. So each rank swaps the second half of its positions with the
    opposite rank's: of 8 halves on 4 ranks they then hold (0, 7), (2, 5), (4, 3) and (6, 1). In a ring the keys are
    dealt alike, which evens out each turn too.
    """

    def __init__(self, builder: Builder, op: Op, dealt: dict[tuple[Value, bool], Value]) -> None:
        self._builder, self._op, self._dealt = builder, op, dealt
        self._ranks, self._is_ring = mesh_of(builder).size(AXIS), op.tags[MODE] == "ring"
        self._is_balanced: bool = op.tags[BALANCED]
        self._dtype = op["dtype"]

    def forward(self) -> None:
        """Each turn carries the result so far, and its sums, to the next."""
        op, result, sums = self._op, None, None
        for args, is_last in self._turns(op.args):
            args["dtype"] = self._dtype if is_last else wide(self._dtype)
            result, sums = self._builder.call_op(ATTEND, **args, earlier=result, sums=sums).results
        assert result is not None and sums is not None
        joined = self._joined(result, op.results[0])
        op.results[0].replace_uses(joined)
        self._dealt[joined, self._is_balanced], self._dealt[op.results[1], self._is_balanced] = result, sums

    def backward(self, op: Op) -> None:
        """In a ring, the gradients of keys and values follow those round, and one more step brings them home."""
        builder, source = self._builder, self._op
        given = source.args_with(new or old for new, old in zip(op["operands"], source.operands, strict=True))
        saved = [self._own(value) for value in (op["cotangents"][0], *op["results"])]
        totals: list[Value] = []
        for args, _ in self._turns(given):
            args["dtype"] = wide(self._dtype) if self._is_ring else self._dtype
            terms = list(builder.call_op(ATTEND_BACKWARD, *(args[name] for name in COMMON), *saved).results)
            totals = [builder.call(aten.add.Tensor, *pair) for pair in zip(totals, terms, strict=False)] or terms
            if self._is_ring:
                totals[1:] = [
                    builder.shift(total, AXIS) if i in op["wrt"] else total for i, total in enumerate(totals)
                ][1:]
        for position, old in zip(op["wrt"], op.results, strict=True):
            total = builder.cast(totals[position], self._dtype)
            if position == 0 or self._is_ring:
                old.replace_uses(self._joined(total, old))
            else:
                old.replace_uses(builder.from_local(total, {AXIS: Partial()}, old.shape))

    def _turns(self, given: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], bool]]:
        """The arguments of each turn's kernel, and whether it is the last."""
        builder, args = self._builder, {name: given[name] for name in COMMON}
        queries, keys = (given[name].shape[2] for name in ("query", "key"))
        args |= {"query": self._own(given["query"]), "query_positions": self._positions(queries, 0)}
        if not self._is_ring:
            yield args | {name: self._gathered(given[name]) for name in ("key", "value")}, True
            return
        held = [self._own(_before_gather(given[name])) for name in ("key", "value")]
        for turn in range(self._ranks):
            args |= {"key": held[0], "value": held[1], "key_positions": self._positions(keys, turn)}
            if not (is_last := turn + 1 == self._ranks):  # They are waited for in the next turn.
                held = [builder.shift(value, AXIS) for value in held]
            yield dict(args), is_last

    def _gathered(self, value: Value) -> Value:
        """Backward gathers again, unless recompute has just done so."""
        parts, source = _before_gather(value), value.producer
        if parts is not value and source is not None and source.role != self._builder.role:
            value = self._builder.reshard(parts, value.layout)
        return value

    def _own(self, value: Value) -> Value:
        """This rank's rows of a global tensor. Backward finds those that forward has made."""
        if (key := (value, self._is_balanced)) not in self._dealt:
            self._dealt[key] = self._swapped(enter(self._builder, value, 2))
        return self._dealt[key]

    def _joined(self, rows: Value, like: Value) -> Value:
        return leave(self._builder, self._swapped(rows), 2, like.shape[2])

    def _kept(self, own: int) -> int:
        return own // 2 if self._is_balanced and own > 1 else own

    def _swapped(self, rows: Value) -> Value:
        builder, own = self._builder, rows.shape[2]
        if (kept := self._kept(own)) == own:
            return rows
        first, second = (builder.call(aten.slice.Tensor, rows, 2, *span) for span in ((0, kept), (kept, own)))
        to_opposite = tuple(self._ranks - 1 - 2 * index for index in range(self._ranks))
        return builder.call(aten.cat.default, [first, builder.shift(second, AXIS, to_opposite)], 2)

    def _positions(self, length: int, turn: int) -> Value:
        builder, own = self._builder, longest_shard(length, self._ranks)
        table = builder.call(DEAL, numbers(builder, length), self._ranks, own, self._kept(own), turn)
        return builder.reshape(enter(builder, table, 0), (own,))


def _before_gather(value: Value) -> Value:
    op = value.producer
    if op is None or op.kind != "reshard" or op["value"].layout.mesh != value.layout.mesh:
        return value
    source: Value = op["value"]
    return source

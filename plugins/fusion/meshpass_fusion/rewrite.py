"""Putting the fused ops in the place of a head and its loss."""

from __future__ import annotations

from collections.abc import Collection

import torch

from meshpass.plugin import Builder, Op, Program, Value
from meshpass_fusion.heads import Head
from meshpass_fusion.ops import ROW_TERMS, SUMMED_LOSS

aten = torch.ops.aten
_SUM = 2


class Rewriter:
    """For one head. Its classes lie in this many `shards`."""

    def __init__(self, program: Program, head: Head, block: int, shards: int) -> None:
        self._program, self._head, self._block, self._shards = program, head, block, shards
        reader = head.reader
        self._classes: Value | None = reader.args.get("weight")
        self._smoothing: float = reader.args.get("label_smoothing", 0.0)
        self._ignored: int | None = reader.args.get("ignore_index")

    def rewrite(self, trained: Collection[Value]) -> bool:
        """Returns whether forward makes the gradients too. Otherwise backward makes the logits again."""
        head = self._head
        gives_losses = head.reader.kind != "aten.gather" or head.is_normalised
        total, way = _sum_of(head.reader, trained) if gives_losses else (None, [])
        if total is not None and self._shards == 1 and not head.log_sums:
            self._as_sum(total, way)
            return True
        self._by_rows()
        return False

    def _builder(self, place: Op) -> Builder:
        return Builder(self._program).before(place).like(self._head.product)

    def _operands(self, builder: Builder) -> tuple[Value, Value, Value | None, Value]:
        """The rows are moved as the logits were."""
        head, width = self._head, self._head.rows.shape[-1]
        rows, weight, bias = head.rows, head.weight, head.bias
        for op in head.moves:
            if op.kind == "aten.reshape":
                rows = builder.reshape(rows, (*op.result.shape[:-1], width))
            else:
                assert op.target is not None
                rows = builder.call(op.target, **op.args_with([rows]))
        if head.dim != (dim := len(rows.shape) - 1):
            rows = builder.call(aten.permute.default, rows, [*(d for d in range(dim + 1) if d != head.dim), head.dim])
        for op in head.factors:
            assert op.target is not None
            rows, bias = builder.call(op.target, rows, op["other"]), bias and builder.call(op.target, bias, op["other"])
        if head.product.kind != "aten.linear":
            weight = _transposed(builder, weight)
        count = head.target.numel
        return builder.reshape(rows, (count, width)), weight, bias, builder.reshape(head.target, (count,))

    def _as_sum(self, total: Op, way: list[Op]) -> None:
        head, builder = self._head, self._builder(total)
        operands, scales, sign = self._operands(builder), None, -1 if head.reader.kind == "aten.gather" else 1
        for op in way:
            sign *= -1 if op.kind == "aten.neg" else 1
            for other in (value for value in op.operands if value.producer not in (head.reader, *way)):
                flat = builder.reshape(builder.cast(other, op.result.tensor_dtype), operands[3].shape)
                scales = flat if scales is None else builder.call(aten.mul.Tensor, scales, flat)
        settings = head.scale, head.cap, self._block, self._ignored, self._smoothing
        loss = builder.call(SUMMED_LOSS, *operands, self._classes, scales, *settings)
        _replace(builder, total.result, builder.call(aten.neg.default, loss) if sign < 0 else loss)

    def _by_rows(self) -> None:
        head, builder, waiting = self._head, self._builder(self._head.reader), self._waiting_for_log_sums()
        rows, weight, bias, target = self._operands(builder)
        dtype, classes = torch.promote_types(rows.tensor_dtype, torch.float32), self._classes
        if self._smoothing and classes is None:
            classes = builder.full((head.classes,), 1, dtype)
        log_sum, picked, spread = self._terms(builder, rows, weight, bias, target, classes if self._smoothing else None)
        for op in head.log_sums:
            _replace(builder, op.result, log_sum)
        if head.reader.kind == "aten.gather":
            result = builder.call(aten.sub.Tensor, picked, log_sum) if head.is_normalised else picked
        else:
            counted = builder.call(aten.ne.Scalar, target, self._ignored)
            result = builder.call(aten.sub.Tensor, log_sum, picked)
            if self._classes is not None:
                index = builder.call(aten.mul.Tensor, builder.cast(target, torch.int64), counted)
                result = builder.call(aten.mul.Tensor, result, builder.call(aten.index.Tensor, classes, [index]))
            if self._smoothing:
                even = builder.call(aten.mul.Tensor, log_sum, builder.call(aten.sum.default, classes))
                even = builder.call(aten.sub.Tensor, even, spread)
                result = builder.call(aten.mul.Tensor, result, 1 - self._smoothing)
                result = builder.call(aten.add.Tensor, result, even, alpha=self._smoothing / head.classes)
            result = builder.call(aten.where.self, counted, result, builder.full((), 0, dtype))
            result = builder.call(aten.sum.default, result) if head.reader["reduction"] == _SUM else result
        _replace(builder, head.reader.result, result)
        for op in waiting:
            self._program.insert(op, head.reader)

    def _terms(
        self, builder: Builder, rows: Value, weight: Value, bias: Value | None, target: Value, classes: Value | None
    ) -> list[Value]:
        """Each shard of the classes has terms of its own, which are then combined."""
        head = self._head
        entries = builder.call(aten.arange.default, head.classes, dtype=torch.int64)
        settings = head.scale, head.cap, self._block, None if head.log_sums else self._ignored
        shard = -(-head.classes // self._shards)
        terms = builder.call(ROW_TERMS, rows, weight, bias, target, classes, entries, *settings, head.classes, shard)
        log_sums, *others = builder.call_op(aten.unbind.int, terms, 2).results
        sums = [builder.call(aten.sum.dim_IntList, one, [1]) for one in others]
        return [builder.call(aten.logsumexp.default, log_sums, [1]), *sums]

    def _waiting_for_log_sums(self) -> list[Op]:
        """The ops ahead of the reader that use a `logsumexp`, and so will have to follow the fused op."""
        ops, late = self._program.ops, self._program.downstream([op.result for op in self._head.log_sums])
        return [op for op in ops[: ops.index(self._head.reader)] if not late.isdisjoint(op.operands)]


def _sum_of(reader: Op, trained: Collection[Value]) -> tuple[Op | None, list[Op]]:
    """The op that adds up all the rows' losses, if nothing else uses them, and the ops that weigh them on the way."""
    op, way = reader, list[Op]()
    if reader.args.get("reduction") == _SUM:
        return reader, way
    while len(op.result.users) == 1:
        value, (op,) = op.result, op.result.users
        if op.kind == "aten.sum" and op.result.numel == 1:
            return op, way
        others = [other for other in op.operands if other is not value]
        weighs = op.kind == "aten.mul" and [(v.shape, v in trained) for v in others] == [(value.shape, False)]
        if not (weighs or op.kind in ("aten.reshape", "aten.neg")):
            break
        way.append(op)
    return None, []


def _transposed(builder: Builder, weight: Value) -> Value:
    source = weight.producer
    if source is not None and source.kind == "aten.permute" and source["dims"] == [1, 0]:
        return source.operands[0]
    return builder.call(aten.permute.default, weight, [1, 0])


def _replace(builder: Builder, old: Value, new: Value) -> None:
    old.replace_uses(builder.reshape(builder.cast(new, old.tensor_dtype), old.shape))

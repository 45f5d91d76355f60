"""Rolling a Python loop over the samples, which export has unrolled, back into one op that a rank runs on its own."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from meshpass.capture.recording import FunctionCall
from meshpass.capture.spans import Span, span_of
from meshpass.ir import Builder, Op, Program, Value
from meshpass.ir.spellings import Spellings
from meshpass.layout import Shard
from meshpass.ops.probe import RowDims
from meshpass.ops.table import ROWS

aten = torch.ops.aten


class _Row(NamedTuple):
    """A value of one turn of the loop. Values of one `kind` are computed alike in each turn."""

    number: int
    kind: int


@dataclass(frozen=True)
class Loop:
    """Runs `body` on each sample of the operands that have a dim in `dims`, and stacks the results."""

    body: Span
    dims: tuple[int | None, ...]

    def run(self, tensors: Sequence[torch.Tensor], *sizes: int) -> list[torch.Tensor]:
        """The results of its op."""
        rows = {
            i: tensor.unbind(dim)
            for i, (tensor, dim) in enumerate(zip(tensors, self.dims, strict=True))
            if dim is not None
        }
        turns = []
        for own in zip(*rows.values(), strict=True):
            given = {**dict(enumerate(tensors)), **dict(zip(rows, own, strict=True))}
            turns.append(self.body.evaluate(list(given.values()), sizes))
        return [torch.stack(results) for results in zip(*turns, strict=True)]


def roll_loops(program: Program, rows: Mapping[Value, Shard], count: int, device: torch.device) -> bool:
    """Replace what such loops hand on. Returns whether there was any."""
    _select_slices(program, rows)
    spellings, turn_of, sources = Spellings(), dict[Value, _Row](), dict[Value, tuple[Value, int]]()
    mixed: set[Value] = set()
    for op in program.ops:
        numbers = {turn_of[value].number for value in op.operands if value in turn_of}
        if len(numbers) > 1 or not mixed.isdisjoint(op.operands):
            mixed.update(op.results)
        elif (dim := _sample_dim(op, rows)) is not None:
            picked = [op["index"] % count] if op.kind == "aten.select" else range(count)
            kind = spellings.number(("row", spellings.of(op["self"]), dim))
            turn_of |= {value: _Row(number, kind) for value, number in zip(op.results, picked, strict=True)}
            sources |= dict.fromkeys(op.results, (op["self"], dim))
        elif op.target is not None and numbers:
            if any(value in rows for value in op.operands) or op.record.has_effect:
                continue
            kinds = [turn_of[v].kind if v in turn_of else ("shared", spellings.of(v)) for v in op.operands]
            key, number = spellings.of_op(op, kinds), min(numbers)
            turn_of |= {value: _Row(number, spellings.number((key, i))) for i, value in enumerate(op.results)}
    leaving: dict[int, dict[int, Value]] = defaultdict(dict)
    for value, row in turn_of.items():
        if any(not user.results or user.results[0] not in turn_of for user in value.users):
            leaving[row.kind][row.number] = value
    complete = [[found[n] for n in range(count)] for found in leaving.values() if len(found) == count]
    if len(complete) > 1 and any(value.producer and value.producer.is_random for value in turn_of):
        return False  # Two loops would draw twice what they share.
    rolled = [_roll(program, values, turn_of, sources, device) for values in complete]
    program.remove_dead_ops()
    return any(rolled)


def _sample_dim(op: Op, rows: Mapping[Value, Shard]) -> int | None:
    if op.kind not in ("aten.select", "aten.unbind"):
        return None
    dim: int = op["dim"] % len(op["self"].shape)
    return dim if rows.get(op["self"]) == Shard(dim) else None


def _select_slices(program: Program, rows: Mapping[Value, Shard]) -> None:
    """`x[i : i + 1]` is `x[i]` with its dim kept."""
    for op in program.find("aten.slice"):
        dim = op["dim"] % len(op.result.shape)
        if rows.get(op["self"]) == Shard(dim) and op.result.shape[dim] == 1:
            builder = Builder(program).before(op)
            row = builder.call(aten.select.int, op["self"], dim, op["start"] or 0)
            op.result.replace_uses(builder.reshape(row, op.result.shape))
            program.erase(op)


def _roll(
    program: Program,
    values: list[Value],
    turn_of: Mapping[Value, _Row],
    sources: Mapping[Value, tuple[Value, int]],
    device: torch.device,
) -> bool:
    """`values` has one value of each turn. Only a use of all of them together is worth replacing."""
    needed, body = {values[0]}, list[Op]()
    for op in reversed(program.upstream(values[:1])):
        if not needed.isdisjoint(op.results) and op.results[0] in turn_of and op.results[0] not in sources:
            needed.update(op.operands)
            body.insert(0, op)
    users = [op for op in program.ops if _joins(op, values) or _adds_up(op, values)]
    if not users:
        return False
    builder = Builder(program).before(users[0])
    if body:
        span, given = span_of(body, values[:1], {}, device)
        operands, dims = zip(*(sources.get(value, (value, None)) for value in given), strict=True)
        call = FunctionCall("the loop over samples", Loop(span, dims).run, (), device)
        result = ((len(values), *values[0].shape), values[0].dtype, None)
        op = builder.like(body[0]).create("function", [result], inputs=list(operands), call=call, sizes=span.symbols)
        op.tags[ROWS] = call, RowDims(tuple(None if dim is None else Shard(dim) for dim in dims), (Shard(0),))
        stacked = op.result
    else:
        source, dim = sources[values[0]]
        stacked = builder.call(aten.permute.default, source, [dim, *(d for d in range(len(source.shape)) if d != dim)])
    for user in users:
        builder = Builder(program).before(user)
        if _joins(user, values):
            dim, order = user["dim"] % len(user.result.shape), list(range(1, len(stacked.shape)))
            made = builder.reshape(
                builder.call(aten.permute.default, stacked, [*order[:dim], 0, *order[dim:]]), user.result.shape
            )
        else:
            made = builder.cast(builder.call(aten.sum.dim_IntList, stacked, [0]), user.result.tensor_dtype)
            for other in (term for term in _terms(user, values) if term not in values):
                made = builder.call(aten.add.Tensor, made, other)
        user.result.replace_uses(made)
    return True


def _joins(op: Op, values: list[Value]) -> bool:
    return op.kind in ("aten.stack", "aten.cat") and list(op.operands) == values


def _adds_up(op: Op, values: list[Value]) -> bool:
    """Whether it ends a chain of additions that has each of the values once."""
    if not _is_addition(op) or values[-1] not in op.operands:
        return False
    counts = Counter(_terms(op, values))
    return all(counts[value] == 1 for value in values) and op.result.shape == values[0].shape


def _is_addition(op: Op | None) -> bool:
    return op is not None and op.kind == "aten.add" and len(op.operands) == 2 and op["alpha"] == 1


def _terms(op: Op, values: list[Value]) -> list[Value]:
    first, second = op.operands
    terms = [second]
    while first not in values and first.producer is not None and _is_addition(first.producer):
        first, second = first.producer.operands
        terms.append(second)
    return [first, *terms]

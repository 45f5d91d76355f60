"""Sizes and numbers that depend on data, as after `x[mask]`, `nonzero` or `item`.

The ops that have such a size become one `function` op, a span, whose operands and results have none. So no pass
meets a size that it cannot know. A number that only feeds arithmetic needs no span: it becomes a 0-d tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from meshpass.capture.paths import CHECK
from meshpass.capture.recording import FunctionCall
from meshpass.capture.sizes import FROM_DATA
from meshpass.errors import CaptureError
from meshpass.ir import Builder, Op, Program, Value
from meshpass.ir.attention import ATTENTION_BACKENDS, choosing
from meshpass.layout import ProcessMesh, Shard, SymbolicSize
from meshpass.layout.symbolic import at, names_in, sizes_in
from meshpass.ops.numbers import with_number_operands
from meshpass.ops.own_backward import call_op
from meshpass.ops.rule import broadcast_shape

aten = torch.ops.aten


@dataclass(frozen=True)
class Span:
    """Ops that run one by one, on tensors whose sizes are found as they go.

    Attributes:
        numbers: for each symbol that is the value of a 0-d operand, that operand.
        symbols: the batch's sizes that the ops use, which `run` is given.
        rows: where a rank's own samples lie in the operands and in the values that have a static size.
    """

    ops: tuple[Op, ...]
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    numbers: Mapping[str, Value]
    symbols: tuple[SymbolicSize, ...]
    device: torch.device
    rows: Mapping[Value, Shard] = field(default_factory=dict)

    def evaluate(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        """Its results."""
        made = dict(zip(self.operands, tensors, strict=True))
        values: dict[str, Any] = dict(zip(map(repr, self.symbols), sizes, strict=True))
        lead = next((value for value in self.operands if value in self.rows), None)
        for op in self.ops:
            values |= {name: made[v].item() for name, v in self.numbers.items() if name not in values and v in made}
            args, given = at(dict(op.args), values), [made[value] for value in op.operands]
            if "device" in args:
                args["device"] = tensors[0].device if tensors else self.device
            if (name := op.record.shape_argument) and lead and (shard := self.rows.get(op.results[0])):
                dim, shape = self.rows[lead].dim, list(at(op.results[0].shape, values))
                shape[shard.dim] = shape[shard.dim] * made[lead].shape[dim] // at(lead.shape[dim], values)
                args[name] = shape
            if op.target is not None:
                with choosing(op.tags.get(ATTENTION_BACKENDS)):
                    results = call_op(op.target, args, given, op.record.backward)
            else:
                results = args["call"].run(given, *args.get("sizes", ())) if "call" in args else given
            for value, tensor in zip(op.results, results, strict=False):
                made[value] = tensor
                values |= {repr(size): n for size, n in zip(value.shape, tensor.shape, strict=True) if _is_found(size)}
        return [made[value] for value in self.results]

    def run(self, tensors: Sequence[torch.Tensor], *sizes: int) -> list[torch.Tensor]:
        """Its results, and a zero that says that nothing went wrong."""
        results = self.evaluate(tensors, sizes)
        return [*results, results[0].new_zeros(1, dtype=torch.float32)]


def span_of(
    ops: Sequence[Op], results: Sequence[Value], numbers: Mapping[str, Value], device: torch.device
) -> tuple[Span, list[Value]]:
    """The span that computes `results` by these ops, and the values that are its operands."""
    inside = {value for op in ops for value in op.results}
    used = [size for op in ops for size in _sizes_of(op)]
    numbers = {name: value for name, value in numbers.items() if name in names_in(used)}
    given = dict.fromkeys([*(value for op in ops for value in op.operands), *numbers.values()])
    names = sorted(name for name in names_in(used) if not name.startswith(FROM_DATA))
    symbols = tuple(used[0].symbols.new(name, 0) for name in names)
    # Copies, since the ops are about to leave the program, and passes change the operands' values.
    twins = {value: Value(value.name, value.shape, value.dtype) for value in given if value not in inside}
    operands, copies = tuple(twins.values()), []
    builder = Builder(Program(ProcessMesh.of(rank=1)))
    builder.program.records = ops[0].table
    for op in ops:
        copies.append(builder.like(op).clone(op, [twins[value] for value in op.operands]))
        twins.update(zip(op.results, copies[-1].results, strict=True))
    by_twin = {name: twins[value] for name, value in numbers.items()}
    span = Span(tuple(copies), operands, tuple(twins[value] for value in results), by_twin, symbols, device)
    return span, [value for value in given if value not in inside]


def found_in(item: Any) -> set[str]:
    """The symbols in `item` that depend on data."""
    return {name for name in names_in(sizes_in(item)) if name.startswith(FROM_DATA)}


def _is_found(size: Any) -> bool:
    return isinstance(size, SymbolicSize) and size.formula.is_Symbol and size.formula.name.startswith(FROM_DATA)


def _sizes_of(op: Op) -> list[SymbolicSize]:
    return sizes_in([dict(op.args), *(value.shape for value in (*op.operands, *op.results))])


def picks_by_mask(op: Op) -> bool:
    """Whether the op is `x[mask]`."""
    return op.kind == "aten.index" and any(index and index.dtype is torch.bool for index in op["indices"])


def picked_rows(op: Op) -> list[tuple[Value, Value]]:
    """For the op of a span, each operand that it reads only as `operand[mask]`, with that mask."""
    if not isinstance(span := getattr(op.args.get("call"), "body", None), Span):
        return []
    outside, found = dict(zip(span.operands, op.operands, strict=True)), []
    for inner, value in outside.items():
        uses = {(u["self"], *u["indices"]) if picks_by_mask(u) else () for u in span.ops if inner in u.operands}
        if len(uses) == 1 and len(use := uses.pop()) == 2 and use[0] is inner and use[1] in outside:
            found.append((value, outside[use[1]]))
    return found


def close_spans(program: Program, numbers: dict[str, Value], device: torch.device) -> None:
    """Leave no symbol that depends on data. `numbers` has the tensor that `item` took each of its symbols from."""
    finders: dict[str, Op] = {}
    for op in program.ops:
        for name in found_in([value.shape for value in op.results]) - numbers.keys():
            finders.setdefault(name, op)
    if not finders and not numbers and not any(map(picks_by_mask, program.ops)):
        return
    for op in program.ops:
        builder = Builder(program).before(op)
        old = op.results
        if made := with_number_operands(op, builder, partial(_number, builder, numbers, finders)):
            numbers.update({name: made for name, value in numbers.items() if value in old})
    _drop_unused(program, numbers, finders)
    while group := _first_group(program, numbers, finders):
        _outline(program, group, numbers, finders, device)


def _number(builder: Builder, numbers: Mapping[str, Value], finders: Mapping[str, Op], symbol: Any) -> Value | None:
    """A symbol as a 0-d tensor. A count of rows comes from the mask where it can, so that it adds up over ranks."""
    if (name := str(symbol)) in numbers:
        return builder.reshape(builder.call(aten.detach.default, numbers[name]), ())
    if (op := finders.get(name)) is None:
        return None
    (size, *_) = (size for value in op.results for size in value.shape if repr(size) == name)
    counted = None
    if op.kind == "aten.nonzero":
        counted = builder.call(aten.ne.Scalar, op["self"], 0)
    elif picks_by_mask(op) and len(op.operands) == 2:
        counted = op.operands[1]
    elif op.kind == "aten.masked_select":
        counted = builder.call(aten.expand.default, op["mask"], broadcast_shape(*(v.shape for v in op.operands)))
    elif op.kind == "aten.repeat_interleave" and op.operands[-1].numel != 1:
        counted = op.operands[-1]
    return builder.call(aten.sum.default, counted or builder.full((size,), 1, torch.int64))


def _needs(op: Op, numbers: Mapping[str, Value], finders: Mapping[str, Op]) -> list[Value]:
    """The op's operands, and the values that its symbols come from."""
    finds = op.kind == "aten.nonzero" or picks_by_mask(op)
    at_hand = found_in([value.shape for value in (*op.operands, *op.results * finds)]) - numbers.keys()
    names = sorted(found_in(_sizes_of(op)) - at_hand)
    sources = [numbers[name] if name in numbers else finders[name].results[0] for name in names]
    return [*op.operands, *(value for value in sources if value.producer is not op)]


def _upstream(
    ops: Sequence[Op], wanted: Iterable[Value], numbers: Mapping[str, Value], finders: Mapping[str, Op]
) -> list[Op]:
    needed, found = set(wanted), []
    for op in reversed(ops):
        if not op.results or op.record.has_effect or not needed.isdisjoint(op.results):
            needed.update(_needs(op, numbers, finders))
            found.append(op)
    return found[::-1]


def _drop_unused(program: Program, numbers: Mapping[str, Value], finders: Mapping[str, Op]) -> None:
    live = set(_upstream(program.ops, (), numbers, finders))
    for op in reversed(program.ops):
        if op not in live:
            program.erase(op)


def _first_group(program: Program, numbers: Mapping[str, Value], finders: Mapping[str, Op]) -> list[Op]:
    """The first op with such a size, the ops that it shares a tensor of such a size with, and all ops between them."""
    ops = program.ops
    open_ops = [op for op in ops if found_in(_sizes_of(op)) or picks_by_mask(op)]
    group, size = set(open_ops[:1]), 0
    while len(group) > size:
        size = len(group)
        ragged = {v for op in group for v in (*_needs(op, numbers, finders), *op.results) if found_in(v.shape)}
        group |= {op for op in open_ops if not ragged.isdisjoint((*_needs(op, numbers, finders), *op.results))}
        after = {value for op in group for value in op.results}
        for op in ops:
            after.update(() if after.isdisjoint(_needs(op, numbers, finders)) else op.results)
        wanted = [value for op in group for value in _needs(op, numbers, finders)]
        before = _upstream([op for op in ops if op.results], wanted, numbers, finders)
        group |= {op for op in before if op.results[0] in after and not op.record.has_effect}
    return [op for op in ops if op in group]


def _outline(
    program: Program, group: list[Op], numbers: dict[str, Value], finders: Mapping[str, Op], device: torch.device
) -> None:
    members = set(group)
    for op in (op for op in group if op.kind in ("output", "write_state", "island")):
        raise CaptureError(
            f"{op.args.get('name') or op.site} has a size that depends on data, so the step cannot hand it over.\n"
            "  Reduce it, or keep all rows and a mask."
        )
    needed = {value for op in program.ops if op not in members for value in _needs(op, numbers, finders)}
    exits = [value for op in group for value in op.results if value in needed]
    weighted = program.downstream([state.value for state in program.states.values() if state.kind == "parameter"])
    # A count that follows from the batch alone gets a span of its own, which can run before the micro-batches.
    parts = [[v for v in exits if v not in weighted], [v for v in exits if v in weighted]]
    between = [op for op in program.ops_after(group[0]) if op not in members]
    last, made = group[-1].next, list[tuple[Value, Value]]()
    for results in filter(None, [exits] if any(op.is_random for op in group) else parts):
        ops = _upstream(group, results, numbers, finders)
        span, sources = span_of(ops, results, numbers, device)
        builder = Builder(program).after(group[-1]).like(ops[0])
        check = f"{CHECK} span {program.values_made})"
        types = [*((value.shape, value.dtype, None) for value in results), ((1,), torch.float32, None)]
        call = FunctionCall(ops[0].origin.call or ops[0].kind, span.run, (), device, span, check)
        op = builder.create("function", types, inputs=sources, call=call, sizes=span.symbols)
        Builder(program).output(op.results[-1], check)
        made += zip(results, op.results, strict=False)
    for old, new in made:
        old.replace_uses(new, lambda user: user not in members)
        numbers.update({name: new for name, value in numbers.items() if value is old})
    for op in reversed(group):
        program.erase(op)
    # What stood between the span's ops and needs a result of it now has to follow it.
    late = {new for _, new in made}
    for op in between:
        if op is last:
            break
        if not late.isdisjoint(_needs(op, numbers, finders)):
            late.update(op.results)
            program.insert(op, last)

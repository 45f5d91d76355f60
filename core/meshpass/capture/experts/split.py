"""Tokens that are sorted by expert, split by their counts, given to an expert each, and joined again.

The experts' ops become one set on all the sorted rows. `unsort.py` then takes the sort away.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from meshpass.capture.experts.stacked import Stacked
from meshpass.capture.experts.turns import Expert, following_by_rows
from meshpass.capture.spans import found_in
from meshpass.ir import Builder, Op, Program, Value
from meshpass.ir.spellings import Spellings
from meshpass.layout import SymbolicSize
from meshpass.layout.symbolic import formula_of, map_sizes
from meshpass.ops import RuleTable

aten = torch.ops.aten


def route_splits(program: Program, numbers: Mapping[str, Value]) -> None:
    """Replace what each such `cat` gives. `numbers` has the 0-d tensor that each count was read from."""
    for split in program.find("aten.split_with_sizes"):
        sizes, rows = split["split_sizes"], split["self"]
        if len(rows.shape) != 2 or split["dim"] not in (0, -2) or found_in(rows.shape) or len(sizes) < 2:
            continue
        sort = _sort_behind(program, split, [numbers.get(repr(size)) for size in sizes])
        if sort is None or (found := _experts_after(program, split)) is None:
            continue
        cat, experts = found
        stacked = Stacked(experts, Spellings())
        if not stacked.fits() or stacked.numbers not in (None, tuple(range(len(sizes)))):
            continue
        builder = Builder(program).before(cat)
        choices = builder.call(aten.index.Tensor, sort["self"], [sort.results[-1]])
        made = dict(zip(experts[0].values, stacked.applied(builder, rows, choices), strict=True))
        cat.result.replace_uses(made[cat.operands[0]])
        _know_total(program.ops_after(cat), sizes, rows.shape[0])


def _sort_behind(program: Program, split: Op, counts: list[Value | None]) -> Op | None:
    """An earlier sort of the very keys that the split's sizes count."""
    entries = [_entry(count) for count in counts]
    if entries[0] is None or entries != [(entries[0][0], place) for place in range(len(counts))]:
        return None
    histogram = entries[0][0]
    keys = _counted_by(_plain(histogram)) if histogram.shape == (len(counts),) else None
    later = set(program.ops_after(split))
    for sort in program.find("aten.sort", "aten.argsort"):
        fits = sort["self"].shape == split["self"].shape[:1] and sort["self"].dtype is torch.int64
        if fits and keys is _plain(sort["self"]) and not sort["descending"] and sort not in later:
            return sort
    return None


def _entry(number: Value | None) -> tuple[Value, int] | None:
    """The tensor that it is an entry of, and which."""
    op = number.producer if number else None
    if op is None or number is None or op.kind not in ("aten.unbind", "aten.select"):
        return None
    return op["self"], op["index"] if op.kind == "aten.select" else op.results.index(number)


def _plain(value: Value) -> Value:
    """Before any reshape, and any cast that keeps a count exact."""
    wide = (torch.int32, torch.int64, torch.float32, torch.float64)
    while (op := value.producer) and (op.kind == "aten.reshape" or (op.record.is_cast and value.dtype in wide)):
        value = op.operands[0]
    return value


def _counted_by(histogram: Value) -> Value | None:
    """The router's choices, if entry `i` is how many of them are `i`, and none lies outside."""
    op, bins, keys = histogram.producer, histogram.numel, None
    if op and op.kind == "aten.histc" and op["min"] == 0 and op["max"] in (bins - 1, bins):
        keys = _plain(op["self"])
    elif op and op.kind == "aten.sum" and op["self"].shape[-1] == bins:
        dims = len(op["self"].shape)
        is_per_bin = {dim % dims for dim in op.args.get("dim") or ()} == set(range(dims - 1))
        keys = _marked_by(op["self"]) if is_per_bin else None
    topk = keys.producer if keys else None
    is_chosen = topk and topk.kind == "aten.topk" and keys is topk.results[1]
    return keys if topk and is_chosen and topk["self"].shape[topk["dim"]] == bins else None


def _marked_by(marks: Value) -> Value | None:
    """The indices, if the last dim has a one at each of them and else zeros."""
    while (op := marks.producer) and op.record.is_cast:
        marks = op.operands[0]
    if op and op.kind == "aten.one_hot":
        return _plain(op["self"])
    if op is None or op.kind != "aten.scatter" or op.args.get("value") != 1 or op.args.get("reduce"):
        return None
    blank, topk, last = op["self"].producer, op["index"].producer, (-1, len(marks.shape) - 1)
    is_blank = blank and blank.kind == "aten.full" and blank["fill_value"] == 0
    # Only along the dim of a `topk` are the indices all different.
    return op["index"] if is_blank and op["dim"] in last and topk and topk.args.get("dim") in last else None


def _experts_after(program: Program, split: Op) -> tuple[Op, list[Expert]] | None:
    """The `cat` of what comes of the parts, in their order, and the like ops that each part goes through."""
    rules, position = RuleTable.of(program.records), {op: index for index, op in enumerate(program.ops)}
    from_batch = program.downstream([entry.value for entry in program.inputs])
    experts = [Expert(part, following_by_rows(part, rules, position, from_batch)) for part in split.results]
    inside = {op for expert in experts for op in expert.ops}
    users = {user for expert in experts for value in expert.values for user in value.users} - inside
    if len(users) != 1 or (cat := users.pop()).kind != "aten.cat" or cat["dim"] % len(cat.result.shape):
        return None
    if len(cat.operands) != len(experts) or len({expert.form for expert in experts}) != 1:
        return None
    ends = {one.values.index(end) if end in one.values else 0 for one, end in zip(experts, cat.operands, strict=True)}
    has_product = any(op.record.flops for op in experts[0].ops)
    return (cat, experts) if has_product and len(ends) == 1 and 0 not in ends else None


def _know_total(ops: list[Op], sizes: list[SymbolicSize], total: int) -> None:
    """What follows the `cat` has the sum of the counts for a size, and that is the number of rows."""
    first, *others = sizes
    rest = formula_of(total) - sum(size.formula for size in others)

    def known(size: SymbolicSize) -> Any:
        if first.formula not in size.formula.free_symbols:
            return size
        formula = size.formula.subs(first.formula, rest).expand()
        return size if formula.free_symbols & {one.formula for one in others} else size.symbols.of(formula)

    for op in ops:
        for value in op.results:
            value.shape = map_sizes(value.shape, known)
        op.set_args(**{name: map_sizes(arg, known) for name, arg in op.args.items() if found_in(arg)})

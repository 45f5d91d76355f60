"""`bmm(weights[choices], rows)`, which copies a matrix for every row."""

from __future__ import annotations

import math

import torch

from meshpass.capture.spans import found_in
from meshpass.ir import Builder, Op, Program, Value
from meshpass.ops import RuleTable

aten = torch.ops.aten
_MOST_EXPERTS = 1024
"""Past this a table of matrices is more likely an embedding, and a product for each would be slow."""


def route_batched_products(program: Program) -> None:
    """Replace each such product, whichever way it is spelled."""
    rules, flat = RuleTable.of(program.records), dict[tuple[Value, int], Value]()
    for op in program.find("aten.bmm", "aten.matmul", "aten.einsum"):
        for position in (0, 1) if len(op.operands) == 2 and not found_in([v.shape for v in op.operands]) else ():
            lookup, is_turned = op.operands[position].producer, False
            if lookup and lookup.record.rearranges and _swaps_last_dims(lookup, rules):
                lookup, is_turned = lookup.operands[0].producer, True
            if lookup and _picks_matrices(lookup) and _route(program, rules, op, position, lookup, is_turned, flat):
                break


def _swaps_last_dims(op: Op, rules: RuleTable) -> bool:
    if len(op.operands) != 1 or len(op.results) != 1 or (rule := rules.rule(op)) is None:
        return False
    dims = list(rule.operands[0])
    return len(dims) > 2 and list(rule.results[0]) == [*dims[:-2], dims[-1], dims[-2]]


def _is_lookup(op: Op) -> bool:
    return op.kind == "aten.index" and len(op["indices"]) == 1 and op["indices"][0].dtype in (torch.int64, torch.int32)


def _picks_matrices(op: Op) -> bool:
    shape = op.operands[0].shape if _is_lookup(op) else ()
    return len(shape) == 3 and type(shape[0]) is int and 1 < shape[0] <= _MOST_EXPERTS and 1 not in shape


def _route(
    program: Program,
    rules: RuleTable,
    op: Op,
    position: int,
    lookup: Op,
    is_turned: bool,
    flat: dict[tuple[Value, int], Value],
) -> bool:
    (table, picks), rows = lookup.operands, op.operands[1 - position]
    if (
        (rule := rules.rule(op)) is None
        or not rows.dtype == table.dtype == op.result.dtype
        or not table.is_differentiable
    ):
        return False
    *leading, first, second = rule.operands[position]
    of_rows, of_result = ([dim for dim in dims if dim] for dims in (rule.operands[1 - position], rule.results[0]))
    summed, kept = (first, second) if of_rows[-1:] == [first] else (second, first)
    if of_result != [*filter(None, leading), kept] or of_rows != [*(dim for dim in leading if dim in of_rows), summed]:
        return False
    if any(name is None for dim in (*leading, first, second) for name, _ in dim) or first == second:
        return False
    builder, width = Builder(program).before(op), summed[0][1]
    lead = [size if dim in of_rows else 1 for dim, size in zip(leading, picks.shape, strict=True)]
    if lead != list(picks.shape):
        rows = builder.call(aten.expand.default, builder.reshape(rows, (*lead, width)), (*picks.shape, width))
    weights = builder.call(aten.transpose.int, table, 1, 2) if (summed is second) != is_turned else table
    if (key := (picks, table.shape[0])) not in flat:
        flat[key] = _share_choices(program, *key)
    rows = builder.reshape(rows, (picks.numel, width))
    product = builder.call(torch.ops.meshpass.routed_product.default, rows, weights, flat[key])
    op.result.replace_uses(builder.reshape(product, op.result.shape))
    return True


def _share_choices(program: Program, picks: Value, count: int) -> Value:
    """The choices in one dim, checked and counted from the front. Lookups of biases take them too."""
    lookups = [op for op in program.ops if op in picks.users and _is_lookup(op) and op["self"].shape[0] == count]
    builder = Builder(program).before(lookups[0])
    numbers = builder.call(aten.arange.default, count, dtype=torch.int64)
    choices = builder.call(aten.index.Tensor, numbers, [builder.reshape(picks, (math.prod(picks.shape),))])
    for op in (op for op in lookups if len(op["self"].shape) < 3 and op["self"] is not picks):
        builder = Builder(program).before(op)
        op.result.replace_uses(builder.reshape(builder.call(aten.index.Tensor, op["self"], [choices]), op.result.shape))
    return choices

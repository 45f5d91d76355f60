"""Finding the layers of experts in a program."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import compress

from meshpass.plugin import Op, Program, Replicate, Rule, RuleTable, Shape, Shard, Value

AXIS = "ep"
PRODUCT = "meshpass.routed_product"


@dataclass(frozen=True)
class Layer:
    """The ops that run where the experts are. Each has a row for every choice that a router has made.

    Attributes:
        ops: for each op, which of its operands have those rows.
        tables: for the ops that pick an expert's entry from a tensor of all experts, that tensor.
    """

    choices: Value
    experts: int
    ops: dict[Op, list[bool]]
    tables: dict[Op, Value]

    @property
    def product(self) -> Op:
        """The first of its products."""
        return next(op for op in self.ops if op.kind == PRODUCT)


def find_layers(program: Program, rules: RuleTable) -> list[Layer]:
    """One for each router's choices on each pipeline stage."""
    from_batch = program.downstream([entry.value for entry in program.inputs])
    products: dict[tuple[Value, int, int | None], list[Op]] = defaultdict(list)
    for op in program.find(PRODUCT):
        if op["weights"] not in from_batch and op["choices"].shape != (1,):
            products[op["choices"], op["weights"].shape[0], op.stage].append(op)
    all_tables = {key: {op: op["weights"] for op in found} for key, found in products.items()}
    for (choices, experts, stage), tables in all_tables.items():
        for op in choices.users:
            if (table := _looked_up(op)) and table not in from_batch and (table.shape[0], op.stage) == (experts, stage):
                tables[op] = table
    position, layers = {op: index for index, op in enumerate(program.ops)}, []
    taken = {op for tables in all_tables.values() for op in tables}
    for (choices, experts, _), tables in all_tables.items():
        following = _following_by_rows(tables, rules, choices.shape[0], taken)
        ops = _worth_running_away({op: following[op] for op in sorted(following, key=position.__getitem__)}, tables)
        taken.update(ops)
        layers.append(Layer(choices, experts, ops, tables))
    return layers


def _looked_up(op: Op) -> Value | None:
    """The table, if the op is `table[choices]`."""
    by_rows = op.args.get("dim", 0) == 0 and len(op.args.get("indices", [0])) == 1
    is_lookup = op.kind in ("aten.index", "aten.index_select") and by_rows
    return op.operands[0] if is_lookup and op.operands[0].is_differentiable else None


def leading_dims(shape: Shape, rows: int) -> Shape | None:
    """The first dims of a shape, if together they number the rows, as `(tokens, k)` does."""
    return next((shape[:count] for count in range(1, len(shape) + 1) if math.prod(shape[:count]) == rows), None)


def _following_by_rows(tables: dict[Op, Value], rules: RuleTable, rows: int, taken: set[Op]) -> dict[Op, list[bool]]:
    stage = next(iter(tables)).stage
    ops = {op: [value is not table for value in op.operands] for op, table in tables.items()}
    unseen = list(ops)
    while unseen:
        for user in (user for value in unseen.pop().results for user in value.users):
            is_free = user not in ops and user not in taken and user.stage == stage
            if is_free and (by_rows := _taken_by_rows(user, rules, rows)):
                ops[user] = by_rows
                unseen.append(user)
    return ops


def _worth_running_away(following: dict[Op, list[bool]], tables: dict[Op, Value]) -> dict[Op, list[bool]]:
    """The ops between the products, and later ones that need nothing more sent and save a tensor its way back.

    With one choice for each token, much of the model follows row by row.
    """
    between = set(tables)
    for op in reversed(following):
        if any(user in between for value in op.results for user in value.users):
            between.add(op)
    ops: dict[Op, list[bool]] = {}
    for op, by_rows in following.items():
        if op in between or all(value.producer in ops for value in compress(op.operands, by_rows)):
            ops[op] = by_rows

    def is_tail(op: Op) -> bool:
        is_last = not any(user in ops for value in op.results for user in value.users)
        return is_last and op not in tables and len({v for v in op.operands if v.producer in ops}) <= 1

    while tail := [op for op in ops if is_tail(op)]:
        for op in tail:
            del ops[op]
    return ops


def _taken_by_rows(op: Op, rules: RuleTable, rows: int) -> list[bool] | None:
    """Which operands have the rows, if the op treats each alone. No other operand then has a dim for them."""
    leads = [leading_dims(value.shape, rows) for value in op.results]
    if not leads or (lead := leads[0]) is None or set(leads) != {lead} or op.record.has_effect or op.is_random:
        return None
    if op.kind == "aten.reshape":
        return [True] if leading_dims(op["self"].shape, rows) else None
    if op.kind == "annotate":
        return None if any(isinstance(p, Shard) and p.dim < len(lead) for p in op["placements"].values()) else [True]
    if op.target is None or op.kind == PRODUCT or (rule := rules.rule(op)) is None:
        return None
    by_rows = [value.shape[: len(lead)] == lead for value in op.operands]
    for dim in (dim for dim, size in enumerate(lead) if size != 1):
        if (split := Rule.split_for(rule.results[0], Shard(dim), lead[dim])) is None:
            return None
        wanted = [Shard(dim) if has_rows else Replicate() for has_rows in by_rows]
        if rule.placements(split) != (wanted, [Shard(dim)] * len(leads)):
            return None
    return by_rows

"""One turn of a loop over experts: the tokens that it picks, and the ops that its expert applies to them."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import torch

from meshpass.capture.spans import found_in
from meshpass.errors import CompileError
from meshpass.ir import Op, Value, map_values
from meshpass.ir.signature import freeze
from meshpass.layout import Replicate, Shard
from meshpass.ops import Rule, RuleTable


@dataclass(frozen=True)
class Expert:
    """The rows that one expert is given, and the ops that it applies to them."""

    rows: Value
    ops: tuple[Op, ...]

    @property
    def values(self) -> list[Value]:
        """The rows, and all that the ops compute from them."""
        return [self.rows, *(value for op in self.ops for value in op.results)]

    @property
    def weights(self) -> list[Value]:
        """The ops' other operands, one for each use."""
        return [value for op in self.ops for value in op.operands if not found_in(value.shape)]

    @property
    def form(self) -> Hashable:
        """Equal for experts that differ only in their tokens and in their weights' values."""
        numbers = {value: number for number, value in enumerate(self.values)}

        def spelled(op: Op) -> Hashable:
            args = {name: arg for name, arg in op.args.items() if name != op.record.shape_argument}
            named = {name: map_values(arg, lambda v: numbers.get(v, (v.shape, v.dtype))) for name, arg in args.items()}
            return op.target, freeze(named), tuple(value.shape[1:] for value in op.results)

        return tuple(map(spelled, self.ops))


@dataclass(frozen=True)
class Turn(Expert):
    """`rows` is `tokens[*indices]`, with one row for each token that `mask` marks. `ops` end at the last weight.

    Attributes:
        dims: the dims of `mask` that have the tokens, if `indices` number them. None if the one index is the mask.
        picking: the ops from `tokens` to `rows`.
    """

    tokens: Value
    indices: tuple[Value, ...]
    mask: Value
    dims: tuple[int, ...] | None
    picking: tuple[Op, ...]


def turn_at(
    pick: Op, rules: RuleTable, position: Mapping[Op, int], from_batch: Collection[Value], weights: Collection[Value]
) -> Turn | None:
    """The turn that starts with this op, if one does."""
    tokens = pick.operands[0]
    given = pick.args.get("indices") or [*[None] * (pick["dim"] % len(tokens.shape)), pick["index"]]
    indices = pick.operands[1:]
    whole = len(given) - len(indices)
    if any(given[:whole]) or found_in(tokens.shape) or not tokens.is_differentiable:
        return None
    found = _mask_behind(indices)
    if found is None or found_in(found[0].shape) or math.prod(tokens.shape[:whole]) != 1:
        return None
    mask, dims = found
    if tokens.shape[whole:-1] != (mask.shape if dims is None else tuple(mask.shape[dim] for dim in dims)):
        return None
    picking = [pick]
    while len((rows := picking[-1].result).shape) != 2:
        if len(rows.users) != 1 or (user := next(iter(rows.users))).kind != "aten.reshape":
            return None
        picking.append(user)
    if rows.shape[1] != tokens.shape[-1]:
        return None
    ops = _up_to_last_weight(Expert(rows, following_by_rows(rows, rules, position, from_batch)), weights)
    return Turn(rows, ops, tokens, indices, mask, dims, tuple(picking)) if any(op.record.flops for op in ops) else None


def _mask_behind(indices: tuple[Value, ...]) -> tuple[Value, tuple[int, ...] | None] | None:
    """Several indices must be columns of one `nonzero`, in order, as in `x[sample, position]`."""
    if len(indices) == 1 and indices[0].dtype is torch.bool:
        return indices[0], None
    columns = [found for index in indices if (found := positions_of(index))]
    dims = tuple(dim for _, dim in columns)
    if len(columns) < len(indices) or len({mask for mask, _ in columns}) != 1 or list(dims) != sorted(set(dims)):
        return None
    return columns[0][0], dims


def positions_of(index: Value) -> tuple[Value, int] | None:
    """The mask and its dim, if `index` is a column of the mask's `nonzero`."""
    op = index.producer
    source = op.operands[0].producer if op and op.operands and len(index.shape) == 1 else None
    if op is None or source is None or source.kind != "aten.nonzero":
        return None
    columns = source.result.shape[1]
    if op.kind in ("aten.select", "aten.unbind") and op["dim"] in (1, -1):
        return source["self"], op["index"] % columns if "index" in op.args else op.results.index(index)
    return (source["self"], 0) if op.kind == "aten.reshape" and columns == 1 else None


def following_by_rows(
    rows: Value, rules: RuleTable, position: Mapping[Op, int], from_batch: Collection[Value]
) -> tuple[Op, ...]:
    """The ops that treat each of these rows alone, and take nothing else that comes from the batch."""
    own, ops, unseen = {rows}, [], set(rows.users)
    while unseen:
        unseen.remove(op := min(unseen, key=position.__getitem__))
        others = [value for value in op.operands if value not in own]
        if not any(value in from_batch or found_in(value.shape) for value in others) and _by_rows(op, own, rules):
            ops.append(op)
            own.update(op.results)
            unseen.update(user for value in op.results for user in value.users)
    return tuple(ops)


def _up_to_last_weight(expert: Expert, weights: Collection[Value]) -> tuple[Op, ...]:
    ops, own, needed = expert.ops, set(expert.values), set[Op | None]()
    for op in reversed(ops):
        if op in needed or any(value in weights for value in op.operands if value not in own):
            needed.update([op, *(value.producer for value in op.operands)])
    return tuple(op for op in ops if op in needed)


def _by_rows(op: Op, own: Collection[Value], rules: RuleTable) -> bool:
    count = next(value.shape[0] for value in op.operands if value in own)
    args = [arg for name, arg in op.args.items() if name != op.record.shape_argument]
    if op.target is None or op.record.has_effect or not op.results or found_in(args):
        return False
    if any(value.shape[:1] != (count,) or found_in(value.shape[1:]) for value in op.results):
        return False
    try:
        rule = rules.rule(op)
    except CompileError:
        return False
    if rule is None or (split := Rule.split_for(rule.results[0], Shard(0), count)) is None:
        return False
    wanted = [Shard(0) if value in own else Replicate() for value in op.operands]
    return rule.placements(split) == (wanted, [Shard(0)] * len(op.results))

"""A loop in which each expert picks its tokens by a mask. The experts' ops become one set, on all the choices.

The loop keeps its own way of weighing the results and adding them up. It only picks them ready-made.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

import torch

from meshpass.capture.experts.idle_turns import allow_idle_turns, routed_tags
from meshpass.capture.experts.turns import Turn, turn_at
from meshpass.capture.paths import Branch
from meshpass.capture.recording import Recording
from meshpass.capture.spans import found_in
from meshpass.ir import Builder, Program, Value
from meshpass.ir.signature import kind_of, name_arguments
from meshpass.ir.spellings import Spellings
from meshpass.layout import Shape
from meshpass.ops import RuleTable

aten = torch.ops.aten
_PRODUCTS = {"aten.linear": "weight", "aten.matmul": "other", "aten.mm": "mat2"}


def route_loops(program: Program, recording: Recording) -> None:
    """Rewrite each such loop."""
    picks = [op for op in program.find("aten.index", "aten.index_select") if found_in(op.result.shape)]
    if len(picks) < 2:
        return
    rules, spellings = RuleTable.of(program.records), Spellings()
    position = {op: index for index, op in enumerate(program.ops)}
    from_batch = program.downstream([entry.value for entry in program.inputs])
    weights = program.downstream([state.value for state in program.states.values() if state.kind == "parameter"])
    loops: dict[Hashable, list[Turn]] = defaultdict(list)
    for pick in picks:
        if turn := turn_at(pick, rules, position, from_batch, weights):
            loops[spellings.of(turn.tokens), turn.form].append(turn)
    for turns in loops.values():
        loop = _Loop(program, turns, spellings)
        origin = turns[0].picking[0].origin
        branch = Branch((origin.file, origin.line, 0), True, "")
        if recording.paths.answers.get(branch.key, True) and loop.fits() and loop.hoist():
            loop.rewrite(_check_of(branch, program, recording))
            if loop.numbers is not None:
                allow_idle_turns(program, turns)


def _check_of(branch: Branch, program: Program, recording: Recording) -> str:
    """If a token turns out to have more experts than the router's `k`, the loop is captured again as it stands."""
    if branch not in recording.branches:
        recording.branches.append(branch)
    # Layers share the branch, but each needs an output of its own. An export that is imported again keeps its names.
    taken = {op["name"] for op in program.find("output")}
    free = (name for name, subject in recording.checks.items() if subject == branch and name not in taken)
    return next(free, None) or recording.add_check(branch)


class _Loop:
    """Attributes:
    experts: the turns of each expert.
    slots: for each use of a weight, what each expert has there. It has one entry where all have the same.
    numbers: the experts' places in the tensors that their weights are slices of, if they all are.
    """

    def __init__(self, program: Program, turns: list[Turn], spellings: Spellings) -> None:
        self._program, self._turns, self._first = program, turns, turns[0]
        by_weights: dict[Hashable, list[Turn]] = defaultdict(list)
        for turn in turns:
            by_weights[tuple(map(spellings.of, turn.weights))].append(turn)
        self.experts = list(by_weights.values())
        columns = zip(*(own[0].weights for own in self.experts), strict=True)
        self.slots = [column if len(set(map(spellings.of, column))) > 1 else column[:1] for column in columns]
        places = {_places(slot) for slot in self.slots if len(slot) > 1}
        self.numbers: tuple[int, ...] | None
        self._count, self.numbers = (places.pop() if len(places) == 1 else None) or (len(self.experts), None)
        self._tokens = math.prod(self._first.tokens.shape[:-1])
        self._k = _choices_of_a_token(self._first.mask, self._tokens)

    def fits(self) -> bool:
        if len(self.experts) < 2 or self._k is None or self._k > self._count:
            return False
        slots = iter(self.slots)
        for op in self._first.ops:
            own = [value for value in op.operands if not found_in(value.shape) and len(next(slots)) > 1]
            is_product = op.kind in _PRODUCTS and op[_PRODUCTS[op.kind]] in own and found_in(op.operands[0].shape)
            is_routed = is_product and all(len(value.shape) == 2 for value in op.operands[:2])
            is_scaled = op.record.is_pointwise and all(len(v.shape) + 1 == len(op.results[0].shape) for v in own)
            if own and not (is_routed or is_scaled):
                return False
        return True

    def hoist(self) -> bool:
        """Compute every mask and weight before the first turn, unless one needs an earlier turn."""
        start = self._first.picking[0]
        needed = [value for turn in self._turns for value in (turn.mask, *turn.weights)]
        later = {start, *self._program.ops_after(start)}
        ops = [op for op in self._program.upstream(needed) if op in later]
        if any(
            op.target is None or op.is_random or found_in([dict(op.args), *(v.shape for v in op.results)]) for op in ops
        ):
            return False
        for op in ops:
            self._program.insert(op, start)
        return True

    def rewrite(self, check: str) -> None:
        start, tokens, k = self._first.picking[0], self._tokens, self._k or 1
        builder = Builder(self._program).before(start, tags=routed_tags(start))
        numbers = self.numbers or range(self._count)
        columns = [builder.full((tokens,), 0, torch.bool)] * self._count
        for number, own in zip(numbers, self.experts, strict=True):
            marks = (self._marks(builder, turn) for turn in own)
            columns[number] = reduce(lambda a, b: builder.call(aten.logical_or.default, a, b), marks)
        members = builder.cast(builder.call(aten.stack.default, columns, 1), torch.int32)
        too_many = builder.call(aten.gt.Scalar, builder.call(aten.sum.dim_IntList, members, [1]), k)
        Builder(self._program).output(builder.call(aten.sum.default, too_many), check)
        chosen = builder.call_op(aten.topk.default, members, k).results[1]
        width = self._first.tokens.shape[-1]
        copies = builder.call(
            aten.expand.default, builder.reshape(self._first.tokens, (tokens, 1, width)), (tokens, k, width)
        )
        made = self._applied(
            builder, builder.reshape(copies, (tokens * k, width)), builder.reshape(chosen, (tokens * k,))
        )
        for number, own in zip(numbers, self.experts, strict=True):
            is_own = builder.call(aten.eq.Scalar, chosen, number)
            for turn in own:
                self._pick_results(turn, made, is_own)

    def _marks(self, builder: Builder, turn: Turn) -> Value:
        mask = builder.cast(turn.mask, torch.bool)
        for dim in reversed(range(len(mask.shape))) if turn.dims is not None else ():
            mask = mask if dim in (turn.dims or ()) else builder.call(aten.any.dim, mask, dim)
        return builder.reshape(mask, (self._tokens,))

    def _table(self, builder: Builder, slot: Sequence[Value]) -> Value:
        if self.numbers is not None and (select := slot[0].producer) is not None:
            return select.operands[0]
        return builder.call(aten.stack.default, list(slot))

    def _applied(self, start: Builder, rows: Value, choices: Value) -> list[Value]:
        """The first turn's values, for all choices."""
        made, slots = {self._first.rows: rows}, iter(self.slots)
        for op in self._first.ops:
            builder, operands, product = start.like(op, tags=routed_tags(op)), [], None
            for value in op.operands:
                if value in made or len(slot := next(slots)) == 1:
                    operands.append(made.get(value, value))
                elif op.kind in _PRODUCTS and value is op[_PRODUCTS[op.kind]]:
                    table = self._table(builder, slot)
                    table = builder.call(aten.transpose.int, table, 1, 2) if op.kind == "aten.linear" else table
                    product = builder.call(torch.ops.meshpass.routed_product.default, operands.pop(), table, choices)
                else:
                    operands.append(builder.call(aten.index.Tensor, self._table(builder, slot), [choices]))
            if product is not None:
                made[op.result] = builder.call(aten.add.Tensor, product, *operands) if operands else product
            else:
                twin = builder.clone(op, operands, [(rows.shape[0], *value.shape[1:]) for value in op.results])
                made.update(zip(op.results, twin.results, strict=True))
        return [made[value] for value in self._first.values]

    def _pick_results(self, turn: Turn, made: Sequence[Value], is_own: Value) -> None:
        count, k = turn.rows.shape[0], is_own.shape[1]
        leading = turn.mask.shape if turn.dims is None else tuple(turn.mask.shape[dim] for dim in turn.dims)
        for old, new in list(zip(turn.values, made, strict=True))[1:]:
            if all(user in turn.ops for user in old.users) or old.producer is None:
                continue
            builder, rest = Builder(self._program).before(old.producer), old.shape[1:]
            early = Builder(self._program).before(self._first.picking[0], tags=routed_tags(old.producer))
            ones = (1,) * len(rest)
            rows, marks = (
                _create(
                    builder,
                    aten.index.Tensor,
                    (count, k, *tail),
                    early.reshape(one, (*leading, k, *tail)),
                    list(turn.indices),
                )
                for one, tail in ((new, rest), (is_own, ones))
            )
            others = _create(builder, aten.logical_not.default, marks.shape, marks)
            kept = _create(builder, aten.masked_fill.Scalar, rows.shape, rows, others, 0)
            total = _create(builder, aten.sum.dim_IntList, old.shape, kept, [1], dtype=old.dtype)
            old.replace_uses(total, lambda user: user not in turn.ops)
        for op in reversed(turn.ops):
            self._program.erase(op)


def _create(builder: Builder, target: Any, shape: Shape, first: Value, *args: Any, **kwargs: Any) -> Value:
    """With a size that depends on data, torch would make up another symbol for it."""
    named = name_arguments(target, (first, *args), kwargs)
    return builder.create(kind_of(target), [(shape, first.dtype, None)], None, target, **named).result


def _places(slot: Sequence[Value]) -> tuple[int, tuple[int, ...]] | None:
    """The length of the one tensor that these are slices of, and where each lies in it."""
    selects = [op for value in slot if (op := value.producer) and op.kind == "aten.select" and op["dim"] == 0]
    if (
        len(selects) < len(slot)
        or len({op["self"] for op in selects}) > 1
        or any(type(op["index"]) is not int for op in selects)
    ):
        return None
    count = selects[0]["self"].shape[0]
    return count, tuple(op["index"] % count for op in selects)


def _choices_of_a_token(mask: Value, tokens: int) -> int | None:
    """From the nearest `topk`, `argmax` or the like that the mask is computed from."""
    values, seen = [mask], {mask}
    for value in values:
        if (op := value.producer) is None or op.record.flops:
            continue
        if op.record.gives_positions:
            k = op.results[-1].numel // tokens
            return k if type(k) is int and k * tokens == op.results[-1].numel else None
        values += [operand for operand in op.operands if operand not in seen]
        seen.update(op.operands)
    return None

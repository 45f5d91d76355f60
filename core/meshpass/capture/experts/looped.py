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
from meshpass.capture.experts.stacked import Stacked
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
            if loop.stacked.numbers is not None:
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
    """`experts` has the turns of each expert."""

    def __init__(self, program: Program, turns: list[Turn], spellings: Spellings) -> None:
        self._program, self._turns, self._first = program, turns, turns[0]
        by_weights: dict[Hashable, list[Turn]] = defaultdict(list)
        for turn in turns:
            by_weights[tuple(map(spellings.of, turn.weights))].append(turn)
        self.experts = list(by_weights.values())
        self.stacked = Stacked([own[0] for own in self.experts], spellings)
        self._count = self.stacked.count
        self._tokens = math.prod(self._first.tokens.shape[:-1])
        self._k = _choices_of_a_token(self._first.mask, self._tokens)

    def fits(self) -> bool:
        return len(self.experts) > 1 and self._k is not None and self._k <= self._count and self.stacked.fits()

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
        numbers = self.stacked.numbers or range(self._count)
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
        made = self.stacked.applied(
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

"""Following the positions from attention through the model, to the ops that mix them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from meshpass.plugin import Builder, Context, DistAttr, Op, Program, Shard, Value, probe_rows
from meshpass_context.axis import AXIS, split
from meshpass_context.factors import follow, neighbours
from meshpass_context.windows import Window, is_pick, rewrite_pick

_MOST_PICKS = 2
"""A loop over the positions picks each, and one gather serves it better."""


def activations(program: Program) -> set[Value]:
    """What comes of both the batch and a weight. What comes of one alone, each rank has or can cheaply compute."""
    weights = [state.value for state in program.states.values() if state.kind == "parameter"]
    return program.downstream([entry.value for entry in program.inputs]) & program.downstream(weights)


class Positions:
    """Where the positions lie in each activation, and which ops other than attention need more than a rank's own."""

    def __init__(self, program: Program, context: Context, known: Mapping[Value, Shard], attention: set[Op]) -> None:
        self._program, self._ranks = program, program.mesh.size(AXIS)
        self._shards, self._mixing = dict(known), dict[Op, None]()
        followed, unseen, rules, probed = activations(program), list(known), context.rules, dict[Any, Any]()
        for value in unseen:
            for op in neighbours(value):
                if op in attention or not op.results or op.kind == "accumulate":
                    continue
                shard = self._shards[value]
                found = follow(op, rules, value, shard, self._ranks)
                if found is None and op not in self._mixing:
                    guesses = _guesses(op, value, shard, followed)
                    if any(probe_rows(op, guess, context, probed) for guess in guesses):
                        found = follow(op, rules, value, shard, self._ranks)
                if found is None:
                    self._mixing[op], found = None, _across(op, value, shard)
                new = {one: shard for one, shard in found.items() if one in followed and one not in self._shards}
                self._shards |= new
                unseen += new
        # Completion splits all that follows a split tensor, but what precedes one only if every user agrees.
        made = ((value, value.producer) for value in self._shards if value not in known)
        self._first = dict.fromkeys(v for v, op in made if op and self._shards.keys().isdisjoint(op.operands))

    def keep_split(self, layouts: Mapping[Value, DistAttr]) -> None:
        """Rewrite what needs only its neighbours' positions. Before and after the rest, have them split."""
        in_order = [op for op in self._program.ops if op in self._mixing and layouts[op.results[0]].mesh.size(AXIS) > 1]
        light = {op: how for op in in_order if (how := self._lighter(op)) is not None}
        # Next to an op that gathers, all positions are there anyway.
        heavy = {op for op in in_order if op not in light}
        for op in (*in_order, *reversed(in_order)):
            if op in light and (op["self"].producer in heavy or op.result.users.keys() <= heavy):
                heavy.add(op)
        tensors = dict.fromkeys(value for op in in_order if op in heavy for value in (*op.operands, *op.results))
        for value in tensors | self._first:
            if value in self._shards and (source := value.producer) is not None and layouts[value].mesh.size(AXIS) > 1:
                users = {user for user in value.users if source not in heavy or user not in heavy}
                builder = Builder(self._program).after(source, mesh=layouts[value].mesh)
                value.replace_uses(split(builder, value, self._shards[value]), users.__contains__)
        for op, how in light.items():
            if op not in heavy:
                builder = Builder(self._program).before(op, mesh=layouts[op.result].mesh)
                if isinstance(how, Window):
                    how.rewrite(builder)
                else:
                    rewrite_pick(builder, op, how)

    def _lighter(self, op: Op) -> Window | int | None:
        """The op as a window, or the dim along which it picks."""
        if len(op.operands) != 1 or (shard := self._shards.get(source := op.operands[0])) is None:
            return None
        if is_pick(op, shard):
            return shard.dim if sum(is_pick(user, shard) for user in source.users) <= _MOST_PICKS else None
        return Window.of(op, shard, self._ranks)


def _guesses(op: Op, value: Value, shard: Shard, followed: Collection[Value]) -> list[dict[Value, Shard]]:
    """Where foreign code may have the positions: in a table such as rotary angles too, or in activations alone."""
    size, found = value.shape[shard.dim], {}
    for one in op.operands:
        dims = [dim for dim, own in enumerate(one.shape) if own == size]
        if dims and one.producer is not None:
            found[one] = Shard(shard.dim if shard.dim in dims else dims[0], shard.outer, shard.inner)
    return [found, {one: own for one, own in found.items() if one in followed}]


def _across(op: Op, value: Value, shard: Shard) -> dict[Value, Shard]:
    """No rule says where the positions are past such an op. A wrong guess costs time, and changes no number."""
    if shard != Shard(shard.dim):
        return {}
    alike = (one for one in (*op.operands, *op.results) if len(one.shape) == len(value.shape))
    return {one: shard for one in alike if one.shape[shard.dim] not in (0, 1)}

"""Storing each expert's weights on the ranks that run it."""

from __future__ import annotations

from collections.abc import Mapping

from meshpass.plugin import Builder, DistAttr, Op, Program, Rule, RuleTable, Shard, Value, chunk
from meshpass_expert.layers import AXIS


class Weights:
    """Follows the dim of the experts back to the model's tensors.

    Attributes:
        spread: the states that now lie on their experts' ranks.
    """

    def __init__(self, program: Program, rules: RuleTable, layouts: Mapping[Value, DistAttr]) -> None:
        self._program, self._rules, self._layouts = program, rules, layouts
        self._states = {state.value for state in program.states.values() if state.kind != "constant"}
        self._ranks, self._seen = program.mesh.size(AXIS), set[Value]()
        self.spread: set[Value] = set()

    def split(self, value: Value, shard: Shard) -> None:
        """Have what `value` is computed from lie so that it comes out as `shard`."""
        op = value.producer
        if value in self._seen or value not in self._layouts or self._layouts[value].mesh.size(AXIS) != self._ranks:
            return
        self._seen.add(value)
        if op is None:
            dist = self._layouts[value].replace(AXIS, shard)
            if value in self._states and not dist.problem(value.shape):
                value.dist = dist
                self.spread.add(value)
        elif op.kind == "aten.stack" and shard == Shard(op["dim"] % len(value.shape)):
            self._deal(op, shard)
        elif (rule := self._rules.rule(op)) is not None:
            split = Rule.split_for(rule.results[op.results.index(value)], shard, self._ranks)
            for operand, placement in zip(op.operands, rule.placements(split)[0], strict=True):
                if isinstance(placement, Shard):
                    self.split(operand, placement)

    def _deal(self, stack: Op, shard: Shard) -> None:
        """Experts that have tensors of their own: each lives on its ranks alone, and is stacked there."""
        laid, builder, parts = self._layouts[stack.result], Builder(self._program).before(stack), []
        for position in range(self._ranks):
            mesh = laid.mesh.select(AXIS, position)
            if own := stack.operands[slice(*chunk(len(stack.operands), self._ranks, position))]:
                for value in own:
                    self._move(value, position)
                assert stack.target is not None
                parts.append(builder.like(stack, mesh=mesh).call(stack.target, list(own), stack["dim"]))
        stack.result.replace_uses(builder.join(parts, AXIS, stack.result.shape, laid.replace(AXIS, shard)))

    def _move(self, value: Value, position: int) -> None:
        """What several ops use, such as a weight that experts share, stays where it is."""
        if len(value.users) > 1:
            return
        laid = self._layouts[value]
        mesh = laid.mesh.select(AXIS, position)
        if (op := value.producer) is not None and op.dist is None:
            op.mesh = mesh
            for operand in op.operands:
                self._move(operand, position)
        elif value in self._states:
            value.dist = laid.on(mesh)
            self.spread.add(value)

"""The per-rank region that a share is computed in, and the ways out of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshpass.capture.paths import CHECK
from meshpass.errors import BatchError
from meshpass.ir import Builder, Op, Program, Value
from meshpass.layout import Partial, Placement, Replicate, Shard
from meshpass.layout.symbolic import sizes_in
from meshpass.ops import RuleTable

aten = torch.ops.aten


class Shares:
    """Averages the ranks' results. `own` has the values that differ from rank to rank."""

    def __init__(self, program: Program, rules: RuleTable, samples: Sequence[Value], has_only_samples: bool) -> None:
        self.program, self.rules, self.ops = program, rules, program.ops
        self.count: Any = samples[0].shape[0]
        self.has_only_samples = has_only_samples
        self.axes = [axis for axis in program.data_axes if program.mesh.size(axis) > 1]
        self.own: set[Value] = set()
        self.rows: dict[Value, Shard] = {}
        self.alone: Op | None = None
        self.weighted = program.downstream([state.value for state in program.states.values() if state.trainable])
        for entry in program.inputs:
            local = self.enter(Builder(program).before(self.ops[0]), entry.value)
            entry.value.replace_uses(local)
            self.rows.update({local: Shard(0)} if entry.value in samples else {})

    def _edge(self, builder: Builder, kind: str, value: Value, placement: Placement) -> Value:
        placements = dict.fromkeys(self.axes, placement)
        return builder.create(kind, [(value.shape, value.dtype, None)], value=value, placements=placements).result

    def enter(self, builder: Builder, value: Value) -> Value:
        """The value as this rank's own."""
        self.own.add(local := self._edge(builder, "to_local", value, Replicate()))
        return local

    def total(self, builder: Builder, value: Value, reduction: str = "sum") -> Value:
        """The sum of a value over the ranks."""
        return self._edge(builder, "from_local", value, Partial(reduction))

    def summed(self, builder: Builder, number: Any) -> Value:
        """The sum of a number over the ranks."""
        return self.total(builder, builder.full((), number, torch.float64))

    def averaged(self, builder: Builder, value: Value, rounds: bool = True) -> Value:
        """Over the ranks, weighted by their samples where those can be told. Integers stay so if it `rounds`."""
        weight = self.count if self.has_only_samples else 1
        share = builder.call(aten.div.Tensor, builder.full((), weight, torch.float64), self.summed(builder, weight))
        dtype = value.tensor_dtype if value.is_differentiable else torch.float64
        term = builder.call(aten.mul.Tensor, builder.cast(value, dtype), builder.cast(share, dtype))
        mean = self.total(builder, term)
        if value.is_differentiable or not rounds:
            return mean
        return builder.cast(builder.call(aten.round.default, mean), value.tensor_dtype)

    def visit(self, op: Op) -> None:
        """Rewrite the next op."""
        builder = Builder(self.program).before(op)
        if not op.results:
            if op.kind in ("output", "write_state") and (op["value"] in self.own or is_ragged(op["value"])):
                op.set_args(value=self._reported(builder, op))
            return
        has_ragged_results = any(map(is_ragged, op.results))
        if op.is_random and has_ragged_results:
            op.tags["random.own_axes"] = tuple(self.axes)
        # Eager code takes reduced gradients in its backward, and these would have another shape on each rank.
        if "call" in op.args or not has_ragged_results:
            op.set_operands([self.enter(builder, v) if is_ragged(v) and v not in self.own else v for v in op.operands])
        self.rewrite(op, builder)

    def rewrite(self, op: Op, builder: Builder) -> None:
        """Note which of its results are a rank's own."""
        self.own.update(() if self.own.isdisjoint(op.operands) else op.results)

    def combined(self, builder: Builder, value: Value) -> Value:
        """What is reported for a value that each rank has its own of."""
        self.alone = self.alone or value.producer
        return self.averaged(builder, value)

    def _reported(self, builder: Builder, op: Op) -> Value:
        value, name = op["value"], op.args.get("name", "")
        if name.startswith(CHECK):
            return self.total(builder, value)
        if value in self.rows or is_ragged(value):
            raise BatchError(
                f"The ranks' shares differ in shape, so the rows of {name or op['state']} cannot be joined.\n"
                "  Reduce it to sums or means, or pad the shares alike."
            )
        return self.combined(builder, value)


def is_ragged(value: Value) -> bool:
    """Whether its shape may differ from rank to rank."""
    return bool(sizes_in(value.shape))

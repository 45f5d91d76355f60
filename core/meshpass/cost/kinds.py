"""Which of a rank's tensors are parameters, gradients or optimizer state, and which activations."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from meshpass.ir import COLLECTIVES, Op, Phase, RankProgram, Role, State, Value
from meshpass.layout import Shape, typical

KINDS = ("parameters", "gradients", "optimizer", "activations", "communication")


def local_bytes(value: Value, rank: int) -> int:
    """The size of the shard that `rank` holds, with a ragged size at its usual."""
    shape: Shape = typical(value.local_shape(rank))
    return math.prod(shape) * value.dtype.itemsize if value.dtype else 0


class Kinds:
    """A gathered or cast weight counts as a parameter, and a term of a parameter's gradient as a gradient."""

    def __init__(self, program: RankProgram) -> None:
        self._rank = program.rank
        weights = {state.value for state in program.states.values() if state.source is not None}
        self._on_weights: set[Op] = set()
        for op in program.ops:
            if op.kind == "update" or (op.operands and weights.issuperset(op.operands)):
                self._on_weights.add(op)
                weights.update(op.defined)
        self._gradients = {value for op in program.find("update") for value in op["gradients"]}
        for op in reversed(program.ops):
            if not self._gradients.isdisjoint(op.results):
                self._gradients.update(self._terms(op))

    def _terms(self, op: Op) -> list[Value]:
        """The operands that are gradients too, of an op that gives one. A loss may share their bucket."""
        if op.kind == "backward":
            return list(filter(None, op["cotangents"])) if op["residuals"].producer in self._on_weights else []
        if op.kind in COLLECTIVES:
            return [given for given, made in zip(op.operands, op.results, strict=False) if made in self._gradients]
        # A pass may have spelled out a backward op, which makes its gradient of activations.
        is_spelled_out = op.target is not None and "gradient.of_weights" in op.tags
        starts = is_spelled_out and (op.record.flops or any(v.numel != op.results[0].numel for v in op.operands))
        return [] if op.role is Role.FORWARD or starts else list(op.operands)

    def of(self, op: Op, numel: int) -> str:
        """The kind of a tensor that one of `op`'s calls makes."""
        if op.kind == "update":
            return "gradients"
        if op in self._on_weights:
            return "parameters"
        gradients = [value for value in op.results if value in self._gradients]
        if op.kind == "backward":
            gradients = [value for value in gradients if math.prod(value.local_shape(self._rank)) == numel]
        is_late = op.phase is Phase.AFTER and op.role is not Role.FORWARD
        return "gradients" if gradients or is_late else "activations"


def state_bytes(program: RankProgram, without: Collection[str] = ()) -> Iterator[tuple[str, int]]:
    """The kind and size of each state that has memory of its own. A master weight counts as the optimizer's."""
    rank = program.rank
    updated = {value for op in program.find("update") for value in op["parameters"]}
    copies: dict[str, list[State]] = defaultdict(list)
    for state in program.states.values():
        copies[state.source or state.name].append(state)
    for group in copies.values():
        for state in group:
            if state.name not in without and not any(_lies_inside(state.value, other.value, rank) for other in group):
                is_master = state.value in updated and any(other.value.dtype != state.value.dtype for other in group)
                yield "optimizer" if is_master else "parameters", local_bytes(state.value, rank)


def _lies_inside(small: Value, large: Value, rank: int) -> bool:
    """Whether the store keeps one copy as a view of another: as a contiguous part of it."""
    if small.dtype != large.dtype or local_bytes(small, rank) >= local_bytes(large, rank):
        return False
    if not set(large.layout.shards) <= set(small.layout.shards):
        return False
    shape = large.local_shape(rank)
    further = [shard for axis, shard in small.layout.shards if axis not in large.layout.order]
    return all(math.prod(shape[: shard.dim]) * shard.outer == 1 for shard in further)

"""What each option of a node, and each move between options, costs one rank in one micro-batch."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from meshpass.plugin import (
    BATCH_AXIS,
    DistAttr,
    OpDist,
    Partial,
    Placement,
    ProcessMesh,
    Replicate,
    Shard,
    Value,
    largest_shard,
    op_seconds,
)
from meshpass_planner.graph import Graph, Layout, Link, Node, Option
from meshpass_planner.options import pieces

_AWKWARD = 4
"""A move that no annotation can name for every batch shape counts this many times over."""


class Cost(NamedTuple):
    """Seconds in each micro-batch, seconds once a step, and bytes."""

    forward: float = 0
    backward: float = 0
    reduction: float = 0
    update: float = 0
    parameters: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0


class Move(NamedTuple):
    """A value, or its gradient, changing from one placement to another. Uses that need the same one share it."""

    of_gradient: bool
    old: Placement
    new: Placement


class Prices:
    """Costs along the last of `groups`, given the layouts along the others.

    Args:
        groups: for each axis that splits ops, rank 0's group along it.
        samples: how many a rank has in one micro-batch.
    """

    def __init__(
        self, graph: Graph, groups: Mapping[str, tuple[int, ...]], settled: Mapping[str, Layout], samples: int
    ) -> None:
        self.graph, self._outline, self._settled = graph, graph.outline, settled
        self.axis = next(reversed(list(groups)), "")
        self._group = groups.get(self.axis, (0,))
        self.ranks = len(self._group)
        # Micro-batches split the batch as one more axis would.
        sizes = {axis: len(group) for axis, group in groups.items()}
        self._mesh = ProcessMesh.of(**{BATCH_AXIS: -(-graph.outline.samples // samples)}, **sizes)
        self._strictest = ProcessMesh.of(**{BATCH_AXIS: 2}, **sizes)
        self._dist = cache(self._make_dist)
        self.of_node, self.of_move, self.moves = cache(self._of_node), cache(self._of_move), cache(self._moves)

    def _make_dist(self, mesh: ProcessMesh, placements: tuple[Placement, ...]) -> DistAttr:
        return DistAttr(mesh, dict(zip((BATCH_AXIS, *self._settled, self.axis), placements, strict=True)))

    def _dists(self, node: Node, option: Option, mesh: ProcessMesh) -> list[DistAttr]:
        options = (node.by_samples, *(layout[node] for layout in self._settled.values()), option)
        return [self._dist(mesh, column) for column in zip(*((*one.takes, *one.gives) for one in options), strict=True)]

    def fits(self, node: Node, option: Option) -> bool:
        """Whether the option can be laid on top of the other axes' layouts."""
        laid = zip((*node.operands, *node.results), self._dists(node, option, self._strictest), strict=True)
        return not any(dist.problem(value.shape) for value, dist in laid)

    def _of_node(self, node: Node, option: Option) -> Cost:
        """The cost of one of the node's members."""
        outline, cluster = self._outline, self._outline.cluster
        dists, count = self._dists(node, option, self._mesh), len(node.operands)
        if node.op is None:
            return self._of_state(node.results[0], dists[0]) if node.state else Cost()
        forward = op_seconds(node.op, cluster, OpDist(self._mesh, tuple(dists[:count]), tuple(dists[count:])))
        gradients = sum(value in outline.differentiated for value in node.operands)
        rule = outline.rules.rule(node.op)
        factor = min(gradients, 2) if rule and rule.linear else 2
        backward = 0 if outline.differentiated.isdisjoint(node.results) else factor * forward
        kept = sum(_bytes(v, dist) for v, dist in zip(node.results, dists[count:], strict=True) if v in outline.kept)
        if self.graph.from_batch.isdisjoint(node.results):
            return Cost(forward, backward, parameters=kept)
        return Cost(forward, backward, activations=kept)

    def _of_state(self, value: Value, dist: DistAttr) -> Cost:
        outline, held = self._outline, _bytes(value, dist)
        if value not in outline.differentiated:
            return Cost(parameters=held)
        updated = value.numel if outline.program.needs_whole_update else largest_shard(value.shape, dist)
        return Cost(
            backward=outline.cluster.device_seconds(0, 2 * held, torch.float32),
            update=updated * outline.update_seconds[value],
            parameters=held,
            gradients=held,
            optimizer=updated * outline.optimizer_bytes[value],
        )

    def _moves(self, link: Link, given: Placement, use: tuple[Node, int], option: Option) -> tuple[Move, ...]:
        """What a use under `option` needs done to a value that lies as `given`, and to its gradient."""
        (user, position), value, differentiated = use, link.value, self._outline.differentiated
        taken = option.takes[position]
        moves = [Move(False, given, taken)]
        if value in differentiated and not differentiated.isdisjoint(user.results):
            # The gradient of a full operand of a split op is partial, and that of a partial value is replicated.
            shared_out = isinstance(taken, Replicate) and not option.is_whole
            made = taken if isinstance(taken, Shard) else Partial() if shared_out else Replicate()
            moves.append(Move(True, made, given if isinstance(given, Shard) else Replicate()))
        return tuple(m for m in moves if pieces(value, m.old, self.ranks) != pieces(value, m.new, self.ranks))

    def is_possible(self, link: Link, given: Placement, taken: Placement) -> bool:
        """The compiler splits an op as its weight is split, so annotations cannot have a weight gathered for use."""
        if link.value in self.graph.from_batch or not isinstance(given, Shard):
            return True
        source = link.source
        is_the_users = link.value.dist is not None or (source.op is not None and source.op.kind == "annotate")
        return is_the_users or pieces(link.value, given, self.ranks) == pieces(link.value, taken, self.ranks)

    def collective_seconds(self, kind: str, nbytes: int) -> float:
        """The time of a collective along the axis, the host's included."""
        cluster = self._outline.cluster
        return cluster.message_overhead + cluster.communication_seconds(kind, nbytes, self._group)

    def _of_move(self, link: Link, move: Move) -> Cost:
        """The cost of a move, for one of the link's values."""
        value, source, cluster = link.value, link.source, self._outline.cluster
        whole = _bytes(value, self._dists(source, source.whole, self._mesh)[len(source.operands) + link.result])
        if isinstance(move.old, Replicate):
            seconds = cluster.call_overhead + cluster.device_seconds(0, 2 * whole / self.ranks, torch.float32)
        else:
            to_shards = isinstance(move.new, Shard)
            if isinstance(move.old, Partial):
                kind, nbytes = "reduce_scatter" if to_shards else "all_reduce", whole
            else:
                kind, nbytes = ("all_to_all", whole // self.ranks) if to_shards else ("all_gather", whole)
            seconds = self.collective_seconds(kind, nbytes)
            if move.of_gradient and kind == "all_reduce" and value not in self.graph.from_batch:
                # A parameter's gradient is reduced once a step, in a bucket with others.
                return Cost(reduction=seconds - self.collective_seconds(kind, 0))
        if move.of_gradient:
            return Cost(backward=seconds)
        if not isinstance(move.old, Replicate) and not is_portable(self.graph, value, move.new):
            seconds *= _AWKWARD
        gathered = whole if isinstance(move.old, Shard) and isinstance(move.new, Replicate) else 0
        if value not in self.graph.from_batch:
            return Cost(seconds, parameters=gathered)
        return Cost(seconds, activations=gathered if value in self._outline.kept else 0)

    def total(self, layout: Layout) -> Cost:
        """The cost of the whole program under a layout."""
        total: NDArray[np.float64] = np.zeros(len(Cost._fields))
        for node in self.graph.nodes:
            total += node.count * np.array(self.of_node(node, layout[node]))
        return Cost(*(total + self.of_moves(layout)).tolist())

    def of_moves(self, layout: Layout) -> NDArray[np.float64]:
        """The cost of all the moves that a layout needs along this axis."""
        total: NDArray[np.float64] = np.zeros(len(Cost._fields))
        for link in self.graph.links if self.ranks > 1 else ():
            given = layout[link.source].gives[link.result]
            for move in dict.fromkeys(m for use in link.uses for m in self.moves(link, given, use, layout[use[0]])):
                total += link.count * np.array(self.of_move(link, move))
        return total


def is_portable(graph: Graph, value: Value, placement: Placement) -> bool:
    """Whether the placement means the same for a batch of another shape: it cuts no dim that merges samples."""
    samples = graph.by_samples.get(value)
    if not isinstance(placement, Shard) or samples is None or samples.dim != placement.dim:
        return True
    return samples == placement == Shard(placement.dim)


def _bytes(value: Value, dist: DistAttr) -> int:
    return largest_shard(value.shape, dist) * value.tensor_dtype.itemsize

"""Resharding from one mesh to another, by sends and receives."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

from meshpass.plugin import (
    Box,
    DistAttr,
    ProcessMesh,
    RankBuilder,
    Replicate,
    ReshardFunction,
    Shape,
    Shard,
    Value,
    box_shape,
    equivalent,
    held_box,
    largest_shard,
    overlap,
    typical,
)
from meshpass_reshard.one_mesh import bytes_moved, move

_OWN_PROGRAM_COST = 1.0
"""Breaks ties against `Pieces`, whose ranks cannot share a program."""


class SameLayout(ReshardFunction):
    """Each rank sends what it holds, a partial term included, to the rank at its position in the other mesh."""

    name = "same_layout"
    symbolic_sizes = True

    def is_suitable(self, src: DistAttr, dst: DistAttr) -> bool:
        return src.mesh.shape == dst.mesh.shape and set(src.mesh.ranks).isdisjoint(dst.mesh.ranks)

    def cost(self, src: DistAttr, dst: DistAttr, value: Value) -> float:
        renamed = dict(zip(src.mesh.dim_names, dst.mesh.dim_names, strict=True))
        arrived = DistAttr(dst.mesh, src.placements, [renamed[axis] for axis in src.order])
        if not equivalent(value.shape, arrived, dst):
            return math.inf
        return largest_shard(value.shape, src) * value.tensor_dtype.itemsize

    def reshard(self, builder: RankBuilder, src: DistAttr, dst: DistAttr, value: Value) -> Value | None:
        if builder.holds(dst.mesh):
            return builder.recv(value, dst, src.mesh)
        builder.send(value, dst.mesh)
        return None


class Transfer(NamedTuple):
    """A box of the sender's local tensor, and where it goes in the receiver's."""

    sender: int
    receiver: int
    taken: Box
    placed: Box


class Shards(ReshardFunction):
    """Each receiver gets the elements that it will hold and lacks, each from the least busy rank that has it."""

    name = "pieces"
    symbolic_sizes = True

    def is_suitable(self, src: DistAttr, dst: DistAttr) -> bool:
        return src.mesh != dst.mesh

    def cost(self, src: DistAttr, dst: DistAttr, value: Value) -> float:
        if typical(value.shape) != value.shape:  # Which elements go where is worked out for one shape.
            return math.inf
        reduced, load = _without_partials(value.shape, src), Counter[tuple[int, bool]]()
        for transfer in _transfers(value.shape, reduced, _without_partials(value.shape, dst)):
            if transfer.sender != transfer.receiver:
                size = math.prod(box_shape(transfer.taken))
                load.update({(transfer.sender, True): size, (transfer.receiver, False): size})
        busiest = max(load.values(), default=0) * value.tensor_dtype.itemsize
        return bytes_moved(value, src, reduced) + busiest + _OWN_PROGRAM_COST * bool(busiest)

    def reshard(self, builder: RankBuilder, src: DistAttr, dst: DistAttr, value: Value) -> Value | None:
        reduced, arriving = _without_partials(value.shape, src), _without_partials(value.shape, dst)
        if builder.holds(src.mesh):
            value = move(builder, value, reduced)
        rank, shards = builder.rank, []
        # Every rank walks one list in one order, so even sends that block cannot deadlock.
        for sender, receiver, taken, placed in _transfers(value.shape, reduced, arriving):
            if sender == rank == receiver:
                shards.append((builder.take(value, taken), placed))
            elif sender == rank:
                builder.send(builder.take(value, taken), _alone(receiver))
            elif receiver == rank:
                shards.append((builder.recv(value, DistAttr(_alone(rank)), _alone(sender), box_shape(placed)), placed))
        if not builder.holds(dst.mesh):
            return None
        return move(builder, builder.assemble(value, arriving, shards), dst)


def _alone(rank: int) -> ProcessMesh:
    return ProcessMesh([rank], ["rank"])


def _without_partials(shape: Shape, dist: DistAttr) -> DistAttr:
    """Each partial axis as a shard of the longest dim that allows one, so that elements travel once."""
    for axis in dist.partial_axes:
        options = [dist.replace(axis, Shard(dim)) for dim in sorted(range(len(shape)), key=lambda dim: -shape[dim])]
        dist = next((option for option in options if not option.problem(shape)), dist.replace(axis, Replicate()))
    return dist


@lru_cache(maxsize=1024)
def _transfers(shape: Shape, src: DistAttr, dst: DistAttr) -> tuple[Transfer, ...]:
    replicas: dict[Box, list[int]] = defaultdict(list)
    for rank in src.mesh.ranks:
        replicas[held_box(shape, src, rank)].append(rank)
    sent: Counter[int] = Counter()
    transfers = []
    for receiver in dst.mesh.ranks:
        for box, holders in replicas.items():
            if (common := overlap(box, held_box(shape, dst, receiver))) is not None:
                sender = receiver if receiver in holders else min(holders, key=sent.__getitem__)
                sent[sender] += math.prod(box_shape(common[0])) * (sender != receiver)
                transfers.append(Transfer(sender, receiver, *common))
    return tuple(transfers)

"""The members, bytes and staging buffers of a communication op."""

from __future__ import annotations

import math
from typing import NamedTuple

from meshpass.codegen.lower import is_summed_wide
from meshpass.cost.cluster import Cluster
from meshpass.cost.kinds import local_bytes
from meshpass.ir import COLLECTIVES, Op, Phase, Value
from meshpass.layout import Shard

_PACKS_BELOW = {"cpu": 2**19, "cuda": 2**23}


class Staging(NamedTuple):
    """How a collective's tensors travel.

    Attributes:
        nbytes: the buffers that they are copied into or out of.
        unpacked: for each result, whether it is made only at the wait, out of such a buffer.
        messages: the calls of the back end.
    """

    nbytes: int
    unpacked: list[bool]
    messages: int = 1


def members(op: Op, rank: int) -> tuple[int, ...]:
    """The ranks that take part with `rank`, itself included."""
    mesh = op.layout.mesh
    if op.kind in COLLECTIVES:
        return mesh.group(rank, op["axes"])
    return rank, op["to" if op.kind == "send" else "source"].ranks[mesh.ranks.index(rank)]


def moved_bytes(op: Op, rank: int) -> int:
    """The size of a rank's tensors on the larger side."""
    if op.kind == "exchange":  # Its counts depend on data. They are taken to be even, and padding does not travel.
        return min(local_bytes(value, rank) for value in (op.operands[0], op.result))
    return max(sum(local_bytes(value, rank) for value in side) for side in (op.operands, op.results))


def transfer_seconds(op: Op, rank: int, cluster: Cluster) -> float:
    """The time on the links, once all members have started it."""
    messages = staging(op, rank, cluster).messages
    return messages * cluster.communication_seconds(
        op.kind, moved_bytes(op, rank) * (1 + is_summed_wide(op)) / messages, members(op, rank)
    )


def staging(op: Op, rank: int, cluster: Cluster) -> Staging:
    """Small tensors are packed together, and one whose shards are not its consecutive rows is rearranged."""
    direct = [False] * len(op.results)
    if is_summed_wide(op):
        return Staging(2 * moved_bytes(op, rank), direct)
    if op.kind == "all_to_all":
        return Staging(2 * moved_bytes(op, rank), direct)
    if op.kind == "all_reduce" and len(op.operands) > 1 and op.phase is not Phase.AFTER:
        return Staging(moved_bytes(op, rank), direct)
    if op.kind not in ("all_gather", "reduce_scatter"):
        return Staging(0, direct)
    gathers = op.kind == "all_gather"
    wholes, shards = (op.results, op.operands) if gathers else (op.operands, op.results)
    sizes = [local_bytes(value, rank) for value in wholes]
    small = [size < _PACKS_BELOW[cluster.device] for size in sizes]
    copied = [
        (packed and sum(small) > 1) or not _is_rows(whole, shard, op["axes"][0], rank)
        for packed, whole, shard in zip(small, wholes, shards, strict=True)
    ]
    nbytes = sum(size for size, copy in zip(sizes, copied, strict=True) if copy)
    return Staging(nbytes, copied if gathers else direct, any(small) + small.count(False))


def _is_rows(whole: Value, piece: Value, axis: str, rank: int) -> bool:
    shard, shape = piece.layout[axis], whole.local_shape(rank)
    assert isinstance(shard, Shard)
    is_even = math.prod(piece.local_shape(rank)) * piece.layout.mesh.size(axis) == math.prod(shape)
    return is_even and math.prod(shape[: shard.dim]) * shard.outer == 1

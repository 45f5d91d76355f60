"""All-gathers between the hosts, in log2(ranks) rounds, so that a rank talks to few others (Bruck's algorithm)."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

_LAZY = "TORCH_GLOO_LAZY_INIT"


@contextmanager
def connecting_on_first_use() -> Iterator[None]:
    """gloo groups made inside open a socket to a peer when they first talk to it, and not to all at once."""
    is_ours = _LAZY not in os.environ
    os.environ.setdefault(_LAZY, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_LAZY]


def gather_numbers(group: Any, numbers: Sequence[int]) -> list[list[int]]:
    """Every rank's 64-bit ints, of which all give equally many."""
    own = np.array(numbers, np.int64)
    rotated = _gather_rotated(group, own.view(np.uint8), [own.nbytes] * group.size())
    rows: list[list[int]] = rotated.view(np.int64).reshape(group.size(), -1).tolist()
    return _in_rank_order(rows, group.rank())


def gather_objects(group: Any, item: T) -> list[T]:
    """Every rank's item."""
    own, rank = pickle.dumps(item), group.rank()
    sizes = [row[0] for row in gather_numbers(group, [len(own)])]
    sizes = sizes[rank:] + sizes[:rank]
    rotated = _gather_rotated(group, np.frombuffer(own, np.uint8), sizes).data
    return _in_rank_order([pickle.loads(rotated[a:b]) for a, b in pairwise(accumulate(sizes, initial=0))], rank)


def _in_rank_order(rotated: list[T], rank: int) -> list[T]:
    return rotated[len(rotated) - rank :] + rotated[: len(rotated) - rank]


def _gather_rotated(group: Any, own: Any, sizes: list[int]) -> Any:
    """The bytes of this rank, of the next, and so on round the ring. `sizes` are in that order too."""
    rank, count, ends = group.rank(), group.size(), list(accumulate(sizes, initial=0))
    gathered = np.empty(ends[-1], np.uint8)
    gathered[: sizes[0]] = own
    held = 1
    while held < count:
        passed = min(held, count - held)
        arriving, leaving = gathered[ends[held] : ends[held + passed]], gathered[: ends[passed]]
        starts = [((rank + held) % count, group.recv, arriving), ((rank - held) % count, group.send, leaving)]
        # A start waits for its connection, so all ranks make theirs in one order.
        works = [start([torch.from_numpy(data)], peer, 0) for peer, start, data in sorted(starts, key=lambda s: s[0])]
        for work in works:
            work.wait()
        held += passed
    return gathered

"""Handing out the memory of a few large mappings, a tensor at a time."""

from __future__ import annotations

import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_ALIGNMENT = 256
"""What CUDA's own allocations have."""
_LEAST_GROWTH = 2**20


def _rounded(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


class Arena:
    """A block is used again once nothing refers to it, so a tensor that the user still holds keeps its values."""

    def __init__(self, extend: Callable[[int], Bytes]) -> None:
        self._extend = extend
        self._spans: list[range] = []
        self._unused: list[Bytes] = []
        self._returned: dict[int, list[Bytes]] = defaultdict(list)

    @property
    def capacity(self) -> int:
        """The bytes of all its mappings."""
        return sum(map(len, self._spans))

    def reserve(self, sizes: Sequence[int]) -> None:
        """Grow to hold blocks of these sizes in all."""
        if (missing := sum(_rounded(size, _ALIGNMENT) for size in sizes) - self.capacity) > 0:
            self._grow(missing)

    def holds(self, address: int) -> bool:
        """Whether the address is in one of its mappings."""
        return any(address in span for span in self._spans)

    def block(self, nbytes: int) -> Bytes:
        """Memory with any contents."""
        size = _rounded(nbytes, _ALIGNMENT)
        slot = self._returned[size].pop() if self._returned[size] else self._cut(size)
        block = slot[:nbytes]
        weakref.finalize(block, self._returned[size].append, slot).atexit = False
        return block

    def _cut(self, size: int) -> Bytes:
        if all(len(rest) < size for rest in self._unused):
            self._grow(max(size, self.capacity // 16, _LEAST_GROWTH))
        number = next(number for number, rest in enumerate(self._unused) if len(rest) >= size)
        slot, self._unused[number] = self._unused[number][:size], self._unused[number][size:]
        return slot

    def _grow(self, nbytes: int) -> None:
        mapping = self._extend(_rounded(nbytes, mmap.ALLOCATIONGRANULARITY))
        self._spans.append(range(mapping.ctypes.data, mapping.ctypes.data + len(mapping)))
        self._unused.append(mapping)

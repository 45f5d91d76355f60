"""How large buckets are, and how far gathers run ahead."""

from __future__ import annotations

from dataclasses import dataclass

import torch

_MIB = 2**20

_USEFUL_SIZES = {"cpu": (4 * _MIB, 25 * _MIB), "cuda": (25 * _MIB, 128 * _MIB)}
"""For gloo and for NCCL: below the first size a call's fixed cost shows, and above the second nothing is gained."""

_BUCKETS_IN_BACKWARD = 8
"""The last bucket has no work to hide behind, so it should be a small part of the gradients."""

_BUCKETS_IN_A_STREAM = 16
"""Two are gathered at a time, and a small model should save memory too."""

_ROOM_BESIDE_A_BLOCK = 1.01
"""For a final norm, which would otherwise shift every bucket of backward."""

_MOST_OF_A_STREAM = 0.55
"""Packing copies a bucket, so a single one would hold every gradient twice. Just over half makes two."""


@dataclass(frozen=True)
class Sizes:
    """Limits in bytes. `is_chosen` says that the user set `largest`.

    Without `prefetch`, one bucket of each stream is gathered ahead.
    """

    worth_a_call: int
    largest: int
    is_chosen: bool
    prefetch: int | None

    @classmethod
    def on(cls, device: torch.device, bucket_size: int | None, prefetch: int | None) -> Sizes:
        """Those that suit the device's back end, but for what the user has set."""
        least, most = _USEFUL_SIZES[device.type]
        return cls(least, bucket_size or most, bucket_size is not None, prefetch)

    def of_reductions(self, total: int) -> float:
        """For reductions of `total` bytes whose operands are all kept until the update."""
        suitable = min(self.largest, max(total / _BUCKETS_IN_BACKWARD, self.worth_a_call))
        return self.largest if self.is_chosen else suitable

    def of_stream(self, total: int, block: int, saves_memory: bool) -> float:
        """For a job that streams `total` bytes. Beside full weights, small buckets save no memory to speak of.

        There is always room for one `block`: on a thousand ranks, even a large tensor's shards are small messages.
        """
        least = min(self.worth_a_call, max(total * _MOST_OF_A_STREAM, self.worth_a_call / 4))
        limit = min(self.largest, max(total / _BUCKETS_IN_A_STREAM, 0 if saves_memory else least))
        return limit if self.is_chosen else max(limit, block * _ROOM_BESIDE_A_BLOCK)

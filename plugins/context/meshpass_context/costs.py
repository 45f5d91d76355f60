"""What each mode costs for one attention, on one rank."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from meshpass.plugin import Cluster, Op, typical
from meshpass_context.attention import distinct_heads, kept_heads
from meshpass_context.kernels import is_fused, wide

MODES = ("heads", "gather", "ring")

Communicate = Callable[[str, float], float]
"""The seconds of a collective along the axis, from its kind and its bytes."""

_SCORE_PASSES = 8
_MERGE_PASSES = 6


def nominal_cluster(device: torch.device) -> Cluster:
    """Every rank must choose alike, so the rates are not measured. `meshpass plan` chooses for a real cluster."""
    if device.type != "cpu":
        return Cluster.load("h100")
    rates = {"float32_flops": 1e11, "half_flops": 1e11, "memory_bandwidth": 2e10}
    links = {"node_bandwidth": 3e9, "network_bandwidth": 1e9, "node_latency": 5e-5, "network_latency": 2e-4}
    return Cluster.load({"device": "cpu", "memory": "16GB", **rates, **links})


@dataclass(frozen=True)
class Sizes:
    """One attention, as the ranks along the axis have it between them. `widths` are those of keys and of values."""

    samples: float
    heads: int
    key_heads: int
    queries: int
    keys: int
    widths: tuple[int, int]
    dtype: torch.dtype
    is_causal: bool
    has_mask: bool

    @classmethod
    def of(cls, op: Op) -> Sizes:
        """Those of a regular fused attention, over all ranks."""
        samples, heads, queries, width = typical(op["query"].shape)
        keys, value_width = typical(op["value"].shape[2:])
        key_heads, has_mask = typical(distinct_heads(op)[0].shape[1]), op["attn_mask"] is not None
        widths, dtype = (width, value_width), op["query"].tensor_dtype
        return cls(samples, heads, key_heads, queries, keys, widths, dtype, op["is_causal"], has_mask)

    def nbytes(self, heads: int, length: int) -> float:
        """Of a tensor such as the queries or the keys."""
        return self.samples * heads * length * sum(self.widths) / 2 * self.dtype.itemsize

    def work(self, cluster: Cluster, in_blocks: bool = False) -> float:
        """The seconds of its forward kernels on one device. Backward takes 2.5 times that."""
        pairs = self.samples * self.heads * self.queries * self.keys * (0.5 if self.is_causal else 1)
        holds_scores = in_blocks and not is_fused(torch.device(cluster.device), self.dtype, self.widths, self.has_mask)
        dtype = wide(self.dtype) if holds_scores else self.dtype
        nbytes = holds_scores * _SCORE_PASSES * pairs * dtype.itemsize
        return cluster.device_seconds(2 * pairs * sum(self.widths), nbytes, dtype)


def seconds(mode: str, sizes: Sizes, ranks: int, cluster: Cluster, communicate: Communicate) -> tuple[float, float]:
    """Forward and backward, with the communication that they wait for."""

    def message(kind: str, nbytes: float) -> float:
        return communicate(kind, nbytes) + cluster.message_overhead

    queries = sizes.nbytes(sizes.heads, sizes.queries) / ranks
    work = sizes.work(cluster, mode != "heads" or sizes.has_mask) / ranks
    if mode == "heads":
        kept = kept_heads(sizes.heads, sizes.key_heads, ranks)
        work *= math.ceil(kept / ranks) * ranks / kept
        swaps = 2 * message("all_to_all", queries) + 2 * message("all_to_all", sizes.nbytes(kept, sizes.keys) / ranks)
        return work + swaps, 2.5 * work + swaps
    keys, is_balanced = sizes.nbytes(sizes.key_heads, sizes.keys), sizes.is_causal or sizes.has_mask
    swaps = is_balanced * 2 * message("shift", queries / 2)
    if mode == "gather":
        gathers = 2 * message("all_gather", keys) + swaps
        return work + gathers, 2.5 * work + gathers + 2 * message("reduce_scatter", keys)
    swaps += is_balanced * 2 * message("shift", keys / ranks / 2)
    widening = wide(sizes.dtype).itemsize / sizes.dtype.itemsize
    merge = cluster.device_seconds(0, _MERGE_PASSES * queries * widening, sizes.dtype)

    def turns(kernels: float, travels: float) -> float:
        """A CPU rank does the work of its links itself."""
        one = kernels / ranks + merge
        return swaps + one + (ranks - 1) * (one + travels if cluster.device == "cpu" else max(one, travels))

    passing, returning = 2 * message("shift", keys / ranks), 2 * message("shift", widening * keys / ranks)
    return turns(work, passing), turns(2.5 * work, passing + returning) + returning

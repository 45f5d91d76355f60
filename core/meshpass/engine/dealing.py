"""Dealing the samples of a global batch so that ranks and micro-batches get equal work."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

_MOST_SWAPS = 16


def deal(work: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """An order of the samples in which runs of these sizes have about the same work. Every rank finds the same."""
    hands: list[list[int]] = [[] for _ in sizes]
    lightest = [(0, number) for number, size in enumerate(sizes) if size]
    for sample in sorted(range(len(work)), key=lambda sample: -work[sample]):
        load, number = heapq.heappop(lightest)
        hands[number].append(sample)
        if len(hands[number]) < sizes[number]:
            heapq.heappush(lightest, (load + work[sample], number))
    _swap_while_it_helps([hand for hand in hands if hand], work)
    return [sample for hand in hands for sample in sorted(hand)]


def _swap_while_it_helps(hands: list[list[int]], work: Sequence[int]) -> None:
    """Between the heaviest and the lightest. Hands of many samples are even already."""
    for _ in range(_MOST_SWAPS if max(map(len, hands)) <= _MOST_SWAPS else 0):
        loads = [sum(map(work.__getitem__, hand)) for hand in hands]
        heavy, light, gap = hands[loads.index(max(loads))], hands[loads.index(min(loads))], max(loads) - min(loads)
        left, i, j = min(
            (abs(gap - 2 * (work[given] - work[taken])), i, j)
            for i, given in enumerate(heavy)
            for j, taken in enumerate(light)
        )
        if left >= gap:
            return
        heavy[i], light[j] = light[j], heavy[i]

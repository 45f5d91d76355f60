"""A rank's memory and timeline, thinned to what a screen can show however long the step is."""

from __future__ import annotations

from typing import Any

import numpy as np

from meshpass.plugin.tools import RankEstimate, Span

_MEMORY_POINTS = 500
_COMPUTE_PARTS, _COMMUNICATION_PARTS = 300, 2000
"""A gap is drawn if it is longer than one of this many parts of the step."""


def memory_curve(one: RankEstimate) -> list[list[float]]:
    """Rows of a time and the bytes of each kind. Each is the fullest moment of its stretch, so the peak is kept."""
    memory = one._memory
    positions, seconds = zip(*one._timeline.marks, strict=True)
    times, totals = np.interp(np.arange(memory.shape[1]), positions, seconds), memory.sum(0)
    edges = np.unique([*np.searchsorted(times, np.linspace(0, times[-1], _MEMORY_POINTS)), len(totals) - 1])
    fullest = [start + int(totals[start:stop].argmax()) for start, stop in zip(edges, [*edges[1:], None], strict=True)]
    return [[_short(times[i]), *memory[:, i].tolist()] for i in fullest]


def timeline_bars(one: RankEstimate, step_seconds: float) -> list[list[Any]]:
    """Rows of kind, name, micro-batch, start, stop and busy share. Like spans too close to tell apart are joined."""
    bars: list[tuple[Span, float]] = []
    latest: dict[tuple[str, str, int | None], int] = {}
    for span in one._timeline.spans:
        key, busy = (span.kind, span.name, span.micro), span.stop - span.start
        parts = _COMMUNICATION_PARTS if span.kind == "communication" else _COMPUTE_PARTS
        if key in latest and span.start - bars[latest[key]][0].stop <= step_seconds / parts:
            before, busy_before = bars[latest[key]]
            bars[latest[key]] = before._replace(stop=span.stop), busy_before + busy
        else:
            latest[key] = len(bars)
            bars.append((span, busy))
    return [
        [*bar[:3], _short(bar.start), _short(bar.stop), round(busy / (bar.stop - bar.start), 2)] for bar, busy in bars
    ]


def _short(seconds: float) -> float:
    return float(f"{seconds:.6g}")

"""The table of the chosen strategy and its runners-up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from meshpass.plugin import Cluster, Strategy
from meshpass_planner.search import Priced, Search

_ROWS = 8
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def size(nbytes: float, up: bool = False) -> str:
    """Bytes to three or four digits, as `memory_limit` reads them."""
    power = min(int(math.log(max(nbytes, 1), 1024)), len(_UNITS) - 1)
    amount = nbytes / 1024**power
    digits = 0 if amount >= 100 or not power else 1 if amount >= 10 else 2
    return f"{math.ceil(amount * 10**digits) / 10**digits if up else amount:.{digits}f}{_UNITS[power]}"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def describe(strategy: Strategy) -> str:
    """A strategy in a line, with long lists as counts."""

    def setting(key: str, value: Any) -> str:
        if isinstance(value, list | dict):
            return f"{key}={value[0]}" if isinstance(value, list) and len(value) == 1 else f"{len(value)} {key}"
        return key if value is True else f"{key}={value}"

    given = strategy.given()
    parts = [" x ".join(f"{axis}{count}" for axis, count in given.get("mesh", {}).items())]
    parts += [f"{strategy.accumulate_steps} micro-batches"] * (strategy.accumulate_steps > 1)
    for name in strategy.registry.sections:
        if given.get(name, {}).get("enable"):
            inner = [setting(key, value) for key, value in given[name].items() if key != "enable" and value]
            parts.append(f"{name}({', '.join(inner)})" if inner else name)
    parts += [f"{len(strategy.annotate)} annotation{'s' * (len(strategy.annotate) > 1)}"] * bool(strategy.annotate)
    return ", ".join(filter(None, parts))


def report(search: Search, ranked: Sequence[Priced], cluster: Cluster, ranks: int, notes: Sequence[str]) -> str:
    """The chosen strategy first, then the other compiled ones, then the best that were only sketched."""
    too_large = sorted((one for one in search.priced if one not in ranked), key=lambda one: one.estimate.step_seconds)
    rows = [("", "Step", "Timed", "Memory", "Strategy")]
    for one in [*ranked, *too_large][:_ROWS]:
        mark = "chosen" if one is ranked[0] else "too large" if one in too_large else ""
        timed = "out of memory" if one.measured == math.inf else _duration(one.measured) if one.measured else ""
        rows.append(
            (mark, _duration(one.estimate.step_seconds), timed, size(one.estimate.peak_bytes), describe(one.strategy))
        )
    for candidate in search.runners_up(_ROWS + 1 - len(rows)):
        seconds, nbytes, _ = search.expected(candidate)
        rows.append(
            ("sketch", _duration(seconds), "", size(nbytes), describe(candidate.strategy(search.space.strategy)))
        )
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns[:-1]]
    lines = [
        f"Estimates for {ranks} rank{'s' * (ranks > 1)} of {cluster.title}, {size(search.limit)} each, and batches of "
        f"{search.space.outline.samples}: {len(search.priced)} compiled of {search.considered:,} candidates.",
        *("  ".join(row) for row in zip(*padded, columns[-1], strict=True)),
        *notes,
    ]
    if (
        mixing := search.space.outline.mixing_op
    ) is not None and "accumulate_steps" not in search.space.strategy.given():
        lines.append(f"No micro-batches: {mixing} mixes samples.")
    lines += [f"Could not compile {describe(one)}: {str(error).splitlines()[0]}" for one, error in search.failed]
    return "\n".join(lines)

"""What a planner may choose to recompute."""

from __future__ import annotations

import glob
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from meshpass.plugin import Choice, Op, Outline, Sketch, StrategyError, Value, op_seconds
from meshpass_recompute.blocks import call_tree, repeated_blocks
from meshpass_recompute.regions import REGION, matching_calls

_PARTS = (1 / 8, 1 / 4, 1 / 2, 3 / 4)


@dataclass(frozen=True)
class _Shares:
    """Of forward's time, what runs again. Of the kept bytes, what stays kept and what is held for a moment."""

    repeated: float
    kept: float
    momentary: float


def choices(outline: Outline) -> Iterator[Choice]:
    """Both modes on every region, and full recomputation of some of the repeated blocks."""
    if not outline.differentiated:
        return
    regions, are_blocks = _regions(outline)
    if not regions:
        return
    costs = _Costs(outline)
    for mode in ("selective", "full"):
        yield Choice({"recompute": {"mode": mode}}, partial(_apply, costs.shares(regions, mode == "selective")))
    paths = _paths(outline, regions) if are_blocks else None
    if paths is None:
        return
    # The last block is needed again at once, so it is the last to be worth recomputing.
    for count in sorted({*(round(part * len(regions)) for part in _PARTS), len(regions) - 1} - {0, len(regions)}):
        # Spread evenly, so that each pipeline stage has its part.
        taken = [index * len(regions) // count for index in range(count)]
        settings = {"mode": "full", "modules": list(dict.fromkeys(glob.escape(paths[index]) for index in taken))}
        yield Choice({"recompute": settings}, partial(_apply, costs.shares([regions[i] for i in taken], False)))


def _regions(outline: Outline) -> tuple[list[list[Op]], bool]:
    """The regions that the user has named or marked, or else the repeated blocks."""
    if globs := outline.strategy.recompute.modules:
        try:
            return matching_calls(call_tree(outline.program), tuple(globs)), False
        except StrategyError:  # Compiling reports it.
            return [], False
    marked: dict[object, list[Op]] = {}
    for op in outline.program.ops:
        if REGION in op.tags:
            marked.setdefault(op.tags[REGION], []).append(op)
    return (list(marked.values()), False) if marked else (repeated_blocks(outline.program), True)


def _paths(outline: Outline, regions: list[list[Op]]) -> list[str] | None:
    """The module that each region is a call of, if all are such calls."""
    calls = {(call.ops[0], len(call.ops)): call.path for call in call_tree(outline.program).descendants() if call.ops}
    paths = [calls.get((ops[0], len(ops)), "") for ops in regions]
    return paths if all(paths) else None


class _Costs:
    def __init__(self, outline: Outline) -> None:
        program = outline.program
        self._seconds = {op: op_seconds(op, outline.cluster) for op in program.ops}
        self._order = {op: index for index, op in enumerate(self._seconds)}
        self._from_batch = program.downstream([entry.value for entry in program.inputs])
        self._kept = [value for op in self._seconds for value in op.results if self._is_kept(value, outline)]

    def _is_kept(self, value: Value, outline: Outline) -> bool:
        return value in outline.kept and value in self._from_batch

    def shares(self, regions: list[list[Op]], selective: bool) -> _Shares:
        region_of = {
            op: index for index, ops in enumerate(regions) for op in ops if not (selective and op.record.flops)
        }
        freed, kept, tail = [0] * len(regions), set(), 0
        end = max(self._order[ops[-1]] for ops in regions)
        for value in self._kept:
            assert value.producer is not None
            if value.producer in region_of:
                freed[region_of[value.producer]] += value.nbytes
            elif self._order[value.producer] > end:
                tail += value.nbytes
            else:
                kept.add(value)
        for op, index in region_of.items():
            kept.update(v for v in op.operands if v in self._from_batch and region_of.get(v.producer or op) != index)
        total = max(sum(value.nbytes for value in self._kept), 1)
        return _Shares(
            sum(self._seconds[op] for op in region_of) / (sum(self._seconds.values()) or 1),
            sum(value.nbytes for value in kept) / total,
            max(tail, *freed) / total,
        )


def _apply(shares: _Shares, sketch: Sketch) -> None:
    sketch.backward += shares.repeated * sketch.forward
    sketch.scratch += shares.momentary * sketch.activations
    sketch.activations *= shares.kept

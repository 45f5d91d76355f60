"""Reading values out of the ranks' programs, and putting their shards together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from meshpass.plugin import Box, Builder, DistAttr, Op, OpDist, Partial, Program, SymbolicSize, Value, held_box
from meshpass.plugin.tools import RankClass, box_index

Place = tuple[int, str, Hashable]
"""The number of a program, then an op's name with `("in" or "out", position)`, or "update" with what it takes."""

_REDUCE: dict[str, Any] = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


@dataclass(frozen=True)
class Reading:
    """A global tensor, with a leading dim for each axis of a per-rank region that it lies in.

    A dim whose size the data decides is padded with zeros to the largest of any rank.
    `spread` is the largest distance between two ranks' copies of one shard.
    """

    tensor: torch.Tensor
    spread: float = 0.0


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """The Euclidean distance. Equal infinities and NaNs add nothing, and unequal ones make it infinite."""
    if first.shape != second.shape:
        return torch.inf
    first, second = _widened(first), _widened(second)
    gaps = torch.where((first == second) | (first.isnan() & second.isnan()), 0, (first - second).abs())
    return float(gaps.nan_to_num(torch.inf, torch.inf).norm())


def magnitude(tensor: torch.Tensor) -> float:
    """The Euclidean norm of the finite elements."""
    return float(_widened(tensor).abs().nan_to_num(0, 0).norm())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)


def name_of(op: Op) -> str:
    """What an op of the global program is known by in the ranks' programs too."""
    return op.results[0].name if op.results else ""


class Probes:
    """Adds outputs for what the update takes, and with `everywhere` for every op's operands and results."""

    def __init__(self, everywhere: bool) -> None:
        self._everywhere = everywhere
        self.programs: list[Program] = []
        self.rank_programs: list[Program] = []
        self._numbers: dict[str, int] = {}
        self._serial = count()
        self._sites: dict[str, tuple[Place, Value]] = {}

    def insert(self, program: Program, classes: Sequence[RankClass]) -> None:
        """Probe the ranks' programs of one global program. An operand is read where it is used, so no wait moves."""
        # Ranks that each compile for themselves, as with an island, must name their probes alike.
        number = self._numbers.setdefault(str(program), len(self.programs))
        self.programs += [program] * (number == len(self.programs))
        known, self._serial = {name_of(op) for op in program.ops} - {""}, count()
        for one in classes:
            self.rank_programs.append(one.program)
            for op in one.program.ops:
                before, after = Builder(one.program).before(op), Builder(one.program).after(op)
                if op.kind == "update":
                    for name, gradient in zip(op["names"], op["gradients"], strict=True):
                        self._add(before, gradient, (number, "update", ("gradient", name)))
                    for name in ("scale", "skip"):
                        self._add(before, op[name], (number, "update", name))
                elif self._everywhere and name_of(op) in known:
                    for position, value in enumerate(op.operands):
                        self._add(before, value, (number, name_of(op), ("in", position)))
                    for position, value in enumerate(op.results if op.kind != "accumulate" else ()):
                        self._add(after, value, (number, name_of(op), ("out", position)))

    def _add(self, builder: Builder, value: Value | None, place: Place) -> None:
        if value is not None and value.dtype is not None:
            name = f"(probe {place[0]}.{next(self._serial)})"
            self._sites[name] = place, value
            builder.create("output", [], value=value, name=name).dist = OpDist(value.layout.mesh, (value.layout,), ())

    def skipped(self, logs: Mapping[Any, torch.Tensor]) -> bool:
        """Whether one rank's outputs say that its update was skipped."""
        return any(logs[name] for name, (place, _) in self._sites.items() if place[2] == "skip" and name in logs)

    def read(self, logs: Sequence[Mapping[Any, torch.Tensor]]) -> dict[Place, dict[int | None, Reading]]:
        """From each rank's outputs, what stood at each place in each micro-batch."""
        shards: dict[tuple[Place, int | None], dict[int, tuple[Value, torch.Tensor]]] = defaultdict(dict)
        for rank, outputs in enumerate(logs):
            for key, tensor in outputs.items():
                name, micro = key if isinstance(key, tuple) else (key, None)
                if name in self._sites:
                    place, value = self._sites[name]
                    shards[place, micro][rank] = value, tensor
        readings: dict[Place, dict[int | None, Reading]] = defaultdict(dict)
        for (place, micro), held in shards.items():
            value, _ = next(iter(held.values()))
            # A rank may have been spared an op, such as the addition of a zero.
            if held.keys() >= set(value.layout.mesh.ranks):
                readings[place][micro] = _assembled(value, {rank: held[rank][1] for rank in value.layout.mesh.ranks})
        return dict(readings)


def _assembled(value: Value, pieces: Mapping[int, torch.Tensor]) -> Reading:
    dist: DistAttr = value.layout
    partial = [(axis, placement) for axis in dist.partial_axes if isinstance(placement := dist[axis], Partial)]
    shape = tuple(
        max(shard.shape[dim] for shard in pieces.values()) if isinstance(size, SymbolicSize) else size
        for dim, size in enumerate(value.shape)
    )
    terms = torch.zeros([*(dist.mesh.size(axis) for axis, _ in partial), *shape], dtype=value.dtype)
    seen: dict[tuple[tuple[int, ...], Box], torch.Tensor] = {}
    spread = 0.0
    for rank, shard in pieces.items():
        term, box = tuple(dist.mesh.index(rank, axis) for axis, _ in partial), held_box(shape, dist, rank)
        if (first := seen.setdefault((term, box), shard)) is shard:
            padded = terms[term][box_index(box)]  # A copy, if the shard is several stretches of a dim.
            padded[tuple(map(slice, shard.shape))] = shard
            terms[term][box_index(box)] = padded
        elif not torch.equal(first, shard):
            spread = max(spread, distance(first, shard))
    for dim, (axis, placement) in reversed(list(enumerate(partial))):
        if axis not in dist.per_rank_axes:
            terms = _REDUCE[placement.op](terms, dim).to(value.dtype)
    return Reading(terms, spread)

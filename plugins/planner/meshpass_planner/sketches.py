"""Sketching the cost of every combination of choices on one frame."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache, partial

from meshpass.plugin import (
    BATCH_AXIS,
    Choice,
    Cluster,
    ProcessMesh,
    Sketch,
)
from meshpass_planner.candidate import Candidate, Frame, Taken

_HIDDEN = 0.9
"""At most this much of a GPU's communication runs beside compute."""


def sketch_candidates(frame: Frame, offers: Mapping[str, Sequence[Choice]], counts: Sequence[int]) -> list[Candidate]:
    """For each count of micro-batches, those that no other of their family clearly beats."""
    families: dict[Hashable, list[Candidate]] = defaultdict(list)
    for candidate in _combinations(frame, offers, counts):
        families[candidate.family].append(candidate)
    return [candidate for family in families.values() for candidate in _front(family)]


def _combinations(frame: Frame, offers: Mapping[str, Sequence[Choice]], counts: Sequence[int]) -> Iterator[Candidate]:
    mesh, outline = frame.sketched_mesh, frame.splitting.graph.outline
    plain = {
        plugin: [choice for choice in listed if "mesh" not in choice.settings]
        for plugin, listed in offers.items()
        if plugin not in frame.with_axes
    }
    rounds = [
        [(plugin, choice) for choice in listed if choice.suits is None or choice.suits(mesh)]
        for plugin, listed in (*plain.items(), *frame.with_axes.items())
    ]
    communicate, seconds = _communicator(outline.cluster, mesh), partial(_seconds, outline.cluster.device != "cpu")
    for count in counts:
        sketches: list[tuple[Taken, Sketch]] = [((), _before_choices(frame, count, communicate))]
        for number, offered in enumerate(rounds):
            if number == len(plain):
                sketches = _thinned(sketches, seconds)
            sketches = [_extended(taken, sketch, *offer) for taken, sketch in sketches for offer in offered]
        for taken, sketch in sketches:
            yield Candidate(frame, count, taken, seconds(sketch), _state(sketch) + sketch.activations + sketch.scratch)


def _before_choices(frame: Frame, count: int, communicate: Callable[[str, float, str, int], float]) -> Sketch:
    samples, ranks = frame.splitting.graph.outline.samples, frame.sketched_mesh.size(BATCH_AXIS)
    micro_batch = -(-samples // count)
    local, parts = -(-micro_batch // frame.ranks_splitting("samples")), frame.ranks_splitting("positions")
    cost = frame.splitting.cost(local)
    cost = cost._replace(
        forward=cost.forward / parts, backward=cost.backward / parts, activations=cost.activations / parts
    )
    if cost.gradients:
        cost = cost._replace(reduction=cost.reduction + communicate("all_reduce", cost.gradients, BATCH_AXIS, ranks))
    runs, share = -(-samples // micro_batch), local / samples / parts
    return Sketch(frame.sketched_mesh, runs, share, communicate, traffic=0, scratch=0, **cost._asdict())


def _seconds(overlaps: bool, sketch: Sketch) -> float:
    compute, traffic, reduction = sketch.forward + sketch.backward, sketch.traffic, sketch.reduction
    if overlaps:
        traffic -= _HIDDEN * min(traffic, compute)
        reduction -= _HIDDEN * min(reduction, sketch.backward)
    return sketch.micro_batches * (compute + traffic) + reduction + sketch.update


def _communicator(cluster: Cluster, mesh: ProcessMesh) -> Callable[[str, float, str, int], float]:
    @cache
    def line(kind: str, axis: str, count: int) -> tuple[float, float]:
        group = mesh.group(mesh.ranks[0], [axis])[:count]
        group = (group[0], group[-1]) if kind == "send" else group
        latency = cluster.communication_seconds(kind, 0, group)
        return latency, (cluster.communication_seconds(kind, 2**30, group) - latency) / 2**30

    def communicate(kind: str, nbytes: float, axis: str, count: int) -> float:
        latency, per_byte = line(kind, axis, count)
        return latency + per_byte * nbytes

    return communicate


def _extended(taken: Taken, sketch: Sketch, plugin: str, choice: Choice) -> tuple[Taken, Sketch]:
    if choice.effect is not None:
        choice.effect(sketch := copy(sketch))
    return (*taken, (plugin, choice)) if choice.settings else taken, sketch


def _state(sketch: Sketch) -> float:
    return sketch.parameters + sketch.gradients + sketch.optimizer


def _thinned(sketches: list[tuple[Taken, Sketch]], seconds: Callable[[Sketch], float]) -> list[tuple[Taken, Sketch]]:
    """Without those that a faster one of the same plugins beats in state and in activations alike."""
    kept: dict[Hashable, list[tuple[Taken, Sketch]]] = defaultdict(list)
    for taken, sketch in sorted(sketches, key=lambda pair: seconds(pair[1])):
        rivals = kept[tuple(plugin if choice.effect else choice for plugin, choice in taken)]
        if not any(_state(one) <= _state(sketch) and one.activations <= sketch.activations for _, one in rivals):
            rivals.append((taken, sketch))
    return [pair for rivals in kept.values() for pair in rivals]


def _front(family: list[Candidate]) -> Iterator[Candidate]:
    """Those that fewer than three others beat in both time and memory, which leaves room for the sketch's error."""
    least = [math.inf] * 3
    for candidate in sorted(family, key=lambda one: (one.seconds, one.nbytes)):
        if candidate.nbytes < least[-1]:
            least = sorted([*least[:-1], candidate.nbytes])
            yield candidate

"""The numbers of ranks that a planner may spread the experts over."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from meshpass.plugin import BATCH_AXIS, Choice, Outline, Sketch
from meshpass_expert.layers import AXIS, find_layers


def choices(outline: Outline) -> Iterator[Choice]:
    """Each number that divides the ranks and leaves none without an expert."""
    program = outline.program
    if not (layers := find_layers(program, outline.rules)):
        return
    tables = {table for layer in layers for table in layer.tables.values()}
    sources = tables | {value for op in program.upstream(list(tables)) for value in op.operands}
    weights = [state.value for state in program.states.values() if state.kind == "parameter"]
    own = [value for value in weights if value in sources]
    experts = _Experts(
        sum(value.nbytes for value in own) / max(sum(value.nbytes for value in weights), 1),
        sum(value.nbytes for value in own),
        sum(value.numel * outline.optimizer_bytes.get(value, 0) for value in own),
        tuple(layer.product["rows"].nbytes for layer in layers),
    )
    ranks, most = len(program.mesh.ranks), min(layer.experts for layer in layers)
    for width in range(2, ranks + 1):
        if ranks % width == 0 and (width <= most or width == program.mesh.size(AXIS)):
            yield Choice({"mesh": {AXIS: width}, "expert": {}}, _Spreading(experts, width), splits="samples")


@dataclass(frozen=True)
class _Experts:
    """Their part of all weights, their bytes and their optimizer state's, and each layer's rows in bytes."""

    part: float
    nbytes: float
    optimizer_bytes: float
    rows: tuple[int, ...]


@dataclass(frozen=True)
class _Spreading:
    experts: _Experts
    width: int

    def __call__(self, sketch: Sketch) -> None:
        experts, width, ranks = self.experts, self.width, len(sketch.mesh.ranks)

        def kept(held: float, full: float) -> float:
            """Sharding may have spread them already."""
            own = held * experts.part
            return held - own + min(own, max(own / width, full / ranks))

        optimizer = kept(sketch.optimizer, experts.optimizer_bytes)
        sketch.update *= optimizer / sketch.optimizer if sketch.optimizer else 1
        sketch.optimizer = optimizer
        sketch.parameters = kept(sketch.parameters, experts.nbytes)
        sketch.gradients = kept(sketch.gradients, experts.nbytes)
        # A weight travels only between the ranks that have the same experts.
        travels = 1 - experts.part + experts.part / width * (sketch.mesh.size(BATCH_AXIS) > width)
        sketch.traffic *= travels
        sketch.reduction *= travels
        mean = sketch.share * sum(experts.rows) / len(experts.rows)
        there_and_back = 2 * len(experts.rows) * sketch.communicate("all_to_all", mean, BATCH_AXIS, width)
        sketch.forward += there_and_back
        sketch.backward += there_and_back

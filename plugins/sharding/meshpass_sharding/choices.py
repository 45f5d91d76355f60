"""The stages and degrees that a planner may choose from."""

from __future__ import annotations

from dataclasses import dataclass

from meshpass.plugin import BATCH_AXIS, Choice, Outline, ProcessMesh, Sketch


def choices(outline: Outline) -> list[Choice]:
    """Each stage, over all of the batch axis or over groups of each size."""
    if outline.program.needs_whole_update and not outline.program.whole_parameters:
        return []
    ranks, fixed = len(outline.program.mesh.ranks), outline.strategy.sharding.degree
    degrees = [fixed] if fixed else [None, *(degree for degree in range(2, ranks) if ranks % degree == 0)]
    sizes = [state.value.nbytes for state in outline.program.states.values() if state.kind == "parameter"]
    largest = max(sizes, default=0) / max(sum(sizes), 1)
    options = [_Option(stage, degree, fixed is not None, largest) for degree in degrees for stage in (1, 2, 3)]
    return [
        Choice(
            {"sharding": {"stage": one.stage} | ({"degree": one.degree} if one.degree else {})},
            one.effect,
            suits=one.suits,
        )
        for one in options
    ]


@dataclass(frozen=True)
class _Option:
    """`largest` is the share of all parameters that the largest one makes up."""

    stage: int
    degree: int | None
    degree_is_fixed: bool
    largest: float

    def suits(self, mesh: ProcessMesh) -> bool:
        ranks = mesh.size(BATCH_AXIS)
        if self.degree is None:
            return ranks > 1
        return ranks % self.degree == 0 and (self.degree < ranks or self.degree_is_fixed)

    def effect(self, sketch: Sketch) -> None:
        ranks = sketch.mesh.size(BATCH_AXIS)
        degree = self.degree or ranks
        scatter = sketch.communicate("reduce_scatter", sketch.gradients, BATCH_AXIS, degree)
        gather = sketch.communicate("all_gather", sketch.parameters, BATCH_AXIS, degree)
        sketch.optimizer /= degree
        sketch.update /= degree
        sketch.reduction *= 1 - degree / ranks
        if self.stage == 1 and sketch.micro_batches > 1:
            sketch.reduction += scatter
        else:
            sketch.traffic += scatter
            sketch.scratch += self.largest * sketch.gradients
            sketch.gradients /= degree
        if self.stage < 3:
            sketch.update += gather
        else:
            sketch.traffic += 2 * gather
            sketch.scratch += self.largest * sketch.parameters
            sketch.parameters /= degree

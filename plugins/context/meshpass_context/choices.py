"""The numbers of ranks, and the modes, that a planner may spread the positions with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from meshpass.plugin import BATCH_AXIS, Choice, Cluster, Outline, Sketch, typical
from meshpass_context.attention import FUSED, find_spelled_out, is_regular
from meshpass_context.axis import AXIS
from meshpass_context.costs import MODES, Sizes, seconds

_FEWEST_POSITIONS = 1024
"""With fewer on a rank, another axis does the same for less."""


def choices(outline: Outline) -> Iterator[Choice]:
    """Each mode, at each number that divides the ranks and leaves each a long stretch of positions."""
    program = outline.program
    fused, ranks = program.find(FUSED), len(program.mesh.ranks)
    lengths = [op["query"].shape[-2] for op in fused]
    lengths += [found.softmax.result.shape[-2] for found in find_spelled_out(program, outline.rules, ranks)]
    most = max(typical(lengths), default=0) // _FEWEST_POSITIONS
    is_on, layers = outline.strategy.context.enable, Counter(Sizes.of(op) for op in fused if is_regular(op))
    for width in range(2, ranks + 1) if lengths else ():
        if ranks % width == 0 and (width <= max(most, 2 * is_on) or width == program.mesh.size(AXIS)):
            is_left_open = "mode" not in outline.strategy.context.given()
            for mode in MODES if is_left_open else [outline.strategy.context.mode]:
                effect = _Spreading(layers, mode, width, outline.cluster)
                yield Choice({"mesh": {AXIS: width}, "context": {"mode": mode}}, effect, splits="positions")


@dataclass(frozen=True)
class _Spreading:
    layers: Mapping[Sizes, int]
    mode: str
    width: int
    cluster: Cluster

    def __call__(self, sketch: Sketch) -> None:
        def communicate(kind: str, nbytes: float) -> float:
            return sketch.communicate(kind, nbytes, BATCH_AXIS, self.width)

        mesh, scratch = sketch.mesh, 0.0
        # The axes inside `dp` split the weights, and with them the heads.
        inner = len(mesh.ranks) // len(mesh.groups(mesh.dim_names[mesh.axis_index(BATCH_AXIS) + 1 :]))
        for whole, count in self.layers.items():
            heads = -(-whole.heads // inner)
            key_heads = -(-whole.key_heads // inner) if heads % -(-whole.key_heads // inner) == 0 else heads
            sizes = replace(whole, samples=whole.samples * sketch.share * self.width, heads=heads, key_heads=key_heads)
            modes = MODES if self.mode == "auto" else [self.mode]
            forward, backward = min((seconds(m, sizes, self.width, self.cluster, communicate) for m in modes), key=sum)
            counted = sizes.work(self.cluster) / self.width
            sketch.forward += count * (forward - counted)
            sketch.backward += count * (backward - 2.5 * counted)
            # Keys, values and their gradients, which are summed in float32.
            scratch = max(
                scratch, 8 * sizes.nbytes(key_heads, sizes.keys) / (self.width if self.mode != "gather" else 1)
            )
        sketch.scratch += scratch

"""The forward pass: attention is rewritten, and completion splits the positions of the ops around it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from meshpass.plugin import (
    Builder,
    Context,
    DistAttr,
    PerRank,
    PrePass,
    Program,
    Shard,
    StrategyError,
    Value,
    expected_layouts,
    prefers_flash,
)
from meshpass_context.attention import FUSED, SpelledOut, find_spelled_out, softmaxes, square_of, trained_values
from meshpass_context.axis import AXIS, gathered, split
from meshpass_context.fused import FusedRewriter, with_heads_dim
from meshpass_context.fusing import fuse
from meshpass_context.masks import spell_out_triangles
from meshpass_context.positions import Positions

_HAS_FOUND = "context.has_found"


@dataclass(frozen=True)
class SplitPositions(PrePass):
    """It comes late, so that other passes see ordinary attention, and no pipeline is cut in the middle of one."""

    name = "context"
    symbolic_sizes = True
    after = ("stages assigned",)
    before = ("positions split",)

    mode: str

    def apply(self, program: Program, context: Context) -> None:
        if AXIS not in program.mesh.dim_names:
            raise StrategyError(
                f"context is on, but the mesh {program.mesh} has no axis {AXIS!r}.\n"
                f"  Give one, as in mesh: {{dp: -1, {AXIS}: 2}}, or turn context off."
            )
        if (ranks := program.mesh.size(AXIS)) == 1:
            return
        program.position_axes += (AXIS,)
        fused = [with_heads_dim(program, op) for op in program.find(FUSED)]
        spell_out_triangles(program, {*map(square_of, fused), *(op.result.shape[-2:] for op in softmaxes(program))})
        program.remove_dead_ops()
        spelled = find_spelled_out(program, context.rules, ranks)
        layouts = expected_layouts(program, context.rules)
        fused = [op for op in fused if _is_open(layouts[op.result])]
        spelled = [one for one in spelled if _is_open(layouts[one.softmax.result])]
        if not fused and not spelled:
            _without_attention(program, context)
            return
        context.decisions[_HAS_FOUND] = True
        if spelled:
            trained = trained_values(program)
            fusible = [one for one in spelled if prefers_flash(one.softmax, context.device)]
            fused += [op for one in fusible if (op := fuse(program, context.rules, one, trained))]
            program.remove_dead_ops()
            layouts = expected_layouts(program, context.rules)
            spelled = find_spelled_out(program, context.rules, ranks)
            spelled = [one for one in spelled if _is_open(layouts[one.softmax.result])]

        known = {v: Shard(len(v.shape) - 2) for op in fused for v in (*op.operands[:3], op.result)}
        known |= {one.softmax.result: Shard(len(one.softmax.result.shape) - 2) for one in spelled}
        known |= {value: shard for one in spelled for _, value, shard in one.shared}
        known = {value: shard for value, shard in known.items() if value.shape[shard.dim] != 1}
        positions = Positions(program, context, known, set(fused))

        rewriter = FusedRewriter(program, context, self.mode, layouts)
        ways = Counter(rewriter.rewrite(op) for op in fused)
        ways.update(_split_rows(program, one, layouts) for one in spelled)
        positions.keep_split(layouts)
        for way, count in ways.items():
            context.note(f"context: {count} attention {'op' if count == 1 else 'ops'} over {ranks} ranks by {way}")


def _is_open(laid: DistAttr) -> bool:
    """A per-rank region of the model's own may have taken the axis over."""
    return laid.mesh.size(AXIS) > 1 and laid[AXIS] != PerRank()


def _without_attention(program: Program, context: Context) -> None:
    trains = any(state.trainable for state in program.states.values())
    if trains and _HAS_FOUND not in context.decisions and not context.has_branches:
        raise StrategyError(
            "context finds no attention, which is what tells it the dim of the positions.\n"
            "  Use scaled_dot_product_attention, or two products with a softmax between them, outside any "
            f"autograd.Function or island. Or remove the axis {AXIS!r}."
        )
    context.note(f"context finds no attention in this step, so the ranks along {AXIS} repeat the same work")


def _split_rows(program: Program, attention: SpelledOut, layouts: Mapping[Value, DistAttr]) -> str:
    softmax = attention.softmax
    builder = Builder(program).before(softmax, mesh=layouts[softmax.result].mesh)
    softmax.set_operands([split(builder, softmax.operands[0], Shard(len(softmax.result.shape) - 2))])
    for product, value, shard in attention.shared:
        whole = gathered(Builder(program).before(product, mesh=layouts[product.result].mesh), value, shard)
        product.set_operands([whole if operand is value else operand for operand in product.operands])
    return "gather, with a rank's rows of the mask and scores, because its scores are not just scaled and masked"

"""The forward pass: each layer of experts becomes a dispatch, and its weights go to their ranks."""

from __future__ import annotations

from meshpass.plugin import Context, PrePass, Program, Shard, StrategyError, expected_layouts
from meshpass_expert.dispatch import Dispatch
from meshpass_expert.layers import AXIS, find_layers
from meshpass_expert.load import report_load
from meshpass_expert.overlap import hide_dispatch
from meshpass_expert.weights import Weights

_HAS_FOUND = "expert.has_found"


class SpreadExperts(PrePass):
    """It comes last, so that other passes see ordinary products, and no pipeline is cut while rows are away."""

    name = "expert"
    symbolic_sizes = True
    after = ("rows chosen",)

    def apply(self, program: Program, context: Context) -> None:
        if AXIS not in program.mesh.dim_names:
            raise StrategyError(
                f"expert is on, but the mesh {program.mesh} has no axis {AXIS!r}.\n"
                f"  Give one, as in mesh: {{dp: -1, {AXIS}: 2}}, or turn expert off."
            )
        if (ranks := program.mesh.size(AXIS)) == 1:
            return
        trains = any(state.trainable for state in program.states.values())
        if not (layers := find_layers(program, context.rules)):
            if trains and _HAS_FOUND not in context.decisions and not context.has_branches:
                raise StrategyError(
                    "expert finds no experts: nothing multiplies tokens by weights that a router has chosen.\n"
                    f"  Write the layer in a form that meshpass-expert's README lists, or remove the axis {AXIS!r}."
                )
            context.note(f"expert finds no experts in this step, so {AXIS} is only a data axis")
            return
        context.decisions[_HAS_FOUND] = True
        layouts = expected_layouts(program, context.rules)
        for layer in [layer for layer in layers if layouts[layer.product.result].mesh.size(AXIS) != ranks]:
            context.note(f"expert: not spread, since an annotation takes them off {AXIS}: {layer.product.site}")
            layers.remove(layer)
        if not layers:
            return
        weights = Weights(program, context.rules, layouts)
        tables = [table for layer in layers for table in layer.tables.values()]
        dispatches = []
        for layer in layers:
            dispatches.append(dispatch := Dispatch(program, layer, layouts))
            dispatch.rewrite()
        for table in tables:
            weights.split(table, Shard(0))
        hidden = sum(hide_dispatch(program, dispatch) for dispatch in dispatches)
        if trains:
            report_load(program, list(zip(layers, dispatches, strict=True)))
        counts = " or ".join(map(str, sorted({layer.experts for layer in layers})))
        context.note(
            f"expert: {len(layers)} layers of {counts} experts, with {sum(v.numel for v in weights.spread):,} "
            f"parameters, over {ranks} ranks; {hidden} dispatch while other products run"
        )

"""Putting each forward op, and each of the model's tensors, on its stage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from meshpass.plugin import (
    Builder,
    Context,
    DistAttr,
    Op,
    OpDist,
    Phase,
    PrePass,
    ProcessMesh,
    Program,
    Replicate,
    State,
    StrategyError,
    Value,
)
from meshpass_pipeline.automatic import cut_as_before, cut_automatically, remember_cut
from meshpass_pipeline.backbone import Backbone, asked_mesh, is_summary
from meshpass_pipeline.cost import cost
from meshpass_pipeline.manual import cut_at, follow_hand, placed_by_hand
from meshpass_pipeline.order import check_order
from meshpass_pipeline.pipeline import AXIS, Pipeline, stage_of


@dataclass(frozen=True)
class AssignStages(PrePass):
    """Cuts the forward ops into stages. Backward ops inherit theirs, and the core finds what has to cross."""

    name = "pipeline.stages"
    symbolic_sizes = True
    after = ("regions marked",)
    before = ("stages assigned",)

    split_points: Sequence[str] | None

    def apply(self, program: Program, context: Context) -> None:
        pipeline = Pipeline(program, context.strategy)
        program.remove_dead_ops()
        backbone = Backbone(program, pipeline)
        stages = self._cut(program, backbone, pipeline, context)
        remember_cut(backbone, stages, context.decisions)
        for op, stage in stages.items():
            op.stage = stage
        for op in backbone.closing:
            op.stage = None if op.kind == "output" else pipeline.count - 1
        for op in backbone.writes:
            _place_write(program, op)
        _describe(backbone, pipeline, context)
        _rebuild_on_each_stage(program, backbone, pipeline)
        for op in program.ops:
            if op.phase is not Phase.AFTER:
                for value in op.operands:
                    check_order(value, op)
            if op.stage is not None:
                _move_to_stage(op, pipeline)
        _store_where_used(program, pipeline)
        # What the core shares between users, such as a gathered weight, then comes on the first one's stage.
        for op in sorted(program.ops, key=lambda op: (op.phase, op.phase is not Phase.AFTER and stage_of(op))):
            program.insert(op)

    def _cut(self, program: Program, backbone: Backbone, pipeline: Pipeline, context: Context) -> dict[Op, int]:
        placed, named = placed_by_hand(backbone, pipeline), {}
        if self.split_points is None and not placed:
            return cut_as_before(backbone, pipeline, context.decisions) or cut_automatically(backbone, pipeline)
        if self.split_points is not None:
            try:
                named = cut_at(self.split_points, program, backbone, pipeline)
            except StrategyError:
                # A module that training runs, such as a dropout, may do nothing in evaluation or prediction.
                if not (named := cut_as_before(backbone, pipeline, context.decisions) or {}):
                    raise
        return follow_hand(placed, named, backbone, pipeline)


def _place_write(program: Program, write: Op) -> None:
    """A buffer is written on the stage that reads it, where the next micro-batch will look."""
    state, value = write["state"], write["value"]
    readers = [stage_of(op) for op in state.users if op is not write and op.stage is not None]
    made = value.producer.stage if value.producer else None
    write.stage = max([*readers, made or 0])
    if min(readers, default=write.stage) == write.stage:
        return
    if any(entry.phase is Phase.MICRO for entry in program.inputs):
        raise StrategyError(
            f"The buffer {state.name} is read on stage {min(readers)} and written on stage {write.stage} "
            f"{write.origin}, so no micro-batch could start before the last had passed.\n"
            "  Cut the model so that all its uses are on one stage."
        )
    # The step is one micro-batch, so the write can wait for its end.
    write.set_args(value=Builder(program).before(write).accumulate(value, f"write:{state.name}"))
    write.phase = Phase.AFTER


def _rebuild_on_each_stage(program: Program, backbone: Backbone, pipeline: Pipeline) -> None:
    """Give each stage its own copy of the floating ops that it needs."""
    homes: dict[State, int] = {}
    for op in reversed(backbone.ops):
        homes |= dict.fromkeys(backbone.weights_of(op), stage_of(op))
    wanted: dict[Op, list[int]] = {}
    for op in reversed(backbone.floating):
        users = [user for value in op.results for user in value.users]
        own = [[pipeline.count - 1 if user.stage is None else user.stage] for user in users]
        stages = sorted({stage for user, one in zip(users, own, strict=True) for stage in wanted.get(user, one)})
        # One number is cheaper to send than its weights are to keep on a second stage.
        home = max((homes.get(state, stages[0]) for state in backbone.weights_of(op)), default=None)
        wanted[op] = [home] if is_summary(op) and home is not None and home <= stages[0] else stages
    copies: dict[tuple[Value, int | None], Value] = {}
    for op in backbone.floating:
        op.stage = wanted[op][0]
        for stage in wanted[op][1:]:
            twin = Builder(program).before(op, stage=stage).clone(op, op.operands)
            copies |= {(old, stage): new for old, new in zip(op.results, twin.results, strict=True)}
    for op in program.ops:
        op.set_operands([copies.get((value, op.stage), value) for value in op.operands])


def _move_to_stage(op: Op, pipeline: Pipeline) -> None:
    if op.kind == "annotate" and op["placements"].get(AXIS, Replicate()) != Replicate():
        raise _splits_along_pp(f"The annotation {op.origin}")
    op.mesh = mesh = _narrowed(asked_mesh(op), pipeline.meshes[stage_of(op)], pipeline, op)
    if op.dist is not None:
        operands, results = (tuple(dist.on(mesh) for dist in side) for side in (op.dist.operands, op.dist.results))
        op.dist = OpDist(mesh, operands, results)
        for value, dist in zip(op.results, results, strict=True):
            value.dist = dist


def _narrowed(asked: ProcessMesh | None, target: ProcessMesh, pipeline: Pipeline, owner: object) -> ProcessMesh:
    """`target`, unless a mesh within it was asked for that has other ranks or axes."""
    if asked is None or asked == pipeline.mesh:
        return target
    if pipeline.span(asked) == pipeline.span(target) and len(pipeline.span(asked)) == 1:
        same_axes = all(target.size(axis) == asked.size(axis) for axis in asked.dim_names)
        return target if same_axes and target.narrowed_axes(asked) == () else asked
    if len(pipeline.span(asked)) > 1 and pipeline.mesh.narrowed_axes(asked) != (AXIS,):
        raise StrategyError(
            f"{owner} is placed on {asked}, which spans several pipeline stages.\n"
            f"  Use one stage's mesh, such as mesh.select({AXIS!r}, 0), or None for whichever stage it falls on."
        )
    return target


def _splits_along_pp(what: str) -> StrategyError:
    return StrategyError(
        f"{what} splits a tensor along {AXIS!r}, which the pipeline uses.\n  Split along another axis."
    )


def _store_where_used(program: Program, pipeline: Pipeline) -> None:
    """A parameter that several stages use lies on all of them, and the core sums its gradient across them."""
    positions: dict[str, set[int]] = defaultdict(set)
    states = {state: state.source for state in program.states.values() if state.source is not None}
    for state, source in states.items():
        positions[source].update(pipeline.positions[op.stage] for op in state.value.users if op.stage is not None)
    for state, source in states.items():
        target = pipeline.mesh.select(AXIS, sorted(positions[source]) or [pipeline.positions[-1]])
        if (dist := state.value.dist) is not None:
            if dist[AXIS] != Replicate():
                raise _splits_along_pp(f"The annotation of {state.name}")
            state.value.dist = dist.on(_narrowed(dist.mesh, target, pipeline, state.name))
        elif len(positions[source]) != 1 or state.kind == "extra":
            state.value.dist = DistAttr(target)


def _describe(backbone: Backbone, pipeline: Pipeline, context: Context) -> None:
    if any(note.startswith("stage 0 ") for note in context.notes):
        return
    costs = {op: cost(op, sum(state.value.numel for state in backbone.weights_of(op))) for op in backbone.ops}
    for stage, position in enumerate(pipeline.positions):
        ops = [op for op in backbone.ops if op.stage == stage]
        weights = list(dict.fromkeys(state for op in ops for state in backbone.weights_of(op)))
        names = f" ({weights[0].source} to {weights[-1].source})" if weights else ""
        context.note(
            f"stage {stage} at pp {position}: {sum(map(costs.__getitem__, ops)) / max(sum(costs.values()), 1):.0%} "
            f"of the work, {sum(state.value.numel for state in weights):,} parameters{names}"
        )

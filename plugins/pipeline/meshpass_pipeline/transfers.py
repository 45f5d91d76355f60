"""Finding what crosses between stages, and the turn in which each op of the loop runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from meshpass.plugin import (
    BATCH_AXIS,
    Builder,
    Context,
    DistAttr,
    Op,
    OpDist,
    Partial,
    Phase,
    PrePass,
    ProcessMesh,
    Program,
    Replicate,
    ReshardFunction,
    Role,
    Shard,
    StrategyError,
    Value,
)
from meshpass_pipeline.order import Turn, check_order
from meshpass_pipeline.pipeline import AXIS, Pipeline, stage_of

TURN = "pipeline.turn"
"""Tags each op of the loop with its `Turn`, and a transfer with that of its first user."""

SOURCE = "pipeline.source"
"""Tags a transfer with the `Turn` that makes its value."""

SENDING = "pipeline.sending"
"""Tags each op of the loop with all the turns in which any rank sends."""

_SLICING_AXIS = "mp"


@dataclass(frozen=True)
class RouteTransfers(PrePass):
    """Leaves each op of the loop either within one stage, or a plain move from one stage to another.

    Turns are decided here, on the whole program, so that all the ranks of a stage agree on them.
    """

    name = "pipeline.transfers"
    symbolic_sizes = True
    when = "step"
    after = ("compute final",)
    before = ("transfers placed",)

    def apply(self, program: Program, context: Context) -> None:
        pipeline = Pipeline(program, context.strategy)
        _keep_within_stages(program, pipeline)
        _mend_stages(program, pipeline)
        functions = [function for _, function in context.strategy.collect("meshpass_reshard_functions")]
        for op in _loop(program):
            for value in op.operands:
                if program.phase_of(value) is Phase.MICRO and op.kind != "reshard":
                    check_order(value, op)
            if _crosses(op, pipeline):
                check_order(op["value"], op)
                _cross_in_one_layout(program, op, functions)
        timeline = pipeline.timeline(program.micro_batches, trains=bool(program.find("update")))
        _tag_turns(program, pipeline, timeline.apart)
        context.note(
            f"schedule {pipeline.schedule.name}: with even stages, a rank idles for {timeline.bubble:.0%} "
            f"of a run of {program.micro_batches} micro-batches"
        )


def _loop(program: Program) -> list[Op]:
    return [op for op in program.ops if op.phase is Phase.MICRO]


def _crosses(op: Op, pipeline: Pipeline) -> bool:
    if op.kind != "reshard":
        return False
    return not set(pipeline.span(op.layout.mesh)) <= set(pipeline.span(op["value"].layout.mesh))


def _keep_within_stages(program: Program, pipeline: Pipeline) -> None:
    """A stage that wants an input or a tied weight in another layout starts from its own replica.

    The other stages are at other micro-batches then, and could not join in.
    """
    for op in reversed(_loop(program)):
        position = pipeline.position(op.layout.mesh)
        if op.kind != "reshard" or position is None:
            continue
        value = op["value"]
        if len(span := pipeline.span(value.layout.mesh)) > 1 and position in span:
            op.set_args(value=_replica(Builder(program).before(op), value, pipeline, position))


def _replica(builder: Builder, value: Value, pipeline: Pipeline, position: int) -> Value:
    """`value` at one position. If the loop makes it on several, that one makes it alone instead."""
    mesh, maker = value.layout.mesh, value.producer
    here = mesh.select(AXIS, [pipeline.mesh.index(group[0], AXIS) for group in _slices(mesh)].index(position))
    if maker is None or builder.program.phase_of(value) is not Phase.MICRO:
        return builder.reshard(value, value.layout.on(here))
    operands = [_replica(builder, operand, pipeline, position) for operand in maker.operands]
    twin = builder.like(maker, stage=builder.stage, role=builder.role, mesh=here).clone(maker, operands)
    for result in twin.results:
        result.dist = result.layout.on(here)
    twin.dist = OpDist(here, tuple(v.layout for v in operands), tuple(v.layout for v in twin.results))
    return twin.results[maker.results.index(value)]


def _slices(mesh: ProcessMesh) -> list[tuple[int, ...]]:
    return mesh.groups(axis for axis in mesh.dim_names if axis != AXIS)


def _mend_stages(program: Program, pipeline: Pipeline) -> None:
    """An inserted op has the stage of a neighbour, which may lie elsewhere. A transfer gets its first user's."""
    program.remove_dead_ops()
    ops = _loop(program)
    for op in reversed(ops):
        position = pipeline.position(op.layout.mesh)
        if position is None:
            raise StrategyError(
                f"{op} runs in each micro-batch on {op.layout.mesh}, which spans several pipeline stages.\n"
                "  The pass that inserted it has to keep it on one stage's mesh."
            )
        here = pipeline.stages_at(position)
        if op.stage not in here:
            users = [user for value in op.defined for user in value.users if user.phase is Phase.MICRO]
            stages = [stage_of(user) for user in users if user.stage in here] or here
            op.stage = min(stages) if op.role is Role.FORWARD else max(stages)
    for op in ops:
        # Two stages on one rank may both add to a gradient, and the sum has to wait for the second.
        if op.role is not Role.FORWARD and op.kind != "backward":
            here = pipeline.stages_at(pipeline.positions[stage_of(op)])
            makers = [v.producer for v in op.operands if v.producer and v.producer.phase is Phase.MICRO]
            op.stage = min(stage_of(m) for m in (op, *makers) if m.role is not Role.FORWARD and m.stage in here)


def _cross_in_one_layout(program: Program, op: Op, functions: Sequence[ReshardFunction]) -> None:
    """Make a transfer three reshards: collectives on the sender, a plain move, collectives on the receiver."""
    value, dst = op["value"], op.result.layout
    src, maker = value.layout, value.producer
    if (src.mesh.dim_names, src.mesh.shape) != (dst.mesh.dim_names, dst.mesh.shape) or maker is None:
        return
    wire = _wire_layout(value, dst)
    moving = Value(value.name, value.shape, value.dtype, wire)
    if not any(
        f.is_suitable(wire, wire.on(dst.mesh)) and f.cost(wire, wire.on(dst.mesh), moving) < math.inf for f in functions
    ):
        return  # The core's own function gathers on the sender whatever is sliced there.
    leaving = Builder(program).before(op, stage=maker.stage, role=maker.role, mesh=None).reshard(value, wire)
    op.set_args(value=Builder(program).before(op).reshard(leaving, wire.on(dst.mesh)))
    if op["value"].layout == dst:
        op.result.replace_uses(op["value"])
        program.erase(op)


def _wire_layout(value: Value, dst: DistAttr) -> DistAttr:
    """Shards cross as they lie. What the receiver only wants a shard of, or is alike along `mp`, is sliced."""
    wire = value.layout
    for axis in sorted(wire.mesh.dim_names, key=lambda axis: (axis != BATCH_AXIS, axis)):
        had, wanted = wire[axis], dst[axis]
        if isinstance(had, Shard) or (isinstance(had, Partial) and had == wanted):
            continue
        wire = wire.replace(axis, Replicate())
        options = [wanted] if isinstance(wanted, Shard) else []
        if axis == _SLICING_AXIS:
            options += [Shard(dim) for dim in range(len(value.shape)) if _divides(value, wire, dim, axis)]
        sliced = (wire.replace(axis, shard) for shard in options)
        wire = next((layout for layout in sliced if not layout.problem(value.shape)), wire)
    return wire


def _divides(value: Value, wire: DistAttr, dim: int, axis: str) -> bool:
    cuts = [(other, shard) for other, shard in wire.shards if shard.dim == dim]
    shards = math.prod(wire.mesh.size(other) for other, _ in cuts) * wire.mesh.size(axis)
    return all(shard == Shard(dim) for _, shard in cuts) and value.shape[dim] % shards == 0


def _tag_turns(program: Program, pipeline: Pipeline, apart: set[int]) -> None:
    ops = _loop(program)
    awaited: set[Op] = set()
    for op in reversed(ops):
        users = [user for value in op.defined for user in value.users if user.phase is Phase.MICRO]
        if _crosses(op, pipeline) or any(user in awaited or user.stage != op.stage for user in users):
            awaited.add(op)
    # Weight gradients, and what follows from them, can be put off unless another stage waits for them.
    put_off: set[Op | None] = set()
    for op in ops:
        follows = op.tags.get("gradient.of_weights") or any(value.producer in put_off for value in op.operands)
        if follows and op.role is not Role.FORWARD and op.stage in apart and op not in awaited:
            put_off.add(op)
        op.tags[TURN] = Turn("weights", stage_of(op)) if op in put_off else Turn.of(op)
        if _crosses(op, pipeline):
            maker, there = op["value"].producer, pipeline.span(op["value"].layout.mesh)[0]
            in_loop = maker is not None and maker.phase is Phase.MICRO
            op.tags[SOURCE] = maker.tags[TURN] if in_loop else Turn("forward", pipeline.stages_at(there)[0])
    sending = frozenset(op.tags[SOURCE] for op in ops if SOURCE in op.tags)
    for op in ops:
        op.tags[SENDING] = sending

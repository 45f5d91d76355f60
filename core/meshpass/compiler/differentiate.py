"""Backward: one vector-Jacobian product for each forward op, in the dual layouts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from meshpass.compiler.gradient_flow import GIVEN_AS, micro_loss, needing_gradient
from meshpass.errors import CompileError
from meshpass.ir import Builder, Op, OpDist, Phase, Program, Role, State, Value
from meshpass.layout import DistAttr, Partial, Placement, ProcessMesh, Replicate, Shard
from meshpass.ops import saved_for_backward

Terms = dict[DistAttr, Value]
"""The gradient of a value so far: one running sum for each layout that terms arrive in."""


def differentiate(program: Program, total_layouts: Mapping[str, DistAttr]) -> dict[str, Value]:
    """Append the backward ops, and return each parameter's summed and reduced gradient, by name.

    `total_layouts` fixes the layouts of sums over micro-batches that another program has begun.
    """
    needed, loss = needing_gradient(program), micro_loss(program)
    if loss not in needed:
        raise CompileError(
            "The loss does not depend on any parameter that the optimizer holds.\n"
            "  Check requires_grad, and any detach or no_grad on the way to the loss."
        )
    ops = [op for op in program.ops if not needed.isdisjoint(op.results)]
    from_batch = program.downstream([entry.value for entry in program.inputs])
    parameters = {state.value: state for state in program.states.values() if state.value in needed}
    first_user = {value: op for op in reversed(ops) for value in op.operands if value in parameters}
    terms: dict[Value, Terms] = defaultdict(dict)
    gradients: dict[str, Value] = {}

    base = Builder(program, Role.BACKWARD)
    builder = base.like(ops[-1], role=Role.BACKWARD, phase=Phase.MICRO) if ops else base
    seed = builder.full((), 1, loss.tensor_dtype, DistAttr(loss.layout.mesh))
    seed.producer.tags["gradient.seed"] = True  # type: ignore[union-attr]
    _add_term(builder, terms[loss], seed)
    for op in reversed(ops):
        builder = base.like(op, role=Role.BACKWARD, phase=Phase.MICRO)
        arriving = [terms.pop(value, {}) for value in op.results]
        if GIVEN_AS in op.tags and op.kind == "to_local":
            _give(builder, op, arriving[0])
            continue
        passing = _passing_axes(op, arriving, op.results[0] in from_batch)
        cotangents = [
            _total(builder, given, _dual(dist, passing)) if given else None
            for given, dist in zip(arriving, op.layout.results, strict=True)
        ]
        op.differentiated = tuple(i for i, value in enumerate(op.operands) if value in needed)
        for position, gradient in _backward(builder, op, cotangents, passing, from_batch):
            _add_term(builder, terms[op.operands[position]], gradient)
        for value in dict.fromkeys(op.operands):
            if first_user.get(value) is op:
                state = parameters[value]
                gradients[state.name] = _parameter_gradient(builder, state, terms.pop(value), total_layouts)
    return gradients


def _give(builder: Builder, entry: Op, terms: Terms) -> None:
    """Hand the caller the gradient of an input, as this rank's own full tensor."""
    dist = entry.result.layout
    own = DistAttr(dist.mesh, {axis: dist[axis] for axis in dist.per_rank_axes})
    gradient, name = _total(builder, terms, own), entry.tags[GIVEN_AS]
    builder.create("give", [((), torch.float32, own)], own.mesh, value=gradient, name=name)


def _dual(dist: DistAttr, partial_axes: Iterable[str]) -> DistAttr:
    """The layout of the gradient of a value that lies as `dist`, partial where a whole one was shared out."""
    placements: dict[str, Placement] = {axis: Partial() for axis in partial_axes if dist[axis] == Replicate()}
    placements |= {axis: dist[axis] for axis in dist.per_rank_axes}
    return DistAttr(dist.mesh, placements | dict(dist.shards), dist.order)


def _passing_axes(op: Op, arriving: list[Terms], from_batch: bool) -> list[str]:
    """The axes on which `op` is replicated and takes partial gradients as they are.

    On the way to a parameter they pass, to be reduced last. An activation's pass only rearrangements,
    to meet their siblings. An autograd function's backward need not be linear, so nothing passes it.
    """
    if op.kind in ("function", "island") or (from_batch and not op.record.rearranges and op.kind != "annotate"):
        return []
    layouts = [dist for terms in arriving for dist in terms]
    enough = all if from_batch else any
    whole = [axis for axis in op.layout.mesh.dim_names if axis not in op.layout.split_axes]
    if op.kind == "annotate" and from_batch:
        whole = [axis for axis in whole if axis not in op["placements"]]
    return [a for a in whole if enough(dist.mesh == op.layout.mesh and dist[a] == Partial() for dist in layouts)]


def _backward(
    builder: Builder, op: Op, cotangents: list[Value | None], passing: list[str], from_batch: set[Value]
) -> list[tuple[int, Value]]:
    if op.kind == "annotate":
        op.differentiated = ()
        return [(0, cotangent) for cotangent in cotangents if cotangent]
    dist = op.layout
    if op.kind == "join":
        return [(i, _part(builder, op, i, cotangents[0], passing)) for i in op.differentiated if cotangents[0]]
    if op.record.transpose is not None:
        return [(0, _transposed(builder, op, cotangent, passing)) for cotangent in cotangents if cotangent]
    op.residuals = builder.program.new_value((), None, DistAttr(dist.mesh))
    op.residuals.producer = op
    # Weight gradients get an op of their own, which a schedule may put off.
    of_inputs = tuple(i for i in op.differentiated if op.operands[i] in from_batch)
    of_weights = tuple(i for i in op.differentiated if i not in of_inputs)
    made: list[tuple[int, Value]] = []
    for wrt in filter(None, (of_inputs, of_weights) if op.record.splits_backward else (op.differentiated,)):
        operands, results = saved_for_backward(op, wrt, tuple(c is not None for c in cotangents))
        layouts = tuple(_dual(dist.operands[i], (*dist.split_axes, *passing)) for i in wrt)
        backward = builder.create(
            "backward",
            [(op.operands[i].shape, op.operands[i].dtype, layout) for i, layout in zip(wrt, layouts, strict=True)],
            of=op.kind,
            wrt=wrt,
            residuals=op.residuals,
            cotangents=cotangents,
            operands=[value if i in operands else None for i, value in enumerate(op.operands)],
            results=[value if i in results else None for i, value in enumerate(op.results)],
        )
        needs = [op.residuals.layout, *(cotangent.layout for cotangent in cotangents if cotangent)]
        needs += [dist.operands[i] for i in sorted(operands)] + [dist.results[i] for i in sorted(results)]
        backward.dist = OpDist(dist.mesh, tuple(needs), layouts)
        if wrt == of_weights:
            backward.tags["gradient.of_weights"] = True
        made += zip(wrt, backward.results, strict=True)
    return made


def _transposed(builder: Builder, op: Op, cotangent: Value, passing: list[str]) -> Value:
    """A core op that is linear in its first operand has another such op as its backward."""
    assert op.record.transpose is not None
    (kind, args), source, dist = op.record.transpose(op), op.operands[0], op.layout
    op.differentiated, layout = (), _dual(dist.operands[0], (*dist.split_axes, *passing))
    made = builder.create(kind, [(source.shape, source.dtype, layout)], value=cotangent, **args)
    made.dist = OpDist(dist.mesh, (cotangent.layout, *dist.operands[1:]), (layout,))
    return made.result


def _part(builder: Builder, join: Op, position: int, cotangent: Value, passing: list[str]) -> Value:
    source, layout = join.operands[position], _dual(join.layout.operands[position], passing)
    made = builder.create("part", [(source.shape, source.dtype, layout)], value=cotangent)
    made.dist = OpDist(layout.mesh, (cotangent.layout,), (layout,))
    return made.result


def _add_term(builder: Builder, terms: Terms, term: Value) -> None:
    dist = term.layout
    terms[dist] = builder.call(torch.ops.aten.add.Tensor, terms[dist], term, dist=dist) if dist in terms else term


def _total(builder: Builder, terms: Terms, dist: DistAttr) -> Value:
    moved: Terms = {}
    for term in terms.values():
        _add_term(builder, moved, builder.reshard(term, dist))
    return moved[dist]


def _parameter_gradient(builder: Builder, state: State, terms: Terms, fixed: Mapping[str, DistAttr]) -> Value:
    """Sum over micro-batches on each mesh that uses the parameter, then across meshes, then reduce."""
    stored = state.value.layout
    tags = {"gradient.of": state.name}
    totals: Terms = {}
    for number, mesh in enumerate(dict.fromkeys(dist.mesh for dist in terms)):
        here = {dist: term for dist, term in terms.items() if dist.mesh == mesh}
        source = next(iter(here.values())).producer
        assert source is not None
        in_loop = builder.like(source, tags=tags)
        key = f"gradient:{state.name}:{number}"
        total = in_loop.accumulate(_total(in_loop, here, fixed.get(key) or _common_layout(mesh, list(here))), key)
        after = builder.like(source, tags=tags, phase=Phase.AFTER)
        _add_term(after, totals, widen(after, total, stored))
    return _total(after, totals, stored)


def _common_layout(mesh: ProcessMesh, layouts: list[DistAttr]) -> DistAttr:
    """Any term becomes a partial sum without communication, so that is where disagreements meet."""
    first = layouts[0]
    return DistAttr(mesh, [p if all(d[a] == p for d in layouts) else Partial() for a, p in first.items()], first.order)


def widen(builder: Builder, value: Value, wider: DistAttr) -> Value:
    """A term on a sub-mesh as a partial sum on the mesh of `wider`, where the other ranks hold zeros.

    If it lies on no such sub-mesh, it is moved to `wider` instead.
    """
    mesh = value.layout.mesh
    if mesh == wider.mesh:
        return value
    axes = wider.mesh.narrowed_axes(mesh)
    renamed = any(mesh.size(axis) > 1 and axis not in wider.mesh.dim_names for axis in mesh.dim_names)
    if axes is None or renamed or any(isinstance(wider[axis], Shard) for axis in axes):
        return builder.reshard(value, wider)
    across = {**dict(value.layout.items()), **dict.fromkeys(axes, Partial())}
    term = builder.reshard(value, DistAttr(mesh, across, value.layout.order))
    return builder.relayout("widen", term, DistAttr(wider.mesh, across, value.layout.order))

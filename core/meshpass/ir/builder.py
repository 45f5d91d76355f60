"""Inserting ops into a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import torch

from meshpass._torch import OpOverload
from meshpass.errors import CompileError
from meshpass.ir.op import Op, OpDist, Origin, Phase, Role, Value
from meshpass.ir.program import Input, Program, State
from meshpass.ir.signature import infer_results, kind_of, name_arguments, typical_results
from meshpass.layout import DistAttr, Placement, ProcessMesh, Shape

ResultType = tuple[Shape, torch.dtype | None, DistAttr | None]


class Builder:
    """Inserts ops at one point of a program, at first its end.

    New ops take the builder's `role`, `phase`, `stage`, `job`, `origin`, `tags` and `mesh`.
    """

    def __init__(self, program: Program, role: Role = Role.FORWARD, phase: Phase = Phase.MICRO) -> None:
        self.program = program
        self.role = role
        self.phase = phase
        self.stage: int | None = None
        self.job = ""
        self.origin = Origin()
        self.tags: dict[str, Any] = {}
        self.mesh: ProcessMesh | None = None
        self._before: Op | None = None

    def like(self, op: Op, **changes: Any) -> Self:
        """A builder at the same point whose ops inherit from `op`, but for `changes` such as `phase=`."""
        derived = copy(self)
        for name in ("role", "phase", "stage", "job", "origin", "tags", "mesh"):
            setattr(derived, name, changes.pop(name, getattr(op, name)))
        if changes:
            raise TypeError(f"A builder has no setting {next(iter(changes))!r}.")
        return derived

    def before(self, op: Op, **changes: Any) -> Self:
        """A builder that inserts just before `op`, and inherits from it."""
        derived = self.like(op, **changes)
        derived._before = op
        return derived

    def after(self, op: Op, **changes: Any) -> Self:
        """A builder that inserts just after `op`, and inherits from it."""
        derived = self.like(op, **changes)
        derived._before = op.next
        return derived

    def create(
        self,
        kind: str,
        results: Sequence[ResultType],
        mesh: ProcessMesh | None = None,
        target: OpOverload | None = None,
        /,
        **args: Any,
    ) -> Op:
        """Insert an op with results of the given (shape, dtype, dist).

        Given a mesh, the op gets the dist attribute that takes its operands as they lie.
        """
        op = Op(kind, args, target)
        op.table = self.program.records
        op.results = tuple(self.program.new_value(*result) for result in results)
        for value in op.results:
            value.producer = op
        op.role, op.phase, op.stage, op.job = self.role, self.phase, self.stage, self.job
        op.origin, op.tags, op.mesh = self.origin, dict(self.tags), self.mesh
        if mesh is not None:
            op.dist = OpDist(mesh, tuple(v.layout for v in op.operands), tuple(v.layout for v in op.results))
        self.program.insert(op, self._before)
        return op

    def call(self, target: OpOverload, /, *args: Any, dist: DistAttr | None = None, **kwargs: Any) -> Value:
        """Insert a torch op with one result, as in `call(aten.mul.Tensor, x, 2.0)`.

        With `dist`, the op runs on its operands as they lie and its result lies that way. Without, the
        op's layouts come from its sharding rule when the pass is over.
        """
        return self.call_op(target, *args, dist=dist, **kwargs).result

    def call_op(self, target: OpOverload, /, *args: Any, dist: DistAttr | None = None, **kwargs: Any) -> Op:
        """Like `call`, for any number of results."""
        named = name_arguments(target, args, kwargs)
        results = [(shape, dtype, dist) for shape, dtype in infer_results(target, named)]
        return self.create(kind_of(target), results, dist.mesh if dist else None, target, **named)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        """`value` in another dtype, and in the same layout if it has one."""
        if value.dtype == dtype:
            return value
        return self._shaped(value.shape, dtype, value.dist, torch.ops.aten._to_copy.default, value)

    def _shaped(self, shape: Shape, dtype: torch.dtype, dist: DistAttr | None, target: OpOverload, *args: Any) -> Value:
        named = name_arguments(target, args, {"dtype": dtype})
        return self.create(kind_of(target), [(shape, dtype, dist)], dist.mesh if dist else None, target, **named).result

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        """`value` in another shape."""
        target = torch.ops.aten.reshape.default
        if value.shape == tuple(shape):
            return value
        if -1 in shape:
            return self.call(target, value, shape)
        return self.create(
            "aten.reshape", [(tuple(shape), value.dtype, None)], None, target, self=value, shape=[*shape]
        ).result

    def full(self, shape: Shape, fill: float, dtype: torch.dtype, dist: DistAttr | None = None) -> Value:
        """A constant."""
        return self._shaped(shape, dtype, dist, torch.ops.aten.full.default, shape, fill)

    def reshard(self, value: Value, dist: DistAttr) -> Value:
        """`value` in another layout. Partitioning turns this into communication."""
        if value.dist == dist:
            return value
        return self.relayout("reshard", value, dist)

    def relayout(self, kind: str, value: Value, dist: DistAttr, **args: Any) -> Value:
        """Insert an op of `kind` that gives the same tensor as `value`, in the layout `dist`."""
        return self.create(kind, [(value.shape, value.dtype, dist)], dist.mesh, value=value, **args).result

    def annotate(self, value: Value, mesh: ProcessMesh, placements: dict[str, Any], spread: bool = True) -> Value:
        """`value` with its placements fixed on some axes. With `spread`, the ops before it follow suit."""
        op = self.create(
            "annotate", [(value.shape, value.dtype, None)], value=value, placements=placements, spread=spread
        )
        op.mesh = mesh
        return op.result

    def to_local(self, value: Value, placements: Mapping[str, Placement], shape: Shape) -> Value:
        """Enter a per-rank region over these axes. `shape` is that of a rank's own tensor.

        A shard that is shorter, as the last ones of an uneven split are, is padded with zeros at its end.
        """
        return self._edge("to_local", value, placements, shape)

    def from_local(self, value: Value, placements: Mapping[str, Placement], shape: Shape) -> Value:
        """Leave one. `shape` is the global shape. What a rank has beyond its shard of that is dropped."""
        return self._edge("from_local", value, placements, shape)

    def ragged_call(self, target: OpOverload, shapes: Sequence[Shape], /, *args: Any) -> Op:
        """Insert a torch op whose results have these shapes, which may be ragged. Its fake gives only the dtypes."""
        named = name_arguments(target, args, {})
        dtypes = [dtype for _, dtype in typical_results(target, named)]
        results = [(shape, dtype, None) for shape, dtype in zip(shapes, dtypes, strict=True)]
        return self.create(kind_of(target), results, None, target, **named)

    def _edge(self, kind: str, value: Value, placements: Mapping[str, Placement], shape: Shape) -> Value:
        if not placements:
            return value
        return self.create(kind, [(shape, value.dtype, None)], value=value, placements=dict(placements)).result

    def shift(self, value: Value, axis: str, offset: int | tuple[int, ...] = 1) -> Value:
        """In a region, each rank sends `value` `offset` places round a ring. A tuple has an offset for each rank."""
        if isinstance(offset, tuple) and len({(i + n) % len(offset) for i, n in enumerate(offset)}) < len(offset):
            raise CompileError(f"The offsets {offset} send two ranks' tensors to one.\n  Give each its own target.")
        return self.create("shift", [(value.shape, value.dtype, None)], value=value, axes=(axis,), offset=offset).result

    def exchange(self, value: Value, counts: Value, axis: str, rows: int, returns: bool = False) -> Value:
        """In a region, rank `i` sends `counts[i, j]` rows to rank `j`, or if it `returns` them, gets them back."""
        result = ((rows, *value.shape[1:]), value.dtype, None)
        return self.create("exchange", [result], value=value, counts=counts, axes=(axis,), returns=returns).result

    def join(self, parts: Sequence[Value], axis: str, shape: Shape, dist: DistAttr) -> Value:
        """The tensor that lies as `dist`, whose shard at each position of `axis` is the part that lies there.

        Nothing moves. Positions past the last part have empty shards.
        """
        op = self.create("join", [(shape, parts[0].dtype, dist)], parts=list(parts), axis=axis)
        needed = (dist.on(dist.mesh.select(axis, position)) for position in range(len(parts)))
        op.dist = OpDist(dist.mesh, tuple(needed), (dist,))
        return op.result

    def accumulate(self, value: Value, key: str) -> Value:
        """The sum of `value` over the micro-batches, for use in the `AFTER` phase."""
        mesh = value.dist.mesh if value.dist else None
        return self.create("accumulate", [(value.shape, value.dtype, value.dist)], mesh, value=value, key=key).result

    def output(self, value: Value, name: str) -> Op:
        """Report `value`, whole and on every rank, as `engine.logs[name]`."""
        op = self.create("output", [], value=value, name=name)
        op.dist = OpDist(self.program.mesh, (DistAttr(self.program.mesh),), ())
        return op

    def write_state(self, state: State, value: Value) -> Op:
        """Overwrite a state in place. Ops that need the old contents must come first."""
        op = self.create("write_state", [], state=state.value, value=value)
        if (dist := state.value.dist) is not None:
            op.dist = OpDist(dist.mesh, (dist, dist), ())
        return op

    def clone(self, op: Op, operands: Sequence[Value], shapes: Sequence[Shape] | None = None) -> Op:
        """Insert a copy of `op` on other operands, and optionally with other result shapes."""
        args = op.args_with(operands)
        if shapes is not None and (name := op.record.shape_argument):
            args[name] = list(shapes[0])
        shapes = [value.shape for value in op.results] if shapes is None else shapes
        results = [(shape, v.dtype, v.dist) for shape, v in zip(shapes, op.results, strict=True)]
        twin = self.create(op.kind, results, None, op.target, **args)
        twin.dist, twin.differentiated = op.dist, op.differentiated
        if op.residuals is not None:
            twin.residuals = self.program.new_value((), None, op.residuals.dist)
            twin.residuals.producer = twin
        return twin


def copy_program(program: Program) -> Program:
    """An independent program with the same ops."""
    twin = Program(program.mesh)
    cloner, builder = Cloner(program, twin), Builder(twin)
    values = {state.value: cloner.state(state) for state in program.states.values()}
    values |= {entry.value: cloner.input(entry) for entry in program.inputs}
    for op in program.ops:
        made = builder.like(op).clone(op, [values[value] for value in op.operands])
        values.update(zip(op.defined, made.defined, strict=True))
    return twin


class Cloner:
    """Copies the inputs and states of one program into another."""

    def __init__(self, source: Program, copy: Program) -> None:
        self._copy = copy
        copy.values_made = source.values_made
        copy.micro_batches, copy.needs_whole_update = source.micro_batches, source.needs_whole_update
        copy.whole_parameters = source.whole_parameters
        copy.records, copy.data_axes = source.records, source.data_axes
        copy.position_axes, copy.sample_work = source.position_axes, source.sample_work

    def state(self, state: State) -> Value:
        """Add a copy of `state`, and return its value."""
        old = state.value
        twin = replace(state, value=Value(old.name, old.shape, old.dtype, old.dist))
        self._copy.states[state.name] = twin
        return twin.value

    def input(self, entry: Input, shape: Shape | None = None, phase: Phase | None = None) -> Value:
        """Add a copy of an input, optionally with another shape and phase, and return its value."""
        old = entry.value
        name = f"all_{old.name}" if phase is Phase.BEFORE else old.name
        value = Value(name, old.shape if shape is None else shape, old.dtype, old.dist)
        self._copy.inputs.append(Input(value, entry.position, entry.phase if phase is None else phase))
        return value

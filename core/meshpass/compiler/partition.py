"""Cutting the global program into one for each class of ranks."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from meshpass.compiler.naive_reshard import NaiveReshard
from meshpass.errors import CompileError, PluginError
from meshpass.hooks import RankBuilder, ReshardFunction
from meshpass.hooks.registry import blame
from meshpass.ir import COLLECTIVES, Cloner, Job, Op, OpDist, Phase, Program, RankProgram, Role, Value, verify
from meshpass.ir.verifier import op_problem
from meshpass.layout import DistAttr, ProcessMesh, already_holds, equivalent, local_factors


@dataclass(frozen=True)
class RankClass:
    """Ranks that run the same ops on the same local shapes."""

    program: RankProgram
    ranks: tuple[int, ...]


class Resharder:
    """Lowers each reshard by the cheapest suitable function."""

    def __init__(self, functions: Sequence[tuple[str, ReshardFunction]]) -> None:
        owners = {NaiveReshard.name: "meshpass"}
        for plugin, function in functions:
            if not isinstance(function, ReshardFunction) or not isinstance(getattr(function, "name", None), str):
                raise PluginError(f"The plugin {plugin!r} offers {function!r}, which is not a named ReshardFunction.")
            if function.name in owners:
                raise PluginError(
                    f"{owners[function.name]!r} and the plugin {plugin!r} both have a reshard function named "
                    f"{function.name!r}.\n  Block one with the strategy key `plugins`."
                )
            owners[function.name] = plugin
        self._functions = [*sorted(functions, key=lambda pair: pair[1].name), ("meshpass", NaiveReshard())]
        self._best: dict[Hashable, tuple[str, ReshardFunction]] = {}

    def _choose(self, value: Value, dst: DistAttr) -> tuple[str, ReshardFunction]:
        def cost(candidate: tuple[str, ReshardFunction]) -> float:
            plugin, function = candidate
            with blame(plugin, f"pricing the reshard function {function.name!r}"):
                return function.cost(value.layout, dst, value) if function.is_suitable(value.layout, dst) else math.inf

        key = (value.shape, value.dtype, value.layout, dst)
        if key not in self._best:
            self._best[key] = min(self._functions, key=cost)
        return self._best[key]

    def lower(self, builder: RankBuilder, value: Value, dst: DistAttr) -> Value | None:
        """`value` as `dst`, or None on a rank outside its mesh."""
        src, receives = value.layout, builder.holds(dst.mesh)
        if already_holds(value.shape, src, dst):
            return builder.alias(value, dst) if receives else None
        if not receives and not builder.holds(src.mesh):
            return None
        if src.per_rank_axes or dst.per_rank_axes:
            return _move_inside_region(builder, value, dst)
        plugin, function = self._choose(value, dst)
        with blame(plugin, f"moving {value} from {src} to {dst} with {function.name!r}"):
            last = builder.program.last_op
            result = function.reshard(builder, src, dst, value)
            for op in builder.program.ops_after(last):
                if problem := op_problem(op, builder.program.rank):
                    raise CompileError(f"{op}: {problem}.", op)
            if result is None and not receives:
                return None
            if result is None or not receives or not equivalent(value.shape, result.layout, dst):
                raise CompileError(f"it returned {result and result.dist} on rank {builder.program.rank}.")
        return builder.alias(result, dst)


def _move_inside_region(builder: RankBuilder, value: Value, dst: DistAttr) -> Value | None:
    """No reshard function may take another rank's tensor for this one's, so the region's axes are hidden from it."""
    src = value.layout
    is_alike = (src.mesh.shape, src.mesh.dim_names) == (dst.mesh.shape, dst.mesh.dim_names)
    if src.per_rank_axes != dst.per_rank_axes or not is_alike:
        raise CompileError(
            f"{value} {builder.origin} lies as {src}, inside a per-rank region, and is needed as {dst}.\n"
            "  Return it from the region, with a spec that says how the ranks' tensors combine."
        )
    if src.mesh != dst.mesh:
        if builder.holds(src.mesh):
            builder.send(value, dst.mesh)
        if not builder.holds(dst.mesh):
            return None
        value = builder.recv(value, src.on(dst.mesh), src.mesh)
    start, stop = (
        DistAttr(dst.mesh, {a: p for a, p in d.items() if a not in src.per_rank_axes}, d.order) for d in (src, dst)
    )
    moved = value if start == stop else NaiveReshard().reshard(builder, start, stop, builder.alias(value, start))
    return moved and builder.alias(moved, dst)


def partition(program: Program, resharder: Resharder) -> list[RankClass]:
    """One program for each class, with the default schedule."""
    meshes = {dist.mesh for op in program.ops for dist in (*op.layout.operands, *op.layout.results)}
    classes, irregular = [], False
    remaining = list(program.mesh.ranks)
    while remaining:
        builder = _filled(program, resharder, remaining[0])
        verify(builder.program)
        irregular |= builder.rank_was_read
        members = remaining[:1] if builder.rank_was_read else _alike(builder, meshes, remaining)
        classes.append(RankClass(builder.program, tuple(members)))
        remaining = sorted(set(remaining) - set(members))
    if not irregular:
        membership = {rank: {mesh for mesh in meshes if rank in mesh} for rank in program.mesh.ranks}
        groups = {(op.layout.mesh, op["axes"]) for one in classes for op in one.program.find(*COLLECTIVES)}
        lockstep = {
            (mesh, axes)
            for mesh, axes in groups
            if all(membership[rank] == membership[group[0]] for group in mesh.groups(axes) for rank in group)
        }
        for one in classes:
            one.program.lockstep = lockstep
    return classes


def program_of(program: Program, resharder: Resharder, rank: int, like: RankProgram) -> RankProgram:
    """The program of another member of the class that `like` is for."""
    made = _filled(program, resharder, rank).program
    made.lockstep = like.lockstep
    return made


def _filled(program: Program, resharder: Resharder, rank: int) -> RankBuilder:
    builder = RankBuilder(RankProgram(program.mesh, rank))
    _fill(builder, program, resharder)
    return builder


def groups_of(programs: Iterable[RankProgram]) -> set[tuple[int, ...]]:
    """The sorted ranks of each group that these programs need a communicator for."""
    along = {(op.layout.mesh, op["axes"]) for program in programs for op in program.find(*COLLECTIVES)}
    return {tuple(sorted(group)) for mesh, axes in along for group in mesh.groups(axes)}


def _alike(builder: RankBuilder, meshes: set[ProcessMesh], ranks: list[int]) -> list[int]:
    program = builder.program
    values = [state.value for state in program.states.values()] + [entry.value for entry in program.inputs]
    laid = {(value.shape, value.layout) for value in values}
    for op in program.ops:
        layouts = (*op.layout.operands, *op.layout.results)
        laid.update((value.shape, dist) for value, dist in zip((*op.operands, *op.results), layouts, strict=True))
    for mesh in meshes | builder.meshes_asked | {dist.mesh for _, dist in laid}:
        ranks = [rank for rank in ranks if (rank in mesh) == (program.rank in mesh)]
    for shape, dist in laid:
        if dist.order:
            own = local_factors(shape, dist, program.rank)
            ranks = [rank for rank in ranks if local_factors(shape, dist, rank) == own]
    return ranks


def _default_job(op: Op) -> str:
    if op.phase is Phase.MICRO:
        return "forward" if op.role is Role.FORWARD else "backward"
    return op.phase.name.lower()


def _fill(base: RankBuilder, source: Program, resharder: Resharder) -> None:
    program = base.program
    cloner, rank = Cloner(source, program), program.rank
    local: dict[Value, Value] = {
        s.value: cloner.state(s) for s in source.states.values() if rank in s.value.layout.mesh
    }
    local |= {entry.value: cloner.input(entry) for entry in source.inputs}
    zeros: set[Value] = set()
    for op in source.ops:
        builder = base.like(op, job=_default_job(op))
        if op.kind == "reshard":
            value = op["value"]
            builder.tags = {**op.tags, "reshard.value": op.result.name}
            absent = Value(value.name, value.shape, value.dtype, value.dist)
            if moved := resharder.lower(builder, local.get(value, absent), op.result.layout):
                local[op.result] = moved
        elif rank not in op.layout.mesh:
            continue
        elif op.kind == "widen" and op["value"] in local:
            local[op.result] = builder.alias(local[op["value"]], op.result.layout)
        elif op.kind == "widen":
            local[op.result] = builder.full(op.result.shape, 0, op.result.tensor_dtype, op.result.layout)
            zeros.add(op.result)
        elif op.kind == "join":
            own, whole = [local[part] for part in op.operands if rank in part.layout.mesh], op.result
            type_ = (whole.shape, whole.tensor_dtype, whole.layout)
            made = own and builder.create("join", [type_], op.layout.mesh, parts=own, axis=op["axis"]).result
            local[whole] = made or builder.full(whole.shape, 0, *type_[1:])
        elif op.kind == "aten.add" and op["other"] in zeros:
            local[op.result] = local[op["self"]]
        elif op.kind == "aten.add" and op["self"] in zeros:
            local[op.result] = local[op["other"]]
        elif op.kind == "update":
            local |= _local_update(builder, op, local)
        else:
            twin = builder.clone(op, [local[value] for value in op.operands])
            for old, new in zip(op.defined, twin.defined, strict=True):
                local[old], new.name = new, old.name
    program.remove_dead_ops()
    loop = [Job(name, micro) for micro in range(program.micro_batches) for name in ("forward", "backward")]
    program.schedule = [Job("before"), *loop, Job("after")]


def _local_update(builder: RankBuilder, op: Op, local: dict[Value, Value]) -> dict[Value, Value]:
    held = [i for i, parameter in enumerate(op["parameters"]) if parameter in local]
    results = [op.results[i] for i in held]
    update = builder.create(
        "update",
        [(value.shape, value.dtype, value.dist) for value in results],
        parameters=[local[op["parameters"][i]] for i in held],
        gradients=[local[op["gradients"][i]] for i in held],
        scale=local.get(op["scale"]),
        skip=local.get(op["skip"]),
        names=tuple(op["names"][i] for i in held),
    )
    layouts = tuple(value.layout for value in update.operands)
    update.dist = OpDist(op.layout.mesh, layouts, tuple(value.layout for value in results))
    return dict(zip(results, update.results, strict=True))

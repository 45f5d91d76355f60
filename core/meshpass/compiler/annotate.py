"""Applying the layouts that the user gave from outside `forward`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from meshpass.capture import Captured
from meshpass.errors import LayoutError, StrategyError, suggest
from meshpass.ir import Builder, Program, State
from meshpass.layout import DistAttr, Placement, ProcessMesh, Shape, Spec, in_cutting_order, resolve_spec


def apply_annotations(
    captured: Captured, globs: Mapping[str, Spec], aliases: Mapping[str, Sequence[str]], strict: bool
) -> None:
    """Fix the layouts of annotated states, and annotate the results of addressed ops.

    `aliases` gives every name of each tied tensor. Of several globs that match, the last wins, and
    any of them wins over `shard_tensor` on the same tensor. Unless `strict`, an op's annotation is left out if
    the op is missing or has another shape, as it may in another mode or for another batch.
    """
    program = captured.program
    for name, (mesh, spec) in captured.layouts.items():
        _store_as(program.states[name], mesh or program.mesh, spec)
    addresses = {op: address for op, address in program.addresses().items() if op.results} if globs else {}
    op_specs = {}
    for glob, spec in globs.items():
        states = [name for name, names in aliases.items() if any(fnmatchcase(alias, glob) for alias in names)]
        ops = [op for op, address in addresses.items() if ":" in glob and fnmatchcase(address, glob)]
        if not states and not ops and (strict or ":" not in glob):
            known = addresses.values() if ":" in glob else aliases
            raise StrategyError(f"annotate: {glob!r} matches no parameter, buffer or op.\n  {suggest(glob, known)}")
        for name in states:
            _store_as(program.states[name], program.mesh, spec)
        op_specs.update(dict.fromkeys(ops, spec))
    for op, spec in op_specs.items():
        mesh, value = op.mesh or program.mesh, op.results[0]
        with suppress(*[LayoutError] * (not strict)):
            placements = _resolved(addresses[op], spec, mesh, value.shape)
            value.replace_uses(Builder(program).after(op).annotate(value, mesh, placements))


def _resolved(name: str, spec: Spec, mesh: ProcessMesh, shape: Shape) -> dict[str, Placement]:
    try:
        return resolve_spec(spec, mesh, shape)
    except LayoutError as error:
        raise LayoutError(f"The annotation of {name} is wrong. {error}") from None


def _store_as(state: State, mesh: ProcessMesh, spec: Spec) -> None:
    dist = DistAttr(mesh, _resolved(state.name, spec, mesh, state.value.shape), in_cutting_order(mesh.dim_names))
    if dist.partial_axes:
        raise LayoutError(f"{state.name} is annotated as partial, which cannot be stored.\n  Shard or replicate it.")
    state.value.dist = dist


def check_meshes(program: Program) -> None:
    """Refuse an annotation on ranks that the job does not have."""
    placed = [(name, state.value.dist.mesh) for name, state in program.states.items() if state.value.dist]
    owners = {mesh: owner for owner, mesh in [*placed, *((op, op.mesh) for op in program.ops if op.mesh)]}
    for mesh, owner in owners.items():
        if outside := [rank for rank in mesh.ranks if rank not in program.mesh]:
            raise LayoutError(
                f"{owner} is placed on rank {outside[0]}, but the strategy's mesh is {program.mesh}.\n"
                "  Use its ranks, or give the strategy a larger mesh."
            )

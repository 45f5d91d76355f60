"""The end of the step: the gradient norm, clipping and the update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import reduce

import torch

from meshpass.compiler.differentiate import widen
from meshpass.ir import Builder, Phase, Program, Role, Value
from meshpass.layout import DistAttr, Partial

aten = torch.ops.aten


def append_update(program: Program, gradients: Mapping[str, Value], max_grad_norm: float | None) -> None:
    """Append `grad_norm` and `update`, which stay single ops so that step passes can change what they take."""
    builder, everywhere = Builder(program, Role.OPTIMIZE, Phase.AFTER), DistAttr(program.mesh)
    targets = {name: program.states[name] for name in gradients}
    if program.needs_whole_update:
        for name, state in targets.items():
            if state.value.dist != everywhere and name in (program.whole_parameters or targets):
                targets[name] = program.add_state(f"whole:{name}", everywhere, copy_of=state)
    values = list(gradients.values())
    dtype = reduce(torch.promote_types, (value.tensor_dtype for value in values), torch.float32).to_real()
    norm = builder.create("grad_norm", [((), dtype, everywhere)], gradients=values).result
    builder.output(norm, "grad_norm")
    scale = None
    if max_grad_norm is not None and norm.producer is not None:
        norm.producer.tags["norm.clips"] = True
        # As torch.nn.utils.clip_grad_norm_ has it.
        inverse = builder.call(aten.reciprocal.default, builder.call(aten.add.Tensor, norm, 1e-6))
        scale = builder.call(aten.clamp.default, builder.call(aten.mul.Tensor, inverse, max_grad_norm), None, 1.0)
    parameters = [state.value for state in targets.values()]
    results = [(value.shape, value.dtype, value.dist) for value in parameters]
    update = builder.create(
        "update", results, parameters=parameters, gradients=values, scale=scale, skip=None, names=tuple(targets)
    )
    for (name, target), updated in zip(targets.items(), update.results, strict=True):
        if target is not program.states[name]:
            builder.write_state(program.states[name], updated)


def expand_grad_norm(program: Program) -> None:
    """Spell out the norm for the layouts that the gradients ended in. Each element counts once."""
    everywhere = DistAttr(program.mesh)
    for op in program.find("grad_norm"):
        builder = Builder(program).before(op)
        groups: dict[DistAttr, list[Value]] = defaultdict(list)
        for value in op.operands:
            groups[DistAttr(value.layout.mesh, dict.fromkeys(value.layout.order, Partial()))].append(value)
        sums = [
            widen(
                builder, builder.create("square_sum", [((), op.result.dtype, d)], d.mesh, values=v).result, everywhere
            )
            for d, v in groups.items()
        ]
        axes = {axis for term in sums for axis in term.layout.partial_axes}
        if op.tags.get("norm.clips"):
            # Replicas on other processors would round their sums differently, and so drift apart.
            axes |= {axis for axis in program.mesh.dim_names if program.mesh.size(axis) > 1}
        common = DistAttr(program.mesh, dict.fromkeys(axes, Partial()))
        total, *others = [builder.reshard(term, common) for term in sums]
        for term in others:
            total = builder.call(aten.add.Tensor, total, term, dist=common)
        op.result.replace_uses(builder.call(aten.sqrt.default, builder.reshard(total, everywhere), dist=everywhere))
        program.erase(op)

"""Everything that a report says, as plain data. docs/explain.md describes the keys."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from meshpass.plugin import (
    COLLECTIVES,
    COMMUNICATION,
    Cluster,
    Estimate,
    Op,
    Phase,
    ProcessMesh,
    Program,
    RankProgram,
    Role,
    State,
    Value,
    largest_shard,
)
from meshpass.plugin.tools import (
    Compiled,
    Kinds,
    RankEstimate,
    local_bytes,
    members,
    moved_bytes,
    rank_ranges,
    size,
    transfer_seconds,
)

Facts = dict[str, Any]

_FORMAT = 1


def facts_of(compiled: Compiled, estimate: Estimate) -> Facts:
    """What `meshpass explain --json` prints."""
    program, cluster = compiled.segments[0].program, estimate.cluster
    return {
        "format": _FORMAT,
        "mesh": dict(zip(program.mesh.dim_names, program.mesh.shape, strict=True)),
        "cluster": cluster.model_dump(),
        "micro_batches": [s.samples for s in compiled.segments for _ in range(s.program.micro_batches)],
        "passes": list(compiled.passes),
        "step_seconds": estimate.step_seconds,
        "peak_bytes": estimate.peak_bytes,
        "fits": estimate.peak_bytes <= cluster.memory,
        "ranks": [_rank_facts(compiled, one, cluster) for one in estimate.classes],
        "parameters": list(_parameters(program)),
        "whole_operands": list(_whole_operands(compiled)),
        "notes": [*compiled.notes, *estimate.notes],
        "warnings": [*compiled.warnings, *_shortage(estimate)],
    }


def _shortage(estimate: Estimate) -> Iterator[str]:
    room = estimate.cluster.memory
    if short := [rank for one in estimate.classes if one.peak_bytes > room for rank in one.ranks]:
        yield (
            f"The step does not fit: it needs up to {size(estimate.peak_bytes)} on rank{'s' * (len(short) > 1)} "
            f"{rank_ranges(short)}, and a device has {size(room)}."
        )


def _rank_facts(compiled: Compiled, one: RankEstimate, cluster: Cluster) -> Facts:
    programs = [segment.rank_program(one.ranks[0]) for segment in compiled.segments]
    return {
        "ranks": list(one.ranks),
        "peak_bytes": one.peak_bytes,
        "peak_by_kind": dict(one.peak_by_kind),
        "lasting_bytes": one.lasting_bytes,
        "seconds": one.seconds,
        "compute_seconds": one.compute_seconds,
        "communication_seconds": one.communication_seconds,
        "collectives": [row for program in programs for row in _collectives(program, program is programs[-1], cluster)],
    }


def _collectives(program: RankProgram, ends_step: bool, cluster: Cluster) -> Iterator[Facts]:
    kinds, rank = Kinds(program), program.rank
    runs = Counter(job.name for job in program.jobs)
    for op in program.find(*COMMUNICATION):
        if op.phase is Phase.AFTER and not ends_step:
            continue
        group = members(op, rank)
        yield {
            "kind": op.kind,
            "axes": _axes(op, group, program.mesh),
            "group_size": len(group),
            "crosses_nodes": cluster.crosses_nodes(group),
            "carries": _cargo(op, kinds),
            "tensors": max(len(op.operands), len(op.results)),
            "bytes": moved_bytes(op, rank),
            "runs": 1 if op.phase is Phase.AFTER else runs[op.job],
            "seconds": transfer_seconds(op, rank, cluster),
            "role": op.role.name.lower(),
            **_place(_cause(op)),
        }


def _axes(op: Op, group: tuple[int, ...], mesh: ProcessMesh) -> list[str]:
    if op.kind in COLLECTIVES:
        return list(op["axes"])
    return [axis for axis in mesh.dim_names if mesh.index(group[0], axis) != mesh.index(group[1], axis)]


def _cargo(op: Op, kinds: Kinds) -> str:
    """`totals` are the single numbers of a step, such as its loss, its count of tokens and its gradient norm."""
    are_numbers = all(not value.shape for value in (*op.operands, *op.results))
    return "totals" if are_numbers and op.phase is not Phase.MICRO else kinds.of(op, 0)


def _cause(op: Op) -> Op:
    """The op itself if it has a line. What merely moves a sum or a loss takes that of the op that made it."""
    source: Op | None = op
    while source is not None and not source.origin.file and source.role is not Role.OPTIMIZE:
        source = source.operands[0].producer if source.operands else None
    return source or op


def _place(op: Op) -> Facts:
    return {"module": op.origin.module, "file": op.origin.file or None, "line": op.origin.line or None}


def _parameters(program: Program) -> Iterator[Facts]:
    updated = {value for op in program.find("update") for value in op["parameters"]}
    copies: dict[str | None, list[State]] = defaultdict(list)
    for state in program.states.values():
        copies[state.source].append(state)
    for state in program.states.values():
        if state.kind == "parameter":
            target = next((copy.value for copy in copies[state.source] if copy.value in updated), None)
            yield {
                "name": state.name,
                "shape": list(state.value.shape),
                **_stored(state.value, program.mesh),
                "updated": target and _stored(target, program.mesh),
            }


def _stored(value: Value, whole: ProcessMesh) -> Facts:
    dist = value.layout
    first = dist.mesh.ranks[0]
    return {
        "dtype": str(value.dtype).removeprefix("torch."),
        "layout": dist.describe() or "whole",
        "held_by": "all" if dist.mesh.ranks == whole.ranks else rank_ranges(dist.mesh.ranks),
        "local_shape": list(value.local_shape(first)),
        "local_bytes": local_bytes(value, first),
    }


def _whole_operands(compiled: Compiled) -> Iterator[Facts]:
    """Ops with no rule, and those for whose sake a split value is gathered along an axis that they then leave idle."""
    without_rule = set(compiled.without_rule)
    for op in compiled.without_rule:
        yield _fallback(op, "it has no sharding rule", _gathered(op))
    for op in compiled.segments[0].program.ops:
        if op.target is not None and op.role is Role.FORWARD and op not in without_rule and (gathered := _gathered(op)):
            axes = " and ".join(dict.fromkeys(axis for axes in gathered.values() for axis in axes))
            yield _fallback(op, f"it does not run split along {axes}", gathered)


def _gathered(op: Op) -> dict[Value, list[str]]:
    """The computed operands that are joined along axes on which `op` repeats its work."""
    found = {}
    for value in op.operands if op.dist else ():
        if value.producer is not None and value.producer.kind == "reshard":
            source = value.producer["value"]
            idle = [axis for axis in source.layout.order if axis not in op.layout.split_axes]
            if idle and source.producer is not None and source.layout.mesh == value.layout.mesh:
                found[value] = idle
    return found


def _fallback(op: Op, reason: str, gathered: dict[Value, list[str]]) -> Facts:
    return {
        "op": str(op["call"]) if "call" in op.args else op.kind,
        "reason": reason,
        "gathered_bytes": sum(largest_shard(v.shape, v.layout) * v.tensor_dtype.itemsize for v in gathered),
        **_place(op),
    }


def parameter_count(facts: Facts) -> int:
    """The elements of the whole model's parameters."""
    return sum(math.prod(row["shape"]) for row in facts["parameters"])

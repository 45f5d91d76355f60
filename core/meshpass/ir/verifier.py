"""Checks that a program is well formed."""

from __future__ import annotations

from meshpass.errors import CompileError
from meshpass.ir.op import Op, Phase, Value
from meshpass.ir.printer import format_op
from meshpass.ir.program import Program, RankProgram
from meshpass.ir.signature import typical_results
from meshpass.layout import equivalent, typical


def verify(program: Program) -> None:
    """Raise `CompileError`, quoting the ops around the fault, unless the program is well formed."""
    phases = {entry.value: entry.phase for entry in program.inputs}
    phases |= {state.value: Phase.BEFORE for state in program.states.values()}
    for value in phases:
        if value.dist and (problem := value.dist.problem(value.shape)):
            raise CompileError(f"{value} cannot lie as {value.dist}: {problem}.")
    ops, rank = program.ops, program.rank if isinstance(program, RankProgram) else None
    for position, op in enumerate(ops):
        if problem := _flow_problem(op, phases) or op_problem(op, rank):
            near = ops[max(position - 2, 0) : position + 2]
            listing = "\n".join(f"{'>' if o is op else ' '} {format_op(o, program.mesh)}" for o in near)
            raise CompileError(f"{op}: {problem}.\n{listing}", op)
        phases |= dict.fromkeys(op.defined, Phase.AFTER if op.kind == "accumulate" else op.phase)
    if isinstance(program, RankProgram):
        _verify_schedule(program)


def op_problem(op: Op, rank: int | None) -> str | None:
    """What is wrong with an op taken alone, in the global program or in that of `rank`."""
    return _type_problem(op) or _layout_problem(op) or (None if rank is None else _rank_problem(op, rank))


def _flow_problem(op: Op, phases: dict[Value, Phase]) -> str | None:
    for value in op.operands:
        if value not in phases:
            return f"it uses {value} before anything defines it"
        if phases[value] > op.phase:
            return f"it runs in phase {op.phase.name} but {value} exists only from phase {phases[value].name}"
        if phases[value] is Phase.MICRO and op.phase is Phase.AFTER:
            return f"it runs after the micro-batches but uses {value}, which is not accumulated over them"
    if any(value in phases or value.producer is not op for value in op.defined):
        return "it defines a value that something else defines too"
    if op.kind == "accumulate" and op.phase is not Phase.MICRO:
        return "only an op of the MICRO phase can accumulate"
    return None


def _type_problem(op: Op) -> str | None:
    declared = [(value.shape, value.dtype) for value in op.results]
    if op.target is not None:
        if op.starts_ragged_size:
            return None
        try:
            inferred = typical_results(op.target, op.args)
        except Exception as error:
            return f"torch rejects its operands ({error})"
        return (
            None
            if inferred == declared or inferred == typical(declared)
            else f"it gives {inferred}, but its results say {declared}"
        )
    if "." in op.kind or op.kind not in op.table.records:
        return "no such kind of op exists"
    pairs: list[tuple[Value, Value]] = []
    if op.kind == "write_state":
        pairs = [(op["state"], op["value"])]
    elif op.kind == "update":
        pairs = list(zip(op["parameters"], op["gradients"], strict=True))
    elif op.kind in ("reshard", "annotate", "accumulate", "alias", "all_reduce", "all_gather", "reduce_scatter"):
        pairs = list(zip(op.operands, op.results, strict=True))
    elif op.kind == "backward":
        forward = op["residuals"].producer
        pairs = [(forward.operands[i], value) for i, value in zip(op["wrt"], op.results, strict=True)]
        pairs += [(a, b) for a, b in zip(forward.results, op["cotangents"], strict=True) if b is not None]
    for first, second in pairs:
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return f"{first} is {first.dtype}{list(first.shape)} but {second} is {second.dtype}{list(second.shape)}"
    return None


def _layout_problem(op: Op) -> str | None:
    if op.dist is None:
        return None
    if (len(op.dist.operands), len(op.dist.results)) != (len(op.operands), len(op.results)):
        return "its dist attribute does not have one layout for each operand and result"
    for value, dist in zip((*op.operands, *op.results), (*op.dist.operands, *op.dist.results), strict=True):
        if problem := dist.problem(value.shape):
            return f"{value} cannot lie as {dist}: {problem}"
        if not op.record.spans_meshes and dist.mesh != op.dist.mesh:
            return f"it runs on {op.dist.mesh} but takes or gives {value} on {dist.mesh}"
    for value, dist in zip(op.results, op.dist.results, strict=True):
        if value.dist != dist:
            return f"it gives {value} as {dist}, but the value says {value.dist}"
    return None


def _rank_problem(op: Op, rank: int) -> str | None:
    if op.kind == "reshard":
        return "a reshard op is left after partitioning"
    if op.dist is None:
        return "it has no dist attribute"
    if rank not in op.dist.mesh:
        return f"rank {rank} is not in its mesh, {op.dist.mesh}"
    for value, needed in zip(op.operands, op.dist.operands, strict=True):
        if not equivalent(value.shape, value.layout, needed):
            return f"it needs {value} as {needed}, but the value lies as {value.dist}"
    return None


def _verify_schedule(program: RankProgram) -> None:
    jobs = program.jobs
    when = {(job.name, job.micro): position for position, job in enumerate(jobs)}
    if len(when) != len(jobs):
        raise CompileError("The schedule runs a job twice on one micro-batch.")
    runs: dict[str, list[int | None]] = {}
    for job in jobs:
        runs.setdefault(job.name, []).append(job.micro)
    every_micro = set(range(program.micro_batches))
    edges: dict[tuple[str, Phase, str, Phase], tuple[Op, Value]] = {}
    for op in program.ops:
        scheduled = set(runs.get(op.job, ()))
        allowed: dict[Phase, list[object]] = {
            Phase.BEFORE: [{None}],
            Phase.MICRO: [every_micro],
            Phase.AFTER: [{None}, every_micro],
        }
        if scheduled not in allowed[op.phase]:
            raise CompileError(
                f"{op} is in phase {op.phase.name} of {program.micro_batches} micro-batches, but the "
                f"schedule runs its job {op.job!r} on {runs.get(op.job, 'none')}."
            )
        for value in op.operands:
            if (source := value.producer) is not None and source.job != op.job:
                edges.setdefault((source.job, source.phase, op.job, op.phase), (op, value))
    for (source_job, source_phase, job_name, phase), (op, value) in edges.items():
        if source_phase is phase is Phase.MICRO:
            pairs = [((source_job, micro), (job_name, micro)) for micro in runs[job_name]]
        else:
            first_use = runs[job_name][-1 if phase is Phase.AFTER else 0]
            pairs = [((source_job, runs[source_job][-1]), (job_name, first_use))]
        if any(when[made] > when[used] for made, used in pairs):
            raise CompileError(f"The schedule runs {op} in job {job_name!r} before {source_job!r} makes {value}.")

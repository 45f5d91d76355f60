"""Working a cheap value of forward out again in a backward graph, so that it need not be kept until then."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from meshpass.codegen.calls import Call, Intrinsic, Var, map_leaves
from meshpass.codegen.compute_regions import Cutter, Run
from meshpass.ir import Op

Step = Call | Run

_CASTS = (torch.ops.aten._to_copy.default, Intrinsic.FLOAT, Intrinsic.CAST)
_RUNS_AHEAD = 5
"""A value is made in one of this many runs up to its first use. Gathers of sharded weights cut a block into several."""


def rematerialize_cheap_values(cutter: Cutter) -> None:
    """Change the cut so that a job makes the pointwise results of another that are kept only for it, where it can.

    It can in a run that reads their operands anyway.
    """
    repeater = _Repeater(cutter.steps, cutter.free)
    cutter.steps = [made for step in cutter.steps for made in repeater.rewrite(step)]


def _calls_of(step: Step) -> list[Call]:
    return step.calls if isinstance(step, Run) else [step]


def _op_of(step: Step) -> Op:
    op = _calls_of(step)[0].op
    assert op is not None
    return op


class _Repeater:
    """`_reads` has the full tensors that each step takes from others, and `_hosted` the values that a run repeats."""

    def __init__(self, steps: list[Step], free: set[Call]) -> None:
        self._free = free
        self._in_runs = {call for step in steps if isinstance(step, Run) for call in step.calls}
        self._reads = {step: self._taken_by(_calls_of(step)) for step in steps if step not in free}
        self._hosted: dict[Step, list[Var]] = defaultdict(list)
        self._twins: dict[str, dict[Var, Var]] = defaultdict(dict)
        kept_for: dict[Var, set[str]] = defaultdict(set)
        for step, variables in self._reads.items():
            for var in variables:
                if var.call in self._in_runs and _op_of(var.call).job != _op_of(step).job:
                    kept_for[var].add(_op_of(step).job)
        runs: dict[str, list[Run]] = defaultdict(list)
        for step, variables in self._reads.items():
            job = _op_of(step).job
            runs[job] += [step] if isinstance(step, Run) else []
            for var in (var for var in variables if kept_for[var] == {job}):
                del kept_for[var]  # This is its first reader.
                nearest = reversed(runs[job][-_RUNS_AHEAD:])
                if host := next((run for run in nearest if self._can_make(var, run, {})), None):
                    self._hosted[host].append(var)

    def _taken_by(self, calls: list[Call]) -> dict[Var, None]:
        made = {var for call in calls for var in call.made}
        return {var: None for call in calls for var in self._whole_tensors(call.read) if var not in made}

    def _whole_tensors(self, variables: Iterable[Var]) -> list[Var]:
        """What the variables are, or are views of. Constants are left out."""
        return [
            whole
            for var in variables
            for whole in (self._whole_tensors(var.call.read) if var.call and var.call in self._free else [var])
        ]

    def _can_make(self, var: Var, run: Run, known: dict[Var, bool]) -> bool:
        call = var.call
        if call is None or call not in self._in_runs or not _is_cheap(call, _op_of(run)):
            return False
        if var not in known:
            sources = self._whole_tensors(call.read)
            known[var] = all(source in self._reads[run] or self._can_make(source, run, known) for source in sources)
        return known[var]

    def rewrite(self, step: Step) -> list[Step]:
        """The step, reading the repeated values, with the new views of those that it needs."""
        if step not in self._reads:
            return [step]
        op, reads, hosted = _op_of(step), self._reads[step], self._hosted.get(step, [])
        copier, twins = _Copier(op, self._free, reads, hosted), self._twins[op.job]
        copier.twins.update({var: twins[var] for var in reads if var in twins})
        for call in _calls_of(step):
            call.substitute(copier.twin)
            copier.kernels.append(call)
        twins.update({var: copier.twin(var) for var in hosted})
        if isinstance(step, Call):
            return [*copier.views, step]
        step.calls = copier.kernels
        return [step]  # A graph takes the views that it needs itself.


def _is_cheap(call: Call, reader: Op) -> bool:
    if call.op is None or call.op.job == reader.job or call.op.phase is not reader.phase:
        return False
    pointwise = call.function in _CASTS or torch.Tag.pointwise in getattr(call.function, "tags", ())
    steady = not any(var.memory.mutated for var in (*call.read, *call.made))
    return pointwise and steady and isinstance(call.outputs, Var)


class _Copier:
    """Copies, for one step, the calls that lead from the tensors that it `reads` to the `wanted` ones."""

    def __init__(self, op: Op, free: set[Call], reads: Collection[Var], wanted: Collection[Var]) -> None:
        self._op, self._free, self._reads, self._wanted = op, free, reads, wanted
        self.twins: dict[Var, Var] = {}
        self.kernels: list[Call] = []
        self.views: list[Call] = []

    def twin(self, var: Var, is_source: bool = False) -> Var:
        """What stands for `var` in the step. `is_source` says that a copied kernel reads it."""
        call = var.call
        if call is None or var in self.twins:
            return self.twins.get(var, var)
        is_view = call in self._free
        if not (is_view or var in self._wanted or (is_source and var not in self._reads)):
            return var
        copy = Call(call.function, call.args, call.kwargs, [], self._op)
        copy.substitute(lambda source: self.twin(source, is_source or not is_view))
        if is_view and copy.read == call.read:
            return var
        twins = {old: Var(old.meta, copy.read[0].memory) if is_view else Var(old.meta) for old in call.made}
        copy = replace(copy, outputs=map_leaves(call.outputs, Var, twins.__getitem__))
        (self.views if is_view else self.kernels).append(copy)
        self._free.update([copy] if is_view else [])
        self.twins |= twins
        return twins[var]

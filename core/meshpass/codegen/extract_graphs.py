"""Putting a call of a compiled graph in the place of each run of pure compute."""

from __future__ import annotations

import math
from collections.abc import Collection
from itertools import takewhile
from typing import Any

import torch

from meshpass.codegen.calls import RESHAPES, Call, Intrinsic, JobOrder, Var, map_leaves
from meshpass.codegen.compute_regions import Cutter, Run, as_line
from meshpass.codegen.graphs import Graphs, Line, Recipe, Ref
from meshpass.codegen.lower_kernels import written_by
from meshpass.codegen.rematerialize import rematerialize_cheap_values
from meshpass.ir import Op, Origin
from meshpass.ops import Meta

aten = torch.ops.aten

_FROM_THE_FIRST_ELEMENT = (*RESHAPES, aten.t.default, aten.transpose.int, aten.permute.default)


def outline(calls: list[Call], order: JobOrder, graphs: Graphs) -> list[Call]:
    """The calls that remain, set-up first and then job after job."""
    calls = [made for call in _without_aliases(calls) for made in _reducing_first(call)]
    cutter = Cutter(calls, order, graphs)
    rematerialize_cheap_values(cutter)
    runs = [step for step in cutter.steps if isinstance(step, Run)]
    plain = [step for step in cutter.steps if isinstance(step, Call) and step not in cutter.free]
    read_plainly = {var for call in plain for var in call.read}
    drafts = {run: _Draft(run, cutter.free, graphs.device) for run in runs}
    in_runs = {call for run in runs for call in run.calls}
    _take_views_at_once([step for step in cutter.steps if isinstance(step, Call) and step in cutter.free], in_runs)
    needed = _with_sources(read_plainly, cutter.free).union(*(draft.inputs for draft in drafts.values()))
    by_kernels = {var for call in calls if call not in in_runs and as_line(call, graphs.device) for var in call.made}
    kept = [call for call in calls if call.op is None]
    for step in cutter.steps:
        if isinstance(step, Run):
            kept += _calls_of(step, drafts[step], needed, by_kernels, graphs)
        elif step not in cutter.free or not needed.isdisjoint(step.made):
            kept.append(step)
    return kept


def _without_aliases(calls: list[Call]) -> list[Call]:
    """Let later calls read the tensor that a kernel changed in place, not a second name for it."""
    same: dict[Var, Var] = {}
    for call in calls:
        call.substitute(lambda var: same.get(var, var))
        for var in call.made:
            changed = [old for old in written_by(call) if old.memory is var.memory and old.meta == var.meta]
            if changed:
                same[var] = changed[0]
    return calls


def _reducing_first(call: Call) -> list[Call]:
    """A sum into a bucket would need its operand written out. It is cheaper to fuse it, and copy its small result."""
    slot = call.kwargs.get("out")
    if slot is None or call.function is not aten.sum.dim_IntList:
        return [call]
    total = Var(Meta.dense(slot.tensor.shape, slot.tensor.dtype))
    kwargs = {name: arg for name, arg in call.kwargs.items() if name != "out"}
    return [
        Call(call.function, call.args, kwargs, total, call.op),
        Call(Intrinsic.COPY_INTO, [slot, total], {}, [], call.op, True),
    ]


def _take_views_at_once(free: list[Call], in_runs: Collection[Call]) -> None:
    """A graph's results have known strides, so outside the graphs one call can stand for a chain of views of one."""
    bases: dict[Var, Var] = {}
    for call in free:
        if call.function in _FROM_THE_FIRST_ELEMENT:
            source, (view,) = call.args[0], call.made
            if base := source if source.call in in_runs else bases.get(source):
                bases[view] = base
                call.function, call.args, call.kwargs = (
                    Intrinsic.AS_STRIDED,
                    [base, view.tensor.shape, view.tensor.stride],
                    {},
                )


def _with_sources(variables: set[Var], free: Collection[Call]) -> set[Var]:
    """The variables, and all that those made by free calls are views of."""
    found, unseen = set(variables), list(variables)
    while unseen:
        call = unseen.pop().call
        for source in call.read if call is not None and call in free else ():
            if source not in found:
                found.add(source)
                unseen.append(source)
    return found


class _Draft:
    """The lines of a run's graph, with those of the free calls that it reads."""

    def __init__(self, run: Run, free: Collection[Call], device: torch.device) -> None:
        self._free, self._device = free, device
        self.inputs: dict[Var, None] = {}
        self.lines: list[Line] = []
        self.refs: dict[Var, Ref] = {}
        for call in run.calls:
            self._add(call)

    def _add(self, call: Call) -> None:
        line = as_line(call, self._device)
        assert line is not None
        kwargs = {name: map_leaves(arg, Var, self._ref) for name, arg in line.kwargs.items()}
        self.lines.append(Line(line.kernel, map_leaves(line.args, Var, self._ref), kwargs))
        number = len(self.lines) - 1
        if isinstance(call.outputs, Var):
            self.refs[call.outputs] = Ref(False, number)
        else:
            self.refs.update({var: Ref(False, number, item) for item, var in enumerate(call.outputs) if var})

    def _ref(self, var: Var) -> Ref:
        if var not in self.refs:
            if var.call is not None and var.call in self._free:
                self._add(var.call)
            else:
                self.refs[var] = Ref(True, len(self.inputs))
                self.inputs[var] = None
        return self.refs[var]


def _calls_of(run: Run, draft: _Draft, needed: set[Var], by_kernels: set[Var], graphs: Graphs) -> list[Call]:
    results: list[Any] = [var for call in run.calls for var in call.made if var in needed]
    if not results:
        return []
    op = _standing_for([call.op for call in run.calls if call.op])
    recipe = Recipe([v.tensor for v in draft.inputs], draft.lines, [(draft.refs[v], v.tensor) for v in results])
    graph = graphs.of(recipe, f"the {op.role.name.lower()} graph {op.origin}".strip())
    fitted = {
        var: Call(Intrinsic.WITH_STRIDES, [var, var.tensor.stride], {}, Var(var.meta, var.memory), op)
        for var in draft.inputs
        if var in by_kernels and not var.is_set_up and math.prod(var.tensor.shape) not in (0, 1)
    }
    # Only the list holds the inputs during the call, so the graph can free each after its last use.
    tensors = [fitted[var].made[0] if var in fitted else var for var in draft.inputs]
    inputs = Call(Intrinsic.LIST, [[*tensors, *recipe.symbols]], {}, Var(), op)
    return [*fitted.values(), inputs, Call(Intrinsic.RUN_GRAPH, [graph, inputs.outputs], {}, results, op)]


def _standing_for(ops: list[Op]) -> Op:
    """The op that a graph is shown as, in the source, in errors and in a profile."""
    op, last = Op("a compiled graph", {}), ops[-1]
    op.job, op.phase, op.role = last.job, last.phase, max(one.role for one in ops)
    levels = zip(*(one.tags["module.calls"] for one in ops if "module.calls" in one.tags), strict=False)
    op.tags["module.calls"] = around = tuple(
        level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)
    )
    op.origin = Origin(around[-1].path if around else "")
    return op

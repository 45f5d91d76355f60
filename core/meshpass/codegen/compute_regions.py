"""Cutting a rank's calls into runs of pure compute, which a code back end can take as graphs.

A run ends at communication, at a random draw, at a kernel that the back end refuses and at the edge of a repeated
block. It does not end at a call that only puts a gradient away: that call waits until the run is over.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import torch

from meshpass.codegen.calls import RESHAPES, Call, Intrinsic, JobOrder, Memory, Var
from meshpass.codegen.graphs import Graphs, Line
from meshpass.codegen.lower_kernels import written_by
from meshpass.ir import Op, Phase
from meshpass.layout.symbolic import SymbolicSize, Symbols, is_unsteady_size, sizes_in
from meshpass.ops.trace import CHECKED_ONLY_ON_REAL_TENSORS

aten = torch.ops.aten

_PUTTING_AWAY = (
    Intrinsic.ACCUMULATE,
    Intrinsic.ACCUMULATE_PRODUCT,
    Intrinsic.ACCUMULATE_ROWS,
    Intrinsic.ADD_ROWS,
    Intrinsic.OUTPUT,
)
_CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_MOST_WAITING = 24
"""Calls that wait for the end of a run keep their operands alive, so a run ends when there are this many."""
_LEAST_BLOCK_OPS = 16
"""A repeated module that calls no other is a block if it has this many ops."""


@dataclass(eq=False)
class Run:
    """Kernel calls that become one graph."""

    calls: list[Call] = field(default_factory=list)


@dataclass
class _Job:
    """A job as far as it has been cut. The `open` calls are those of the last run, and those that wait for it."""

    done: list[Call | Run] = field(default_factory=list)
    run: Run = field(default_factory=Run)
    open: list[Call] = field(default_factory=list)
    put_away: int = 0
    writable: set[Memory] = field(default_factory=set)
    place: Hashable = None
    block: Hashable = None
    symbols: Symbols | None = None

    def end_run(self) -> None:
        members = set(self.run.calls)
        if len(members) > 1:  # One kernel has nothing to fuse with.
            self.open = [call for call in self.open if call not in members]
            self.done.append(self.run)
        self.done += self.open
        self.run, self.open, self.put_away, self.writable, self.symbols = Run(), [], 0, set(), None


class Cutter:
    """Sorts calls into runs, calls that stay as they are, and free calls.

    Attributes:
        steps: the runs and the other calls, job after job.
        free: views and constants. They cost a graph nothing, so each graph repeats those it needs, and its
            inputs and results are full tensors that share no memory.
    """

    def __init__(self, calls: list[Call], order: JobOrder, graphs: Graphs) -> None:
        self._order, self._graphs = order, graphs
        self._unfit = _unfit_memory(calls, graphs.device)
        self._blocks = _blocks_of(dict.fromkeys(call.op for call in calls if call.op))
        self._waited: dict[Var, list[Op]] = defaultdict(list)
        self.free = {call for call in calls if self._is_free(call)}
        jobs: dict[str, _Job] = defaultdict(_Job)
        for call in calls:
            if call.op is not None:
                self._place(call, call.op, jobs[call.op.job])
        for job in jobs.values():
            job.end_run()
        self.steps = [step for job in jobs.values() for step in job.done]

    def _fits(self, call: Call) -> bool:
        line = as_line(call, self._graphs.device)
        if line is None or any(var.memory in self._unfit for var in (*call.read, *call.made)):
            return False
        if any(type(size.hint) is not int for size in sizes_in([call.args, call.kwargs])):
            return False
        if any(map(is_unsteady_size, _sizes_of(call))) or len({size.symbols for size in _sizes_of(call)}) > 1:
            return False
        if call.op is not None and call.op.starts_ragged_size:
            return False
        # A kernel has an effect if it draws numbers, or writes to a tensor that it is given.
        return not call.effect and line.kernel not in CHECKED_ONLY_ON_REAL_TENSORS and self._graphs.takes(line.kernel)

    def _is_free(self, call: Call) -> bool:
        if call.function == Intrinsic.FULL:
            return not call.made[0].memory.mutated and self._fits(call)
        # A view of the batch stays in its job, since later ones may have no micro-batch to read.
        return call.op is not None and _is_view(call) and call.args[0].call is not None and self._fits(call)

    def _place(self, call: Call, op: Op, job: _Job) -> None:
        if call in self.free:
            job.open.append(call)
        elif self._repeats_a_wait(call, op) or (_is_view(call) and call.args[0].call is None):
            job.done.append(call)
        elif _puts_away(call):
            job.open.append(call)
            job.writable.difference_update(var.memory for var in call.read)
            job.put_away += 1
        elif _is_view(call) or _is_common_number(call, op) or not self._fits(call):
            job.end_run()
            job.done.append(call)
        else:
            place, block = None if self._order.single else op.phase, self._blocks.get(op, job.block)
            symbols = next((size.symbols for size in _sizes_of(call)), job.symbols)
            mixes_sizes = job.symbols not in (None, symbols)  # A graph has the batch's sizes, or ragged ones.
            if (place, block) != (job.place, job.block) or job.put_away >= _MOST_WAITING or mixes_sizes:
                job.end_run()
                job.place, job.block = place, block
            job.symbols = symbols
            if all(var.memory in job.writable for var in written_by(call)):
                job.run.calls.append(call)
                job.open.append(call)
                job.writable.update(var.memory for var in call.made)
            else:
                job.end_run()
                job.done.append(call)

    def _repeats_a_wait(self, call: Call, op: Op) -> bool:
        """Whether the call only fetches what an earlier job has waited for."""
        if call.function != Intrinsic.WAIT:
            return False
        earlier = self._waited[call.args[0]]
        earlier.append(op)
        return any(
            other.phase <= op.phase and self._order.finishes_before(other.job, op.job, self._order.repeats(op))
            for other in earlier
        )


def _sizes_of(call: Call) -> list[SymbolicSize]:
    return sizes_in([var.meta for var in (*call.read, *call.made)])


def as_line(call: Call, device: torch.device) -> Line | None:
    """The call as a kernel, if it is one or stands for one."""
    if call.function in RESHAPES:
        # A reshape is safe should a back end lay a tensor out differently, but a write must reach the original.
        return Line(aten.view.default if call.args[0].memory.mutated else aten.reshape.default, call.args, {})
    if not isinstance(call.function, Intrinsic):
        return Line(call.function, call.args, call.kwargs)
    if call.function == Intrinsic.FULL:
        return Line(aten.full.default, [list(call.args[0]), call.args[1]], {"dtype": call.args[2], "device": device})
    if call.function == Intrinsic.COPY:
        return Line(aten.clone.default, call.args, {"memory_format": torch.contiguous_format})
    if call.function in (Intrinsic.FLOAT, Intrinsic.CAST):
        return Line(aten._to_copy.default, call.args[:1], {"dtype": call.made[0].tensor.dtype})
    return None


def _is_view(call: Call) -> bool:
    if isinstance(call.function, Intrinsic) or not call.args or not isinstance(call.args[0], Var) or written_by(call):
        return False
    shares = any(var.memory is call.args[0].memory for var in call.made)
    return shares or call.function.is_view or call.function in RESHAPES


def _is_common_number(call: Call, op: Op) -> bool:
    """Ranks with different graphs must agree to the last bit on such numbers as the norm and the clipping factor."""
    return op.phase is Phase.AFTER and all(var.meta and not var.meta.shape for var in (*call.read, *call.made))


def _puts_away(call: Call) -> bool:
    """Whether the call only writes where nothing reads until the next communication or total."""
    target = call.args[0] if call.function == Intrinsic.COPY_INTO else call.kwargs.get("out")
    return call.function in _PUTTING_AWAY or (isinstance(target, Var) and _is_in_bucket(target))


def _is_in_bucket(var: Var) -> bool:
    if var.call is None or not var.is_set_up:
        return False
    return var.call.function == Intrinsic.BUCKET or any(map(_is_in_bucket, var.call.read))


def _unfit_memory(calls: list[Call], device: torch.device) -> set[Memory]:
    """Empty tensors, and those that a `Meta` may not describe: complex, reshaped in place, or on another device."""
    unfit: set[Memory] = set()
    elsewhere: set[Var] = set()
    for call in calls:
        asked = call.args[0].device if call.function == Intrinsic.CONSTANT else call.kwargs.get("device")
        if asked.type != device.type if asked else call.read and elsewhere.issuperset(call.read):
            elsewhere.update(call.made)
        if not isinstance(call.function, Intrinsic) and torch.Tag.inplace_view in call.function.tags:
            unfit.update(var.memory for var in call.read)
        if call.function is _CPU_ATTENTION and call.args[0].tensor.dtype is torch.float64:
            # torch 2.11 declares the log of the sums float32, and returns it in float64.
            unfit.update(var.memory for var in call.made if var.tensor.dtype is not torch.float64)
        for var in (*call.read, *call.made):
            if var.meta and (var in elsewhere or var.meta.dtype.is_complex or 0 in var.meta.shape):
                unfit.add(var.memory)
    return unfit


def _blocks_of(ops: Iterable[Op]) -> dict[Op, Hashable]:
    """For each captured op, the innermost block that it lies in, or None.

    A block is a call of a module that is more than a layer, beside another call of the same class.
    """
    paths = {op: op.tags["module.calls"] for op in ops if "module.calls" in op.tags}
    sizes = Counter(path[:depth] for path in paths.values() for depth in range(1, len(path) + 1))
    parents = {path[:-1] for path in sizes}
    large = [path for path, size in sizes.items() if path in parents or size >= _LEAST_BLOCK_OPS]
    siblings = Counter((path[:-1], path[-1].kind) for path in large)
    blocks = {path for path in large if siblings[path[:-1], path[-1].kind] > 1}
    return {
        op: next((path[:depth] for depth in range(len(path), 0, -1) if path[:depth] in blocks), None)
        for op, path in paths.items()
    }

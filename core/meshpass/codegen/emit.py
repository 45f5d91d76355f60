"""Writing a rank's calls as straight-line Python."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from meshpass._torch import OpOverload, direct_call, python_binding
from meshpass.codegen.accumulate_in_place import add_in_place
from meshpass.codegen.calls import RESHAPES, SIZED_BY, Call, Intrinsic, JobOrder, Text, Var
from meshpass.codegen.extract_graphs import outline
from meshpass.codegen.graphs import Graph, Graphs
from meshpass.codegen.kernel_passes import run_kernel_passes
from meshpass.codegen.lower import lower
from meshpass.codegen.reuse import IN_PLACE, overwrite_dead_operands
from meshpass.codegen.simplify import simplify
from meshpass.compiler.garbage import collector_paused
from meshpass.errors import CompileError
from meshpass.hooks import Context
from meshpass.ir import Phase, RankProgram
from meshpass.layout.symbolic import SymbolicSize, at, is_ragged_size, sizes_in

_BINDINGS = {
    **dict.fromkeys(("t", "neg", "rsqrt", "sqrt", "exp", "tanh", "sigmoid", "silu", "relu", "clone"), 1),
    **dict.fromkeys(("mm", "bmm", "add", "sub", "mul", "div", "pow", "permute", "unsqueeze", "cat", "reshape"), 2),
    **dict.fromkeys(("addmm", "transpose", "sum", "mean", "select"), 3),
}
"""Ops whose Python binding takes what the schema does, up to this many positional arguments."""
_METHODS = frozenset(IN_PLACE.values())


@dataclass
class Code:
    """Generated code. Running it with a `Runtime` as `rt` does the set-up and defines `JOBS`.

    Each job is a function of the step's shared values, its micro-batch's values and that one's number.

    Attributes:
        names: the kernels and constants that the source refers to.
        calls: the call on each line of a job.
        sizes: the arguments that depend on the batch's sizes. A job finds their values in its inputs, under `sizes`.
    """

    source: str = ""
    names: dict[str, Any] = field(default_factory=dict)
    calls: dict[int, Call] = field(default_factory=dict)
    uses_autograd: bool = False
    sizes: dict[int, Any] = field(default_factory=dict)

    @property
    def graphs(self) -> list[Graph]:
        """The distinct graphs that it calls, if there is a code back end."""
        return [item for item in self.names.values() if isinstance(item, Graph)]


@collector_paused()
def generate(
    program: RankProgram,
    single: bool,
    device: torch.device,
    graphs: Graphs | None = None,
    context: Context | None = None,
) -> Code:
    """The code of a rank's program. `single` says that the whole step has one micro-batch.

    With `graphs`, the compute goes through their code back end. With a `context`, its kernel passes run.
    """
    order = JobOrder(program, single)
    if graphs is None:
        return _Writer(*final_calls(program, order, device, context), order).code
    calls, inputs = _simplified(program, order, device, device, context)
    return _Writer(outline(run_kernel_passes(calls, device, context, "final"), order, graphs), inputs, order).code


def final_calls(
    program: RankProgram,
    order: JobOrder,
    device: torch.device,
    context: Context | None,
    traced_on: torch.device | None = None,
) -> tuple[list[Call], dict[Var, Phase]]:
    """The calls to be written out, and the inputs. An estimate for an absent device is `traced_on` the CPU."""
    calls, inputs = _simplified(program, order, device, traced_on or device, context)
    return run_kernel_passes(overwrite_dead_operands(calls, order), device, context, "final"), inputs


def _simplified(
    program: RankProgram, order: JobOrder, device: torch.device, traced_on: torch.device, context: Context | None
) -> tuple[list[Call], dict[Var, Phase]]:
    calls, inputs = lower(program, order, traced_on)
    return add_in_place(simplify(calls, order, device, context), device), inputs


class _Writer:
    def __init__(self, calls: list[Call], inputs: dict[Var, Phase], order: JobOrder) -> None:
        self.code = Code(uses_autograd=any(call.function == Intrinsic.EAGER_FORWARD for call in calls))
        self._order, self._inputs = order, inputs
        self._lines = ["# Set-up, run once."]
        self._names: dict[Any, str] = {}
        self._sizes: dict[Any, int] = {}
        self._taken: Counter[str] = Counter(n=0)
        self._readers: dict[Var, dict[str, bool]] = defaultdict(dict)
        jobs: dict[str, list[Call]] = defaultdict(list)
        for call in calls:
            for var in call.read:
                job, repeats = (call.op.job, order.repeats(call.op)) if call.op else ("", False)
                self._readers[var][job] = self._readers[var].get(job, False) or repeats
            if call.op is not None:
                jobs[call.op.job].append(call)
        self._lines += [self._statement(call) for call in calls if call.op is None]
        table = []
        for job, members in jobs.items():
            every_run = [call for call in members if call.op and call.op.phase is not Phase.AFTER]
            usual = last = self._function(job, job, members)
            if not order.single and len(every_run) < len(members):
                usual = self._function(f"{job}_early", job, every_run) if every_run else "None"
            table.append(f"    {job!r}: ({usual}, {last}),")
        self._lines += [
            "",
            "",
            "# For each job: any run but the step's last, and that one.",
            "JOBS = {",
            *table,
            "}",
            "",
        ]
        self.code.source = "\n".join(self._lines)

    def _function(self, title: str, job: str, calls: list[Call]) -> str:
        name = self._fresh(f"job_{title}")
        self._lines += ["", "", f"def {name}(shared, frame, micro):"]
        if any(call.takes_sizes and not call.measures for call in calls):
            self._lines.append('    n = (frame or shared)["sizes"]')
        last_read = {var: call for call in calls for var in call.read}
        known: set[Var] = set()
        heading = None
        for call in calls:
            assert call.op is not None
            if heading != (heading := f"    # {call.op.role.name.lower()} {call.op.origin}".rstrip()):
                self._lines.append(heading)
            read = [var for var in dict.fromkeys(call.read) if not var.is_set_up]
            self._lines += [f"    {self._load(var, job)}" for var in read if var not in known]
            known.update(read, call.made)
            self._lines.append(f"    {self._statement(call)}")
            self.code.calls[len(self._lines)] = call
            for var in call.made:
                if self._readers[var].keys() - {job}:
                    self._lines.append(f"    {self._store(var)}[{self._key(var)!r}] = {self._name(var)}")
            done = [var for var in (*read, *call.made) if last_read.get(var, call) is call and self._readers[var]]
            if done:
                self._lines.append(f"    del {', '.join(map(self._name, done))}")
        return name

    def _per_micro(self, var: Var) -> bool:
        if var.call is None:
            return self._inputs[var] is Phase.MICRO
        return var.call.op is not None and self._order.repeats(var.call.op)

    def _store(self, var: Var) -> str:
        return "frame" if self._per_micro(var) else "shared"

    def _key(self, var: Var) -> str:
        return f"input:{var.hint}" if var.call is None else self._name(var)

    def _load(self, var: Var, job: str) -> str:
        """Read what another job made, and let go of it if no run that follows will need it."""
        readers, per_micro = self._readers[var], self._per_micro(var)
        final = (per_micro or not readers[job]) and all(
            self._order.finishes_before(other, job, per_micro) for other in readers if other != job
        )
        access = f".pop({self._key(var)!r})" if final else f"[{self._key(var)!r}]"
        return f"{self._name(var)} = {self._store(var)}{access}"

    def _statement(self, call: Call) -> str:
        args = [self._argument(arg, call) for arg in call.args]
        args += [f"{name}={self._argument(arg, call)}" for name, arg in call.kwargs.items() if name != SIZED_BY]
        function = self._kernel(call.kernel, call) if call.kernel else str(call.function)
        text = f"{args.pop(0) if function.startswith('.') else ''}{function}({', '.join(args)})"
        if not any(self._readers[var] for var in call.made):
            return text
        if isinstance(call.outputs, Var):
            return f"{self._name(call.outputs)} = {text}"
        targets = [self._name(var) if var and self._readers[var] else "_" for var in call.outputs]
        return f"[{', '.join(targets)}] = {text}{'; del _' if '_' in targets else ''}"

    def _kernel(self, kernel: OpOverload, call: Call) -> str:
        if kernel in RESHAPES and not call.args[0].memory.mutated:
            # The same view, but safe should a kernel's real strides differ from its traced ones.
            kernel = torch.ops.aten.reshape.default
        name = kernel.overloadpacket.__name__
        if kernel in _METHODS:
            return f".{name}"
        if kernel.namespace == "aten" and len(call.args) <= _BINDINGS.get(name, -1):
            return self._global(python_binding(name), name)
        return self._global(direct_call(kernel), kernel.__name__.removesuffix(".default"))

    def _argument(self, item: Any, call: Call) -> str:
        if isinstance(item, Var):
            return self._name(item)
        if isinstance(item, Text):
            return item.source
        if isinstance(item, list):
            text = ", ".join(self._argument(entry, call) for entry in item)
            # A tuple of literals is built once, when the code is compiled.
            return f"({text},)" if item and all(type(entry) is int for entry in item) else f"[{text}]"
        if any(map(is_ragged_size, sizes_in(item))):
            return self._measured(item, call)
        if sizes_in(item):
            number = self._sizes.setdefault(item if isinstance(item, SymbolicSize) else id(item), len(self._sizes))
            self.code.sizes[number] = item
            return f"n[{number}]"
        if isinstance(item, torch.dtype | torch.memory_format | torch.layout):
            return self._global(item, str(item).removeprefix("torch."))
        return repr(item) if _is_literal(item) else self._global(item, _title(item))

    def _measured(self, item: Any, call: Call) -> str:
        lengths = {}
        for name, measure in call.measures.items():
            if measure is None:
                raise CompileError(f"{call.op} needs a ragged size that none of its operands has.", call.op)
            var, dim, times = measure
            lengths[name] = f"{self._name(var)}.shape[{dim}]" + f" // {times}" * (times != 1)
        if isinstance(item, SymbolicSize) and repr(item) in lengths:
            return lengths[repr(item)]
        values = ", ".join(f"{name!r}: {length}" for name, length in lengths.items())
        return f"{self._global(at, 'at')}({self._global(item, 'k_ragged')}, {{{values}}})"

    def _global(self, item: Any, title: str) -> str:
        if id(item) not in self._names:
            self._names[id(item)] = name = self._fresh(title)
            self.code.names[name] = item
        return self._names[id(item)]

    def _name(self, var: Var) -> str:
        if var not in self._names:
            self._names[var] = self._fresh(f"v_{var.hint}") if var.hint else f"v{len(self._names)}"
        return self._names[var]

    def _fresh(self, title: str) -> str:
        stem = re.sub(r"\W", "_", title, flags=re.ASCII)
        name = stem
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken[name] = 0
        return name


def _is_literal(item: Any) -> bool:
    if isinstance(item, tuple):
        return type(item) is tuple and all(map(_is_literal, item))
    return math.isfinite(item) if isinstance(item, float) else isinstance(item, int | str | None)


def _title(item: Any) -> str:
    return f"k_{type(item[0] if isinstance(item, tuple) else item).__name__.lower()}"

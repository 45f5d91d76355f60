"""A compiled step, for people to read and for the Engine to run."""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from typing import Any

import torch

from meshpass.codegen import Code, Graphs, generate
from meshpass.codegen.calls import JobOrder
from meshpass.codegen.emit import final_calls
from meshpass.codegen.kernel_passes import KernelProgram
from meshpass.compiler import Compiled, Segment
from meshpass.compiler.partition import groups_of
from meshpass.cost import Cluster, Estimate, estimate
from meshpass.cost.units import size
from meshpass.distributed.consistency import digest
from meshpass.engine.gathers import gathering_ops
from meshpass.errors import StrategyError
from meshpass.hooks.registry import tool
from meshpass.ir import COLLECTIVES, COMMUNICATION, Op, Phase, Program, RankProgram
from meshpass.layout import ProcessMesh
from meshpass.state.optimizer import why_one_step
from meshpass.state.several import members_of


class Plan:
    """One training step, compiled for every rank of a mesh. `print(plan)` summarises it.

    `estimate`, `explain`, `to_dict` and `to_html` price it on the cluster that it was planned for, or on this host.
    If the last micro-batch is shorter than the others, the programs shown are the others'.

    Attributes:
        compiled: the compiler's own account of the step, for tools.
    """

    def __init__(
        self,
        compiled: Compiled,
        device: torch.device,
        graphs: Graphs | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self.compiled, self._device, self._graphs = compiled, device, graphs
        self._optimizer, self._cluster = optimizer, cluster
        self._code: dict[RankProgram, Code] = {}

    @property
    def mesh(self) -> ProcessMesh:
        """The mesh that the step was compiled for."""
        return self.global_program.mesh

    @property
    def global_program(self) -> Program:
        """The whole step, just before it was partitioned."""
        return self.compiled.segments[0].program

    @property
    def without_rule(self) -> list[Op]:
        """The ops that run on full operands because they have no sharding rule."""
        return self.compiled.without_rule

    @property
    def gathering(self) -> list[Op]:
        """The ops for which each rank is sent the samples of all the others."""
        return gathering_ops(self.global_program)

    def program(self, rank: int = 0) -> RankProgram:
        """The IR of a rank. Ranks that run the same ops on the same shapes share one."""
        if rank not in self.mesh:
            raise StrategyError(f"The plan has no rank {rank}.\n  Its mesh is {self.mesh}.")
        return self.compiled.segments[0].rank_program(rank)

    def kernels(self, rank: int = 0) -> KernelProgram:
        """The kernel calls of a rank, after all kernel passes and without a code back end."""
        program = self.program(rank)
        calls, _ = final_calls(program, JobOrder(program, self._is_single), self._device, self.compiled.context)
        return KernelProgram(calls, self._device)

    def source(self, rank: int = 0) -> str:
        """The Python that a rank runs."""
        return self._code_of(self.program(rank)).source

    @cached_property
    def estimate(self) -> Estimate:
        """The step's time and tensor memory, for the whole and for each class of ranks."""
        made = estimate(self.compiled, self._cluster or Cluster.load("host", self._device), self._optimizer)
        if self._graphs is not None:
            made.notes.append("The estimate is of the plain generated code, without what the code back end saves.")
        return made

    def explain(self) -> str:
        """Tables of the parameters' layouts, the collectives, the ops on full operands, memory and time."""
        return str(tool("tables")(self))

    def to_dict(self) -> dict[str, Any]:
        """What `explain` shows, as plain data with a row for every parameter and collective."""
        return dict(tool("facts")(self))

    def to_html(self, title: str = "") -> str:
        """One self-contained page with the tables, the mesh, memory, the timeline and any recorded passes."""
        return str(tool("page")(self, title))

    @property
    def _segments(self) -> list[Segment]:
        return self.compiled.segments

    @property
    def _is_single(self) -> bool:
        return sum(segment.program.micro_batches for segment in self._segments) == 1

    def _code_of(self, program: RankProgram) -> Code:
        if program not in self._code:
            self._code[program] = generate(program, self._is_single, self._device, self._graphs, self.compiled.context)
        return self._code[program]

    @cached_property
    def _digest(self) -> int:
        programs = [(one.ranks, str(one.program), one.program.schedule) for s in self._segments for one in s.classes]
        return digest(programs, *(s.initial for s in self.global_program.states.values() if s.initial is not None))

    @cached_property
    def _crossing_digest(self) -> int:
        """What must be equal on ranks that each compiled for a share of their own: all that passes between them."""
        program, crossing = self.global_program, []
        for one in (one for segment in self._segments for one in segment.classes):
            for op in one.program.find(*COLLECTIVES):
                if set(op["axes"]) & set(program.data_axes):
                    values = [(v.shape[op.kind == "exchange" :], v.dtype, v.dist) for v in op.results]
                    crossing.append((one.ranks, op.kind, op.job, op.phase, op["axes"], values))
        states = [(name, state.value.dist) for name, state in program.states.items() if state.kind != "constant"]
        after = program.downstream([op.result for op in program.find("from_local")])
        shared = [op for op in program.ops if op.target and op.results and op.results[0] in after]
        numbers = [op.args.get("other") for op in shared if len(op.operands) == 1 and not op.layout.split_axes]
        return digest(crossing, numbers, states, list(program.outputs), self.program(0).schedule)

    @cached_property
    def _groups(self) -> set[tuple[int, ...]]:
        return groups_of(one.program for segment in self._segments for one in segment.classes)

    def __str__(self) -> str:
        compiled, program = self.compiled, self.global_program
        runs = " + ".join(f"{s.program.micro_batches} x {s.samples}" for s in self._segments)
        averaged = f", averaged because of {compiled.mixing_op}" if compiled.mixing_op else ""
        parameters = [state.value for state in program.states.values() if state.kind == "parameter"]
        classes = self._segments[0].classes
        rows = [
            ("mesh", f"{self.mesh} on {self._cluster.device if self._cluster else self._device.type}"),
            ("micro-batches", f"{runs} samples{averaged}"),
            (
                "parameters",
                f"{sum(v.numel for v in parameters):,}, of which a rank holds {self._most_held():,} at most",
            ),
            ("passes", ", ".join(compiled.passes) or "none"),
            ("programs", f"{len(classes)} distinct; rank 0's has {len(self.program(0).ops)} ops"),
            *(("communication", line) for line in self._communication() or ["none"]),
            *(("gathered for", f"{op.args.get('call', op.kind)} {op.origin}") for op in self.gathering[:20]),
            *(("no rule", line) for line in self._without_rule()),
            *(("note", line) for line in (*compiled.notes, *self._why_updates_wait())),
        ]
        shown = [label if i == 0 or label != rows[i - 1][0] else "" for i, (label, _) in enumerate(rows)]
        return "\n".join(f"{label:<14} {text}" for label, (_, text) in zip(shown, rows, strict=True))

    def _why_updates_wait(self) -> list[str]:
        """The programs do not depend on this, since a hook may come at any time and on one rank only."""
        updates = (op for one in self._segments[-1].classes for op in one.program.find("update"))
        if self._optimizer is None or not any(op.tags.get("update.early") for op in updates):
            return []
        reasons = filter(None, map(why_one_step, members_of(self._optimizer)))
        return [f"the early updates wait for the end of backward, because {reason}" for reason in reasons]

    def _most_held(self) -> int:
        return max(
            sum(
                torch.Size(state.value.local_shape(one.program.rank)).numel()
                for state in one.program.states.values()
                if state.kind == "parameter"
            )
            for one in self._segments[0].classes
        )

    def _communication(self) -> list[str]:
        """What rank 0 starts in one step, with the bytes of the local tensors on the larger side."""
        counts: Counter[str] = Counter()
        volumes: Counter[str] = Counter()
        for segment in self._segments:
            for op in segment.rank_program(0).find(*COMMUNICATION):
                once = op.phase is not Phase.AFTER or segment is self._segments[-1]
                runs = segment.program.micro_batches if op.phase is Phase.MICRO else int(once)
                label = f"{op.kind} over {' x '.join(op['axes'])}" if op.kind in COLLECTIVES else op.kind
                sides = [[v for v in side if v.dtype] for side in (op.operands, op.results)]
                counts[label] += runs
                volumes[label] += runs * max(
                    sum(torch.Size(v.local_shape(0)).numel() * v.tensor_dtype.itemsize for v in side) for side in sides
                )
        return [f"{count} x {label}, {size(volumes[label])} a step" for label, count in counts.items()]

    def _without_rule(self) -> list[str]:
        lines = Counter(f"{op.args.get('call', op.kind)} {op.origin}" for op in self.without_rule)
        shown = [line if count == 1 else f"{line} ({count} times)" for line, count in lines.items()]
        return shown if len(shown) <= 20 else [*shown[:20], f"and {len(shown) - 20} more in plan.without_rule"]

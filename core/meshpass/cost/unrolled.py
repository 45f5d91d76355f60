"""The calls that one class of ranks makes in a step, numbered in running order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from meshpass.codegen.calls import Call, Intrinsic, JobOrder
from meshpass.codegen.emit import final_calls
from meshpass.hooks import Context
from meshpass.ir import Exchange, Job, Op, Phase, RankProgram
from meshpass.ir.attention import ATTENTION_BACKENDS

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class Run:
    """One run of a job. Its calls take the positions from `start` on, the `AFTER` ones even where they are left out."""

    job: Job
    start: int
    is_last: bool


class Unrolled:
    """One segment of the step. Each call is held once, however many micro-batches run it.

    Attributes:
        entries: the schedule's runs, those of an exchange together.
        start, stop: the positions that the segment takes within the step.
        starts: for the call that starts each communication, the calls that wait for it.
    """

    def __init__(
        self, program: RankProgram, single: bool, ends_step: bool, start: int, device: str, context: Context | None
    ) -> None:
        self.program, self.ends_step, self.start = program, ends_step, start
        with _as_traced_on(device, program):
            self.calls, self.inputs = final_calls(
                program, JobOrder(program, single), torch.device(device), context, traced_on=torch.device("cpu")
            )
        self.jobs: dict[str, list[Call]] = defaultdict(list)
        self._index: dict[Call, int] = {}
        self.starts: dict[Call, list[Call]] = defaultdict(list)
        for call in self.calls:
            if call.op is not None:
                self._index[call] = len(self.jobs[call.op.job])
                self.jobs[call.op.job].append(call)
            if call.function in (Intrinsic.WAIT, Intrinsic.WAIT_AFTER_JOB):
                self.starts[call.args[0].call].append(call)
        self.entries: list[list[Run]] = []
        last = {job.name: job for job in program.jobs}
        runs: dict[str, list[Run]] = defaultdict(list)
        for entry in program.schedule:
            self.entries.append([])
            for job in entry.jobs if isinstance(entry, Exchange) else [entry]:
                runs[job.name].append(run := Run(job, start, ends_step and job is last[job.name]))
                self.entries[-1].append(run)
                start += len(self.jobs[job.name])
        self.stop = start
        self._run_starts = {
            name: np.array([run.start for run in sorted(some, key=lambda run: run.job.micro or 0)])
            for name, some in runs.items()
        }
        self._last_start = {name: np.array([some[-1].start] * ends_step, np.int64) for name, some in runs.items()}

    def positions(self, call: Call) -> Positions:
        """Where a call runs: in each micro-batch, once, or not at all in this segment."""
        assert call.op is not None
        starts = self._last_start if call.op.phase is Phase.AFTER else self._run_starts
        return starts.get(call.op.job, np.zeros(0, np.int64)) + self._index[call]


def unroll(programs: Sequence[RankProgram], device: str, context: Context | None = None) -> list[Unrolled]:
    """The segments of a step, one after another."""
    single = sum(program.micro_batches for program in programs) == 1
    segments: list[Unrolled] = []
    for program in programs:
        segments.append(
            Unrolled(program, single, program is programs[-1], segments[-1].stop if segments else 0, device, context)
        )
    return segments


@contextmanager
def _as_traced_on(device: str, program: RankProgram) -> Iterator[None]:
    """A GPU's attention draws its dropout inside the fused kernel. Traced on a CPU, it would keep every score.

    The CPU's one fused kernel also stands for whichever `sdpa_kernel` has chosen.
    """
    attentions = program.find("aten.scaled_dot_product_attention") if device != "cpu" else []
    fused = [op for op in attentions if op.tags.get(ATTENTION_BACKENDS, ())[:1] != ("MATH",)]
    before: dict[Op, tuple[float, dict[str, Any]]] = {op: (op["dropout_p"], op.tags) for op in fused}
    try:
        for op in before:
            op.set_args(dropout_p=0.0)
            op.tags = {name: tag for name, tag in op.tags.items() if name != ATTENTION_BACKENDS}
        yield
    finally:
        for op, (rate, tags) in before.items():
            op.set_args(dropout_p=rate)
            op.tags = tags

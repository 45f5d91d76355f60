"""A plan as one rank runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

from meshpass._torch import version
from meshpass.capture import Batch
from meshpass.capture.guards import Guards
from meshpass.codegen import Code, Executable, Runtime
from meshpass.codegen.executor import Runner, run_directly
from meshpass.distributed.devices import current
from meshpass.engine.feed import Feed, Inputs
from meshpass.engine.plan import Plan
from meshpass.state.store import Store


class RunningPlan:
    """Holds a rank's generated code, and sets it up again whenever the store's tensors move.

    `guards` say whether it fits this rank's Python state. The first are those of the whole batch's capture.
    """

    def __init__(self, plan: Plan, runtime: Runtime, guards: Sequence[Guards] = ()) -> None:
        self.plan, self._runtime, self.guards = plan, runtime, guards
        self.digest = plan._digest
        rank = runtime.world.rank
        self.feed = Feed(plan._segments, rank, runtime.device, plan.compiled.mixing_op is None)
        self._programs = [segment.rank_program(rank) for segment in plan._segments]
        self._code = [plan._code_of(program) for program in self._programs]
        for program, code in zip(self._programs, self._code, strict=True):
            runtime.admit(program, code)
        self._executables: list[Executable] = []
        self._runner: Runner = run_directly
        self._is_rewritten = False
        self._generation = -1
        states = [state for program in self._programs for state in program.states.values() if state.kind == "constant"]
        self._constants = [s.initial for s in states if s.initial is not None and not s.initial.is_inference()]
        self._stamps: list[tuple[int, int]] = []
        self._copied: list[bool] = []

    def run(self, batch: Batch, local: bool, store: Store) -> dict[str, torch.Tensor]:
        """One step. Returns the program's outputs."""
        runtime = self._runtime
        # A tensor from outside the model, such as a teacher's weight, may have been changed or moved.
        stamps = [(version(tensor), tensor.data_ptr()) for tensor in self._constants]
        moved = [
            new[1] != old[1] or (new != old and copied)
            for new, old, copied in zip(stamps, self._stamps, self._copied, strict=False)
        ]
        if self._generation != store.generation or any(moved):
            self._set_up(store)
            self._copied = [t.device != runtime.device or not t.is_contiguous() for t in self._constants]
        self._stamps = stamps
        try:
            with current(runtime.device):
                self._runner(self._run_segments, self.feed.inputs(batch, local))
        finally:
            outputs = runtime.finish_step()
        return outputs

    def _run_segments(self, inputs: Iterable[Inputs]) -> None:
        self._runtime.first_micro = 0
        for executable, (shared, frames) in zip(self._executables, inputs, strict=True):
            executable.run(shared, frames, ends_step=executable is self._executables[-1])
            self._runtime.first_micro += len(frames)

    def compile_graphs(self) -> None:
        """Run the code back end now, not in the first step. Ranks start at different graphs, to fill a cache faster."""
        world, graphs = self._runtime.world, [graph for code in self._code for graph in code.graphs]
        first = world.rank * len(graphs) // world.size
        for graph in (*graphs[first:], *graphs[:first]):
            graph.compile()

    def release(self) -> None:
        """Let go of the store's tensors."""
        self._executables, self._runner, self._generation = [], run_directly, -1

    def rewrite(self, change: Callable[[Code], Code]) -> None:
        """Run changed copies of the plan's code from now on. They run directly: a replay would skip the changes."""
        self._code, self._is_rewritten = [change(code) for code in self._code], True
        self.release()

    def _set_up(self, store: Store) -> None:
        runtime = self._runtime
        self._executables = []
        self._runner = run_directly if self._is_rewritten else runtime.runner()
        for program, code in zip(self._programs, self._code, strict=True):
            constants = {
                name: state.initial.detach().to(runtime.device).contiguous()
                for name, state in program.states.items()
                if state.kind == "constant" and state.initial is not None
            }
            runtime.states = store.tensors | constants
            self._executables.append(Executable(code, program, runtime))
        runtime.states, self._generation = {}, store.generation

"""A plan as one rank runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from meshpass._torch import version
from meshpass.capture import Batch
from meshpass.capture.guards import Guards
from meshpass.codegen import Code, Executable, Runtime
from meshpass.codegen.executor import Runner, run_directly
from meshpass.compiler import Compiled
from meshpass.distributed.devices import current
from meshpass.engine.detours import Checks
from meshpass.engine.feed import Feed, Inputs
from meshpass.engine.plan import Plan
from meshpass.layout import Shape
from meshpass.layout.symbolic import at
from meshpass.state.store import Store

_REMEMBERED_SHAPES = 16


class RunningPlan:
    """Holds a rank's generated code, and sets it up again whenever the store's tensors move.

    `guards` say whether it fits this rank's Python state. The first are those of the whole batch's capture.
    """

    feed: Feed
    """For the shapes that `take` accepted last."""

    def __init__(self, plan: Plan, runtime: Runtime, guards: Sequence[Guards] = ()) -> None:
        self.plan, self.runtime, self.guards = plan, runtime, guards
        self.digest, self.checks = plan._digest, Checks(plan.compiled, runtime.world.rank)
        rank = runtime.world.rank
        self._feed_for = lru_cache(_REMEMBERED_SHAPES)(partial(_feed_for, plan.compiled, rank, runtime.device))
        self.programs = [segment.rank_program(rank) for segment in plan._segments]
        self._code = [plan._code_of(program) for program in self.programs]
        for program, code in zip(self.programs, self._code, strict=True):
            runtime.admit(program, code)
        self._executables: list[Executable] = []
        self._runner: Runner = run_directly
        self._is_rewritten = False
        self._generation = -1
        states = [state for program in self.programs for state in program.states.values() if state.kind == "constant"]
        self._constants = [s.initial for s in states if s.initial is not None and not s.initial.is_inference()]
        self._stamps: list[tuple[int, int]] = []
        self._copied: list[bool] = []

    @property
    def crossing(self) -> int:
        """A digest of what passes between ranks that compute their shares apart."""
        return self.plan._crossing_digest

    def take(self, shapes: tuple[Shape, ...], fewest: int | None = None) -> bool:
        """Get ready for a batch of these shapes, if the plan holds for it. `fewest` is as in `BatchForm`."""
        if (feed := self._feed_for(shapes, fewest)) is not None:
            self.feed = feed
        return feed is not None

    def run(self, batch: Batch, local: bool, store: Store) -> dict[str, torch.Tensor]:
        """One step. Returns the program's outputs."""
        runtime = self.runtime
        self.set_up_for(store)
        runtime.checks = self.checks if self.checks.names else None
        try:
            with current(runtime.device):
                self._runner(self._run_segments, self.feed.inputs(batch, local))
        finally:
            outputs = runtime.finish_step()
        return outputs

    def set_up_for(self, store: Store) -> list[Executable]:
        """The code of each segment, bound to the store's tensors where they are now."""
        # A tensor from outside the model, such as a teacher's weight, may have been changed or moved.
        stamps = [(version(tensor), tensor.data_ptr()) for tensor in self._constants]
        moved = [
            new[1] != old[1] or (new != old and copied)
            for new, old, copied in zip(stamps, self._stamps, self._copied, strict=False)
        ]
        if self._generation != store.generation or any(moved):
            self._set_up(store)
            self._copied = [t.device != self.runtime.device or not t.is_contiguous() for t in self._constants]
        self._stamps = stamps
        return self._executables

    def with_sizes(self, inputs: Iterable[Inputs]) -> Iterator[Inputs]:
        """Each segment's inputs, with the values of its symbolic sizes among them."""
        for number, (shared, frames) in enumerate(inputs):
            if self._code[number].sizes:
                self._add_sizes(number, shared, frames)
            yield shared, frames

    def _run_segments(self, inputs: Iterable[Inputs]) -> None:
        self.runtime.first_micro = 0
        for executable, (shared, frames) in zip(self._executables, self.with_sizes(inputs), strict=True):
            if not executable.run(shared, frames, ends_step=executable is self._executables[-1]):
                return
            self.runtime.first_micro += len(frames)

    def _add_sizes(self, segment: int, shared: dict[str, Any], frames: list[dict[str, Any]]) -> None:
        sizes = self.feed.sizes
        cuts = sizes.cuts[segment]
        tables = {samples: at(self._code[segment].sizes, sizes.values[samples]) for samples in set(cuts)}
        for inputs, samples in zip((shared, *frames), (cuts[0], *cuts), strict=True):
            inputs["sizes"] = tables[samples]

    def compile_graphs(self) -> None:
        """Run the code back end now, not in the first step. Ranks start at different graphs, to fill a cache faster."""
        world, graphs = self.runtime.world, [graph for code in self._code for graph in code.graphs]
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
        runtime = self.runtime
        self._executables = []
        self._runner = run_directly if self._is_rewritten else runtime.runner()
        for program, code in zip(self.programs, self._code, strict=True):
            constants = {
                name: state.initial.detach().to(runtime.device).contiguous()
                for name, state in program.states.items()
                if state.kind == "constant" and state.initial is not None
            }
            runtime.states = store.tensors | constants
            self._executables.append(Executable(code, program, runtime))
        runtime.states, self._generation = {}, store.generation


def _feed_for(
    compiled: Compiled, rank: int, device: torch.device, shapes: tuple[Shape, ...], fewest: int | None
) -> Feed | None:
    sizes = compiled.form.sizes_for(shapes, rank, fewest)
    return sizes and Feed(compiled, sizes, rank, device)

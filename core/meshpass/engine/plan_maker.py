"""Compiling a rank's plan for a batch: with symbolic sizes where they vary, and where everything in use allows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from meshpass.capture.batch import Batch
from meshpass.codegen import Runtime
from meshpass.codegen.kernel_passes import kernel_passes_of
from meshpass.compiler import Request
from meshpass.compiler.batch_form import MICRO
from meshpass.compiler.garbage import collector_paused
from meshpass.compiler.pass_runner import offered_passes
from meshpass.distributed.consistency import digest
from meshpass.engine.plan import Plan
from meshpass.engine.running import RunningPlan
from meshpass.engine.varying import VaryingDims
from meshpass.hooks import Strategy, chosen_backend
from meshpass.layout import Shape


class PlanMaker:
    """Remembers, for each kind of step, which dims vary.

    Attributes:
        why_static: what last kept varying sizes from being symbolic.
    """

    def __init__(self, runtime: Runtime, compile_plan: Callable[[Request], Plan]) -> None:
        self._runtime, self._compile = runtime, compile_plan
        self._dims: dict[Hashable, VaryingDims] = defaultdict(VaryingDims)
        self.why_static = ""

    def note(self, key: Hashable, shapes: list[tuple[Shape, ...]]) -> None:
        """Steps of this kind have been given batches of these shapes."""
        self._dims[key].note(shapes)

    def make(self, key: Hashable, request: Request, batch: Batch) -> RunningPlan:
        """A plan that has taken the shapes of `batch`. It does not communicate."""
        dims, is_share = self._dims[key], request.fewest is not None and request.caller is None
        holdout = _static_part(request.strategy, self._runtime)
        while not holdout and (shapes := dims.shapes_of(request.batch, request.mesh, is_share)):
            try:
                running = self._running(replace(request, shapes=shapes))
            except Exception as error:  # A fault of the model's shows again with static sizes.
                static = self._static(request, batch)
                self.why_static = f"compiling with symbolic sizes failed ({type(error).__name__}: {error})"[:400]
                dims.close()
                return static
            symbols = running.plan.compiled.form.symbols
            if dims.close("samples" if name.startswith((MICRO, "share")) else name for name in symbols.pinned):
                self.why_static = "the model's Python needs the value of a size, as a loop over it does"
            elif running.take(batch.shapes, request.fewest):
                return running
            else:  # As when a rank would get no sample.
                break
        self.why_static = holdout or self.why_static
        return self._static(request, batch)

    def agreed(
        self, key: Hashable, request: Request, batch: Batch, running: RunningPlan, peers: list[Any]
    ) -> RunningPlan:
        """One rank's kernels may have failed on symbolic sizes. `peers` has `outcome` from all with this batch."""
        self._dims[key].closed.update(*(closed for _, closed, _ in peers))
        self.why_static = self.why_static or max(why for _, _, why in peers)
        is_alike = len({shapes for shapes, _, _ in peers}) == 1
        return running if is_alike or not running.plan.compiled.form.is_symbolic else self._static(request, batch)

    def outcome(self, key: Hashable, running: RunningPlan) -> Any:
        """What `make` has come to on this rank."""
        return repr(running.plan.compiled.form.shapes), self._dims[key].closed, self.why_static

    def _static(self, request: Request, batch: Batch) -> RunningPlan:
        running = self._running(replace(request, batch=request.batch if request.fewest is None else batch))
        running.take(batch.shapes, request.fewest)
        return running

    def _running(self, request: Request) -> RunningPlan:
        running = self._generated(request)
        running.compile_graphs()  # Before any batch is taken, since the back end may add conditions.
        return running

    @collector_paused()
    def _generated(self, request: Request) -> RunningPlan:
        capturer, batch = request.capturer, request.batch
        shared = (
            digest(batch.signature(), request.shapes, capturer.paths.state()),
            request.task,
            request.fewest,
            request.averages,
            request.caller,
        )
        plan = self._runtime.world.once(
            (*shared, tuple(sorted(request.trainable)), repr(request.strategy)), lambda: self._compile(request)
        )
        captures = [capturer.share(theirs) for theirs in plan.compiled.captures]
        if None in captures:
            plan = self._compile(request)
            captures = list(plan.compiled.captures)
        return RunningPlan(plan, self._runtime, [one.guards for one in captures if one])


def _static_part(strategy: Strategy, runtime: Runtime) -> str:
    """What in use reads shapes as ints, if anything does."""
    if not runtime.symbolic_sizes:
        return "the runtime replays one shape"
    parts = [*offered_passes(strategy), *kernel_passes_of(strategy), *strategy.collect("meshpass_reshard_functions")]
    for plugin, part in (*parts, *filter(None, [chosen_backend(strategy)])):
        if not getattr(part, "symbolic_sizes", False):
            return f"{type(part).__name__} of the plugin {plugin!r} does not declare `symbolic_sizes`"
    return ""

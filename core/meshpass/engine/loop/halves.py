"""One run of a program, in the parts between which the script's own code runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from meshpass._torch import foreach_mul
from meshpass.capture import Batch
from meshpass.capture.paths import CHECK
from meshpass.compiler import Compiled
from meshpass.distributed.devices import current
from meshpass.engine.loop.loans import Loans
from meshpass.engine.running import RunningPlan
from meshpass.ir import AFTER_UPDATE, Op, Role
from meshpass.state.store import Copy, Store


class Reduced(NamedTuple):
    """What a program gives its update: this rank's shards, and under loss scaling a factor and an overflow flag."""

    gradients: dict[str, torch.Tensor]
    scale: torch.Tensor | None = None
    skip: torch.Tensor | None = None


class Split:
    """What all runs of a program share.

    Attributes:
        layouts: how the gradient of each parameter lies.
        written: the buffers that this rank's forward writes.
        backward: the jobs before which the program pauses.
        is_linear: scaling the outputs' gradients does no more than scale the parameters'.
        draws: it draws random numbers.
        tensors: the model's tensor for each of `layouts`.
    """

    def __init__(self, compiled: Compiled, store: Store) -> None:
        shards = store.shards
        assert compiled.lent is not None
        program, own = compiled.segments[-1].program, compiled.segments[-1].rank_program(shards.rank)
        self.lent = compiled.lent
        self.layouts = {
            name: Copy(value.name, value.tensor_dtype, shards.plain(value.layout))
            for op in program.find("update")
            for name, value in zip(op["names"], op["parameters"], strict=True)
        }
        self.tensors = [store.subject.tensors[name].tensor for name in self.layouts]
        self.is_plain = all(
            layout.dist is shards.everywhere and layout.dtype is tensor.dtype
            for layout, tensor in zip(self.layouts.values(), self.tensors, strict=True)
        )
        self.draws = any(op.is_random and op.kind != "function" and _can_draw(op) for op in program.ops)
        underflows = any(value.dtype is torch.float16 for op in program.ops for value in op.results)
        gives_gradients = any(op.role is Role.BACKWARD for op in program.find("give"))
        self.is_linear = not (underflows or gives_gradients or program.find("function", "island"))
        buffers = {state.value: name for name, state in own.states.items() if state.kind == "buffer"}
        self.written = [buffers[op["state"]] for op in own.find("write_state") if op["state"] in buffers]
        self.backward = {AFTER_UPDATE, *(op.job for op in own.find("cotangent") if not self.lent.runs_ahead)}
        self.refreshes = any(op.job == AFTER_UPDATE for one in compiled.segments[-1].classes for op in one.program.ops)


def _can_draw(op: Op) -> bool:
    """Attention counts as a random op even without dropout."""
    return bool(op.args.get("dropout_p", op.args.get("dropout", 1)))


class Halves:
    """Keeps what forward has saved for backward.

    Attributes:
        buffers: those that forward wrote, as they were before.
        can_go_on: backward has yet to run.
    """

    def __init__(
        self,
        running: RunningPlan,
        split: Split,
        store: Store,
        number: int,
        reduced: list[Reduced],
        loans: Loans,
        share: float,
    ) -> None:
        self.running, self.split, self._number, self._arriving = running, split, number, reduced
        # The mean over the ranks is cheapest taken at the outputs.
        self._loans, self._before, self._after = loans, *((share, 1.0) if split.is_linear else (1.0, share))
        self.buffers = (
            {name: store.tensors[name].clone() for name in split.written} if split.layouts or split.lent.dropped else {}
        )
        self._executables, self.generation = running.set_up_for(store), store.generation
        self._inputs = running.guards[0].assumptions.inputs
        self._values, self.sizes = self._inputs.values, running.feed.sizes
        last = self._executables[-1]
        self._pause, self._end = last.position_of(split.backward), last.position_of([AFTER_UPDATE])
        self.outputs: dict[str, torch.Tensor] = {}
        self._checks: dict[str, torch.Tensor] = {}
        self._ahead: Reduced | None = None
        self.can_go_on = True

    @contextmanager
    def _running(self, cotangents: Mapping[str, torch.Tensor | None]) -> Iterator[None]:
        runtime = self.running.runtime
        steps, runtime.steps, runtime.cotangents = runtime.steps, self._number, cotangents
        self._arriving.clear()
        try:
            with current(runtime.device):
                yield
        finally:
            runtime.steps, runtime.cotangents, runtime.checks = steps, {}, None
            self.outputs = runtime.finish_step()

    def forward(self, batch: Batch, weights: Mapping[str, float]) -> dict[str, torch.Tensor]:
        """Run up to the pause. Ahead, that is all of backward too, for these gradients of the scalar outputs."""
        lent = self.split.lent
        names = lent.differentiated if lent.runs_ahead else ()
        self.weights = {name: weights.get(name, 1.0) for name in names}
        with self._loans.kept_intact() if lent.runs_ahead else nullcontext():
            self._run_forward(batch)
            if lent.runs_ahead:
                self._ahead = self._taken()
        self._checks = {name: tensor for name, tensor in self.outputs.items() if name.startswith(CHECK)}
        return self.outputs

    def _run_forward(self, batch: Batch) -> None:
        running = self.running
        with self._running({name: torch.tensor(weight * self._before) for name, weight in self.weights.items()}):
            running.runtime.checks, running.runtime.first_micro = running.checks if running.checks.names else None, 0
            inputs = running.with_sizes(running.feed.inputs(batch, True))
            for executable, held in zip(self._executables, inputs, strict=True):
                self._shared, self._frames = held
                is_last = executable is self._executables[-1]
                if not executable.run(self._shared, self._frames, is_last, slice(self._pause if is_last else None)):
                    break
                running.runtime.first_micro += len(self._frames)

    def _taken(self) -> Reduced:
        gradients, scale, skip = self._arriving.pop() if self._arriving else Reduced({})
        taken = self._loans.take(list(gradients.values()))
        if taken and (scale is not None or self._after != 1):
            foreach_mul(taken, self._after if scale is None else scale * self._after)
        return Reduced(dict(zip(gradients, taken, strict=True)), None, None if skip is None else skip.clone())

    def backward(self, cotangents: Mapping[str, torch.Tensor]) -> Reduced:
        """Run on, up to the update. Afterwards `outputs` has the gradients of the inputs."""
        self.can_go_on = False
        if self._inputs.values is not self._values:  # A later forward has been given other Python numbers.
            self._inputs.fill(self._values)
        if self._before != 1:
            cotangents = {name: cotangent * self._before for name, cotangent in cotangents.items()}
        with self._loans.kept_intact():
            with self._running(cotangents):
                self.running.runtime.first_micro = 0
                self._executables[-1].run(self._shared, self._frames, True, slice(self._pause, self._end))
            return self._taken()

    def scaled(self, factor: float) -> Reduced:
        """The gradients of a run that was ahead, for weights that turned out to be `factor` times its own."""
        assert self._ahead is not None
        reduced, self._ahead, self.can_go_on = self._ahead, None, False
        if factor != 1 and reduced.gradients:
            foreach_mul(list(reduced.gradients.values()), factor)
        return reduced

    def used(self, names: list[str]) -> list[str]:
        """Those of the parameters that no island has left out."""
        flags = self.running.checks.to_update(names, self._checks) if self._checks else None
        return names if flags is None else [name for name, flag in zip(names, flags, strict=True) if flag]

    def refresh(self) -> None:
        """After the optimizer's step, bring the weights' other copies up to date. Collective."""
        with self._running({}):
            self._executables[-1].run(dict(self._shared), [], True, slice(self._end, None))

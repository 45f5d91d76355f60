"""Replaying a step from graphs.

A graph repeats its kernels with the arguments that they had when it was recorded. So the step is cut wherever the
host has a say: at the seeding of each random op, at the optimizer, and at each start of and wait for communication.
Those run as they always do, between the graphs, on tensors whose addresses the graphs have fixed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from meshpass.plugin import RankProgram, StrategyError
from meshpass.plugin.kernels import (
    Buffer,
    Code,
    Communicator,
    Intrinsic,
    Runner,
    Runtime,
    Update,
    Work,
    Works,
    WrappedCommunicator,
    is_composite,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
    unowned,
)
from meshpass_cuda.recorder import Recorder

_REMEDY = "Turn cuda_graphs off, or write it with other torch ops."


class _Tape:
    """Graphs and the host's actions, in the order in which they run. Nothing runs while it is recorded."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.entries: list[Callable[[], object]] = []

    def record(self, step: Callable[[], None]) -> None:
        with self._recorder.recording():
            self._recorder.begin()
            try:
                step()
            except BaseException as error:
                with suppress(Exception):  # A broken recording fails to end too, and says less about why.
                    self._recorder.end()
                error.add_note(f"This was while recording a graph, where no op may wait for the device.\n  {_REMEDY}")
                raise
            self.entries.append(self._recorder.end())

    def on_host(self, action: Callable[[], object]) -> None:
        self.entries += [self._recorder.end(), action]
        self._recorder.begin()


class _RecordedCommunicator(WrappedCommunicator):
    """While there is a tape, puts starts and waits on it."""

    tape: _Tape | None = None

    def _start(self, start: Callable[..., Work], *buffers: Buffer) -> Work:
        if (tape := self.tape) is None:
            return start(*(buffer.tensor for buffer in buffers))
        # A tape that owned its tensors would keep the graphs from ever using their memory again.
        tensors, under_way = [unowned(buffer.tensor) for buffer in buffers], list[Work]()
        tape.on_host(lambda: under_way.append(start(*tensors)))
        return Works([], lambda: tape.on_host(lambda: under_way.pop().wait()))


class RecordingRuntime(Runtime):
    """A runtime whose steps can be recorded."""

    world: _RecordedCommunicator
    symbolic_sizes = False

    def __init__(self, world: Communicator, seed: int, update: Update, recorder: Recorder) -> None:
        super().__init__(_RecordedCommunicator(world), seed, partial(self._update, update))
        self.recorder, self.updates = recorder, 0

    def admit(self, program: RankProgram, code: Code) -> None:
        """Refuse ops that run Python of their own in each step, which a replay would leave out."""
        found = [call.op for call in code.calls.values() if call.function == Intrinsic.EAGER_FORWARD]
        found += [op for op in program.find("output") if op["name"].startswith("(check")]
        for op in program.ops:
            if (
                op.target is not None
                and op.target.namespace not in ("aten", "meshpass")
                and not is_composite(op.target)
            ):
                found.append(op)
        if found:
            raise StrategyError(f"cuda_graphs is on, but {found[0]} runs code that a graph cannot repeat.\n  {_REMEDY}")

    def runner(self) -> Runner:
        return Replay(self).run

    def _update(self, update: Update, names: Sequence[str], gradients: Sequence[torch.Tensor], *flags: Any) -> None:
        self.updates += 1
        if self.world.tape is None:
            return update(names, gradients, *flags)
        flags = tuple(None if flag is None else unowned(flag) for flag in flags)
        return self.world.tape.on_host(partial(update, names, [unowned(tensor) for tensor in gradients], *flags))

    def reseed(self, key: int, piece: int, micro: int | None) -> None:
        if self.world.tape is None:
            return super().reseed(key, piece, micro)
        # A graph reads the generator's seed as it is replayed, so its draws are those of an ordinary step.
        return self.world.tape.on_host(
            partial(super().reseed, key, piece, None if micro is None else self.first_micro + micro)
        )


class Replay:
    """One program's steps. Libraries set themselves up in the first, which is ordinary. The second is recorded.

    The pool should be no larger than the largest step needs. But an ordinary step cannot use it, and a large step's
    tensors do not fit the blocks that a small one has left. So before either, the other graphs are dropped, and each
    is recorded again when it is next needed.
    """

    def __init__(self, runtime: RecordingRuntime) -> None:
        self._runtime, self._recorder = runtime, runtime.recorder
        self._size: tuple[bool, int] | None = None
        """Whether it trains, and the elements of its inputs: a guess at the order of steps by their memory."""
        self._tape: _Tape | None = None
        self._inputs: list[torch.Tensor] = []
        self._outputs: dict[str, torch.Tensor] = {}

    def run(self, step: Callable[[Any], None], inputs: Any) -> None:
        """Do what `step(inputs)` does, for tensors in lists and dicts that always have the same shapes."""
        runtime, inputs = self._runtime, list(inputs)
        if self._size is None:
            self._empty_pool()
            updates, elements = runtime.updates, sum(tensor.numel() for tensor in tree_leaves(inputs))
            step(inputs)
            self._size = runtime.updates > updates, elements
            return
        if self._tape is None:
            if all(other._size < self._size for other in self._recorder.replays):
                self._empty_pool()
            self._tape = self._record(step, inputs)
            self._recorder.replays.add(self)
        for place, tensor in zip(self._inputs, tree_leaves(inputs), strict=True):
            place.copy_(tensor)
        runtime.first_micro = 0
        for entry in self._tape.entries:
            entry()
        runtime.outputs = {name: tensor.clone() for name, tensor in self._outputs.items()}

    def _empty_pool(self) -> None:
        if self._recorder.replays:
            self._recorder.synchronize()
        for other in list(self._recorder.replays):
            other._tape, other._inputs, other._outputs = None, [], {}
        self._recorder.replays.clear()
        self._recorder.free_unused()

    def _record(self, step: Callable[[Any], None], inputs: Any) -> _Tape:
        runtime, tape, places = self._runtime, _Tape(self._recorder), list[torch.Tensor]()
        tensors, structure = tree_flatten(inputs)

        def step_in_pool() -> None:
            # They are made first and held to the end, so no kernel of this step has another use for their memory.
            places.extend(tensor.new_empty(tensor.shape) for tensor in tensors)
            step(tree_unflatten(places, structure))

        runtime.world.tape = tape
        try:
            tape.record(step_in_pool)
        finally:
            runtime.world.tape = None
        # Inputs are written just before a replay and outputs read just after, so other steps may have their memory.
        self._inputs = list(map(unowned, places))
        self._outputs = {name: unowned(tensor) for name, tensor in runtime.finish_step().items()}
        return tape

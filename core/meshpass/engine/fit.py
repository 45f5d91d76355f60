"""The training loop."""

from __future__ import annotations

import copy
import math
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed import is_torchelastic_launched

from meshpass.distributed import Communicator
from meshpass.distributed.consistency import Overruled, check_same_call
from meshpass.engine.callbacks import Callback, FitState
from meshpass.engine.data import Batches, Delivery
from meshpass.engine.own_data import warn_of_uneven_data
from meshpass.engine.pace import Pace
from meshpass.engine.plan import Plan
from meshpass.engine.progress import ProgressDisplay
from meshpass.errors import BatchError, CheckpointError, MeshpassError, MeshpassWarning
from meshpass.hooks import BATCH_AXIS
from meshpass.state.checkpoint import Manner
from meshpass.state.several import one_optimizer


@dataclass(frozen=True)
class Schedule:
    """How long to train, and after how many steps to do what; None is at the end of each epoch."""

    epochs: int | None
    steps_per_epoch: int | None
    log_freq: int | None
    valid_freq: int | None
    save_freq: int | None
    max_steps: int | None = None
    save_keep: int | None = None

    def is_over(self, state: FitState) -> bool:
        """Whether there have been enough epochs, or enough steps."""
        return state.epoch >= (self.epochs or math.inf) or state.step >= (self.max_steps or math.inf)

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            if count is not None and (type(count) is not int or count < 1):
                raise MeshpassError(f"{name} is {count!r}.\n  Give a whole number of at least 1.")


@dataclass
class _Cursor:
    """The data is one stream of passes. Without `steps_per_epoch`, an epoch is a pass."""

    passes: int = 0
    in_pass: int = 0
    in_epoch: int = 0


@dataclass(frozen=True)
class Position:
    """Where the last `fit` stood, or that of the checkpoint last loaded, and the folder that it saved to."""

    loop: Any = None
    folder: Any = None
    is_finished: bool = True

    def kept_in(self, folder: Path) -> Any:
        """What `engine.save` writes of it. A finished run's weights, saved elsewhere, are a start for another."""
        return self.loop if not self.is_finished or folder.resolve() == self.folder else None


class Fit:
    """One call of `Engine.fit`. `step` returns its samples and its plan; `save` takes this loop's state."""

    def __init__(
        self,
        state: FitState,
        world: Communicator,
        batches: Batches,
        schedule: Schedule,
        callbacks: Sequence[Callback],
        step: Callable[[Delivery], tuple[int, Plan]],
        evaluate: Callable[[], dict[str, Any]] | None,
        save: Callable[[dict[str, Any], Manner], None] | None,
    ) -> None:
        self._state, self._world, self._batches, self._schedule = state, world, batches, schedule
        self._own, self._callbacks = list(callbacks), list(callbacks)
        self._step, self._evaluate, self._save = step, evaluate, save
        self._position = _Cursor()
        self._unlogged: list[torch.Tensor] = []
        replicas = world.size // state.engine.parts.stepper.in_force.shares.size(BATCH_AXIS)
        listens = any(type(callback).on_log is not Callback.on_log for callback in callbacks)
        self._pace = Pace(world, replicas, any(world.gather_objects(listens)))
        self._terminated = False
        self._stream_states: list[Any] | None = None
        self._saved: dict[str, Any] | None = None
        self._trained_up_to = _Cursor()
        self.is_finished = False
        state.history["loss"] = []

    @property
    def reached(self) -> dict[str, Any]:
        """The loop's state after the last step that was made, however the loop ended."""
        return self.state_dict() | {"position": dict(vars(self._trained_up_to))}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of the loop."""
        return {
            "step": self._state.step,
            "epoch": self._state.epoch,
            "stopped": self._state.stop,
            "position": dict(vars(self._position)),
            "seed": self._batches.stored_seed,
            "data": self._batches.describe(),
            "shuffled": self._batches.is_shuffled,
            "callbacks": [[type(callback).__name__, callback.state_dict()] for callback in self._own],
        }

    def check_resumable(self, saved: dict[str, Any] | None) -> None:
        """Refuse a checkpoint whose position would mean other samples in this data."""
        if saved is not None and saved["data"] != self._batches.describe():
            raise CheckpointError(
                f"The checkpoint has {saved['data']} samples and batch size, not {self._batches.describe()}.\n"
                "  Use the same, or call engine.load and then fit without resume, to start at the data's beginning."
            )
        if saved is not None and saved.get("shuffled", self._batches.is_shuffled) != self._batches.is_shuffled:
            raise CheckpointError(
                f"The checkpoint was made with shuffle={saved['shuffled']}, so its position means other samples here.\n"
                "  Use the same, or call engine.load and then fit without resume, to start at the data's beginning."
            )

    def resume(self, saved: dict[str, Any] | None, steps: int) -> None:
        """Continue from the state that a checkpoint of so many `steps` kept."""
        if saved is None:
            if steps:
                _warn(f"The checkpoint has {steps} steps but no position in the data, so fit starts at its beginning.")
            return
        if saved["stopped"] and saved["epoch"] < (self._schedule.epochs or math.inf):
            _warn(
                f"A callback stopped this run at step {saved['step']}, so resuming it trains nothing.\n"
                "  To train on, call engine.load and then fit without resume."
            )
        self._state.step, self._state.epoch, self._state.stop = saved["step"], saved["epoch"], saved["stopped"]
        self._position = _Cursor(**saved["position"])
        self._trained_up_to = replace(self._position)
        if saved.get("streams"):
            self._batches.resume_stream(saved["streams"])
        remaining = list(saved["callbacks"])
        for callback in self._own:
            if entry := next((entry for entry in remaining if entry[0] == type(callback).__name__), None):
                callback.load_state_dict(entry[1])
                remaining.remove(entry)
        self._saved = self.state_dict()

    def run(self) -> dict[str, list[Any]]:
        """Train, and return the history."""
        state, schedule = self._state, self._schedule
        if state.rank == 0 and schedule.log_freq is not None:
            self._callbacks.append(ProgressDisplay(state.step, self._total_steps()))
        with ExitStack() as stack:
            for callback in self._callbacks:
                stack.callback(callback.on_end, state)
            stack.enter_context(self._noting_termination())
            stream = self._stream()
            stack.callback(stream.close)
            first = state.step
            while not schedule.is_over(state) and not state.stop:
                self._advance(stream)
            self._log()
            if first < state.step == schedule.max_steps and self._position.in_epoch:
                self._validate(True)
            self._checkpoint("blocking")
        self.is_finished = True
        return state.history

    def _advance(self, stream: Generator[Delivery | None]) -> None:
        """Make a step, or end an epoch."""
        try:
            loaded = None if self._position.in_epoch == self._schedule.steps_per_epoch else next(stream)
            while loaded is not None:
                try:
                    self._pace.add(loaded, *self._step(loaded))
                    break
                except Overruled as overruled:
                    if overruled.call == "fit":
                        raise
                    loaded = stream.throw(overruled)
        except Overruled as overruled:  # Another rank was told to stop after the last step.
            vars(self._position).update(vars(self._trained_up_to))
            self._act_on(overruled.rows, is_due=False)
            return
        self._stream_states = None
        self._end_epoch() if loaded is None else self._after_step()
        self._agree(loaded is None)

    def _total_steps(self) -> int | None:
        schedule, limits = self._schedule, [self._schedule.max_steps]
        with suppress(TypeError):
            limits.append((schedule.epochs or 0) * (schedule.steps_per_epoch or len(self._batches)))
        return min(filter(None, limits), default=None)

    def _stream(self) -> Generator[Delivery | None]:
        """The batches, with None where a pass ends an epoch."""
        position = self._position
        while True:
            for loaded in self._batches.read(position.passes, position.in_pass):
                position.in_pass += 1
                try:
                    yield loaded
                except Overruled as overruled:  # Another rank's data has ended.
                    position.in_pass -= 1
                    warn_of_uneven_data(overruled.rows)
                    break
            check_same_call(self._world, "the end of the data")
            if position.in_pass == 0:
                raise BatchError(
                    f"Pass {position.passes + 1} over the data has no samples.\n"
                    "  A generator can be read only once; pass a dataset, or something that starts afresh."
                )
            position.passes, position.in_pass = position.passes + 1, 0
            if self._schedule.steps_per_epoch is None:
                yield None

    def _is_due(self, every: int | None, ends_epoch: bool) -> bool:
        return ends_epoch if every is None else not ends_epoch and self._state.step % every == 0

    def _after_step(self) -> None:
        self._unlogged.append(self._state.engine.logs["loss"])
        self._state.step += 1
        self._position.in_epoch += 1
        self._trained_up_to = replace(self._position)
        for callback in self._callbacks:
            callback.on_step(self._state)
        if self._is_due(self._schedule.log_freq, False):
            self._log()
        self._validate(False)

    def _end_epoch(self) -> None:
        self._log()
        self._validate(True)
        self._state.epoch += 1
        self._position.in_epoch = 0
        self._trained_up_to = replace(self._position)
        for callback in self._callbacks:
            callback.on_epoch_end(self._state)

    def _log(self) -> None:
        """Losses are read in runs, since each read waits for the device."""
        if not self._unlogged:
            return
        engine = self._state.engine
        self._state.history["loss"] += torch.stack(self._unlogged).tolist()
        logs = {name: float(value) for name, value in engine.logs.items() if value.numel() == 1}
        logs["lr"] = float(one_optimizer(engine.optimizer).param_groups[0].get("lr", 0))
        logs |= self._pace.report()
        self._unlogged = []
        for callback in self._callbacks:
            callback.on_log(self._state, logs)

    def _validate(self, ends_epoch: bool) -> None:
        if self._evaluate is not None and self._is_due(self._schedule.valid_freq, ends_epoch):
            started, results = time.monotonic(), self._evaluate()
            self._pace.leave_out(time.monotonic() - started)
            for name, value in results.items():
                self._state.history.setdefault(f"val_{name}", []).append(value)
            for callback in self._callbacks:
                callback.on_evaluate(self._state, results)

    def _agree(self, ends_epoch: bool) -> None:
        """At a step boundary: has any rank been asked to stop?"""
        state, schedule = self._state, self._schedule
        is_due = self._save is not None and self._is_due(schedule.save_freq, ends_epoch)
        goes_on = not schedule.is_over(state) and self._position.in_epoch != schedule.steps_per_epoch
        if goes_on and not (state.stop or self._terminated or is_due) and self._world.streak.skips("fit"):
            # If another rank does stop, this one will have read a batch too many.
            self._stream_states = None if self._save is None else [copy.deepcopy(self._batches.stream_state())]
            return
        rows = check_same_call(self._world, "fit", [state.stop, self._terminated, is_torchelastic_launched()])
        self._act_on(rows, is_due)

    def _act_on(self, rows: list[list[int]], is_due: bool) -> None:
        self._state.stop, terminated = any(row[0] for row in rows), any(row[1] for row in rows)
        if is_due and not terminated:
            self._checkpoint("background")
        if terminated:
            # torchrun kills its ranks soon after it has passed the signal on.
            self._checkpoint("unkillable" if any(row[2] for row in rows) else "blocking")
            raise SystemExit(128 + signal.SIGTERM)

    def _checkpoint(self, manner: Manner) -> None:
        if self._save is not None and (self._saved is None or _progress(self._saved) != _progress(self.state_dict())):
            self._saved = self.state_dict()
            (own,) = self._stream_states or [self._batches.stream_state()]
            self._save(self._saved | {"streams": self._batches.streams(own)}, manner)
        elif manner != "background":
            self._world.errands.finish()
            check_same_call(self._world, "save")

    @contextmanager
    def _noting_termination(self) -> Iterator[None]:
        """Put SIGTERM off until the next step boundary, if there is somewhere to save."""
        if self._save is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)


def _warn(text: str) -> None:
    warnings.warn(text, MeshpassWarning, stacklevel=2)


def _progress(saved: dict[str, Any]) -> tuple[int, int]:
    return saved["step"], saved["epoch"]

"""What `fit` calls as it goes."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from meshpass.errors import MeshpassError, suggest


@dataclass
class FitState:
    """Where a call of `fit` stands.

    Attributes:
        step: the updates made so far, those before a resume included.
        epoch: the epochs finished so far.
        stop: set this on any rank to end training after the present step.
    """

    engine: Any
    rank: int
    step: int = 0
    epoch: int = 0
    stop: bool = False
    history: dict[str, list[Any]] = field(default_factory=dict)


class Callback:
    """Override what you need. Every rank makes every call."""

    def on_step(self, state: FitState) -> None:
        """After each update. Reading the tensors in `state.engine.logs` waits for the device."""

    def on_log(self, state: FitState, logs: Mapping[str, float]) -> None:
        """Every `log_freq` steps, with the last step's numbers, `lr`, the rates a second, `mfu` and `peak_memory`."""

    def on_evaluate(self, state: FitState, results: Mapping[str, Any]) -> None:
        """After each evaluation of `valid_data`."""

    def on_epoch_end(self, state: FitState) -> None:
        """After each epoch."""

    def on_end(self, state: FitState) -> None:
        """When `fit` ends, for whatever reason."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep of the callback."""
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave. By default each entry is an attribute."""
        vars(self).update(saved)


class _Monitor(Callback):
    def __init__(self, monitor: str, mode: Literal["min", "max"], min_delta: float) -> None:
        self.monitor, self.mode, self.min_delta = monitor, mode, min_delta
        self.best = math.inf if mode == "min" else -math.inf

    def _has_improved(self, results: Mapping[str, Any]) -> bool:
        name = self.monitor if self.monitor in results else self.monitor.removeprefix("val_")
        if name not in results:
            raise MeshpassError(f"Evaluation reports no {self.monitor!r}.\n  {suggest(self.monitor, results)}")
        value = float(results[name])
        improved = value < self.best - self.min_delta if self.mode == "min" else value > self.best + self.min_delta
        self.best = value if improved else self.best
        return improved


class EarlyStopping(_Monitor):
    """Stops when `patience` evaluations in a row have not improved `monitor` by more than `min_delta`."""

    def __init__(
        self, monitor: str = "loss", patience: int = 3, mode: Literal["min", "max"] = "min", min_delta: float = 0.0
    ) -> None:
        if mode not in ("min", "max") or patience < 1:
            raise MeshpassError(f"mode is {mode!r} and patience {patience}.\n  Use 'min' or 'max', and at least 1.")
        super().__init__(monitor, mode, min_delta)
        self.patience, self.waited = patience, 0

    def on_evaluate(self, state: FitState, results: Mapping[str, Any]) -> None:
        self.waited = 0 if self._has_improved(results) else self.waited + 1
        state.stop |= self.waited >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}


class SaveBest(_Monitor):
    """Saves a checkpoint to `folder` whenever `monitor` improves. Its `extra` has the step and that value.

    Example:
        >>> engine.fit(data, 32, valid_data=valid, callbacks=[auto.SaveBest("best", "accuracy", "max")])
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        monitor: str = "loss",
        mode: Literal["min", "max"] = "min",
        *,
        trainable_only: bool = False,
    ) -> None:
        if mode not in ("min", "max"):
            raise MeshpassError(f"mode is {mode!r}.\n  Use 'min' or 'max'.")
        super().__init__(monitor, mode, 0.0)
        self.folder, self.trainable_only = folder, trainable_only

    def on_evaluate(self, state: FitState, results: Mapping[str, Any]) -> None:
        if self._has_improved(results):
            extra = {"step": state.step, self.monitor: self.best}
            state.engine.save(self.folder, extra, trainable_only=self.trainable_only, wait=False)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

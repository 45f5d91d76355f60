"""Callbacks that record a run's numbers, on rank 0: the logged ones as `train/NAME`, the evaluated as `valid/NAME`."""

from __future__ import annotations

import csv
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from meshpass.engine.callbacks import Callback, FitState
from meshpass.errors import MeshpassError


class _Logger(Callback, ABC):
    @abstractmethod
    def _write(self, step: int, numbers: dict[str, float]) -> None: ...

    def _record(self, state: FitState, group: str, entries: Mapping[str, Any]) -> None:
        if state.rank == 0:
            self._write(state.step, {f"{group}/{name}": n for name, n in entries.items() if isinstance(n, int | float)})

    def on_log(self, state: FitState, logs: Mapping[str, float]) -> None:
        self._record(state, "train", logs)

    def on_evaluate(self, state: FitState, results: Mapping[str, Any]) -> None:
        self._record(state, "valid", results)


def _library(module: str, callback: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise MeshpassError(f"The {callback} callback needs {package}.\n  Run `pip install {package}`.") from None


class TensorBoard(_Logger):
    """Writes event files to `log_dir`."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        self._library, self._log_dir = _library("torch.utils.tensorboard.writer", "TensorBoard", "tensorboard"), log_dir
        self._writer: Any = None

    def _write(self, step: int, numbers: dict[str, float]) -> None:
        self._writer = self._writer or self._library.SummaryWriter(os.fspath(self._log_dir))
        for name, number in numbers.items():
            self._writer.add_scalar(name, number, step)

    def on_end(self, state: FitState) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None


class CSVLogger(_Logger):
    """Appends the columns `step`, `name` and `value` to a file, a row for each number."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)

    def _write(self, step: int, numbers: dict[str, float]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", newline="", encoding="utf-8") as file:
            header = [] if file.tell() else [("step", "name", "value")]
            csv.writer(file).writerows([*header, *((step, *entry) for entry in numbers.items())])


class WandB(_Logger):
    """Logs to the open Weights & Biases run, or starts one with `wandb.init(**settings)`, which a resume continues.

    Example:
        >>> engine.fit(data, 32, callbacks=[auto.WandB(project="pretraining", mode="offline")])
    """

    def __init__(self, **settings: Any) -> None:
        self._library, self._settings = _library("wandb", "WandB", "wandb"), settings
        self._started: Any = None
        self.run_id: str | None = None

    def _write(self, step: int, numbers: dict[str, float]) -> None:
        if self._library.run is None:
            resumed = {"id": self.run_id, "resume": "allow"} if self.run_id else {}
            self._started = self._library.init(**resumed | self._settings)
            self.run_id = self._started.id
        self._library.run.log(numbers, step=step)

    def on_end(self, state: FitState) -> None:
        if self._started is not None:
            self._started.finish()
            self._started = None

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

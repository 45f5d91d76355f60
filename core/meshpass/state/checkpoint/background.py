"""Finishing a save without the ranks' own threads, which have gone back to training."""

from __future__ import annotations

import os
import pickle
import shutil
import signal
import threading
import time
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from meshpass._torch import store_in_memory
from meshpass.distributed import Communicator
from meshpass.errors import CheckpointError
from meshpass.state.checkpoint.commit import NOT_FINITE
from meshpass.state.checkpoint.folder import is_under_way

_LONGEST_PAUSE = 0.5


class Saving:
    """A save that may still be under way."""

    def __init__(self, world: Communicator, name: str) -> None:
        self._errands, self._name, self._outcome = world.errands, name, Future[None]()

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._outcome.done()

    def result(self, timeout: float | None = None) -> None:
        """Wait until the checkpoint is whole, or raise `CheckpointError`. Any rank may call this, also alone."""
        if (error := self._outcome.exception(timeout)) is not None:
            self._errands.note_raised(self._name)
            raise error
        self._errands.warn()

    def settle(self, action: Callable[[], list[str]]) -> None:
        """Run what is left of the save, which returns warnings."""
        try:
            for notice in action():
                self._errands.notify(notice)
            self._outcome.set_result(None)
        except CheckpointError as error:
            self._errands.fail(self._name, error)
            self._outcome.set_exception(error)


class Meeting:
    """The ranks meet in the data folder: a file's name says that it is whole, and the marker's end that all are.

    A rank that fails gives its reason in the job's store, since the disk may be full.
    """

    def __init__(self, world: Communicator, data: Path, timeout: float) -> None:
        self._rank, self._data, self._timeout = world.rank, data, timeout
        self._notes: Any = world.notes
        self._is_hopeless = world.errands.is_hopeless
        self._key = f"failed/{data.name}"

    def attend(self, write: Callable[[], None], files: Collection[str], commit: Callable[[], list[str]]) -> list[str]:
        """Write, and return once rank 0 has seen all the files and has committed them."""
        try:
            write()
            if self._rank:
                places = self._data, self._data.parent / NOT_FINITE / self._data.name
                self._wait(lambda: "rank 0's commit" if any(map(is_under_way, places)) else None, 2 * self._timeout)
                if not any(map(Path.is_dir, places)):
                    raise CheckpointError(f"Another rank has given up {self._data}.\n  See its log.")
                self._raise_failure()
                return []
            self._wait(lambda: self._first_missing(files), self._timeout)
        except Exception as error:
            failure = self._reported(error)
            if self._rank == 0 or not self._has_written(files):
                for _ in range(3):  # Another rank may create its file during one try, and rename it during the next.
                    shutil.rmtree(self._data, ignore_errors=True)
            raise failure from None
        try:
            return commit()
        except Exception as error:
            raise self._reported(error) from None

    def _has_written(self, files: Collection[str]) -> bool:
        """If so, rank 0 may be committing."""
        own = [name for name in files if name.endswith(f"-{self._rank:05}.safetensors")]
        return all((self._data.parent / name).exists() for name in own)

    def _first_missing(self, files: Collection[str]) -> str | None:
        present = set(os.listdir(self._data))
        return next((name for name in files if name.partition("/")[2] not in present), None)

    def _wait(self, awaited: Callable[[], str | None], timeout: float) -> None:
        deadline, pause = time.monotonic() + timeout, 0.002
        while (what := awaited()) is not None:
            self._raise_failure()
            if time.monotonic() > deadline or self._is_hopeless.is_set():
                raise CheckpointError(
                    f"Rank {self._rank} waited in vain for {what}.\n  An earlier checkpoint there is intact."
                )
            self._is_hopeless.wait(pause := min(pause * 1.3, _LONGEST_PAUSE))

    def _raise_failure(self) -> None:
        with suppress(RuntimeError):  # The store's host may have finished.
            if self._notes.check([self._key]):
                raise CheckpointError(self._notes.get(self._key).decode())

    def _reported(self, error: Exception) -> CheckpointError:
        """The first rank's reason."""
        cause = error if isinstance(error, CheckpointError) else repr(error)
        text = f"The save to {self._data.parent} failed in the background, on rank {self._rank}: {cause}"
        with suppress(RuntimeError):
            text = self._notes.compare_set(self._key, "", text).decode()
        return CheckpointError(text)

    def outliving_this_process(self, action: Callable[[], list[str]]) -> list[str]:
        """Run `action` in a fork that has a session of its own, so that killing the rank does not end it."""
        reading, answering = os.pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of forking beside threads.
            child = os.fork()
        if child == 0:
            try:
                os.setsid()
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                torch.set_num_threads(1)  # The pool's threads are not in the fork.
                self._notes, self._is_hopeless = store_in_memory(), threading.Event()
                try:
                    outcome: Any = action()
                except CheckpointError as error:
                    outcome = error
                os.write(answering, pickle.dumps(outcome))
            finally:
                os._exit(0)
        os.close(answering)
        with open(reading, "rb") as pipe:
            answer = pipe.read()
        os.waitpid(child, 0)
        outcome = pickle.loads(answer) if answer else CheckpointError(f"The process that wrote {self._data} died.")
        if isinstance(outcome, CheckpointError):
            raise outcome
        return list(outcome)

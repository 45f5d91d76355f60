"""Knowing which operation a rank is waiting in, so that a stall can be explained."""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from meshpass.distributed.communicator import Ranks, Works
from meshpass.distributed.faults import WAITED_IN, has_one_finished, note_waiting, some_ranks, stall_error
from meshpass.errors import RankError

VOTE = "the all_reduce that begins a step"
_LONGEST_NAP = 1.0


class Operation(NamedTuple):
    """A collective, or a batch of sends and receives."""

    kind: str
    ranks: Ranks
    nbytes: int | None = None

    def __str__(self) -> str:
        size = "" if self.nbytes is None else f" of {self.nbytes:,} bytes"
        return f"{self.kind}{size} with {some_ranks(self.ranks)}"


class Watch:
    """A thread that tells the job's store of a long wait, well before any rank gives up and asks who is missing.

    A host does not wait for NCCL, so `new_event` marks the device's stream behind each wait. A stalled device
    cannot be interrupted: the thread then prints the cause, and NCCL's watchdog ends the process.
    """

    def __init__(self, notes: Any, rank: int, size: int, timeout: float, new_event: Callable[[], Any] | None) -> None:
        self._notes, self._rank, self._size, self._timeout, self._new_event = notes, rank, size, timeout, new_event
        self._on_host: tuple[Operation] | None = None
        self._on_device: deque[tuple[Operation, Any]] = deque()
        self.verdict: RankError | None = None
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="meshpass watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """End the thread."""
        self._is_closed.set()
        self._thread.join(_LONGEST_NAP)

    def wait(self, operation: Operation, action: Callable[[], Any]) -> Any:
        """Run `action`, which blocks in `operation`."""
        outer = self._on_host
        self._on_host = outer or (operation,)  # A new object for each wait, so that two alike are not taken for one.
        try:
            return action()
        except RuntimeError as error:
            vars(error)[WAITED_IN] = str(operation)
            raise
        finally:
            self._on_host = outer

    def follow_on_device(self, operation: Operation) -> None:
        """The current stream now waits in `operation`."""
        if self._new_event is not None:
            self._on_device.append((operation, self._new_event()))

    def _oldest(self) -> Any:
        while self._on_device and self._on_device[0][1].query():
            self._on_device.popleft()
        return self._on_device[0] if self._on_device else self._on_host

    def _run(self) -> None:
        awaited, since, is_noted = None, 0.0, False
        while not self._is_closed.wait(min(_LONGEST_NAP, self._timeout / 8)):
            with suppress(RuntimeError):  # The store or the device is gone, and the script's thread will say so.
                if (oldest := self._oldest()) is not awaited:
                    if is_noted and self.verdict is None:
                        note_waiting(self._notes, self._rank, None)
                    awaited, since, is_noted = oldest, time.monotonic(), False
                if awaited is None or self.verdict is not None:
                    continue
                seconds, operation = time.monotonic() - since, awaited[0]
                if seconds > self._timeout / 2 and not is_noted:
                    note_waiting(self._notes, self._rank, str(operation))
                    is_noted = True
                # gloo raises by itself at the timeout, and when a peer exits.
                if self._new_event is not None and self._is_in_vain(operation, seconds):
                    self.verdict = stall_error(self._notes, self._rank, self._size, self._timeout, str(operation))
                    print(f"RankError: {self.verdict}", file=sys.stderr, flush=True)

    def _is_in_vain(self, operation: Operation, seconds: float) -> bool:
        may_have_left = operation.kind == VOTE and seconds > 2 * _LONGEST_NAP
        return seconds > self._timeout or (may_have_left and has_one_finished(self._notes))


class Watched(Works):
    """The works of one operation."""

    def __init__(
        self, watch: Watch | None, operation: Operation, works: Iterable[Any], then: Callable[[], object] | None = None
    ) -> None:
        super().__init__(works, then)
        self._watch, self._operation = watch, operation

    def wait(self) -> None:
        watch, self._watch = self._watch, None
        if watch is None:
            return super().wait()
        watch.wait(self._operation, super().wait)
        return watch.follow_on_device(self._operation)

"""Work that goes on beside the steps, such as writing a checkpoint."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable

from meshpass.errors import MeshpassError, MeshpassWarning


class Errands:
    """One rank's threads. The interpreter waits for them before it exits.

    Attributes:
        failures: by the errand's name, the errors that have yet to be raised.
        is_hopeless: set once another rank is lost, so that no errand goes on waiting for it.
    """

    def __init__(self) -> None:
        self.failures: dict[str, MeshpassError] = {}
        self.is_hopeless = threading.Event()
        self._threads: list[threading.Thread] = []
        self._notices: list[str] = []
        self._raised: set[str] = set()
        self._lock = threading.Lock()

    def start(self, action: Callable[[], None]) -> threading.Thread:
        """Run `action`, which must not communicate, and reports through `fail` and `notify`."""
        self._threads.append(thread := threading.Thread(target=action, name="meshpass errand", daemon=False))
        thread.start()
        return thread

    def fail(self, name: str, error: MeshpassError) -> None:
        """Have the next call raise `error` on every rank, unless another rank's copy of it has been raised."""
        with self._lock:
            if name not in self._raised:
                self.failures = self.failures | {name: error}

    def note_raised(self, name: str) -> None:
        """The script has seen that failure."""
        with self._lock:
            self._raised.add(name)
            self.failures = {other: error for other, error in self.failures.items() if other != name}

    def notify(self, text: str) -> None:
        """Have the script's own thread give this warning."""
        self._notices.append(text)

    def warn(self) -> None:
        """Give the warnings that have come up."""
        while self._notices:
            warnings.warn(self._notices.pop(0), MeshpassWarning, stacklevel=2)

    def finish(self) -> None:
        """Wait for all of them."""
        while self._threads:
            self._threads[0].join()
            del self._threads[0]
        self.warn()

    def raise_unseen(self) -> None:
        """At the end of a job, there is no next call to raise a failure."""
        for name, error in self.failures.items():
            self.note_raised(name)
            raise error

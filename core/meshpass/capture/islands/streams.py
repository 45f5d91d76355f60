"""The random numbers of islands: the user's own streams where the ranks agree on them, and keyed ones otherwise."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from meshpass.capture.guards.generators import global_generators, seed_all, set_state, state_of, unmoved

_current: ContextVar[Streams | None] = ContextVar("streams", default=None)


class Streams:
    """The generators as one step finds them. They move on only if the step counts."""

    def __init__(self, device: torch.device, own: Sequence[Any]) -> None:
        self._globals, self._own = global_generators(device), own
        self._states, self._own_states = list(map(state_of, self._globals)), list(map(state_of, own))
        self._are_shared = self._is_kept = False

    def states(self) -> list[list[int]]:
        """Checksums of the global generators, and of the model's own."""
        return [[_checksum(state) for state in states] for states in (self._states, self._own_states)]

    def keep(self) -> None:
        """The step counts."""
        self._is_kept = True

    @contextmanager
    def in_use(self, are_shared: bool) -> Iterator[None]:
        """Run the step inside."""
        self._are_shared, token = are_shared, _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            if not self._is_kept:
                list(map(set_state, self._own, self._own_states))
            elif are_shared:
                list(map(set_state, self._globals, self._states))


@contextmanager
def drawing() -> Iterator[None]:
    """Run an island inside. The runtime has just keyed the device's generator for it."""
    if (streams := _current.get()) is None:  # The run does not count, as in a profile.
        with unmoved(global_generators(torch.device("cpu"))):
            yield
        return
    generators = streams._globals
    with unmoved(generators):
        if streams._are_shared:
            list(map(set_state, generators, streams._states))
        else:
            seed_all(generators[-1].initial_seed())
        yield
        if streams._are_shared:
            streams._states = list(map(state_of, generators))


def _checksum(state: Any) -> int:
    return zlib.crc32(state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state, 2))

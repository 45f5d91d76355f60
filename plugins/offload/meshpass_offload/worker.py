"""The thread on which early updates run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property

import torch

_MOST_UNDER_WAY = 2
"""Each holds its gradients, so a backward that is further ahead waits."""


class Worker:
    """Runs one update after another."""

    def __init__(self) -> None:
        self._under_way: deque[Future[None]] = deque()

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        thread = ThreadPoolExecutor(1, "meshpass-offload")
        # A kernel's last bits can depend on how many threads share it, and replicas must not drift apart.
        thread.submit(torch.set_num_threads, torch.get_num_threads()).result()
        return thread

    def start(self, update: Callable[[], None]) -> None:
        """Have it run after those before it."""
        while len(self._under_way) >= _MOST_UNDER_WAY:
            self._under_way[0].result()
            self._under_way.popleft()
        self._under_way.append(self._thread.submit(_without_autograd, update))

    def wait(self) -> None:
        """Return when all are over, even if one has failed, and raise the first failure."""
        if self._under_way:
            wait(self._under_way)
            finished, self._under_way = self._under_way, deque()
            for one in finished:
                one.result()


def _without_autograd(update: Callable[[], None]) -> None:
    with torch.no_grad():
        update()

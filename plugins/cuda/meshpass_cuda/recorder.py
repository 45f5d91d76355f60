"""Recording a GPU's kernels as graphs."""

from __future__ import annotations

import gc
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch


class Recorder(ABC):
    """Kernels launched between `begin` and `end` do not run, but are recorded with the addresses that they use.

    All graphs share one memory pool, which is safe because none leaves a value in it between steps.

    Attributes:
        replays: those that have graphs in the pool, of every Engine on the device.
    """

    def __init__(self) -> None:
        self.replays: weakref.WeakSet[Any] = weakref.WeakSet()

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the graphs that are running."""

    @abstractmethod
    def free_unused(self) -> None:
        """Give back cached memory, and the pool if it has no graphs left."""

    @abstractmethod
    def recording(self) -> AbstractContextManager[None]:
        """The scope of one step's graphs."""

    @abstractmethod
    def begin(self) -> None:
        """Start a graph."""

    @abstractmethod
    def end(self) -> Callable[[], object]:
        """What replays the graph. While that lives, so does the memory that the graph allocated, freed or not."""


class CudaRecorder(Recorder):
    """Records on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._live: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._pool: Any = None

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def free_unused(self) -> None:
        torch.cuda.empty_cache()

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.synchronize()
        self.free_unused()  # The pool cannot borrow what ordinary steps have left cached.
        collects = gc.isenabled()
        gc.disable()  # Freeing an old graph would break the one being recorded.
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            if collects:
                gc.enable()
        # Beginning a graph writes the generator's seed on our stream, and a replay writes it on another.
        self.synchronize()

    def begin(self) -> None:
        if not self._live:  # A pool ends with its last graph.
            self._pool = torch.cuda.graph_pool_handle()
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog and a DataLoader's pinning thread go on calling CUDA meanwhile.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def end(self) -> Callable[[], object]:
        graph = vars(self).pop("_graph")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            graph.capture_end()
        self._live.add(graph)
        is_empty = any("Graph is empty" in str(warning.message) for warning in caught)
        return (lambda: graph) if is_empty else graph.replay


@cache
def recorder_on(device: torch.device) -> Recorder | None:
    """What records the device's kernels, if anything can."""
    return CudaRecorder(device) if device.type == "cuda" else None

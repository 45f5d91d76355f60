"""Where a rank keeps its state, on a CPU and beside a GPU."""

from __future__ import annotations

import ctypes
import platform
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from meshpass.plugin import MeshpassWarning, StateHome, StrategyError
from meshpass.plugin.kernels import without_subclasses
from meshpass_offload.arena import Arena, Bytes
from meshpass_offload.folder import StateFile
from meshpass_offload.gpu import Gpu
from meshpass_offload.section import OffloadSection
from meshpass_offload.worker import Worker

_TRIM_AFTER = 2**25


class _Home(StateHome):
    def __init__(self, options: OffloadSection) -> None:
        self._options, self._worker = options, Worker()
        self._file = None if (folder := options.folder) is None else Arena(StateFile(folder).extend)
        self._has_warned = False

    def part_bytes(self, total: int) -> int:
        return self._options.part_bytes(total)

    def start(self, update: Callable[[], None]) -> None:
        self._worker.start(update)

    def wait(self) -> None:
        self._worker.wait()

    def _filled(self, arena: Arena, tensor: torch.Tensor) -> Bytes | None:
        """A block with the tensor's values. This may be in the middle of an update, which must not fail."""
        try:
            block = arena.block(tensor.nbytes)
        except StrategyError as error:
            if not self._has_warned:
                self._has_warned = True
                text = f"Some of the optimizer's state is not offloaded, since it is larger than foreseen. {error}"
                warnings.warn(text, MeshpassWarning, stacklevel=2)
            return None
        _like(tensor, torch.from_numpy(block)).copy_(tensor)
        return block


class CpuHome(_Home):
    """The kernels work straight on the mapped file, whose pages the system writes out when memory is short."""

    def __init__(self, options: OffloadSection) -> None:
        super().__init__(options)
        self.is_apart, self._moved = self._file is not None, 0

    def reserve(self, entries: Sequence[int], masters: Sequence[int]) -> None:
        if self._file is not None:
            self._file.reserve([*entries, *masters])

    def holds(self, tensor: torch.Tensor) -> bool:
        return self._file is None or self._file.holds(tensor.data_ptr())

    def take(self, tensor: torch.Tensor, is_master: bool) -> torch.Tensor:
        if self._file is None or (block := self._filled(self._file, tensor)) is None:
            return tensor
        if self._moved >= _TRIM_AFTER:
            self._trim()
        self._moved += tensor.nbytes
        return _like(tensor, torch.from_numpy(block))

    def run_first(self, update: Callable[[], None]) -> None:
        """Another thread has another heap. In this one's, later steps would spread over the holes the state leaves."""
        if self._file is None:
            return update()
        self.start(update)
        return self.wait()

    def wait(self) -> None:
        super().wait()
        if self._moved:
            self._trim()

    def _trim(self) -> None:
        """glibc would keep the memory that the state has left."""
        self._moved = 0
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


class GpuHome(_Home):
    """State visits the device for its update. Masters are read by the program too, so the device addresses them."""

    def __init__(self, options: OffloadSection, device: torch.device) -> None:
        super().__init__(options)
        self._gpu = Gpu(device)
        self._masters, self._entries = Arena(self._gpu.pinned), self._file or Arena(self._gpu.pinned)

    def reserve(self, entries: Sequence[int], masters: Sequence[int]) -> None:
        self._entries.reserve(entries)
        self._masters.reserve(masters)

    def holds(self, tensor: torch.Tensor) -> bool:
        return self._entries.holds(tensor.data_ptr()) or self._masters.holds(tensor.data_ptr())

    def take(self, tensor: torch.Tensor, is_master: bool) -> torch.Tensor:
        if (block := self._filled(self._masters if is_master else self._entries, tensor)) is None:
            return tensor
        return _like(tensor, self._gpu.addressed(block) if is_master else torch.from_numpy(block))

    @contextmanager
    def fetched(self, entries: Sequence[torch.Tensor]) -> Iterator[None]:
        away: list[tuple[torch.Tensor, torch.Tensor]] = []
        try:
            with without_subclasses():  # Shards are sealed.
                for entry in entries:
                    kept = entry.detach()
                    entry.data = self._gpu.upload(kept)
                    away.append((entry, kept))
            yield
        finally:
            with without_subclasses():
                # One that the optimizer has given another shape is taken in anew.
                back = [(e, kept) for e, kept in away if (e.shape, e.dtype) == (kept.shape, kept.dtype)]
                for entry, kept in back:
                    self._gpu.download(entry, kept)
                self._gpu.finish()
                for entry, kept in back:
                    entry.data = kept

    def start(self, update: Callable[[], None]) -> None:
        super().start(self._gpu.beside(update))


def _like(tensor: torch.Tensor, raw: torch.Tensor) -> torch.Tensor:
    return raw.view(tensor.dtype).view(tensor.shape).detach()

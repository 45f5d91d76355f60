"""Every call of CUDA that offloading makes."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from meshpass.plugin import StrategyError
from meshpass_offload.arena import Bytes

_PORTABLE_AND_MAPPED = 1 | 2
"""cudaHostRegister's flags for memory that is pinned in every context, and that kernels can address."""


class _AsCudaArray:
    """A tensor made from this keeps it, and so the block, alive."""

    def __init__(self, block: Bytes) -> None:
        self._block = block
        self.__cuda_array_interface__ = {
            "shape": block.shape,
            "typestr": "|u1",
            "data": (block.ctypes.data, False),
            "version": 2,
        }


class Gpu:
    """One device, which is not touched before the first call."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def pinned(self, nbytes: int) -> Bytes:
        """Page-locked host memory. torch's own allocator would round it up to a power of two, and never free it."""
        try:
            memory = np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
            with torch.cuda.device(self._device):
                status = torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, nbytes, _PORTABLE_AND_MAPPED)
            torch.cuda.check_error(int(status))
        except (OSError, RuntimeError) as error:
            raise StrategyError(
                f"offload cannot pin {nbytes / 2**20:,.1f} MiB of host memory for this rank: {error}.\n"
                "  Give the job more memory, shard the state over more ranks, or name a folder in offload.optimizer."
            ) from error
        weakref.finalize(memory, _unpin, self._device, memory.ctypes.data).atexit = False
        return memory

    def addressed(self, block: Bytes) -> torch.Tensor:
        """Pinned bytes as a tensor of the device, whose kernels then read and write them over the bus."""
        return torch.as_tensor(_AsCudaArray(block), device=self._device)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the device, made on the current stream."""
        return tensor.to(self._device, non_blocking=True)

    def download(self, tensor: torch.Tensor, into: torch.Tensor) -> None:
        """Start a copy to the host on the current stream."""
        into.copy_(tensor, non_blocking=True)

    def finish(self) -> None:
        """Return when the current stream is idle."""
        torch.cuda.current_stream(self._device).synchronize()

    @cached_property
    def _side(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def beside(self, work: Callable[[], None]) -> Callable[[], None]:
        """`work` for another thread: on a side stream, behind the kernels that this thread has launched so far.

        It returns when its kernels are over and holds its tensors until then, so no stream's memory is reused early.
        """
        launched, side = torch.cuda.current_stream(self._device).record_event(), self._side

        def on_side_stream() -> None:
            with torch.cuda.device(self._device), torch.cuda.stream(side):
                side.wait_event(launched)
                try:
                    work()
                finally:
                    side.synchronize()

        return on_side_stream


def _unpin(device: torch.device, address: int) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)

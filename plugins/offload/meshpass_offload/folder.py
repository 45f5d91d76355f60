"""A rank's file in the folder."""

from __future__ import annotations

import errno
import mmap
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from meshpass.plugin import StrategyError
from meshpass_offload.arena import Bytes

_ZEROS_AT_A_TIME = 2**24


class StateFile:
    """It has no name, so no other rank or job can meet it, and it goes with the process however that ends."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._size = folder, 0
        self._descriptor: int | None = None

    def extend(self, nbytes: int) -> Bytes:
        """Map that many more bytes. The disk gives them now: a write to a page that it lacks would be a SIGBUS."""
        if "$" in str(self._folder):
            raise StrategyError(
                f"offload.optimizer is {self._folder}, with a variable that is not set.\n  Set it on every host."
            )
        try:
            descriptor = self._opened()
            _allocate(descriptor, self._size, nbytes)
            mapping = mmap.mmap(descriptor, nbytes, offset=self._size)
        except OSError as error:
            if self._descriptor is not None:
                with suppress(OSError):  # A failed allocation may have filled the disk.
                    os.ftruncate(self._descriptor, self._size)
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Free some space there, or name another folder" if is_full else "Name a folder that can be written"
            raise StrategyError(
                f"The optimizer's state needs {(self._size + nbytes) / 2**20:,.1f} MiB for this rank in "
                f"{self._folder}, which cannot be had: {error.strerror}.\n  {remedy} in offload.optimizer."
            ) from error
        self._size += nbytes
        return np.frombuffer(mapping, np.uint8)

    def _opened(self) -> int:
        if self._descriptor is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folder, prefix="meshpass-offload-") as file:
                self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor


def _allocate(descriptor: int, start: int, nbytes: int) -> None:
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(descriptor, start, nbytes)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
    stop = start + nbytes
    while start < stop:
        start += os.pwrite(descriptor, bytes(min(stop - start, _ZEROS_AT_A_TIME)), start)
    return os.fsync(descriptor)

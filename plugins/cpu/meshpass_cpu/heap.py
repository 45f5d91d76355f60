"""Having the C allocator keep a step's memory for the next step, as a GPU's caching allocator does."""

from __future__ import annotations

import ctypes
import os
import platform
from functools import cache

import torch

from meshpass.plugin import Context
from meshpass.plugin.kernels import Call, KernelPass, KernelProgram

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**30
_LARGEST_FROM_HEAP = 2**25
"""glibc's limit, and where its own threshold ends up. Setting anything stops it from getting there."""
_USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "GLIBC_TUNABLES")


@cache
def keep_freed_memory() -> None:
    """A step frees all that it made, so glibc would hand the pages back, and fault each in again in the next one."""
    if platform.libc_ver()[0] == "glibc" and not any(name in os.environ for name in _USERS_SETTINGS):
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_MMAP_THRESHOLD, _LARGEST_FROM_HEAP):
            mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)


_LIBRARY = torch.library.Library("meshpass", "FRAGMENT")
_LIBRARY.define("keep_freed_memory() -> ()")
_LIBRARY.impl("keep_freed_memory", keep_freed_memory, "CompositeExplicitAutograd")


class KeepFreedMemory(KernelPass):
    """Adds that call to the set-up, so that only a process that runs a step is affected."""

    name = "cpu.heap"
    symbolic_sizes = True

    def apply(self, program: KernelProgram, context: Context) -> None:
        if program.device.type == "cpu":
            program.calls.insert(0, Call(torch.ops.meshpass.keep_freed_memory.default, [], {}, [], None, effect=True))

"""Faster kernels on CPUs. It is on whenever it is installed, and changes results only by rounding."""

from __future__ import annotations

from meshpass.plugin import OpRecord, hookimpl
from meshpass.plugin.kernels import KernelPass
from meshpass_cpu.half_kernels import WidenSlowKernels
from meshpass_cpu.heap import KeepFreedMemory
from meshpass_cpu.products import RECORDS, FasterProducts


@hookimpl
def meshpass_kernel_passes() -> list[KernelPass]:
    return [WidenSlowKernels(), FasterProducts(), KeepFreedMemory()]


@hookimpl
def meshpass_ops() -> dict[str, OpRecord]:
    return RECORDS

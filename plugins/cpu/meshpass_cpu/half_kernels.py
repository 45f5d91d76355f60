"""Running half-precision matrix kernels in float32, on CPUs that would emulate them 4 to 100 times slower.

Operands and results keep their dtype, so the rounding and what backward holds stay as they are. The
half-precision kernels accumulate in float32 too.
"""

from __future__ import annotations

from functools import cache

import torch

from meshpass.plugin import Context
from meshpass.plugin.kernels import Call, Intrinsic, KernelPass, KernelProgram, Meta, Var, map_leaves

_UNITS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_MATRIX_KERNELS = frozenset(
    """
    mm bmm mv addmm addmv addbmm baddbmm convolution convolution_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    """.split()
)


@cache
def _emulated_dtypes() -> frozenset[torch.dtype]:
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return frozenset(dtype for dtype, units in _UNITS.items() if not any(map(capabilities.get, units)))


def is_emulated(dtype: torch.dtype) -> bool:
    """Whether it is a half precision that this CPU has no units for."""
    return dtype in _emulated_dtypes()


class WidenSlowKernels(KernelPass):
    """Puts casts around each matrix kernel that this CPU has no units for."""

    name, when = "cpu.widen", "simplified"
    symbolic_sizes = True

    def apply(self, program: KernelProgram, context: Context) -> None:
        if program.device.type == "cpu":
            program.calls = [made for call in program.calls for made in (_widened(call) if _is_slow(call) else [call])]


def _is_slow(call: Call) -> bool:
    return call.name in _MATRIX_KERNELS and is_emulated(call.read[0].tensor.dtype)


def _widened(call: Call) -> list[Call]:
    half = call.read[0].tensor.dtype
    wide = {
        var: Var(Meta(var.tensor.shape, var.tensor.stride, torch.float32))
        for var in (*call.read, *call.made)
        if var.tensor.dtype is half
    }
    before = [Call(Intrinsic.FLOAT, [var], {}, wide[var], call.op) for var in dict.fromkeys(call.read) if var in wide]
    after = [Call(Intrinsic.CAST, [wide[var], half], {}, var, call.op) for var in call.made if var in wide]
    outputs = map_leaves(call.outputs, Var, lambda var: wide.get(var, var))
    kernel = Call(call.function, call.args, call.kwargs, outputs, call.op, call.effect)
    kernel.substitute(lambda var: wide.get(var, var))
    return [*before, kernel, *after]

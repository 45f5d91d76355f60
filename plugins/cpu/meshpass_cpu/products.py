"""Large float32 matrix products through oneDNN, on CPUs where torch's BLAS leaves half of the units idle.

MKL does not use AVX-512 on AMD's processors. oneDNN, which torch also ships, picks by instruction set, and
runs the same float32 arithmetic about twice as fast there. `torch.backends.mkldnn.enabled = False` turns this off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from meshpass.plugin import Context, OpRecord, Shape, typical
from meshpass.plugin.kernels import (
    Intrinsic,
    KernelPass,
    KernelProgram,
    OpOverload,
    matrix_product,
    onednn_linear,
    takes_product,
)
from meshpass_cpu.half_kernels import is_emulated

aten = torch.ops.aten

_SMALLEST = 2**22
"""In multiply-adds. Below this, setting a product up costs more than it saves."""
_NARROWEST = 32
_BLOCK_ELEMENTS, _FEWEST_ROWS = 2**18, 256


@cache
def _blas_is_slow() -> bool:
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(libraries and cpu.get("avx512_f") and "AMD" in cpu.get("cpu_name", ""))


def pays(left: Shape, right: Shape, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `product` beats `torch.mm` on such operands."""
    large = left[0] * left[1] * right[1] >= _SMALLEST and min(*left, *right) >= _NARROWEST
    fits = large and dtype is torch.float32 and device.type == "cpu"
    return fits and _blas_is_slow() and bool(torch.backends.mkldnn.enabled)


class FasterProducts(KernelPass):
    """Sends each product through oneDNN where that pays."""

    name = "cpu.products"
    symbolic_sizes = True

    def apply(self, program: KernelProgram, context: Context) -> None:
        for call in program.calls:
            if takes_product(call) and program.device.type == "cpu":
                call.kwargs["product"] = "meshpass::best_product"
            biased = call.function is aten.addmm.default and not call.kwargs
            accumulates = call.function is Intrinsic.ACCUMULATE_PRODUCT
            if call.function is aten.mm.default or biased or accumulates:
                *bias, left, right = (var.tensor for var in (call.args[1:3] if accumulates else call.args))
                fits = all(one.shape == right.shape[1:] for one in bias)
                if fits and pays(typical(left.shape), typical(right.shape), left.dtype, program.device):
                    if accumulates:
                        call.kwargs["product"] = product
                    else:
                        call.function = _ADDMM if biased else _MM_INTO if "out" in call.kwargs else _MM


def product(
    left: torch.Tensor, right: torch.Tensor, out: torch.Tensor | None = None, adds: bool = False
) -> torch.Tensor:
    """`left @ right`, optionally written or added to `out`."""
    weight = _as_weight(right)
    if out is None and left.is_contiguous():
        return onednn_linear(left, weight, None)
    out = left.new_empty(len(left), len(weight)) if out is None else out
    # oneDNN copies a transposed operand and makes its own result. In blocks, both stay small and in the cache.
    rows = max(_BLOCK_ELEMENTS // max(right.shape), _FEWEST_ROWS)
    for part, place in zip(left.split(rows), out.split(rows), strict=True):
        (place.add_ if adds else place.copy_)(onednn_linear(part.contiguous(), weight, None))
    return out


def best_product(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor, adds: bool) -> None:
    """For operators that loop over products themselves, where no pass sees each one."""
    if is_emulated(left.dtype):
        left, right = left.float(), right.float()
    if pays(tuple(left.shape), tuple(right.shape), left.dtype, left.device):
        product(left, right, out, adds)
    else:
        matrix_product("")(left, right, out, adds)


def biased_product(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`bias + left @ right`, for a bias of one row."""
    return onednn_linear(left.contiguous(), _as_weight(right), bias.contiguous())


def _as_operator(schema: str, function: Callable[..., torch.Tensor]) -> OpOverload:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, function, "CPU")
    _LIBRARY.impl(name, lambda *operands, **_: operands[-2].new_empty(len(operands[-2]), operands[-1].shape[1]), "Meta")
    operator: OpOverload = getattr(torch.ops.meshpass, name).default
    return operator


_LIBRARY = torch.library.Library("meshpass", "FRAGMENT")
_MM = _as_operator("mm(Tensor left, Tensor right) -> Tensor", product)
_MM_INTO = _as_operator("mm_into(Tensor left, Tensor right, *, Tensor(a!) out) -> Tensor(a!)", product)
_ADDMM = _as_operator("addmm(Tensor bias, Tensor left, Tensor right) -> Tensor", biased_product)
_LIBRARY.define("best_product(Tensor left, Tensor right, Tensor(a!) out, bool adds) -> ()")
_LIBRARY.impl("best_product", best_product, "CPU")


def _flops(operands: Sequence[Shape], _results: Sequence[Shape], args: Mapping[str, Any]) -> float:
    left, right = operands["bias" in args :][:2]
    return 2.0 * math.prod(left) * right[1]


RECORDS = {f"meshpass.{name}": OpRecord(flops=_flops) for name in ("mm", "mm_into", "addmm")}


def _as_weight(right: torch.Tensor) -> torch.Tensor:
    """Transposed, and dense in one order or the other: oneDNN is very slow on anything else."""
    weight = right.t()
    return weight if weight.is_contiguous() or right.is_contiguous() else weight.contiguous()

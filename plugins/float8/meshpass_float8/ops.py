"""The ops that take a linear's place. They are composite, so that a code back end can fuse them with their neighbours.

A scale has as many dims as its tensor, and the float8 numbers are the tensor times its scale.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshpass.plugin import OpRecord, Shape
from meshpass_float8.kernel import LIBRARY, scaled_mm

_SMALLEST_MAXIMUM = 1e-12


def _maximum(value: Tensor, dims: list[int], may_be_empty: bool) -> Tensor:
    """The largest magnitude along `dims`."""
    sizes = value.abs()
    if may_be_empty:  # Of no rows there is no maximum, so a row of zeros is added.
        sizes = sizes.amax(-1, keepdim=True) if len(dims) == value.dim() else sizes
        sizes = F.pad(_as_matrix(sizes), (0, 0, 0, 1)).amax(0).reshape(*[1] * (value.dim() - 1), -1)
    else:
        sizes = sizes.amax(dims, keepdim=True)
    return sizes.to(torch.promote_types(value.dtype, torch.float32)).contiguous()


def _scale(maximum: Tensor, dtype: torch.dtype, in_powers_of_two: bool) -> Tensor:
    """It divides in float64, where compiled and eager code agree."""
    scale = (torch.finfo(dtype).max / maximum.double().clamp(min=_SMALLEST_MAXIMUM)).float()
    return scale.log2().floor().exp2() if in_powers_of_two else scale


def _rounded(value: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return (value.float() * scale).clamp(-largest, largest).to(dtype)


def _project(
    rows: Tensor,
    rows_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    summed: int,
    dtype: torch.dtype,
    fast: bool,
    emulate: bool,
) -> Tensor:
    """The product over the last dim of `rows` and the dim `summed` of `weight`."""
    if summed == 0:
        weight, weight_scale = _transposed(weight), weight_scale.t()
    product: Tensor = scaled_mm(_as_matrix(rows), weight, _as_matrix(rows_scale), weight_scale, dtype, fast, emulate)
    product = product.reshape(*rows.shape[:-1], weight.shape[0])
    return product if bias is None else product + bias


def _outer(
    left: Tensor,
    left_scale: Tensor | None,
    right: Tensor,
    right_scale: Tensor | None,
    dtype: torch.dtype,
    emulate: bool,
) -> Tensor:
    """The product over all dims but the last. Without scales, it is in high precision."""
    if left_scale is None or right_scale is None:
        return torch.mm(_as_matrix(left).t(), _as_matrix(right))
    scales = left_scale.reshape(-1, 1), right_scale.reshape(-1, 1)
    product: Tensor = scaled_mm(_transposed(left), _transposed(right), *scales, dtype, False, emulate)
    return product


def _sum_rows(rows: Tensor) -> Tensor:
    return _as_matrix(rows).sum(0)


def _as_matrix(rows: Tensor) -> Tensor:
    return rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])


def _transposed(rows: Tensor) -> Tensor:
    """The kernel wants the summed dim of both operands innermost."""
    return _as_matrix(rows).t().clone(memory_format=torch.contiguous_format)


def _define(signature: str, function: Callable[..., Tensor]) -> Any:
    name = signature.partition("(")[0]
    LIBRARY.define(f"{signature} -> Tensor")
    LIBRARY.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.meshpass_float8, name).default


MAXIMUM = _define("maximum(Tensor value, int[] dims, bool may_be_empty)", _maximum)
SCALE = _define("scale(Tensor maximum, ScalarType dtype, bool in_powers_of_two)", _scale)
ROUNDED = _define("rounded(Tensor value, Tensor scale, ScalarType dtype)", _rounded)
PROJECT = _define(
    "project(Tensor rows, Tensor rows_scale, Tensor weight, Tensor weight_scale, Tensor? bias, int summed, "
    "ScalarType dtype, bool fast, bool emulate)",
    _project,
)
OUTER = _define(
    "outer(Tensor left, Tensor? left_scale, Tensor right, Tensor? right_scale, ScalarType dtype, bool emulate)", _outer
)
SUM_ROWS = _define("sum_rows(Tensor rows)", _sum_rows)


def _flops(operands: Sequence[Shape], results: Sequence[Shape], _args: Mapping[str, Any]) -> float:
    """Each element of the first operand meets each column of the result."""
    return 2.0 * math.prod(operands[0]) * results[0][-1]


RECORDS = {f"meshpass_float8.{name}": OpRecord(flops=_flops) for name in ("project", "outer", "scaled_mm")}

"""The product of two scaled float8 matrices. It is opaque to tracing, since what it pads depends on each batch."""

from __future__ import annotations

import torch
from torch import Tensor

ALIGNMENT = 16
"""`torch._scaled_mm` on CUDA takes only multiples of this, for the summed dim and for the result's columns."""


def _scaled_mm(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype, fast: bool, emulate: bool
) -> Tensor:
    """`(left / left_scale) @ (right / right_scale).T`. A scale has one column, and one row or as many as its matrix."""
    if not left.numel() or not right.numel():
        return left.new_zeros((len(left), len(right)), dtype=dtype)
    if emulate:
        return torch.mm(left.float() / left_scale, (right.float() / right_scale).t()).to(dtype)
    return _on_tensor_cores(left, right, left_scale.reciprocal(), right_scale.reciprocal().t(), dtype, fast)


def _on_tensor_cores(
    left: Tensor, right: Tensor, left_factor: Tensor, right_factor: Tensor, dtype: torch.dtype, fast: bool
) -> Tensor:
    rows, columns, summed = len(left), len(right), _rounded_up(left.shape[1])
    left, right = _padded(left, rows, summed), _padded(right, _rounded_up(columns), summed).t()
    if left_factor.numel() == right_factor.numel() == 1:
        given = torch.float32 if dtype is torch.float64 else dtype
        product = torch._scaled_mm(left, right, left_factor, right_factor, out_dtype=given, use_fast_accum=fast)
    elif fast and dtype is torch.bfloat16:
        # The row-wise kernel wants a factor for each row and each column, and gives only bfloat16 on all GPUs.
        by_column = right_factor.new_ones((1, right.shape[1]))
        by_column[:, :columns] = right_factor
        by_row = left_factor.expand(rows, 1).contiguous()
        product = torch._scaled_mm(left, right, by_row, by_column, out_dtype=dtype, use_fast_accum=True)
    else:
        # Without fast accumulation that kernel is slow. The unscaled sums would overflow float16.
        one, given = left_factor.new_ones(()), dtype if dtype is torch.bfloat16 else torch.float32
        product = torch._scaled_mm(left, right, one, one, out_dtype=given, use_fast_accum=fast)
        product = product[:, :columns].mul_(left_factor * right_factor)
    return product[:, :columns].to(dtype).contiguous()


def _rounded_up(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Row-major, at an aligned address, and filled up with zeros."""
    if matrix.shape == (rows, columns) and matrix.stride() == (columns, 1) and not matrix.storage_offset() % ALIGNMENT:
        return matrix
    padded = matrix.new_zeros((rows, columns), dtype=torch.uint8)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix.view(torch.uint8)
    return padded.view(matrix.dtype)


def _allocate(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype, fast: bool, emulate: bool
) -> Tensor:
    return left.new_empty((left.shape[0], right.shape[0]), dtype=dtype)


LIBRARY = torch.library.Library("meshpass_float8", "DEF")
LIBRARY.define(
    "scaled_mm(Tensor left, Tensor right, Tensor left_scale, Tensor right_scale, ScalarType dtype, bool fast, "
    "bool emulate) -> Tensor"
)
LIBRARY.impl("scaled_mm", _scaled_mm, "CompositeExplicitAutograd")
LIBRARY.impl("scaled_mm", _allocate, "Meta")
scaled_mm = torch.ops.meshpass_float8.scaled_mm.default

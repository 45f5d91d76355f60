"""Giving real tensors the strides that a trace, or a kernel, expects."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshpass.layout import Shape
from meshpass.ops.trace import Meta


def has_strides(tensor: torch.Tensor, stride: Shape) -> bool:
    """Whether the strides are these, in every dim in which they matter."""
    found = tensor.stride()
    return found == stride or all(n <= 1 or a == b for n, a, b in zip(tensor.shape, found, stride, strict=True))


def strided_copy(tensor: torch.Tensor, stride: Shape) -> torch.Tensor:
    """A copy with these strides. Along a dim with a stride of 0, the values must repeat."""
    copy = tensor.new_empty_strided(tensor.shape, stride)
    distinct = tuple(slice(None if step else 1) for step in stride)
    copy[distinct] = tensor[distinct]
    return copy


def with_strides(tensor: torch.Tensor, stride: Shape) -> torch.Tensor:
    """The tensor, or if its strides are others a copy. Kernels read a memory format off those of dims of size 1 too."""
    if tensor.stride() == stride:
        return tensor
    return tensor.as_strided(tensor.shape, stride) if has_strides(tensor, stride) else strided_copy(tensor, stride)


def laid_out_as(tensor: torch.Tensor, meta: Meta) -> torch.Tensor:
    """As `with_strides`, for a tensor whose gradient is wanted: each element gets its own, repeated or not."""
    if has_strides(tensor, meta.stride):
        return tensor
    return _Restrided.apply(tensor, meta.stride)  # type: ignore[no-any-return, no-untyped-call]


class _Restrided(torch.autograd.Function):
    @staticmethod
    def forward(_context: object, tensor: torch.Tensor, stride: Shape) -> torch.Tensor:
        return strided_copy(tensor, stride)

    @staticmethod
    def backward(_context: object, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def zeros_like(meta: Meta, device: torch.device) -> torch.Tensor:
    """Zeros with this shape, these strides and this dtype."""
    extent = 1 + sum((size - 1) * step for size, step in zip(meta.shape, meta.stride, strict=True))
    return torch.zeros(max(extent, 0), dtype=meta.dtype, device=device).as_strided(meta.shape, meta.stride).detach()


def dense_in_order(shape: Shape, dtype: torch.dtype, order: Sequence[int]) -> Meta:
    """A tensor without gaps whose dims lie in memory in this order, from the outermost."""
    steps = Meta.dense(tuple(shape[dim] for dim in order), dtype).stride
    return Meta(shape, tuple(steps[order.index(dim)] for dim in range(len(shape))), dtype)


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Whether it has that memory format, and not the usual one too."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided or tensor.ndim not in (4, 5):
        return False
    form = torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    return tensor.is_contiguous(memory_format=form) and not tensor.is_contiguous()

"""Tensors as a communicator takes them, and what keeps them alive while they travel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshpass.distributed.communicator import Work

Tensors = Sequence[torch.Tensor]


class Pending:
    """Communication in flight. It holds the buffers until `wait`, which may be called again."""

    __slots__ = ("_buffers", "_finish", "_results", "work")

    def __init__(self, work: Work | None, finish: Callable[[], Tensors], *buffers: torch.Tensor) -> None:
        self.work, self._buffers = work, buffers
        self._finish: Callable[[], Tensors] | None = finish
        self._results: Tensors = ()

    def wait(self) -> Tensors:
        """The results, each contiguous."""
        if self._finish is not None:
            if self.work is not None:
                self.work.wait()
            self._results, self._finish, self.work, self._buffers = self._finish(), None, None, ()
        return self._results


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor in the one dtype that every back end can move."""
    flat = tensor.view(-1)
    return (flat if flat.stride() == (1,) else flat.as_strided(flat.shape, (1,))).view(torch.uint8)


def flat_runs(tensors: Tensors) -> list[torch.Tensor]:
    """The elements of tensors of one dtype, flat, with neighbours in one storage, such as a bucket's, as one."""
    runs: list[list[Any]] = []
    end = limit = 0
    for tensor in tensors:
        tensor = tensor.contiguous()
        if (start := tensor.data_ptr()) != end or start >= limit:
            storage = tensor.untyped_storage()
            runs.append([tensor, 0])
            limit = storage.data_ptr() + storage.nbytes()
        runs[-1][1] += tensor.numel()
        end = start + tensor.nbytes
    return [first.as_strided((count,), (1,)) for first, count in runs]


def reducible(tensor: torch.Tensor, reduction: str) -> tuple[torch.Tensor, str]:
    """A flat tensor and the reduction as a communicator takes them. An average is a sum, to be divided afterwards."""
    if tensor.dtype is torch.bool:
        return tensor.view(torch.uint8), "min" if reduction == "min" else "max"
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor).view(-1)
    return tensor, "sum" if reduction == "avg" else reduction

"""Finding on a CPU the calls that would make the host wait for a GPU."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from meshpass._torch import TorchDispatchMode, tree_leaves

aten = torch.ops.aten

_TAKE_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READ_A_TENSOR = (aten.item.default, aten.is_nonzero.default, aten.masked_fill.Tensor, aten.masked_fill_.Tensor)


class HostReadError(Exception):
    """On a GPU, the host would wait here."""


class _Kernels(TorchDispatchMode):
    def __init__(self, on_host: list[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_host = {id(tensor) for tensor in on_host}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _TAKE_INDICES:
            reads = any(index is not None and index.dtype is torch.bool for index in args[1])
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            reads = func in _READ_A_TENSOR or not tags.isdisjoint(func.tags)
        if reads and any(isinstance(t, torch.Tensor) and id(t) not in self._on_host for t in tree_leaves(args)):
            raise HostReadError(f"{func} reads the device's memory.")
        return func(*args, **(kwargs or {}))


class _Conversions(TorchFunctionMode):
    """These reach no kernel on a CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu) and not _between_hosts():
            raise HostReadError(f"{func.__name__} reads the device's memory.")
        return func(*args, **(kwargs or {}))


def _between_hosts() -> bool:
    """Ranks compare numbers on the host. A vote, and a glance at a batch, reach it without waiting for the step."""
    callers = {frame.frame.f_code.co_qualname.rpartition(".")[::2] for frame in inspect.stack(0)[:5]}
    return ("Glance", "of") in callers or any(name in ("gather_numbers", "read_sums") for _, name in callers)


@contextmanager
def refusing_host_reads(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Take every tensor to be on a GPU, but for the counters that an unfused optimizer keeps on the host."""
    unfused = [tensor for group in optimizer.param_groups if not group.get("fused") for tensor in group["params"]]
    states = [optimizer.state.get(tensor, {}) for tensor in unfused]
    with _Conversions(), _Kernels([state[key] for state in states for key in ("step", "mu_product") if key in state]):
        yield

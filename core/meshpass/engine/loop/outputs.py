"""Outputs that notice their first use: to learn which the script reads, and to compute a dropped one after all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshpass._torch import tree_leaves, tree_map_only, without_subclasses
from meshpass.capture.placeholders import name_of

_METADATA = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_cuda", "is_floating_point", "__len__"}
_METADATA |= {"requires_grad", "__hash__"}


class _Watched(torch.Tensor):
    """Becomes a plain tensor at its first use."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in _METADATA:
            with without_subclasses():
                return func(*args, **kwargs or {})
        for tensor in tree_leaves((args, kwargs)):
            if type(tensor) is cls:
                tensor.__class__ = torch.Tensor  # type: ignore[assignment]
                vars(tensor).pop("note")()
        if len(types) > 1:
            return func(*args, **kwargs or {})
        with without_subclasses():  # One may hide in a container that pytrees do not know.
            return func(*args, **kwargs or {})


class _Deferred(torch.Tensor):
    """Has the shape of an output, and passes every use on to the real one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in _METADATA:
            with without_subclasses():
                return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, lambda tensor: vars(tensor)["compute"](), (args, kwargs or {}))
        return func(*args, **kwargs)


def watch(tensor: torch.Tensor, note: Callable[[], None]) -> None:
    """Have `note` called when the tensor's values are first used."""
    vars(tensor)["note"], tensor.__class__ = note, _Watched


def deferred(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, requires_grad: bool, compute: Callable[[], Any]
) -> torch.Tensor:
    """A tensor that takes no memory until it is used. Code that reads it behind torch's back finds NaN."""
    fill = torch.nan if dtype.is_floating_point else -1
    made = torch.full((), fill, device=device).to(dtype).expand(tuple(shape)).detach().requires_grad_(requires_grad)
    if requires_grad:  # An autograd.Function takes it as it is, so a gradient may arrive here.
        made.register_hook(lambda gradient: compute().backward(gradient))
    vars(made)["compute"], made.__class__ = compute, _Deferred
    return made

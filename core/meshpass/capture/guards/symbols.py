"""Built-ins that give a symbol, where Python's own would need the value of a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from meshpass._torch import FakeTensor, is_from_data
from meshpass.capture.guards.numbers import following


def _keeping_symbols(convert: Callable[..., Any], symbolically: Callable[[Any], Any]) -> Callable[..., Any]:
    """`float(tensor)` must give a real number, where `tensor.item()` may give a symbol."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], FakeTensor) and args[0].dtype is not torch.bool:
            return symbolically(args[0].item())
        is_symbol = len(args) == 1 and (is_from_data(args[0]) or type(args[0]) in (torch.SymInt, torch.SymFloat))
        return symbolically(*args) if is_symbol else following(convert)(*args, **kwargs)

    return call


def _of_two_symbols(choose: Callable[..., Any], symbolically: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """`max(count, 1)` is arithmetic, and need not be a branch."""

    def call(*args: Any, **kwargs: Any) -> Any:
        are_numbers = len(args) == 2 and all(type(arg) in (int, float, torch.SymInt, torch.SymFloat) for arg in args)
        return (
            symbolically(*args) if are_numbers and any(map(is_from_data, args)) else following(choose)(*args, **kwargs)
        )

    return call


def _length(item: Any) -> Any:
    return item.shape[0] if isinstance(item, FakeTensor) and item.ndim else len(item)


SYMBOLIC_BUILTINS = {
    "len": _length,
    "float": _keeping_symbols(float, torch.sym_float),
    "int": _keeping_symbols(int, torch.sym_int),
    "min": _of_two_symbols(min, torch.sym_min),
    "max": _of_two_symbols(max, torch.sym_max),
}

"""Passing a changing number to a torch function as a tensor, where that computes the same."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from meshpass._torch import tree_map
from meshpass.capture.guards.assumptions import HostInputs
from meshpass.capture.guards.numbers import Number, fixed, is_number
from meshpass.capture.mended import MENDED

_ARITHMETIC = "add sub mul div truediv true_divide multiply divide subtract pow".split()
_PROMOTING = frozenset(
    [f"{side}{name}" for side in ("", "r", "i") for name in _ARITHMETIC]
    + "lt le gt ge eq ne clamp clamp_min clamp_max clip where".split()
)
_CASTING = ("masked_fill", "fill", "lerp")


def call_with_numbers(func: Callable[..., Any], args: Any, kwargs: Any, inputs: HostInputs) -> Any:
    """`func(*args, **kwargs)`. A number that cannot be given as a tensor is fixed, so each value is compiled for."""
    name = getattr(func, "__name__", "").strip("_")

    def tensor(number: Any, dtype: torch.dtype) -> torch.Tensor:
        if type(number) is Number:
            return inputs.tensor(number.formula, dtype)
        return torch.full((), number, dtype=dtype, device=inputs.device)

    if name in ("tensor", "as_tensor", "scalar_tensor") and type(args[0]) is Number:
        value = args[0].value
        default = torch.get_default_dtype() if type(value) is float else getattr(torch, np.asarray(value).dtype.name)
        return tensor(args[0], kwargs.get("dtype") or default).clone()
    if name == "full_like" and type(args[-1]) is Number:
        return torch.zeros_like(args[0], **kwargs) + tensor(args[-1], kwargs.get("dtype") or args[0].dtype)
    if name in ("add", "sub") and type(kwargs.get("alpha")) is Number and len(args) == 2:
        return func(args[0], call_with_numbers(torch.mul, (args[1], kwargs["alpha"]), {}, inputs))
    if name in _SPELLED_OUT and getattr(F, name) is inspect.unwrap(func):
        bound = inspect.signature(func).bind(*args, **kwargs)
        bound.apply_defaults()
        key, spell_out = _SPELLED_OUT[name]
        if type(number := bound.arguments.pop(key)) is Number:
            return spell_out(tensor(number, bound.args[0].dtype), number, **tree_map(fixed, bound.arguments))
    data = [arg for arg in args[name == "where" :] if isinstance(arg, torch.Tensor)]
    if (name not in _PROMOTING and name not in _CASTING) or not data or kwargs.get("rounding_mode"):
        args, kwargs = tree_map(fixed, (args, kwargs))
        return func(*args, **kwargs)

    def operand(arg: Any) -> Any:
        if type(arg) is not Number and not is_number(arg):
            return arg
        value = arg.value if type(arg) is Number else arg
        dtype = data[0].dtype if name in _CASTING else torch.result_type(data[0], np.asarray(value).item())
        # Kernels take a Python number in float32, and a 0-d tensor does not widen the result.
        return tensor(arg, torch.float32 if dtype.itemsize < 4 and dtype.is_floating_point and data[0].ndim else dtype)

    return func(*map(operand, args), **{k: fixed(arg) if k == "alpha" else operand(arg) for k, arg in kwargs.items()})


def _smoothed(share: torch.Tensor, _number: Number, **rest: Any) -> torch.Tensor:
    """The loss is linear in its smoothing."""
    loss = MENDED[F.cross_entropy]
    return (1 - share) * loss(**rest) + share * loss(**rest, label_smoothing=1.0)


def _dropped(share: torch.Tensor, number: Any, input: torch.Tensor, training: bool, inplace: bool) -> torch.Tensor:
    if not training or not 0 < number < 1:
        return F.dropout(input, number.fixed() if training else 0.0, training, inplace)
    kept = input * (torch.rand_like(input) >= share) / (1 - share)
    return input.copy_(kept) if inplace else kept


def _gumbel(tau: torch.Tensor, _number: Number, **rest: Any) -> torch.Tensor:
    return F.gumbel_softmax(tau=tau, **rest)  # type: ignore[arg-type]


_SPELLED_OUT: dict[str, tuple[str, Callable[..., torch.Tensor]]] = {
    "cross_entropy": ("label_smoothing", _smoothed),
    "dropout": ("p", _dropped),
    "gumbel_softmax": ("tau", _gumbel),
}

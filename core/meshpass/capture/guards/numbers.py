"""Stand-ins for Python numbers that keep changing. They remember their arithmetic, so a step can repeat it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from meshpass._torch import is_from_data, tree_map

Values = Mapping[str, Any]


def is_number(value: Any) -> bool:
    """Whether a stand-in can take the place of `value`. A truth value chooses a path, so it stays."""
    return type(value) in (int, float) or issubclass(type(value), np.floating | np.integer)


@dataclass(frozen=True)
class Formula:
    """A function of other formulas and of constants; or, with no function, the value at the path `args[0]`."""

    function: Callable[..., Any] | None
    args: tuple[Any, ...]

    def at(self, values: Values) -> Any:
        """Its result, given the value at each path."""
        if self.function is None:
            return values[self.args[0]]
        return self.function(*(arg.at(values) if type(arg) is Formula else arg for arg in self.args))

    @property
    def paths(self) -> list[str]:
        """The paths that it reads."""
        if self.function is None:
            return [self.args[0]]
        return [path for arg in self.args if type(arg) is Formula for path in arg.paths]


Conditions = dict[Formula, Hashable]
"""What some formulas came to, where Python needed a real number or a truth value."""


class Number:
    """Passes for the number that it stands for. It is no subclass, or C code could read it unseen."""

    __slots__ = ("conditions", "formula", "value")

    def __init__(self, value: Any, formula: Formula, conditions: Conditions) -> None:
        self.value, self.formula, self.conditions = value, formula, conditions

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def fixed(self) -> Any:
        """The real number. From now on the capture holds for that value only."""
        self.conditions[self.formula] = self.value
        return self.value

    def __getattr__(self, name: str) -> Any:
        if name == "item" and hasattr(self.value, name):
            return lambda: applied(np.generic.item, self)
        return getattr(self.fixed() if hasattr(self.value, name) else self.value, name)

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this lets a number through torch's argument parser, to the tracer."""
        args, kwargs = tree_map(fixed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs:
            return applied(ufunc, *args)
        return getattr(ufunc, method)(*map(fixed, args), **kwargs)


def fixed(item: Any) -> Any:
    """The real number behind a stand-in; anything else as it is."""
    return item.fixed() if type(item) is Number else item


def applied(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`: a stand-in if that is a number that follows from stand-ins, else a real value."""
    numbers = [arg for arg in args if type(arg) is Number]
    if not numbers:
        return function(*args)
    args = tuple(int(arg) if isinstance(arg, torch.SymInt) else arg for arg in args)
    if not all(type(arg) in (Number, bool) or is_number(arg) for arg in args):
        return function(*map(fixed, args))
    formula = Formula(function, tuple(arg.formula if type(arg) is Number else arg for arg in args))
    result = Number(function(*(a.value if type(a) is Number else a for a in args)), formula, numbers[0].conditions)
    return result if is_number(result.value) else result.fixed()


def _add_operators() -> None:
    def binary(function: Callable[..., Any], order: int) -> Callable[..., Any]:
        def method(self: Number, other: Any) -> Any:
            return NotImplemented if isinstance(other, torch.Tensor) else applied(function, *(self, other)[::order])

        return method

    for name in "add sub mul truediv floordiv mod pow lshift rshift lt le gt ge eq ne".split():
        setattr(Number, f"__{name}__", binary(getattr(operator, name), 1))
    for name in "add sub mul truediv floordiv mod pow lshift rshift".split():
        setattr(Number, f"__r{name}__", binary(getattr(operator, name), -1))
    function: Any
    for function in (operator.neg, operator.pos, abs, round, bool, math.floor, math.ceil, math.trunc):
        setattr(Number, f"__{function.__name__}__", lambda *args, f=function: applied(f, *args))
    for function in (float, int, operator.index):
        setattr(Number, f"__{function.__name__}__", lambda self, f=function: fixed(applied(f, self)))
    for function in (hash, str, repr, format, complex):
        setattr(Number, f"__{function.__name__}__", lambda self, *args, f=function: f(self.fixed(), *args))


_add_operators()


_AS_IN_TORCH = frozenset("isnan isinf isfinite exp log log2 log10 log1p sqrt sin cos tanh".split())


def following(function: Callable[..., Any]) -> Callable[..., Any]:
    """A C function, such as `min` or `math.cos`, that gives a stand-in when it is given one."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and is_from_data(args[0]) and function.__name__ in _AS_IN_TORCH:
            return getattr(torch, function.__name__)(torch.scalar_tensor(args[0], dtype=torch.float64)).item()
        return function(*args, **kwargs) if kwargs else applied(function, *args)

    return call


class FollowingMath:
    """Takes the place of the `math` module."""

    def __getattr__(self, name: str) -> Any:
        return following(held) if callable(held := getattr(math, name)) else held

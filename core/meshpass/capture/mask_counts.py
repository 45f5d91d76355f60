"""Telling export that `a[y > 0]` and `b[y > 0]` have equally many rows, though the mask is computed twice."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from meshpass._torch import FakeTensor, assume, is_from_data, version
from meshpass.capture.guards.numbers import Number

_MAKE_MASKS = frozenset(
    "eq ne lt le gt ge and or invert bool logical_and logical_or logical_not isnan isfinite".split()
)


class MaskCounts:
    """Sees the model's torch calls. It holds on to each tensor whose id it uses."""

    def __init__(self) -> None:
        self._spellings: dict[tuple[int, int], tuple[Hashable, Any]] = {}
        self._counts: dict[Hashable, tuple[Any, Any]] = {}

    def note(self, name: str, args: Any, result: Any) -> None:
        """The model has made this call."""
        if not isinstance(result, FakeTensor):
            return
        if name.strip("_") in _MAKE_MASKS and all(isinstance(arg, FakeTensor | int | float) for arg in args):
            self._spellings[id(result), version(result)] = (name, *map(self._spelling, args)), (result, args)
        elif name == "__getitem__" and isinstance(args[1], FakeTensor) and args[1].dtype is torch.bool:
            first, _ = self._counts.setdefault(self._spelling(args[1]), (result.shape[0], args[1]))
            if first is not result.shape[0] and is_from_data(first):
                assume(result.shape[0] == first)

    def _spelling(self, item: Any) -> Hashable:
        if not isinstance(item, FakeTensor):
            return item.formula if type(item) is Number else repr(item)
        return self._spellings.get(key := (id(item), version(item)), (key,))[0]

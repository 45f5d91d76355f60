"""Caches whose keys have shapes in them, and which would otherwise grow with each new batch shape."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from meshpass._torch import clear_fake_tensor_cache

T = TypeVar("T")

_caches: list[ShapeCache[Any]] = []


class ShapeCache(Generic[T]):
    """Keeps what has been used since the last but one call of `age_shape_caches`."""

    def __init__(self) -> None:
        self._young: dict[Hashable, T] = {}
        self._old: dict[Hashable, T] = {}
        _caches.append(self)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The entry for `key`, which `make` gives if there is none."""
        if (found := self._young.get(key)) is None:
            found = self._young[key] = self._old.pop(key) if key in self._old else make()
        return found


def age_shape_caches() -> None:
    """Call it when a program is dropped. What only older programs used then goes too."""
    for cache in _caches:
        cache._old, cache._young = cache._young, {}
    clear_fake_tensor_cache()

"""The places in which Python keeps values, behind one interface."""

from __future__ import annotations

import gc
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from types import BuiltinFunctionType, CodeType, MappingProxyType
from typing import Any

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()


@dataclass(eq=False)
class Holder:
    """A dict, or an object's `__dict__`. `spelling` makes the path of an entry, such as `model.gain`.

    Attributes:
        is_read: code may look at every entry, and at how many there are.
        before: during a capture, its contents when it was first reached.
    """

    path: str
    target: Any
    spelling: str = "{}[{!r}]"
    is_read: bool = False
    before: dict[Any, Any] = field(default_factory=dict)

    def contents(self) -> dict[Any, Any]:
        """A copy of its entries."""
        return dict(dict.items(self.target))

    def get(self, key: Any) -> Any:
        """An entry, or MISSING."""
        return dict.get(self.target, key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        """Set an entry, or with MISSING remove it."""
        if value is MISSING:
            self.target.pop(key, None)
        else:
            self.target[key] = value

    def fill(self, entries: dict[Any, Any]) -> None:
        """Give it just these entries, in this order."""
        self.target.clear()
        self.target.update(entries)

    def path_of(self, key: Any) -> str:
        """Keys that differ between ranks, such as the numbers of hooks, are named by their position."""
        if isinstance(key, str) or not isinstance(self.target, dict):
            return self.spelling.format(self.path, key)
        return f"{self.path}[#{next((i for i, known in enumerate(self.target) if known is key), key)}]"


class SequenceHolder(Holder):
    """A list or a deque."""

    def contents(self) -> dict[Any, Any]:
        return dict(enumerate(self.target))

    def get(self, key: Any) -> Any:
        return self.target[key] if key < len(self.target) else MISSING

    def put(self, key: Any, value: Any) -> None:
        self.target[key] = value

    def fill(self, entries: dict[Any, Any]) -> None:
        self.target.clear()
        self.target.extend(entries.values())


class SetHolder(Holder):
    """A set, as a mapping from each member to itself."""

    def contents(self) -> dict[Any, Any]:
        return {member: member for member in self.target}


@dataclass(eq=False)
class TupleHolder(SequenceHolder):
    """A tuple. Setting an entry gives `replace` a new one."""

    replace: Callable[[Any], None] = lambda _: None

    def put(self, key: Any, value: Any) -> None:
        self.target = like_tuple(self.target, (*self.target[:key], value, *self.target[key + 1 :]))
        self.replace(self.target)


@dataclass(eq=False)
class FieldHolder(Holder):
    """Attributes that no `__dict__` has: slots, a cell's contents, a function's defaults."""

    fields: tuple[str, ...] = ()

    def contents(self) -> dict[Any, Any]:
        return {key: value for key in self.fields if (value := self.get(key)) is not MISSING}

    def get(self, key: Any) -> Any:
        try:
            return object.__getattribute__(self.target, key)
        except (AttributeError, ValueError):  # An empty cell raises the second.
            return MISSING

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            object.__delattr__(self.target, key)
        else:
            object.__setattr__(self.target, key, value)


class ClassHolder(Holder):
    """The attributes that a class itself defines."""

    def contents(self) -> dict[Any, Any]:
        return dict(vars(self.target))

    def get(self, key: Any) -> Any:
        return vars(self.target).get(key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            type.__delattr__(self.target, key)
        else:
            type.__setattr__(self.target, key, value)


class Inside:
    """Shows as the field `inside` what an object holds in no attribute, such as the referent of a weak reference."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    @property
    def inside(self) -> Any:
        """What it holds now."""
        return self._read()


def inside_of(value: Any) -> Inside | None:
    """A window on an object of a built-in class, if it is one of those that lead to state."""
    kind = type(value)
    if kind is weakref.ref:
        return Inside(value)
    if kind is ContextVar:
        return Inside(lambda: value.get(None))
    if issubclass(kind, threading.local):
        return Inside(lambda: value.__dict__)
    if kind in _VIEWS:
        return Inside(lambda: gc.get_referents(value)[0])
    if kind is BuiltinFunctionType and isinstance(value.__self__, dict | list | set | deque):
        return Inside(lambda: value.__self__)
    if kind is _CACHED and isinstance(code := getattr(value.__wrapped__, "__code__", None), CodeType):
        takes_arguments = code.co_argcount or code.co_kwonlyargcount or code.co_flags & _VARIADIC
        return None if takes_arguments else Inside(lambda: value() if value.cache_info().currsize else None)
    return None


_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_CACHED, _VARIADIC = type(cache(len)), inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def like_tuple(model: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of the same class as `model`, which may be a named one."""
    made: tuple[Any, ...] = getattr(type(model), "_make", type(model))(items)
    return made

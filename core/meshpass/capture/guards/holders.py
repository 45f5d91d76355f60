"""The places in which Python keeps values, behind one interface."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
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


def like_tuple(model: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of the same class as `model`, which may be a named one."""
    made: tuple[Any, ...] = getattr(type(model), "_make", type(model))(items)
    return made

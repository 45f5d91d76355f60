"""Following the names that a step's code mentions, from the model, the loss and that code's globals."""

from __future__ import annotations

import array
import ctypes
import functools
import logging
import os
import random
import sys
import time
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from meshpass._torch import MODULE_INTERNALS
from meshpass.capture.guards.bytecode import ANY_KEY, READ, VARS, WRITE, Use, Uses, mentions_in
from meshpass.capture.guards.holders import (
    MISSING,
    ClassHolder,
    FieldHolder,
    Holder,
    SequenceHolder,
    SetHolder,
    TupleHolder,
    inside_of,
)

PLAIN = (bool, int, float, complex, str, bytes, type(None), range, slice, np.generic, Enum, PurePath)
PLAIN += (torch.dtype, torch.device, torch.Size, torch.memory_format, torch.layout, np.dtype)  # type: ignore[assignment]
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_MOST_ENTRIES, _LARGEST_ARRAY = 4096, 2**18
_FOLLOWED_LIBRARIES = ("time", "datetime", "math")
_CLOCKS = ("time", "time_ns", "monotonic", "perf_counter", "process_time", "now", "today")
_HEAP_TYPE = 1 << 9
_NUMBERS_IN_C = (bytearray, array.array, ctypes.Array, *ctypes.c_int.__bases__)

Event = tuple[Any, ...]
"""Something that a step did, as the name of a method of `Walk` and its arguments."""


@dataclass(eq=False)
class Slot:
    """An entry that the walk reached. Unless it `is_read`, code only assigns to it."""

    path: str
    holder: Holder
    key: Any
    value: Any
    is_read: bool = False


class Identity:
    """Compares by identity, and keeps the object alive so that no other can take its id."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)


def token_of(value: Any) -> Any:
    """Equal for two values that a step cannot tell apart, as far as their attributes and entries are equal too."""
    kind = type(value)
    if issubclass(kind, PLAIN):
        return kind, repr(value)
    if kind is FunctionType:
        return kind, value.__code__
    if kind is BuiltinFunctionType:
        return kind, value
    if issubclass(kind, frozenset):
        return kind, frozenset(map(token_of, value))
    is_opaque = issubclass(kind, type | ModuleType | torch.Tensor) or not (
        kind.__flags__ & _HEAP_TYPE or hasattr(value, "__dict__") or kind in _OPENED_BUILTINS
    )
    return Identity(value) if is_opaque else kind


_OPENED_BUILTINS = (dict, list, tuple, set, deque, defaultdict, MethodType, np.ndarray)


def _is_library(name: str) -> bool:
    """Whether a module's own variables are no part of a model."""
    top = name.partition(".")[0]
    return top in ("torch", "numpy", "meshpass") or (top in sys.stdlib_module_names and top not in _FOLLOWED_LIBRARIES)


class Walk:
    """The state that can be reached by the names seen so far. It grows with each `note`.

    Attributes:
        slots, holders: what was reached, by path.
        probes: values that no slot holds, such as an array's bytes, each with the function that reads it.
        unguarded: the paths of things that change in ways that cannot be compared.
    """

    def __init__(self, roots: dict[str, Any], own: Mapping[int, str]) -> None:
        self.slots: dict[str, Slot] = {}
        self.holders: dict[str, Holder] = {}
        self.probes: dict[str, Callable[[], Any]] = {}
        self.unguarded: dict[str, None] = {}
        self.generators: list[Any] = []
        self.attributes: Uses = {"forward": {READ: None}, "training": {READ: None}}
        self.own = own
        self._known: dict[tuple[int, str], Holder] = {}
        self._slot_at: dict[tuple[Holder, Any], Slot] = {}
        self._followed: set[tuple[Holder, Use]] = set()
        self._visited: dict[tuple[int, Use], Any] = {}
        self._waiting: dict[str, list[Holder]] = defaultdict(list)
        self._instances: dict[type, list[Holder]] = defaultdict(list)
        self._whole_types: set[type] = set()
        self._functions: dict[CodeType, list[tuple[str, FunctionType]]] = defaultdict(list)
        self._ran: dict[CodeType, bool] = {}
        self._queue: deque[tuple[Holder, Any, Use]] = deque()
        self._follow_all(self._holder(Holder("", roots, "{1}")))
        self._drain()

    def note(self, event: Event) -> None:
        """Reach whatever an event may have read."""
        getattr(self, event[0])(*event[1:])
        self._drain()

    def code(self, code: CodeType, variables: dict[str, Any] | None) -> None:
        """Code ran, with these globals; None for a library's, whose globals are no part of the model."""
        mentions = mentions_in(code)
        self._ran[code] = variables is not None
        for name, uses in mentions.attributes.items():
            for use in uses:
                self.attribute(name, use)
        functions = self._functions.pop(code, [])
        for path, function in functions:
            self._enter_function(path, function)
        if variables is not None:
            if not functions:
                self._follow_globals(variables, code)
            for name in mentions.imports:
                for module in filter(None, map(sys.modules.get, (name, name.partition(".")[0]))):
                    self._visit_module(module)

    def attribute(self, name: str, use: Use) -> None:
        """An attribute of this name was used, on some object."""
        if use not in (uses := self.attributes.setdefault(name, {})):
            uses[use] = None
            self._queue.extend((holder, name, use) for holder in self._waiting.get(name, ()))

    def whole_type(self, kind: type) -> None:
        """Every attribute of an object of this class may have been read."""
        if kind not in self._whole_types:
            self._whole_types.add(kind)
            for holder in self._instances[kind]:
                self._follow_all(holder)

    def environment(self, name: str) -> None:
        """An environment variable was read."""
        self.probes[f"os.environ[{name!r}]"] = functools.partial(os.environ.get, name)

    def tokens(self) -> dict[str, Hashable]:
        """All that was found, by path, in a form that can be compared."""
        found = {
            path: (torch.Tensor, self.own[id(slot.value)]) if id(slot.value) in self.own else token_of(slot.value)
            for path, slot in self.slots.items()
        }
        for path, holder in self.holders.items():
            if holder.is_read and not isinstance(holder, FieldHolder):
                keys = map(token_of, holder.contents())
                found[f"the keys of {path}"] = frozenset(keys) if isinstance(holder, SetHolder) else tuple(keys)
        return found | {path: read() for path, read in self.probes.items()}

    # A capture overrides these three.

    def _reached_array(self, path: str, values: np.ndarray) -> None:
        pass

    def _reached_holder(self, holder: Holder) -> None:
        pass

    def _reached_slot(self, slot: Slot) -> None:
        pass

    def _holder(self, new: Holder, place: Slot | None = None) -> Holder:
        key = (id(place or new.target), type(new).__name__)
        if key not in self._known:
            while new.path in self.holders:
                new.path += "'"
            self._known[key] = self.holders[new.path] = new
            self._reached_holder(new)
        return self._known[key]

    def _drain(self) -> None:
        """Breadth first, so that a value is named by its shortest path."""
        while self._queue:
            holder, key, use = self._queue.popleft()
            if (slot := self._slot_at.get((holder, key))) is None:
                if (value := holder.get(key)) is MISSING:
                    continue
                slot = self._slot_at[holder, key] = Slot(holder.path_of(key), holder, key, value)
                self.slots[slot.path] = slot
                self._reached_slot(slot)
            if use != WRITE:
                slot.is_read = True
                self._visit(slot, use)

    def _follow_all(self, holder: Holder, use: Use = READ) -> None:
        if (holder, use) not in self._followed:
            self._followed.add((holder, use))
            if len(keys := holder.contents()) > _MOST_ENTRIES:
                self.unguarded[f"the {len(keys):,} entries of {holder.path}"] = None
                return
            holder.is_read = True
            self._queue.extend((holder, key, use) for key in keys if not isinstance(holder, SetHolder))

    def _follow_names(self, holder: Holder) -> None:
        for name in holder.contents():
            self._waiting[name].append(holder)
            self._queue.extend((holder, name, use) for use in self.attributes.get(name, ()))

    def _visit(self, slot: Slot, use: Use) -> None:
        value, path, kind = slot.value, slot.path, type(slot.value)
        if issubclass(kind, (*PLAIN, torch.Tensor, logging.Logger)):
            return
        # Equal tuples may be one object, and each place needs its own stand-ins.
        identity = (id(slot if issubclass(kind, tuple) else value), use)
        if identity in self._visited:
            return
        self._visited[identity] = value
        if issubclass(kind, dict | list | deque | tuple | set):
            self._visit_container(slot, use)
        if issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, ModuleType):
            self._visit_module(value)
        elif issubclass(kind, GENERATORS):
            self.generators.append(value)
        elif kind is np.ndarray and value.nbytes <= _LARGEST_ARRAY and not value.dtype.hasobject:
            self.probes[f"the contents of {path}"] = lambda: (value.shape, value.dtype, value.tobytes())
            self._reached_array(path, value)
        elif window := inside_of(value):
            self._follow_all(self._holder(FieldHolder(path, window, "{}()", fields=("inside",)), slot))
        elif issubclass(kind, _NUMBERS_IN_C):
            self.probes[f"the contents of {path}"] = functools.partial(bytes, value)
        elif (
            kind in weakref.ProxyTypes
            or issubclass(kind, np.ndarray)
            or (issubclass(kind, Iterator) and not kind.__flags__ & _HEAP_TYPE)
        ):
            self.unguarded[path] = None
        elif kind is BuiltinFunctionType:
            if value.__name__ in _CLOCKS and value.__self__ is time:
                self.unguarded[f"the clock {path}"] = None
        else:
            self._visit_object(path, value, use)

    def _visit_container(self, slot: Slot, use: Use) -> None:
        value, kind = slot.value, type(slot.value)
        if issubclass(kind, tuple):
            holder = self._holder(
                TupleHolder(slot.path, value, replace=functools.partial(slot.holder.put, slot.key)), slot
            )
        else:
            make = Holder if issubclass(kind, dict) else SetHolder if issubclass(kind, set) else SequenceHolder
            holder = self._holder(make(slot.path, value))
        key = use.keys[0] if use.keys else None
        rest = Use(use.keys[1:], use.action)
        if use.keys and key is not ANY_KEY and (kind is dict or (kind is list and isinstance(key, int) and key >= 0)):
            self._queue.append((holder, key, rest))
        elif use.keys and use.action == "append" and kind in (dict, defaultdict, OrderedDict, list):
            self._follow_all(holder, rest)
        elif use.keys or use.action != "append" or kind not in (list, deque):
            self._follow_all(holder)

    def _visit_object(self, path: str, value: Any, use: Use) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._visit_function(path, value)
        if fields := next((names for base, names in _WRAPPERS.items() if issubclass(kind, base)), ()):
            self._follow_all(self._holder(FieldHolder(path, value, "{}.{}", fields=fields)))
        elif fields := _slots_of(kind):
            self._visit_attributes(FieldHolder(path, value, "{}.{}", fields=fields), kind, use)
        try:
            variables = object.__getattribute__(value, "__dict__")
        except AttributeError:
            variables = None
        if isinstance(variables, dict) and (variables or kind is not FunctionType):
            holder = self._visit_attributes(Holder(path, variables, "{}.{}"), kind, use)
            if issubclass(kind, nn.Module):
                self._visit_internals(holder)
        self._visit_class(kind)

    def _visit_attributes(self, new: Holder, kind: type, use: Use) -> Holder:
        if (holder := self._holder(new)) is new:
            self._follow_names(holder)
            self._instances[kind].append(holder)
        if use == VARS or kind in self._whole_types or _computes_attributes(kind):
            self._follow_all(holder)
        return holder

    def _visit_internals(self, module: Holder) -> None:
        for name in MODULE_INTERNALS:
            self._queue.append((module, name, READ))
        if isinstance(children := module.get("_modules"), dict):
            self._holder(Holder(f"{module.path}.", children, "{}{}"))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base.__flags__ & _HEAP_TYPE and (id(base), "ClassHolder") not in self._known:
                self._follow_names(holder := self._holder(ClassHolder(base.__qualname__, base, "{}.{}")))
                self._queue.extend((holder, name, READ) for name in _IMPLICIT_METHODS)

    def _visit_module(self, module: ModuleType) -> None:
        if not _is_library(module.__name__) and (id(vars(module)), VARS) not in self._visited:
            self._visited[id(vars(module)), VARS] = module
            self._follow_names(self._holder(Holder(module.__name__, vars(module), "{}.{}")))

    def _visit_function(self, path: str, function: FunctionType) -> None:
        if function.__code__ in self._ran:
            self._enter_function(path, function)
            return
        self._functions[function.__code__].append((path, function))
        for _, cell in self._cells(path, function):  # A decorator's own code may run unseen.
            if isinstance(cell.get("cell_contents"), FunctionType | MethodType):
                self._queue.append((cell, "cell_contents", READ))

    def _cells(self, path: str, function: FunctionType) -> Iterator[tuple[str, Holder]]:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield name, self._holder(FieldHolder(f"{path}:{name}", cell, "{}", fields=("cell_contents",)))

    def _enter_function(self, path: str, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in self._cells(path, function):
            self._queue.extend((cell, "cell_contents", use) for use in mentions_in(code).cells[name])
        if self._ran[code]:
            defaults = FieldHolder(path, function, "{}.{}", fields=("__defaults__", "__kwdefaults__"))
            self._follow_all(self._holder(defaults))
            self._follow_globals(function.__globals__, code)
            if code.co_name in (*code.co_freevars, *mentions_in(code).globals):  # It may keep state on itself.
                self._visit_attributes(Holder(path, vars(function), "{}.{}"), FunctionType, READ)

    def _follow_globals(self, variables: dict[str, Any], code: CodeType) -> None:
        holder = self._holder(Holder(str(variables.get("__name__")), variables, "{}.{}"))
        self._queue.extend((holder, name, use) for name, uses in mentions_in(code).globals.items() for use in uses)


_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_IMPLICIT_METHODS = ("__call__", "__getitem__", "__getattr__", "__iter__", "__next__", "__len__", "__enter__")
"""Code runs these without naming them."""


def _slots_of(kind: type) -> tuple[str, ...]:
    classes = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(name for base in classes for name, held in vars(base).items() if type(held) is MemberDescriptorType)


def _computes_attributes(kind: type) -> bool:
    """Whether the class may turn one name into another, as a configuration with aliases does."""
    return any(
        type(vars(base).get(method)) is FunctionType
        for base in kind.__mro__
        if base is not nn.Module
        for method in ("__getattr__", "__getattribute__")
    )

"""Watching what the model's Python reads and writes while it is captured."""

from __future__ import annotations

import math
import os
import pickle
import random
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import cache
from types import BuiltinFunctionType, CodeType, FrameType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch

from meshpass._torch import FakeTensor, example_size, without_subclasses
from meshpass.capture.guards.assumptions import ANY_TENSOR, ANYTHING, Assumptions, HostInputs, kind_of
from meshpass.capture.guards.bytecode import READ, WRITE, mentions_in
from meshpass.capture.guards.generators import set_state, state_of
from meshpass.capture.guards.holders import MISSING, FieldHolder, Holder, Inside, SequenceHolder, SetHolder, TupleHolder
from meshpass.capture.guards.numbers import FollowingMath, Formula, Number, following, is_number
from meshpass.capture.guards.symbols import SYMBOLIC_BUILTINS
from meshpass.capture.guards.texts import Texts
from meshpass.capture.guards.walk import PLAIN, Event, Slot, Walk, token_of
from meshpass.capture.guards.writes import Recipes, Write
from meshpass.capture.placeholders import Placeholder
from meshpass.errors import CaptureError

_TORCH, _STDLIB = os.path.dirname(torch.__file__), sysconfig.get_path("stdlib")
_MESHPASS = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_READS_FOR_THE_MODEL = tuple(
    [os.path.join(_TORCH, name) for name in ("nn", "ao", "distributions", "optim")]
    + [os.path.join(_STDLIB, name) for name in ("dataclasses", "collections", "functools", "copy", "configparser")]
    + [os.path.join(_STDLIB, name) for name in ("threading", "multiprocessing")]
    + ["<frozen _collections_abc>"]
)
_ENVIRONMENT = type(os.environ).__getitem__.__code__
_LARGEST_GUESS = 2**26
"""In bytes. A tensor that needs a gradient is kept on the chance that the next step reads it, unless it is larger."""


class Opened(NamedTuple):
    """The paths at and under which numbers and tensors are inputs, and the entries of the batch to take as unread.

    With `numbers`, the built-ins that would need a tensor's value give a symbol for it.
    """

    inputs: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()
    numbers: bool = False


NOTHING_OPENED = Opened()


class StandInError(CaptureError):
    """The model reads an entry of the batch that was taken to be unread."""

    def __init__(self, path: str) -> None:
        super().__init__(f"The model reads {path}.")
        self.path = path


class DrawsError(CaptureError):
    """A program would repeat one draw for ever."""


class _Unread:
    """Stands for an entry of the batch. Any use of it ends the capture, which is then made again without it."""

    def __init__(self, path: str, kind: type, used: list[str]) -> None:
        vars(self).update(_path=path, _kind=kind, _used=used)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        kind: type = self._kind
        return kind

    def _use(self, *_args: Any) -> Any:
        self._used.append(self._path)  # The model may catch the error.
        raise StandInError(self._path)

    def __getattr__(self, name: str) -> Any:
        return self._use() if hasattr(self._kind, name) else getattr(self._kind, name)

    __len__ = __iter__ = __getitem__ = __contains__ = __bool__ = __hash__ = __eq__ = __ne__ = _use
    __str__ = __repr__ = __format__ = __add__ = __radd__ = __mul__ = __mod__ = __lt__ = __gt__ = _use


@cache
def _role(file: str) -> str:
    """The model's code, a library's that reads the model's state for it, or neither."""
    if file.startswith(_READS_FOR_THE_MODEL):
        return "library"
    installed = f"{os.sep}site-packages{os.sep}"
    is_standard = file.startswith(("<frozen ", _STDLIB)) and installed not in file
    is_ours = file.startswith(os.path.join(_MESHPASS, "capture")) or file == os.path.join(_MESHPASS, "_torch.py")
    is_algebra = any(f"{installed}{name}{os.sep}" in file for name in ("sympy", "mpmath", "numpy"))
    return "" if is_standard or is_ours or is_algebra or file.startswith(_TORCH + os.sep) else "model"


class Observer(Walk):
    """A walk that grows while the model runs, so that it sees each holder before code can have changed it.

    At and under the `opened` paths it puts stand-ins, through which values become inputs of the program.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        own: Mapping[int, str],
        opened: Opened,
        device: torch.device,
        keeps_all: bool = False,
    ) -> None:
        self.assumptions = Assumptions(HostInputs(device), opened.inputs)
        self.touched: set[int] = set()
        self.valued: dict[int, str] = {}
        """By id, the outside tensors whose values Python took, each with where."""
        self.differentiable: set[int] = set()
        """Those of `touched` that were used with gradients on."""
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._opened, self._keeps_all = opened, keeps_all
        self._stand_ins: dict[Slot, Any] = {}
        self._used_entries: list[str] = []
        self._shadows: dict[tuple[int, str], tuple[dict[str, Any], Any] | None] = {}
        self._generator_states = [(one, state_of(one)) for one in (random, np.random)]
        self._thread, self._outer_trace = threading.get_ident(), sys.gettrace()
        self._builtins = self._observing_builtins()
        super().__init__(roots, own)

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Run the model inside. Afterwards the state is as it was, and `assumptions` are complete."""
        imported = len(sys.modules)
        self._note_generators()
        sys.settrace(self._trace)
        try:
            yield
        finally:
            sys.settrace(self._outer_trace)
            changes = self._find_changes(imported)
            self._undo(changes)
            has_drawn, written = self.has_drawn(), self._rewind()
            if self._used_entries:
                raise StandInError(self._used_entries[0])
        if has_drawn:
            raise DrawsError("The model draws from Python's or numpy's random numbers.")
        if written:
            raise CaptureError(
                f"forward writes to the numpy array {written[0]}, which a compiled step would not do again.\n"
                "  Make it a buffer or a list."
            )
        self._conclude(changes)

    def _find_changes(self, imported: int) -> list[tuple[Holder, dict[Any, Any], list[Any]]]:
        self._remove_shadows()
        changed = [(holder, holder.contents()) for holder in self.holders.values()]
        changes = [(holder, now, keys) for holder, now in changed if (keys := self._changed_keys(holder, now))]
        if len(sys.modules) > imported:
            # An import runs once, so what it entered in a library's tables has to stay.
            changes = [change for change in changes if change[0].path.startswith(("model", "loss", "__main__"))]
        return changes

    def has_drawn(self) -> bool:
        """Whether a generator of Python's or numpy's has moved."""
        states = [pair for pair in self._generator_states if not isinstance(pair[0], torch.Generator)]
        return any(pickle.dumps(state_of(one)) != pickle.dumps(state) for one, state in states)

    def _rewind(self) -> list[str]:
        """Put the generators and the arrays back. Returns the paths of the arrays that were written."""
        for generator, state in self._generator_states:
            set_state(generator, state)
        written = [entry for entry in self._arrays if entry[1].tobytes() != entry[2].tobytes()]
        for _, values, old in written:
            values[...] = old
        return [path for path, _, _ in written]

    def carry(self, stand_in: torch.Tensor, copy: torch.Tensor) -> bool:
        """Have forward change `copy` in the place of an input. Returns whether `stand_in` is one."""
        slots = [slot for slot, given in self._stand_ins.items() if given is stand_in]
        for slot in slots:
            slot.holder.put(slot.key, copy)
        return bool(slots)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What torch does inside one of its own calls is no part of the model, and tracing it would be slow."""
        tracing = sys.gettrace()
        sys.settrace(self._outer_trace)
        try:
            yield
        finally:
            sys.settrace(tracing)

    def _trace(self, frame: FrameType, event: Any, arg: Any) -> Any:
        code = frame.f_code
        if code is _ENVIRONMENT:
            self._record("environment", frame.f_locals["key"])
        elif (role := _role(code.co_filename)) and code.co_name != "<module>":
            if code not in self._ran:
                self._record("code", code, frame.f_globals if role == "model" else None)
                if not code.co_filename.startswith(_TORCH):
                    self._shadow_builtins(code, frame.f_globals)
            for name in mentions_in(code).whole_arguments if role == "model" else ():
                if name in frame.f_locals:
                    self._record_whole(frame.f_locals[name])
        return self._outer_trace and self._outer_trace(frame, event, arg)  # A debugger's.

    def _record(self, *event: Any) -> None:
        if threading.get_ident() == self._thread:
            recorded: Event = event
            self.assumptions.events.append(recorded)
            with self.paused(), without_subclasses():
                self.note(recorded)
                self._note_generators()

    def _record_whole(self, item: Any) -> None:
        if type(item) not in self._whole_types:
            self._record("whole_type", type(item))

    def _note_generators(self) -> None:
        self._generator_states += [(one, state_of(one)) for one in self.generators[len(self._generator_states) - 2 :]]

    def _observing_builtins(self) -> dict[str, Callable[..., Any]]:
        """Built-ins that take a name that no bytecode shows, or that would take a stand-in for what it is not."""

        def by_name(function: Callable[..., Any], use: Any) -> Callable[..., Any]:
            def call(item: Any, name: str, *rest: Any) -> Any:
                if use not in self.attributes.get(name, ()):
                    self._record("attribute", name, use)
                return function(item, name, *rest)

            return call

        def whole(*items: Any) -> Any:
            if not items:
                return sys._getframe(1).f_locals
            self._record_whole(*items)
            return vars(*items)

        def real_type(*args: Any, **kwargs: Any) -> Any:
            return args[0].__class__ if type(args[0]) in (Number, _Unread) else type(*args, **kwargs)

        found = {"getattr": by_name(getattr, READ), "hasattr": by_name(hasattr, READ), "vars": whole}
        found["setattr"] = by_name(setattr, WRITE)
        if any(self._opened):
            found |= SYMBOLIC_BUILTINS
            found["type"] = real_type
        return found

    def _shadow_builtins(self, code: CodeType, variables: dict[str, Any]) -> None:
        """A global hides a built-in from one module only. It goes again if code does more with it than call it."""
        for name, is_only_called in mentions_in(code).only_called.items():
            key = (id(variables), name)
            if name in self._builtins and not is_only_called:
                if self._shadows.get(key) is not None:
                    del variables[name]
                self._shadows[key] = None
            elif name in self._builtins and key not in self._shadows and name not in variables:
                variables[name] = self._builtins[name]
                self._shadows[key] = variables, variables[name]

    def _remove_shadows(self) -> None:
        for (_, name), shadow in self._shadows.items():
            if shadow is not None and shadow[0].get(name) is shadow[1]:
                del shadow[0][name]

    def _drain(self) -> None:
        """The walk must not find the shadows, since it will not when it is repeated."""
        if self._queue:
            with self.without_shadows():
                super()._drain()

    @contextmanager
    def without_shadows(self) -> Iterator[None]:
        """For code that is not watched, and may do more with a built-in than call it."""
        hidden = [(name, *one) for (_, name), one in self._shadows.items() if one and one[0].get(name) is one[1]]
        self._remove_shadows()
        try:
            yield
        finally:
            for name, variables, shadow in hidden:
                variables[name] = shadow

    def _reached_array(self, path: str, values: np.ndarray) -> None:
        self._arrays.append((path, values, values.copy()))

    def _reached_holder(self, holder: Holder) -> None:
        shadows = set(map(id, self._builtins.values()))
        holder.before = {key: value for key, value in holder.contents().items() if id(value) not in shadows}

    def _reached_slot(self, slot: Slot) -> None:
        if not isinstance(slot.holder, FieldHolder) or slot.key not in ("args", "__self__", "inside"):
            stand_in = self._stand_in(slot)
            if stand_in is not None:
                self._stand_ins[slot] = stand_in
                slot.holder.put(slot.key, stand_in)

    def _stand_in(self, slot: Slot) -> Any:
        value, path, assumed = slot.value, slot.path, self.assumptions
        if (self._opened.inputs or self._opened.numbers) and (
            value is math or (type(value) is BuiltinFunctionType and value.__self__ is math)
        ):
            return FollowingMath() if value is math else following(slot.value)
        is_input = any(path == root or path.startswith((f"{root}[", f"{root}.")) for root in self._opened.inputs)
        # Code may compare a singleton by identity, which no stand-in notices.
        if path in self._opened.unread and not is_input and not isinstance(value, bool | Enum | type | NoneType):
            assumed.loose[path] = ANYTHING
            assumed.unread.add(path)
            slot.value = None  # There is nothing in it to walk.
            return _Unread(path, type(value), self._used_entries)
        if not is_input:
            return None
        if is_number(value):
            assumed.loose[path] = kind_of(value)
            return Number(value, Formula(None, (path,)), assumed.conditions)
        if isinstance(value, torch.Tensor) and id(value) not in self.own and not isinstance(value, Placeholder):
            return assumed.inputs.tensor(Formula(None, (path,)), value.dtype, tuple(value.shape))
        return None

    def _changed_keys(self, holder: Holder, now: dict[Any, Any]) -> list[Any]:
        """Where forward has left something else than it found. What its code does not name is another thread's."""
        if isinstance(holder, TupleHolder) or holder.path in ("", "batch") or isinstance(holder.target, Inside):
            return []
        is_named = holder.spelling == "{}.{}" and not holder.is_read and "_modules" not in now
        keys = []
        for key in {**holder.before, **now}:
            slot = self._slot_at.get((holder, key))
            old, new = self._as_given(slot, holder.before.get(key, MISSING)), now.get(key, MISSING)
            if new is old or (slot and id(slot.value) in self.own) or (is_named and not self._is_named(holder, key)):
                continue
            if not (issubclass(type(new), PLAIN) and issubclass(type(old), PLAIN) and token_of(new) == token_of(old)):
                keys.append(key)
        return keys

    def _is_named(self, holder: Holder, key: str) -> bool:
        is_global = "__builtins__" in holder.before and any(key in mentions_in(code).globals for code in self._ran)
        return is_global or key in self.attributes

    def _as_given(self, slot: Slot | None, original: Any) -> Any:
        """What the model was given in a slot: a stand-in, or a tuple that was rebuilt around one."""
        if slot is None:
            return original
        rebuilt = self.holders.get(slot.path) if isinstance(original, tuple) else None
        return self._stand_ins.get(slot, rebuilt.target if isinstance(rebuilt, TupleHolder) else original)

    def _undo(self, changes: list[tuple[Holder, dict[Any, Any], list[Any]]]) -> None:
        for holder, _, keys in changes:
            if isinstance(holder, SequenceHolder | SetHolder) or holder.spelling == Holder.spelling:
                holder.fill(holder.before)
            else:
                for key in keys:
                    holder.put(key, holder.before.get(key, MISSING))
        for slot in self._stand_ins:
            while isinstance(slot.holder, TupleHolder):
                slot = self.slots[slot.holder.path.rstrip("'")]
            slot.holder.put(slot.key, slot.holder.before[slot.key])

    def _conclude(self, changes: list[tuple[Holder, dict[Any, Any], list[Any]]]) -> None:
        assumed = self.assumptions
        assumed.uses_outside_tensors = bool(self.touched)
        tensors = {
            slot.path: self._stand_ins.get(slot, slot.value)
            for slot in self.slots.values()
            if isinstance(slot.value, torch.Tensor) and id(slot.value) not in self.own
        }
        existing = {id(slot.value) for slot in self.slots.values()}
        recipes = Recipes(assumed.writes, self.own, existing)
        for holder, now, keys in changes:
            assumed.writes.changes.append(self._write(holder, now, keys, recipes, tensors))
        recipes.of_output()
        assumed.writes.texts = Texts()  # It holds fake tensors.
        handed_on = set(map(id, assumed.writes.kept.values()))
        for path, tensor in tensors.items():
            if id(tensor) not in self.touched | handed_on:
                assumed.loose[path] = ANY_TENSOR
                assumed.inputs.tensors.pop((Formula(None, (path,)), tensor.dtype), None)
            elif tensor is not (value := self.slots[path].value):
                assumed.loose[path] = kind_of(value)
        paths = {id(self.slots[path].value): path for path in tensors} | {id(t): path for path, t in tensors.items()}
        assumed.read_values = {paths[known] for known in self.valued if known in paths}
        self.unguarded |= {f"a tensor {where}": None for known, where in self.valued.items() if known not in paths}
        for path in tensors:
            if (value := self.slots[path].value).requires_grad and id(tensors[path]) in self.differentiable:
                assumed.outside_parameters[path] = value
        if self.unguarded:
            assumed.warnings.append(
                f"The step reads {', '.join(list(self.unguarded)[:4])}, which cannot be compared between steps, so "
                "every step sees what the first one did.\n  If that changes, pass it in the batch."
            )

    def _write(
        self, holder: Holder, now: dict[Any, Any], keys: list[Any], recipes: Recipes, tensors: Mapping[str, Any]
    ) -> Write:
        def made(key: Any) -> Any:
            path, slot = holder.path_of(key), self._slot_at.get((holder, key))
            if isinstance(holder.target, dict) and not isinstance(key, str) and key not in holder.before:
                path = f"{holder.path}[#{list(now).index(key)}]"
            named = any(use != WRITE for use in self.attributes.get(key, ())) if isinstance(key, str) else False
            is_read = holder.is_read or (slot.is_read if slot else named or "__builtins__" in now)
            if not is_read and how == "put":
                self.assumptions.unread.add(path)
            old = [t for at, t in tensors.items() if at == path or at.startswith((f"{path}[", f"{path}."))]
            is_carried = any(id(tensor) in self.touched for tensor in old)

            def is_wanted(tensor: torch.Tensor) -> bool:
                may_be = is_read and not old and example_size(tensor.numel()) * tensor.itemsize <= _LARGEST_GUESS
                return (
                    self._keeps_all
                    or is_carried
                    or may_be
                    or not tensor.ndim
                    or not (isinstance(tensor, FakeTensor) and tensor.requires_grad)
                )

            return recipes.of(now.get(key, MISSING), path, is_wanted)

        how: Any = "put"
        if isinstance(holder, SequenceHolder) and not holder.is_read and keys[0] >= len(holder.before):
            how = "extend"
        elif isinstance(holder, SetHolder) or (isinstance(holder, SequenceHolder) and len(now) != len(holder.before)):
            how, keys = "fill", list(now)
        return Write(holder.path, how, {key: made(key) for key in keys})

"""Checking, before each step, that the Python state is still the one that a program was captured on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from operator import getitem, is_
from types import FunctionType
from typing import Any

import torch

from meshpass._torch import HOOK_OPTIONS, global_forward_hooks, without_subclasses
from meshpass.capture.captured_module import CapturedModule
from meshpass.capture.guards.assumptions import Assumptions, kind_of
from meshpass.capture.guards.holders import ClassHolder, FieldHolder, SetHolder, TupleHolder
from meshpass.capture.guards.numbers import is_number
from meshpass.capture.guards.walk import PLAIN, Walk, token_of
from meshpass.capture.guards.writes import Results
from meshpass.capture.placeholders import has_memory
from meshpass.ir.attention import chosen_backends


class Guards:
    """The assumptions of one capture, held against one copy of the model.

    The usual check is that each slot still has the same object. If one has another, the state is walked again and
    compared by value, so that an equal configuration, or a lambda made anew, needs no new program.

    Attributes:
        tokens: what the state was, by path.
        pinned: while it is set, the guards hold and these are the `values`, so that an earlier call can be repeated.
    """

    def __init__(self, assumptions: Assumptions, subject: CapturedModule, constants: dict[str, Any]) -> None:
        self.assumptions, self.subject, self._constants = assumptions, subject, constants
        self.pinned: dict[str, Any] | None = None
        walk = self._walk()
        self.tokens = self._tokens(walk)
        self._watch(walk)

    def hold(self) -> bool:
        """Whether the program is right for the state as it is now."""
        if self.pinned is not None:
            return True
        if not self._is_untouched():
            # Most changes are of a mode or a number, and those need no walk.
            for slot in self._slots:
                if issubclass(type(slot.value), PLAIN) and (now := slot.holder.get(slot.key)) is not slot.value:
                    if token_of(now) != token_of(slot.value):
                        return False
                    slot.value = now
            self._list_checks()
            if not self._is_untouched():
                if self._tokens(walk := self._walk()) != self.tokens:
                    return False
                self._watch(walk)
        if not self._loose:
            return True
        values, assumed = self.values(), self.assumptions
        with without_subclasses():
            if any(kind_of(values[path], kind) != kind for path, kind in assumed.loose.items() if path in values):
                return False
        try:
            return all(formula.at(values) == outcome for formula, outcome in assumed.conditions.items())
        except (ArithmeticError, ValueError):  # The model raises it too, when it is captured again.
            return False

    def values(self) -> dict[str, Any]:
        """What is now at each loose path."""
        if self.pinned is not None:
            return self.pinned
        return {slot.path: slot.holder.get(slot.key) for slot in self._loose}

    def reached(self) -> list[Any]:
        """Everything that they compare."""
        return [slot.value for slot in self._slots]

    def numbers(self) -> dict[str, Any]:
        """The numbers that the program takes as inputs, on which all ranks must agree."""
        values = self.values() if self._loose else {}
        return {path: values[path] for path in self._used if is_number(values[path])}

    def feed(self) -> None:
        """Give the program its inputs. Call it when the guards hold."""
        if self._loose:
            self.assumptions.inputs.fill(self.values())

    def write(self, outputs: Mapping[str, torch.Tensor], device: torch.device) -> None:
        """After a step, assign what forward would have."""
        if (writes := self.assumptions.writes).changes or writes.output:
            tensors = self.subject.tensors
            writes.apply(self._holders, Results(self.values(), outputs, lambda name: tensors[name].tensor, device))

    def changes(self) -> dict[str, tuple[Any, Any]]:
        """Each path at which the guards fail, with what was there and what is now, where a slot has those."""
        walk = self._walk()
        now, then = self._tokens(walk), {slot.path: slot.value for slot in self._slots}
        paths = [path for path in (*self.tokens, *now) if self.tokens.get(path) != now.get(path)]
        values = {path: slot.value for path, slot in walk.slots.items()}
        paths = [path if path in values else path.removesuffix(".data") for path in paths]
        for formula, outcome in self.assumptions.conditions.items():
            if all(is_number(values.get(path)) for path in formula.paths) and _outcome(formula.at, values) != outcome:
                paths += formula.paths
        return {path: (then.get(path), values.get(path)) for path in paths}

    def agree_with(self, other: Guards) -> bool:
        """Whether another copy of the model has the same plain values and outside tensors, so can share a program."""
        return self._baked_in() == other._baked_in() and self.hold()

    def _baked_in(self) -> dict[str, Hashable]:
        return {
            slot.path: self.tokens[slot.path]
            for slot in self._slots
            if issubclass(type(slot.value), (*PLAIN, torch.Tensor, FunctionType))
        }

    def _walk(self) -> Walk:
        subject = self.subject
        walk = Walk(subject.roots(self._constants), {id(entry.tensor): n for n, entry in subject.tensors.items()})
        for event in self.assumptions.events:
            walk.note(event)
        for path, slot in walk.slots.items():
            if isinstance(tensor := slot.value, torch.Tensor) and id(tensor) not in walk.own:
                if path in self.assumptions.read_values:
                    walk.probes[f"the values of {path}"] = partial(_values_of, tensor)
                elif path not in self.assumptions.loose and has_memory(tensor):
                    walk.probes[f"{path}.data"] = tensor.data_ptr  # The program holds an alias.
        walk.probes["the global forward hooks"] = global_forward_hooks
        walk.probes["the hooks of tensors"] = subject.hooked_tensors
        walk.probes["the default dtype"] = torch.get_default_dtype
        walk.probes["the choice of sdpa_kernel"] = chosen_backends
        if self.assumptions.reads_flags:
            walk.probes["requires_grad"] = subject.gradient_flags
        return walk

    def _tokens(self, walk: Walk) -> dict[str, Hashable]:
        assumed, tokens = self.assumptions, walk.tokens()
        # A loose value must be there, whatever it is.
        tokens |= {path: None for path in assumed.loose if path in tokens}
        return {path: token for path, token in tokens.items() if not _is_under(path, assumed.unread)}

    def _watch(self, walk: Walk) -> None:
        assumed = self.assumptions
        self._holders = walk.holders
        self._loose = [slot for path, slot in walk.slots.items() if path in assumed.loose]
        formulas = [*(formula for formula, _ in assumed.inputs.tensors), *assumed.inputs.passed]
        self._used = sorted({path for formula in formulas for path in formula.paths})
        self._slots = [s for path, s in walk.slots.items() if path in self.tokens and path not in assumed.loose]
        self._list_checks()
        objects = [slot.value for slot in self._slots if isinstance(slot.value, torch.nn.Module)]
        self._objects, self._classes = objects, list(map(type, objects))
        sized = [h for h in walk.holders.values() if not isinstance(h, FieldHolder | TupleHolder)]
        sized = [holder for holder in sized if not holder.path.endswith(HOOK_OPTIONS)]
        self._sized = [_container(h) for h in sized if h.is_read or isinstance(_container(h), Mapping)]
        self._lengths = list(map(len, self._sized))
        self._probes = [(read, self.tokens[path]) for path, read in walk.probes.items() if path in self.tokens]
        self._probes += [(h.target.copy, h.target.copy()) for h in sized if isinstance(h, SetHolder)]

    def _list_checks(self) -> None:
        fields = [slot for slot in self._slots if isinstance(slot.holder, FieldHolder)]
        entries = [slot for slot in self._slots if not isinstance(slot.holder, FieldHolder | TupleHolder)]
        entries = [slot for slot in entries if slot.key not in HOOK_OPTIONS]
        self._checks: list[tuple[Callable[..., Any], list[Any], list[Any], list[Any]]] = [
            (read, [_container(slot.holder) for slot in slots], [s.key for s in slots], [s.value for s in slots])
            for read, slots in ((getitem, entries), (getattr, fields))
        ]

    def _is_untouched(self) -> bool:
        try:
            return (
                list(map(len, self._sized)) == self._lengths
                and all(all(map(is_, map(read, places, keys), held)) for read, places, keys, held in self._checks)
                and list(map(type, self._objects)) == self._classes
                and all(read() == token for read, token in self._probes)
            )
        except (LookupError, AttributeError, ValueError):
            return False


def _values_of(tensor: torch.Tensor) -> str:
    return repr(tensor.tolist())


def _container(holder: Any) -> Any:
    return vars(holder.target) if isinstance(holder, ClassHolder) else holder.target


def _is_under(path: str, unread: set[str]) -> bool:
    if not unread:
        return False
    path = path.removeprefix("the keys of ")
    return path in unread or any(path.startswith((f"{root}[", f"{root}.")) for root in unread)


def _outcome(compute: Callable[[Any], Any], values: Any) -> Any:
    try:
        return compute(values)
    except (ArithmeticError, ValueError):
        return None

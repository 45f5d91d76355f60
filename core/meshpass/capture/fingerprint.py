"""Noticing, cheaply, when the model is no longer the one that was captured."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from meshpass._torch import forward_hooks, has_backward_hooks, module_slots, without_subclasses
from meshpass.capture.python_state import SCALARS
from meshpass.capture.subject import Subject
from meshpass.errors import MeshpassError


class Fingerprint:
    """Reads the plain values that a program has baked in, so that a changed one selects another program."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._survey()
        self._slots = [slots for module in subject.modules for slots in module_slots(module)]
        self._children = [slots for module in subject.modules if (slots := module_slots(module)[2])]
        self._forward_hooks = [hooks for module in subject.modules for hooks in forward_hooks(module)]
        self._tensors = subject.held()
        self._structure = self._read_structure()

    def _survey(self) -> None:
        self._state = self._subject.python_state()
        self._holders = [holder for _, holder in self._state.holders]
        self._lengths = list(map(len, self._holders))

    def _read_settings(self) -> list[Any]:
        state = self._state
        with suppress(LookupError):
            unmoved = all([holder[key] is held for holder, key, held in state.links])  # noqa: C419
            if unmoved and self._lengths == list(map(len, self._holders)):
                return [holder[key] for holder, key in state.settings]
        self._survey()
        return [holder[key] for holder, key in self._state.settings]

    def _read_structure(self) -> tuple[list[int], list[object]]:
        return list(map(len, self._slots)), [child for slots in self._children for child in slots.values()]

    def read(self) -> Hashable:
        """Equal between two steps if the same program serves both."""
        if self._read_structure() != self._structure:
            raise MeshpassError(
                "The model's modules or tensors changed after the Engine was made.\n  Make a new Engine."
            )
        values = self._read_settings()
        values += [handle for hooks in filter(None, self._forward_hooks) for handle in hooks]
        with without_subclasses():  # A sharded parameter's stand-in would run Python for each attribute.
            values.append(has_backward_hooks(self._subject.modules, self._tensors))
        for variable in self._subject.loss_variables():
            inside = list(islice(variable.values(), 256)) if isinstance(variable, dict) else [variable]
            values += [held for held in inside if isinstance(held, (*SCALARS, torch.Tensor))]
        return tuple([value if isinstance(value, SCALARS) else _Identity(value) for value in values])


class _Identity:
    """Compares by identity, and keeps the object alive so that no other can take its id."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)

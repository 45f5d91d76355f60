"""Running code on real tensors for a trial, and taking back what it assigned."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from meshpass.capture.captured_module import CapturedModule
from meshpass.capture.guards.holders import Holder, SequenceHolder, SetHolder
from meshpass.capture.guards.observer import NOTHING_OPENED, Observer


class Rehearsal(Observer):
    """Watches `code`, or an object that holds it. Swapping the tensors of `subject` is no change."""

    def __init__(self, code: Any, device: torch.device, subject: CapturedModule | None = None) -> None:
        super().__init__({"model": code}, {}, NOTHING_OPENED, device)
        entries = subject.tensors.values() if subject else ()
        self._swapped = {(id(holder), key) for entry in entries for holder, key in entry.places}
        self._changes: list[tuple[Holder, dict[Any, Any], list[Any]]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run the code inside. What it assigns stays until `undo`."""
        imported = len(sys.modules)
        self._note_generators()
        sys.settrace(self._trace)
        try:
            yield
        finally:
            sys.settrace(self._outer_trace)
            self._changes = self._find_changes(imported)

    def _changed_keys(self, holder: Holder, now: dict[Any, Any]) -> list[Any]:
        return [key for key in super()._changed_keys(holder, now) if (id(holder.target), key) not in self._swapped]

    def undo(self) -> None:
        """Put the state back."""
        self._undo(self._changes)
        self._rewind()

    def shared_with(self, observer: Observer) -> str | None:
        """The path of something that the code has assigned and that the observer's code reads."""
        changed = {id(holder.target): (holder, keys) for holder, _, keys in self._changes}
        for holder in observer.holders.values():
            if id(holder.target) in changed and (holder.is_read or isinstance(holder, SequenceHolder | SetHolder)):
                return holder.path
        for slot in observer.slots.values():
            if slot.is_read and slot.key in changed.get(id(slot.holder.target), (None, ()))[1]:
                return slot.path
        return None

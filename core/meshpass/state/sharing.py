"""Engines whose models have tensors in common, as the two steps of a GAN do.

Each keeps the copies that its own programs want. The one that was called last has the model's tensors, and the next
takes them over, copying what has changed: locally where both lay a tensor out alike.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection
from dataclasses import dataclass, field

from meshpass.capture import CapturedModule
from meshpass.capture.placeholders import free, restore
from meshpass.distributed import Communicator
from meshpass.distributed.consistency import check_same_call
from meshpass.errors import MeshpassError
from meshpass.state.model_view import ModelView
from meshpass.state.sources import InMemory
from meshpass.state.store import Store

_CALL = "an Engine that shares modules"
_keepers: list[weakref.ref[Keeper]] = []


@dataclass(eq=False)
class _Shared:
    """One tensor. `current` has its name in each store whose values are up to date, the last to change it first."""

    shown_by: Keeper
    current: dict[Keeper, str] = field(default_factory=dict)


class Keeper:
    """One Engine's part in that. An Engine that shares nothing pays nothing."""

    def __init__(self, store: Store, view: ModelView, earlier: list[Keeper]) -> None:
        self._store, self._view = store, view
        self._shared: dict[str, _Shared] = {}
        self._has_all = True
        own = {id(entry.tensor): name for name, entry in store.subject.tensors.items()}
        for other in earlier:
            for theirs, entry in other._store.subject.tensors.items():
                if (name := own.get(id(entry.tensor))) is not None:
                    shared = other._shared.setdefault(theirs, self._shared.get(name) or _Shared(self, {other: theirs}))
                    shared.shown_by, shared.current[self], self._shared[name] = self, name, shared
                    other._store.shared.add(theirs)
            other._has_all = False
        store.shared.update(self._shared)
        _keepers[:] = [*(known for known in _keepers if known() is not None), weakref.ref(self)]

    @staticmethod
    def hand_over(subject: CapturedModule, world: Communicator) -> list[Keeper]:
        """Before a new Engine is made, have the earlier ones make its tensors whole. Returns those. Collective."""
        own = {id(entry.tensor) for entry in subject.tensors.values()}
        earlier = [
            keeper
            for known in _keepers
            if (keeper := known()) and not own.isdisjoint(map(id, keeper._store.subject.held()))
        ]
        # One that the script has dropped may be gone on some ranks only.
        if len(set(world.gather_objects(len(earlier)))) > 1:
            return []
        for keeper in earlier:
            keeper.claim()
            keeper._view.take_edits()
            for name, entry in keeper._store.subject.tensors.items():
                if id(entry.tensor) in own and keeper._store.is_spread(name):
                    restore(entry.tensor, keeper._store.whole(name).clone())
            keeper._view.note_unedited()
            keeper._note_changes(keeper._shared)
        return earlier

    def retire(self) -> None:
        """The model is whole for good, so a later Engine has nothing to take over."""
        _keepers.remove(weakref.ref(self))

    def claim(self) -> None:
        """Have this Engine's copies current, and the model's tensors its own. Collective, if another has had them."""
        if self._has_all:
            return
        store = self._store
        taken = {name: shared for name, shared in self._shared.items() if shared.shown_by is not self}
        for other in dict.fromkeys(shared.shown_by for shared in taken.values()):
            other._give_up()
        edited = set(self._view.edited(among=store.subject.tensors.keys() - taken.keys()))
        for name, shared in taken.items():
            if self not in shared.current:
                source, theirs = next(iter(shared.current.items()))
                self._copy(name, source._store, theirs)
            shared.shown_by, shared.current[self] = self, name
            tensor, shown = store.subject.tensors[name].tensor, store.shown_copy(name)
            if shown is None:
                free(tensor, name, store.shards.device)
            else:
                restore(tensor, store.tensors[shown.name])
        self._view.note_unedited(but=edited)
        store.changed.difference_update(taken)
        self._has_all = True

    def _give_up(self) -> None:
        if self._view.is_gathered:
            raise MeshpassError("Another Engine with these modules is inside `gathered`.\n  Leave that block first.")
        own = [name for name, shared in self._shared.items() if shared.shown_by is self]
        rows = check_same_call(self._store.shards.world, _CALL, [bool(self._view.edited(own))])
        if any(row[0] for row in rows):
            self._view.take_edits(own)
        self._note_changes(own)
        self._has_all = False

    def _note_changes(self, names: Collection[str]) -> None:
        for name in self._store.changed.intersection(names):
            self._shared[name].current = {self: name}
        self._store.changed.difference_update(names)

    def _copy(self, name: str, source: Store, theirs: str) -> None:
        store, kept = self._store, source.arrangements[theirs]
        if theirs in source.pending or not store.arrangements[name].copies:
            store.assign(name, source.pending.get(theirs) or InMemory(source.whole(theirs).clone()))
            return
        true, whole = kept.copies[0], None
        store.pending.pop(name, None)
        for copy in store.arrangements[name].copies:
            target = store.tensors[copy.name]
            alike = (one for one in kept.copies if one.dist == copy.dist and one.dtype in (copy.dtype, true.dtype))
            if (found := next(alike, None)) is not None:
                values = source.tensors[found.name]
            else:
                whole = (
                    source.shards.gather(source.tensors[true.name], kept.shape, true.dist) if whole is None else whole
                )
                values = store.shards.own(InMemory(whole), copy.dist)
            if values.data_ptr() != target.data_ptr():
                target.copy_(values)

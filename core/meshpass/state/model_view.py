"""The user's model as a window on the store: noticing edits to it, and making it whole for a while."""

from __future__ import annotations

from collections.abc import Collection

import torch

from meshpass._torch import version, without_subclasses
from meshpass.capture.placeholders import Placeholder, free, restore
from meshpass.distributed.consistency import all_or_none, check_same_call, require_same
from meshpass.errors import MeshpassError, RankError
from meshpass.state.store import Store


class ModelView:
    """Notices what the user writes to the model.

    Attributes:
        is_gathered: true between `show` and `hide`.
        revision: grows when the model gains or loses a buffer.
        leaves_plain_weights: as under DDP, a write to a parameter that is its own only copy stays on its rank.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._entries, self._shards = store, store.subject.tensors, store.shards
        self.is_gathered = self.leaves_plain_weights = False
        self.revision = 0
        self.note_unedited()

    @property
    def is_spread(self) -> bool:
        """Whether reading the whole model takes every rank."""
        return not self.is_gathered and any(map(self._store.is_spread, self._entries))

    def _current_stamps(self) -> tuple[list[int], ...]:
        held = self._store.subject.held()
        with without_subclasses():  # A placeholder would run Python for each attribute.
            return list(map(id, held)), list(map(version, held)), list(map(torch.Tensor.data_ptr, held))

    def note_unedited(self, but: Collection[str] = ()) -> None:
        """Take the model's tensors as they are now to be the Engine's own doing."""
        self._names, self._stamps = list(self._entries), self._current_stamps()
        for name in but:
            self._stamps[1][self._names.index(name)] = -1

    def edited(self, among: Collection[str] | None = None) -> list[str]:
        """The tensors that the user has written to or replaced since."""
        stamps = self._current_stamps()
        if stamps == self._stamps:
            return []
        before = dict(zip(self._names, zip(*self._stamps, strict=True), strict=True))
        edited = []
        for (name, entry), new in zip(self._entries.items(), zip(*stamps, strict=True), strict=True):
            old, kept = before.get(name, new), self._store.arrangements[name]
            is_same_object, is_placeholder = old[0] == new[0], isinstance(entry.tensor, Placeholder)
            if old == new or (is_same_object and is_placeholder) or (among is not None and name not in among):
                continue
            if self.leaves_plain_weights and entry.is_parameter and old[::2] == new[::2] and self._store.is_plain(name):
                self._store.changed.add(name)
                continue
            replaced = entry.is_parameter and not is_same_object
            if (
                replaced
                or is_placeholder
                or (tuple(entry.tensor.shape), entry.tensor.dtype) != (kept.shape, kept.dtype)
            ):
                raise MeshpassError(
                    f"{name} was replaced, reshaped or cast after the Engine was made.\n"
                    "  Write to it in place, as load_state_dict does, or make a new Engine."
                )
            edited.append(name)
        return edited

    def take_edits(self, among: Collection[str] | None = None) -> None:
        """Give every rank each edited tensor, as the first rank that edited it has it. Collective."""
        store, world = self._store, self._shards.world
        self._follow_structure()
        store.optimizer.take_edits()
        editors: dict[str, int] = {}
        for rank, names in enumerate(world.gather_objects(all_or_none(world, lambda: self.edited(among)))):
            editors |= {name: rank for name in names if name not in editors}
        for name, rank in editors.items():
            kept, own, shown = store.arrangements[name], self._entries[name].tensor, store.shown_copy(name)
            whole = torch.empty(kept.shape, dtype=kept.dtype, device=world.device)
            whole = self._shards.broadcast(whole.copy_(own.detach()) if rank == world.rank else whole, rank)
            store.follow_memory(name)
            store.take_edit(name, whole)
            if shown is None and self.is_gathered:
                own.data = whole
            elif shown is None:
                free(own, name, world.device)
        if editors:
            store.optimizer.point_at_targets()
        self.note_unedited(() if among is None else self.edited(self._entries.keys() - set(among)))

    def _follow_structure(self) -> None:
        store, world = self._store, self._shards.world
        came, went = all_or_none(world, store.subject.refresh)
        require_same(world.gather_objects([*came, *went]), RankError, "buffers", "Change the model on every rank.")
        for name in went:
            store.remove(name)
        for name in came:
            store.add(name)
        self.revision += bool(came or went)

    def show(self) -> None:
        """Make every tensor of the model whole. Collective."""
        self.take_edits()
        for name, entry in self._entries.items():
            if self._store.is_spread(name):
                whole = self._store.whole(name)
                if self._store.shown_copy(name) is None:
                    restore(entry.tensor, whole)
        self.is_gathered = True
        self.note_unedited()

    def refresh_copies(self) -> None:
        """Have this rank's second copies follow the model. A view from before the Engine writes without a stamp."""
        unedited = not self.edited()
        for name, entry in self._entries.items():
            if len(self._store.arrangements[name].copies) > 1:
                self._store.take_edit(name, entry.tensor.detach())
        if unedited:
            self.note_unedited()

    def hide(self) -> None:
        """Undo `show`, keeping whatever was written to the model meanwhile. Collective."""
        check_same_call(self._shards.world, "the end of gathered")
        self.take_edits()
        self.is_gathered = False
        for name, entry in self._entries.items():
            # Writes through `.data` leave no stamp, so every shard is taken again.
            if self._store.is_spread(name) or len(self._store.arrangements[name].copies) > 1:
                self._store.take_edit(name, entry.tensor.detach())
                if self._store.shown_copy(name) is None:
                    free(entry.tensor, name, self._shards.device)
        self.note_unedited()

    def state_dict(self, keeps: bool, trainable_only: bool) -> dict[str, torch.Tensor]:
        """Whole CPU copies, if this rank `keeps` them. Collective if the model is spread."""
        subject, copies = self._store.subject, dict[str, torch.Tensor]()
        names = subject.state_dict_names()
        others = subject.state_as_held(keep_vars=True) if None in names.values() and not trainable_only else {}
        state, world = {}, self._shards.world
        keepers = [row[0] for row in world.gather_numbers([keeps])] if self.is_spread else []
        root = keepers.index(1) if sum(keepers) == 1 else None
        for key, name in names.items():
            if trainable_only and (name is None or not self._entries[name].tensor.requires_grad):
                continue
            if name is not None and name not in copies:
                is_spread = self._store.is_spread(name) and not self.is_gathered
                whole = self._store.whole(name, root) if is_spread else self._entries[name].tensor
                copies[name] = whole.detach().to("cpu", copy=True) if keeps else whole.new_empty(0)
            state[key] = others[key] if name is None else copies[name]
        return state if keeps else {}

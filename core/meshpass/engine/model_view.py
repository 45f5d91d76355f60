"""The user's model as a window on the store: noticing edits to it, and making it whole for a while."""

from __future__ import annotations

import torch

from meshpass._torch import version
from meshpass.engine.absent import AbsentTensor, make_absent, make_present
from meshpass.engine.agreement import together
from meshpass.engine.store import Store
from meshpass.errors import MeshpassError


class ModelView:
    """`is_gathered` is true between `show` and `hide`."""

    def __init__(self, store: Store) -> None:
        self._store, self._entries, self._pieces = store, store.subject.tensors, store.pieces
        self.is_gathered = False
        self.note_unedited()

    @property
    def is_spread(self) -> bool:
        """Whether reading the whole model takes every rank."""
        return not self.is_gathered and any(map(self._store.is_spread, self._entries))

    def _current_stamps(self) -> list[tuple[int, ...]]:
        held = self._store.subject.held()
        return [(id(t),) if isinstance(t, AbsentTensor) else (id(t), version(t), t.data_ptr()) for t in held]

    def note_unedited(self) -> None:
        """Take the model's tensors as they are now to be the Engine's own doing."""
        self._stamps = self._current_stamps()

    def edited(self) -> list[str]:
        """The tensors that the user has written to or replaced since."""
        stamps = self._current_stamps()
        if stamps == self._stamps:
            return []
        rows = zip(self._entries, self._stamps, stamps, strict=True)
        same_objects = {name: old[0] == new[0] for name, old, new in rows if old != new}
        for name, is_same_object in same_objects.items():
            entry, kept = self._entries[name], self._store.arrangements[name]
            replaced = entry.is_parameter and not is_same_object
            changed = (tuple(entry.tensor.shape), entry.tensor.dtype) != (kept.shape, kept.dtype)
            if replaced or changed or isinstance(entry.tensor, AbsentTensor):
                raise MeshpassError(
                    f"{name} was replaced, reshaped or cast after the Engine was made.\n"
                    "  Write to it in place, as load_state_dict does, or make a new Engine."
                )
        return list(same_objects)

    def take_edits(self) -> None:
        """Give every rank each edited tensor, as the first rank that edited it has it. Collective."""
        store, world = self._store, self._pieces.world
        editors: dict[str, int] = {}
        for rank, names in enumerate(world.gather_objects(together(world, self.edited))):
            editors |= {name: rank for name in names if name not in editors}
        for name, rank in editors.items():
            kept, own, shown = store.arrangements[name], self._entries[name].tensor, store.shown_copy(name)
            whole = torch.empty(kept.shape, dtype=kept.dtype, device=world.device)
            store.take_edit(
                name, self._pieces.broadcast(whole.copy_(own.detach()) if rank == world.rank else whole, rank)
            )
            if shown is None and not self.is_gathered:
                make_absent(own, name, world.device)
            else:
                own.data = whole if shown is None else store.tensors[shown.name]
        self.note_unedited()

    def show(self) -> None:
        """Make every tensor of the model whole. Collective."""
        self.take_edits()
        for name, entry in self._entries.items():
            if self._store.is_spread(name):
                whole = self._store.whole(name)
                if self._store.shown_copy(name) is None:
                    make_present(entry.tensor, whole)
        self.is_gathered = True
        self.note_unedited()

    def hide(self) -> None:
        """Undo `show`, keeping whatever was written to the model meanwhile. Collective."""
        self.take_edits()
        self.is_gathered = False
        for name, entry in self._entries.items():
            # Writes through `.data` leave no stamp, so every piece is taken again.
            if self._store.is_spread(name) or len(self._store.arrangements[name].copies) > 1:
                self._store.take_edit(name, entry.tensor.detach())
                if self._store.shown_copy(name) is None:
                    make_absent(entry.tensor, name, self._pieces.device)
        self.note_unedited()

    def state_dict(self, keeps: bool, trainable_only: bool) -> dict[str, torch.Tensor]:
        """Whole CPU copies, if this rank `keeps` them. Collective if the model is spread."""
        names = {id(entry.tensor): name for name, entry in self._entries.items()}
        copies: dict[str, torch.Tensor] = {}
        state = {}
        for key, tensor in self._store.subject.model.state_dict(keep_vars=True).items():
            if trainable_only and not getattr(tensor, "requires_grad", False):
                continue
            if (name := names.get(id(tensor))) is not None and name not in copies:
                whole = self._store.whole(name) if self._store.is_spread(name) and not self.is_gathered else tensor
                copies[name] = whole.detach().to("cpu", copy=True) if keeps else whole.new_empty(0)
            state[key] = tensor if name is None else copies[name]
        return state if keeps else {}

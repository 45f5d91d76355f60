"""Saving. The files go into a new folder, and replacing the manifest is the one step that commits them."""

from __future__ import annotations

import secrets
import shutil
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from meshpass.distributed.consistency import all_or_none
from meshpass.errors import CheckpointError
from meshpass.state.checkpoint.background import Meeting, Saving
from meshpass.state.checkpoint.commit import Retention, commit, sweep
from meshpass.state.checkpoint.contents import Snapshot, held_by, manifest_of, reduced_states
from meshpass.state.checkpoint.folder import begin, is_under_way, require_writable
from meshpass.state.checkpoint.manifest import Manifest, file_name
from meshpass.state.checkpoint.part import Held, Part
from meshpass.state.checkpoint.reader import InCheckpoint, Reader
from meshpass.state.sources import Source
from meshpass.state.store import Store

Manner = Literal["blocking", "background", "unkillable"]
"""The last blocks too, and goes on if the rank is killed once the state has been copied."""


class Saver:
    """Writes the checkpoints of one store. `ours` names the data folders that its run has saved or loaded."""

    def __init__(self, store: Store, timeout: float) -> None:
        self._store, self._world, self._timeout = store, store.shards.world, timeout
        self._staging: dict[str, torch.Tensor] = {}
        self.ours: set[str] = set()

    def check(self, folder: Path, snapshot: Snapshot) -> None:
        """Raise now what a later save would. Collective."""
        all_or_none(self._world, lambda: require_writable(folder))
        all_or_none(self._world, lambda: manifest_of(self._store, snapshot, f"data-{0:016}", []))

    def save(self, folder: Path, snapshot: Snapshot, retention: Retention, manner: Manner) -> Saving:
        """Write a checkpoint, or leave the folder's earlier one as it was. No errand may be under way. Collective."""
        world, store = self._world, self._store
        sources = [*store.pending.values(), *store.optimizer.sources()]
        waiting = [one for one in sources if isinstance(one, InCheckpoint) and one.is_under(folder)]
        names, any_waiting = zip(*world.gather_objects((f"data-{secrets.token_hex(8)}", bool(waiting))), strict=True)
        folder, manner = folder.absolute(), "blocking" if any(any_waiting) else manner
        data, reduced, saving = folder / names[0], reduced_states(store), Saving(world, names[0])
        try:
            all_or_none(world, lambda: None if world.rank else _begin(data))
            helds, part = all_or_none(world, partial(self._gathered, data, snapshot, reduced, manner))
            reports = world.gather_objects(part.report)
            files = [file_name(data.name, rank) for rank, report in enumerate(reports) if report.elements]
            manifest = all_or_none(
                world, lambda: None if world.rank else manifest_of(store, snapshot, data.name, reports)
            )
            if manner == "blocking":
                all_or_none(world, partial(part.write, data))
                all_or_none(world, partial(_read_unsaved, waiting, helds))
        except CheckpointError:
            if world.rank == 0:
                shutil.rmtree(data, ignore_errors=True)
            raise
        self.ours.add(data.name)
        if manner == "blocking":
            done = all_or_none(world, lambda: manifest and commit(folder, manifest, files, retention))
            place, notices = world.gather_objects(done)[0] or (folder, [])
            if any(any_waiting):
                all_or_none(world, partial(_follow, waiting, helds, place))
            all_or_none(world, lambda: None if world.rank else sweep(place, retention.keep))
            saving.settle(lambda: notices)
            saving.result()
            return saving
        meeting = Meeting(world, data, self._timeout)
        finish = partial(_commit_and_sweep, folder, manifest, files, retention)
        rest = partial(meeting.attend, partial(part.write, data), files, finish)
        if manner == "unkillable":
            saving.settle(partial(meeting.outliving_this_process, rest))
            saving.result()
        else:
            world.errands.start(partial(saving.settle, rest))
            world.gather_numbers([0])  # Whoever waits for the result then depends on no other rank's script.
        return saving

    def _gathered(
        self, data: Path, snapshot: Snapshot, reduced: dict[str, Source], manner: Manner
    ) -> tuple[list[Held], Part]:
        if not is_under_way(data):
            raise CheckpointError(
                f"Rank {self._world.rank} cannot see {data}, which rank 0 has made.\n"
                "  Save to one folder that all hosts share."
            )
        helds = list(held_by(self._store, reduced, snapshot.trainable_only))
        part = Part(self._world.rank, helds)
        if manner == "unkillable":  # A fork does not inherit pinned memory.
            self._staging = {key: buffer for key, buffer in self._staging.items() if self._world.device.type == "cpu"}
        if manner != "blocking":
            part.copy_into(self._staging, may_pin=manner == "background")
        return helds, part


def _begin(data: Path) -> None:
    require_writable(data.parent)
    begin(data)


def _commit_and_sweep(folder: Path, manifest: Manifest | None, files: list[str], retention: Retention) -> list[str]:
    assert manifest is not None
    place, notices = commit(folder, manifest, files, retention)
    sweep(place, retention.keep)
    return notices


def _read_unsaved(waiting: list[InCheckpoint], helds: list[Held]) -> None:
    for source in set(waiting) - {held.value for held in helds if isinstance(held.value, InCheckpoint)}:
        source.move_to_memory()


def _follow(waiting: list[InCheckpoint], helds: list[Held], folder: Path) -> None:
    """NFS cannot remove a file that is open, so loaded values that are yet unread move to the new checkpoint."""
    reader, moving = Reader(folder), set(waiting)
    stored = {one.key: one for _, one in reader.manifest.stored_tensors(True)}
    for held in helds:
        if isinstance(held.value, InCheckpoint) and held.value in moving:
            held.value.move_to(reader, stored["/".join(held.address)])

"""Saving. The files go into a new folder, and replacing the manifest is the one step that commits them."""

from __future__ import annotations

import secrets
import shutil
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from meshpass.distributed.consistency import all_or_none
from meshpass.errors import CheckpointError, MeshpassWarning
from meshpass.layout import Box, DistAttr, Shape, local_shape
from meshpass.state.checkpoint.extras import (
    EXTRA_STATE,
    adapter_of,
    has_own_state_dict,
    own_state_dict,
    with_extra_state,
)
from meshpass.state.checkpoint.folder import begin, commit, committed, flush, require_writable, writing
from meshpass.state.checkpoint.manifest import MANIFEST, Manifest, checksum
from meshpass.state.checkpoint.values import dtype_name, encode
from meshpass.state.optimizer_state import is_per_element
from meshpass.state.several import kind_of
from meshpass.state.sources import InMemory, Source, whole_box
from meshpass.state.store import Store
from meshpass.state.transformers_names import transformers_class

_NOT_FINITE = "not-finite"
Address = tuple[str, ...]
"""Where a tensor goes in the manifest, such as `("optimizer", "head.weight", "exp_avg")`."""


@dataclass(frozen=True)
class Snapshot:
    """What is saved beside the store."""

    scheduler: Any
    seed: int
    steps: int
    loop: Any
    extra: Any
    trainable_only: bool


def check_saveable(folder: Path, store: Store, snapshot: Snapshot) -> None:
    """Raise now what a later save would. Collective."""
    all_or_none(store.shards.world, lambda: require_writable(folder))
    all_or_none(store.shards.world, lambda: _manifest(store, snapshot, []))


def save(folder: Path, store: Store, snapshot: Snapshot, ours: Collection[str] | None = None) -> str:
    """Write a checkpoint, or leave the folder's earlier one as it was. Returns its data folder's name. Collective.

    Weights that are not finite never replace a checkpoint. With `ours`, the data folders that this run has saved or
    loaded, neither does anything replace another run's.
    """
    world = store.shards.world
    all_or_none(world, lambda: require_writable(folder))
    earlier = world.gather_objects(None if world.rank else committed(folder))[0]
    if earlier is not None and (broken := next(filter(None, world.gather_objects(_not_finite(store))), None)):
        _warn(
            f"{broken} is not finite after step {snapshot.steps}, so the checkpoint of step {earlier[1]} stays in "
            f"{folder}, and this one goes to {folder / _NOT_FINITE}.\n  Resume from the first."
        )
        return _write(folder / _NOT_FINITE, store, snapshot, keeps_earlier=False)
    return _write(folder, store, snapshot, earlier is not None and ours is not None and earlier[0].isdisjoint(ours))


def _write(folder: Path, store: Store, snapshot: Snapshot, keeps_earlier: bool) -> str:
    world = store.shards.world
    data = world.gather_objects(f"data-{secrets.token_hex(8)}")[0]
    part = _Part(store, _reduced_states(store), f"{data}/rank-{world.rank:05}.safetensors")
    try:
        all_or_none(world, lambda: None if world.rank else begin(folder / data))
        all_or_none(world, lambda: part.write(folder, snapshot.trainable_only))
        reports = world.gather_objects((part.files, part.tensors, part.others))
        draft = folder / data / MANIFEST
        all_or_none(world, lambda: None if world.rank else _draft(draft, _manifest(store, snapshot, reports)))
    except CheckpointError:
        if world.rank == 0:
            shutil.rmtree(folder / data, ignore_errors=True)
        raise
    if aside := all_or_none(world, lambda: None if world.rank else commit(draft, keeps_earlier)):
        _warn(f"{folder} held the checkpoint of another run, now in {aside}.\n  To continue a run, pass resume=True.")
    return data


def _reduced_states(store: Store) -> dict[str, Source]:
    """A plugin's state may be a term on each rank. A checkpoint has what they add up to. Collective."""
    terms = [name for name, kept in store.arrangements.items() if kept.copies and kept.copies[0].dist.partial_axes]
    return {name: InMemory(store.whole(name)) for name in sorted(terms) if name not in store.pending}


def _warn(text: str) -> None:
    warnings.warn(text, MeshpassWarning, stacklevel=2)


def _not_finite(store: Store) -> str | None:
    """A ruined weight, optimizer state or written buffer. A buffer may be infinite on purpose."""
    for name in sorted(store.written & store.subject.tensors.keys() - store.pending.keys()):
        for copy in store.arrangements[name].copies[:1]:
            piece = store.tensors[copy.name]
            if not piece.isfinite().all() if store.subject.tensors[name].is_parameter else piece.isnan().any():
                return name
        for key, entry in store.optimizer.of(name).items():
            if isinstance(entry, torch.Tensor) and not entry.isfinite().all():
                return f"The optimizer's {key} of {name}"
    return None


class _Part:
    """One rank's file. Of the ranks that hold a piece, they take turns to write it."""

    def __init__(self, store: Store, reduced: dict[str, Source], file: str) -> None:
        self._whole = store.pending | reduced
        self._store, self._file, self._rank = store, file, store.shards.rank
        self._data: dict[str, torch.Tensor] = {}
        self._turn = 0
        self.files: dict[str, int] = {}
        self.tensors: dict[Address, dict[str, Any]] = {}
        self.others: dict[Address, Any] = {}

    def write(self, folder: Path, trainable_only: bool) -> None:
        store = self._store
        keys = state_dict_keys(store)
        for name, entry in store.subject.tensors.items():
            # A buffer that is neither in the state dict nor changed by steps comes from the model's code.
            if name in store.written or (name in keys and (entry.tensor.requires_grad or not trainable_only)):
                self._add_kept(("model", name), name)
                self._add_optimizer_state(name)
        for name in sorted((store.arrangements.keys() | store.pending.keys()) - store.subject.tensors.keys()):
            self._add_kept(("plugins", name), name)
        if self._data:
            path = folder / self._file
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                save_file(self._data, path)
                flush(path)
                self.files[self._file] = path.stat().st_size

    def _add_kept(self, address: Address, name: str) -> None:
        self._turn += 1
        if name in self._whole:
            self._add_source(address, self._whole[name])
        else:
            kept = self._store.arrangements[name]
            self._add_pieces(address, self._store.tensors[kept.copies[0].name], kept.shape, kept.copies[0].dist)

    def _add_optimizer_state(self, name: str) -> None:
        optimizer, kept = self._store.optimizer, self._store.arrangements[name]
        placed = optimizer.placed.get(name)
        dist = placed.dist if placed else self._store.shards.everywhere
        for key, entry in optimizer.of(name).items():
            address = ("optimizer", name, key)
            if isinstance(entry, Source):
                self._add_source(address, entry)
            elif not isinstance(entry, torch.Tensor):
                self.others[address] = encode(entry, f"The optimizer's {key} of {name}")
            elif is_per_element(key, entry, local_shape(kept.shape, dist, self._rank)):
                self._add_pieces(address, entry, kept.shape, dist)
            elif self._rank == dist.mesh.ranks[0]:
                self._add(address, tuple(entry.shape), whole_box(tuple(entry.shape)), entry)

    def _add_source(self, address: Address, source: Source) -> None:
        if self._turn % self._store.shards.world.size == self._rank:
            self._add(address, source.shape, whole_box(source.shape), source.read(whole_box(source.shape)))

    def _add_pieces(self, address: Address, piece: torch.Tensor, shape: Shape, dist: DistAttr) -> None:
        for box, holders in (self._store.shards.holders(shape, dist) or {whole_box(shape): [0]}).items():
            if holders[self._turn % len(holders)] == self._rank:
                self._add(address, shape, box, piece)

    def _add(self, address: Address, shape: Shape, box: Box, piece: torch.Tensor) -> None:
        self.tensors[address] = stored = {"shape": shape, "dtype": dtype_name(piece.dtype), "pieces": []}
        if piece.numel():
            key, piece = "/".join(address), piece.detach().cpu().contiguous()
            # safetensors refuses tensors that share memory, as views of one buffer do.
            self._data[key] = piece if piece.nbytes == piece.untyped_storage().nbytes() else piece.clone()
            stored["pieces"] = [{"file": self._file, "key": key, "box": box, "sha256": checksum(piece)}]


def state_dict_keys(store: Store) -> dict[str, list[str]]:
    """The keys under which the model's state dict, or a loss module's, has each tensor."""
    subject, keys = store.subject, {}  # type: ignore[var-annotated]
    extra = {id(module) for module in with_extra_state(subject.model).values()}
    for key, name in subject.state_dict_names().items():
        path, _, last = key.rpartition(".")
        if last == EXTRA_STATE and id(subject.model.get_submodule(path)) in extra:
            continue
        if name is None:
            raise CheckpointError(
                f"The model's state dict has {key!r}, which is not a parameter or buffer.\n"
                "  Make it a buffer, or keep it out of the state dict and pass it to save as `extra`."
            )
        keys.setdefault(name, []).append(key)
    return {name: [] for name, entry in subject.tensors.items() if entry.is_parameter} | keys


def _manifest(store: Store, snapshot: Snapshot, reports: list[Any]) -> Manifest:
    files: dict[str, int] = {}
    tree: dict[str, Any] = {"model": {}, "plugins": {}, "optimizer": {}, "others": {}}
    for own_files, tensors, others in reports:
        files |= own_files
        for (*path, last), stored in tensors.items():
            branch = tree
            for step in path:
                branch = branch.setdefault(step, {})
            branch.setdefault(last, {**stored, "pieces": []})["pieces"] += stored["pieces"]
        for (_, name, key), value in others.items():
            tree["others"].setdefault(name, {}).setdefault(key, value)
    keys = state_dict_keys(store)
    for name, stored in tree["model"].items():
        stored.update(model_dtype=dtype_name(store.arrangements[name].dtype), keys=keys.get(name, []))
    optimizer: dict[str, Any] | None = None
    if store.optimizer.local is not None:
        groups = [
            (names, encode({key: value for key, value in group.items() if key != "params"}, "A parameter group"))
            for names, group in store.optimizer.groups()
        ]
        kind = kind_of(store.optimizer.local.optimizer)
        optimizer = {"kind": kind, "groups": groups, "tensors": tree["optimizer"], "others": tree["others"]}
        if has_own_state_dict(store.optimizer.local.optimizer):
            optimizer["own"] = encode(own_state_dict(store.optimizer.local), "The optimizer's state dict")
    scheduler, describe = (
        snapshot.scheduler,
        getattr(getattr(store.subject.model, "config", None), "to_json_string", None),
    )
    return Manifest.model_validate(
        {
            "files": files,
            "model": {name: tree["model"][name] for name in store.subject.tensors if name in tree["model"]},
            "trainable_only": snapshot.trainable_only,
            "model_config_json": describe() if describe else None,
            "model_class": transformers_class(store.subject.model),
            "plugins": tree["plugins"],
            "optimizer": optimizer,
            "scheduler": scheduler and (kind_of(scheduler), encode(scheduler.state_dict(), "The scheduler's state")),
            "seed": snapshot.seed,
            "steps": snapshot.steps,
            "loop": encode(snapshot.loop, "The state of fit's callbacks"),
            "extra": encode(snapshot.extra, "extra"),
            "extra_state": {
                key: encode(module.get_extra_state(), key)
                for key, module in with_extra_state(store.subject.model).items()
            },
            "adapter": adapter_of(store.subject),
        }
    )


def _draft(draft: Path, manifest: Manifest) -> None:
    folder = draft.parent.parent
    for name in manifest.files:
        if not (folder / name).is_file():
            raise CheckpointError(f"Rank 0 cannot see {folder / name}.\n  Save to one folder that all hosts share.")
    with writing(draft):
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(manifest.to_text())
        for path in (draft, draft.parent, folder):
            flush(path)

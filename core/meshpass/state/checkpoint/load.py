"""Loading. Everything is checked, on every rank, before anything changes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any

from meshpass.distributed.consistency import all_or_none, digest, require_same
from meshpass.errors import CheckpointError, MeshpassWarning
from meshpass.state.checkpoint.contents import state_dict_keys
from meshpass.state.checkpoint.extras import has_own_state_dict, with_extra_state
from meshpass.state.checkpoint.manifest import Manifest, StoredOptimizer
from meshpass.state.checkpoint.reader import Reader
from meshpass.state.checkpoint.values import decode
from meshpass.state.several import kind_of
from meshpass.state.store import Store

_OWN_SETTINGS = ("fused", "foreach", "capturable", "differentiable")
"""How an update is computed is the loading job's choice, not the checkpoint's."""


@dataclass
class Loaded:
    """What `engine.load` found.

    Attributes:
        extra: what was passed to `save`.
        skipped: with `strict=False`, a line for each thing that was left out, with the reason.
        steps: the updates made before the checkpoint was saved.
    """

    extra: Any = None
    skipped: list[str] = field(default_factory=list)
    steps: int = 0


def load(reader: Reader, store: Store, scheduler: Any, strict: bool, load_optimizer: bool) -> Loaded:
    """Put a checkpoint's values into the store, the optimizer and the scheduler. Collective."""
    world, manifest = store.shards.world, reader.manifest
    asked = world.gather_objects((digest(manifest.files), strict, load_optimizer))
    require_same(asked, CheckpointError, "checkpoints or options", "Load one shared folder in the same way.")
    loaded = Loaded(decode(manifest.extra), steps=manifest.steps)
    names = _matching_tensors(manifest, store, loaded.skipped)
    optimizer = _matching_optimizer(manifest, store, loaded.skipped) if load_optimizer else None
    scheduled = load_optimizer and scheduler is not None and _scheduler_matches(manifest, scheduler, loaded.skipped)
    keepers = with_extra_state(store.subject.model)
    loaded.skipped += [f"{key} is missing from the checkpoint" for key in keepers if key not in manifest.extra_state]
    loaded.skipped += [
        f"{key} is in the checkpoint, but not in the model" for key in manifest.extra_state if key not in keepers
    ]
    if strict and loaded.skipped:
        listing = "".join(f"\n  {line}" for line in loaded.skipped[:10])
        raise CheckpointError(
            f"{reader.folder} does not fit this job, in {len(loaded.skipped)} places:{listing}\n"
            "  Pass strict=False to load the rest, or load_optimizer=False for just the weights."
        )
    all_or_none(world, lambda: reader.verify(optimizer is not None, world.rank, world.size))

    store.has_sources = True
    for name, stored_name in names.items():
        store.assign(name, reader.source(manifest.model[stored_name]))
        if not manifest.model[stored_name].keys:
            store.written.add(name)
    for name, stored in manifest.plugins.items() if load_optimizer else ():
        if name not in store.arrangements or store.arrangements[name].shape == stored.shape:
            store.assign(name, reader.source(stored))
    for key in keepers.keys() & manifest.extra_state.keys():
        keepers[key].set_extra_state(decode(manifest.extra_state[key]))
    if optimizer is not None:
        _load_own_state_dict(optimizer, store)
        for (members, group), (_, settings) in zip(store.optimizer.groups(), optimizer.groups, strict=True):
            group.update({key: value for key, value in decode(settings).items() if key not in _OWN_SETTINGS})
            for name in (name for name in members if name in names):
                tensors, others = (part.get(names[name], {}) for part in (optimizer.tensors, optimizer.others))
                state = {key: reader.source(stored) for key, stored in tensors.items()}
                store.optimizer.assign(name, state | {key: decode(value) for key, value in others.items()})
    if scheduled and manifest.scheduler is not None:
        scheduler.load_state_dict(decode(manifest.scheduler[1]))
    return loaded


def _load_own_state_dict(stored: StoredOptimizer, store: Store) -> None:
    local = store.optimizer.local
    if stored.own is not None and local is not None:
        settings = [{key: group[key] for key in _OWN_SETTINGS if key in group} for _, group in store.optimizer.groups()]
        with local.showing_originals():
            local.optimizer.load_state_dict(decode(stored.own))
        for (_, group), own in zip(store.optimizer.groups(), settings, strict=True):
            group.update(own)


def _matching_tensors(manifest: Manifest, store: Store, skipped: list[str]) -> dict[str, str]:
    """For each tensor of the model that the checkpoint has, its name there."""
    stored_names = {key: name for name, stored in manifest.model.items() for key in (name, *stored.keys)}
    keys, matches, used = state_dict_keys(store), {}, set()
    for name, entry in store.subject.tensors.items():
        found = next((stored_names[alias] for alias in entry.aliases if alias in stored_names), None)
        shape = store.arrangements[name].shape
        used.add(found)
        if found is None:
            if name in keys and (entry.tensor.requires_grad or not manifest.trainable_only):
                skipped.append(f"{name} is missing from the checkpoint")
        elif manifest.model[found].shape != shape:
            skipped.append(f"{name} has shape {list(manifest.model[found].shape)} there, and {list(shape)} here")
        else:
            matches[name] = found
    skipped += [f"{name} is in the checkpoint, but not in the model" for name in manifest.model if name not in used]
    return matches


def _matching_optimizer(manifest: Manifest, store: Store, skipped: list[str]) -> StoredOptimizer | None:
    if store.optimizer.local is None:
        return None
    stored, kind = manifest.optimizer, kind_of(store.optimizer.local.optimizer)
    groups = [set(names) for names, _ in store.optimizer.groups()]
    if stored is None or stored.kind != kind:
        skipped.append(f"the optimizer is {stored and stored.kind} there, and {kind} here")
        return None
    common = set().union(*groups) & {name for names, _ in stored.groups for name in names}
    if [names & common for names in groups] != [set(names) & common for names, _ in stored.groups]:
        skipped.append("the optimizer's parameter groups differ")
        return None
    if has_own_state_dict(store.optimizer.local.optimizer) and stored.own is None:
        text = f"The checkpoint lacks what {kind} keeps in its own state dict, so that starts afresh."
        warnings.warn(text, MeshpassWarning, stacklevel=2)
    return stored


def _scheduler_matches(manifest: Manifest, scheduler: Any, skipped: list[str]) -> bool:
    stored, kind = manifest.scheduler and manifest.scheduler[0], kind_of(scheduler)
    if stored != kind:
        skipped.append(f"the scheduler is {stored} there, and {kind} here")
    return stored == kind

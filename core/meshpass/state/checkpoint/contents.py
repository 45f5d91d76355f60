"""What goes into a checkpoint: the tensors that a rank holds, and the manifest's other fields."""

from __future__ import annotations

import json
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import torch

from meshpass import __version__
from meshpass.errors import CheckpointError
from meshpass.hooks import Strategy
from meshpass.layout import DistAttr, ProcessMesh, local_shape
from meshpass.state.checkpoint.extras import (
    EXTRA_STATE,
    adapter_of,
    has_own_state_dict,
    own_state_dict,
    with_extra_state,
)
from meshpass.state.checkpoint.manifest import Manifest
from meshpass.state.checkpoint.part import Held, Report, index_of, tiling_of
from meshpass.state.checkpoint.values import dtype_name, encode
from meshpass.state.optimizer_state import is_per_element
from meshpass.state.several import kind_of
from meshpass.state.sources import InMemory, Source
from meshpass.state.store import Store
from meshpass.state.transformers_names import transformers_class


@dataclass(frozen=True)
class Snapshot:
    """What is saved beside the store."""

    scheduler: Any
    seed: int
    steps: int
    loop: Any
    extra: Any
    trainable_only: bool
    strategy: Strategy
    mesh: ProcessMesh


def reduced_states(store: Store) -> dict[str, Source]:
    """A plugin's state may be a term on each rank. A checkpoint has what they add up to. Collective."""
    terms = [name for name, kept in store.arrangements.items() if kept.copies and kept.copies[0].dist.partial_axes]
    return {name: InMemory(store.whole(name)) for name in sorted(terms) if name not in store.pending}


def held_by(store: Store, reduced: dict[str, Source], trainable_only: bool) -> Iterator[Held]:
    """This rank's side of every tensor to save."""
    keys, tensors, whole = state_dict_keys(store), store.subject.tensors, store.pending | reduced
    # A buffer that is neither in the state dict nor changed by steps comes from the model's code.
    names = [
        name
        for name, entry in tensors.items()
        if name in store.written or (name in keys and (entry.tensor.requires_grad or not trainable_only))
    ]
    names += sorted((store.arrangements.keys() | store.pending.keys()) - tensors.keys())
    for turn, name in enumerate(names, 1):
        address = ("model" if name in tensors else "plugins", name)
        if name in whole:
            yield Held(address, whole[name], whole[name].shape, store.shards.everywhere, turn)
        else:
            kept, is_watched = store.arrangements[name], name in store.written and name in tensors
            # A buffer may be infinite on purpose.
            must_be: Any = None if not is_watched else "finite" if tensors[name].is_parameter else "a number"
            yield Held(address, store.tensors[kept.copies[0].name], kept.shape, kept.copies[0].dist, turn, must_be)
        if name in tensors:
            yield from _optimizer_state(store, name, turn)


def _optimizer_state(store: Store, name: str, turn: int) -> Iterator[Held]:
    placed, shape, rank = store.optimizer.placed.get(name), store.arrangements[name].shape, store.shards.rank
    dist = placed.dist if placed else store.shards.everywhere
    first = next((holders[0] for _, holders in tiling_of(shape, dist).boxes), dist.mesh.ranks[0])
    for key, entry in store.optimizer.of(name).items():
        address = ("optimizer", name, key)
        if isinstance(entry, Source):
            yield Held(address, entry, entry.shape, store.shards.everywhere, turn)
        elif rank in dist.mesh and is_per_element(key, entry, local_shape(shape, dist, rank)):
            yield Held(address, entry, shape, dist, turn, "finite")
        elif rank == first:
            alone = DistAttr(ProcessMesh([rank], ["rank"]))
            value = entry if isinstance(entry, torch.Tensor) else encode(entry, f"The optimizer's {key} of {name}")
            yield Held(address, value, tuple(getattr(value, "shape", ())), alone, turn, "finite")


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


def manifest_of(store: Store, snapshot: Snapshot, data: str, reports: Sequence[Report]) -> Manifest:
    """All but the sizes of the files."""
    tree, tilings = index_of(reports)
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
            "data": data,
            "files": {},
            "tilings": tilings,
            "origin": _origin(snapshot, store.shards.world.size),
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


def _origin(snapshot: Snapshot, ranks: int) -> dict[str, Any]:
    versions = {"meshpass": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "ranks": ranks,
        "mesh": dict(zip(snapshot.mesh.dim_names, snapshot.mesh.shape, strict=True)),
        "strategy": json.loads(json.dumps(snapshot.strategy.to_dict(), default=str)),
        "versions": versions | {one.name: str(one.version) for one in snapshot.strategy.registry.plugins.values()},
    }

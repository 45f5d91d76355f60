"""Sharded copies of the weights that a plugin updates after each step, such as their average."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from meshpass.errors import MeshpassError, PluginError, suggest
from meshpass.hooks import Strategy, WeightFollower
from meshpass.hooks.registry import blame
from meshpass.layout import DistAttr, Shape, Shard, chunk
from meshpass.state.model_view import ModelView
from meshpass.state.sources import InMemory
from meshpass.state.store import Arrangement, Copy, Store


class Followers:
    """The store keeps each copy as `FOLLOWER:PARAMETER`, so checkpoints have it. `in_use` stands for the weights."""

    def __init__(self, store: Store, view: ModelView, strategy: Strategy) -> None:
        self._store, self._view, self._shards = store, view, store.shards
        self._followers: dict[str, tuple[str, WeightFollower]] = {}
        for plugin, one in strategy.collect("meshpass_weight_followers"):
            if not isinstance(one, WeightFollower) or one.name in self._followers:
                raise PluginError(f"The plugin {plugin!r} offers {one!r}, not a WeightFollower with a name of its own.")
            self._followers[one.name] = plugin, one
        self._pairs: dict[str, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        self._paired_for: object = None
        self._followed: set[str] = set()
        self.in_use: str | None = None

    def __bool__(self) -> bool:
        return bool(self._followers)

    @property
    def for_evaluation(self) -> str | None:
        """The follower that asks to be evaluated in place of the weights."""
        return None if self.in_use else next((n for n, (_, one) in self._followers.items() if one.evaluates), None)

    def prepare(self) -> None:
        """Before an update: start the copies that are new, and lay each out beside its weight. Collective."""
        store = self._store
        self._followed |= {name for name in store.updated if store.optimizer.trains(name)}
        if self._paired_for == (state := (store.generation, len(self._followed))):
            return
        self._paired_for, self._pairs = state, {follower: ([], []) for follower in self._followers}
        for name in sorted(self._followed):
            shape, true = store.arrangements[name].shape, store.arrangements[name].copies[0]
            dist, part = self._finer(shape, true.dist)
            weight = store.tensors[true.name][part]
            for follower, (copies, weights) in self._pairs.items():
                copy = Copy(f"{follower}:{name}", torch.promote_types(true.dtype, torch.float32), dist)
                self._arrange(copy, shape, weight)
                if weight.numel():
                    copies.append(store.tensors[copy.name])
                    weights.append(weight)

    def _finer(self, shape: Shape, dist: DistAttr) -> tuple[DistAttr, Any]:
        """The layout cut once more where it is replicated, and this rank's part of its shard."""
        free = [axis for axis in dist.mesh.dim_names if axis not in dist.order and dist.mesh.size(axis) > 1]
        dims = set(range(len(shape))) - {shard.dim for _, shard in dist.shards}
        if not free or not dims or 0 in shape:
            return dist, ...
        axis, dim = max(free, key=dist.mesh.size), max(sorted(dims), key=shape.__getitem__)
        if self._shards.rank not in dist.mesh:
            return dist.replace(axis, Shard(dim)), ...
        start, stop = chunk(shape[dim], dist.mesh.size(axis), dist.mesh.index(self._shards.rank, axis))
        return dist.replace(axis, Shard(dim)), (*[slice(None)] * dim, slice(start, stop))

    def _arrange(self, copy: Copy, shape: Shape, weight: torch.Tensor) -> None:
        store, key = self._store, copy.name
        source, kept = store.pending.pop(key, None), store.arrangements.get(key)
        if source is None and kept is not None:
            if kept.copies == (copy,):
                return
            source = InMemory(store.whole(key))
        values = weight if source is None or source.shape != shape else self._shards.own(source.opened(), copy.dist)
        store.tensors[key] = values.to(self._shards.device, copy.dtype, copy=True).contiguous()
        store.arrangements[key] = Arrangement(shape, copy.dtype, (copy,))
        store.written.add(key)

    def follow(self, skip: torch.Tensor | None) -> None:
        """After an update, unless that was skipped."""
        if skip is not None and skip.item():
            return
        for name, (plugin, follower) in self._followers.items():
            copies, weights = self._pairs[name]
            if copies:
                with blame(plugin, f"updating {name!r}"):
                    follower.update(
                        copies, [weight.to(copy.dtype) for copy, weight in zip(copies, weights, strict=True)]
                    )

    def require_own_weights(self, action: str) -> None:
        """Raise inside `using`."""
        if self.in_use is not None:
            raise MeshpassError(f"{action} inside `with engine.using({self.in_use!r}):`.\n  Leave that block first.")

    @contextmanager
    def using(self, follower: str) -> Iterator[None]:
        """Inside, the model has the follower's values. Its own wait on the host. Collective."""
        if follower not in self._followers:
            raise MeshpassError(
                f"The strategy keeps no {follower!r} of the weights.\n  {suggest(follower, self._followers)}"
            )
        self.require_own_weights("using was called")
        store, shards = self._store, self._shards
        self._view.take_edits()
        keys = {name: f"{follower}:{name}" for name in store.subject.tensors}
        keys = {name: key for name, key in keys.items() if key in store.pending or key in store.arrangements}
        own = {name: self._set_aside(name) for name in keys}
        self.in_use = follower
        try:
            for name, key in keys.items():
                store.assign(name, store.pending.get(key) or InMemory(store.whole(key)))
            self._view.note_unedited()
            yield
        finally:
            self.in_use = None
            for name, (pending, copies) in own.items():
                store.pending.pop(name, None)
                kept = store.arrangements[name]
                if pending is not None:
                    store.assign(name, pending)
                elif kept.copies == tuple(copies):
                    for copy, values in copies.items():
                        store.tensors[copy.name].copy_(values)
                else:
                    true, values = next(iter(copies.items()))
                    store.assign(name, InMemory(shards.gather(values.to(shards.device), kept.shape, true.dist)))
            self._view.note_unedited()

    def _set_aside(self, name: str) -> tuple[Any, dict[Copy, torch.Tensor]]:
        copies: Sequence[Copy] = self._store.arrangements[name].copies
        return self._store.pending.get(name), {c: self._store.tensors[c.name].to("cpu", copy=True) for c in copies}

"""Letting the optimizer's hooks see full weights and gradients, where the update itself is of shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from meshpass._torch import innermost_step_hooks, storage_id, tree_leaves
from meshpass.capture.placeholders import ValuesWantedError, free, has_memory, name_of, restore, without_values
from meshpass.distributed.consistency import check_same_call, require_same
from meshpass.errors import RankError
from meshpass.state.sources import InMemory
from meshpass.state.store import Store, merged

Gradients = dict[str, torch.Tensor | None]
"""By parameter, this rank's shard of its gradient. A hook may take one away."""


class _AbandonedError(Exception):
    """A hook failed on another rank."""


class HookedStep(TorchFunctionMode):
    """One call of `optimizer.step`. A hook that only counts or logs settings costs no gathering.

    When a hook on any rank first touches a weight or a gradient, all ranks gather them. Those that do not touch any
    learn of it when their hooks are over. An error waits in `failure`, so that the rest of the program still runs.
    """

    def __init__(self, store: Store, gradients: Gradients) -> None:
        super().__init__()
        self._store, self._gradients, self._world = store, gradients, store.shards.world
        self._parameters = {name: entry.tensor for name, entry in store.subject.tensors.items() if entry.is_parameter}
        self._watched = set(map(_memory_of, self._parameters.values()))
        self._is_open = self._is_gathered = self._is_abandoned = False
        self._depth = self.gathers = 0
        self._earlier: dict[str, torch.Tensor | None] = {}
        self.failure: Exception | None = None

    def run(self, step: Callable[[], object], start_update: Callable[[], None], end_update: Callable[[], None]) -> None:
        """Call `step`. The two functions switch the optimizer to this rank's shards, and back. Collective."""

        def before() -> None:
            self._depth += 1  # A subclass's step calls its base's, and both run the hooks.
            if self._depth == 1:
                self._close()
                if self._is_abandoned:
                    raise _AbandonedError
                start_update()

        def after() -> None:
            self._depth -= 1
            if self._depth == 0:
                end_update()
                self._is_open = True

        assert self._store.optimizer.local is not None
        self._is_open = True
        try:
            with innermost_step_hooks(self._store.optimizer.local.stepping, before, after), self:
                step()
        except _AbandonedError:
            return
        except Exception as error:
            self.failure = error
            if self._depth:
                end_update()
        self._close()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_watching = self._is_open and not self._is_gathered
        if is_watching and not self._watched.isdisjoint(map(_memory_of, tree_leaves((args, kwargs)))):
            try:
                if name_of(func) != "grad":
                    return without_values(func, args, kwargs, "")
            except ValuesWantedError:
                pass
            self._exchange(wants=True)
        return func(*args, **kwargs)

    def _exchange(self, wants: bool) -> bool:
        """Gather if any rank wants to, and say whether one did."""
        rows = check_same_call(self._world, "the optimizer's hooks", [wants, self.failure is not None])
        if any(row[0] for row in rows):
            self._gather()
            return True
        self._is_abandoned = any(row[1] for row in rows)
        return False

    def _close(self) -> None:
        self._is_open = False
        while self._exchange(wants=False):
            pass
        if self._is_gathered:
            self._scatter()

    def _gather(self) -> None:
        store, self._is_gathered = self._store, True
        self.gathers += 1
        for name, parameter in self._parameters.items():
            kept, self._earlier[name] = store.arrangements[name], parameter.grad
            if name in store.updated:  # After the update, only the true copy is current.
                true = kept.copies[0]
                whole = store.shards.gather(store.tensors[true.name], kept.shape, true.dist).to(kept.dtype)
            else:
                whole = store.whole(name)
            if store.shown_copy(name) is None:
                restore(parameter, whole)
            else:
                parameter.detach().copy_(whole)
            # A rank that holds none of the weight has an empty shard of it.
            if name in store.updated and (shard := self._gradients.get(name, store.tensors[true.name])) is not None:
                parameter.grad = store.shards.gather(shard, kept.shape, true.dist).to(kept.dtype, copy=True)

    def _scatter(self) -> None:
        store, self._is_gathered = self._store, False
        for name, parameter in self._parameters.items():
            if (shard := self._gradients.get(name)) is not None:
                if parameter.grad is None:
                    self._gradients[name] = None
                else:
                    true = store.arrangements[name].copies[0]
                    shard.copy_(merged(shard, store.shards.own(InMemory(parameter.grad), true.dist)))
            parameter.grad = None if parameter.grad is None else self._earlier.pop(name)
            store.take_edit(name, parameter.detach())
            if store.shown_copy(name) is None:
                free(parameter, name, store.shards.device)


def _memory_of(item: Any) -> int:
    """Equal for a parameter and its views, such as the entries of a state dict."""
    return storage_id(item) if has_memory(item) else id(item)


def require_same_replicas(store: Store) -> None:
    """Raise if hooks have moved a weight differently on ranks that each hold all of it. Collective."""
    trues = {name: store.arrangements[name].copies[0] for name in sorted(store.updated)}
    whole = {name: store.tensors[true.name] for name, true in trues.items() if true.dist == store.shards.everywhere}
    if not whole:
        return
    # Sums of the bits, which no order of adding changes.
    bits = (tensor.reshape(-1).view(torch.int16).sum() for tensor in whole.values())
    sums = store.shards.world.gather_numbers(torch.stack(list(bits)).tolist())
    remedy = "A hook of the optimizer must do the same on every rank, and draw from a generator seeded alike."
    if any(row != sums[0] for row in sums):
        shown = [[f"{name} with checksum {total}" for name, total in zip(whole, row, strict=True)] for row in sums]
        require_same(shown, RankError, "weights after the update", remedy)

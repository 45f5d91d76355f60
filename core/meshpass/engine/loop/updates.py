"""The script's `optimizer.step()`, on whatever shards the programs keep."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import compress, repeat
from operator import is_not
from types import MethodType
from typing import Any

import torch

from meshpass._torch import note_stepped, steps_unobserved, without_subclasses
from meshpass.distributed.consistency import check_same_call, digest, require_same
from meshpass.engine.loop.gradients import get_grad
from meshpass.engine.loop.stepper import CallStepper
from meshpass.errors import RankError
from meshpass.state.model_view import ModelView
from meshpass.state.optimizer import LocalOptimizer
from meshpass.state.several import members_of
from meshpass.state.sources import InMemory
from meshpass.state.store import Store


class Updates:
    """Takes over `step` of the script's optimizers. Their groups go on showing the model's own parameters."""

    def __init__(self, stepper: CallStepper, store: Store, view: ModelView, local: LocalOptimizer) -> None:
        self._stepper, self._store, self._view, self._local = stepper, store, view, local
        self._members = members_of(local.optimizer)
        self._earlier = [vars(member).get("step") for member in self._members]
        self._is_shared = (-1, False)
        self._stepped: set[int] = set()
        for member in self._members:

            @wraps(member.step)  # A scheduler looks for its own mark on it.
            def step(optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
                with torch.enable_grad():
                    loss = None if closure is None else closure()
                with stepper.compiled_code():
                    self._step(optimizer)
                return loss

            del step.__wrapped__
            vars(member)["step"] = MethodType(step, member)

    @contextmanager
    def _plain_steps(self) -> Iterator[None]:
        ours = [vars(member).pop("step") for member in self._members]
        try:
            for member, earlier in zip(self._members, self._earlier, strict=True):
                vars(member).update({"step": earlier} if earlier else {})
            yield
        finally:
            for member, step in zip(self._members, ours, strict=True):
                vars(member)["step"] = step

    def release(self) -> None:
        """Give the optimizers their own `step` back."""
        for member, earlier in zip(self._members, self._earlier, strict=True):
            del vars(member)["step"]
            vars(member).update({"step": earlier} if earlier else {})

    def _involves_other_ranks(self) -> bool:
        store = self._store
        if self._is_shared[0] != store.generation:
            self._is_shared = store.generation, not all(map(store.is_plain, store.subject.tensors))
        return self._is_shared[1]

    def _step(self, optimizer: torch.optim.Optimizer) -> None:
        stepper, store, local = self._stepper, self._store, self._local
        stepper.claim()
        stepper.require_not_gathered()
        stepper.followers.require_own_weights("The optimizer was stepped")
        store.changed.update(held := local.names_in(optimizer))
        with without_subclasses():
            gradients = list(map(get_grad, map(local.originals.__getitem__, held)))
        has_one = list(map(is_not, gradients, repeat(None)))
        names, gradients = list(compress(held, has_one)), list(compress(gradients, has_one))
        # A GradScaler leaves unscaling and skipping to an optimizer that is fused.
        told: dict[str, Any] = {
            key: vars(optimizer).pop(key) for key in ("grad_scale", "found_inf") if key in vars(optimizer)
        }
        try:
            with self._plain_steps():
                is_hooked, is_unedited = self._agree(names, not steps_unobserved(optimizer))
                self._update(optimizer, names, gradients, is_hooked, told.get("grad_scale"), told.get("found_inf"))
        finally:
            vars(optimizer).update(told)
        note_stepped(optimizer)
        self._refresh(list(filter(store.arrangements.__contains__, names)))
        if is_unedited:
            self._view.note_unedited()
        for call in stepper.waiting:
            call.is_stale = (
                call.is_stale or not call.halves.split.layouts.keys().isdisjoint(names) or not call.halves.split.layouts
            )
        stepper.runtime.steps += 1
        self._stepped.add(id(optimizer))
        if len(self._stepped) == len(self._members):
            self._stepped.clear()
            stepper.gradients.skip = None

    def _agree(self, names: list[str], is_hooked: bool) -> tuple[bool, bool]:
        """Whether a rank has hooks, and whether the model is as the store has it."""
        is_edited, world = bool(self._view.edited()), self._stepper.world
        if not self._involves_other_ranks():
            return False, not is_edited
        rows = check_same_call(world, "optimizer.step", [digest(names), is_hooked, is_edited])
        if any(row[0] != rows[0][0] for row in rows):
            require_same(world.gather_objects(names), RankError, "gradients", "Drop a gradient on every rank or none.")
        if any(row[2] for row in rows):
            self._view.take_edits()
        return any(row[1] for row in rows), True

    def _update(
        self,
        optimizer: Any,
        names: list[str],
        gradients: list[torch.Tensor],
        is_hooked: bool,
        scaled_by: Any,
        overflowed: Any,
    ) -> None:
        stepper, store = self._stepper, self._store
        scale, skip = None if scaled_by is None else scaled_by.reciprocal().reshape(()), stepper.gradients.skip
        if overflowed is not None:
            overflowed = torch.as_tensor(overflowed).bool().reshape(())
            skip = overflowed if skip is None else skip | overflowed
        if (limit := stepper.in_force.strategy.max_grad_norm) is not None:
            parameters = [self._local.originals[name] for name in names]
            norm = torch.nn.utils.clip_grad_norm_(parameters, limit if scale is None else limit / scale.item())
            stepper.logs["grad_norm"] = norm if scale is None else norm * scale
        store.optimizer.take_edits()
        if self._involves_other_ranks() or not all(map(torch.Tensor.is_contiguous, gradients)):
            with without_subclasses():
                gradients = [
                    stepper.gradients.local(name, kept.copies[0])
                    if (kept := store.arrangements.get(name))
                    else gradient.contiguous()
                    for name, gradient in zip(names, gradients, strict=True)
                ]
        with self._local.only(optimizer), stepper.with_hooks(is_hooked):
            self._local.update(names, gradients, scale, skip)
        if stepper.followers and len(self._stepped | {id(optimizer)}) == len(self._members):
            stepper.followers.prepare()
            stepper.followers.follow(skip)

    def _refresh(self, names: list[str]) -> None:
        """Programs refresh the copies of their own weights far faster than the store can."""
        stepper, store = self._stepper, self._store
        stale = (
            {name for name in names if len(store.arrangements[name].copies) > 1}
            if self._involves_other_ranks()
            else set()
        )
        for split, halves in reversed(stepper.finished.items()):
            if halves.generation == store.generation and split.refreshes and not stale.isdisjoint(split.layouts):
                halves.refresh()
                stale -= split.layouts.keys()
        stepper.finished = dict(list(stepper.finished.items())[-1:])
        for name in sorted(stale):
            kept = store.arrangements[name]
            true, *others = kept.copies
            whole = InMemory(store.shards.gather(store.tensors[true.name], kept.shape, true.dist))
            for copy in others:
                store.tensors[copy.name].copy_(store.shards.own(whole, copy.dist))

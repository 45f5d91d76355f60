"""The user's optimizer, pointed at whatever shard of each parameter this rank updates."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, compress
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import nn, optim

from meshpass._torch import foreach_mul, steps_unobserved, without_subclasses
from meshpass.capture.placeholders import Placeholder, seal, unseal
from meshpass.errors import StrategyError
from meshpass.hooks import steps_in_parts
from meshpass.state.fused_adam import FusedAdam
from meshpass.state.housing import Housing
from meshpass.state.optimizer_kinds import (
    can_skip,
    entries_kept,
    fuse_where_open,
    is_elementwise,
    is_per_parameter,
    refuse_unsupported,
)
from meshpass.state.optimizer_parts import AliasedState, parts_of, seal_shard
from meshpass.state.several import members_of

WHOLE_STATE_REMEDY = (
    "Use it inside `with engine.gathered(optimizer=True):` on every rank, or use engine.save and engine.load."
)

Around = Callable[[dict[str, torch.Tensor | None], Callable[[], object], Callable[[], None], Callable[[], None]], None]
"""Given the gradients by name, calls the optimizer's step, with functions that start and end the update itself."""


def why_one_step(optimizer: optim.Optimizer) -> str | None:
    """Why its `step` must be called once with all the gradients, if it must."""
    if not steps_in_parts(optimizer):
        return f"{type(optimizer).__name__} has a step of its own, which may need all the gradients at once"
    return None if steps_unobserved(optimizer) else "the optimizer has hooks, which must see one whole step"


class _Updated(NamedTuple):
    """The shards that an update is for. Those with no elements are left out, and are False in `is_filled`."""

    given: Sequence[str]
    is_filled: list[bool]
    names: list[str]
    targets: list[torch.Tensor]
    in_float16: list[int]
    fused: FusedAdam


class LocalOptimizer:
    """Edits the optimizer's `param_groups` in place, so that schedulers and hooks keep working.

    During an update the groups hold the `targets`. At other times they hold the model's own parameters or, where
    this rank updates only a shard, that shard, sealed.

    Attributes:
        members: the optimizers that the user gave. `stepping` is the one whose turn it is.
        serves_a_loop: the script sets and clears `.grad` itself, so the groups never show shards. They may also
            hold tensors from outside the model, which are updated as they are.
        around: if set, the step goes through it, so that hooks see full tensors.
        housing: if set, the state lies outside the device's memory, and is updated in parts where that is the same.
        after_update: called when the state may have new entries.
    """

    def __init__(
        self, optimizer: optim.Optimizer, parameters: Mapping[str, torch.Tensor], serves_a_loop: bool = False
    ) -> None:
        self.members: list[optim.Optimizer] = members_of(optimizer)
        for member in self.members:
            refuse_unsupported(member)
        self.optimizer, self.parts = optimizer, parts_of(optimizer)
        self.stepping, self._only = self.members[0], self.members
        self.serves_a_loop = serves_a_loop
        self.targets, self.originals, self._shown = dict(parameters), dict(parameters), dict(parameters)
        self.around: Around | None = None
        self.housing: Housing | None = None
        self.after_update: Callable[[], None] = lambda: None
        self._name_of = {id(tensor): name for name, tensor in parameters.items()}
        self._original_of: dict[int, torch.Tensor] = {}
        self._seen: list[object] = []
        self.is_stateless = False
        self._names: list[str] = []
        self._groups: dict[str, dict[str, Any]] = {}
        self._owners: dict[str, optim.Optimizer] = {}
        self._forget_targets()

    def _forget_targets(self) -> None:
        self._updated: dict[tuple[object, ...], _Updated] = {}

    def needs(self) -> dict[str, Any]:
        """What the update must be given of each parameter, as the fields of a `Request`."""
        whole = [member for member in self.members if not is_elementwise(member)]
        names = (
            [name for member in whole for name in self.names_in(member)] if all(map(is_per_parameter, whole)) else []
        )
        return {"needs_whole_update": bool(whole), "whole_parameters": frozenset(names)}

    def names_in(self, member: optim.Optimizer) -> list[str]:
        """The parameters of one of the `members`."""
        if len(self.members) == 1:
            return self.names()
        groups = set(map(id, member.param_groups))
        return [name for name in self.names() if id(self._groups[name]) in groups]

    @contextmanager
    def only(self, member: optim.Optimizer) -> Iterator[None]:
        """Inside, an update steps no other member."""
        self._only = [member]
        try:
            yield
        finally:
            self._only = self.members

    @property
    def has_stand_ins(self) -> bool:
        """Whether some tensor that it updates is not the model's own."""
        return bool(self._original_of)

    def names(self) -> list[str]:
        """The parameters that the optimizer holds now; groups may be added between steps."""
        groups = self.optimizer.param_groups
        members = list(chain.from_iterable((group, *group["params"]) for group in groups))
        if len(members) != len(self._seen) or not all(map(is_, members, self._seen)):
            held = [tensor for group in groups for tensor in group["params"]]
            for tensor in (tensor for tensor in held if id(tensor) not in self._name_of):
                if isinstance(tensor, Placeholder):
                    raise StrategyError(
                        "Another Engine has sharded this optimizer.\n"
                        "  Make a new optimizer, and carry its state over with engine.save and engine.load."
                    )
                if self.serves_a_loop:
                    name = self._name_of[id(tensor)] = f"(outside {len(self.originals)})"
                    self.targets[name] = self.originals[name] = self._shown[name] = tensor
                    continue
                raise StrategyError(
                    f"The optimizer holds a tensor of shape {list(tensor.shape)} that the model and the loss lack.\n"
                    "  Make it a parameter of one of them, and build the optimizer from this model."
                )
            names = [self._name_of[id(tensor)] for tensor in held]
            if len(set(names)) < len(names):
                raise StrategyError(
                    "The optimizer holds a parameter twice.\n  List each once, as model.parameters() does."
                )
            is_new, self._names = names != self._names, names
            self._groups = {self._name_of[id(tensor)]: group for group in groups for tensor in group["params"]}
            self._owners = {self._name_of[id(t)]: part for part, group in self._all_groups() for t in group["params"]}
            self._hold(self._shown)
            self._seen = list(chain.from_iterable((group, *group["params"]) for group in groups))
            # It is one pass over each shard where the others make several. Old counts may be on the wrong device.
            for member in self.members if is_new else ():
                if type(member) in (optim.Adam, optim.AdamW) and not member.state:
                    fuse_where_open(member)
        return self._names

    def trainable(self) -> tuple[str, ...]:
        """Those of `names` that ask for a gradient."""
        names = self.names()
        with without_subclasses():  # A placeholder would run Python for each attribute.
            return tuple(compress(names, map(attrgetter("requires_grad"), map(self.originals.get, names))))

    def holds(self, name: str) -> bool:
        """Whether the parameter was in the optimizer at the last call of `names`."""
        return name in self._groups

    def group_of(self, name: str) -> dict[str, Any]:
        """The settings of a parameter, as of the last call of `names`."""
        return self._groups.get(name, {})

    def entries_for(self, name: str) -> int:
        """How many tensors of the parameter's size to expect in its state."""
        return entries_kept(self._owners[name], self._groups[name]) if name in self._owners else 0

    def _all_groups(self) -> list[tuple[optim.Optimizer, dict[str, Any]]]:
        return [(part, group) for part in self.parts for group in part.param_groups]

    def _hold(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for _, group in self._all_groups():
            group["params"][:] = [tensors[self._name_of[id(tensor)]] for tensor in group["params"]]

    def states(self) -> list[dict[torch.Tensor, Any]]:
        """The `state` of each part, by the model's own parameters. A user may have put a new dict there."""
        if self.has_stand_ins:
            aliased: dict[int, AliasedState] = {}  # A wrapper may share its inner optimizer's.
            for part in self.parts:
                if "state" in vars(part) and type(state := part.state) is not AliasedState:
                    part.state = aliased.setdefault(id(state), AliasedState(self._original_of, state))
        return [getattr(part, "state", {}) for part in self.parts]

    def state_of(self, name: str) -> dict[str, Any]:
        """The state for this rank's shard of a parameter, in the innermost optimizer that holds it."""
        if name not in self._owners:
            return {}
        state: dict[str, Any] = self.states()[self.parts.index(self._owners[name])].get(self.originals[name], {})
        return state

    def set_state(self, name: str, state: dict[str, Any]) -> None:
        """Replace that state."""
        if name in self._owners:
            states = self.states()[self.parts.index(self._owners[name])]
            states.pop(self.originals[name], None)
            if state:
                states[self.originals[name]] = state

    def retarget(self, pieces: Mapping[str, tuple[torch.Tensor, bool]]) -> None:
        """Update these tensors from now on. Each comes with whether it is a shard."""
        self.names()
        self.states()
        self._hold(self.originals)
        for name, (tensor, is_shard) in pieces.items():
            original, old = self.originals[name], self.targets[name]
            if old is not original:
                del self._name_of[id(old)], self._original_of[id(old)]
            self.targets[name] = self._shown[name] = original
            if tensor is not original:
                target = self.targets[name] = nn.Parameter(tensor, tensor.is_floating_point() or tensor.is_complex())
                self._name_of[id(target)], self._original_of[id(target)] = name, original
                if is_shard and not self.serves_a_loop:
                    self._shown[name] = seal_shard(target, original, name)
        self._seen = []
        self._forget_targets()
        self.names()

    @contextmanager
    def showing_originals(self) -> Iterator[None]:
        """Inside, the groups hold the model's own parameters."""
        shown, self._shown, self._seen = self._shown, self.originals, []
        try:
            self.names()
            yield
        finally:
            self._shown, self._seen = shown, []
            self.names()

    @contextmanager
    def without_state(self) -> Iterator[None]:
        """Inside, no parameter has state in the optimizer that owns it, so a state dict has only the rest."""
        states = {name: self.state_of(name) for name in self.names()}
        self.is_stateless = True
        try:
            for name in states:
                self.set_state(name, {})
            with self.showing_originals():
                yield
        finally:
            self.is_stateless = False
            for name, state in states.items():
                self.set_state(name, state)

    def around_state_dict(self, before: Callable[[], None], after: Callable[[dict[str, Any]], None]) -> None:
        """Have these methods called around the optimizer's `state_dict`, for as long as their object lives."""
        local = weakref.ref(self)

        def hook(method: Callable[[], Any], _optimizer: optim.Optimizer, *args: Any) -> None:
            if (call := method()) is not None and (alive := local()) is not None and not alive.is_stateless:
                call(*args)

        def rekey(_optimizer: optim.Optimizer) -> None:
            # Loading makes a new dict, whose keys are the groups' shards and not the model's parameters.
            if (alive := local()) is not None:
                alive.states()

        for part in (part for part in self.parts if "defaults" in vars(part)):
            part.register_state_dict_pre_hook(partial(hook, weakref.WeakMethod(before)))
            part.register_state_dict_post_hook(partial(hook, weakref.WeakMethod(after)))
            part.register_load_state_dict_post_hook(rekey)

    def settings(self) -> list[list[tuple[str, Any]]]:
        """Each group's rate and other real numbers, as far as they can be read without waiting for a device."""
        return [
            [(key, value) for key, value in group.items() if isinstance(value, float) or key == "betas"]
            for group in self.optimizer.param_groups
        ]

    def update(
        self,
        names: Sequence[str],
        gradients: Sequence[torch.Tensor],
        scale: torch.Tensor | None,
        skip: torch.Tensor | None,
    ) -> None:
        """One optimizer step on these gradients, which may be overwritten. Other parameters get none.

        Where `skip` is true nothing changes. A fused optimizer reads it on the device, so the host does not wait.
        """
        self.wait()
        if self.housing is not None and self._makes_state_unobserved(names):
            self.housing.home.run_first(partial(self._update_members, names, gradients, scale, skip))
        else:
            self._update_members(names, gradients, scale, skip)

    def _makes_state_unobserved(self, names: Sequence[str]) -> bool:
        """Hooks are left out, since they may talk to other ranks and count on the script's own thread."""
        new = (name for name in names if not self.state_of(name) and self.entries_for(name))
        is_hooked = self.around is not None or not all(map(steps_unobserved, self._only))
        return not is_hooked and any(self.targets[name].numel() for name in new)

    def start_early(self, names: Sequence[str], gradients: Sequence[torch.Tensor]) -> bool:
        """Start on a part of the step that `update` completes. False if the optimizer has to be given all at once."""
        if self.housing is None or self.around is not None or any(map(why_one_step, self._only)):
            return False
        self.housing.home.start(partial(self._update_members, names, gradients, None, None))
        return True

    def wait(self) -> None:
        """Return when no early update is under way."""
        if self.housing is not None:
            self.housing.home.wait()

    def _update_members(
        self,
        names: Sequence[str],
        gradients: Sequence[torch.Tensor],
        scale: torch.Tensor | None,
        skip: torch.Tensor | None,
    ) -> None:
        update = self._update if self.housing is None else self._update_housed
        for member in self._only:
            self.stepping = member
            chosen = (
                list(map(set(self.names_in(member)).__contains__, names)) if self._only[1:] else [True] * len(names)
            )
            update(tuple(compress(names, chosen)), list(compress(gradients, chosen)), scale, skip)

    def _update_housed(
        self, names: Sequence[str], gradients: list[torch.Tensor], scale: torch.Tensor | None, skip: torch.Tensor | None
    ) -> None:
        assert self.housing is not None
        at_once = self.around is not None or why_one_step(self.stepping) is not None
        for part in [slice(None)] if at_once else self.housing.parts(names):
            # An unknown `step`, or a hook, may use the state of a parameter that has no gradient.
            used = self.names_in(self.stepping) if at_once else names[part]
            with self.housing.updating(map(self.state_of, used)):
                self._update(names[part], gradients[part], scale, skip)
            self.housing.take_new(map(self.state_of, used))

    def _update(
        self, names: Sequence[str], gradients: list[torch.Tensor], scale: torch.Tensor | None, skip: torch.Tensor | None
    ) -> None:
        updated = self._pieces_for(names)
        given = list(compress(gradients, updated.is_filled))
        if skip is not None and (self.around is not None or not self._prepare_to_skip(updated.names)):
            if skip.item():
                return
            skip = None
        if scale is not None and given:
            for position in updated.in_float16:
                given[position] = given[position].float()
            foreach_mul(given, scale)
        with self._told_to_skip(skip):
            is_fused = skip is None and self.around is None and self._step_fused(updated, given)
            if not is_fused:
                self._step(updated, dict(zip(updated.names, given, strict=True)))
        if not is_fused or updated.fused.has_new_counts or updated.in_float16:
            self.after_update()

    def _step_fused(self, updated: _Updated, gradients: list[torch.Tensor]) -> bool:
        with without_subclasses(), self._float16_widened(updated):  # Shards are sealed.
            for position in updated.in_float16:
                gradients[position] = gradients[position].float()
            return updated.fused.step(updated.targets, gradients)

    def _step(self, updated: _Updated, gradients: dict[str, torch.Tensor | None]) -> None:
        during = ExitStack()

        def start() -> None:
            if self.has_stand_ins:
                during.callback(self._hold, self.originals if self.around else self._shown)
                self._hold(self.targets)
                entries = (entry for name in self._names for entry in self.state_of(name).values())
                for tensor in [*(self.targets[name] for name in self._names), *entries]:
                    if isinstance(tensor, Placeholder):
                        during.callback(seal, tensor, tensor.why, type(tensor))
                        unseal(tensor)
            during.enter_context(self._float16_widened(updated))
            during.callback(self._swap_gradients, self._swap_gradients({}) if self.serves_a_loop else {})
            self._swap_gradients({})
            for name, gradient in gradients.items():
                self.targets[name].grad = gradient if gradient is None else gradient.to(self.targets[name].dtype)

        vars(self.stepping)["is_stepped_by_engine"] = True
        try:
            if self.around is None:
                start()
                self.stepping.step()
            else:
                with self.showing_originals():
                    self.around(gradients, self.stepping.step, start, during.close)
        finally:
            during.close()
            del vars(self.stepping)["is_stepped_by_engine"]

    def _swap_gradients(self, gradients: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
        """Give the targets these gradients or none, and return those that they had."""
        targets = {name: target for name in self._names if not isinstance(target := self.targets[name], Placeholder)}
        before = {name: target.grad for name, target in targets.items()}
        for name, target in targets.items():
            target.grad = gradients.get(name)
        return before

    def _pieces_for(self, names: Sequence[str]) -> _Updated:
        key = (self.stepping, *names[:1]) if self.housing else (self.stepping,)
        if key not in self._updated or self._updated[key].given != names:
            is_filled = [self.targets[name].numel() > 0 for name in names]
            filled = list(compress(names, is_filled))
            targets = [self.targets[name] for name in filled]
            in_float16 = [position for position, target in enumerate(targets) if target.dtype is torch.float16]
            fused = FusedAdam(self.stepping, self._original_of)
            self._updated[key] = _Updated(names, is_filled, filled, targets, in_float16, fused)
        return self._updated[key]

    def _prepare_to_skip(self, names: Sequence[str]) -> bool:
        """Whether the optimizer's own kernels can leave out a step."""
        if not can_skip(self.stepping):
            return False
        # Fused SGD leaves a new momentum buffer uninitialised if it skips. Zeros equal none, but for dampening.
        for name in (name for name in names if self._groups[name].get("momentum")):
            if (state := self.state_of(name)).get("momentum_buffer") is None:
                if self._groups[name]["dampening"]:
                    return False
                target = self.targets[name]
                dtype = torch.float32 if target.dtype is torch.float16 else target.dtype
                self.set_state(name, {**state, "momentum_buffer": torch.zeros_like(target, dtype=dtype)})
        return True

    @contextmanager
    def _told_to_skip(self, skip: torch.Tensor | None) -> Iterator[None]:
        if skip is None:
            yield
            return
        vars(self.stepping)["found_inf"] = skip.float()  # As torch.amp.GradScaler passes it.
        try:
            yield
        finally:
            del vars(self.stepping)["found_inf"]

    @contextmanager
    def _float16_widened(self, updated: _Updated) -> Iterator[None]:
        """Update float16 weights in float32: unscaled gradients, their squares and Adam's `eps` would underflow."""
        narrow = []
        for position in updated.in_float16:
            target = updated.targets[position]
            narrow.append((target, target.data))
            target.data = target.data.float()
            for key, entry in (state := self.state_of(updated.names[position])).items():
                if getattr(entry, "dtype", None) is torch.float16:
                    state[key] = entry.float()
        try:
            yield
        finally:
            for target, data in narrow:
                target.data = data.copy_(target.data)

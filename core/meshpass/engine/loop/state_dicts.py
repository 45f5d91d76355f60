"""`state_dict` and `load_state_dict` of a script's model and optimizer, with full tensors however they are kept."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from meshpass._torch import version
from meshpass.distributed.consistency import meet
from meshpass.distributed.faults import reporting_faults
from meshpass.errors import MeshpassError
from meshpass.state.model_view import ModelView
from meshpass.state.several import members_of
from meshpass.state.store import Store

_REMEDY = "Call it on every rank and write the result on one, or use auto.engine_of(model).save and .load."

_owners: weakref.WeakValueDictionary[int, StateDicts] = weakref.WeakValueDictionary()
"""By the id of a model or optimizer. The hooks are plain functions, so that the model can be copied and pickled."""


class StateDicts:
    """Gathers for the length of such a call, if anything is spread."""

    def __init__(self, store: Store, view: ModelView, timeout: float) -> None:
        self._store, self._view, self._timeout, self._open = store, view, timeout, ExitStack()
        model, local = store.subject.model, store.optimizer.local
        self._copies: dict[str, torch.Tensor] = {}
        """For each gathered tensor of the last state dict, an empty one that shares its count of writes."""
        self._gathered: set[int] = set()
        _owners[id(model)] = self
        model.register_state_dict_pre_hook(_gather_weights)
        model.register_state_dict_post_hook(_hand_over_weights)
        model.register_load_state_dict_pre_hook(_gather_weights)
        model.register_load_state_dict_post_hook(_take_loaded_weights)
        for optimizer in members_of(local.optimizer) if local else ():
            _owners[id(optimizer)] = self
            optimizer.register_state_dict_pre_hook(_gather_state, prepend=True)
            optimizer.register_state_dict_post_hook(_release_state)

    def _meet(self, what: str) -> None:
        world = self._store.shards.world
        with reporting_faults(world, self._timeout):
            meet(world, "state_dict", self._timeout, f"The {what} spread over the ranks", _REMEDY)

    def gather_weights(self) -> None:
        """Collective, if the model is spread."""
        if not self._store.subject.is_surveyed and self._view.is_spread:
            self._meet("weights of a state_dict or load_state_dict are")
            self._view.show()
            self._open.callback(self._view.hide)
            self._open.callback(self._gathered.clear)
            store = self._store
            freed = (name for name in store.subject.tensors if store.is_spread(name) and store.shown_copy(name) is None)
            self._gathered.update(store.subject.tensors[name].tensor.data_ptr() for name in freed)

    def watch_copies(self, state_dict: dict[str, Any]) -> None:
        """Under DDP, a write to a tensor of a state dict changes the model."""
        for key, tensor in state_dict.items() if self._gathered else ():
            if type(tensor) is torch.Tensor and tensor.data_ptr() in self._gathered and not tensor.is_inference():
                state_dict[key] = copy = tensor.data
                if key not in self._copies or not version(self._copies[key]):
                    self._copies[key] = copy.detach()
                    self._copies[key].data = copy.new_empty(0)

    def forget_copies(self) -> None:
        """A state dict has been loaded, with whatever was written to it."""
        self._copies = {}

    def require_unwritten(self) -> None:
        """Raise, once, if such a write has not reached the model."""
        if any(map(version, self._copies.values())) and self._view.is_spread:
            key, self._copies = next(key for key, tensor in self._copies.items() if version(tensor)), {}
            raise MeshpassError(
                f"{key} was written to in a state_dict, which has only copies of sharded weights.\n"
                "  Give that dict to load_state_dict, or write inside `with auto.engine_of(model).gathered():`."
            )

    def gather_state(self) -> None:
        """Collective, if the optimizer's state is spread."""
        states = self._store.optimizer
        if states.local is not None and not states.local.is_stateless and states.is_spread:
            self._meet("state in the optimizer's state_dict is")
            self._open.enter_context(states.gathered())

    def release(self) -> None:
        """Go back to shards. The state dict keeps the full tensors."""
        if not self._store.subject.is_surveyed:
            self._open.close()


def _gather_weights(model: nn.Module, *_: Any) -> None:
    if owner := _owners.get(id(model)):
        owner.gather_weights()


def _take_loaded_weights(model: nn.Module, *_: Any) -> None:
    if owner := _owners.get(id(model)):
        owner.forget_copies()
        owner.release()


def _hand_over_weights(model: nn.Module, state_dict: dict[str, Any], *_: Any) -> None:
    if owner := _owners.get(id(model)):
        owner.watch_copies(state_dict)
        owner.release()


def _gather_state(optimizer: torch.optim.Optimizer) -> None:
    if owner := _owners.get(id(optimizer)):
        owner.gather_state()


def _release_state(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    if owner := _owners.get(id(optimizer)):
        state_dict["state"] = {key: dict(e) if isinstance(e, dict) else e for key, e in state_dict["state"].items()}
        owner.release()

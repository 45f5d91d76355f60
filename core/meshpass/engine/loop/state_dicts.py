"""`state_dict` and `load_state_dict` of a script's model and optimizer, with full tensors however they are kept."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from meshpass.distributed.consistency import meet
from meshpass.distributed.faults import reporting_faults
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
        _owners[id(model)] = self
        model.register_state_dict_pre_hook(_gather_weights)
        model.register_state_dict_post_hook(_release_weights)
        model.register_load_state_dict_pre_hook(_gather_weights)
        model.register_load_state_dict_post_hook(_release_weights)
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


def _release_weights(model: nn.Module, *_: Any) -> None:
    if owner := _owners.get(id(model)):
        owner.release()


def _gather_state(optimizer: torch.optim.Optimizer) -> None:
    if owner := _owners.get(id(optimizer)):
        owner.gather_state()


def _release_state(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    if owner := _owners.get(id(optimizer)):
        state_dict["state"] = {key: dict(e) if isinstance(e, dict) else e for key, e in state_dict["state"].items()}
        owner.release()

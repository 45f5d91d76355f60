"""Undoing training steps."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from meshpass.capture.placeholders import values_of
from meshpass.state.model_view import ModelView
from meshpass.state.store import Store


@contextmanager
def restored_afterwards(store: Store, view: ModelView) -> Iterator[None]:
    """Whatever steps do inside to the store and to the optimizer's state is undone. The copies wait on the host."""
    tensors = [store.tensors[held.name] for name in store.written for held in store.arrangements[name].copies]

    def kept(entries: Mapping[str, Any]) -> dict[str, Any]:
        tensors.extend(values_of(entry) for entry in entries.values() if isinstance(entry, torch.Tensor))
        return {
            key: entry if key == "params" or isinstance(entry, torch.Tensor) else copy.deepcopy(entry)
            for key, entry in entries.items()
        }

    assert store.optimizer.local is not None
    local = store.optimizer.local
    tables = [(table, dict(table)) for table in local.states()]
    states = [(state, kept(state)) for table, _ in tables for state in table.values()]
    groups = [(group, kept(group)) for part in local.parts for group in part.param_groups]
    saved = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.detach().copy_(values)
        restored: list[tuple[dict[Any, Any], dict[Any, Any]]] = [*states, *groups, *tables]
        for entries, before in restored:
            entries.clear()
            entries.update(before)
        local.after_update()
        view.note_unedited()

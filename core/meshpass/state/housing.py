"""Keeping the optimizer's state in a plugin's `StateHome`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from meshpass._torch import owns_memory, without_subclasses
from meshpass.capture.placeholders import Placeholder
from meshpass.hooks import StateHome


class Housing:
    """One optimizer's use of a home."""

    def __init__(self, home: StateHome) -> None:
        self.home = home
        self._sizes: dict[str, int] = {}
        self._part_bytes = home.part_bytes(0)

    def note_sizes(self, sizes: Mapping[str, int]) -> None:
        """Take the bytes of this rank's shards of the parameters that are trained."""
        self._sizes = dict(sizes)
        self._part_bytes = self.home.part_bytes(sum(sizes.values()))

    def parts(self, names: Sequence[str]) -> list[slice]:
        """The runs of parameters that are updated at a time. There is at least one."""
        starts, held = [0], 0
        for position, name in enumerate(names):
            if held >= self._part_bytes:
                starts.append(position)
                held = 0
            held += self._sizes.get(name, 0)
        return list(map(slice, starts, [*starts[1:], len(names)]))

    @contextmanager
    def updating(self, states: Iterable[dict[str, Any]]) -> Iterator[None]:
        """Inside, these states are on the device."""
        with without_subclasses():  # Shards are sealed.
            entries = [entry for entry in _tensors_in(states) if self.home.holds(entry)]
        with self.home.fetched(entries):
            yield

    def take_new(self, states: Iterable[dict[str, Any]]) -> None:
        """Move what is not at home. Each tensor stays the same object, since the optimizer may have it twice."""
        with without_subclasses():
            for entry in _tensors_in(states):
                # A copy of a view would no longer follow the tensor that it is a view of.
                if not self.home.holds(entry) and entry.is_contiguous() and owns_memory(entry):
                    entry.data = self.home.take(entry.detach(), is_master=False)


def _tensors_in(states: Iterable[dict[str, Any]]) -> list[torch.Tensor]:
    """Each dense tensor once, without counters."""
    entries = {id(entry): entry for state in states for entry in state.values()}.values()
    plain = (entry for entry in entries if type(entry) is torch.Tensor or isinstance(entry, Placeholder))
    return [entry for entry in plain if entry.layout is torch.strided and entry.ndim and entry.numel()]

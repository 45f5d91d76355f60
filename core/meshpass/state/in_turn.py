"""Tensors that can only be made whole: each is made by one rank, while the other ranks make others."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import torch

from meshpass.distributed.consistency import all_or_none_slowly
from meshpass.layout import Box, Shape, box_index, box_shape, overlap
from meshpass.state.shards import Shards
from meshpass.state.sources import Source, whole_box

_SLAB_BYTES = 2**25


class _Received(Source):
    def __init__(self, shape: Shape, dtype: torch.dtype, boxes: Mapping[Box, torch.Tensor]) -> None:
        self.shape, self.dtype, self._boxes = shape, dtype, boxes

    def read(self, box: Box) -> torch.Tensor:
        return self._boxes[box]


class InTurn:
    """Hands out `sources` in their order. It broadcasts slabs, since NCCL would connect every pair for a scatter."""

    def __init__(self, shards: Shards, sources: Mapping[str, Source]) -> None:
        self._shards, self._sources = shards, list(sources.values())
        self._numbers = {name: number for number, name in enumerate(sources)}
        self._round = -1
        self._own: Source | None = None
        self._room = torch.empty(0, dtype=torch.uint8)

    def __contains__(self, name: str) -> bool:
        return name in self._numbers

    def _room_for(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """Always the same memory, or the shards that stay would lie between the holes of slabs."""
        nbytes = math.prod(shape) * dtype.itemsize
        if len(self._room) < nbytes:
            self._room = torch.empty(nbytes, dtype=torch.uint8, device=self._shards.device)
        return self._room[:nbytes].view(dtype).view(shape)

    def receive(self, name: str, boxes: Collection[Box]) -> Source:
        """A source of just these boxes of the next tensor. Collective."""
        shards, source = self._shards, self._sources[self._numbers[name]]
        this_round, maker = divmod(self._numbers[name], shards.world.size)
        if this_round != self._round:
            own = self._sources[this_round * shards.world.size + shards.rank :][:1]
            self._round, self._own = (
                this_round,
                all_or_none_slowly(shards.world, lambda: own[0].opened() if own else None),
            )
        kept = {box: torch.empty(box_shape(box), dtype=source.dtype, device=shards.device) for box in boxes}
        for slab in _slabs(source):
            tensor = self._room_for(box_shape(slab), source.dtype)
            if maker == shards.rank and self._own is not None:
                tensor.copy_(self._own.read(slab))
            shards.broadcast(tensor, maker)
            for box, place in kept.items():
                if all(box) and (common := overlap(slab, box)) is not None:
                    place[box_index(common[1])] = tensor[box_index(common[0])]
        if maker == shards.rank:
            self._own = None
        return _Received(source.shape, source.dtype, kept)


def _slabs(source: Source) -> list[Box]:
    whole = whole_box(source.shape)
    if not source.shape or not all(source.shape):
        return [whole] if not source.shape else []
    rows = max(_SLAB_BYTES // (math.prod(source.shape[1:]) * source.dtype.itemsize), 1)
    return [(((start, min(start + rows, source.shape[0])),), *whole[1:]) for start in range(0, source.shape[0], rows)]

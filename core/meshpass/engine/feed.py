"""Cutting a batch into this rank's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch

from meshpass.capture import Batch
from meshpass.compiler import Segment
from meshpass.ir import Input, Phase
from meshpass.layout import chunk

Inputs = tuple[dict[str, Any], list[dict[str, Any]]]
"""One segment's inputs: those of the whole batch, and those of each micro-batch."""


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor on `device` and contiguous, without waiting for the device."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        # Only a copy from pinned memory is asynchronous. Even a pinned tensor goes through one of our own, which
        # torch keeps until the copy is over, so that the caller may refill theirs as soon as the step returns.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device).contiguous()


class Feed:
    """Which samples a rank takes. Micro-batches are cut first, then each is split over the data axes."""

    def __init__(self, segments: Sequence[Segment], rank: int, device: torch.device, in_any_order: bool) -> None:
        program = segments[0].program
        self._segments, self._device = segments, device
        self._sizes = [program.mesh.size(axis) for axis in program.data_axes]
        self._position = [program.mesh.index(rank, axis) for axis in program.data_axes]
        self._total = sum(segment.samples * segment.program.micro_batches for segment in segments)
        self._share = self._rows(self._total, self._position)
        positions = list(product(*map(range, self._sizes)))
        shares = [chunk(self._total, len(positions), index) for index in range(len(positions))]
        is_one_cut = len(positions) == 1 or segments[0].samples == self._total
        # If the micro-batches add up exactly, any samples may make up each: a rank can use its own.
        self.takes_shares = all(
            self._rows(self._total, position) == (start, stop)
            and (is_one_cut or (in_any_order and self._taken(position) == stop - start))
            for position, (start, stop) in zip(positions, shares, strict=True)
        )

    def _rows(self, samples: int, position: Sequence[int]) -> tuple[int, int]:
        """Each data axis cuts what the one before it left."""
        first, last = 0, samples
        for size, index in zip(self._sizes, position, strict=True):
            start, stop = chunk(last - first, size, index)
            first, last = first + start, first + stop
        return first, last

    def _taken(self, position: Sequence[int]) -> int:
        cuts = [(self._rows(s.samples, position), s.program.micro_batches) for s in self._segments]
        return sum((stop - start) * runs for (start, stop), runs in cuts)

    def inputs(self, batch: Batch, local: bool) -> Iterator[Inputs]:
        """For each segment, this rank's inputs, from the global batch or from this rank's share."""
        first_row = self._share[0] if local else 0
        position = first_row

        def tensors(entries: Sequence[Input], start: int, stop: int) -> dict[str, Any]:
            made = {}
            for entry in entries:
                if entry.position is None:
                    tensor = torch.arange(start, stop, device=self._device)
                else:
                    tensor = batch.tensors[entry.position].detach()
                    if tensor.ndim and len(tensor) == (self._share[1] - first_row if local else self._total):
                        tensor = tensor[start - first_row : stop - first_row]
                made[f"input:{entry.value.name}"] = to_device(tensor, self._device)
            return made

        for segment in self._segments:
            whole = [entry for entry in segment.program.inputs if entry.phase is Phase.BEFORE]
            each = [entry for entry in segment.program.inputs if entry.phase is Phase.MICRO]
            start, stop = self._rows(segment.samples, self._position)
            frames = []
            for _ in range(segment.program.micro_batches):
                offset = 0 if local else start
                frames.append(tensors(each, position + offset, position + offset + stop - start))
                position += stop - start if local else segment.samples
            yield tensors(whole, *self._share), frames

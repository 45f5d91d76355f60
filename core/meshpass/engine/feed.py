"""Cutting a batch into this rank's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import torch

from meshpass.capture import Batch
from meshpass.compiler import Compiled
from meshpass.compiler.batch_form import StepSizes
from meshpass.engine.dealing import deal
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
    """Which samples of one size of batch a rank takes. Micro-batches are cut first, then split over the data axes."""

    def __init__(self, compiled: Compiled, sizes: StepSizes, rank: int, device: torch.device) -> None:
        program, self._form = compiled.segments[0].program, compiled.form
        self._segments, self.sizes, self._device = compiled.segments, sizes, device
        axes = () if self._form.fewest else program.data_axes
        self._counts = [program.mesh.size(axis) for axis in axes]
        self._position = [program.mesh.index(rank, axis) for axis in axes]
        self._share = self._rows(sizes.samples, self._position)
        self._work = program.sample_work if self._form.can_be_dealt else None

    @cached_property
    def _hands(self) -> list[int]:
        """How many samples each rank takes of each micro-batch, in the order of the batch."""
        positions = list(product(*map(range, self._counts)))
        runs = (self._rows(size, position) for cuts in self.sizes.cuts for size in cuts for position in positions)
        return [stop - start for start, stop in runs]

    @cached_property
    def takes_shares(self) -> bool:
        """Whether ranks that hold even shares of the batch can each use their own."""
        total, cuts = self.sizes.samples, [size for run in self.sizes.cuts for size in run]
        positions = list(product(*map(range, self._counts)))
        shares = [chunk(total, len(positions), index) for index in range(len(positions))]
        is_one_cut = len(positions) == 1 or len(cuts) == 1

        def taken(position: Sequence[int]) -> int:
            return sum(stop - start for start, stop in (self._rows(size, position) for size in cuts))

        return all(
            self._rows(total, position) == (start, stop)
            and (is_one_cut or (self._form.in_any_order and taken(position) == stop - start))
            for position, (start, stop) in zip(positions, shares, strict=True)
        )

    def _rows(self, samples: int, position: Sequence[int]) -> tuple[int, int]:
        """Each data axis cuts what the one before it left."""
        first, last = 0, samples
        for size, index in zip(self._counts, position, strict=True):
            start, stop = chunk(last - first, size, index)
            first, last = first + start, first + stop
        return first, last

    def inputs(self, batch: Batch, local: bool) -> Iterator[Inputs]:
        """For each segment, this rank's inputs, from the global batch or from this rank's share."""
        first_row = self._share[0] if local else 0
        position, order = first_row, None
        if self._work is not None and not local and max(self._hands) > 1:
            order = torch.tensor(deal(self._work(batch.tensors).tolist(), self._hands))

        def tensors(entries: Sequence[Input], start: int, stop: int) -> dict[str, Any]:
            made = {}
            for entry in entries:
                if entry.position is None:
                    tensor = torch.arange(start, stop, device=self._device)
                else:
                    tensor = batch.tensors[entry.position].detach()
                    if self._form.per_sample[entry.position]:
                        rows = slice(start - first_row, stop - first_row)
                        tensor = tensor[rows if order is None else order[rows]]
                made[f"input:{entry.value.name}"] = to_device(tensor, self._device)
            return made

        for segment, cuts in zip(self._segments, self.sizes.cuts, strict=True):
            whole = [entry for entry in segment.program.inputs if entry.phase is Phase.BEFORE]
            each = [entry for entry in segment.program.inputs if entry.phase is Phase.MICRO]
            frames = []
            for samples in cuts:
                start, stop = self._rows(samples, self._position)
                offset = 0 if local else start
                frames.append(tensors(each, position + offset, position + offset + stop - start))
                position += stop - start if local else samples
            yield tensors(whole, *self._share), frames

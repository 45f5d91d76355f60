"""Where the values of a tensor come from, a shard at a time."""

from __future__ import annotations

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

from meshpass.errors import CheckpointError
from meshpass.layout import Box, Shape, box_index, box_shape, overlap


def whole_box(shape: Shape) -> Box:
    """The box of every element."""
    return tuple(((0, size),) if size else () for size in shape)


class Source(ABC):
    """A full tensor that need not be in memory. If it `is_made_whole`, reading any of it costs as much as all."""

    shape: Shape
    dtype: torch.dtype
    is_made_whole = False

    @abstractmethod
    def read(self, box: Box) -> torch.Tensor:
        """The elements in `box`. The result may share memory with the source."""

    def opened(self) -> Source:
        """The source, ready for several reads."""
        return self

    def check(self) -> None:  # noqa: B027
        """Raise `CheckpointError` if the values are no longer those that were loaded."""


class InMemory(Source):
    """A tensor at hand."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.shape, self.dtype = tensor.detach(), tuple(tensor.shape), tensor.dtype

    def read(self, box: Box) -> torch.Tensor:
        return self._tensor[box_index(box)]


class MappedFile:
    """An open safetensors file. Replacing or deleting it changes nothing here, but writing into it would."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self.tensors = safe_open(path, "pt")

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def check(self) -> None:
        """Refuse a file that has been written to since it was opened."""
        if self._current_stamp() != self._stamp:
            raise CheckpointError(
                f"{self.path} was changed after it had been loaded, and before the step that reads it.\n"
                "  Load it again, and leave the files alone until the first step."
            )


@dataclass(frozen=True)
class StoredPiece:
    """A box of a tensor, under `key` in a file."""

    file: MappedFile
    key: str
    box: Box


class InFiles(Source):
    """A tensor in shards on disk. The files are mapped, so only the pages that a read touches are loaded."""

    def __init__(self, shape: Shape, dtype: torch.dtype, pieces: Sequence[StoredPiece]) -> None:
        self.shape, self.dtype, self._pieces = shape, dtype, pieces

    def check(self) -> None:
        for shard in self._pieces:
            shard.file.check()

    def read(self, box: Box) -> torch.Tensor:
        result = torch.empty(box_shape(box), dtype=self.dtype, device="cpu")
        for shard in self._pieces:
            if (common := overlap(shard.box, box)) is not None:
                shard.file.check()
                (there, here), file = common, shard.file.tensors
                bounds = tuple(slice(runs[0][0], runs[-1][1]) for runs in there)
                block = file.get_slice(shard.key)[bounds] if bounds else file.get_tensor(shard.key)
                within = tuple(tuple((start - runs[0][0], stop - runs[0][0]) for start, stop in runs) for runs in there)
                result[box_index(here)] = block[box_index(within)]
        return result

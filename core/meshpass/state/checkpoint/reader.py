"""Opening a checkpoint's files and checking them against the manifest."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from meshpass.errors import CheckpointError
from meshpass.layout import Box, box_shape, overlap
from meshpass.state.checkpoint.manifest import StoredTensor, checksum, damaged, read_manifest
from meshpass.state.checkpoint.values import decode, named_dtype
from meshpass.state.sources import InFiles, InMemory, MappedFile, Source, StoredPiece, whole_box

FILE_KEY = "file"
"""In a file's metadata, beside the checksums: its own name, which ties it to one save and one rank."""
_OPENED_AT_ONCE = 64


class Reader:
    """Holds the files open, so that its tensors stay readable even if another job saves over the folder.

    Of a checkpoint with many files, it opens only those that it reads: each one's header lists every tensor.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        self.root = folder.resolve()
        self.opened: dict[str, MappedFile] = {}
        self._overlaps: dict[tuple[int, Box], list[tuple[Box, list[int]]]] = {}
        self._is_verified = False
        self._require_files()
        for name in self.manifest.files if len(self.manifest.files) <= _OPENED_AT_ONCE else ():
            self._file(name)

    def _require_files(self) -> None:
        data = self.root / self.manifest.data
        present = {f"{data.name}/{name}" for name in os.listdir(data)} if data.is_dir() else set()
        for name in sorted(self.manifest.files.keys() - present - self.opened.keys()):
            raise CheckpointError(f"{self.folder / name} is missing.\n  Every host needs to see the whole folder.")

    def _file(self, name: str) -> MappedFile:
        if name not in self.opened:
            file, shown, size = self.root / name, self.folder / name, self.manifest.files.get(name)
            if not file.resolve().is_relative_to(self.root):
                raise CheckpointError(f"{shown} links to a place outside the checkpoint.\n  Put the file itself there.")
            try:
                if file.stat().st_size != size:
                    raise damaged(shown, f"it has {file.stat().st_size} bytes, not {size}")
                self.opened[name] = MappedFile(file)
            except (SafetensorError, OSError) as error:
                raise damaged(shown, str(error)) from None
        return self.opened[name]

    def check(self) -> None:
        """Refuse files that have been changed, or removed before they were opened."""
        if len(self.opened) < len(self.manifest.files) and not (self.root / self.manifest.data).is_dir():
            self._require_files()
        for file in self.opened.values():
            file.check()

    def verify(self, with_optimizer: bool, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the pieces, so that the ranks together read the checkpoint once."""
        if self._is_verified:
            return
        manifest = self.manifest
        writers = sorted({one for tiling in manifest.tilings for _, holders in tiling.boxes for one in holders})
        tensors = list(manifest.stored_tensors(with_optimizer))
        for writer in writers[rank % max(len(writers), 1) :: ranks]:
            boxes = ((manifest.tilings[s.tiling].written_by(writer, s.turn), name, s) for name, s in tensors)
            pieces = [(box, name, stored) for box, name, stored in boxes if box is not None]
            # With more ranks than files, several ranks share a file.
            sharers = range(rank % len(writers), ranks, len(writers))
            self._verify_file(manifest.file_of(writer), pieces[sharers.index(rank) :: len(sharers)])
        self._is_verified = with_optimizer

    def _verify_file(self, file: str, pieces: list[tuple[Box, str, StoredTensor]]) -> None:
        if not pieces:
            return
        tensors, path = self._file(file).tensors, self.folder / file
        checksums = self.manifest.checksums.get(file) or tensors.metadata() or {}
        if self.manifest.format > 1 and checksums.get(FILE_KEY) != file:
            raise damaged(path, f"it was written as {checksums.get(FILE_KEY)}")
        for box, name, stored in pieces:
            try:
                tensor = tensors.get_tensor(stored.key)
            except (SafetensorError, KeyError):
                raise damaged(path, f"it lacks {name}") from None
            found = (tuple(tensor.shape), tensor.dtype, checksum(tensor))
            if found != (box_shape(box), named_dtype(stored.dtype), checksums.get(stored.key)):
                raise damaged(path, f"{name} does not match its checksum")

    @property
    def loop(self) -> Any:
        """The state of the `fit` call that saved the checkpoint, if one did."""
        return decode(self.manifest.loop)

    def source(self, stored: StoredTensor) -> InCheckpoint:
        """The tensor, unread."""
        return InCheckpoint(self, stored)

    def pieces(self, stored: StoredTensor, box: Box) -> list[StoredPiece]:
        """Those that have elements of `box`."""
        if (key := (stored.tiling, box)) not in self._overlaps:
            tiles = self.manifest.tilings[stored.tiling].boxes
            self._overlaps[key] = [tile for tile in tiles if _may_meet(tile[0], box) and overlap(tile[0], box)]
        return [
            StoredPiece(self._file(self.manifest.file_of(holders[stored.turn % len(holders)])), stored.key, tile)
            for tile, holders in self._overlaps[key]
        ]


def _may_meet(first: Box, second: Box) -> bool:
    return all(a and b and a[0][0] < b[-1][1] and b[0][0] < a[-1][1] for a, b in zip(first, second, strict=True))


class InCheckpoint(Source):
    """A tensor that waits in a checkpoint. It can let go of that one, before a save removes it."""

    def __init__(self, reader: Reader, stored: StoredTensor) -> None:
        self.shape, self.dtype = stored.shape, named_dtype(stored.dtype)
        self._place: tuple[Reader, StoredTensor] | InMemory = reader, stored

    def read(self, box: Box) -> torch.Tensor:
        if isinstance(self._place, InMemory):
            return self._place.read(box)
        reader, stored = self._place
        return InFiles(self.shape, self.dtype, reader.pieces(stored, box)).read(box)

    def check(self) -> None:
        if not isinstance(self._place, InMemory):
            self._place[0].check()

    def is_under(self, folder: Path) -> bool:
        """Whether its files are in this folder, or one inside it."""
        return not isinstance(self._place, InMemory) and self._place[0].root.is_relative_to(folder.resolve())

    def move_to(self, reader: Reader, stored: StoredTensor) -> None:
        """From now on, read the same values from another checkpoint."""
        self._place = reader, stored

    def move_to_memory(self) -> None:
        """Read it now."""
        self._place = InMemory(self.read(whole_box(self.shape)))

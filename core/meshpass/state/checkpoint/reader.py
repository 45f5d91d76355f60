"""Opening a checkpoint's files and checking them against the manifest."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from meshpass.errors import CheckpointError
from meshpass.layout import box_shape
from meshpass.state.checkpoint.manifest import StoredTensor, checksum, damaged, read_manifest
from meshpass.state.checkpoint.values import decode, named_dtype
from meshpass.state.sources import InFiles, MappedFile, StoredPiece


class Reader:
    """Holds the files open, so that its tensors stay readable even if the folder is saved over."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        self._files = {name: self._open(name, size) for name, size in self.manifest.files.items()}

    def _open(self, name: str, size: int) -> MappedFile:
        file = self.folder / name
        if not file.resolve().is_relative_to(self.folder.resolve()):
            raise CheckpointError(f"{file} links to a place outside the checkpoint.\n  Put the file itself there.")
        if not file.is_file():
            raise CheckpointError(f"{file} is missing.\n  Every host needs to see the whole folder.")
        if file.stat().st_size != size:
            raise damaged(file, f"it has {file.stat().st_size} bytes, not {size}")
        try:
            return MappedFile(file)
        except (SafetensorError, OSError) as error:
            raise damaged(file, str(error)) from None

    def verify(self, with_optimizer: bool, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the pieces, so that the ranks together read the checkpoint once."""
        loads = [0] * ranks
        for name, stored in self.manifest.stored_tensors(with_optimizer):
            for piece in stored.pieces:
                checker = loads.index(min(loads))
                loads[checker] += torch.Size(box_shape(piece.box)).numel()
                if checker != rank:
                    continue
                try:
                    tensor = self._files[piece.file].tensors.get_tensor(piece.key)
                except (SafetensorError, KeyError):
                    raise damaged(self.folder / piece.file, f"it lacks {name}") from None
                found = (tuple(tensor.shape), tensor.dtype, checksum(tensor))
                if found != (box_shape(piece.box), named_dtype(stored.dtype), piece.sha256):
                    raise damaged(self.folder / piece.file, f"{name} does not match its checksum")

    @property
    def loop(self) -> Any:
        """The state of the `fit` call that saved the checkpoint, if one did."""
        return decode(self.manifest.loop)

    def source(self, stored: StoredTensor) -> InFiles:
        """The tensor, unread."""
        pieces = [StoredPiece(self._files[piece.file], piece.key, piece.box) for piece in stored.pieces]
        return InFiles(stored.shape, named_dtype(stored.dtype), pieces)

"""What in a checkpoint's folder is ours, and writing there without touching anything else."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from meshpass.errors import CheckpointError
from meshpass.state.checkpoint.manifest import DATA_FOLDER, MANIFEST

DISPOSABLE = ".disposable"
"""Marks a data folder that a save has yet to commit, or is about to replace. No other folder is ever deleted."""
KEPT = ".kept"
"""Marks a folder that `save_keep` made, and holds its place in the order of saves."""
_OUR_MANIFEST = re.compile(rb'\{\s*"format": *\d+,\s*"sha256"')


@contextmanager
def writing(file: Path) -> Iterator[None]:
    """Explain a failure to write."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{file} could not be written: {error}\n  An earlier checkpoint there is intact. Free space and retry."
        ) from None


def flush(path: Path) -> None:
    """Have a file, or a folder's entries, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def save_tensors(tensors: dict[str, torch.Tensor], file: Path, metadata: dict[str, str]) -> None:
    """As safetensors' `save_file`, which alone would make a file that only its owner can read."""
    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, metadata)
    if file.stat().st_mode != mode:
        file.chmod(mode)


def write_weights(state: dict[str, torch.Tensor], file: Path, config: tuple[str, str] | None = None) -> None:
    """Write a `.safetensors` file whole or not at all. `config` is the name and text of a file to put beside it."""
    draft = file.with_name(f".{file.name}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        save_tensors(state, draft, {"format": "pt"})
        os.replace(draft, file)
        if config is not None:
            file.with_name(config[0]).write_text(config[1])
    except (OSError, SafetensorError) as error:
        if draft.is_file():
            draft.unlink()
        raise CheckpointError(f"{file} could not be written: {error}") from None


def require_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written to, or whose manifest is not a checkpoint's."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if (manifest := folder / MANIFEST).exists():
            with manifest.open("rb") as file:
                start = file.read(64)
            # A crash of the host can leave our own manifest empty.
            if not _OUR_MANIFEST.match(start) and ((start and not kept_in(folder)) or not data_folders(folder)):
                raise CheckpointError(
                    f"{manifest} is not a checkpoint's, and saving would replace it.\n  Save to a folder of its own."
                )
    except OSError as error:
        raise CheckpointError(
            f"{folder} could not be written: {error}\n  Save to a folder that every rank can write to."
        ) from None


def data_folders(folder: Path) -> list[Path]:
    """Those whose names have our form."""
    return [one for one in folder.glob("data-*") if re.fullmatch(DATA_FOLDER, one.name)]


def kept_in(folder: Path) -> list[Path]:
    """The earlier checkpoints that `save_keep` has kept, the newest first."""
    return sorted((marker.parent for marker in folder.glob(f"step-*/{KEPT}")), key=serial_of, reverse=True)


def serial_of(kept: Path) -> int:
    """Greater for a later save."""
    return int((kept / KEPT).read_text() or 0)


def begin(data: Path) -> None:
    """Make the data folder of a new save."""
    with writing(data):
        data.mkdir(parents=True, exist_ok=True)
        (data / DISPOSABLE).touch()


def is_under_way(data: Path) -> bool:
    """Whether a save has begun, and has been neither committed nor given up."""
    try:
        (data / DISPOSABLE).open().close()  # NFS answers a stat from its cache, and an open from the server.
    except FileNotFoundError:
        return False
    return True


def note_not_finite(data: Path, rank: int, what: str) -> None:
    """Tell whoever commits the save."""
    (data / f"not-finite-{rank:05}.txt").write_text(what)


def not_finite(data: Path) -> str | None:
    """What the first rank that found something ruined has noted."""
    return next((note.read_text() for note in sorted(data.glob("not-finite-*.txt"))), None)

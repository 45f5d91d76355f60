"""What in a checkpoint's folder is ours, and committing a save there without touching anything else."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

from meshpass.errors import CheckpointError
from meshpass.state.checkpoint.manifest import DATA_FOLDER, MANIFEST, holds_checkpoint, read_manifest

_DISPOSABLE = ".disposable"
"""Marks a data folder that a save has yet to commit, or is about to replace. No other folder is ever deleted."""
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


def require_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written to, or whose manifest is not a checkpoint's."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if (manifest := folder / MANIFEST).exists():
            with manifest.open("rb") as file:
                start = file.read(64)
            # A crash of the host can leave our own manifest empty.
            if not _OUR_MANIFEST.match(start) and (start or not _data_folders(folder)):
                raise CheckpointError(
                    f"{manifest} is not a checkpoint's, and saving would replace it.\n  Save to a folder of its own."
                )
    except OSError as error:
        raise CheckpointError(
            f"{folder} could not be written: {error}\n  Save to a folder that every rank can write to."
        ) from None


def _data_folders(folder: Path) -> list[Path]:
    return [one for one in folder.glob("data-*") if re.fullmatch(DATA_FOLDER, one.name)]


def has_resumable(folder: Path) -> bool:
    """Whether there is a checkpoint. The data of one that has lost its manifest is refused, not passed over."""
    if holds_checkpoint(folder):
        return True
    for data in _data_folders(folder):
        if any(data.glob("rank-*.safetensors")) and not (data / _DISPOSABLE).exists():
            raise CheckpointError(
                f"{folder / MANIFEST} is missing, but {data.name} beside it holds a checkpoint's tensors.\n"
                "  Restore the manifest from a copy. To start anew, move that folder away or leave out resume."
            )
    return False


def committed(folder: Path) -> tuple[frozenset[str], int] | None:
    """The data folders and the step count of the checkpoint there, if there is one that can be read."""
    with suppress(CheckpointError):
        manifest = read_manifest(folder)
        return frozenset(name.partition("/")[0] for name in manifest.files), manifest.steps
    return None


def begin(data: Path) -> None:
    """Make the data folder of a new save."""
    with writing(data):
        data.mkdir(parents=True, exist_ok=True)
        (data / _DISPOSABLE).touch()


def commit(draft: Path, keeps_earlier: bool) -> Path | None:
    """Make a drafted manifest the folder's. Returns where the earlier checkpoint went, if it was to be kept."""
    data, folder, aside = draft.parent, draft.parent.parent, None
    earlier, steps = committed(folder) or (frozenset(), 0)
    old = [folder / name for name in earlier if (folder / name).is_dir()]
    with writing(folder / MANIFEST):
        if keeps_earlier and old:
            names = (f"earlier-step-{steps}{f'-{number}' * (number > 1)}" for number in count(1))
            aside = next(folder / name for name in names if not (folder / name).exists())
            aside.mkdir()
            shutil.copy(folder / MANIFEST, aside / MANIFEST)
        for one in old:
            (one / _DISPOSABLE).unlink(missing_ok=True) if aside else (one / _DISPOSABLE).touch()
        os.replace(draft, folder / MANIFEST)
        (data / _DISPOSABLE).unlink(missing_ok=True)
        for one in old if aside else ():
            one.rename(folder / str(aside and aside.name) / one.name)
        flush(folder)
    for one in _data_folders(folder):
        if (one / _DISPOSABLE).exists():
            shutil.rmtree(one, ignore_errors=True)
    return aside

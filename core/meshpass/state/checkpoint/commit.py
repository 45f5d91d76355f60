"""Making a written save the folder's checkpoint. A kill between any two lines here leaves a whole one to resume."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from meshpass.errors import CheckpointError
from meshpass.state.checkpoint.folder import (
    DISPOSABLE,
    KEPT,
    data_folders,
    flush,
    kept_in,
    not_finite,
    serial_of,
    writing,
)
from meshpass.state.checkpoint.manifest import MANIFEST, Manifest, read_manifest

NOT_FINITE = "not-finite"
_AWAITS = ".awaits"
"""Names the data folders that have yet to follow their manifest into a folder."""


@dataclass(frozen=True)
class Retention:
    """What becomes of the checkpoints that the folder has.

    Attributes:
        ours: the data folders that this run has saved or loaded. With them, another run's is never replaced.
        keep: how many stay, the new one included. With None the last is replaced, and older ones are left alone.
        damaged: the folders that resuming passed over.
    """

    ours: Collection[str] | None = None
    keep: int | None = None
    damaged: Collection[Path] = ()


def commit(folder: Path, manifest: Manifest, files: Iterable[str], retention: Retention) -> tuple[Path, list[str]]:
    """Returns where the checkpoint is, and warnings. What it replaces stays until `sweep`."""
    data, notices = folder / manifest.data, []
    with writing(folder / MANIFEST):
        manifest.files = {name: (folder / name).stat().st_size for name in files}
        finish_moves(folder)
        if (earlier := _committed(folder)) is not None and (ruined := not_finite(data)):
            notices.append(
                f"{ruined} is not finite after step {manifest.steps}, so the checkpoint of step {earlier.steps} stays "
                f"in {folder}, and this one goes to {folder / NOT_FINITE}.\n  Resume from the first."
            )
            folder, retention = folder / NOT_FINITE, Retention()
            folder.mkdir(exist_ok=True)
            data, earlier = data.rename(folder / data.name), _committed(folder)
        (data / MANIFEST).write_text(manifest.to_text())
        for path in (data / MANIFEST, data, folder):
            flush(path)
        notices += _make_room(folder, earlier, manifest.steps, retention)
        os.replace(data / MANIFEST, folder / MANIFEST)
        (data / DISPOSABLE).unlink(missing_ok=True)
        finish_moves(folder)
        flush(folder)
    return folder, notices


def _committed(folder: Path) -> Manifest | None:
    with suppress(CheckpointError):
        return read_manifest(folder)
    return None


def _make_room(folder: Path, earlier: Manifest | None, steps: int, retention: Retention) -> list[str]:
    damaged = {one.resolve() for one in retention.damaged}
    for kept in kept_in(folder):
        if kept.resolve() in damaged:
            (kept / KEPT).unlink()
            kept.rename(_unused(folder, f"damaged-{kept.name}"))
    if folder.resolve() in damaged:
        lost = [one.name for one in data_folders(folder) if not (one / DISPOSABLE).exists()]
        _set_aside(folder, f"damaged-step-{earlier.steps}" if earlier else "damaged", lost)
    elif earlier is not None and retention.ours is not None and earlier.data not in retention.ours:
        aside = _set_aside(folder, f"earlier-step-{earlier.steps}", [earlier.data, *(k.name for k in kept_in(folder))])
        return [f"{folder} held the checkpoint of another run, now in {aside}.\n  To continue a run, pass resume=True."]
    elif earlier is not None and earlier.steps != steps and (retention.keep or 1) > 1:
        serial = max(map(serial_of, kept_in(folder)), default=0) + 1
        (_set_aside(folder, f"step-{earlier.steps}", [earlier.data]) / KEPT).write_text(str(serial))
    elif earlier is not None and (folder / earlier.data).is_dir():
        (folder / earlier.data / DISPOSABLE).touch()
    return []


def _unused(folder: Path, name: str) -> Path:
    paths = (folder / f"{name}{f'-{number}' * (number > 1)}" for number in count(1))
    return next(path for path in paths if not path.exists())


def _set_aside(folder: Path, name: str, entries: list[str]) -> Path:
    """The entries follow once the new manifest is in place, so the folder is never without a checkpoint."""
    aside = _unused(folder, name)
    aside.mkdir()
    (aside / _AWAITS).write_text("\n".join(entries))
    if (folder / MANIFEST).exists():
        shutil.copyfile(folder / MANIFEST, aside / MANIFEST)
        flush(aside / MANIFEST)
    return aside


def finish_moves(folder: Path) -> None:
    """Complete each setting aside, or undo one whose save was killed before its commit."""
    for note in list(folder.glob(f"*/{_AWAITS}")):
        entries, current = note.read_text().split(), _committed(folder)
        if current is None or not entries or current.data in entries:
            for name in (KEPT, MANIFEST, _AWAITS):
                (note.parent / name).unlink(missing_ok=True)
            with suppress(OSError):
                note.parent.rmdir()
            continue
        for entry in (folder / name for name in entries if (folder / name).is_dir()):
            (entry / DISPOSABLE).unlink(missing_ok=True)
            entry.rename(note.parent / entry.name)
        note.unlink()


def sweep(folder: Path, keep: int | None) -> None:
    """Remove what a commit has replaced, what killed saves left, and the checkpoints beyond the newest `keep`."""
    with suppress(OSError):  # The new checkpoint is whole, and the next save tries again.
        for kept in kept_in(folder)[keep - 1 :] if keep else ():
            (kept / MANIFEST).unlink(missing_ok=True)
            for data in data_folders(kept):
                shutil.rmtree(data)
            (kept / KEPT).unlink()
            with suppress(OSError):  # Somebody has put a file there.
                kept.rmdir()
        for data in data_folders(folder):
            if (data / DISPOSABLE).exists():
                for file in data.glob("rank-*"):  # The marker goes last.
                    file.unlink()
                shutil.rmtree(data)

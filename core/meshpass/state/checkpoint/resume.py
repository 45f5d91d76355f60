"""Finding the newest whole checkpoint in a folder."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path

from meshpass.distributed import Communicator
from meshpass.distributed.consistency import all_or_none, all_or_none_slowly
from meshpass.errors import CheckpointError, MeshpassWarning
from meshpass.state.checkpoint.commit import finish_moves
from meshpass.state.checkpoint.folder import DISPOSABLE, data_folders, kept_in, writing
from meshpass.state.checkpoint.manifest import MANIFEST, NewerFormatError, holds_checkpoint
from meshpass.state.checkpoint.reader import Reader


def newest_whole(world: Communicator, folder: Path, may_be_empty: bool) -> tuple[Reader | None, list[Path]]:
    """The checkpoint to resume from, verified, and the damaged ones that are newer. Collective."""
    found = all_or_none(world, lambda: None if world.rank else _candidates(folder, may_be_empty))
    passed: dict[Path, CheckpointError] = {}
    for candidate in world.gather_objects(found)[0] or ():
        try:
            reader = all_or_none(world, partial(_open, candidate))
            all_or_none_slowly(world, partial(reader.verify, True, world.rank, world.size))
        except CheckpointError as error:
            if any(world.gather_objects(isinstance(error, NewerFormatError))):
                raise
            passed[candidate] = error
            continue
        for damaged, cause in passed.items():
            warnings.warn(
                f"Resuming from step {reader.manifest.steps} in {candidate}, and passing over the newer checkpoint in "
                f"{damaged}.\n  {str(cause).splitlines()[0]}",
                MeshpassWarning,
                stacklevel=2,
            )
        return reader, list(passed)
    if passed:
        raise next(iter(passed.values()))
    return None, []


def _candidates(folder: Path, may_be_empty: bool) -> list[Path]:
    with writing(folder):
        finish_moves(folder)
    has_newest = holds_checkpoint(folder) or _orphan(folder) is not None
    kept = [one for one in kept_in(folder) if holds_checkpoint(one)]
    return [folder, *kept] if has_newest or not (may_be_empty or kept) else kept


def _orphan(folder: Path) -> Path | None:
    whole = (data for data in data_folders(folder) if not (data / DISPOSABLE).exists())
    return next((data for data in whole if any(data.glob("rank-*.safetensors"))), None)


def _open(folder: Path) -> Reader:
    if not holds_checkpoint(folder) and (data := _orphan(folder)) is not None:
        raise CheckpointError(
            f"{folder / MANIFEST} is missing, but {data.name} beside it holds a checkpoint's tensors.\n"
            "  Restore the manifest from a copy. To start anew, move that folder away or leave out resume."
        )
    return Reader(folder)

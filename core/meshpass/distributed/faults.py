"""Turning a lost connection or a time-out into the first cause, and the rank it was on."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from meshpass._torch import prefixed_store
from meshpass.distributed.communicator import Communicator
from meshpass.errors import MeshpassError, RankError

NOTES = "meshpass/faults"


def grace_seconds(timeout: float) -> float:
    """The part of `timeout` that is kept for finding out what happened."""
    return min(3.0, timeout / 4)


@contextmanager
def reporting_faults(world: Communicator, timeout: float) -> Iterator[None]:
    """Leave a note in the job's store about a failure inside, and explain a failure to communicate.

    The store is the one thing that still works then. Ranks that leave no note are the dead or stalled.
    """
    try:
        yield
    except Exception as error:
        rank, size = world.rank, world.size
        if size == 1 or not dist.is_initialized() or getattr(error, "_is_reported", False):
            raise
        notes = prefixed_store(NOTES)
        if not _is_lost_contact(error):
            # Our own errors are raised on every rank at once, and the job may well go on after one.
            if not isinstance(error, MeshpassError):
                with suppress(Exception):
                    notes.compare_set("cause", "", f"Rank {rank} raised {type(error).__name__}: {error}")
            raise
        world.errands.is_hopeless.set()
        explained = RankError(
            f"{_first_cause(notes, rank, size, timeout)}\n  Rank {rank} was waiting for it, and stops too."
        )
        vars(explained)["_is_reported"] = True
        raise explained from error


def note_finished(notes: Any, rank: int) -> None:
    """Say that this rank's script has ended without an error."""
    with suppress(Exception):  # The store's host may have finished first.
        notes.set(f"finished/{rank}", "")


def _is_lost_contact(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "/gloo/" in str(error))


def _first_cause(notes: Any, rank: int, size: int, timeout: float) -> str:
    deadline = time.monotonic() + grace_seconds(timeout) * 0.8
    try:
        notes.set(f"waiting/{rank}", "")
        while not notes.check(["cause"]):
            silent = [other for other in range(size) if not notes.check([f"waiting/{other}"])]
            if finished := [other for other in silent if notes.check([f"finished/{other}"])]:
                why = "it ran out of data, or left its loop, before the others"
                notes.compare_set("cause", "", f"Rank {finished[0]} has finished: {why}.")
            elif not silent:
                notes.compare_set("cause", "", f"Every rank was waiting for another for the timeout of {timeout:g} s.")
            elif time.monotonic() > deadline:
                who = f"Rank {', '.join(map(str, silent[:8]))}"
                notes.compare_set("cause", "", f"{who} died, or stalled for longer than the timeout of {timeout:g} s.")
            time.sleep(0.05)
        return str(notes.get("cause").decode())
    except Exception:
        return "Rank 0, whose host keeps the job's store, has finished, died or cannot be reached."

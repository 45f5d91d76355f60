"""Turning a lost connection or a time-out into the first cause, and the rank it was on."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from meshpass._torch import prefixed_store
from meshpass.distributed.communicator import Communicator
from meshpass.errors import MeshpassError, RankError

NOTES = "meshpass/faults"
WAITED_IN = "_waited_in"
"""The attribute of a back end's error that names the operation."""
_NAMED_RANKS = 8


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
        explained = stall_error(notes, rank, size, timeout, vars(error).get(WAITED_IN, "a collective"))
        for note in getattr(error, "__notes__", ()):
            explained.add_note(note)
        raise explained from error


def stall_error(notes: Any, rank: int, size: int, timeout: float, operation: str) -> RankError:
    """Find out, with the other ranks that wait, who is missing."""
    cause = _first_cause(notes, rank, size, timeout, operation)
    explained = RankError(f"{cause}\n  Rank {rank} was waiting for it in {operation}, and stops too.")
    vars(explained)["_is_reported"] = True
    return explained


def some_ranks(ranks: Sequence[int]) -> str:
    """Their numbers, cut short."""
    more = f" and {len(ranks) - _NAMED_RANKS:,} more" * (len(ranks) > _NAMED_RANKS)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_NAMED_RANKS]))}{more}"


def note_waiting(notes: Any, rank: int, operation: str | None) -> None:
    """Say what this rank has long been waiting in, or with None that it no longer does."""
    notes.set(f"waiting/{rank}", operation or "")


def has_one_finished(notes: Any) -> bool:
    """Whether some rank's script has ended."""
    return bool(notes.check(["finished"]))


def note_finished(notes: Any, rank: int) -> None:
    """Say that this rank's script has ended without an error."""
    with suppress(Exception):  # The store's host may have finished first.
        notes.compare_set("finished", "", str(rank))


def _is_lost_contact(error: Exception) -> bool:
    is_gloos = type(error) is RuntimeError and any(mark in str(error) for mark in ("/gloo/", "pair closure"))
    return is_gloos or isinstance(error, dist.DistError)


def _first_cause(notes: Any, rank: int, size: int, timeout: float, operation: str) -> str:
    """The first rank to ask reads the others' notes, so that the store's load grows only with their number."""
    deadline = time.monotonic() + grace_seconds(timeout) * 0.8
    try:
        note_waiting(notes, rank, operation)
        investigates, waits = notes.add("investigators", 1) == 1, dict[int, str]()
        while not notes.check(["cause"]):
            is_late = time.monotonic() > deadline
            if has_one_finished(notes):
                why = "it ran out of data, or left its loop, before the others"
                notes.compare_set("cause", "", f"Rank {notes.get('finished').decode()} has finished: {why}.")
            elif investigates or time.monotonic() > deadline + grace_seconds(timeout):
                for other in (other for other in range(size) if not waits.get(other)):
                    waits[other] = notes.get(key).decode() if notes.check([key := f"waiting/{other}"]) else ""
                if is_late or all(waits.values()):
                    notes.compare_set("cause", "", _verdict(waits, timeout))
            time.sleep(0.05)
        return str(notes.get("cause").decode())
    except Exception:
        return "Rank 0, whose host keeps the job's store, has finished, died or cannot be reached."


def _verdict(waits: dict[int, str], timeout: float) -> str:
    by_operation = defaultdict(list)
    for rank, operation in waits.items():
        by_operation[operation].append(rank)
    if silent := by_operation.pop("", None):
        who = f"Rank {', '.join(map(str, silent[:_NAMED_RANKS]))}"
        cause = f"{who} died, or stalled for longer than the timeout of {timeout:g} s."
    else:
        cause = f"Every rank was waiting for another for the timeout of {timeout:g} s."
    # The few that wait elsewhere than the rest are the nearest to the cause.
    rarest = sorted(by_operation.items(), key=lambda pair: len(pair[1]))[:3] if len(by_operation) > 1 else []
    return cause + "".join(f"\n  In {operation}: {some_ranks(ranks)}." for operation, ranks in rarest)

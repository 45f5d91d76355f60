"""Making the ranks stop together, with the cause, when one fails or they disagree."""

from __future__ import annotations

import hashlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from meshpass import errors
from meshpass._torch import prefixed_store
from meshpass.distributed.collectives import as_bytes
from meshpass.distributed.communicator import Communicator
from meshpass.distributed.simulator import SimulatedCommunicator
from meshpass.errors import BatchError, MeshpassError, RankError

T = TypeVar("T")

_SIGN_OF_LIFE_SECONDS = 0.25
_PATIENCE_SECONDS = 20


class Overruled(RankError):
    """This rank has skipped a check in which another has something to report. `rows` are that check's result."""

    def __init__(self, call: str, rows: list[list[int]]) -> None:
        super().__init__(f"Another rank is still at {call!r}.")
        self.call, self.rows = call, rows


def digest(*items: Any) -> int:
    """A positive 62-bit number that is equal across processes for equal tensors and equal `repr`s."""
    hasher = hashlib.blake2b(digest_size=8)
    for item in items:
        if isinstance(item, torch.Tensor):
            hasher.update(as_bytes(item.detach().cpu().contiguous()).numpy().data)
        else:
            hasher.update(repr(item).encode())
    return int.from_bytes(hasher.digest()) % 2**62 + 1


def all_or_none(world: Communicator, action: Callable[[], T]) -> T:
    """Run `action`, which must not communicate. If it fails on any rank, raise on every rank."""
    try:
        result = action()
    except Exception as error:
        world.gather_objects((type(error).__name__, str(error)))
        raise
    for rank, failure in enumerate(world.gather_objects(())):
        if failure:
            name, message = failure
            kind = getattr(errors, name, None)
            raise (kind(f"On rank {rank}: {message}") if kind else RankError(f"Rank {rank} failed: {name}: {message}"))
    return result


def all_or_none_slowly(world: Communicator, action: Callable[[], T]) -> T:
    """As `all_or_none`, for an action that may outlast the timeout. A rank that dies meanwhile is still noticed."""
    if world.size == 1 or isinstance(world, SimulatedCommunicator):
        return all_or_none(world, action)
    finished = threading.Event()
    everyone: Future[None] = Future()

    def keep_in_touch() -> None:
        try:
            while not all(row[0] for row in world.gather_numbers([finished.wait(_SIGN_OF_LIFE_SECONDS)])):
                pass
            everyone.set_result(None)
        except Exception as error:
            everyone.set_exception(error)

    outcome: Future[T] = Future()
    threading.Thread(target=keep_in_touch, daemon=True).start()
    try:
        outcome.set_result(action())
    except Exception as error:
        outcome.set_exception(error)
    finally:
        finished.set()
    everyone.result()
    return all_or_none(world, outcome.result)


def require_same(
    items: Sequence[Any], kind: type[MeshpassError], what: str, remedy: str, shown: Sequence[Any] | None = None
) -> None:
    """Raise `kind`, quoting rank 0 and the first rank that differs from it, unless all items are equal."""
    for rank, item in enumerate(items):
        if item != items[0]:
            ours, theirs = (shown or items)[0], (shown or items)[rank]
            if isinstance(ours, list) and isinstance(theirs, list):
                pairs = zip([*ours, "nothing more"], [*theirs, "nothing more"], strict=False)
                ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
            raise kind(f"The ranks have different {what}: rank 0 has {ours} and rank {rank} has {theirs}.\n  {remedy}")


def check_same_call(world: Communicator, call: str, numbers: Sequence[int] = ()) -> list[list[int]]:
    """Check that every rank is making the same Engine call, and return up to six numbers from each.

    If an errand has failed on any rank, that is raised instead.
    """
    world.errands.warn()
    skipped, world.streak.skipped = world.streak.skipped, set()
    flags = sum(2 << i for i, one in enumerate(_SKIPPABLE) if one in skipped) | bool(world.errands.failures)
    table = world.gather_numbers([_CALLS.index(call), flags, *numbers, *[0] * (6 - len(numbers))])
    if any(row[1] & 1 for row in table):
        name, error = next(pair for found in world.gather_objects(world.errands.failures) for pair in found.items())
        world.errands.note_raised(name)
        raise error
    calls = [_CALLS[row[0]] for row in table]
    for i, behind in enumerate(_SKIPPABLE):
        if behind in calls and all(one == behind or row[1] & 2 << i for one, row in zip(calls, table, strict=True)):
            rows = [row[2:] if one == behind else [0] * 6 for one, row in zip(calls, table, strict=True)]
            if call != behind:
                raise Overruled(behind, rows)
            return rows
    if "the end of the data" in calls and len(set(calls)) > 1:
        early, late = (
            calls.index("the end of the data"),
            next(r for r, c in enumerate(calls) if c != "the end of the data"),
        )
        raise BatchError(
            f"Rank {early} ran out of data, while rank {late} has more.\n"
            "  Give every rank the same data: Meshpass splits each batch itself."
        )
    remedy = "Make each Engine call on every rank. If one rank's data ended early, give every rank the same data."
    require_same(calls, RankError, "calls under way", remedy)
    return [row[2:] for row in table]


def meet(world: Communicator, call: str, timeout: float, why: str, remedy: str) -> None:
    """`check_same_call`, for what scripts often do on rank 0 alone while the others wait in a barrier of their own.

    Rank 0 gives up if no other comes soon. The others wait for it as usual, since it is often busy writing a file.
    """
    if world.size > 1 and not isinstance(world, SimulatedCommunicator):
        notes = prefixed_store("meshpass/meetings")
        if world.rank:
            notes.add("arrived", 1)
        else:
            expected, deadline = (
                notes.add("met", 0) * (world.size - 1) + 1,
                time.monotonic() + min(timeout / 2, _PATIENCE_SECONDS),
            )
            while notes.add("arrived", 0) < expected:
                if time.monotonic() > deadline:
                    raise RankError(f"{why}, so every rank has to take part, and only rank 0 does.\n  {remedy}")
                time.sleep(0.005)
            notes.add("met", 1)
    try:
        check_same_call(world, call)
    except RankError as error:
        raise RankError(f"{why}, so every rank has to take part. {str(error).splitlines()[0]}\n  {remedy}") from None


_SKIPPABLE = ("fit", "reading each rank's data")
"""In the order in which they come between two steps. A rank that skips one answers it with zeros."""

_CALLS = (
    *(f"{task}{local}" for task in ("train", "evaluate", "measure", "predict") for local in ("", " (local=True)")),
    *("Engine", "state_dict", "gathered", "the end of gathered", "save", "load", "fit", "profile", "resolve"),
    *("the optimizer's hooks", "the end of the data", "backward", "optimizer.step", "a late output"),
    *("a use of sharded gradients", "backward through a use of a parameter outside the model"),
    *("an Engine that shares modules", "reading each rank's data", "using", "an eager call"),
)

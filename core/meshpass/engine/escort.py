"""Steps that any rank may drop out of, at any point, without leaving the others waiting.

NCCL cannot take back an operation that a member will never join. So in lockstep, none is started until the hosts
have told each other that all its members are there. That is too slow for a step that is timed. Such a step repeats
the operations of the one before it, and a rank that drops out makes the rest of them with zeros.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from meshpass.distributed.communicator import Communicator, Ranks, Transfer, Work, Works
from meshpass.errors import RankError

_IN_BUCKETS = ("all_gather_many", "reduce_scatter_many")
_ON_DEVICES = ("all_reduce", "all_gather", "reduce_scatter", *_IN_BUCKETS, "all_to_all", "broadcast", "transfer")
_SETTING_UP = ("gather_objects", "prepare")
_ON_HOSTS = ("gather_numbers", *_SETTING_UP)


class PeerFailedError(Exception):
    """Another rank has dropped out of the step."""


class _Intent(NamedTuple):
    """What a rank would do next: a call with all of `members`, or sends and receives, each a peer and if it sends."""

    call: str
    members: Ranks = ()
    routes: tuple[tuple[int, bool], ...] = ()


class _Size(NamedTuple):
    """Stands for a tensor of a call."""

    shape: torch.Size
    dtype: torch.dtype


_DONE, _FAILED = _Intent("done"), _Intent("failed")


class Escort:
    """Takes each step in `watching`, and then `any_failed` on every rank."""

    def __init__(self, world: Communicator) -> None:
        self._world, self._own = world, {name: getattr(world, name) for name in (*_ON_DEVICES, *_ON_HOSTS)}
        self._calls: list[tuple[str, Any]] = []
        self._expected: list[tuple[str, Any]] = []
        self._owed: list[tuple[str, Any]] = []
        self._started: list[Work] = []
        self._in_lockstep = self._is_inside = self._has_failed = False

    @property
    def was_steady(self) -> bool:
        """Whether the last step set nothing up, so that the next may repeat it."""
        return not any(name in _SETTING_UP for name, _ in self._calls)

    @contextmanager
    def watching(self, in_lockstep: bool) -> Iterator[None]:
        """Around one step. Without lockstep, it must communicate just as the one before it did."""
        self._in_lockstep, self._expected, self._calls, self._started = in_lockstep, self._calls, [], []
        # The world itself is patched, since the job's own store communicates through it for the step's copies.
        with patch.multiple(self._world, **{name: partial(self._call, name) for name in self._own}):  # type: ignore[call-overload]
            yield

    def any_failed(self, has_failed: bool, make_room: Callable[[], None]) -> bool:
        """Whether any rank has dropped out. Nothing is under way afterwards. `make_room` frees the step's memory."""
        if has_failed:
            self._wait_for_started()
            make_room()
            for name, arguments in self._owed if self._in_lockstep else self._expected[len(self._calls) :]:
                self._start(name, _mapped(arguments, _Size, self._zeros))
                self._wait_for_started()
        if not self._in_lockstep:
            return any(row[0] for row in self._world.gather_numbers([has_failed, 0, 0, 0, 0]))
        while not self._has_failed and set(self._meet(_FAILED if has_failed else _DONE)) != {_DONE}:
            pass
        return self._has_failed

    def _wait_for_started(self) -> None:
        while self._started:
            self._started.pop(0).wait()

    def _zeros(self, size: _Size) -> torch.Tensor:
        return torch.zeros(size.shape, dtype=size.dtype, device=self._world.device)

    def _call(self, name: str, *arguments: Any) -> Any:
        if self._is_inside:  # The world makes one operation of another.
            return self._own[name](*arguments)
        self._is_inside = True
        try:
            made = self._when_all_are_there(name, arguments) if self._in_lockstep else self._start(name, arguments)
        finally:
            self._is_inside = False
        self._calls.append((name, () if name in _SETTING_UP else _sizes_of(arguments)))
        return made

    def _start(self, name: str, arguments: Sequence[Any]) -> Any:
        if name in _ON_HOSTS:
            return self._own[name](*arguments)
        self._owed = [(name, _sizes_of(arguments))]  # A start may itself need memory, when the others count on it.
        self._started.append(work := Works([self._own[name](*arguments)]))
        self._owed = []
        return work

    def _when_all_are_there(self, name: str, arguments: Sequence[Any]) -> Any:
        if name == "transfer":
            return self._transfer_in_pairs(list(arguments[0]))
        intent = _Intent(name, tuple(range(self._world.size) if name in _ON_HOSTS else arguments[0]))
        while not _all_intend(intent, self._meet_or_stop(intent)):
            pass
        return self._start(name, arguments)

    def _transfer_in_pairs(self, left: list[Transfer]) -> Work:
        """The peers of one batch may come to their sides of it at different times."""
        works = []
        while left:
            everyone = self._meet_or_stop(_Intent("transfer", routes=tuple((one.peer, one.sends) for one in left)))
            answered, ready, waiting = _answered(self._world.rank, everyone), list[Transfer](), list[Transfer]()
            for one in left:
                answered[one.peer, one.sends] -= 1
                (ready if answered[one.peer, one.sends] >= 0 else waiting).append(one)
            works += [self._start("transfer", [ready])] if ready else []
            left = waiting
        return Works(works)

    def _meet_or_stop(self, intent: _Intent) -> list[_Intent]:
        everyone = [] if self._has_failed else self._meet(intent)
        if self._has_failed:
            raise PeerFailedError
        return everyone

    def _meet(self, intent: _Intent) -> list[_Intent]:
        everyone: list[_Intent] = self._own["gather_objects"](intent)
        self._has_failed = _FAILED in everyone
        can_go_on = (
            _answered(rank, everyone) if one.routes else one.members and _all_intend(one, everyone)
            for rank, one in enumerate(everyone)
        )
        if not (self._has_failed or set(everyone) == {_DONE} or any(can_go_on)):
            raise RankError(f"Every rank waits for another in a step that is being timed: {everyone[:8]}.")
        return everyone


def _all_intend(intent: _Intent, everyone: Sequence[_Intent]) -> bool:
    return all(everyone[rank] == intent for rank in intent.members)


def _answered(rank: int, everyone: Sequence[_Intent]) -> Counter[tuple[int, bool]]:
    """The sends and receives of a rank whose other side is there."""
    own = Counter(everyone[rank].routes)
    return own & Counter({(peer, sends): everyone[peer].routes.count((rank, not sends)) for peer, sends in own})


def _sizes_of(arguments: Sequence[Any]) -> Any:
    return _mapped(arguments, torch.Tensor, lambda tensor: _Size(tensor.shape, tensor.dtype))


def _mapped(item: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(item, kind):
        return convert(item)
    if isinstance(item, Transfer):
        return item._replace(tensor=convert(item.tensor))
    return type(item)(_mapped(entry, kind, convert) for entry in item) if type(item) in (list, tuple) else item

"""Matching the ranks' communication under NCCL's rules, for the check and for the simulator.

Those are stricter than gloo's: a send completes only with its receive, there are no tags, and the
operations that a rank starts on one communicator complete in order.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshpass.errors import CompileError

Channel = tuple[int, ...] | None
"""The sorted ranks of a collective; all sends and receives share the communicator None."""


@dataclass(eq=False)
class Part:
    """One rank's side of a collective, or one send or receive. `signature` must equal the other sides'."""

    rank: int
    signature: Hashable
    label: object
    peer: int = -1
    sends: bool = False
    payload: Any = None
    matched: bool = False

    def __str__(self) -> str:
        peer = "" if self.peer < 0 else f" {'to' if self.sends else 'from'} rank {self.peer}"
        return f"rank {self.rank}: {self.label}{peer}"


@dataclass(eq=False)
class Started:
    """A collective, or a batch of sends and receives, that a rank has started."""

    communicator: Channel
    parts: list[Part] = field(default_factory=list)

    @property
    def done(self) -> bool:
        """Whether every part has met its other sides."""
        return all(part.matched for part in self.parts)


class Matcher:
    """Queues what the ranks start, and calls `on_match` with the parts that meet, senders first."""

    def __init__(self, on_match: Callable[[Sequence[Part]], None] | None = None) -> None:
        self._on_match = on_match
        self._queues: dict[tuple[int, Channel], deque[Started]] = defaultdict(deque)

    def start(self, rank: int, started: Started) -> set[int]:
        """Queue an operation, complete all that can be, and return the ranks for which something did."""
        communicator = started.communicator
        self._queues[rank, communicator].append(started)
        woken, to_try = set(), [rank]
        while to_try:
            for parts in self._meetings(to_try.pop(), communicator):
                self._match(parts)
                for part in parts:
                    queue = self._queues[part.rank, communicator]
                    if queue and queue[0].done:
                        queue.popleft()
                        woken.add(part.rank)
                        to_try.append(part.rank)
        return woken

    def _head(self, rank: int, communicator: Channel) -> list[Part]:
        queue = self._queues[rank, communicator]
        return [part for part in queue[0].parts if not part.matched] if queue else []

    def _meetings(self, rank: int, communicator: Channel) -> Iterable[list[Part]]:
        if communicator is not None:
            if all(self._queues[member, communicator] for member in reversed(communicator)):
                yield [self._head(member, communicator)[0] for member in communicator]
            return
        for part in self._head(rank, None):
            other = next((p for p in self._head(part.peer, None) if p.peer == rank and p.sends != part.sends), None)
            if other is not None and not part.matched:
                yield [part, other] if part.sends else [other, part]

    def _match(self, parts: Sequence[Part]) -> None:
        first = parts[0]
        for part in parts:
            if part.signature != first.signature:
                raise CompileError(
                    f"Two ranks meet with different operations.\n  {first} has {first.signature}\n"
                    f"  {part} has {part.signature}",
                    getattr(first.label, "op", None),
                )
            part.matched = True
        if self._on_match:
            self._on_match(parts)

    def stuck(self) -> list[Part]:
        """What stands unmatched at the head of a queue."""
        return [part for rank, communicator in list(self._queues) for part in self._head(rank, communicator)]


def deadlock(stuck: Sequence[Part]) -> CompileError:
    """The error for operations that can never complete."""
    listing = "".join(f"\n  {part}" for part in sorted(stuck, key=lambda part: part.rank)[:8])
    return CompileError(
        f"The ranks would wait for each other for ever. These never meet their other side:{listing}\n"
        "  Start collectives in one order everywhere, and put opposite transfers into one Exchange.",
        getattr(stuck[0].label, "op", None) if stuck else None,
    )

"""A run of steps before which the hosts exchange nothing.

Instead each rank starts a vote, a tiny sum beside the step's own collectives, and reads it before the update. A rank
that cannot go along says so in the vote. Those that went along have started the step's collectives by then, so it
repeats its last step to meet them. Every rank then drops that step, and the hosts compare notes as at any other time.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from meshpass.errors import RankError

_LONGEST_PATIENCE = 1024
_WORTH_A_DROPPED_STEP = 32
_COLUMNS = 4


class Streak:
    """Every rank's copy changes at the same points of the job, so all know whether the next thing is a vote.

    Attributes:
        skipped: the checks that this rank has left out since the last vote, because it had nothing to report.
        total: the sum of what the ranks counted in the last vote.
    """

    def __init__(self, start_sum: Callable[[list[int]], Callable[[], list[int]]]) -> None:
        self._start_sum = start_sum
        self._stand_in: weakref.WeakMethod[Callable[[], None]] | None = None
        self._ballot: tuple[Callable[[], list[int]], int] | None = None
        self._calm, self._patience, self._length = 0, 1, 0
        self.skipped: set[str] = set()
        self.total = 0

    @property
    def is_on(self) -> bool:
        """Whether the ranks' next step begins with a vote."""
        return self._stand_in is not None

    def is_kept_by(self, stand_in: Callable[[], None]) -> bool:
        """Whether it is on, with this method to repeat the last step."""
        return self._stand_in is not None and self._stand_in() == stand_in

    def forget(self) -> None:
        """A new Engine's habits are its own."""
        self._calm, self._patience = 0, 1

    def note_calm(self, stand_in: Callable[[], None]) -> None:
        """The hosts have found that all ranks can repeat this step, with the method `stand_in`."""
        self._calm += 1
        if self._calm >= self._patience:
            self._stand_in = weakref.WeakMethod(stand_in)

    def go_along(self, ranks: int, imbalances: tuple[int, int], count: int) -> None:
        """Start a vote, which holds if all the ranks go along, and each imbalance adds up to zero."""
        self._ballot = self._start_sum([1, *imbalances, count]), ranks

    def holds(self) -> bool:
        """Wait for this step's vote, if it is still out."""
        if self._ballot is not None:
            (read_sums, ranks), self._ballot = self._ballot, None
            went_along, *imbalances, self.total = read_sums()
            if went_along == ranks and not any(imbalances):
                self._length += 1
                self.skipped.clear()
            else:
                self._end(has_dropped_a_step=True)
        return self.is_on

    def skips(self, call: str) -> bool:
        """Whether a rank with nothing to report may leave out this check. If another does report, it is `Overruled`."""
        if self.is_on:
            self.skipped.add(call)
        return self.is_on

    def leave(self) -> None:
        """Before any exchange between the hosts. Collective, with the step of a rank that goes along."""
        if self._stand_in is None or not self.holds():
            return
        stand_in, self._stand_in = self._stand_in(), None
        went_along = self._start_sum([0] * _COLUMNS)()[0]
        self._end(has_dropped_a_step=went_along > 0)
        if went_along and stand_in is None:
            raise RankError("Other ranks step an Engine that this one has let go of.\n  Make each call on every rank.")
        if went_along and stand_in is not None:
            stand_in()

    def _end(self, has_dropped_a_step: bool) -> None:
        has_paid = self._length >= (_WORTH_A_DROPPED_STEP if has_dropped_a_step else 1)
        self._patience = 1 if has_paid else min(2 * self._patience, _LONGEST_PATIENCE)
        self._stand_in, self._calm, self._length = None, 0, 0

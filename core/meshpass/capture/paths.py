"""What capture has learned about the model's Python: the way each branch goes, and what has to run as an island."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from meshpass.errors import CaptureError

CHECK = "(check"
"""Starts the name of an output whose first element is zero if the program was the right one for the batch."""
STEP, LOSS = "(step)", "(loss)"
"""The scopes that are no module: the model and the loss together, and the loss."""

_MOST_PATHS = 8


class Branch(NamedTuple):
    """One use of a tensor as a truth value, and the answer that a capture gave."""

    key: tuple[str, int, int]
    answer: bool
    scope: str

    @property
    def place(self) -> str:
        """The file and the line."""
        return f"{self.key[0]}:{self.key[1]}"


class Trouble(NamedTuple):
    """What went wrong in code that runs eagerly, inside a step."""

    check: str
    kind: Literal["error", "form", "tensors"]
    text: str
    error: BaseException | None = None
    names: tuple[str, ...] = ()


troubles: ContextVar[list[Trouble] | None] = ContextVar("troubles", default=None)


class UncapturableError(CaptureError):
    """The code in `scope` has to run as an island. `why` goes on from "it", as in "it calls autograd.grad"."""

    def __init__(self, scope: str | None, why: str) -> None:
        super().__init__(f"The step {why}.\n  Have that code take and return only tensors, or mark the code around it.")
        self.scope, self.why = scope, why


@dataclass
class Paths:
    """Shared by all captures of one model.

    Attributes:
        answers: for each branch, the way that it went last.
        islands: for each scope that runs eagerly, why.
        reached: for an island, the model's tensors that it uses or writes though its first run did not show it.
        static: the islands whose results' sizes do not simply follow their arguments'.
        locates_draws, follows_numbers: captures take more care over these, since one has failed without.
        proven: the branches whose answers come from running the batch at hand.
    """

    answers: dict[tuple[str, int, int], bool] = field(default_factory=dict)
    islands: dict[str, str] = field(default_factory=dict)
    reached: dict[str, set[str]] = field(default_factory=dict)
    static: set[str] = field(default_factory=set)
    proven: set[Any] = field(default_factory=set)
    locates_draws: bool = False
    follows_numbers: bool = False
    version: int = 0
    _taken: dict[frozenset[Any], None] = field(default_factory=dict)

    def state(self) -> Any:
        """All that the next capture depends on."""
        return sorted(self.answers.items()), sorted(self.islands), self.version

    def lead_to(self, recording: Any) -> bool:
        """Whether a capture went the way that one would go now."""
        if recording.paths_version != self.version:
            return False
        return all(self.answers.get(branch.key, branch.answer) == branch.answer for branch in recording.branches)

    def make_island(self, error: UncapturableError) -> None:
        """Raise the error if no scope is left to try."""
        if error.scope is None or error.scope in self.islands:
            raise CaptureError(str(error)) from error.__cause__
        self.islands[error.scope] = error.why
        self.version += 1

    def start_over(self, islands: dict[str, str]) -> None:
        """A capture has failed for good, but the next batch may be a good one."""
        self.islands, self.version = islands, self.version + (self.islands != islands)
        self.answers.update({key: not self.answers[key] for key in self.proven})
        self.proven = set()

    def turn(self, wrong: Sequence[Branch], turned: set[Any]) -> None:
        """A step has shown the first of these to go the other way. The rest followed it, and are likely to."""
        first = wrong[0]
        self.answers |= {branch.key: not branch.answer for branch in wrong}
        path = frozenset(self.answers.items())
        is_one_too_many = path not in self._taken and len(self._taken) >= _MOST_PATHS
        self._taken[path] = None
        if first.key in turned or is_one_too_many:
            self._taken = dict.fromkeys(list(self._taken)[3:])  # Other branches may still go both ways.
            how = "both ways in one step" if first.key in turned else "many ways"
            self.make_island(UncapturableError(first.scope, f"has a branch at {first.place} that goes {how}"))
        turned.add(first.key)
        self.proven = turned

    def mend(self, island: Any, trouble: Trouble) -> None:
        """An island did something that its first run did not."""
        if trouble.kind == "tensors":
            self.reached.setdefault(island.scope, set()).update(trouble.names)
        elif island.is_symbolic:
            self.static.add(island.scope)
        else:
            self.make_island(UncapturableError(island.parent, f"calls {island}, whose results' form depends on data"))
        self.version += 1

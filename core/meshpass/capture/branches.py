"""Python that asks a tensor for a truth value. Capture gives an answer, and the program checks it in each step."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from meshpass._torch import asked_numbers, version
from meshpass.capture.guards.texts import Texts
from meshpass.capture.paths import CHECK, Branch, UncapturableError
from meshpass.capture.recording import Recording
from meshpass.ir import Op, Program

_MOSTLY_TRUE = ("all", "is_all_true", "eq", "isfinite", "equal", "allclose")
_MOST_VISITS = 256


class Branches:
    """Answers the questions of one capture."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._visits: Counter[tuple[str, int]] = Counter()
        self._answered: dict[tuple[int, int], tuple[torch.Tensor, bool]] = {}

    def ask(self, condition: torch.Tensor, guess: bool | None = None) -> bool:
        """The way that this branch went last, or else a guess."""
        recording, known = self._recording, (id(condition), version(condition))
        if known in self._answered:
            return self._answered[known][1]
        origin = recording.origin()
        line = linecache.getline(origin.file, origin.line).strip()
        self._visits[origin.file, origin.line] += 1
        key = (origin.file, origin.line, self._visits[origin.file, origin.line])
        if line.startswith("while ") or key[2] > _MOST_VISITS:
            raise recording.uncapturable("loops over data")
        if guess is None:
            calls = [site.origin.call for site in recording.sites[-3:] if site.origin.call not in ("bool", "item")]
            guess = line.startswith("assert ") or (bool(calls) and calls[-1] in _MOSTLY_TRUE)
        branch = Branch(key, recording.paths.answers.get(key, guess), recording.scopes[-1])
        truth = condition.detach().reshape(()).bool()
        recording.fetched[recording.add_check(branch)] = (~truth if branch.answer else truth).to(torch.int64)
        recording.branches.append(branch)
        self._answered[known] = condition, branch.answer
        return branch.answer

    @contextmanager
    def asking_numbers(self, texts: Texts, is_model_code: Callable[[], bool]) -> Iterator[None]:
        """The same for a number that came from `item`, or for a size that depends on data."""

        def ask(condition: Any, guess: bool | None) -> bool:
            return self.ask(torch.scalar_tensor(condition, dtype=torch.bool, device=self._recording.device), guess)

        def as_text(number: Any, spec: str) -> str:
            return texts.marker(number, lambda real: format(real, spec))

        with asked_numbers(ask, as_text, is_model_code):
            yield


def settle_random_branches(program: Program, recording: Recording) -> None:
    """A coin toss is no guard: it would go many ways. One that cannot come out otherwise needs no check."""
    checks = [op for op in program.find("output") if op["name"].startswith(CHECK)]
    given = [*(entry.value for entry in program.inputs), *(s.value for s in program.states.values() if s.trainable)]
    from_data = program.downstream(given) if checks else set()
    for check in checks:
        branch, ops = recording.checks.get(check["name"]), program.upstream([check["value"]])
        if isinstance(branch, Branch) and check["value"] not in from_data and any(op.is_random for op in ops):
            if _certain_outcome(ops) is not branch.answer:
                raise UncapturableError(branch.scope, f"takes a branch at random at {branch.place}")
            program.erase(check)


def _certain_outcome(ops: list[Op]) -> bool | None:
    """For `rand() < p` and its like, with a `p` at an end of the range."""
    steps = [op for op in ops if op.is_random or "other" in op.args]
    if len(steps) != 2 or steps[0].kind != "aten.rand" or steps[1].operands != steps[0].results:
        return None
    asks_below, bound = {"aten.lt": True, "aten.le": True, "aten.ge": False, "aten.gt": False}, steps[1]["other"]
    if steps[1].kind not in asks_below or 0 < bound < 1:
        return None
    return asks_below[steps[1].kind] == bool(bound >= 1)

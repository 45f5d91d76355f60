"""The IR as text after each stage of a compilation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from meshpass.compiler.partition import RankClass
from meshpass.ir import Program

_MOST_CLASSES = 16


class Snapshot(NamedTuple):
    """What a pass, or with no `plugin` a stage of the core, left: the whole step's text, or each class's by rank."""

    name: str
    plugin: str | None
    programs: dict[int | None, str]


class History:
    """Takes snapshots while it `is_on`. Printing a large program takes longer than most passes do."""

    def __init__(self, is_on: bool = False) -> None:
        self.is_on = is_on
        self.snapshots: list[Snapshot] = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, nothing is noted."""
        was_on, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = was_on

    def note(self, name: str, result: Program | Sequence[RankClass], plugin: str | None = None) -> None:
        """Keep the text of the global program, or of the first classes of ranks."""
        if not self.is_on:
            return
        if isinstance(result, Program):
            self.snapshots.append(Snapshot(name, plugin, {None: str(result)}))
        else:
            programs = (one.program for one in result[:_MOST_CLASSES])
            self.snapshots.append(Snapshot(name, plugin, {program.rank: str(program) for program in programs}))

"""Passes, and the order in which they run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, ClassVar, Literal, TypeVar

import torch

from meshpass.errors import PluginError, suggest
from meshpass.hooks.points import POINTS, RELEASED_PASSES
from meshpass.hooks.strategy import Strategy
from meshpass.ir import Program, RankProgram
from meshpass.ops import RuleTable


@dataclass(frozen=True)
class Context:
    """What a pass may consult.

    Attributes:
        decisions: what passes chose for the programs that came before this one in the same Engine, under
            namespaced keys. A pass that decides where states live follows them, so that another batch
            shape or mode moves nothing. Replace an entry; never change one in place.
        has_branches: the model branches on data. The program has one path, which may be a wrong guess.
        batch: the tensors of the batch at hand, if every rank has them. Decide by them only what changes the speed.
    """

    strategy: Strategy
    rules: RuleTable
    device: torch.device
    notes: list[str] = field(default_factory=list)
    decisions: dict[str, Any] = field(default_factory=dict)
    has_branches: bool = False
    batch: Sequence[torch.Tensor] = ()

    def note(self, text: str) -> None:
        """Add a line to the plan's summary."""
        if text not in self.notes:
            self.notes.append(text)


class Pass:
    """What all passes declare.

    `before` and `after` name `POINTS`, or other passes, which may be absent. `requires` names passes that may not be.
    With `symbolic_sizes`, the pass accepts a `SymbolicSize` wherever a shape has an int. While a pass without it is
    on, each shape of batch gets a program of its own.
    """

    name: ClassVar[str]
    before: ClassVar[tuple[str, ...]] = ()
    after: ClassVar[tuple[str, ...]] = ()
    requires: ClassVar[tuple[str, ...]] = ()
    conflicts: ClassVar[tuple[str, ...]] = ()
    symbolic_sizes: ClassVar[bool] = False


class PrePass(Pass, ABC):
    """Rewrites the global program.

    With `when = "capture"` it sees the model's ops on the whole batch. With `when = "forward"` it sees them cut
    into micro-batches, before any layout is chosen. With `when = "step"` it also sees backward and the update, with
    every layout chosen and every `reshard` op in place.
    """

    when: ClassVar[Literal["capture", "forward", "step"]] = "forward"

    @abstractmethod
    def apply(self, program: Program, context: Context) -> None:
        """Rewrite `program` in place."""


class PostPass(Pass, ABC):
    """Rewrites the program of each class of ranks."""

    @abstractmethod
    def apply(self, program: RankProgram, context: Context) -> None:
        """Rewrite `program` in place."""


P = TypeVar("P", bound=Pass)


def turn_of(one: Pass) -> str:
    """The phase in which a pass runs."""
    return "post" if isinstance(one, PostPass) else getattr(one, "when", "")


def order_passes(offered: Sequence[tuple[str, P]], turns: Sequence[str] = tuple(POINTS)) -> list[tuple[str, P]]:
    """Sort (plugin, pass) pairs: by turn, then as they declare, then by name."""
    return [step for step in order_with_points(offered, turns) if not isinstance(step, str)]


def order_with_points(
    offered: Sequence[tuple[str, P]], turns: Sequence[str] = tuple(POINTS)
) -> list[tuple[str, P] | str]:
    """The same, with the name of each point where it is reached."""
    by_name = _by_name(offered, turns)

    def describe(name: str) -> str:
        return f"{name!r} of the plugin {by_name[name][0]!r}" if name in by_name else f"the point {name!r}"

    number_of = {point: turns.index(turn) for turn in turns for point in POINTS.get(turn, ())}
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for earlier, later in pairwise(number_of):
        sorter.add(later, earlier)
    number_of |= {name: turns.index(turn_of(one)) for name, (_, one) in by_name.items()}
    for name, turn in number_of.items():
        sorter.add(name, *(other for other in number_of if number_of[other] < turn))
    for name, (_, one) in by_name.items():
        for needed in one.requires:
            if needed not in by_name:
                raise PluginError(
                    f"The pass {describe(name)} requires the pass {needed!r}.\n  Install and turn on its plugin."
                )
        for rival in one.conflicts:
            if rival in by_name:
                raise PluginError(f"The pass {describe(name)} conflicts with {describe(rival)}.\n  Turn one off.")
        follows, precedes = RELEASED_PASSES.get(name, ("", ""))
        sorter.add(name, *(other for other in (*one.after, follows) if other in number_of))
        for other in (other for other in (*one.before, precedes) if other in number_of):
            sorter.add(other, name)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = " before ".join(describe(name) for name in error.args[1])
        raise PluginError(f"The passes cannot be ordered: {cycle}.\n  Turn one of them off.") from None
    ordered: list[tuple[str, P] | str] = []
    ready: list[str] = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=lambda name: (name in by_name, name))
        ordered.append(by_name.get(ready[0], ready[0]))
        sorter.done(ready.pop(0))
    return ordered


def _by_name(offered: Sequence[tuple[str, P]], turns: Sequence[str]) -> dict[str, tuple[str, P]]:
    by_name: dict[str, tuple[str, P]] = {}
    points = [point for group in POINTS.values() for point in group]
    for plugin, one in offered:
        if not isinstance(one, Pass) or not isinstance(getattr(one, "name", None), str):
            raise PluginError(f"The plugin {plugin!r} offers {one!r}, which is not a pass object with a name.")
        if turn_of(one) not in turns or (turn_of(one) == "post" and not isinstance(one, PostPass)):
            allowed = " or ".join(repr(turn) for turn in turns if turn != "post")
            raise PluginError(f"The pass {one.name!r} of the plugin {plugin!r} needs `when` of {allowed}.")
        if one.name in by_name:
            raise PluginError(
                f"The plugins {by_name[one.name][0]!r} and {plugin!r} both have a pass named {one.name!r}.\n"
                "  Block one with the strategy key `plugins`."
            )
        for other in (*one.before, *one.after):
            # An absent pass is allowed, so a misspelt point would be ignored.
            if other not in points and get_close_matches(other, points, cutoff=0.85):
                raise PluginError(
                    f"The pass {one.name!r} names {other!r}, which is no point.\n  {suggest(other, points)}"
                )
        by_name[one.name] = plugin, one
    return by_name

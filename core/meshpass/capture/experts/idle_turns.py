"""A loop over `mask.nonzero()`, such as one over the experts that have tokens.

It is captured with every turn, each behind a check. A turn that only adds the rows that it has picked does nothing
when it picks none, so its check can be relaxed, and one program serves whichever experts are idle.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from meshpass.capture.branches import Branches
from meshpass.capture.experts.turns import Turn, positions_of
from meshpass.capture.recording import Recording
from meshpass.ir import Builder, Op, Program, Value

aten = torch.ops.aten
MOST_TURNS = 256
_TAG, _ROUTED = "loop.turn", "loop.routed"


@dataclass(frozen=True, repr=False)
class _Place:
    """One turn. `idle` has the checks of all its loop's turns that leave Python's own values as they were."""

    check: str
    idle: set[str]

    def __hash__(self) -> int:
        return hash(self.check)


def positions_in(mask: torch.Tensor, branches: Branches, recording: Recording) -> Iterator[torch.Tensor]:
    """The rows of `mask.nonzero()`, for a mask of one dim."""
    idle: set[str] = set()
    for position in range(len(mask)):
        if branches.ask(mask[position], True):
            check, before = next(reversed(recording.checks)), _plain_values(sys._getframe(1).f_locals)
            with recording.tagging(_TAG, _Place(check, idle)):
                yield torch.tensor([position])
            idle.update([check] * (before == _plain_values(sys._getframe(1).f_locals)))


def _plain_values(names: dict[str, Any], depth: int = 1) -> dict[str, Any]:
    """Enough to notice a counter, or a list that grows."""
    found: dict[str, Any] = {}
    for name, item in names.items():
        if type(item) in (int, float, bool, str):
            found[name] = item
        elif type(item) in (list, dict, set, tuple):
            entries = item.values() if isinstance(item, dict) else item
            found[name] = [entry if type(entry) in (int, float, bool, str) else id(entry) for entry in entries]
        elif isinstance(item, nn.Module) and depth:
            found[name] = _plain_values(vars(item), depth - 1)
    return found


def routed_tags(op: Op) -> dict[str, Any]:
    """The tags for what takes the place of `op` for all experts, and so belongs to no turn."""
    return {name: tag for name, tag in op.tags.items() if name != _TAG} | {_ROUTED: True}


def allow_idle_turns(program: Program, turns: Sequence[Turn]) -> None:
    """Relax the checks of the loop that these turns are in. Their weights get a gradient either way."""
    if (place := turns[0].picking[0].tags.get(_TAG)) is None:
        return
    ops: dict[str, list[Op]] = defaultdict(list)
    live = program.upstream([value for op in program.ops if not op.results for value in op.operands])
    for op in (op for op in live if _TAG in op.tags):
        ops[op.tags[_TAG].check].append(op)
    live_set = {*live, *(op for op in program.ops if not op.results)}
    for output in (op for op in program.find("output") if op["name"] in place.idle):
        own = ops[output["name"]]
        masks = [_mask_of_rows_added(op, own) for op in own if _is_needed_outside(op, own, live_set)]
        builder = Builder(program).before(output)
        if not masks:
            program.erase(output)
        elif None not in masks and len(set(masks)) == 1:
            has_rows = builder.call(aten.sum.default, builder.cast(masks[0], torch.bool))  # type: ignore[arg-type]
            output.set_args(value=builder.call(aten.mul.Tensor, output["value"], has_rows))


def _is_needed_outside(op: Op, own: Sequence[Op], live: set[Op]) -> bool:
    """Masks are, since they were taken out of the loop; but only by what computes all experts' results at once."""
    users = [user for value in op.results for user in value.users if user in live and user not in own]
    return any(op.kind == "aten.index_add" or not user.tags.get(_ROUTED) for user in users)


def _mask_of_rows_added(op: Op, own: Sequence[Op]) -> Value | None:
    if op.kind != "aten.index_add" or op["self"].producer in own:
        return None
    found = positions_of(op["index"])
    return found and found[0]

"""Following the samples of a batch through a captured program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from meshpass.ir import Op, Value
from meshpass.layout import Placement, Shard
from meshpass.ops import Rule


def along_samples(
    op: Op, rule: Rule | None, rows: Mapping[Value, Shard], count: Any
) -> tuple[list[Placement], list[Placement]] | None:
    """What the op needs of its operands and gives, if each rank keeps its own samples. None if it mixes them."""
    known = [(i, rows[value]) for i, value in enumerate(op.operands) if value in rows]
    if rule is None or not known or (split := Rule.split_for(rule.operands[known[0][0]], known[0][1], count)) is None:
        return None
    taken, given = rule.placements(split)
    return (taken, given) if all(taken[i] == shard for i, shard in known) else None


def rows_among(values: Sequence[Value], placements: Sequence[Placement]) -> dict[Value, Shard]:
    """The values that are sharded."""
    return {value: shard for value, shard in zip(values, placements, strict=True) if isinstance(shard, Shard)}

"""Whether a step gives the same result for its samples in any order."""

from __future__ import annotations

from collections.abc import Sequence

from meshpass.compiler.samples import along_samples, rows_among
from meshpass.ir import Program, Value
from meshpass.layout import Shard
from meshpass.ops import Rule, RuleTable


def takes_any_order(program: Program, rules: RuleTable, samples: Sequence[Value]) -> bool:
    """For the program of a whole batch: no op mixes the samples, tells them by their place, or reports their rows."""
    count, rows = samples[0].shape[0], dict.fromkeys(samples, Shard(0))
    for op in program.ops:
        if rows.keys().isdisjoint(op.operands):
            continue
        if op.record.has_effect or not op.results:
            return False
        if (placements := along_samples(op, rules.rule(op), rows, count)) is None:
            return False
        others = rows_among(op.operands, placements[0]).items()
        if not all(value in rows or _is_alike_along(value, shard, rules, count) for value, shard in others):
            return False
        rows |= rows_among(op.results, placements[1])
    return True


def _is_alike_along(value: Value, shard: Shard, rules: RuleTable, count: int) -> bool:
    """Whether a value that the batch has no part in is the same for each sample, as an expanded one is."""
    op = value.producer
    if op is None or op.is_random or (rule := rules.rule(op)) is None:
        return False
    if (split := Rule.split_for(rule.results[op.results.index(value)], shard, count)) is None:
        return False
    sources = rows_among(op.operands, rule.placements(split)[0])
    return all(_is_alike_along(source, own, rules, count) for source, own in sources.items())

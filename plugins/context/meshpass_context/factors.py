"""Following a dim from one tensor of an op to the others."""

from __future__ import annotations

from meshpass.plugin import Op, Rule, RuleTable, Shard, Value


def follow(op: Op, rules: RuleTable, value: Value, shard: Shard, ranks: int) -> dict[Value, Shard] | None:
    """How the op's tensors are split if `value` is by `shard`. None if the op needs all of that dim."""
    tensors = (*op.operands, *op.results)
    if (rule := rules.rule(op)) is None:
        return None
    split = Rule.split_for((*rule.operands, *rule.results)[tensors.index(value)], shard, ranks)
    if split is None:
        return None
    taken, given = rule.placements(split)
    return {one: found for one, found in zip(tensors, (*taken, *given), strict=True) if isinstance(found, Shard)}


def neighbours(value: Value) -> list[Op]:
    """The ops that make it or use it."""
    return [op for op in (value.producer, *value.users) if op is not None]

"""Finding attention in a program: torch's fused op, or two products with a softmax between them."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from meshpass.plugin import Op, Program, RuleTable, Shape, Shard, Value, before_repetition
from meshpass_context.factors import follow

FUSED = "aten.scaled_dot_product_attention"
_SOFTMAXES = ("aten.softmax", "aten._softmax", "aten._safe_softmax")


def square_of(op: Op) -> Shape:
    """The numbers of queries and of keys, of a fused attention."""
    return op["query"].shape[-2], op["key"].shape[-2]


def trained_values(program: Program) -> set[Value]:
    """What may need a gradient."""
    return program.downstream([state.value for state in program.states.values() if state.trainable])


def is_regular(op: Op) -> bool:
    """Whether it is over `[batch, heads, length, width]`, and each key head serves a run of query heads."""
    query, key, value = (op[name].shape for name in ("query", "key", "value"))
    if not len(query) == len(key) == len(value) == 4 or 0 in (*query, *key, *value):
        return False
    return bool(query[0] == key[0] and key[:3] == value[:3] and query[1] % key[1] == 0)


def distinct_heads(op: Op) -> tuple[Value, Value]:
    """Its keys and values, from before the model repeated them for each head of a group."""
    key, value = (before_repetition(op[name], op) for name in ("key", "value"))
    return (key, value) if key and value and key.shape[1] == value.shape[1] else (op["key"], op["value"])


def kept_heads(heads: int, distinct: int, parts: int) -> int:
    """The fewest key heads that give each of `parts` ranks no more query heads than need be."""
    counts = [count for count in range(distinct, heads + 1, distinct) if heads % count == 0]
    return min(counts, key=lambda count: math.ceil(count / parts) * (heads // count))


@dataclass(frozen=True)
class SpelledOut:
    """Attention as the model's own ops.

    Attributes:
        shared: the product that takes the keys and the one that takes the values, each with that operand and its
            positions.
    """

    softmax: Op
    shared: tuple[tuple[Op, Value, Shard], ...]


def softmaxes(program: Program) -> list[Op]:
    """Those over the columns of a batch of matrices."""
    shaped = ((op, op.result.shape) for op in program.find(*_SOFTMAXES))
    return [op for op, shape in shaped if len(shape) >= 3 and (op["dim"] + 1) % len(shape) == 0 and shape[-2] != 1]


def find_spelled_out(program: Program, rules: RuleTable, ranks: int) -> list[SpelledOut]:
    """Each softmax over the columns of one product that are summed over in another, if both take the batch's keys."""
    from_batch, found = program.downstream([entry.value for entry in program.inputs]), []
    for op in softmaxes(program):
        keys = _product_near(op.operands[0], rules, ranks, from_batch, forward=False)
        values = _product_near(op.result, rules, ranks, from_batch, forward=True)
        found += [SpelledOut(op, (keys, values))] if keys and values else []
    return found


def _product_near(
    scores: Value, rules: RuleTable, ranks: int, from_batch: Collection[Value], forward: bool
) -> tuple[Op, Value, Shard] | None:
    """The nearest product, past ops that keep the rows apart, with its operand that has only the columns."""
    unseen = [(scores, Shard(len(scores.shape) - 2), Shard(len(scores.shape) - 1))]
    seen = {scores}
    for value, rows, columns in unseen:
        for op in list(value.users) if forward else filter(None, [value.producer]):
            by_rows, by_columns = (follow(op, rules, value, shard, ranks) or {} for shard in (rows, columns))
            if op.record.flops:
                for operand in reversed(op.operands):  # What `baddbmm` adds comes first.
                    if by_rows and operand in by_columns and operand not in by_rows and operand in from_batch:
                        return op, operand, by_columns[operand]
                continue
            for other in op.results if forward else op.operands:
                # A column may be added for the softmax and dropped after it, as an attention sink's is.
                is_alike = not by_columns and len(other.shape) == len(value.shape) and other.shape[columns.dim] != 1
                if other in by_rows and (other in by_columns or is_alike) and other not in seen:
                    seen.add(other)
                    unseen.append((other, by_rows[other], by_columns.get(other, columns)))
    return None

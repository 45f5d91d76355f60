"""The plugin's torch ops, and their records. `blocks.py` says what their operands are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshpass.plugin import Op, OpRecord, Rule, Shape, Value
from meshpass_context import blocks
from meshpass_context.kernels import wide

Tensors = tuple[torch.Tensor, ...]
Label = str | list[tuple[str | None, int]] | None

_COMMON = {
    "query": "Tensor",
    "key": "Tensor",
    "value": "Tensor",
    "query_positions": "Tensor",
    "key_positions": "Tensor",
    "mask": "Tensor[]",
    "recipe": "str",
    "is_causal": "bool",
    "scale": "float",
    "masking": "str",
    "dtype": "ScalarType",
}
COMMON = tuple(_COMMON)
"""The arguments that `attend` and its backward start with. `dtype` is that of the results."""


def _attend(*args: Any) -> Tensors:
    *operands, dtype, earlier, sums = args
    result, sums = blocks.Attention(*operands).forward(earlier, sums)
    return result.to(dtype), sums


def _attend_on_fakes(query: torch.Tensor, _key: torch.Tensor, value: torch.Tensor, *args: Any) -> Tensors:
    leading, dtype = query.shape[:3], args[-3]
    return query.new_empty(*leading, value.shape[3], dtype=dtype), query.new_empty(*leading, 2, dtype=wide(dtype))


def _attend_back(*args: Any) -> Tensors:
    *operands, dtype, gradient, result, sums = args
    return tuple(total.to(dtype) for total in blocks.Attention(*operands).backward(gradient, result, sums))


def _attend_back_on_fakes(*args: Any) -> Tensors:
    return tuple(tensor.new_empty(tensor.shape, dtype=args[-4]) for tensor in args[:3])


def _reach_on_fakes(positions: torch.Tensor, terms: Sequence[torch.Tensor], *_: Any) -> torch.Tensor:
    leading = torch.broadcast_shapes((1, 1), *(term.shape[:2] for term in terms))
    return positions.new_empty(*leading, positions.shape[0], 2)


def _deal(positions: torch.Tensor, ranks: int, own: int, kept: int, turn: int) -> torch.Tensor:
    """The `own` positions that each rank holds in a turn of the ring. All but `kept` are from its opposite rank."""
    table = torch.nn.functional.pad(positions, (0, ranks * own - len(positions)), value=-1).view(ranks, own)
    return torch.cat([table[:, :kept], table[:, kept:].flip(0)], 1).roll(turn, 0)


def _deal_on_fakes(positions: torch.Tensor, ranks: int, own: int, *_: int) -> torch.Tensor:
    return positions.new_empty(ranks, own)


_LIBRARY = torch.library.Library("context", "DEF")
_START = ", ".join(f"{kind} {name}" for name, kind in _COMMON.items())
for _schema, _real, _fake in (
    (f"attend({_START}, Tensor? earlier, Tensor? sums) -> (Tensor, Tensor)", _attend, _attend_on_fakes),
    (
        f"attend_backward({_START}, Tensor gradient, Tensor result, Tensor sums) -> (Tensor, Tensor, Tensor)",
        _attend_back,
        _attend_back_on_fakes,
    ),
    ("reach(Tensor positions, Tensor[] terms, str recipe, SymInt keys) -> Tensor", blocks.reach, _reach_on_fakes),
    ("deal(Tensor positions, int ranks, SymInt own, SymInt kept, int turn) -> Tensor", _deal, _deal_on_fakes),
):
    _name = _LIBRARY.define(_schema)
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, _fake, "Meta")

ATTEND, ATTEND_BACKWARD, REACH, DEAL = (
    getattr(torch.ops.context, name).default for name in ("attend", "attend_backward", "reach", "deal")
)


def _terms(terms: Sequence[Value], heads: Label) -> list[list[Label]]:
    """A rank picks its blocks by position, and so has all of a term's positions."""
    return [["b", heads, None, None] if term.shape else [] for term in terms]


def _attend_rule(op: Op) -> Rule:
    count, groups = op["query"].shape[1], op["key"].shape[1]
    heads: Label = [("h", groups), ("g", count // groups)] if count > groups else "h"
    queries: list[Label] = ["b", heads, "q", None]
    keys: list[Label] = ["b", "h", None, None]
    operands: list[list[Label]] = [queries, keys, keys, ["q"], [None], *_terms(op["mask"], heads), *[queries] * 3]
    return Rule.of(op, operands, [queries, keys, keys] if op.target is ATTEND_BACKWARD else [queries] * 2)


def _reach_rule(op: Op) -> Rule:
    return Rule.of(op, ["q", *_terms(op["terms"], "h")], ["bhq_"])


def _gradients(args: Mapping[str, Any], results: list[torch.Tensor], gradients: list[torch.Tensor]) -> list[Any]:
    made = ATTEND_BACKWARD(*(args[name] for name in COMMON), gradients[0], *results)
    return [*made, *[None] * (2 + len(args["mask"]))]


def _flops(operands: Sequence[Shape], _results: Sequence[Shape], args: Mapping[str, Any]) -> float:
    """Backward makes the scores again, then four gradients. What a mask hides is known only in the step."""
    query, key, value = operands[:3]
    per_pair = 2 * (query[3] + value[3]) if "gradient" not in args else 6 * query[3] + 4 * value[3]
    return math.prod(query[:3]) * key[2] * per_pair * (0.5 if args.get("is_causal") else 1.0)


RECORDS = {
    "context.attend": OpRecord(_attend_rule, _flops, backward=_gradients),
    "context.attend_backward": OpRecord(_attend_rule, _flops),
    "context.reach": OpRecord(_reach_rule),
    "context.deal": OpRecord(lambda op: Rule.of(op, ["_"], ["__"])),
}

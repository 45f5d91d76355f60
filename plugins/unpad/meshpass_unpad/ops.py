"""The ops on packed rows. Each takes any number of them, none included."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshpass.plugin import Op, OpRecord, Rule, Shape
from meshpass_unpad import attention
from meshpass_unpad.segments import Segment, find_segments

_LIBRARY = torch.library.Library("meshpass_unpad", "DEF")


def _define(schema: str, real: Any, fake: Any = None) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        _LIBRARY.impl(name, fake, "Meta")
    return getattr(torch.ops.meshpass_unpad, name).default


def _live(flags: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first row always counts as live, so that every dead row has a live one to be a copy of."""
    flags = flags.clone()
    flags[:1] = True
    return flags, flags.nonzero()[:, 0].contiguous(), flags.cumsum(0) - 1


def _live_on_fakes(flags: Tensor) -> tuple[Tensor, ...]:
    return torch.empty_like(flags), *(torch.empty_like(flags, dtype=torch.int64) for _ in range(2))


def _segments_on_fakes(_mask: Any, _sizes: Any, flags: Tensor, *_: Any) -> tuple[Tensor, ...]:
    table = flags.new_empty(1, len(Segment._fields), dtype=torch.int64)
    return table, flags.new_empty(2, 2, dtype=torch.int32), flags.new_empty(0)


def _spread(rows: Tensor, numbers: Tensor, like: Tensor) -> Tensor:
    """Where a number repeats, all its rows but one are zero, so the order of adding them changes nothing."""
    return rows.new_zeros(len(like), *rows.shape[1:]).index_add_(0, numbers, rows.contiguous())


LIVE = _define("live(Tensor flags) -> (Tensor, Tensor, Tensor)", _live, _live_on_fakes)
SEGMENTS = _define(
    "segments(Tensor? mask, SymInt[] mask_sizes, Tensor live_queries, Tensor live_keys, "
    "SymInt query_length, SymInt key_length, bool is_causal) -> (Tensor, Tensor, Tensor)",
    find_segments,
    _segments_on_fakes,
)
SELECT = _define(
    "select(Tensor rows, Tensor numbers, Tensor like) -> Tensor",
    lambda rows, numbers, _: rows.contiguous().index_select(0, numbers),
    lambda rows, numbers, _: rows.new_empty(numbers.shape[0], *rows.shape[1:]),
)
"""`like` has as many entries as `rows`, for backward to know."""
_SPREAD = _define(
    "spread(Tensor rows, Tensor numbers, Tensor like) -> Tensor",
    _spread,
    lambda rows, _, like: rows.new_empty(like.shape[0], *rows.shape[1:]),
)
_OPERANDS, _PLAN = "Tensor query, Tensor key, Tensor value", "Tensor table, Tensor ends, Tensor cells, float scale"
_FORWARD = _define(
    f"attend_forward({_OPERANDS}, {_PLAN}) -> (Tensor, Tensor)", attention.forward, attention.allocate_results
)
_BACKWARD = _define(
    f"attend_backward(Tensor gradient, {_OPERANDS}, Tensor result, Tensor log_sums, {_PLAN})"
    " -> (Tensor, Tensor, Tensor)",
    attention.backward,
    attention.allocate_gradients,
)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *operands: Any) -> Tensor:
        result, log_sums = _FORWARD(*operands)
        context.save_for_backward(*operands[:3], result, log_sums, *operands[3:6])
        context.scale = operands[6]
        return result  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_BACKWARD(gradient, *context.saved_tensors, context.scale), None, None, None, None


ATTEND = _define(f"attend({_OPERANDS}, {_PLAN}) -> Tensor", _Attend.apply)


def _whole(op: Op) -> Rule:
    return Rule.of(op, *(["_" * len(value.shape) for value in side] for side in (op.operands, op.results)))


def _attend_rule(op: Op) -> Rule:
    """Split by head. Each key head serves a run of query heads."""
    heads, shared = op["query"].shape[1], op["key"].shape[1]
    queries: list[Any] = [None, [("h", shared), (None, heads // shared)], None, None]
    return Rule.of(op, [queries, "_h__", "_h__", "__", "__", "_"], [queries])


def _attend_flops(operands: Sequence[Shape], _results: Sequence[Shape], args: Mapping[str, Any]) -> float:
    """As for segments of one length."""
    is_backward = "gradient" in args
    query, key, segments = operands[is_backward], operands[is_backward + 1], operands[-3][0]
    return (10.0 if is_backward else 4.0) * math.prod(query) * key[2] / segments


def _select_back(args: Mapping[str, Any], _results: Any, gradients: list[Tensor]) -> list[Tensor | None]:
    return [_SPREAD(gradients[0], args["numbers"], args["like"]), None, None]


RECORDS = {
    "meshpass_unpad.live": OpRecord(_whole),
    "meshpass_unpad.segments": OpRecord(_whole),
    "meshpass_unpad.select": OpRecord(
        lambda op: Rule.of(op, ["_...", "_", "_"], ["_..."], linear=[{0}]), backward=_select_back, is_lookup=True
    ),
    "meshpass_unpad.attend": OpRecord(_attend_rule, _attend_flops),
    "meshpass_unpad.attend_forward": OpRecord(flops=_attend_flops),
    "meshpass_unpad.attend_backward": OpRecord(flops=_attend_flops),
}

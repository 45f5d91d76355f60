"""`routed_product(rows, weights, choices)`: each row times the matrix that its choice names, as experts compute it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshpass._torch import grouped_mm
from meshpass.ir import Op, OpRecord
from meshpass.layout import Shape
from meshpass.ops.rule import Rule


def _groups(choices: torch.Tensor, count: int) -> tuple[torch.Tensor, list[int]]:
    """The rows in the order of their matrices, and how many each has. Last come those past the last matrix."""
    sizes = torch.bincount(choices, minlength=count).tolist()
    return choices.argsort(stable=True), [*sizes[:count], sum(sizes[count:])]


def _has_grouped_kernel(rows: torch.Tensor, weights: torch.Tensor) -> bool:
    """It needs no wait for the device."""
    is_aligned = weights.shape[1] % 8 == weights.shape[2] % 8 == 0
    return rows.is_cuda and rows.dtype is torch.bfloat16 and is_aligned and torch.cuda.get_device_capability()[0] >= 8


def _sorted(choices: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    ordered, order = choices.sort(stable=True)
    return order, torch.searchsorted(ordered, torch.arange(count, device=choices.device), right=True, out_int32=True)


def _product(rows: torch.Tensor, weights: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    if _has_grouped_kernel(rows, weights):
        order, ends = _sorted(choices, len(weights))
        return rows.new_zeros(len(rows), weights.shape[2]).index_copy_(0, order, grouped_mm(rows[order], weights, ends))
    (order, sizes), result = _groups(choices, len(weights)), rows.new_empty(len(rows), weights.shape[2])
    *parts, unrouted = result.split(sizes)
    for own, matrix, part in zip(rows.index_select(0, order).split(sizes), weights, parts, strict=False):
        torch.mm(own, matrix, out=part)
    unrouted.zero_()
    return result.index_select(0, order.argsort())  # On a CPU, gathering rows is faster than scattering them.


def _outer_products(left: torch.Tensor, right: torch.Tensor, choices: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    count = len(like)
    result = left.new_empty(count, left.shape[1], right.shape[1])
    if _has_grouped_kernel(left, result):
        order, ends = _sorted(choices, count)
        return grouped_mm(left[order].t(), right[order], ends).contiguous()
    order, sizes = _groups(choices, count)
    for first, second, part in zip(
        *(one.index_select(0, order).split(sizes) for one in (left, right)), result, strict=False
    ):
        torch.mm(first.t(), second, out=part)
    return result


_LIBRARY = torch.library.Library("meshpass", "FRAGMENT")
_LIBRARY.define("routed_product(Tensor rows, Tensor weights, Tensor choices) -> Tensor")
_LIBRARY.define("routed_outer(Tensor left, Tensor right, Tensor choices, Tensor like) -> Tensor")
_LIBRARY.impl("routed_product", _product, "CompositeExplicitAutograd")
_LIBRARY.impl("routed_outer", _outer_products, "CompositeExplicitAutograd")
_LIBRARY.impl("routed_product", lambda rows, weights, _: rows.new_empty(rows.shape[0], weights.shape[2]), "Meta")
_LIBRARY.impl("routed_outer", lambda a, b, _, like: a.new_empty(like.shape[0], a.shape[1], b.shape[1]), "Meta")


def _backward(
    args: Mapping[str, Any], _results: list[torch.Tensor], gradients: list[torch.Tensor]
) -> Sequence[torch.Tensor | None]:
    rows, weights, choices, (gradient,) = args["rows"], args["weights"], args["choices"], gradients
    outer = torch.ops.meshpass.routed_outer
    # In the weights' own order, so that a transposed parameter's gradient needs no copy.
    is_transposed = weights.stride(1) == 1
    pair = (gradient, rows) if is_transposed else (rows, gradient)
    of_weights = outer(*pair, choices, weights)
    of_rows = torch.ops.meshpass.routed_product(gradient, weights.mT, choices)
    return of_rows, of_weights.mT if is_transposed else of_weights, None


def _rule(op: Op) -> Rule:
    return Rule.of(op, ["tk", "_kn", "t"], ["tn"], linear=[[0], [1]])


def _flops(operands: Sequence[Shape], _results: Sequence[Shape], _args: Mapping[str, Any]) -> float:
    return 2.0 * operands[0][0] * operands[0][1] * operands[1][-1]


RECORDS = [
    ("meshpass.routed_product", OpRecord(_rule, _flops, "low", _backward, splits_backward=True)),
    ("meshpass.routed_outer", OpRecord(flops=_flops)),
]

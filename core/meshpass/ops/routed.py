"""`routed_product(rows, weights, choices)`: each row times the matrix that its choice names, as experts compute it.

With `is_sorted`, the caller promises that the choices ascend, which spares two copies of the rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshpass._torch import grouped_mm
from meshpass.ir import Op, OpRecord
from meshpass.layout import Shape
from meshpass.ops.rule import Rule


def _sizes(choices: torch.Tensor, count: int) -> list[int]:
    """How many rows each matrix has. Last come those past the last matrix."""
    sizes = torch.bincount(choices, minlength=count).tolist()
    return [*sizes[:count], sum(sizes[count:])]


def _has_grouped_kernel(rows: torch.Tensor, weights: torch.Tensor) -> bool:
    """It needs no wait for the device."""
    is_aligned = weights.shape[1] % 8 == weights.shape[2] % 8 == 0
    return rows.is_cuda and rows.dtype is torch.bfloat16 and is_aligned and torch.cuda.get_device_capability()[0] >= 8


def _ends(ordered: torch.Tensor, count: int) -> torch.Tensor:
    return torch.searchsorted(ordered, torch.arange(count, device=ordered.device), right=True, out_int32=True)


def _product(rows: torch.Tensor, weights: torch.Tensor, choices: torch.Tensor, is_sorted: bool = False) -> torch.Tensor:
    if not is_sorted:
        ordered, order = choices.sort(stable=True)
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))
        # On a CPU, gathering rows is faster than scattering them.
        return _product(rows.index_select(0, order), weights, ordered, True).index_select(0, places)
    if _has_grouped_kernel(rows, weights):
        return grouped_mm(rows.contiguous(), weights, _ends(choices, len(weights)))
    sizes, result = _sizes(choices, len(weights)), rows.new_empty(len(rows), weights.shape[2])
    *parts, unrouted = result.split(sizes)
    for own, matrix, part in zip(rows.split(sizes), weights, parts, strict=False):
        torch.mm(own, matrix, out=part)
    unrouted.zero_()
    return result


def _outer_products(
    left: torch.Tensor, right: torch.Tensor, choices: torch.Tensor, like: torch.Tensor, is_sorted: bool = False
) -> torch.Tensor:
    if not is_sorted:
        choices, order = choices.sort(stable=True)
        left, right = left.index_select(0, order), right.index_select(0, order)
    result = left.new_empty(len(like), left.shape[1], right.shape[1])
    if _has_grouped_kernel(left, result):
        return grouped_mm(left.contiguous().t(), right.contiguous(), _ends(choices, len(like))).contiguous()
    sizes = _sizes(choices, len(like))
    for first, second, part in zip(left.split(sizes), right.split(sizes), result, strict=False):
        torch.mm(first.t(), second, out=part)
    return result


_LIBRARY = torch.library.Library("meshpass", "FRAGMENT")
_LIBRARY.define("routed_product(Tensor rows, Tensor weights, Tensor choices, bool is_sorted=False) -> Tensor")
_LIBRARY.define("routed_outer(Tensor left, Tensor right, Tensor choices, Tensor like, bool is_sorted=False) -> Tensor")
_LIBRARY.impl("routed_product", _product, "CompositeExplicitAutograd")
_LIBRARY.impl("routed_outer", _outer_products, "CompositeExplicitAutograd")
_LIBRARY.impl("routed_product", lambda rows, weights, *_: rows.new_empty(rows.shape[0], weights.shape[2]), "Meta")
_LIBRARY.impl("routed_outer", lambda a, b, _, like, *__: a.new_empty(like.shape[0], a.shape[1], b.shape[1]), "Meta")


def _backward(
    args: Mapping[str, Any], _results: list[torch.Tensor], gradients: list[torch.Tensor]
) -> Sequence[torch.Tensor | None]:
    rows, weights, choices, (gradient,) = args["rows"], args["weights"], args["choices"], gradients
    outer = torch.ops.meshpass.routed_outer
    # In the weights' own order, so that a transposed parameter's gradient needs no copy.
    is_transposed = weights.stride(1) == 1
    pair = (gradient, rows) if is_transposed else (rows, gradient)
    of_weights = outer(*pair, choices, weights, args["is_sorted"])
    of_rows = torch.ops.meshpass.routed_product(gradient, weights.mT, choices, args["is_sorted"])
    return of_rows, of_weights.mT if is_transposed else of_weights, None


def _rule(op: Op) -> Rule:
    return Rule.of(op, ["tk", "_kn", "t"], ["tn"], linear=[[0], [1]])


def _flops(operands: Sequence[Shape], _results: Sequence[Shape], _args: Mapping[str, Any]) -> float:
    return 2.0 * operands[0][0] * operands[0][1] * operands[1][-1]


RECORDS = [
    ("meshpass.routed_product", OpRecord(_rule, _flops, "low", _backward, splits_backward=True)),
    ("meshpass.routed_outer", OpRecord(flops=_flops)),
]

"""The fused ops. They are composite: tracing expands each into a few small kernels around `head`.

The logits are `scale * (rows @ weight.T + bias)`, and under a cap `cap * tanh` of that.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshpass.plugin import Op, OpRecord, Rule, Shape, Value
from meshpass_fusion.kernel import LIBRARY, head, wide

_NONE = [False] * 3


class _Terms(torch.autograd.Function):
    """Backward makes the logits again."""

    @staticmethod
    def forward(context: Any, *operands: Any) -> Tensor:
        *tensors, scale, cap, block = operands
        context.save_for_backward(*tensors)
        context.settings = scale, cap, block
        terms: Tensor = head(*tensors, None, scale, cap, block=block, wanted=_NONE)[0]
        return terms

    @staticmethod
    def backward(context: Any, of_terms: Tensor) -> tuple[Tensor | None, ...]:
        tensors, (scale, cap, block), wanted = context.saved_tensors, context.settings, context.needs_input_grad[:3]
        made = head(*tensors, of_terms, scale, cap, block=block, wanted=wanted)[1:4]
        return *(one.to(tensors[0].dtype) if on else None for one, on in zip(made, wanted, strict=True)), *[None] * 5


class _WeightedSum(torch.autograd.Function):
    """The sum of the terms times `factors`. Forward can then make the gradients too, and backward only scales them."""

    @staticmethod
    def forward(context: Any, *operands: Any) -> Tensor:
        *tensors, factors, scale, cap, block = operands
        wanted = context.needs_input_grad[:3]
        terms, *made, _ = head(*tensors, factors if any(wanted) else None, scale, cap, block=block, wanted=wanted)
        context.save_for_backward(*made)
        context.dtype = tensors[0].dtype
        return _weighted(terms, factors)

    @staticmethod
    def backward(context: Any, of_sum: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(context.saved_tensors, context.needs_input_grad, strict=False)
        return *((one * of_sum).to(context.dtype) if on else None for one, on in pairs), *[None] * 6


def _weighted(terms: Tensor, factors: Tensor) -> Tensor:
    """A logit may be minus infinity where it does not count."""
    return (torch.where(factors == 0, 0, terms) * factors).sum(1).sum()


def _summed_loss(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    classes: Tensor | None,
    scales: Tensor | None,
    scale: float,
    cap: float,
    block: int,
    ignore_index: int | None,
    smoothing: float,
) -> Tensor:
    """The sum of each row's cross-entropy, times its entry of `scales`. `classes` weighs the classes."""
    dtype, size = wide(rows.dtype), weight.shape[0]
    counted = torch.ones_like(target, dtype=torch.bool) if ignore_index is None else target != ignore_index
    index, each = target.long() * counted, counted.to(dtype) if scales is None else counted * scales.to(dtype)
    classes = None if classes is None else classes.to(dtype)
    share = each * (1 - smoothing) if classes is None else each * classes.index_select(0, index) * (1 - smoothing)
    spread = each * (smoothing / size)
    if smoothing and classes is None:
        classes = each.new_ones(size)
    factors = torch.stack([share + spread * (0 if classes is None else classes.sum()), -share, -spread], 1)
    tensors = rows, weight, bias, index, classes if smoothing else None
    # Float16 needs the loss's scale in its products, which only backward has.
    if rows.dtype is torch.float16:
        return _weighted(_Terms.apply(*tensors, scale, cap, block), factors)  # type: ignore[no-untyped-call]
    total: Tensor = _WeightedSum.apply(*tensors, factors, scale, cap, block)  # type: ignore[no-untyped-call]
    return total


def _row_terms(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    classes: Tensor | None,
    entries: Tensor,
    scale: float,
    cap: float,
    block: int,
    ignore_index: int | None,
    vocabulary: int,
    shard: int,
) -> Tensor:
    """The kernel's terms for each run of `shard` classes, as `[rows, runs, 3]`, or zeros for an ignored row.

    `entries` numbers the classes that this rank has. It leaves the other ranks' runs zero, so the results add up.
    """
    counted = torch.ones_like(target, dtype=torch.bool) if ignore_index is None else target != ignore_index
    label, runs = target.long() * counted, torch.arange(-(-vocabulary // shard), device=rows.device)
    # A label outside the vocabulary stays out of range, so that the kernel fails as torch's would.
    elsewhere = -((label < 0) | (label >= vocabulary)).long()
    classes, made = None if classes is None else classes.to(wide(rows.dtype)), []
    for start in range(0, len(entries), shard):
        tables = weight, bias, classes, entries
        *own, numbers = (
            tables if len(entries) <= shard else (t if t is None else t[start : start + shard] for t in tables)
        )
        assert numbers is not None
        held = counted & (label >= numbers[0:1]) & (label <= numbers[-1:])
        index = torch.where(held, label - numbers[0:1], elsewhere)
        terms = _Terms.apply(rows, *own[:2], index, own[2], scale, cap, block)  # type: ignore[no-untyped-call]
        here = torch.stack([counted, held, counted], 1)[:, None] & (runs == numbers[0:1] // shard)[:, None]
        made.append(torch.where(here, terms[:, None], 0))
    return sum(made[1:], made[0])


def _define(name: str, function: Any, operand: str, argument: str) -> Any:
    LIBRARY.define(
        f"{name}(Tensor rows, Tensor weight, Tensor? bias, Tensor target, Tensor? classes, {operand}, "
        f"float scale, float cap, int block, int? ignore_index, {argument}) -> Tensor"
    )
    LIBRARY.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.meshpass_fusion, name).default


SUMMED_LOSS = _define("summed_loss", _summed_loss, "Tensor? scales", "float smoothing")
ROW_TERMS = _define("row_terms", _row_terms, "Tensor entries", "int vocabulary, int shard")

_LABELS = {"rows": "n_", "weight": "v_", "bias": "v", "target": "n", "classes": "v", "scales": "n", "entries": "v"}


def _rule(op: Op) -> Rule:
    """The classes may be split only into the runs that the op was made for."""
    labels = [_LABELS[name] for name, argument in op.args.items() if isinstance(argument, Value)]
    if op.args.get("shard") == op.args.get("vocabulary"):
        labels = [one.replace("v", "_") for one in labels]
    return Rule.of(op, labels, ["n__" if op.result.shape else ""])


def _ignored(op: Op) -> list[tuple[Value, int]]:
    pairs = (op["target"], op["ignore_index"]), (op.args.get("scales"), 0)
    return [(value, number) for value, number in pairs if value is not None and number is not None]


def _flops(operands: Sequence[Shape], _results: Sequence[Shape], args: Mapping[str, Any]) -> float:
    products: int = 1 + sum(args.get("wanted", ())[:2])
    return 2.0 * products * operands[0][0] * operands[1][0] * operands[1][1]


_SHARED: dict[str, Any] = {"rule": _rule, "flops": _flops, "precision": "low", "ignores": _ignored}
RECORDS = {
    "meshpass_fusion.summed_loss": OpRecord(**_SHARED, keeps_dtype=("classes", "scales")),
    "meshpass_fusion.row_terms": OpRecord(**_SHARED, keeps_dtype=("classes",)),
    "meshpass_fusion.head": OpRecord(flops=_flops),
}

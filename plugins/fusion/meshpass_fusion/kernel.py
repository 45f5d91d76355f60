"""The one kernel: three terms of each row's logits, a block of rows at a time, and optionally their gradients.

The terms are the log of the sum of exponentials, the target's logit, and a weighted sum of all logits. Every
cross-entropy is linear in them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from meshpass.plugin.kernels import matrix_product

Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums are kept in."""
    return torch.promote_types(dtype, torch.float32)


def _allocate(
    rows: Tensor, weight: Tensor, _bias: Tensor | None, *rest: object, block: int, wanted: list[bool], **_: object
) -> Results:
    """The terms, the gradients of rows, weight and bias, and the block. That is a result so that estimates see it."""
    sums = wide(rows.dtype)
    return (
        rows.new_empty(rows.shape[0], 3, dtype=sums),
        rows.new_empty(rows.shape if wanted[0] else 0),
        rows.new_empty(weight.shape if wanted[1] else 0, dtype=sums),
        rows.new_empty(weight.shape[0] if wanted[2] else 0, dtype=sums),
        rows.new_empty(block, weight.shape[0]),
    )


def _head(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: Tensor,
    classes: Tensor | None,
    of_terms: Tensor | None,
    scale: float,
    cap: float,
    *,
    block: int,
    wanted: list[bool],
    product: str = "",
) -> Results:
    results = terms, of_rows, of_weight, of_bias, room = _allocate(rows, weight, bias, block=block, wanted=wanted)
    multiply, count = matrix_product(product), len(rows)
    if not count:
        of_weight.zero_()
    of_bias.zero_()
    step = -(-count // -(-count // block)) if count else 1
    for start in range(0, count, step):
        here = slice(start, start + step)
        own, picked = rows[here], index[here, None]
        narrow = room[: len(own)]
        multiply(own, weight.t(), narrow, False)
        logits, bent = _bend(narrow.to(terms.dtype), bias, scale, cap)
        terms[here, 1:2] = logits.gather(1, picked)
        terms[here, 2] = 0 if classes is None else logits @ classes
        peak = logits.amax(1)
        shares = torch.softmax(logits, 1, out=logits)
        terms[here, 0] = peak - shares.amax(1).log()
        if of_terms is None:
            continue
        of_logits = _gradient(shares, picked, classes, of_terms[here] * (scale * (cap or 1)), bent)
        if wanted[2]:
            of_bias += of_logits.sum(0)
        narrow = of_logits if of_logits.dtype is narrow.dtype else narrow.copy_(of_logits)
        if wanted[0]:
            multiply(narrow, weight, of_rows[here], False)
        if wanted[1]:
            multiply(narrow.t(), own, of_weight, start > 0)
    return results


def _bend(products: Tensor, bias: Tensor | None, scale: float, cap: float) -> tuple[Tensor, Tensor | None]:
    """The logits, and under a cap their `tanh`."""
    if bias is not None:
        products += bias
    if scale != 1:
        products *= scale
    return (products.tanh_() * cap, products) if cap else (products, None)


def _gradient(shares: Tensor, picked: Tensor, classes: Tensor | None, of_terms: Tensor, bent: Tensor | None) -> Tensor:
    gradient = shares.mul_(of_terms[:, :1]).scatter_add_(1, picked, of_terms[:, 1:2])
    if classes is not None:
        gradient.addr_(of_terms[:, 2], classes)
    return gradient if bent is None else gradient.addcmul_(gradient, bent.square_(), value=-1)


LIBRARY = torch.library.Library("meshpass_fusion", "DEF")
LIBRARY.define(
    "head(Tensor rows, Tensor weight, Tensor? bias, Tensor index, Tensor? classes, Tensor? of_terms, float scale, "
    'float cap, *, int block, bool[] wanted, str product="") -> (Tensor, Tensor, Tensor, Tensor, Tensor)'
)
LIBRARY.impl("head", _head, "CompositeExplicitAutograd")
LIBRARY.impl("head", _allocate, "Meta")
head = torch.ops.meshpass_fusion.head.default

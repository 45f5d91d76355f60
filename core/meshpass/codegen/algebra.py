"""Scaling a small tensor before it is broadcast, and not a large one afterwards. Results keep every bit.

The gradient of a norm is `(expand(g) / n) * (x * 2)`: three passes over `x`'s shape, where `(g / n * 2) * x` has one.
"""

from __future__ import annotations

import torch

from meshpass.codegen.calls import Call, Var
from meshpass.ops import Meta

aten = torch.ops.aten

_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)
_SCALINGS = (*_PRODUCTS, aten.div.Tensor, aten.div.Scalar)


def scale_before_broadcasting(calls: list[Call]) -> list[Call]:
    """The calls, with such products rewritten. What they no longer read is left for dead code to drop."""
    return [made for call in calls for made in (*_rewrite_product(call), call)]


def _rewrite_product(product: Call) -> list[Call]:
    """Change the product's operands, and return the calls that make the new ones."""
    if product.function is not aten.mul.Tensor or len(product.read) != 2 or not isinstance(product.outputs, Var):
        return []
    (spread, full), result = product.read, product.outputs.tensor
    if full.meta != result or not result.is_contiguous or spread.tensor.dtype is not result.dtype:
        return []
    scalings: list[Call] = []
    while (scaling := _maker(spread, product, _SCALINGS)) is not None:
        scalings.insert(0, scaling)
        spread = scaling.args[0]
    if (expansion := _maker(spread, product, (aten.expand.default,))) is None:
        return []
    small, made = expansion.args[0], []
    # Doubling does not round, so it can move to the other factor. In float16 that one might overflow.
    doubling = _maker(full, product, _PRODUCTS) if result.dtype is not torch.float16 else None
    if doubling is not None and doubling.args[1] == 2 and doubling.args[0].meta == result:
        scalings, full = [*scalings, doubling], doubling.args[0]
    if not small.tensor.shape or not small.tensor.is_contiguous:
        return []
    for scaling in scalings:
        scaled = Var(Meta.dense(small.tensor.shape, result.dtype))
        made.append(Call(scaling.function, [small, scaling.args[1]], {}, scaled, product.op))
        small = scaled
    product.args = [small, full]
    return made


def _maker(var: Var, user: Call, functions: tuple[object, ...]) -> Call | None:
    """The call that makes `var` in the same job, if it is one of these on one tensor that stays as it is."""
    call = var.call
    if call is None or call.op is None or user.op is None or call.function not in functions or len(call.read) != 1:
        return None
    source = call.args[0]
    if not isinstance(source, Var) or source.tensor.dtype is not var.tensor.dtype:
        return None
    nearby = (call.op.job, call.op.phase) == (user.op.job, user.op.phase)
    return call if nearby and not (source.memory.mutated or var.memory.mutated) else None


def join_convolution_gradients(calls: list[Call]) -> list[Call]:
    """Where no schedule has put a weight's gradient off, one call gives both, and lays its operands out only once."""
    kept: list[Call] = []
    for call in calls:
        last = kept[-1] if kept else call
        if last is not call and call.function is last.function is torch.ops.aten.convolution_backward.default:
            assert call.op and last.op and isinstance(call.outputs, list) and isinstance(last.outputs, list)
            is_alike = call.args[:3] == last.args[:3] and call.op.args.get("residuals") is last.op.args.get("residuals")
            is_apart = not any(a and b for a, b in zip(call.args[-1], last.args[-1], strict=True))
            if is_alike and is_apart and (call.op.job, call.op.phase) == (last.op.job, last.op.phase):
                wanted = [a or b for a, b in zip(call.args[-1], last.args[-1], strict=True)]
                made = [a if on else b for a, b, on in zip(call.outputs, last.outputs, call.args[-1], strict=True)]
                sizes = call.args[3] or last.args[3]
                kept[-1] = Call(call.function, [*call.args[:3], sizes, *call.args[4:-1], wanted], {}, made, last.op)
                continue
        kept.append(call)
    return kept

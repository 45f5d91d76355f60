"""Rules for ops that treat each element alone."""

from __future__ import annotations

from collections.abc import Iterable

from meshpass.ir import Op, OpRecord, Value
from meshpass.ops import draws, rewrites
from meshpass.ops.rule import Rule, for_aten


def pointwise(op: Op, linear: Iterable[Iterable[int]] = ()) -> Rule:
    """Any dim may be split; operands broadcast."""
    return Rule.of(op, ["..."] * len(op.operands), ["..."] * len(op.results), linear=linear)


def identity(op: Op) -> Rule:
    """Pointwise and linear in its one operand."""
    return pointwise(op, [[0]])


def add(op: Op) -> Rule:
    """Linear in both operands together. Adding a number is not linear: each rank would add it."""
    return pointwise(op, [[0, 1]] if len(op.operands) == 2 else [])


def multiply(op: Op) -> Rule:
    """Linear in either operand."""
    return pointwise(op, [[i] for i in range(len(op.operands))])


def divide(op: Op) -> Rule:
    """Linear in the numerator, unless it rounds."""
    exact = op.args.get("rounding_mode") is None and isinstance(op["self"], Value)
    return pointwise(op, [[0]] if exact else [])


def prelu(op: Op) -> Rule:
    """One slope for each channel, which is dim 1."""
    labels = "nc..." if len(op.result.shape) > 1 else "..."
    return Rule.of(op, [labels, "c" * len(op["weight"].shape)], [labels])


_FRAGILE = """
    exp exp2 expm1 log log2 log10 log1p logit logaddexp logaddexp2 xlogy lgamma digamma erfinv
    pow rsqrt reciprocal sinh cosh tan acos asin fake_quantize_per_tensor_affine fake_quantize_per_channel_affine
"""
_UNTAGGED = """
    __and__ __or__ __xor__ floor_divide isclose isfinite clip relu6 selu celu elu mish hardswish hardsigmoid
    hardtanh leaky_relu threshold gelu silu
"""
"""Pointwise, whether or not torch tags them so."""
_CONSTANTS = """
    full_like new_full scalar_tensor ones ones_like new_ones zero zeros zeros_like new_zeros empty empty_like new_empty
"""
_ARITHMETIC = {"promotes": True}

RECORDS = [
    *for_aten("add", add, decompose=rewrites.neutral(0), adds=True, **_ARITHMETIC),
    *for_aten("sub", add, adds=True, **_ARITHMETIC),
    *for_aten("rsub", add, adds=True),
    *for_aten("mul", multiply, decompose=rewrites.neutral(1), **_ARITHMETIC),
    *for_aten("div", divide, **_ARITHMETIC),
    *for_aten("true_divide", divide),
    *for_aten("neg detach", identity),
    *for_aten("clone", identity, decompose=rewrites.same),
    *for_aten("alias contiguous lift_fresh lift_fresh_copy", decompose=rewrites.same),
    *for_aten("_to_copy", identity, decompose=rewrites.convert, is_cast=True),
    *for_aten("to type_as", decompose=rewrites.convert),
    *for_aten("dropout", decompose=rewrites.dropout),
    *for_aten("copy fill", decompose=rewrites.overwrite),
    *for_aten("masked_fill", pointwise, decompose=rewrites.fill_by_mask),
    *for_aten("where", pointwise, decompose=rewrites.positions),
    *for_aten("nonzero_numpy argwhere", decompose=rewrites.positions),
    *for_aten("prelu", prelu),
    *for_aten(_UNTAGGED, pointwise),
    *for_aten(_FRAGILE, precision="full"),
    *for_aten("square softplus log_sigmoid", pointwise, precision="full"),
    *for_aten("full", pointwise, decompose=rewrites.constant, shape_argument="size"),
    *for_aten(_CONSTANTS, decompose=rewrites.constant),
    *for_aten("native_dropout", pointwise, exact_draw=draws.dropout),
    *for_aten("bernoulli", pointwise, exact_draw=draws.bernoulli),
    *for_aten("exponential", pointwise, exact_draw=draws.exponential, precision="full"),
    *for_aten("rand", pointwise, exact_draw=draws.uniform, shape_argument="size"),
    *for_aten("rand_like uniform", pointwise, exact_draw=draws.uniform, precision="full"),
    *for_aten("randn", pointwise, exact_draw=draws.normal, shape_argument="size"),
    *for_aten("randn_like", pointwise, exact_draw=draws.normal, precision="full"),
    *for_aten("normal_functional", pointwise, exact_draw=draws.normal),
    *for_aten("randint", pointwise, exact_draw=draws.integers, shape_argument="size"),
    *for_aten("randint_like", pointwise, exact_draw=draws.integers),
    *for_aten("multinomial", precision="full", gives_positions=True),
    ("meshpass.random_bits", OpRecord(pointwise)),
]

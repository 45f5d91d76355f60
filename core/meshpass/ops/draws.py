"""The forms that random ops take under `rng: exact`: one draw of a seed, hashed with each element's global position."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from meshpass.errors import CompileError
from meshpass.ir import Builder, Op, Value
from meshpass.layout import Shape

aten = torch.ops.aten

_BITS = 63
_LARGEST = 2**_BITS - 1
# The constants of the SplitMix64 generator, as signed numbers.
_STEP, _FIRST_MIX, _SECOND_MIX = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@torch.library.custom_op("meshpass::random_bits", mutates_args=())
def _random_bits(seed: torch.Tensor, offsets: list[torch.Tensor]) -> torch.Tensor:
    """For each element, the generator's output at the position that its offsets add up to."""
    state = seed.clone()
    for offset in offsets:
        state = state + offset * _STEP
    state = state.contiguous()
    for shift, multiplier in ((30, _FIRST_MIX), (27, _SECOND_MIX), (31, None)):
        state ^= (state >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        if multiplier is not None:
            state *= multiplier
    return state.bitwise_and_(_LARGEST)


@_random_bits.register_fake
def _random_bits_result(seed: torch.Tensor, offsets: list[torch.Tensor]) -> torch.Tensor:
    return seed.new_empty(torch.broadcast_shapes((), *(offset.shape for offset in offsets)))


def _bits(builder: Builder, shape: Shape) -> Value:
    """Random integers of `_BITS` bits. A rank, or a micro-batch, computes only the ones it uses."""
    offsets = []
    for dim, size in enumerate(shape):
        stride = math.prod(shape[dim + 1 :]) or 1
        steps = builder.call(aten.arange.default, size, dtype=torch.int64)
        steps = steps if stride == 1 else builder.call(aten.mul.Tensor, steps, stride)
        offsets.append(builder.reshape(steps, (size, *[1] * (len(shape) - dim - 1))))
    seed = builder.call(aten.randint.default, _LARGEST, [], dtype=torch.int64)
    return builder.call(torch.ops.meshpass.random_bits.default, seed, offsets)


def _unit(builder: Builder, shape: Shape, dtype: torch.dtype = torch.float64) -> Value:
    """Uniform in (0, 1), on a grid that `dtype` holds exactly, so that nothing rounds to an end."""
    step = torch.finfo(dtype).eps
    cell = builder.call(aten.div.Tensor_mode, _bits(builder, shape), int(2**_BITS * step), rounding_mode="floor")
    return builder.call(aten.mul.Tensor, builder.call(aten.add.Tensor, builder.cast(cell, torch.float64), 0.5), step)


def _scaled(builder: Builder, value: Value, scale: float, shift: float = 0.0) -> Value:
    value = value if scale == 1 else builder.call(aten.mul.Tensor, value, scale)
    return value if shift == 0 else builder.call(aten.add.Tensor, value, shift)


def _chance(builder: Builder, shape: Shape, probability: float) -> Value:
    return builder.call(aten.lt.Scalar, _bits(builder, shape), min(int(probability * 2**_BITS), _LARGEST))


def _dropped(builder: Builder, value: Value, probability: float) -> tuple[Value, Value]:
    kept = _chance(builder, value.shape, 1 - probability)
    scale = 1 / (1 - probability) if probability < 1 else 0.0
    return _scaled(builder, builder.call(aten.mul.Tensor, value, kept), scale), kept


def dropout(builder: Builder, op: Op) -> Sequence[Value]:
    """The result, and the mask."""
    return _dropped(builder, op["input"], 0.0 if op["train"] is False else op["p"])


def bernoulli(builder: Builder, op: Op) -> Value:
    """True with the given probability."""
    probability = op.args.get("p", op["self"])
    if isinstance(probability, Value):
        return builder.call(aten.lt.Tensor, _unit(builder, op.result.shape), probability)
    return _chance(builder, op.result.shape, probability)


def _real(op: Op) -> torch.dtype:
    if op.result.tensor_dtype.is_complex:
        raise CompileError(f"rng is 'exact', but {op} draws complex numbers.\n  Draw the two parts, or use 'fast'.")
    return op.result.tensor_dtype


def uniform(builder: Builder, op: Op) -> Value:
    """On the op's interval."""
    low, high = op.args.get("from", 0.0), op.args.get("to", 1.0)
    return _scaled(builder, _unit(builder, op.result.shape, _real(op)), high - low, low)


def normal(builder: Builder, op: Op) -> Value:
    """By inverting the distribution."""
    standard = builder.call(aten.special_ndtri.default, _unit(builder, op.result.shape))
    return builder.cast(_scaled(builder, standard, op.args.get("std", 1.0), op.args.get("mean", 0.0)), _real(op))


def exponential(builder: Builder, op: Op) -> Value:
    """By inverting the distribution."""
    return _scaled(builder, builder.call(aten.log.default, _unit(builder, op.result.shape)), -1 / op["lambd"])


def integers(builder: Builder, op: Op) -> Value:
    """The bits, modulo the range."""
    low, high, bits = op.args.get("low", 0), op["high"], _bits(builder, op.result.shape)
    if isinstance(high, Value):
        return builder.call(aten.remainder.Tensor, bits, builder.cast(high, torch.int64))
    return _scaled(builder, builder.call(aten.remainder.Scalar, bits, min(high - low, _LARGEST)), 1, low)


def attention(builder: Builder, op: Op) -> Value:
    """Spelled out, since a fused kernel draws for itself."""
    query, mask = op["query"], op["attn_mask"]
    key, value = (
        _for_each_head(builder, op[name], query) if op["enable_gqa"] else op[name] for name in ("key", "value")
    )
    rank = len(key.shape)
    turned = builder.call(aten.permute.default, key, [*range(rank - 2), rank - 1, rank - 2])
    scale = query.shape[-1] ** -0.5 if op["scale"] is None else op["scale"]
    scores = builder.call(aten.matmul.default, _scaled(builder, query, scale), turned)
    if op["is_causal"]:
        mask = builder.call(aten.tril.default, builder.full(scores.shape[-2:], True, torch.bool))
    if mask is not None and mask.dtype is torch.bool:
        scores = builder.call(aten.masked_fill.Scalar, scores, builder.call(aten.logical_not.default, mask), -math.inf)
    elif mask is not None:
        scores = builder.call(aten.add.Tensor, scores, mask)
    weights = builder.cast(builder.call(aten._safe_softmax.default, scores, -1), value.tensor_dtype)
    return builder.call(aten.matmul.default, _dropped(builder, weights, op["dropout_p"])[0], value)


def _for_each_head(builder: Builder, shared: Value, query: Value) -> Value:
    *leading, heads, length, width = shared.shape
    apart = builder.reshape(shared, (*leading, heads, 1, length, width))
    copies = builder.call(aten.expand.default, apart, (*leading, heads, query.shape[-3] // heads, length, width))
    return builder.reshape(copies, (*leading, query.shape[-3], length, width))

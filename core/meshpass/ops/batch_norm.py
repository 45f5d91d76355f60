"""Batch norm as two fused kernels with one sum between them, so that its statistics are those of all ranks.

`moments` gives each channel's sum and sum of squares, and `normalise` applies a mean and an inverse standard deviation.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from meshpass.ir import Builder, Op, OpRecord, Value
from meshpass.ops.rule import Rule
from meshpass.ops.sums import divided

aten = torch.ops.aten


def _moments(x: Tensor) -> Tensor:
    """In float64, and from a centred variance, so that a large mean cancels nothing."""
    if not x.numel():
        return x.new_zeros(2, x.shape[1], dtype=torch.float64)
    mean, variance = (one.double() for one in torch.batch_norm_update_stats(x, None, None, 0.0))
    return torch.stack([mean, variance.addcmul_(mean, mean)]).mul_(x.numel() // x.shape[1])


def _affine(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """`(x - mean) * scale + bias` for each channel, in one pass."""
    return aten.native_batch_norm.default(x, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]  # type: ignore[no-any-return]


def _normalise(x: Tensor, statistics: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    mean, inverse = statistics.unbind()
    return _affine(x, mean, inverse if weight is None else inverse * weight, bias)


_LIBRARY = torch.library.Library("meshpass", "FRAGMENT")
_LIBRARY.define("moments(Tensor x) -> Tensor")
_LIBRARY.impl("moments", _moments, "CompositeExplicitAutograd")
_LIBRARY.impl("moments", lambda x: x.new_empty(2, x.shape[1], dtype=torch.float64), "Meta")
_LIBRARY.define("normalise(Tensor x, Tensor statistics, Tensor? weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("normalise", _normalise, "CompositeImplicitAutograd")


def _moments_back(args: Mapping[str, Any], _results: Any, gradients: list[Tensor]) -> list[Tensor]:
    """`of_sum + 2 * of_squares * x`, in one pass."""
    x = args["x"]
    of_sum, of_squares = gradients[0].to(x.dtype).unbind()
    return [_affine(x, torch.zeros_like(of_sum), 2 * of_squares, of_sum)]


def _normalise_back(args: Mapping[str, Any], _results: Any, gradients: list[Tensor]) -> list[Tensor]:
    x, (mean, inverse), weight = args["x"], args["statistics"].unbind(), args["weight"]
    ones, none = torch.ones_like(mean), mean.new_empty(0)
    gain = ones if weight is None else weight
    scale = gain * inverse
    of_x, of_scale, of_bias = aten.native_batch_norm_backward.default(
        gradients[0], x, scale, mean, ones, none, none, False, 0.0, [True] * 3
    )
    of_statistics, of_weight = torch.stack([-of_bias * scale, of_scale * gain]), of_scale * inverse
    return [of_x, of_statistics, *[of_weight] * (weight is not None), *[of_bias] * (args["bias"] is not None)]


def decompose(builder: Builder, op: Op) -> list[Value | None]:
    """For any of torch's batch norms."""
    dtype = torch.promote_types(op["input"].tensor_dtype, torch.float32)
    x, running = builder.cast(op["input"], dtype), [op.args.get("running_mean"), op.args.get("running_var")]

    def moved(old: Value | None, new: Value) -> Value | None:
        if old is None:
            return None
        new = builder.cast(builder.call(aten.detach.default, new), old.tensor_dtype)
        kept = builder.call(aten.mul.Tensor, old, 1 - op["momentum"])
        return builder.call(aten.add.Tensor, kept, new, alpha=op["momentum"])

    if op.args.get("training", False):
        count = x.numel // x.shape[1]
        sums = builder.create("meshpass.moments", [((2, x.shape[1]), torch.float64, None)], None, MOMENTS, x=x).result
        mean, squares = builder.call_op(aten.unbind.int, divided(builder, sums, count, torch.float64)).results
        variance = builder.call(aten.addcmul.default, squares, mean, mean, value=-1)
        variance = builder.call(aten.clamp.default, variance, 0)
        if running[1] is not None:
            running = [moved(running[0], mean), moved(running[1], _unbiased(builder, sums, mean, count))]
    else:
        mean, variance = (builder.cast(value, dtype) for value in running if value is not None)
    inverse = builder.call(aten.rsqrt.default, builder.call(aten.add.Tensor, variance, op["eps"]))
    args = {name: op[name] and builder.cast(op[name], dtype) for name in ("weight", "bias")}
    stacked = builder.cast(builder.call(aten.stack.default, [mean, inverse]), dtype)
    result = builder.create(
        "meshpass.normalise", [(x.shape, dtype, None)], None, NORMALISE, x=x, statistics=stacked, **args
    ).result
    return [builder.cast(result, op["input"].tensor_dtype), None, None, *running]


def _unbiased(builder: Builder, sums: Value, mean: Value, count: int) -> Value:
    """Only the sums are divided by a count, since that is how ranks with shares of their own find the global one."""
    over_fewer = divided(builder, sums, count, torch.float64, int(count != 1))
    first, second = builder.call_op(aten.unbind.int, over_fewer).results
    return builder.call(aten.addcmul.default, second, first, mean, value=-1)


MOMENTS, NORMALISE = torch.ops.meshpass.moments.default, torch.ops.meshpass.normalise.default

RECORDS = [
    ("meshpass.moments", OpRecord(lambda op: Rule.of(op, ["nc..."], ["_c"]), None, "full", _moments_back)),
    (
        "meshpass.normalise",
        OpRecord(lambda op: Rule.of(op, ["nc...", "_c", "c", "c"], ["nc..."]), None, "full", _normalise_back),
    ),
]

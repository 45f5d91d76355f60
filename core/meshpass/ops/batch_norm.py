"""Batch norm as two fused kernels with one sum between them, so that its statistics are those of all ranks.

`moments` gives each channel's sum and sum of squares, and `normalise` applies a mean and an inverse standard deviation.
Those two carry no gradient: backward goes straight to the `means` that they were made from, in far fewer kernels.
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
    return aten.native_batch_norm.default(x, scale, bias, mean, _filled(mean, 1), False, 0.0, 0.0)[0]  # type: ignore[no-any-return]


def _filled(like: Tensor, number: float) -> Tensor:
    """It reads no tensor, so it is made once."""
    return torch.full(like.shape, number, dtype=like.dtype, device=like.device)


def _normalise(x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Any) -> Tensor:
    return _affine(x, mean, inverse if weight is None else inverse * weight, bias)


_LIBRARY = torch.library.Library("meshpass", "FRAGMENT")
_LIBRARY.define("moments(Tensor x) -> Tensor")
_LIBRARY.impl("moments", _moments, "CompositeExplicitAutograd")
_LIBRARY.impl("moments", lambda x: x.new_empty(2, x.shape[1], dtype=torch.float64), "Meta")
_LIBRARY.define(
    "normalise(Tensor x, Tensor mean, Tensor inverse, Tensor? weight, Tensor? bias, Tensor? means, bool is_alone)"
    " -> Tensor"
)
_LIBRARY.impl("normalise", _normalise, "CompositeImplicitAutograd")


def _moments_back(args: Mapping[str, Any], _results: Any, gradients: list[Tensor]) -> list[Tensor]:
    """`of_sum + 2 * of_squares * x`, in one pass."""
    x = args["x"]
    of_sum, of_squares = gradients[0].to(x.dtype).unbind()
    return [_affine(x, _filled(of_sum, 0), 2 * of_squares, of_sum)]


def _normalise_back(args: Mapping[str, Any], _results: Any, gradients: list[Tensor]) -> list[Tensor | None]:
    x, mean, inverse, weight = args["x"], args["mean"], args["inverse"], args["weight"]
    ones, none, of_means = _filled(mean, 1), torch.zeros(0, dtype=mean.dtype, device=mean.device), []
    if args["is_alone"]:
        of_x, of_weight, of_bias = aten.native_batch_norm_backward.default(
            gradients[0], x, ones if weight is None else weight, None, None, mean, inverse, True, 0.0, [True] * 3
        )
    else:
        scale = inverse if weight is None else inverse * weight
        of_x, of_scale, of_bias = aten.native_batch_norm_backward.default(
            gradients[0], x, scale, mean, ones, none, none, False, 0.0, [True] * 3
        )
        of_weight = of_scale * inverse
        if args["means"] is not None:
            slope = of_weight * inverse * scale
            of_means = [torch.stack([torch.addcmul(slope * mean, of_bias, scale, value=-1), slope * -0.5]).double()]
    return [of_x, None, None, *[of_weight] * (weight is not None), *[of_bias] * (args["bias"] is not None), *of_means]


def _normalise_rule(op: Op) -> Rule:
    x = "_c" + "_" * (len(op["x"].shape) - 2) if op["is_alone"] else "nc..."
    return Rule.of(op, [x, *("_c" if value is op["means"] else "c" for value in op.operands[1:])], [x])


def note_alone(op: Op) -> None:
    """The statistics of this `normalise` are those of the tensor that a rank has, so one kernel is its backward."""
    if op["means"] is not None:
        op.set_args(means=None, is_alone=True)


def decompose(builder: Builder, op: Op) -> list[Value | None]:
    """For any of torch's batch norms."""
    dtype = torch.promote_types(op["input"].tensor_dtype, torch.float32)
    x, running = builder.cast(op["input"], dtype), [op.args.get("running_mean"), op.args.get("running_var")]

    def moved(old: Value | None, new: Value) -> Value | None:
        if old is None:
            return None
        new = builder.cast(builder.call(aten.detach.default, new), old.tensor_dtype)
        return builder.call(aten.lerp.Scalar, old, new, op["momentum"])

    means = None
    if op.args.get("training", False):
        count = x.numel // x.shape[1]
        sums = builder.create("meshpass.moments", [((2, x.shape[1]), torch.float64, None)], None, MOMENTS, x=x).result
        means = divided(builder, sums, count, torch.float64)
        mean, squares = builder.call_op(aten.unbind.int, builder.call(aten.detach.default, means)).results
        variance = builder.call(aten.addcmul.default, squares, mean, mean, value=-1)
        variance = builder.call(aten.clamp.default, variance, 0)
        if running[1] is not None:
            running = [moved(running[0], mean), moved(running[1], _unbiased(builder, sums, mean, count))]
    else:
        mean, variance = (builder.cast(value, dtype) for value in running if value is not None)
    inverse = builder.call(aten.rsqrt.default, builder.call(aten.add.Tensor, variance, op["eps"]))
    given = {"mean": mean, "inverse": inverse, "weight": op["weight"], "bias": op["bias"]}
    args = {name: value and builder.cast(value, dtype) for name, value in given.items()}
    result = builder.create(
        "meshpass.normalise", [(x.shape, dtype, None)], None, NORMALISE, x=x, **args, means=means, is_alone=False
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
    ("meshpass.normalise", OpRecord(_normalise_rule, None, "full", _normalise_back)),
]

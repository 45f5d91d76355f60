"""Rules for matrix products, convolutions and attention."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from meshpass.ir import Op
from meshpass.ir.record import Flops
from meshpass.layout import Shape
from meshpass.ops import draws
from meshpass.ops.rule import Label, Labels, Rule, broadcast_labels, for_aten


def linear(op: Op) -> Rule | None:
    """`input @ weight.T + bias`."""
    if len(op["weight"].shape) != 2 or (op["bias"] is not None and len(op["bias"].shape) != 1):
        return None
    return Rule.of(op, ["...k", "nk", "n"], ["...n"], linear=[[0, 2], [1, 2]], addends=[2])


def matmul(op: Op) -> Rule:
    """Either side may be a vector; leading dims broadcast."""
    left, right = (len(value.shape) > 1 for value in op.operands)
    operands = ["...mk" if left else "k", "...kn" if right else "k"]
    return Rule.of(op, operands, ["..." + "m" * left + "n" * right], linear=[[0], [1]])


def add_matmul(op: Op) -> Rule:
    """`self + left @ right`, where `self` broadcasts."""
    added = ("", "n", "...mn")[min(len(op["self"].shape), 2)]
    return Rule.of(op, [added, "...mk", "...kn"], ["...mn"], linear=[[0, 1], [0, 2]], addends=[0])


def einsum(op: Op) -> Rule | None:
    """The equation is the rule, if it names its result and takes no diagonal."""
    left, arrow, right = "".join(op["equation"].split()).partition("->")
    terms = left.split(",")
    if not arrow or any(len(set(letters := term.replace("...", ""))) != len(letters) for term in terms):
        return None
    return Rule.of(op, terms, [right], linear=[[i] for i in range(len(terms))])


def convolution(op: Op) -> Rule:
    """Split by sample, or without groups by output or input channel."""
    spatial = "_" * (len(op["weight"].shape) - 2)
    batch = "b" * (len(op["input"].shape) == len(op["weight"].shape))
    if op["groups"] != 1:
        return Rule.of(op, [f"{batch}_{spatial}", f"__{spatial}", "_"], [f"{batch}_{spatial}"])
    channels = "io" if op.args.get("transposed") or "transpose" in op.kind else "oi"
    return Rule.of(op, [f"{batch}i{spatial}", channels + spatial, "o"], [f"{batch}o{spatial}"], addends=[2])


def attention(op: Op) -> Rule | None:
    """Split by sample or head, or by query position unless the causal mask is implied."""
    query, key, value = (op[name].shape for name in ("query", "key", "value"))
    if not len(query) == len(key) == len(value) >= 3 or key[-3] != value[-3]:
        return None
    # With grouped queries, each key head serves a run of query heads.
    heads: Label = [("h", key[-3]), ("g", query[-3] // key[-3])] if query[-3] > key[-3] else "h"
    leading = broadcast_labels(len(query) - 3)
    queries: list[Label] = [*leading, heads, None if op["is_causal"] else "q", None]
    keys: list[Label] = [*leading, "h", None, None]
    operands: list[Labels] = [queries, keys, keys]
    if (mask := op["attn_mask"]) is not None:
        operands.append(queries[len(queries) - len(mask.shape) :])
    return Rule.of(op, operands, [queries])


def recurrent(op: Op) -> Rule | None:
    """Split by sample, which is dim 1 of the states."""
    if "input" not in op.args or len(op["input"].shape) != 3:
        return None
    steps, weights = "b__" if op["batch_first"] else "_b_", ["_" * len(value.shape) for value in op["params"]]
    states = ["_b_"] * (len(op.results) - 1)
    return Rule.of(op, [steps, *states, *weights], [steps, *states])


def _product(left: int) -> Flops:
    def flops(operands: Sequence[Shape], results: Sequence[Shape], _args: Mapping[str, Any]) -> float:
        first, second = operands[left:][:2]
        # A kernel that writes into a given tensor has no result.
        return 2.0 * (math.prod(results[0]) * first[-1] if results else math.prod(first) * second[-1])

    return flops


def _contracted(operands: Sequence[Shape], results: Sequence[Shape], _args: Mapping[str, Any]) -> float:
    """Each dim is in two of the three tensors."""
    return 2.0 * math.sqrt(math.prod(operands[0]) * math.prod(operands[1]) * math.prod(results[0]))


def _einsum_flops(operands: Sequence[Shape], _results: Sequence[Shape], args: Mapping[str, Any]) -> float:
    sizes: dict[str, int] = {}
    for labels, shape in zip(args["equation"].replace(" ", "").split("->")[0].split(","), operands, strict=True):
        head, _, tail = labels.partition("...")
        rest = shape[len(head) : len(shape) - len(tail)]
        dims = (*shape[: len(head)], math.prod(rest), *shape[len(head) + len(rest) :])
        sizes |= {label: max(n, sizes.get(label, 1)) for label, n in zip(f"{head}.{tail}", dims, strict=True)}
    return 2.0 * math.prod(sizes.values())


def _convolution_flops(operands: Sequence[Shape], results: Sequence[Shape], args: Mapping[str, Any]) -> float:
    is_transposed = args.get("transposed", "output_padding" in args)
    return 2.0 * math.prod(operands[0] if is_transposed else results[0]) * math.prod(operands[1][1:])


def _convolution_backward_flops(operands: Sequence[Shape], results: Sequence[Shape], _args: Mapping[str, Any]) -> float:
    return 2.0 * sum(len(shape) > 1 for shape in results) * math.prod(operands[0]) * math.prod(operands[2][1:])


def _attention_flops(operands: Sequence[Shape], _results: Sequence[Shape], args: Mapping[str, Any]) -> float:
    is_backward = "grad_out" in args or "grad_out_" in args
    query, key = operands[is_backward:][:2]
    # Backward makes the scores again, then four gradients.
    return (10.0 if is_backward else 4.0) * math.prod(query) * key[-2] * (0.5 if args.get("is_causal") else 1.0)


ATTENTION_KERNELS = " ".join(
    f"_scaled_dot_product_{name}{part}"
    for name in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    for part in ("", "_backward")
)
_CONVOLUTIONS = "convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
_OF_WEIGHTS: dict[str, Any] = {"precision": "low", "splits_backward": True}

RECORDS = [
    *for_aten("linear", linear, flops=_product(0), **_OF_WEIGHTS),
    *for_aten("matmul mm", matmul, flops=_product(0), **_OF_WEIGHTS),
    *for_aten("bmm mv", matmul, flops=_product(0), precision="low"),
    *for_aten("dot", matmul, flops=_product(0)),
    *for_aten("addmm", add_matmul, flops=_product(1), **_OF_WEIGHTS),
    *for_aten("baddbmm", add_matmul, flops=_product(1), precision="low"),
    *for_aten("addmv addbmm", flops=_product(1), precision="low"),
    *for_aten("_grouped_mm", flops=_product(0)),
    *for_aten("einsum", einsum, flops=_einsum_flops, **_OF_WEIGHTS),
    *for_aten("tensordot", flops=_contracted, precision="low"),
    *for_aten(_CONVOLUTIONS, convolution, flops=_convolution_flops, **_OF_WEIGHTS),
    *for_aten("lstm gru rnn_tanh rnn_relu", recurrent),
    *for_aten("conv_tbc", **_OF_WEIGHTS),
    *for_aten("convolution_backward", flops=_convolution_backward_flops),
    *for_aten(
        "scaled_dot_product_attention", attention, flops=_attention_flops, precision="low", exact_draw=draws.attention
    ),
    *for_aten(ATTENTION_KERNELS, flops=_attention_flops),
]

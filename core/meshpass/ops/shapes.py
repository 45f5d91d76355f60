"""Rules for ops that rearrange elements."""

from __future__ import annotations

import math

from meshpass.ir import Op
from meshpass.layout.symbolic import common_divisor, typical
from meshpass.ops import rewrites
from meshpass.ops.elementwise import identity
from meshpass.ops.normalization import along
from meshpass.ops.rule import Factor, Rule, broadcast_labels, for_aten, labels_except


def reshape(op: Op) -> Rule | None:
    """Both shapes as products of common factors: `[4, 6] -> [2, 12]` is `[a b, c] -> [a, b c]`."""
    shapes = op["self"].shape, op.result.shape
    if op.result.numel == 0:
        return None
    # A dim ends where the product of the dims so far reaches one of these numbers.
    ends = [[math.prod(shape[: dim + 1]) for dim in range(len(shape))] for shape in shapes]
    factors: list[list[list[Factor]]] = [[[] for _ in shape] for shape in shapes]

    def assign(side: int, name: str | None, start: int, stop: int) -> None:
        for dim, end in enumerate(ends[side]):
            if typical(start) < typical(reach := min(end, stop, key=typical)):
                factors[side][dim].append((name, reach // start))
                start = reach

    done = 1
    while typical(done) < typical(op.result.numel):
        name: str | None = f"f{done}"
        ahead = [[end for end in side if typical(end) > typical(done)] for side in ends]
        stop = common_divisor(ahead[0][0], ahead[1][0])
        if stop == done:
            # The shapes disagree, as [2, 3] and [3, 2] do, up to the next end they have in common.
            name, stop = None, next((end for end in ahead[0] if end in ahead[1]), op.result.numel)
        assign(0, name, done, stop)
        assign(1, name, done, stop)
        done = stop
    return Rule.of(op, [factors[0]], [factors[1]], linear=[[0]])


def permute(op: Op) -> Rule:
    """Dims keep their splits as they move."""
    labels = broadcast_labels(len(op["dims"]))
    return Rule.of(op, [labels], [[labels[dim] for dim in op["dims"]]], linear=[[0]])


def cut(op: Op) -> Rule:
    """Slices and splits keep their dim whole."""
    return along(op, [op["dim"]], linear=True)


def select(op: Op) -> Rule:
    """The dim is unsplit in the operand and gone from the results."""
    labels = labels_except(len(op["self"].shape), [op["dim"]])
    return Rule.of(op, [labels], [[label for label in labels if label]] * len(op.results), linear=[[0]])


def join(op: Op) -> Rule:
    """`cat`, `stack` and the scatters of a slice: operands have the result's dims, perhaps less one."""
    labels = labels_except(len(op.result.shape), [op["dim"]])
    fewer = [label for label in labels if label]
    operands = [labels if len(value.shape) == len(labels) else fewer for value in op.operands]
    return Rule.of(op, operands, [labels], linear=[range(len(operands))])


def pad(op: Op) -> Rule:
    """Padding comes in pairs, from the last dim back."""
    amounts, constant = op["pad"], op.args.get("mode", "constant") == "constant"
    return along(op, [-1 - i // 2 for i, amount in enumerate(amounts) if amount or not constant])


def reorder(op: Op) -> Rule | None:
    """`flip` and `roll`. Without dims, `roll` works on the flattened tensor."""
    return along(op, op["dims"], linear=True) if op["dims"] else None


def repeat(op: Op) -> Rule:
    """Each dim is its count times the old one."""
    labels, shape = broadcast_labels(len(op["repeats"])), (*[1] * len(op["repeats"]), *op["self"].shape)
    repeated: list[list[Factor]] = [
        [(None, times), (label, size)]
        for label, times, size in zip(labels, op["repeats"], shape[-len(labels) :], strict=True)
    ]
    return Rule.of(op, [labels[len(labels) - len(op["self"].shape) :]], [repeated], linear=[[0]])


def repeat_interleave(op: Op) -> Rule | None:
    """With a fixed count, the repeated dim is the old one times that count."""
    if len(op.operands) != 1 or op.args.get("dim") is None or op["output_size"] is not None:
        return None
    labels, dim = broadcast_labels(len(op["self"].shape)), op["dim"] % len(op["self"].shape)
    widened: list[Factor] = [(labels[dim], op["self"].shape[dim]), (None, op["repeats"])]
    return Rule.of(op, [labels], [[*labels[:dim], widened, *labels[dim + 1 :]]], linear=[[0]])


RECORDS = [
    *for_aten("reshape", reshape, decompose=rewrites.reshape, rearranges=True, shape_argument="shape"),
    *for_aten("view _unsafe_view squeeze unsqueeze flatten unflatten view_as reshape_as", decompose=rewrites.reshape),
    *for_aten("permute", permute, rearranges=True),
    *for_aten("t transpose", decompose=rewrites.transpose),
    *for_aten("expand", identity, decompose=rewrites.convert, shape_argument="size"),
    *for_aten("expand_as", decompose=rewrites.convert),
    *for_aten("broadcast_tensors", decompose=rewrites.broadcast_each),
    *for_aten("repeat", repeat, decompose=rewrites.repeat),
    *for_aten("repeat_interleave", repeat_interleave),
    *for_aten("slice", cut, decompose=rewrites.whole_slice, keep_samples=rewrites.slice_of_parts),
    *for_aten("split split_with_sizes", cut, decompose=rewrites.split),
    *for_aten("select unbind", select),
    *for_aten("cat", join, decompose=rewrites.cat, keep_samples=rewrites.cat_of_parts),
    *for_aten("slice_scatter", join, decompose=rewrites.slice_scatter),
    *for_aten("stack select_scatter", join),
    *for_aten("pad constant_pad_nd", pad),
    *for_aten("flip roll", reorder),
]

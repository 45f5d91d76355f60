"""Rules for ops that look elements up by index."""

from __future__ import annotations

import torch

from meshpass.ir import Op, Value
from meshpass.ops import rewrites
from meshpass.ops.rule import Labels, Rule, broadcast_labels, for_aten, labels_except
from meshpass.ops.sample_indexing import index_by_sample, put_by_sample, tally


def embedding(op: Op) -> Rule | None:
    """Split by token or by feature. Scaling by frequency needs all the tokens."""
    return None if op["scale_grad_by_freq"] else Rule.of(op, ["_e", "..."], ["...e"])


def one_hot(op: Op) -> Rule:
    """Split by token."""
    return Rule.of(op, ["..."], ["..._"])


def gather_or_scatter(op: Op) -> Rule | None:
    """Other dims than the indexed one may be split, where all the tensors agree on their size."""
    shapes = [value.shape for value in (*op.operands, op.result)]
    if len({len(shape) for shape in shapes}) > 1:
        return None
    uneven = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    labels = labels_except(len(shapes[0]), [op["dim"], *uneven])
    return Rule.of(op, [labels] * len(op.operands), [labels])


def index_select(op: Op) -> Rule | None:
    """The index may be split, but not the dim it picks from."""
    if len(op["index"].shape) != 1 or not op["self"].shape:
        return None
    source = labels_except(len(op["self"].shape), [op["dim"]])
    return Rule.of(op, [source, "i"], [[label or "i" for label in source]])


def index_update(op: Op) -> Rule:
    """`index_copy` and `index_add` need all of the indexed dim."""
    labels = labels_except(len(op["self"].shape), [op["dim"]])
    return Rule.of(op, [labels, "_" * len(op["index"].shape), labels], [labels])


def index(op: Op) -> Rule | None:
    """Advanced indexing: the indices broadcast together and may be split, as may the dims they leave alone."""
    indices = {dim: value for dim, value in enumerate(op["indices"]) if value is not None}
    if any(value.dtype is torch.bool for value in indices.values()):
        return None
    source = [None if dim in indices else f"s{dim}" for dim in range(len(op["self"].shape))]
    picked = broadcast_labels(max(len(value.shape) for value in indices.values()))
    others = [label for label in source if label]
    adjacent = max(indices) - min(indices) == len(indices) - 1
    at = min(indices) if adjacent else 0
    operands: list[Labels] = [source, *["..."] * len(indices)]
    return Rule.of(op, operands, [[*others[:at], *picked, *others[at:]]])


def _by_indices(op: Op) -> list[tuple[Value, int]]:
    return [(index, op["self"].shape[dim]) for dim, index in enumerate(op["indices"]) if index is not None]


def _by_index(op: Op) -> list[tuple[Value, int]]:
    source = op.operands[0]
    return [(op["index"], source.shape[op["dim"]] if "dim" in op.args else source.numel)] if source.shape else []


RECORDS = [
    *for_aten(
        "embedding",
        embedding,
        decompose=rewrites.dense_embedding,
        is_lookup=True,
        picks=lambda op: [(op["indices"], op["weight"].shape[0])],
    ),
    *for_aten("one_hot", one_hot),
    *for_aten("index", index, decompose=index_by_sample, is_lookup=True, picks=_by_indices),
    *for_aten("index_put", decompose=rewrites.fill_by_mask, keep_samples=put_by_sample, picks=_by_indices),
    *for_aten("index_select", index_select, is_lookup=True, picks=_by_index),
    *for_aten("gather", gather_or_scatter, is_lookup=True, picks=_by_index),
    *for_aten("scatter", gather_or_scatter, picks=_by_index),
    *for_aten("scatter_add", gather_or_scatter, precision="full", keep_samples=tally, picks=_by_index),
    *for_aten("scatter_reduce", precision="full", picks=_by_index),
    *for_aten("index_copy", index_update, picks=_by_index),
    *for_aten("index_add", index_update, precision="full", keep_samples=tally, picks=_by_index),
    *for_aten("index_fill index_reduce take put", picks=_by_index),
    *for_aten("masked_scatter", picks=lambda op: [(op["mask"], op["source"].numel)]),
    *for_aten("searchsorted", gives_positions=True),
]

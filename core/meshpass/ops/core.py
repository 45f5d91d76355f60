"""The records of the core's own kinds of op. docs/architecture.md gives the arguments of each."""

from __future__ import annotations

from meshpass.ir import Op, OpRecord
from meshpass.ops import per_rank
from meshpass.ops.elementwise import identity
from meshpass.ops.rule import Rule, labels_except

_LOCAL = "backward slice to_partial square_sum all_reduce all_gather reduce_scatter all_to_all send recv"


def _whole_tensor(op: Op) -> Rule:
    ndim = len(op["value"].shape)
    return Rule.of(op, [labels_except(ndim, range(ndim))], [""])


RECORDS = [
    ("annotate", OpRecord(identity, precision="follow", is_view=True)),
    ("accumulate", OpRecord(identity, precision="full")),
    ("output", OpRecord(precision="full", has_effect=True)),
    ("give", OpRecord(_whole_tensor, has_effect=True, transpose=lambda op: ("cotangent", {"name": op["name"]}))),
    ("cotangent", OpRecord()),
    ("write_state", OpRecord(has_effect=True)),
    ("function", OpRecord(is_random=True)),
    ("island", OpRecord(is_random=True, has_effect=True)),
    ("reshard", OpRecord(precision="follow", spans_meshes=True)),
    ("alias", OpRecord(is_view=True, spans_meshes=True)),
    *((kind, OpRecord(spans_meshes=True)) for kind in ("widen", "take", "assemble", "broadcast", "grad_norm")),
    *((kind, OpRecord(has_effect=True, spans_meshes=True)) for kind in ("update", "wait")),
    *((kind, OpRecord()) for kind in _LOCAL.split()),
    *per_rank.RECORDS,
]

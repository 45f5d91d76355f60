"""The ops at the edges of a per-rank region, and the two collectives that exist only inside one.

`to_local` and `from_local` move nothing: they change which shape and layout a local tensor is taken to have. A
region's other collectives are one of each with a reshard between them, and so are the compiler's usual ones.
"""

from __future__ import annotations

from typing import Any

from meshpass.ir import Op, OpRecord
from meshpass.layout import Shard
from meshpass.ops.elementwise import identity
from meshpass.ops.rule import Rule, labels_except

EDGES = ("to_local", "from_local")


def _edge_rule(op: Op) -> Rule:
    """Other axes may split any dim that the region's own do not, and that does not become ragged here."""
    cut = [placement.dim for placement in op["placements"].values() if isinstance(placement, Shard)]
    cut += [dim for dim, size in enumerate(op.result.shape) if size != op["value"].shape[dim]]
    labels = labels_except(len(op.result.shape), cut)
    return Rule.of(op, [labels], [labels], linear=[{0}])


def _exchange_rule(op: Op) -> Rule:
    return Rule.of(op, ["_...", "__"], ["_..."], linear=[{0}])


def _other_edge(op: Op) -> tuple[str, dict[str, Any]]:
    return EDGES[op.kind == "to_local"], {"placements": op["placements"]}


def _shift_back(op: Op) -> tuple[str, dict[str, Any]]:
    if isinstance(offset := op["offset"], int):
        return "shift", {"axes": op["axes"], "offset": -offset}
    back = {(index + own) % len(offset): -own for index, own in enumerate(offset)}
    return "shift", {"axes": op["axes"], "offset": tuple(back[index] for index in range(len(offset)))}


def _send_back(op: Op) -> tuple[str, dict[str, Any]]:
    return "exchange", {"counts": op["counts"], "axes": op["axes"], "returns": not op["returns"]}


RECORDS = [
    *((kind, OpRecord(_edge_rule, precision="follow", is_view=True, transpose=_other_edge)) for kind in EDGES),
    ("shift", OpRecord(identity, precision="follow", transpose=_shift_back)),
    ("exchange", OpRecord(_exchange_rule, precision="follow", transpose=_send_back)),
    *((kind, OpRecord(is_view=True, spans_meshes=True)) for kind in ("join", "part")),
]

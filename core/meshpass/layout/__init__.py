"""Meshes, placements, dist attributes, and which elements a rank holds."""

from meshpass.layout.dist_attr import BATCH_AXIS, DistAttr, in_cutting_order
from meshpass.layout.mesh import ProcessMesh
from meshpass.layout.placement import Partial, PerRank, Placement, Replicate, Shard, parse_placement
from meshpass.layout.shards import (
    Box,
    Cut,
    Shape,
    already_holds,
    axis_owners,
    box_index,
    box_shape,
    chunk,
    equivalent,
    held_box,
    largest_shard,
    local_factors,
    local_shape,
    overlap,
)
from meshpass.layout.spec import Spec, resolve_spec
from meshpass.layout.symbolic import SymbolicSize, typical

__all__ = [
    "BATCH_AXIS",
    "Box",
    "Cut",
    "DistAttr",
    "Partial",
    "PerRank",
    "Placement",
    "ProcessMesh",
    "Replicate",
    "Shape",
    "Shard",
    "Spec",
    "SymbolicSize",
    "already_holds",
    "axis_owners",
    "box_index",
    "box_shape",
    "chunk",
    "equivalent",
    "held_box",
    "in_cutting_order",
    "largest_shard",
    "local_factors",
    "local_shape",
    "overlap",
    "parse_placement",
    "resolve_spec",
    "typical",
]

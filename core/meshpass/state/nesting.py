"""Keeping a shard that lies inside another shard of the same tensor as a view of it."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import permutations

import torch

from meshpass.layout import DistAttr, Shape, box_index, held_box, overlap


def nested_views(
    tensors: Mapping[str, torch.Tensor], layouts: Mapping[str, DistAttr], shape: Shape, rank: int
) -> dict[str, torch.Tensor]:
    """A view to stand for each copy that is a contiguous part of a larger one, as a ZeRO shard is of a split weight."""
    boxes = {name: held_box(shape, dist, rank) for name, dist in layouts.items() if rank in dist.mesh}
    views = {}
    for inner, outer in permutations(sorted(boxes, key=lambda name: tensors[name].numel()), 2):
        small, large = tensors[inner], tensors[outer]
        if small.dtype != large.dtype or not 0 < small.numel() < large.numel():
            continue
        common = overlap(boxes[outer], boxes[inner])
        if common is not None and all(len(runs) == 1 for runs in common[0]):
            view = large[box_index(common[0])]
            if view.shape == small.shape and view.is_contiguous():
                views[inner] = view
    return views

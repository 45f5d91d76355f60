"""From samples to a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch.utils.data import default_collate

from meshpass._torch import tree_flatten, tree_leaves
from meshpass.errors import BatchError
from meshpass.state.seeding import seeded

Collate = Callable[[list[Any]], Any]


def collate(samples: list[Any]) -> Any:
    """As torch's, but a column of lists of numbers, as a tokenized dataset has, becomes one tensor with a row each."""
    if not isinstance(samples[0], Mapping):
        return default_collate(samples)
    batch = {}
    for key, first in samples[0].items():
        column = [sample[key] for sample in samples]
        leaves = tree_leaves(first) if isinstance(first, list) else []
        try:
            is_numbers = leaves and all(isinstance(leaf, int | float) for leaf in leaves)
            batch[key] = torch.tensor(column) if is_numbers else default_collate(column)
        except (ValueError, RuntimeError) as error:
            raise BatchError(
                f"The samples' {key!r} cannot be stacked: {error}\n  Pad them, or pass a collate_fn that does."
            ) from None
    return batch


def leaves_of(batch: Any) -> tuple[list[Any], Any]:
    """The entries and the structure of a batch, which may be any mapping."""
    return tree_flatten(dict(batch) if isinstance(batch, Mapping) else batch)


def keeps_rows_apart(function: Collate, samples: list[Any]) -> bool:
    """Whether each sample's row is what it would be alone, but for padding on the right. It is tried on copies."""
    try:
        function = deepcopy(function)
        with seeded(0):
            whole, structure = leaves_of(function(deepcopy(samples)))
        for row, sample in enumerate(samples):
            with seeded(1, row):
                alone, form = leaves_of(function([deepcopy(sample)]))
            for rows, one in zip(whole, alone, strict=True):
                same = rows[(row, *map(slice, one.shape[1:]))]
                if form != structure or (len(rows), len(one)) != (len(samples), 1) or not torch.equal(same, one[0]):
                    return False
    except Exception:  # It may need a full batch, or give entries that are no tensors.
        return False
    return True

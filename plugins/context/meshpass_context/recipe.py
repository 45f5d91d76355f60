"""A mask as a formula, so that any block of it can be computed alone.

A recipe is JSON text: a list of element-wise steps, each `[op, dtype, arguments]`. It is applied to *terms*, which are
0-d or `[batch, heads, queries, keys]` with any of those 1. `{"slot": 3}` is an argument that is a tensor: the terms
come first and then the steps' results, of which the last is the mask.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch


def is_constant(argument: Any) -> bool:
    """Whether a recipe can hold this argument."""
    return argument is None or isinstance(argument, bool | int | float | str | torch.dtype)


def write(steps: Sequence[tuple[object, torch.dtype, dict[str, Any]]]) -> str:
    """The recipe of these steps."""
    named = [(str(target), dtype, arguments) for target, dtype, arguments in steps]
    return json.dumps(named, separators=(",", ":"), default=lambda dtype: {"dtype": str(dtype).rpartition(".")[2]})


@lru_cache(maxsize=256)
def _read(recipe: str) -> list[tuple[Any, torch.dtype, dict[str, Any]]]:
    def as_dtype(found: dict[str, Any]) -> Any:
        return getattr(torch, found["dtype"]) if isinstance(found.get("dtype"), str) else found

    steps = []
    for name, dtype, arguments in json.loads(recipe, object_hook=as_dtype):
        target: Any = torch.ops
        for part in name.split("."):
            target = getattr(target, part)
        steps.append((target, dtype, arguments))
    return steps


def block_of(recipe: str, terms: Sequence[torch.Tensor], queries: slice, keys: slice) -> torch.Tensor:
    """The mask for these positions, in 4 dims. It has size 1 along those that it does not change along."""
    slots = [_cut(_cut(term, 2, queries), 3, keys) for term in terms]
    for target, dtype, arguments in _read(recipe):
        given = {name: slots[arg["slot"]] if isinstance(arg, dict) else arg for name, arg in arguments.items()}
        slots.append(target(**given).to(dtype))
    return slots[-1][(None,) * (4 - slots[-1].ndim)]


def _cut(term: torch.Tensor, dim: int, span: slice) -> torch.Tensor:
    return term.narrow(dim, span.start, span.stop - span.start) if term.ndim and term.shape[dim] > 1 else term

"""What forward assigns to Python state. Capture undoes it, and each step does it again."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, Literal

import torch
from torch import nn

from meshpass._torch import FakeTensor
from meshpass.capture.guards.holders import MISSING, Holder, like_tuple
from meshpass.capture.guards.numbers import Number, Values
from meshpass.capture.guards.walk import PLAIN
from meshpass.capture.placeholders import placeholder
from meshpass.errors import CaptureError

_DEEPEST = 8

Make = Callable[["Results"], Any]
"""Gives the value that a step assigns."""


@dataclass
class Results:
    """What a step's assignments are made from: its inputs, its outputs and the model's own tensors."""

    values: Values
    outputs: Mapping[str, torch.Tensor]
    tensor_named: Callable[[str], torch.Tensor]
    device: torch.device


@dataclass
class Write:
    """A change to one holder: some entries set, all of them replaced, or some appended."""

    path: str
    how: Literal["put", "fill", "extend"]
    entries: dict[Any, Make]


@dataclass
class Writes:
    """All that one run of forward assigned.

    Attributes:
        kept: the traced tensors that the program has to return for it, by the names of those outputs.
        tensor_paths: where tensors were put. The next capture takes what is there as inputs.
        is_portable: the values belong to no one copy of the model, as a hook would.
    """

    changes: list[Write] = field(default_factory=list)
    kept: dict[str, torch.Tensor] = field(default_factory=dict)
    tensor_paths: set[str] = field(default_factory=set)
    is_portable: bool = True

    def apply(self, holders: Mapping[str, Holder], results: Results) -> None:
        """Make the assignments."""
        for change in self.changes:
            holder, entries = holders[change.path], {key: make(results) for key, make in change.entries.items()}
            if change.how == "fill":
                holder.fill(entries)
            elif change.how == "extend":
                holder.target.extend(entries.values())
            else:
                for key, value in entries.items():
                    holder.put(key, value)


class Recipes:
    """Turns the values that forward assigned under capture into ways of making the real ones."""

    def __init__(self, writes: Writes, own: Mapping[int, str], existing: Collection[int]) -> None:
        self._writes, self._own, self._existing = writes, own, existing

    def of(self, value: Any, path: str, is_wanted: Callable[[torch.Tensor], bool]) -> Make:
        """`is_wanted` says whether a step has to compute a tensor in `value`, or may leave a placeholder."""
        seen: set[int] = set()

        def recipe(item: Any, depth: int) -> Make | None:
            kind = type(item)
            if kind is Number:
                return lambda results: item.formula.at(results.values)
            if issubclass(kind, torch.SymInt | torch.SymFloat):
                raise CaptureError(f"forward keeps a size in {path}, so that size cannot stay open.")
            if issubclass(kind, torch.Tensor):
                return self._of_tensor(item, path, is_wanted)
            if issubclass(kind, PLAIN) or item is MISSING:
                return None
            self._writes.is_portable &= issubclass(kind, tuple)
            is_closed = issubclass(kind, type | ModuleType | FunctionType) or id(item) in self._existing
            if is_closed or id(item) in seen or depth > _DEEPEST:
                return None
            seen.add(id(item))
            parts = {key: made for key, entry in _entries(item).items() if (made := recipe(entry, depth + 1))}
            seen.remove(id(item))
            return _around(item, parts) if parts else None

        return recipe(value, 0) or (lambda _: value)

    def _of_tensor(self, tensor: torch.Tensor, path: str, is_wanted: Callable[[torch.Tensor], bool]) -> Make | None:
        if (own := self._own.get(id(tensor))) is not None:
            return lambda results: results.tensor_named(own)
        if not isinstance(tensor, FakeTensor) and id(tensor) in self._existing:
            self._writes.is_portable = False
            return None
        if isinstance(tensor, nn.Parameter):
            raise CaptureError(
                f"forward makes the parameter {path}.\n  Run one batch through the model before making its optimizer."
            )
        if not all(isinstance(size, int) for size in tensor.shape):
            raise CaptureError(f"forward keeps a tensor in {path}, so its sizes cannot stay open.")
        name, shape, dtype = f"(kept {len(self._writes.kept)})", tuple(tensor.shape), tensor.dtype
        self._writes.tensor_paths.add(path)
        if is_wanted(tensor):
            self._writes.kept[name] = tensor
        else:
            name = ""
        why = (
            f"{path} is assigned in forward, and the compiled step did not keep its values.\n"
            "  To read it between steps, assign it with .detach() or report it with auto.fetch. Where micro-batches "
            "are averaged, carry it in a buffer, or use accumulate_steps: 1."
        )

        def make(results: Results) -> torch.Tensor:
            if name in results.outputs:
                return results.outputs[name].to(dtype)
            return placeholder(shape, dtype, results.device, why)

        return make


def _entries(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, dict):
        return item
    return dict(enumerate(item)) if isinstance(item, list | tuple | deque) else getattr(item, "__dict__", {})


def _around(item: Any, parts: dict[Any, Make]) -> Make:
    """The first step fills the object itself, since a hook made beside it may refer to it. Later ones fill copies."""
    unused = [item]

    def make(results: Results) -> Any:
        made = {key: part(results) for key, part in parts.items()}
        if isinstance(item, tuple):
            return like_tuple(item, (made.get(position, entry) for position, entry in enumerate(item)))
        whole = unused.pop() if unused else copy.copy(item)
        for key, entry in made.items():
            (whole if isinstance(whole, dict | list | deque) else vars(whole))[key] = entry
        return whole

    return make

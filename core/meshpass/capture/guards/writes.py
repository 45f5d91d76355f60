"""What forward assigns to Python state. Capture undoes it, and each step does it again."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, Literal

import torch
from torch import nn

from meshpass._torch import FakeTensor, example_size, is_from_data
from meshpass.capture.guards.holders import MISSING, Holder, like_tuple
from meshpass.capture.guards.numbers import Number, Values
from meshpass.capture.guards.texts import MARKER, Texts, shows_a_value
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
        output: repeats each call that printed or logged a value.
        is_portable: the values belong to no one copy of the model, as a hook would.
    """

    changes: list[Write] = field(default_factory=list)
    kept: dict[str, torch.Tensor] = field(default_factory=dict)
    tensor_paths: set[str] = field(default_factory=set)
    is_portable: bool = True
    texts: Texts = field(default_factory=Texts)
    output: list[Make] = field(default_factory=list)

    def apply(self, holders: Mapping[str, Holder], results: Results) -> None:
        """Make the assignments."""
        for show in self.output:
            show(results)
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
                return self._of_number(item)
            if issubclass(kind, torch.Tensor):
                return self._of_tensor(item, path, is_wanted)
            if kind is str and MARKER.search(item):
                return self._of_text(item, path)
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

    def of_output(self) -> None:
        """Have each step print and log what the capture held back."""
        for function, args, kwargs in self._writes.texts.calls:
            given = [self.of(arg, "", lambda _: True) if shows_a_value(arg) else None for arg in args]
            plain = [None if make else arg for make, arg in zip(given, args, strict=True)]
            self._writes.output.append(partial(_call_with, partial(function, **kwargs), given, plain))
        self._writes.tensor_paths.discard("")

    def _of_text(self, text: str, path: str) -> Make:
        shown = {found[0]: self._writes.texts.values[int(found[1])] for found in MARKER.finditer(text)}
        parts = {marker: (self.of(value, path, lambda _: True), show) for marker, (value, show) in shown.items()}
        return lambda results: MARKER.sub(lambda found: parts[found[0]][1](parts[found[0]][0](results)), text)

    def _of_number(self, number: torch.SymInt | torch.SymFloat) -> Make:
        name, is_whole = f"(kept number {len(self._writes.kept)})", isinstance(number, torch.SymInt)
        self._writes.kept[name] = torch.scalar_tensor(number, dtype=torch.float64)  # type: ignore[arg-type]
        return lambda results: round(results.outputs[name].item()) if is_whole else results.outputs[name].item()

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
        is_ragged = any(map(is_from_data, tensor.shape))
        name, shape, dtype = (
            f"(kept {len(self._writes.kept)})",
            (0,) if is_ragged else tuple(map(example_size, tensor.shape)),
            tensor.dtype,
        )
        self._writes.tensor_paths.add(path)
        if not is_ragged and is_wanted(tensor):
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


def _call_with(function: Callable[..., Any], given: list[Make | None], plain: list[Any], results: Results) -> None:
    function(*(make(results) if make else arg for make, arg in zip(given, plain, strict=True)))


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

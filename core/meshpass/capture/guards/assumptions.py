"""What one capture took for granted about Python state. It speaks of paths, so it serves any copy of the model."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from meshpass._torch import real_tensors, version
from meshpass.capture.guards.numbers import Conditions, Formula, Values
from meshpass.capture.guards.walk import Event
from meshpass.capture.guards.writes import Writes


class HostInputs:
    """Tensors that the program holds as constants, and that are filled from Python state before each step."""

    def __init__(self, device: torch.device) -> None:
        self.values: Values = {}
        self.tensors: dict[tuple[Formula, torch.dtype], torch.Tensor] = {}
        self.passed: list[Formula] = []  # These reach an autograd function as numbers.
        self.device = device
        self._filled: dict[tuple[Formula, torch.dtype], Any] = {}

    def tensor(self, formula: Formula, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> torch.Tensor:
        """The tensor that will hold a formula's result."""
        if (formula, dtype) not in self.tensors:
            with real_tensors():
                self.tensors[formula, dtype] = torch.zeros(shape, dtype=dtype, device=self.device)
        return self.tensors[formula, dtype]

    def fill(self, values: Values) -> None:
        """Bring the tensors up to date, without waiting for the device."""
        self.values = values
        for key, tensor in self.tensors.items():
            value = key[0].at(values)
            if not isinstance(value, torch.Tensor):
                tensor.fill_(value)
                continue
            stamp = None if value.is_inference() else (version(value), value.data_ptr())
            source, before = self._filled.get(key, (None, None))
            if source is not value or stamp is None or stamp != before:
                tensor.copy_(value.detach())
                self._filled[key] = value, stamp


@dataclass
class Assumptions:
    """The result of watching one run of the model's Python.

    Attributes:
        opened: the paths at and under which numbers and tensors were taken as inputs.
        events: what the code did, from which a `Walk` finds the state again.
        loose: the paths whose values the program does not depend on, or takes as inputs, each with its `kind_of`.
        unread: the paths that the step only assigns to.
        read_values: the paths of outside tensors whose values Python took, as with `item`.
        outside_parameters: the tensors outside the model that plain PyTorch would give a gradient.
        reads_flags: the code asked which of the model's tensors need a gradient.
        uses_outside_tensors: the program has the values of a tensor that is neither the model's nor the batch's.
    """

    inputs: HostInputs
    opened: frozenset[str] = frozenset()
    events: list[Event] = field(default_factory=list)
    loose: dict[str, Hashable] = field(default_factory=dict)
    unread: set[str] = field(default_factory=set)
    conditions: Conditions = field(default_factory=dict)
    writes: Writes = field(default_factory=Writes)
    read_values: set[str] = field(default_factory=set)
    outside_parameters: dict[str, torch.Tensor] = field(default_factory=dict)
    reads_flags: bool = False
    uses_outside_tensors: bool = False
    warnings: list[str] = field(default_factory=list)


ANYTHING, ANY_TENSOR = "anything", "any tensor"


def kind_of(value: Any, like: Hashable = None) -> Any:
    """What a program that takes `value` as an input depends on. `like` is the kind that it is to be compared with."""
    if like == ANYTHING:
        return ANYTHING if value is not None else None
    if isinstance(value, torch.Tensor):
        return ANY_TENSOR if like == ANY_TENSOR else (type(value), value.shape, value.dtype)
    return type(value)

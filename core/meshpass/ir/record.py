"""What the compiler knows of a kind of op. Passes ask the record, and so work on a plugin's ops too."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from meshpass._torch import OpOverload
from meshpass.layout import Shape

Flops = Callable[[Sequence[Shape], Sequence[Shape], Mapping[str, Any]], float]
"""Counts multiplications plus additions, from the local shapes of operands and results and the arguments by name."""

Backward = Callable[[Mapping[str, Any], list[torch.Tensor], list[torch.Tensor]], Sequence[torch.Tensor | None]]
"""From the arguments by name, the results and their gradients, all local tensors, to a gradient for each operand."""


@dataclass(frozen=True)
class OpRecord:
    """Everything about one kind of op. Every field may be left out.

    Example:
        >>> OpRecord(rule=lambda op: Rule.of(op, ["..."], ["..."]), precision="follow")

    Attributes:
        rule: gives the op's `Rule`: how it may be split, and in which operands it is linear. Without, it replicates.
        flops: its matrix arithmetic. Without, it costs what reading and writing its tensors does.
        precision: under amp it runs in the `low` precision, in `full` float32, or in whichever its operands have
            (`follow`). Without, it keeps the dtypes that it was captured with.
        backward: its gradient, in plain torch. Without, it is torch's autograd formula.
        decompose: given a builder and the op, returns the values that replace its results, or None to keep it.
        keep_samples: as `decompose`, but only where the op's own rule would gather the samples.
        has_effect: it must run exactly once, whether or not a result is used, as an op that mutates must.
        is_view: its results share their memory with its first operand.
        is_random: it may draw random numbers.
        exact_draw: as `decompose`, for `rng: exact`.
        is_pointwise: each element of a result depends on the same element of each operand.
        is_cast: it only changes the dtype.
        is_lookup: it reads only as much as it returns.
        rearranges: it has each element of its operand exactly once.
        promotes: it takes operands of different dtypes.
        adds: it gives the sum or the difference of `self` and `other`.
        gives_positions: a result numbers elements of its operand, as `argmax` does.
        picks: gives each operand that numbers entries along a dim, with the size of that dim.
        ignores: gives operands, each with a number. Where one has that number, its row of the results is zero, or adds
            nothing to them, whatever the other operands hold: a loss's `target` and `ignore_index`.
        keeps_dtype: the arguments that amp leaves as they are, whatever the op's precision.
        splits_backward: the gradient of a weight is worth an op of its own, which a schedule may put off.
        shape_argument: the argument that spells out the result's shape, and must follow it when the op is split.
        transpose: for the core's own linear ops; gives the kind and the arguments of the op that is its backward.
        spans_meshes: for the core's own ops; operands or results may lie on other meshes than the op.
    """

    rule: Callable[[Any], Any] | None = None
    flops: Flops | None = None
    precision: Literal["low", "full", "follow"] | None = None
    backward: Backward | None = None
    decompose: Callable[[Any, Any], Any] | None = None
    has_effect: bool = False
    is_view: bool = False
    is_random: bool = False
    exact_draw: Callable[[Any, Any], Any] | None = None
    is_pointwise: bool = False
    is_cast: bool = False
    is_lookup: bool = False
    rearranges: bool = False
    promotes: bool = False
    adds: bool = False
    gives_positions: bool = False
    picks: Callable[[Any], Sequence[tuple[Any, int]]] | None = None
    splits_backward: bool = False
    shape_argument: str | None = None
    transpose: Callable[[Any], tuple[str, dict[str, Any]]] | None = None
    spans_meshes: bool = False
    keep_samples: Callable[[Any, Any], Any] | None = None
    ignores: Callable[[Any], Sequence[tuple[Any, int]]] | None = None
    keeps_dtype: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.precision not in (None, "low", "full", "follow"):
            raise ValueError(f"An OpRecord's precision is 'low', 'full' or 'follow', not {self.precision!r}.")


class OpTable:
    """Records by op kind, such as `aten.linear`. What torch declares of an overload needs no entry."""

    def __init__(self, records: Mapping[str, OpRecord] | None = None) -> None:
        self.records = dict(records or {})
        self._complete: dict[tuple[str, OpOverload | None], OpRecord] = {}

    def of(self, kind: str, target: OpOverload | None = None) -> OpRecord:
        """The record of a kind, with what the schema and the tags of `target` add to it."""
        if (found := self._complete.get((kind, target))) is None:
            found = self.records.get(kind, _UNKNOWN)
            if found.precision is None and "." in kind:
                found = replace(found, precision=self._usual_precision(kind))
            if target is not None:
                found = replace(
                    found,
                    is_view=found.is_view or target.is_view,
                    is_random=found.is_random or torch.Tag.nondeterministic_seeded in target.tags,
                    is_pointwise=found.is_pointwise or torch.Tag.pointwise in target.tags,
                )
            self._complete[kind, target] = found
        return found

    def _usual_precision(self, kind: str) -> Literal["full", "follow"] | None:
        """Nothing says that another library's op has a half-precision kernel, unless it stands in for one of ATen's."""
        namespace, _, name = kind.rpartition(".")
        if name.endswith("_loss") or name.strip("_").startswith(("linalg_", "fft_", "special_")):
            return "full"
        return "follow" if namespace == "aten" or hasattr(torch.ops.aten, name) else None


_UNKNOWN = OpRecord()
BUILTIN_RECORDS = OpTable()
"""The records that need no plugin. Importing `meshpass.ops` fills it."""

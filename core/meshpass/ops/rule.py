"""Einsum-like descriptions of how an op may be split."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

from meshpass.errors import CompileError
from meshpass.ir import Op, OpDist, OpRecord
from meshpass.layout import Partial, Placement, ProcessMesh, Replicate, Shape, Shard
from meshpass.layout.dist_attr import laid_in_order
from meshpass.layout.symbolic import common_divisor

Factor = tuple[str | None, int]
"""A name and a size. A factor without a name stays unsplit."""

Dims = tuple[tuple[Factor, ...], ...]
"""The factors of each dim of a tensor, outermost first."""

Label = str | Sequence[Factor] | None
Labels = str | Sequence[Label]


@dataclass(frozen=True, slots=True)
class Split:
    """Split `factor`, itself seen as `[outer, n, inner]`, along a mesh axis."""

    factor: str
    outer: int = 1
    inner: int = 1


@dataclass(frozen=True, slots=True)
class PassPartial:
    """Take these operands as partial sums along a mesh axis, and give partial sums."""

    operands: frozenset[int]


Choice = Split | PassPartial | None
"""What an op does along one mesh axis. None is to run replicated on every rank."""


@dataclass(frozen=True)
class Rule:
    """How an op may be split. One choice for each mesh axis fixes all of its layouts.

    A result that lacks a factor is reduced over it, so splitting that factor makes it partial.

    Attributes:
        linear: sets of operands in which the op is jointly linear: `{0, 1}` for add, `{0}` and `{1}` for mul.
        addends: operands added after the reduction, such as a bias, which only one rank may add.
    """

    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    linear: tuple[frozenset[int], ...] = ()
    addends: frozenset[int] = frozenset()
    reduction: str = "sum"

    @classmethod
    def of(
        cls,
        op: Op,
        operands: Sequence[Labels],
        results: Sequence[Labels],
        *,
        linear: Iterable[Iterable[int]] = (),
        addends: Iterable[int] = (),
        reduction: str = "sum",
    ) -> Rule:
        """The rule with these labels for the dims of each operand and result.

        Labels are text, such as `"...k_"`: a letter names a factor, `_` is a dim that stays unsplit, and
        `...` stands for leading dims that broadcast. Or they are a list with a name, None, or a list of
        `(name, size)` factors for each dim. Spare labels, for optional operands that are absent, are ignored.
        """
        if len(operands) < len(op.operands) or len(results) != len(op.results):
            raise CompileError(f"The rule of {op} does not label each of its operands and results.")
        present = frozenset(range(len(op.operands)))
        # Rounding to an integer or a truth value is not linear, whatever the op.
        inexact = any(v.is_differentiable for v in op.operands) and not all(v.is_differentiable for v in op.results)
        inexact |= any(value.dtype is torch.bool for value in op.results)
        sets = [] if inexact else [frozenset(group) & present for group in linear]
        rule = cls(
            tuple(_dims(op, labels, v.shape) for labels, v in zip(operands, op.operands, strict=False)),
            tuple(_dims(op, labels, v.shape) for labels, v in zip(results, op.results, strict=True)),
            tuple(group for group in sets if all(op.operands[i].dtype is not torch.bool for i in group)),
            frozenset(addends) & present,
            reduction,
        )
        sizes = rule.factors
        for name, size in rule._named_factors():
            if sizes[name] != size:
                raise CompileError(f"The rule of {op} gives the factor {name!r} the sizes {size} and {sizes[name]}.")
        return rule

    def _named_factors(self) -> list[tuple[str, int]]:
        tensors = (*self.operands, *self.results)
        return [(name, size) for dims in tensors for dim in dims for name, size in dim if name is not None]

    @property
    def factors(self) -> dict[str, int]:
        """The size of each factor that may be split."""
        return dict(self._named_factors())

    def is_reduced(self, factor: str) -> bool:
        """Whether splitting `factor` makes a result partial."""
        return any(_shard(dims, Split(factor)) is None for dims in self.results)

    def placements(self, choice: Choice) -> tuple[list[Placement], list[Placement]]:
        """What `choice` needs of each operand and gives each result."""
        if choice is None:
            return [Replicate()] * len(self.operands), [Replicate()] * len(self.results)
        if isinstance(choice, PassPartial):
            taken: list[Placement] = [
                Partial() if i in choice.operands else Replicate() for i in range(len(self.operands))
            ]
            return taken, [Partial()] * len(self.results)
        once = self.addends if self.is_reduced(choice.factor) else frozenset()
        return (
            [_shard(dims, choice) or (Partial() if i in once else Replicate()) for i, dims in enumerate(self.operands)],
            [_shard(dims, choice) or Partial(self.reduction) for dims in self.results],
        )

    def op_dist(self, mesh: ProcessMesh, choices: Mapping[str, Choice]) -> OpDist:
        """The dist attribute that follows from a choice for each axis."""
        by_axis = [self.placements(choices.get(axis)) for axis in mesh.dim_names]
        return OpDist(
            mesh,
            tuple(laid_in_order(mesh, tuple(taken[i] for taken, _ in by_axis)) for i in range(len(self.operands))),
            tuple(laid_in_order(mesh, tuple(given[i] for _, given in by_axis)) for i in range(len(self.results))),
        )

    @staticmethod
    def split_for(dims: Dims, shard: Shard, count: int) -> Split | None:
        """The split that gives a tensor with `dims` the same `count` shards as `shard`, if there is one."""
        factors = dims[shard.dim]
        total = math.prod(size for _, size in factors)
        length = total // (shard.outer * shard.inner)
        start = 1
        for name, size in factors:
            stop = start * size
            if stop != shard.outer and shard.outer % start == 0 and stop % shard.outer == 0:
                if name is None:
                    return None
                outer, room = shard.outer // start, stop // shard.outer
                if room % length == 0:
                    return Split(name, outer, room // length)
                # The shard reaches into the next factors: 8 heads x 64 on 2 ranks is 8 heads on 2 ranks.
                shared = common_divisor(room, length)
                if -(-length // count) == -(-shared // count) * (length // shared):
                    return Split(name, outer, room // shared)
                return None
            start = stop
        return None


RuleFunction = Callable[[Op], Rule | None]


def _shard(dims: Dims, split: Split) -> Shard | None:
    for dim, factors in enumerate(dims):
        for position, (name, _) in enumerate(factors):
            if name == split.factor:
                outer = math.prod(size for _, size in factors[:position])
                inner = math.prod(size for _, size in factors[position + 1 :])
                return Shard(dim, outer * split.outer, inner * split.inner)
    return None


def _dims(op: Op, labels: Labels, shape: Shape) -> Dims:
    per_dim: Sequence[Label] = labels
    if isinstance(labels, str):
        head, dots, tail = labels.partition("...")
        leading = broadcast_labels(len(shape) - len(head) - len(tail)) if dots else []
        per_dim = [None if label == "_" else label for label in (*head, *leading, *tail)]
    if len(per_dim) != len(shape):
        raise CompileError(f"The rule of {op} labels a tensor of shape {list(shape)} as {labels!r}.")
    dims = []
    for label, size in zip(per_dim, shape, strict=True):
        factors = [(label, size)] if label is None or isinstance(label, str) else label
        # A dim of size 1 broadcasts, and an empty one has nothing to split.
        dims.append(tuple((name, n) for name, n in factors if n not in (0, 1)) if size not in (0, 1) else ())
    return tuple(dims)


def broadcast_labels(count: int) -> list[str]:
    """Labels for `count` dims that line up from the right with other such lists."""
    return [f"d{i}" for i in range(count, 0, -1)]


def labels_except(count: int, whole: Iterable[int]) -> list[str | None]:
    """Broadcast labels, with the dims in `whole` (which may count from the end) left unsplit."""
    kept = {dim % count for dim in whole} if count else set()
    return [None if dim in kept else label for dim, label in enumerate(broadcast_labels(count))]


def for_aten(names: str, rule: RuleFunction | None = None, **fields: Any) -> list[tuple[str, OpRecord]]:
    """Entries that give one record to each of the ATen ops in `names`."""
    return [(f"aten.{name}", OpRecord(rule, **fields)) for name in names.split()]


def broadcast_shape(*shapes: Shape) -> Shape:
    """As `torch.broadcast_shapes`, for shapes that are known to broadcast and may be symbolic."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]

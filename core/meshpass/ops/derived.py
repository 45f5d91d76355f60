"""Rules for the ATen ops that have none written, found by a probe of each dim."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from typing import Any

import torch

from meshpass._torch import OpOverload
from meshpass.ir import Op, Value, map_values
from meshpass.ir.shape_cache import ShapeCache
from meshpass.ir.signature import freeze, infer_results, typical_arguments
from meshpass.layout import Shape, Shard, typical
from meshpass.ops.own_backward import call_op, filled
from meshpass.ops.probe import RowDims, probing, result_rows, rule_of_rows, trial_operands
from meshpass.ops.rule import Rule

_SMALL, _MOST_ELEMENTS = 2**12, 2**24
_SHRUNK = 6
_MOST_GUESSES = 16
_WIDER = {torch.complex64: torch.complex128} | dict.fromkeys(
    (torch.float16, torch.bfloat16, torch.float32), torch.float64
)

_Found = tuple[tuple[int | None, ...], tuple[tuple[int, bool] | None, ...]]
"""The dim of each operand that has the rows. For each result its dim, and whether they are its inner factor."""

_probed = ShapeCache[list[_Found]]()


def derived_rule(op: Op) -> Rule | None:
    """A factor for each dim along which the op treats rows alone, or adds them up."""
    if op.target is None or op.target.namespace != "aten" or op.is_random or op.record.has_effect:
        return None
    if not op.operands or not op.results or not all(value.numel for value in (*op.operands, *op.results)):
        return None
    args = _shrunk(op, typical_arguments(op.args))
    alike = tuple(
        op.operands[0].shape.index(n) if n in op.operands[0].shape else -1 for v in op.operands for n in v.shape
    )
    key: Hashable = (op.target, freeze(args), alike)
    factors = [dims for found in _probed.get(key, lambda: _probe(op, args)) if (dims := _at_real_sizes(op, found))]
    return rule_of_rows(op, factors) if factors else None


def _operands(args: dict[str, Any]) -> list[Value]:
    found: list[Value] = []
    for argument in args.values():
        map_values(argument, found.append)
    return found


def _shrunk(op: Op, args: dict[str, Any]) -> dict[str, Any]:
    """The arguments with large operands made smaller, as far as the op takes that."""
    assert op.target is not None
    for number, size in enumerate(sorted({n for value in _operands(args) for n in value.shape}, reverse=True)):
        if sum(value.numel for value in _operands(args)) > _SMALL and size > _SHRUNK + number:

            def smaller(value: Value, old: int = size, new: int = _SHRUNK + number) -> Value:
                return Value(value.name, tuple(new if n == old else n for n in value.shape), value.dtype)

            trial = {name: map_values(argument, smaller) for name, argument in args.items()}
            try:
                if [len(shape) for shape, _ in infer_results(op.target, trial)] == [len(v.shape) for v in op.results]:
                    args = trial
            except Exception:  # An argument depends on that size.
                continue
    return args


def _probe(op: Op, args: dict[str, Any]) -> list[_Found]:
    operands, target = _operands(args), op.target
    assert target is not None
    if sum(value.numel for value in operands) > _MOST_ELEMENTS:
        return []
    args = {**args, "device": torch.device("cpu")} if "device" in args else args
    types = [(value.shape, _WIDER.get(value.tensor_dtype, value.tensor_dtype)) for value in operands]
    wrt = [position for position, value in enumerate(operands) if value.is_differentiable]
    found: list[_Found] = []
    with probing():
        trials = list(trial_operands(types, torch.device("cpu")))
        for position, value in enumerate(op.operands):
            for dim in (dim for dim, size in enumerate(value.shape) if size != 1):
                if any(dims[position] == dim for dims, _ in found):
                    continue
                guesses = (guess for guess in _guesses(op, position, dim, found) if _is_safe(op, guess))
                for guess in islice(guesses, _MOST_GUESSES):
                    shards = [None if one is None else Shard(one) for one in guess]
                    rows = result_rows(partial(_call_if_well_formed, target, args), trials, shards, wrt)
                    if rows is not None and len(rows) == len(op.results):
                        places = tuple((shard.dim, shard.outer > 1) if shard else None for shard in rows)
                        if not any(
                            a and b and a[0] == b[0] for _, old in found for a, b in zip(old, places, strict=True)
                        ):
                            found.append((guess, places))
                        break
    return found


def _call_if_well_formed(
    target: OpOverload, args: dict[str, Any], tensors: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Some kernels trust their caller with the shapes, where their shape functions check them."""
    infer_results(target, filled(args, [Value("", tuple(tensor.shape), tensor.dtype) for tensor in tensors]))  # type: ignore[misc]
    return call_op(target, args, tensors)


def _is_safe(op: Op, guess: tuple[int | None, ...]) -> bool:
    """LAPACK's pivots and torch's unsafe indices go unchecked, so what they point into must not be cut short."""
    is_unchecked = "unsafe" in op.kind or any("pivots" in name for name in op.args)
    kept = (1 + value.is_differentiable for value in op.operands)
    pairs = zip(op.operands, guess, kept, strict=True)
    return not is_unchecked or all(dim is not None and dim < len(value.shape) - last for value, dim, last in pairs)


def _guesses(op: Op, position: int, dim: int, found: list[_Found]) -> Iterator[tuple[int | None, ...]]:
    """The dims of the other operands that may go with this one: as many as can, first."""
    shape: Shape = op.operands[position].shape

    def options(other: int) -> list[int | None]:
        theirs = op.operands[other].shape
        free = [d for d, size in enumerate(theirs) if size == shape[dim] and all(one[other] != d for one, _ in found)]
        return [*sorted(free, key=lambda d: d not in (dim, dim - len(shape) + len(theirs))), None]

    return product(*([dim] if other == position else options(other) for other in range(len(op.operands))))


def _at_real_sizes(op: Op, found: _Found) -> RowDims | None:
    sizes = {value.shape[dim] for value, dim in zip(op.operands, found[0], strict=True) if dim is not None}
    rows, results = sizes.pop(), list[Shard | None]()
    for value, place in zip(op.results, found[1], strict=True):
        if sizes or (place and (value.shape[place[0]] % rows or math.prod(typical(value.shape)) == 0)):
            return None
        each = value.shape[place[0]] // rows if place else 1
        results.append(place and (Shard(place[0], outer=each) if place[1] else Shard(place[0], inner=each)))
    return RowDims(tuple(None if dim is None else Shard(dim) for dim in found[0]), tuple(results))

"""Dropping attention masks that are provably causal or hide nothing, so that fused kernels apply.

A mask that depends on shapes alone is computed here, as ranges or a block of rows at a time, and compared. One
that reads the batch or any tensor of the model may differ from step to step, and stays.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, Literal

import torch

from meshpass._torch import tree_leaves
from meshpass.capture.mask_bands import band_of
from meshpass.ir import Builder, Op, Program, Value, map_values
from meshpass.ir.signature import call_arguments
from meshpass.layout.symbolic import Values, at, names_in, sizes_in

Pattern = Literal["causal", "open"]

_LARGEST_WHOLE = 2**26
_BLOCK = 2**21
_REMEMBERED_SIZES = 4096
_ELEMENTWISE = ("aten.__and__", "aten.__or__", "aten.__xor__", "aten.where", "aten.masked_fill", "aten._to_copy")
_CPU = torch.device("cpu")


class _TooLargeError(Exception):
    """A tensor on the way to a mask cannot be computed in blocks, nor at a fair cost whole."""


def drop_known_masks(program: Program) -> None:
    """Give each attention `is_causal`, or nothing, in place of a mask that says just that."""
    attentions = [op for op in program.find("aten.scaled_dot_product_attention") if op["attn_mask"] is not None]
    known = _from_shapes_alone(program) if attentions else set()
    pattern_of = cache(partial(_lasting_pattern, program))
    for op in attentions:
        mask, lengths = op["attn_mask"], (op["query"].shape[-2], op["key"].shape[-2])
        if mask in known and not op["is_causal"] and (pattern := pattern_of(mask, *lengths)):
            op.set_args(attn_mask=None, is_causal=pattern == "causal")


def _from_shapes_alone(program: Program) -> set[Value]:
    known: set[Value] = set()
    for op in program.ops:
        if op.kind.startswith("aten.") and not op.is_random and known.issuperset(op.operands):
            known.update(op.results)
    return known


def _lasting_pattern(program: Program, mask: Value, queries: int, keys: int) -> Pattern | None:
    """With symbolic sizes, the mask is looked at again for each new one."""
    ops = [(op, dict(op.args), [value.shape for value in op.results]) for op in program.upstream([mask])]
    if not (symbolic := sizes_in([queries, keys, *(list(entry[1:]) for entry in ops)])):
        return _pattern(mask, queries, keys)
    symbols, names = symbolic[0].symbols, sorted(names_in(symbolic))

    @lru_cache(maxsize=_REMEMBERED_SIZES)
    def pattern_at(*numbers: int) -> Pattern | None:
        values: Values = dict(zip(names, numbers, strict=True))
        builder, made = Builder(Program(program.mesh)), dict[Value, Value]()
        for op, args, shapes in ops:
            results = [(at(shape, values), old.dtype, None) for shape, old in zip(shapes, op.results, strict=True)]
            given = {name: map_values(at(arg, values), made.__getitem__) for name, arg in args.items()}
            made.update(
                zip(op.results, builder.create(op.kind, results, None, op.target, **given).results, strict=True)
            )
        return _pattern(made[mask], *at((queries, keys), values))

    if (pattern := pattern_at(*map(symbols.hints.__getitem__, names))) is not None:
        symbols.require_that(lambda values: pattern_at(*map(values.__getitem__, names)) == pattern)
    return pattern


def _pattern(mask: Value, queries: int, keys: int) -> Pattern | None:
    if not mask.numel:
        return None
    evaluator, step = _Evaluator(queries, keys), max(_BLOCK // keys, 1)
    with suppress(_TooLargeError, IndexError, RuntimeError):
        if (band := band_of(mask, queries, keys, evaluator.whole)) is not None:
            first, last = band
            is_causal = torch.equal(last, torch.arange(1, queries + 1, device=_CPU).clamp(max=keys))
            return None if first.any() else "open" if (last == keys).all() else "causal" if is_causal else None
    possible: set[Pattern] = {"causal", "open"}
    # From the last rows, where a sliding window shows at once.
    for start in reversed(range(0, queries, step)):
        rows = range(start, min(start + step, queries))
        try:
            seen = _visible(evaluator.block(mask, rows, {}))
        except (_TooLargeError, IndexError, RuntimeError):  # A faulty op is reported when the step runs it.
            return None
        if seen is None:
            return None
        causal = torch.ones(len(rows), keys, dtype=torch.bool, device=_CPU).tril_(start)
        possible -= {"causal"} if (seen != causal).any() else set()
        possible -= set() if seen.all() else {"open"}
        if not possible:
            return None
    return max(possible)


def _visible(mask: torch.Tensor) -> torch.Tensor | None:
    """Which keys count, or None if the mask also shifts scores."""
    if mask.dtype is torch.bool:
        return mask
    # Scores can outweigh float16's lowest number, but would overflow before they outweighed the other dtypes'.
    lowest = -torch.inf if mask.dtype is torch.float16 else torch.finfo(mask.dtype).min
    seen = mask == 0
    return seen if (seen | (mask <= lowest)).all() else None


class _Evaluator:
    """Computes values on the CPU. A dim along which nothing changes, such as the batch's, has size 1."""

    def __init__(self, queries: int, keys: int) -> None:
        self._square = (queries, keys)
        self._wholes: dict[Value, torch.Tensor] = {}

    def block(self, value: Value, rows: range, made: dict[Value, torch.Tensor]) -> torch.Tensor:
        """These rows of a value that broadcasts against the scores."""
        if value not in made:
            tensor = self._from_blocks(value, rows, lambda operand: self.block(operand, rows, made))
            if tensor is None:
                tensor = self.whole(value)
                if tensor.ndim >= 2 and tensor.shape[-2] > 1:
                    tensor = tensor[..., rows.start : rows.stop, :]
            made[value] = tensor[(None,) * (len(value.shape) - tensor.ndim)]
        return made[value]

    def _from_blocks(self, value: Value, rows: range, block: Callable[[Value], torch.Tensor]) -> torch.Tensor | None:
        op = value.producer
        if op is None or op.target is None or len(op.results) > 1 or value.shape[-2:] != self._square:
            return None
        if op.kind in _ELEMENTWISE or torch.Tag.pointwise in op.target.tags:
            return _run(op, [block(operand) for operand in op.operands])[0]
        if op.kind == "aten.expand":
            return block(op["self"])
        if op.kind == "aten.full":
            return _run(op, [], size=[])[0]
        if op.kind in ("aten.tril", "aten.triu"):
            operand = block(op["self"])
            operand = operand.expand(*operand.shape[:-2], len(rows), self._square[1])
            return _run(op, [operand], diagonal=op["diagonal"] + rows.start)[0]
        if op.kind == "aten.reshape" and op["self"].shape[-2:] == self._square:
            operand = block(op["self"])
            return operand.reshape(operand.shape[-2:]) if operand.shape[:-2].numel() == 1 else None
        return None

    def whole(self, value: Value) -> torch.Tensor:
        """All of a value."""
        if value not in self._wholes:
            op = value.producer
            if op is None or value.numel > _LARGEST_WHOLE:
                raise _TooLargeError
            results = _run(op, [self.whole(operand).expand(operand.shape) for operand in op.operands])
            self._wholes.update(zip(op.results, map(_without_repeats, results), strict=True))
        return self._wholes[value]


def _run(op: Op, operands: list[torch.Tensor], **changes: Any) -> list[torch.Tensor]:
    assert op.target is not None
    named = op.args_with(operands) | changes | ({"device": _CPU} if "device" in op.args else {})
    args, kwargs = call_arguments(op.target, named)
    return [leaf for leaf in tree_leaves(op.target(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    for dim, size in enumerate(tensor.shape):
        if size > 1:
            first = tensor.narrow(dim, 0, 1)
            if tensor.stride(dim) == 0 or torch.equal(tensor, first.expand_as(tensor)):
                tensor = first
    return tensor.clone()

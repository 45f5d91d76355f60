"""Following the pairs of an expert and a token through a layer that computes all of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from meshpass.capture.spans import found_in
from meshpass.ir import Op, Program, Value
from meshpass.layout import Partial, Placement, Shape, Shard, typical
from meshpass.layout.symbolic import sizes_in
from meshpass.ops import Rule, RuleTable
from meshpass.ops.own_backward import call_op

Places = tuple[Placement, ...]
"""Where a tensor has the experts, and then each dim of the tokens. `Replicate()` where it lacks one."""


@dataclass(frozen=True)
class Grid:
    """The pairs that a router chooses from.

    Attributes:
        chosen: the result of its `topk`.
        dims: the dims of `chosen` that number the choices, and then the tokens.
        sizes: the number of experts, and then the sizes of the tokens' dims.
    """

    rules: RuleTable
    chosen: Value
    dims: tuple[int, ...]
    sizes: Shape

    def through(self, op: Op, value: Value, places: Places) -> dict[Value, Places] | None:
        """The places in all of the op's tensors, given those in one, if it treats each pair alone or sums them."""
        tensors = (*op.operands, *op.results)
        if op.target is None or op.is_random or op.record.has_effect or found_in([v.shape for v in tensors]):
            return None
        if (rule := self.rules.rule(op)) is None:
            return None
        dims, columns = (*rule.operands, *rule.results)[tensors.index(value)], []
        for shard, size in zip(places, self.sizes, strict=True):
            if not isinstance(shard, Shard) or (split := Rule.split_for(dims, shard, size)) is None:
                return None
            taken, given = rule.placements(split)
            if any(isinstance(placement, Partial) for placement in taken):
                return None
            columns.append((*taken, *given))
        pairs = set(zip(tensors, zip(*columns, strict=True), strict=True))
        return dict(pairs) if len(pairs) == len(set(tensors)) else None

    def factors(self, shape: Shape, places: Places) -> list[tuple[int | None, int]] | None:
        """The shape with a dim for each place, beside that place's number. None if one shares a dim with features."""
        factors: list[tuple[int | None, int]] = []
        for dim, size in enumerate(shape):
            own = sorted((typical(p.outer), n) for n, p in enumerate(places) if isinstance(p, Shard) and p.dim == dim)
            if own and math.prod(self.sizes[number] for _, number in own) != size:
                return None
            factors += [(number, self.sizes[number]) for _, number in own] or [(None, size)] * (size != 1)
        return factors


def sums_of_chosen_pairs(program: Program, rules: RuleTable) -> Iterator[tuple[Grid, Op, dict[Value, Places]]]:
    """Each op that adds up over the experts what is zero for all but the chosen, with the places in its tensors."""
    for scatter in program.find("aten.scatter"):
        if (grid := _grid_of(scatter, rules)) is None:
            continue
        known = {scatter.result: (tuple[Placement, ...](map(Shard, grid.dims)), _filler(scatter))}
        for op in program.ops_after(scatter):
            first = next((value for value in op.operands if value in known), None)
            if first is None or not op.results:
                continue
            places, fill = known[first]
            if _is_softmax_over(op, places[0], grid.sizes[0]) and fill == -math.inf:
                known[op.result] = places, 0.0
            elif laid := grid.through(op, first, places):
                fills = [known[v][1] if v in known and known[v][0] == laid[v] else None for v in op.operands]
                made = _fill_after(op, fills, rules)
                for value in op.results if made is not None else ():
                    experts, *tokens = laid[value]
                    if made is not None and all(isinstance(place, Shard) for place in laid[value]):
                        known[value] = laid[value], made
                    elif made == 0 and experts == Partial() and all(isinstance(place, Shard) for place in tokens):
                        yield grid, op, laid


def _grid_of(scatter: Op, rules: RuleTable) -> Grid | None:
    """For `full(...).scatter(dim, topk(...).indices, ...)`, which names no expert twice for one token."""
    blank, chosen, shape = scatter["self"].producer, scatter["index"], scatter.result.shape
    if not (blank and blank.kind == "aten.full" and type(blank["fill_value"]) in (int, float) and shape):
        return None
    dim, topk = scatter["dim"] % len(shape), chosen.producer
    if topk is None or topk.kind != "aten.topk" or topk["dim"] % len(shape) != dim or topk["self"].shape != shape:
        return None
    if found_in(shape) or sizes_in([shape[dim], chosen.shape[dim]]) or 0 in chosen.shape or shape[dim] < 2:
        return None
    dims = (dim, *(other for other, size in enumerate(shape) if other != dim and size != 1))
    is_float = scatter.result.tensor_dtype.is_floating_point
    return Grid(rules, chosen, dims, tuple(shape[one] for one in dims)) if is_float else None


def _filler(scatter: Op) -> float:
    return float(scatter["self"].producer["fill_value"])


def _is_softmax_over(op: Op, place: Placement, experts: int) -> bool:
    if op.kind != "aten.softmax":
        return False
    dim = op["dim"] % len(op.result.shape)
    return place == Shard(dim) and op.result.shape[dim] == experts


def _fill_after(op: Op, fills: list[float | None], rules: RuleTable) -> float | None:
    """What the results have for the pairs that were not chosen, from what the operands have."""
    rule = rules.rule(op)
    if not all(value.tensor_dtype.is_floating_point for value in op.results):
        return None
    if rule and any(group and all(fills[i] == 0 for i in group) for group in rule.linear):
        return 0.0
    if op.record.rearranges or (op.record.is_cast and fills[0] == -math.inf):
        return fills[0]
    if not op.record.is_pointwise or op.record.is_cast or op.record.shape_argument or op.target is None:
        return None
    if None in fills or len(op.results) != 1 or sizes_in(dict(op.args)):
        return None
    numbers = [torch.tensor(fill, dtype=v.dtype, device="cpu") for fill, v in zip(fills, op.operands, strict=True)]
    return float(call_op(op.target, op.args, numbers)[0])

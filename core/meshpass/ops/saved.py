"""What autograd does with an op, found once for all shapes, on the CPU."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from meshpass.ir import Op, map_values
from meshpass.ir.signature import freeze
from meshpass.layout import typical
from meshpass.ops.trace import Meta, Trace, UntraceableError, slots_in, trace

_examples: dict[Hashable, Trace | None] = {}


def _example_trace(op: Op, differentiated: tuple[int, ...]) -> Trace | None:
    """The trace of the first op seen that is like this one but for its sizes."""
    if op.target is None or op.record.shape_argument:
        return None
    args = typical(dict(op.args))
    outline = freeze({name: map_values(arg, lambda v: (len(v.shape), v.dtype)) for name, arg in args.items()})
    key = (op.target, outline, len(op.results), differentiated, op.record.backward)
    if key not in _examples:
        metas = [Meta.dense(typical(value.shape), value.tensor_dtype) for value in op.operands]
        try:
            _examples[key] = trace(op.target, args, metas, differentiated, torch.device("cpu"), op.record.backward)
        except UntraceableError:
            _examples[key] = None
    return _examples[key]


def differentiable_results(op: Op, differentiated: tuple[int, ...]) -> tuple[bool, ...]:
    """For each result, whether it carries a gradient back to the operands at `differentiated`."""
    example = _example_trace(op, differentiated)
    return example.differentiable if example else tuple(value.is_differentiable for value in op.results)


def saved_for_backward(op: Op, wrt: tuple[int, ...], seeded: tuple[bool, ...]) -> tuple[set[int], set[int]]:
    """The positions of the operands and of the results that the gradients of `wrt` read.

    This need not be exact: whatever else the real kernels read travels in the op's residuals.
    """
    forward = _example_trace(op, op.differentiated)
    if forward is None:
        return set(), set()
    seeds = [
        Meta.dense(s.meta.shape, s.meta.dtype) if on else None for s, on in zip(forward.results, seeded, strict=True)
    ]
    try:
        read = {slot.storage for step in forward.backward(wrt, seeds).steps for slot in slots_in(step)}
    except UntraceableError:
        return set(), set()
    return (
        {i for i, slot in enumerate(forward.operands) if slot.storage in read},
        {i for i, slot in enumerate(forward.results) if slot.storage in read},
    )

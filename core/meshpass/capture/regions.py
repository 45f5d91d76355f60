"""Per-rank regions: a function of local tensors, in plain torch, with differentiable collectives.

Outside a capture every axis has one rank, so a model that uses a region still runs in plain PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F

from meshpass._torch import version
from meshpass.capture.recording import CoreOp, current
from meshpass.errors import LayoutError
from meshpass.layout import Partial, Placement, Replicate, Shard

_region_axes: ContextVar[tuple[str, ...]] = ContextVar("region_axes", default=())

AxisSpec = Mapping[str, Placement]
"""How a tensor lies along each of a region's axes, outside the region. An axis that is left out replicates."""


def per_rank(
    fn: Callable[..., Any], in_specs: Sequence[AxisSpec | None], out_specs: AxisSpec | Sequence[AxisSpec]
) -> Callable[..., Any]:
    """A function of global tensors that calls `fn` on each rank's local ones, as JAX's `shard_map` does.

    The region takes over the mesh axes that the specs name. The compiler still splits it along the others.

    Example:
        >>> double = per_rank(lambda x: 2 * x, [{"cp": Shard(0)}], {"cp": Shard(0)})
        >>> double(torch.ones(4))
        tensor([2., 2., 2., 2.])

    Args:
        in_specs: one for each positional argument, or None for one that is not a tensor. A sharded dim must be a
            multiple of the axis size. A tensor that `fn` closes over is replicated.
        out_specs: one for each result, with `Shard` or `Partial` for each of the region's axes.
    """
    is_single = isinstance(out_specs, Mapping)
    outs: Sequence[AxisSpec] = [out_specs] if isinstance(out_specs, Mapping) else out_specs
    axes = tuple(dict.fromkeys(axis for spec in (*in_specs, *outs) for axis in spec or ()))
    for spec in outs:
        for axis in axes:
            if not isinstance(spec.get(axis), Shard) and spec.get(axis) != Partial():
                raise LayoutError(
                    f"per_rank has a result that lies as {spec.get(axis, Replicate())} along {axis!r}.\n"
                    "  Give Shard(dim) to join the ranks' tensors, or Partial() to add them up."
                )

    def region(*args: Any, **kwargs: Any) -> Any:
        _require_count("arguments", args, in_specs)
        with _inside(axes):
            given = [
                arg if spec is None else _to_local(arg, {axis: spec.get(axis, Replicate()) for axis in axes})
                for arg, spec in zip(args, in_specs, strict=True)
            ]
            before = _versions(given)
            results = [returned] if isinstance(returned := fn(*given, **kwargs), torch.Tensor) else returned
            if _versions(given) != before:
                raise LayoutError("A per-rank region changes an argument in place.\n  Return the new value instead.")
            _require_count("results", results, outs)
            joined = tuple(map(_from_local, results, outs))
        return joined[0] if is_single else joined

    return region


def axis_size(axis: str) -> int:
    """The number of ranks along one of the region's axes: 1 if the mesh lacks it, and in plain PyTorch."""
    if axis not in _region_axes.get():
        raise LayoutError(
            f"{axis!r} is used outside a per-rank region over it.\n"
            "  Give one axis that per_rank's specs name, from the region's own code. An autograd.Function and a "
            "record's backward run later, and cannot communicate."
        )
    if (recording := current.get()) is None:
        return 1
    recording.mesh_was_read = True
    return (recording.op_mesh or recording.mesh).size(axis)


def axis_index(axis: str) -> torch.Tensor:
    """This rank's position along the axis, as a 0-d tensor. Ranks share a program, so Python cannot branch on it."""
    device = recording.device if (recording := current.get()) else None
    return _to_local(torch.arange(axis_size(axis), device=device), {axis: Shard(0)}).reshape(())


def all_reduce(x: torch.Tensor, axis: str) -> torch.Tensor:
    """The sum of the ranks' tensors."""
    return _resharded(x, axis, Partial(), Replicate())


def all_gather(x: torch.Tensor, axis: str, dim: int = 0) -> torch.Tensor:
    """The ranks' tensors, joined along `dim`."""
    return _resharded(x, axis, Shard(dim), Replicate())


def reduce_scatter(x: torch.Tensor, axis: str, dim: int = 0) -> torch.Tensor:
    """This rank's chunk, along `dim`, of the sum of the ranks' tensors."""
    return _resharded(x, axis, Partial(), Shard(dim))


def all_to_all(x: torch.Tensor, axis: str, split_dim: int = 0, concat_dim: int = 0) -> torch.Tensor:
    """Cut `x` into one chunk for each rank along `split_dim`, and join what arrives along `concat_dim`."""
    count, split_dim, concat_dim = axis_size(axis), split_dim % x.ndim, concat_dim % x.ndim
    if split_dim != concat_dim:
        return _resharded(x, axis, Shard(concat_dim), Shard(split_dim))
    _require_divisible(x.shape[split_dim], count, axis, split_dim)
    chunks = x.unflatten(split_dim, (1, count, -1))
    return _resharded(chunks, axis, Shard(split_dim), Shard(split_dim + 1)).flatten(split_dim, split_dim + 2)


def uneven_all_to_all(
    x: torch.Tensor, counts: torch.Tensor, axis: str, capacity: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Send the first `counts[0]` rows of `x` to rank 0, the next `counts[1]` to rank 1, and so on.

    Only those rows travel. Returns what arrived, in the order of the senders and padded with zeros to `capacity`
    rows, and how many came from each. The default capacity holds all rows of all ranks; a step that exceeds a
    smaller one raises. To send results back, call it again with the returned counts and `capacity=len(x)`.
    """
    count = axis_size(axis)
    rows = count * len(x) if capacity is None else capacity
    if counts.shape != (count,) or counts.is_floating_point():
        raise LayoutError(
            f"uneven_all_to_all got {counts.dtype}{list(counts.shape)} as counts.\n"
            f"  Give one integer for each of the {count} ranks along {axis!r}."
        )
    if count == 1:
        F.one_hot(counts, min(rows, len(x)) + 1)  # Raises if they do not fit.
        is_sent = (torch.arange(len(x), device=x.device) < counts).reshape(-1, *[1] * (x.ndim - 1))
        return F.pad(x.where(is_sent, 0), (*[0, 0] * (x.ndim - 1), 0, rows - len(x))), counts
    table = all_gather(counts[None], axis)
    arrived = _core_op("exchange", (rows, *x.shape[1:]), {"value": x, "counts": table}, axes=(axis,), returns=False)
    return arrived, table.index_select(1, axis_index(axis)[None])[:, 0]


def shift(x: torch.Tensor, axis: str, offset: int = 1) -> torch.Tensor:
    """Send `x` to the rank `offset` places further along the axis, in a ring, and return what arrives."""
    if offset % axis_size(axis) == 0:
        return x.clone()
    return _core_op("shift", x.shape, {"value": x}, axes=(axis,), offset=offset)


@contextmanager
def _inside(axes: tuple[str, ...]) -> Iterator[None]:
    if taken := [axis for axis in axes if axis in _region_axes.get()]:
        raise LayoutError(f"A per-rank region over {taken[0]!r} is opened inside another.\n  Call its function itself.")
    token = _region_axes.set((*_region_axes.get(), *axes))
    try:
        yield
    finally:
        _region_axes.reset(token)


def _versions(tensors: Sequence[Any]) -> list[int]:
    return [version(t) for t in tensors if isinstance(t, torch.Tensor) and not t.is_inference()]


def _resharded(x: torch.Tensor, axis: str, old: Placement, new: Placement) -> torch.Tensor:
    return _to_local(_from_local(x, {axis: old}), {axis: new})


def _to_local(x: torch.Tensor, spec: AxisSpec) -> torch.Tensor:
    placements, shape = _in_effect(x, spec), list(x.shape)
    for axis, placement in placements.items():
        if isinstance(placement, Shard):
            _require_divisible(
                shape[placement.dim], axis_size(axis) * placement.outer * placement.inner, axis, placement.dim
            )
            shape[placement.dim] //= axis_size(axis)
    return _core_op("to_local", shape, {"value": x}, placements=placements) if placements else x


def _from_local(x: torch.Tensor, spec: AxisSpec) -> torch.Tensor:
    placements, shape = _in_effect(x, spec), list(x.shape)
    for axis, placement in placements.items():
        if isinstance(placement, Shard):
            shape[placement.dim] *= axis_size(axis)
    return _core_op("from_local", shape, {"value": x}, placements=placements) if placements else x.clone()


def _in_effect(x: torch.Tensor, spec: AxisSpec) -> dict[str, Placement]:
    """The placements on the axes that have several ranks, with dims counted from the front."""
    if not isinstance(x, torch.Tensor):
        raise LayoutError(f"per_rank has a spec for a {type(x).__name__}.\n  Give None for what is not a tensor.")
    placements = {}
    for axis, placement in spec.items():
        if not isinstance(placement, Placement):
            raise LayoutError(f"per_rank has {placement!r} for {axis!r}.\n  Give Shard(dim), Replicate() or Partial().")
        if isinstance(placement, Shard):
            if not -x.ndim <= placement.dim < x.ndim:
                raise LayoutError(f"{placement} names a dim that shape {list(x.shape)} lacks.\n  Correct the spec.")
            placement = Shard(placement.dim % x.ndim, placement.outer, placement.inner)
        if axis_size(axis) > 1:
            placements[axis] = placement
    return placements


def _require_divisible(size: int, parts: int, axis: str, dim: int) -> None:
    if size % parts:
        raise LayoutError(
            f"A per-rank region cuts dim {dim}, of size {size}, along {axis!r}, and every rank needs the same shape.\n"
            f"  Pad it to a multiple of {parts}; for the batch dim, in each micro-batch."
        )


def _require_count(what: str, values: Sequence[Any], specs: Sequence[Any]) -> None:
    if len(values) != len(specs):
        raise LayoutError(f"per_rank has {len(specs)} specs for {len(values)} {what}.\n  Give one for each.")


def _core_op(kind: str, shape: Sequence[int], operands: dict[str, torch.Tensor], **args: Any) -> torch.Tensor:
    recording = current.get()
    assert recording is not None
    return recording.mark(CoreOp(kind, tuple(map(int, shape)), tuple(operands), args), list(operands.values()))[0]

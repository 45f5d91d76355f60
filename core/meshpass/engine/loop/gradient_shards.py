"""The `.grad` of a parameter whose gradient is sharded. It passes for the full tensor.

Norms, scaling and zeroing work on the shards. Any other use gathers it, and from then on it is a plain tensor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from meshpass._torch import allow_foreach, foreach_norm, tree_leaves, tree_map_only, without_subclasses
from meshpass.capture.placeholders import ValuesWantedError, name_of, without_values
from meshpass.distributed.consistency import check_same_call, digest, require_same
from meshpass.errors import RankError
from meshpass.layout import DistAttr
from meshpass.state.shards import Shards

_ITSELF = {"detach", "detach_", "data", "requires_grad_"}
_IN_PLACE = ("mul", "div", "zero", "clamp", "clamp_min", "clamp_max", "clip", "neg", "nan_to_num")
_ON_SHARDS = {f"{prefix}{name}_" for name in _IN_PLACE for prefix in ("", "_foreach_")} | {
    "__imul__",
    "__idiv__",
    "__itruediv__",
}
_NORMS = {"norm", "linalg_vector_norm", "_foreach_norm"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


@lru_cache(maxsize=1024)
def _no_values(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full((), math.nan, dtype=dtype, device=device).expand(shape)


class GradientShard(torch.Tensor):
    """`local` is this rank's shard, in the dtype that the optimizer updates in. It may be empty."""

    local: torch.Tensor
    layout_of_shard: DistAttr
    shards: Shards
    parameter: str

    @classmethod
    def of(cls, name: str, like: torch.Tensor, local: torch.Tensor, dist: DistAttr, shards: Shards) -> GradientShard:
        """The gradient of the parameter `like`."""
        made: Any = _no_values(like.shape, like.dtype, shards.device).data
        vars(made).update(local=local, layout_of_shard=dist, shards=shards, parameter=name)
        made.__class__ = cls
        return made  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _ITSELF and getattr(func, "__name__", "") != "__set__":
            return args[0]
        if name in _ON_SHARDS and not any(getattr(arg, "ndim", 0) for arg in tree_leaves((args[1:], kwargs))):
            func(_local(args[0]), *args[1:], **kwargs)
            return args[0]
        if name == _UNSCALE:
            return _unscale(func, *args)
        if name in _NORMS and (order := _order_of(args, kwargs)):
            return tuple(_norms(args[0], order)) if name == "_foreach_norm" else _norms(args[:1], order)[0]
        try:
            return without_values(func, args, kwargs, "")
        except ValuesWantedError:
            for shard in tree_leaves((args, kwargs)):
                if isinstance(shard, cls):
                    shard.become_whole()
        return func(*args, **kwargs)

    def become_whole(self) -> None:
        """Gather it in place. Collective."""
        _meet([self])
        with without_subclasses():
            self.data = self.shards.gather(self.local, tuple(self.shape), self.layout_of_shard).to(self.dtype)
        vars(self).clear()
        self.__class__ = torch.Tensor  # type: ignore[assignment]

    def counts_here(self) -> bool:
        """Whether this is the first of the ranks that have its elements."""
        dist, rank = self.layout_of_shard, self.shards.rank
        copies = (axis for axis in dist.mesh.dim_names if axis not in dist.order)
        return bool(self.local.numel()) and not any(dist.mesh.index(rank, axis) for axis in copies)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.parameter}, sharded as {self.layout_of_shard}>"


allow_foreach(GradientShard)


def _local(tree: Any) -> Any:
    return tree_map_only(GradientShard, lambda shard: shard.local, tree)


def _meet(tensors: Sequence[torch.Tensor]) -> Shards:
    sharded = [tensor for tensor in tensors if isinstance(tensor, GradientShard)]
    shards = sharded[0].shards
    rows = check_same_call(shards.world, "a use of sharded gradients", [digest([one.parameter for one in sharded])])
    if any(row != rows[0] for row in rows):
        names = shards.world.gather_objects([one.parameter for one in sharded])
        require_same(names, RankError, "sharded gradients in use", "Use the same ones on every rank.")
    return shards


def _reduced(shards: Shards, tensor: torch.Tensor, reduction: str) -> torch.Tensor:
    if shards.world.size > 1:
        shards.world.all_reduce(tuple(range(shards.world.size)), tensor, reduction).wait()
    return tensor


def _order_of(args: Sequence[Any], kwargs: dict[str, Any]) -> float | None:
    """The order of a norm over all elements, if that is what is asked for."""
    order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p", 2))
    others = [kwargs.get(key) for key in ("dim", "out", "dtype")]
    if not args or len(args) > 2 or kwargs.get("keepdim") or any(other is not None for other in others):
        return None
    return 2.0 if order in ("fro", None) else float(order) if isinstance(order, int | float) and order > 0 else None


def _norms(tensors: Sequence[torch.Tensor], order: float) -> list[torch.Tensor]:
    """All ranks get the same bits, so that replicas which are scaled by the result stay equal."""
    shards = _meet(tensors)
    counted = {
        position: _local(tensor)
        for position, tensor in enumerate(tensors)
        if (tensor.counts_here() if isinstance(tensor, GradientShard) else shards.rank == 0 and tensor.numel())
    }
    terms = torch.zeros(len(tensors), dtype=torch.float64, device=shards.device)
    if counted:
        widened = [tensor.float() if tensor.itemsize < 4 else tensor for tensor in counted.values()]
        terms[list(counted)] = torch.stack(foreach_norm(widened, order)).double()
    if order == math.inf:
        norms = _reduced(shards, terms.nan_to_num(math.inf, math.inf), "max")
    else:
        norms = _reduced(shards, terms**order, "sum") ** (1 / order)
    with without_subclasses():
        dtypes = [tensor.dtype.to_real() for tensor in tensors]
    cast = {dtype: norms.to(dtype).unbind() for dtype in set(dtypes)}
    return [cast[dtype][position] for position, dtype in enumerate(dtypes)]


def _unscale(func: Any, tensors: list[torch.Tensor], found: torch.Tensor, inverse: torch.Tensor) -> None:
    """A GradScaler has to skip the step on every rank, whichever shard has overflowed."""
    shards, local = _meet(tensors), [tensor for tensor in _local(tensors) if tensor.numel()]
    for dtype in {tensor.dtype for tensor in local}:
        func([tensor for tensor in local if tensor.dtype is dtype], found, inverse)
    _reduced(shards, found.view(-1), "max")

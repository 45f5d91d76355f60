"""Collectives on tensors of any shape, in pieces of any size, built on a world's flat ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from meshpass.layout import Cut, Shape, chunk
from meshpass.runtime.buffers import Pending, Tensors, as_bytes, reducible
from meshpass.runtime.parcels import Parcels
from meshpass.runtime.world import World

__all__ = ["Group", "Pending", "as_bytes", "identity"]


def identity(reduction: str, dtype: torch.dtype) -> float:
    """The term that leaves a reduction unchanged."""
    if reduction in ("sum", "avg"):
        return 0
    if dtype is torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return math.inf if reduction == "min" else -math.inf
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min


class Group:
    """This rank and its peers along some mesh axes. Pieces follow `members`, which is in mesh order."""

    def __init__(self, world: World, members: tuple[int, ...]) -> None:
        self._world, self._ranks = world, tuple(sorted(members))
        self.members, self.size, self.index = members, len(members), members.index(world.rank)
        # Back ends order a group by rank number.
        self._piece_in_row = [members.index(rank) for rank in self._ranks]

    def _piece(self, whole: torch.Tensor, cut: Cut, index: int) -> torch.Tensor:
        start, stop = chunk(cut.size, self.size, index)
        return whole.reshape(cut.lead, cut.size, cut.trail)[:, start:stop]

    def slice(self, whole: torch.Tensor, cut: Cut) -> torch.Tensor:
        """This rank's piece: a view if that is contiguous, else a copy."""
        return self._piece(whole, cut, self.index).reshape(cut.piece_shape(self.size, self.index)).contiguous()

    def to_partial(self, tensor: torch.Tensor, cut: Cut | None, old: str | None, reduction: str) -> torch.Tensor:
        """A term for `reduction`, from a whole tensor, a piece (`cut`), or a term of a sum or average (`old`)."""
        if cut is not None:
            term = tensor.new_full(cut.shape, identity(reduction, tensor.dtype))
            slot = self._piece(term, cut, self.index)
            slot.copy_(tensor.reshape(slot.shape))
            return term * self.size if reduction == "avg" else term
        if old is not None:
            return (tensor * self.size if reduction == "avg" else tensor / self.size).contiguous()
        return tensor.new_zeros(tensor.shape) if reduction == "sum" and self.index else tensor.contiguous()

    def all_reduce(
        self, tensors: Tensors, reduction: str, flat: torch.Tensor | None = None, wide: bool = False
    ) -> Pending:
        """Reduce contiguous tensors, overwriting them. `flat` is the buffer they are views of, if any.

        With `wide`, they travel and are summed in float32.
        """
        if flat is None and len(tensors) == 1:
            flat = tensors[0].view(-1)
        elif flat is None:
            flat = torch.cat([tensor.view(-1) for tensor in tensors])
            parts = flat.split([tensor.numel() for tensor in tensors])
            tensors = [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
        total = flat.float() if wide else flat
        work = self._world.all_reduce(self._ranks, *reducible(total, reduction)) if len(flat) else None
        return Pending(work, lambda: self._finished(flat, total, reduction, tensors))

    def _finished(self, flat: torch.Tensor, total: torch.Tensor, reduction: str, results: Tensors) -> Tensors:
        if reduction == "avg":
            total.div_(self.size)
        if total is not flat:
            flat.copy_(total)
        return results

    def parcels(self, cuts: Sequence[Cut], dtype: torch.dtype) -> Parcels:
        """What gathers or reduce-scatters tensors that are cut this way."""
        return Parcels(self._world, self.members, cuts, dtype)

    def all_to_all(self, tensor: torch.Tensor, leaving: Cut, arriving: Cut) -> Pending:
        """Cut `tensor` by `leaving` among the members, and join what they send by `arriving`."""
        pieces = [self._piece(tensor, leaving, index).reshape(-1) for index in self._piece_in_row]
        whole = tensor.new_empty(arriving.shape)
        places = [self._piece(whole, arriving, index) for index in self._piece_in_row]
        sent, received = torch.cat(pieces), tensor.new_empty(whole.numel())

        def unpack() -> Tensors:
            for place, part in zip(places, received.split([place.numel() for place in places]), strict=True):
                place.copy_(part.view(place.shape))
            return [whole]

        lengths = ([part.numel() * tensor.itemsize for part in parts] for parts in (places, pieces))
        return Pending(self._world.all_to_all(self._ranks, as_bytes(received), as_bytes(sent), *lengths), unpack, sent)

    def broadcast(self, given: Tensors, shape: Shape, dtype: torch.dtype, root: int) -> Pending:
        """The tensor of the rank `root`."""
        is_root = root == self._world.rank
        tensor = given[0].contiguous() if is_root else torch.empty(shape, dtype=dtype, device=self._world.device)
        work = self._world.broadcast(self._ranks, as_bytes(tensor), root) if tensor.numel() else None
        return Pending(work, lambda: [tensor])

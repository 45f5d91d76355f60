"""Collectives on tensors of any shape, in shards of any size, built on a communicator's flat ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from meshpass.distributed.buffers import Pending, Tensors, as_bytes, reducible
from meshpass.distributed.coalesced import Coalesced
from meshpass.distributed.communicator import Communicator
from meshpass.errors import MeshpassError
from meshpass.layout import Cut, Shape, chunk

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
    """This rank and its peers along some mesh axes. Shards follow `members`, which is in mesh order."""

    def __init__(self, world: Communicator, members: tuple[int, ...]) -> None:
        self._world, self._ranks = world, tuple(sorted(members))
        self.members, self.size, self.index = members, len(members), members.index(world.rank)
        # Back ends order a group by rank number.
        self._piece_in_row = [members.index(rank) for rank in self._ranks]

    def _piece(self, whole: torch.Tensor, cut: Cut, index: int) -> torch.Tensor:
        start, stop = chunk(cut.size, self.size, index)
        return whole.reshape(cut.lead, cut.size, cut.trail)[:, start:stop]

    def slice(self, whole: torch.Tensor, cut: Cut) -> torch.Tensor:
        """This rank's shard: a view if that is contiguous, else a copy."""
        return self._piece(whole, cut, self.index).reshape(cut.piece_shape(self.size, self.index)).contiguous()

    def to_partial(self, tensor: torch.Tensor, cut: Cut | None, old: str | None, reduction: str) -> torch.Tensor:
        """A term for `reduction`, from a full tensor, a shard (`cut`), or a term of a sum or average (`old`)."""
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

    def coalesced(self, cuts: Sequence[Cut], dtype: torch.dtype) -> Coalesced:
        """What gathers or reduce-scatters tensors that are cut this way."""
        return Coalesced(self._world, self.members, cuts, dtype)

    def all_to_all(self, tensor: torch.Tensor, leaving: Cut, arriving: Cut) -> Pending:
        """Cut `tensor` by `leaving` among the members, and join what they send by `arriving`."""
        shards = [self._piece(tensor, leaving, index).reshape(-1) for index in self._piece_in_row]
        whole = tensor.new_empty(arriving.shape)
        places = [self._piece(whole, arriving, index) for index in self._piece_in_row]
        sent, received = torch.cat(shards), tensor.new_empty(whole.numel())

        def unpack() -> Tensors:
            for place, part in zip(places, received.split([place.numel() for place in places]), strict=True):
                place.copy_(part.view(place.shape))
            return [whole]

        lengths = ([part.numel() * tensor.itemsize for part in parts] for parts in (places, shards))
        return Pending(self._world.all_to_all(self._ranks, as_bytes(received), as_bytes(sent), *lengths), unpack, sent)

    def shift(self, tensor: torch.Tensor, offset: int | Sequence[int]) -> Pending:
        """Send `tensor` to the member `offset` places further on, in a ring. Each member may have its own offset."""
        sent, received = tensor.contiguous(), tensor.new_empty(tensor.shape)
        offsets = [offset] * self.size if isinstance(offset, int) else offset
        targets = [(index + own) % self.size for index, own in enumerate(offsets)]
        peers = (targets.index(self.index), targets[self.index])
        lengths = ([sent.nbytes * (index == peer) for index in self._piece_in_row] for peer in peers)
        work = self._world.all_to_all(self._ranks, as_bytes(received), as_bytes(sent), *lengths)
        return Pending(work, lambda: [received], sent)

    def exchange(
        self, tensor: torch.Tensor, counts: torch.Tensor, capacity: int | None, returns: bool, is_alike: bool = True
    ) -> Pending:
        """Member `i` sends `counts[i, j]` rows to member `j`, or if it `returns` them, gets that many from it.

        Zeros fill the result up to `capacity`. With `is_alike`, all members' tensors have the same shapes.
        """
        table: list[list[int]] = (counts.t() if returns else counts).tolist()
        if is_alike and capacity is not None:
            _require_room(table, len(tensor), capacity)
        leaving, arriving = table[self.index], [row[self.index] for row in table]
        result = tensor.new_empty(sum(arriving) if capacity is None else capacity, *tensor.shape[1:])
        result[sum(arriving) :] = 0
        sent, received = tensor[: sum(leaving)].contiguous(), result[: sum(arriving)]
        if is_permuted := self.members != self._ranks:
            parts = sent.split(leaving)
            sent, received = torch.cat([parts[index] for index in self._piece_in_row]), torch.empty_like(received)

        def unpack() -> Tensors:
            if is_permuted:
                places, order = result[: sum(arriving)].split(arriving), self._piece_in_row
                for index, part in zip(order, received.split([arriving[index] for index in order]), strict=True):
                    places[index].copy_(part)
            return [result]

        row = math.prod(tensor.shape[1:]) * tensor.itemsize
        lengths = ([rows[index] * row for index in self._piece_in_row] for rows in (arriving, leaving))
        return Pending(self._world.all_to_all(self._ranks, as_bytes(received), as_bytes(sent), *lengths), unpack, sent)

    def broadcast(self, given: Tensors, shape: Shape, dtype: torch.dtype, root: int) -> Pending:
        """The tensor of the rank `root`."""
        is_root = root == self._world.rank
        tensor = given[0].contiguous() if is_root else torch.empty(shape, dtype=dtype, device=self._world.device)
        work = self._world.broadcast(self._ranks, as_bytes(tensor), root) if tensor.numel() else None
        return Pending(work, lambda: [tensor])


def _require_room(table: list[list[int]], rows: int, capacity: int) -> None:
    """Every member has the whole table, so all raise together."""
    for member, (leaving, arriving) in enumerate(zip(table, zip(*table, strict=True), strict=True)):
        if min(leaving) < 0 or sum(leaving) > rows:
            raise MeshpassError(
                f"uneven_all_to_all got the counts {leaving} on member {member}, for a tensor of {rows} rows.\n"
                "  Count each row at most once."
            )
        if sum(arriving) > capacity:
            raise MeshpassError(
                f"uneven_all_to_all would bring {sum(arriving)} rows to member {member}, but its capacity is "
                f"{capacity}.\n  Raise the capacity, or leave it out."
            )

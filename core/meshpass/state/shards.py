"""Moving between full tensors and this rank's shards of them, outside a step."""

from __future__ import annotations

import math
from functools import lru_cache

import torch

from meshpass.distributed import Communicator
from meshpass.distributed.collectives import as_bytes
from meshpass.distributed.communicator import Transfer
from meshpass.layout import Box, DistAttr, Partial, ProcessMesh, Replicate, Shape, box_index, box_shape, held_box
from meshpass.state.sources import Source


class Shards:
    """One rank's view of layouts over a communicator."""

    def __init__(self, world: Communicator) -> None:
        self.world, self.rank, self.device = world, world.rank, world.device
        self.everywhere = DistAttr(ProcessMesh.of(rank=world.size))

    def plain(self, dist: DistAttr) -> DistAttr:
        """`dist`, but `everywhere` for any spelling of whole on every rank."""
        return self.everywhere if dist.is_whole and len(dist.mesh.ranks) == self.world.size else dist

    def own(self, source: Source, dist: DistAttr) -> torch.Tensor:
        """This rank's shard, which is empty outside the mesh."""
        if self.rank not in dist.mesh:
            return torch.empty(0, dtype=source.dtype, device=self.device)
        shard = source.read(held_box(source.shape, dist, self.rank))
        # Of the terms of a partial sum, the first is the whole.
        is_rest = any(dist[axis] == Partial() and dist.mesh.index(self.rank, axis) for axis in dist.partial_axes)
        return torch.zeros_like(shard) if is_rest else shard

    @staticmethod
    @lru_cache(maxsize=1024)
    def holders(shape: Shape, dist: DistAttr) -> dict[Box, list[int]]:
        """Each distinct shard that is not empty, with the ranks that hold it."""
        found: dict[Box, list[int]] = {}
        for rank in dist.mesh.ranks:
            if all(box := held_box(shape, dist, rank)):
                found.setdefault(box, []).append(rank)
        return found

    def broadcast(self, tensor: torch.Tensor, root: int) -> torch.Tensor:
        """Overwrite a contiguous tensor with that of `root`. Collective."""
        if self.world.size > 1 and tensor.numel():
            self.world.broadcast(tuple(range(self.world.size)), as_bytes(tensor), root).wait()
        return tensor

    def gather(self, piece: torch.Tensor, shape: Shape, dist: DistAttr, root: int | None = None) -> torch.Tensor:
        """The full tensor, on every rank or just on `root`. Collective, unless it is already everywhere."""
        if dist == self.everywhere:
            return piece
        if dist.partial_axes:
            return self._gather_terms(piece, shape, dist)
        if root is not None:
            return self._gather_to(root, piece, shape, dist)
        if len(self.holders(shape, dist)) == self.world.size > 1:
            return self._gather_at_once(piece, shape, dist)
        whole = piece.new_empty(shape)
        for box, (holder, *_) in self.holders(shape, dist).items():
            given = piece if holder == self.rank else piece.new_empty(box_shape(box))
            whole[box_index(box)] = self.broadcast(given, holder)
        return whole

    def _gather_at_once(self, piece: torch.Tensor, shape: Shape, dist: DistAttr) -> torch.Tensor:
        """Every rank has a shard of its own."""
        boxes = {holders[0]: box for box, holders in self.holders(shape, dist).items()}
        rows = piece.new_empty(self.world.size, max(math.prod(box_shape(box)) for box in boxes.values()))
        rows[self.rank, : piece.numel()] = piece.reshape(-1)
        self.world.all_gather(tuple(range(self.world.size)), as_bytes(rows), as_bytes(rows[self.rank])).wait()
        whole = piece.new_empty(shape)
        for rank, box in boxes.items():
            whole[box_index(box)] = rows[rank, : math.prod(box_shape(box))].view(box_shape(box))
        return whole

    def _gather_to(self, root: int, piece: torch.Tensor, shape: Shape, dist: DistAttr) -> torch.Tensor:
        senders = {root if root in holders else holders[0]: box for box, holders in self.holders(shape, dist).items()}
        if self.rank != root:
            if self.rank in senders:
                self.world.transfer([Transfer(as_bytes(piece.contiguous()), root, True)]).wait()
            return piece.new_empty(0)
        arriving = {rank: piece.new_empty(box_shape(box)) for rank, box in senders.items() if rank != root}
        if arriving:
            self.world.transfer([Transfer(as_bytes(one), rank, False) for rank, one in arriving.items()]).wait()
        whole = piece.new_empty(shape)
        for rank, box in senders.items():
            whole[box_index(box)] = arriving.get(rank, piece)
        return whole

    def _gather_terms(self, piece: torch.Tensor, shape: Shape, dist: DistAttr) -> torch.Tensor:
        axis = dist.partial_axes[0]
        placement, others = dist[axis], dist.replace(axis, Replicate())
        assert isinstance(placement, Partial)
        terms = []
        for position in range(dist.mesh.size(axis)):
            mesh = dist.mesh.select(axis, position)
            terms.append(self.gather(piece, shape, DistAttr(mesh, dict(others.items()), others.order)))
        reduce = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}[placement.op]
        total: torch.Tensor = reduce(torch.stack(terms), 0).to(piece.dtype)  # type: ignore[operator]
        return total

"""Comparing the ranks' batches, and joining their shares."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from meshpass.capture import Batch
from meshpass.distributed import Communicator
from meshpass.distributed.collectives import as_bytes
from meshpass.distributed.consistency import all_or_none, digest, require_same
from meshpass.engine.data import Batches
from meshpass.errors import BatchError
from meshpass.hooks import BATCH_AXIS
from meshpass.layout import ProcessMesh, Shape, chunk

_GLANCED_ELEMENTS = 8192
_PER_RANK_REMEDY = "Pass every rank the same global batch, or pass each its own share with step(batch, local=True)."


def _one_rank_a_share(mesh: ProcessMesh) -> tuple[int, ...]:
    return mesh.group(mesh.ranks[0], [BATCH_AXIS])


class Compared(NamedTuple):
    """The ranks' batches side by side.

    Attributes:
        shapes: those of each share, or of the one global batch.
        sizes: the samples of each.
        can_be_joined: the shares differ only in dim 0, which holds the samples in every entry.
    """

    shapes: list[tuple[Shape, ...]]
    sizes: list[int]
    can_be_joined: bool

    @property
    def lie_as_cut(self) -> bool:
        """Whether the shares are the chunks of the batch that they make up."""
        count = len(self.sizes)
        return self.sizes == [stop - start for start, stop in (chunk(sum(self.sizes), count, i) for i in range(count))]


def compare_batches(world: Communicator, mesh: ProcessMesh, batch: Batch, local: bool) -> Compared:
    """Refuse batches of different forms. Collective."""
    own = (digest(batch.signature(sizes=not local)), batch.describe(), batch.shapes, batch.size, batch.has_only_samples)
    forms, descriptions, shapes, sizes, plain = zip(*world.gather_objects(own), strict=True)
    remedy = (
        "Give every share the same entries, with the same dtypes and numbers of dims." if local else _PER_RANK_REMEDY
    )
    require_same(forms, BatchError, "batches", remedy, descriptions)
    if not local:
        return Compared([batch.shapes], [batch.size], True)
    _require_same_within_shares(mesh, list(shapes))
    leaders = _one_rank_a_share(mesh)
    is_alike = len({tuple(shape[1:] for shape in one) for one in shapes}) == 1 and all(plain)
    return Compared([shapes[r] for r in leaders], [sizes[r] for r in leaders], is_alike or len(leaders) == 1)


class Glance:
    """A digest of a few thousand elements of each tensor, cheap enough for every step.

    The host does not wait for a tensor on a GPU: its elements count in the next digest.
    """

    def __init__(self) -> None:
        self._arriving: list[tuple[torch.Tensor, torch.cuda.Event]] = []
        self._arrived = self._arriving

    def undo(self) -> None:
        """The last call was for a step that was not made, and that other ranks may not have begun."""
        self._arriving = self._arrived

    def of(self, tensors: Iterable[torch.Tensor]) -> int:
        """Equal on ranks that were given equal tensors, now and at the last call."""
        self._arrived, self._arriving, total = self._arriving, [], 0
        samples = []
        for sample, event in self._arrived:
            event.synchronize()
            samples.append(sample)
        for tensor in tensors:
            flat = tensor.detach().reshape(-1)
            sample = flat[:: len(flat) // _GLANCED_ELEMENTS | 1].contiguous()
            if sample.is_cuda:
                self._arriving.append((sample.to("cpu", non_blocking=True), event := torch.cuda.Event()))
                event.record(torch.cuda.current_stream(sample.device))
            elif not sample.is_meta:
                samples.append(sample)
        for sample in samples:
            total = zlib.crc32(as_bytes(sample).numpy().data, total)
        return total


@lru_cache(maxsize=8)
def share_leaders(mesh: ProcessMesh) -> list[int]:
    """For each rank, the first one that has the same share of a batch."""
    leaders = _one_rank_a_share(mesh)
    return [leaders[mesh.index(rank, BATCH_AXIS)] for rank in sorted(mesh.ranks)]


def refuse_other_glances(glances: Sequence[int], leaders: Sequence[int]) -> None:
    """Call it after `check_contents`, which has the better messages for the batch at hand."""
    for rank, leader in enumerate(leaders):
        if glances[rank] != glances[leader]:
            raise BatchError(
                f"The batches of ranks {leader} and {rank} held different samples in the step before this one.\n"
                f"  {_PER_RANK_REMEDY}"
            )


def check_contents(world: Communicator, mesh: ProcessMesh, batch: Batch, local: bool, apart: bool = False) -> None:
    """Refuse per-rank data passed as a global batch, which would lose samples in silence."""
    if world.size == 1:
        return
    everywhere = digest(*(tensor for tensor in batch.tensors if not local or not (tensor.ndim or apart)))
    contents = world.gather_objects((everywhere, digest(*batch.tensors) if local else 0))
    for rank, (same_for_all, _) in enumerate(contents):
        if same_for_all != contents[0][0]:
            what, remedy = ("0-d tensors", "Make them equal.") if local else ("samples", _PER_RANK_REMEDY)
            raise BatchError(f"The batches of ranks 0 and {rank} hold different {what}.\n  {remedy}")
    _require_same_within_shares(mesh, [share for _, share in contents])


def _require_same_within_shares(mesh: ProcessMesh, items: list[Any]) -> None:
    for rank, leader in enumerate(share_leaders(mesh)):
        if items[rank] != items[leader]:
            raise BatchError(
                f"Ranks {leader} and {rank} have the same data_rank but were given different shares.\n"
                "  Choose each rank's samples by engine.data_rank and engine.data_size, not by its rank."
            )


def require_same_data(world: Communicator, batches: Batches) -> None:
    """Refuse datasets that differ between ranks, as a split made without a seed does. Collective."""
    if world.size == 1:
        return
    traits, glances = zip(
        *world.gather_objects(all_or_none(world, lambda: (batches.traits(), batches.glance()))), strict=True
    )
    remedy = "Give every rank the same data: call torch.manual_seed before random_split or a shuffle of your own."
    counts = [found.get("numbers of samples") for found in traits]
    require_same(counts, BatchError, "numbers of samples in their datasets", remedy)
    for rank, (found, glance) in enumerate(zip(traits, glances, strict=True)):
        differing = [name for name in found if found[name] != traits[0].get(name)]
        if None not in (glance, glances[0]) and glance != glances[0]:
            differing.append("samples")
        if differing:
            raise BatchError(
                f"The datasets of ranks 0 and {rank} have different {differing[0]}, and each rank loads its share of "
                f"a batch by the samples' numbers.\n  {remedy}"
            )


def gather_shares(world: Communicator, mesh: ProcessMesh, share: Batch, can_be_joined: bool = True) -> Batch:
    """The global batch, for when the shares are not the shards that the program takes.

    Of shares that cannot be joined it gives the first, repeated if it has only samples, which serves for timing.
    """
    leaders = _one_rank_a_share(mesh)
    # Copies, since pickling a slice would send all of the tensor it was cut from.
    own = [tensor.detach().to("cpu", copy=True) for tensor in share.tensors] if world.rank in leaders else []
    gathered = world.gather_objects(own)
    if not can_be_joined:
        leaders = leaders[:1] * (len(leaders) if all(world.gather_objects(share.has_only_samples)) else 1)
    columns = zip(*(gathered[rank] for rank in leaders), strict=True)
    return share.with_tensors([torch.cat(column) if column[0].ndim else column[0] for column in columns])

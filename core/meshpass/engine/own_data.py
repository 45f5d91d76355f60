"""Data of which each data rank has its own: behind a DistributedSampler, or a stream that is split by rank."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from meshpass.distributed import Communicator
from meshpass.distributed.consistency import check_same_call, digest
from meshpass.engine.batches import share_leaders
from meshpass.engine.data import Batches, Delivery, Loading, distributed_sampler
from meshpass.errors import BatchError, CheckpointError, MeshpassWarning
from meshpass.hooks import BATCH_AXIS
from meshpass.layout import ProcessMesh

_READING = "reading each rank's data"


class OwnBatches(Batches):
    """Training ends a pass when the first rank runs out. Evaluation counts every sample, and each once.

    With `in_turn` the ranks' batches are each a global batch, as metrics need where shares differ in shape.
    """

    def __init__(
        self,
        data: Any,
        loading: Loading,
        seed: int,
        world: Communicator,
        shares: ProcessMesh,
        trains: bool,
        in_turn: bool,
    ) -> None:
        self._world, self._trains, self._in_turn, self._given = world, trains, in_turn, loading
        self._index, self._count = shares.index(world.rank, BATCH_AXIS), shares.size(BATCH_AXIS)
        self._leaders = sorted(set(share_leaders(shares)), key=lambda rank: shares.index(rank, BATCH_AXIS))
        if type(loading.batch_size) is int and not isinstance(data, DataLoader):
            if loading.batch_size % self._count:
                raise BatchError(
                    f"batch_size is {loading.batch_size}, over {self._count} data ranks.\n  Give a multiple of those."
                )
            loading = replace(loading, batch_size=loading.batch_size // self._count)
        sampler = distributed_sampler(data)
        if sampler is not None and (sampler.rank, sampler.num_replicas) != (self._index, self._count):
            raise BatchError(
                f"The DistributedSampler is for rank {sampler.rank} of {sampler.num_replicas}, but this is data rank "
                f"{self._index} of {self._count}.\n  Give it rank=engine.data_rank and num_replicas=engine.data_size."
            )
        super().__init__(data, loading, digest(seed, self._index), lambda: (0, 1))
        self.stored_seed = seed
        if sampler is not None and not trains:  # It repeats a few samples to even out the ranks.
            self.samples_wanted = len(range(self._index, len(data.dataset), self._count))
        self._description: list[int | None] = []
        self._is_dealt = type(sampler) is DistributedSampler and data.batch_size is not None

    def compare(self) -> None:
        """Learn what the other ranks have. Collective."""
        described: list[Any] = self._world.gather_objects(super().describe())
        described = [described[rank] for rank in self._leaders]
        self._description = [number for one in described for number in one]
        # A DistributedSampler deals out one order, so a step has the same samples on any number of ranks.
        if all(self._world.gather_objects(self._is_dealt)) and all(one == described[0] for one in described):
            self._description = [described[0][0], described[0][1] * self._count]

    def describe(self) -> list[int | None]:
        """Those of each data rank, or behind a DistributedSampler those of all together."""
        return self._description

    def loading_for(self, other: Any) -> Loading:
        """With the batch size over all ranks."""
        return Loading() if isinstance(other, DataLoader) or self._loader else replace(self._given, shuffle=False)

    def resume_stream(self, states: Sequence[Any]) -> None:
        """From this data rank's."""
        if all(state is None for state in states):
            return
        if len(states) != self._count:
            raise CheckpointError(f"The checkpoint has the streams of {len(states)} data ranks, not {self._count}.")
        super().resume_stream([states[self._index]])

    def streams(self, own: Any) -> list[Any]:
        """The state of each data rank's. Collective."""
        states = self._world.gather_objects(own)
        return [states[rank] for rank in self._leaders]

    def read(self, number: int, skip: int = 0) -> Iterator[Delivery]:
        """Collective."""
        for loaded in itertools.chain(super().read(number, skip), itertools.repeat(None)):
            if loaded is not None and self._trains and self._world.streak.skips(_READING):
                yield Delivery(loaded.batch, True)
                continue
            rows = check_same_call(self._world, _READING, [loaded is None])
            ended = [row[0] for row in rows]
            if loaded is not None and not any(ended) and not self._in_turn:
                yield Delivery(loaded.batch, True)
            elif all(ended):
                return
            elif self._trains:
                warn_of_uneven_data(rows)
                return
            else:
                batches = self._world.gather_objects(loaded if self._world.rank in self._leaders else None)
                yield from (one for rank in self._leaders if (one := batches[rank]) is not None)


def warn_of_uneven_data(rows: list[list[int]]) -> None:
    """`rows` say of each rank whether its data has ended."""
    early = [row[0] for row in rows].index(1)
    text = f"Rank {early} has run out of data, so the pass ends and the others leave batches unread."
    warnings.warn(text, MeshpassWarning, stacklevel=3)

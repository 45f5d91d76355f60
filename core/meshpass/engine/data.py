"""Batches from a dataset or a DataLoader: the same on every rank, and the same again after a restart."""

from __future__ import annotations

import itertools
import random
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    Subset,
    default_collate,
)

from meshpass._torch import tree_flatten, tree_leaves, tree_unflatten
from meshpass.distributed.consistency import digest
from meshpass.engine.collating import Collate, collate, keeps_rows_apart, leaves_of
from meshpass.errors import BatchError, CheckpointError
from meshpass.layout import chunk
from meshpass.state.checkpoint.values import encode
from meshpass.state.seeding import seeded

_GLANCED_SAMPLES = 8
_Job = tuple[int, Sequence[Any]]


@dataclass(frozen=True)
class Delivery:
    """One step's data: this rank's share if `local`, else the global batch.

    Attributes:
        whole: if shares are padded each on its own, loads the global batch, for a step that needs it after all.
    """

    batch: Any
    local: bool
    whole: Callable[[], Any] | None = None


@dataclass(frozen=True)
class Loading:
    """How to make batches of a dataset."""

    batch_size: int | None = None
    shuffle: bool | None = False
    collate_fn: Collate | None = None
    num_workers: int = 0


class Batches:
    """Passes over the user's data.

    From a map-style dataset a rank loads just its share of each batch. With a collate function, which may need to
    see all of it, that is so only if `collates_shares`. An iterable is read in full by every rank.
    `share` gives this rank's share and their number, or None while a batch is still needed to choose the mesh.
    """

    def __init__(self, data: Any, loading: Loading, seed: int, share: Callable[[], tuple[int, int] | None]) -> None:
        self.stored_seed = seed
        self.seed, self._share, self._loading = seed, share, loading
        self._loader = data if isinstance(data, DataLoader) else None
        self._dataset = data if self._loader is None else data.dataset
        self._is_indexed = hasattr(self._dataset, "__getitem__") and not isinstance(self._dataset, IterableDataset)
        self._sampled_passes = 0
        self.collates_shares = False
        self.samples_wanted: int | None = None
        self._resumed: Any = None
        self._first_order: list[Sequence[Any]] | None = None
        self._is_ready = loading.batch_size is None and _holds_batches(data)
        if self._loader is not None:
            _check_loader(self._loader, loading)
            self._is_indexed &= self._loader.batch_sampler is not None
            own = None if self._loader.collate_fn is default_collate else self._loader.collate_fn
            self._loading = Loading(self._loader.batch_size, False, own, self._loader.num_workers)
        elif self._is_ready:
            self._is_indexed = False
        else:
            _check_dataset(data, loading, self._is_indexed)

    def __len__(self) -> int:
        """The batches in a pass; TypeError if the data cannot tell."""
        if self._loader is not None:
            return len(self._loader)
        return -(-len(self._dataset) // (self._loading.batch_size or 1))

    def loading_for(self, other: Any) -> Loading:
        """How to load validation data in the same way, unless it has a way of its own."""
        return Loading() if isinstance(other, DataLoader) else replace(self._loading, shuffle=False)

    def describe(self) -> list[int | None]:
        """What a position in the data is only meaningful with: the samples and the batch size."""
        return [len(self._dataset) if isinstance(self._dataset, Sized) else None, self._loading.batch_size]

    @property
    def is_shuffled(self) -> bool:
        """Whether each pass has an order of its own."""
        if self._loader is not None:
            return self._is_indexed and not isinstance(self._loader.sampler, SequentialSampler)
        return (
            bool(self._loading.shuffle) if self._is_ready else self._is_indexed and self._loading.shuffle is not False
        )

    def traits(self) -> dict[str, Any]:
        """What must be the same on all ranks, since each loads its share of a batch by the samples' numbers."""
        if not self._is_indexed or not isinstance(self._dataset, Sized):
            return {}
        found: dict[str, Any] = {"numbers of samples": len(self._dataset), "splits": digest(_subsets_in(self._dataset))}
        if self._loader is not None:
            self._first_order = self._first_order or self._order(0)
            found["samplers"] = digest(self._first_order)
        return found

    def glance(self) -> int | None:
        """A digest of a few samples. None if they differ each time, by a random generator of the dataset's own."""
        if not self._is_indexed or not isinstance(self._dataset, Sized):
            return 0
        # A dataset may count or cache what it loads, so this is asked of a copy.
        dataset, count = _shallow_copy(self._dataset), len(self._dataset)
        numbers = (
            range(0, count, count // _GLANCED_SAMPLES + 1)
            if self._first_order is None
            else [number for batch in self._first_order[:_GLANCED_SAMPLES] for number in batch[:1]]
        )

        def once() -> int:
            with seeded(self.seed):
                samples = [dict(one) if isinstance(one := dataset[number], Mapping) else one for number in numbers]
            leaves = [
                torch.tensor(leaf) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub" else leaf
                for leaf in tree_leaves(samples)
            ]
            return digest(*(leaf for leaf in leaves if isinstance(leaf, torch.Tensor | int | float | str)))

        return first if (first := once()) == once() else None

    def read(self, number: int, skip: int = 0) -> Iterator[Delivery]:
        """The batches of pass `number`, but for the first `skip`."""
        if self._is_indexed:
            return self._indexed(number, skip)
        resumed, self._resumed, stateful = self._resumed, None, self._stateful()
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(number)
        if not skip or resumed is None or stateful is None:
            return itertools.islice(self._streamed(number, 0), skip, None)
        stateful.load_state_dict(resumed)
        return self._streamed(number, skip)

    def _stateful(self) -> Any:
        """What knows its place in a stream. Behind workers, the dataset in this process does not."""
        candidates = [] if self._is_indexed else [self._loader, None if self._loading.num_workers else self._dataset]
        return next((one for one in candidates if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")), None)

    def stream_state(self) -> Any:
        """The stream's own account of where it stands, or None if it has none that a checkpoint can hold."""
        state = None if (stateful := self._stateful()) is None else stateful.state_dict()
        try:
            encode(state, "")
        except CheckpointError:
            return None
        return state

    def streams(self, own: Any) -> list[Any]:
        """What a checkpoint keeps for `resume_stream`, given this rank's `stream_state`."""
        return [own]

    def resume_stream(self, states: Sequence[Any]) -> None:
        """Have the next `read` go on from one of the ranks' `stream_state`, and not read what it skips."""
        self._resumed = states[0]

    def can_collate_shares(self) -> bool:
        """Whether the collate function treats the first samples of this rank's share each alone."""
        function, (index, count) = self._loading.collate_fn, self._share() or (0, 1)
        if function is None or count == 1 or not self._is_indexed or not (order := self._first_order or self._order(0)):
            return False
        start, stop = chunk(len(order[0]), count, index)
        dataset, numbers = _shallow_copy(self._dataset), order[0][start : min(stop, start + _GLANCED_SAMPLES)]
        with seeded(self.seed):
            samples = [dataset[number] for number in (numbers if len(numbers) > 1 else order[0][:2])]
        return len(samples) > 1 and keeps_rows_apart(function, samples)

    def _order(self, number: int) -> list[Sequence[Any]]:
        if self._loader is None:
            with seeded(self.seed, number):
                count, size = len(self._dataset), self._loading.batch_size or 1
                order = torch.randperm(count).tolist() if self._loading.shuffle is not False else range(count)
            return [order[start : start + size] for start in range(0, count, size)]
        if number == 0 and self._first_order is not None:
            return self._first_order
        # A sampler may have a generator of its own, so the passes that a restart skipped are drawn too.
        for earlier in range(min(self._sampled_passes, number), number + 1):
            if sampler := distributed_sampler(self._loader):
                sampler.set_epoch(earlier)
            with seeded(self.seed, earlier):
                batches: list[Sequence[Any]] = [list(batch) for batch in self._loader.batch_sampler or ()]
        self._sampled_passes = number + 1
        if self.samples_wanted is not None and sum(map(len, batches)) > self.samples_wanted:
            batches = [*batches[:-1], *filter(None, [batches[-1][:-1]])]
        return batches

    def _indexed(self, number: int, skip: int) -> Iterator[Delivery]:
        def whole(job: _Job) -> Any:
            self.collates_shares = False
            return _Fetcher(self._dataset, self._loading.collate_fn, (self.seed, number), (0, 1))[job].batch

        function, jobs = self._loading.collate_fn, deque(list(enumerate(self._order(number)))[skip:])
        while jobs:
            way = self._share(), self.collates_shares
            share = (way[0] if function is None or self.collates_shares else None) or (0, 1)
            fetcher = _Fetcher(self._dataset, function, (self.seed, number), share)
            for loaded in self._in_workers(fetcher, sampler=list(jobs)[: None if way[0] else 1]):
                job = jobs.popleft()
                yield replace(loaded, whole=partial(whole, job)) if loaded.local and function else loaded
                if way[1] != self.collates_shares:
                    break

    def _in_workers(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        start = _WorkerStart(getattr(self._loader, "worker_init_fn", None))
        workers = self._loading.num_workers
        # A generator of its own, or the loader would draw its workers' seed from the user's stream.
        generator = torch.Generator().manual_seed(self.seed % 2**63)
        return DataLoader(
            dataset, None, collate_fn=_as_is, num_workers=workers, worker_init_fn=start, generator=generator, **options
        )

    def _streamed(self, number: int, first: int) -> Iterator[Delivery]:
        stream: Iterable[Any] = self._dataset if self._loader is None else self._loader
        if self._is_ready and self._loading.shuffle:
            stream = random.Random(digest(self.seed, number)).sample(self._dataset, len(self._dataset))
        if self._loader is None and isinstance(stream, IterableDataset) and self._loading.num_workers:
            stream = self._in_workers(stream)
        with seeded(self.seed, number):
            items = iter(stream)
        size = self._loading.batch_size if self._loader is None else None
        for position in itertools.count(first):
            with seeded(self.seed, number, position):
                taken = list(itertools.islice(items, size or 1))
                if not taken:
                    return
                batch = (self._loading.collate_fn or collate)(taken) if size else taken[0]
            yield Delivery(batch, False)


class _Fetcher(Dataset[Delivery]):
    """Loads one batch from its position and its samples' indices, in a worker if there are any."""

    def __init__(self, dataset: Any, collate: Collate | None, key: tuple[int, int], share: tuple[int, int]) -> None:
        self._dataset, self._collate, self._key, self._share = dataset, collate, key, share

    def __getitem__(self, job: _Job) -> Delivery:
        if self._share[1] > 1 and (self._collate is None or len(job[1]) >= self._share[1]):
            share = self._load(*job, local=True)
            # Entries such as text are constants of the step, so every rank needs the same ones.
            if all(isinstance(leaf, torch.Tensor) for leaf in leaves_of(share.batch)[0]):
                return share
        return self._load(*job, local=False)

    def _load(self, position: int, indices: Sequence[Any], local: bool) -> Delivery:
        index, count = self._share
        rows = range(*chunk(len(indices), count, index)) if local else range(len(indices))
        samples = []
        for row in rows or [0]:  # An empty share takes its shapes from one sample.
            with seeded(*self._key, position, row):
                samples.append(self._dataset[indices[row]])
        with seeded(*self._key, position):
            batch = (self._collate or collate)(samples)
        if not rows:
            leaves, structure = tree_flatten(batch)
            batch = tree_unflatten([leaf[:0] if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], structure)
        return Delivery(batch, local)


@dataclass(frozen=True)
class _WorkerStart:
    users: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        # Schedulers signal the whole process group, and the rank needs its workers until it has saved.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self.users is not None:
            self.users(worker)


def _holds_batches(data: Any) -> bool:
    """Whether this is a list whose items have rows, equally many in each tensor. A sample's label has none."""
    if not isinstance(data, list) or not data:
        return False
    item = dict(data[0]) if isinstance(data[0], Mapping) else data[0]
    rows = [leaf.shape[:1] for leaf in tree_leaves(item) if isinstance(leaf, torch.Tensor)]
    return bool(rows) and rows.count(rows[0]) > len(rows) / 2 and rows[0] != ()


def _shallow_copy(dataset: Any) -> Any:
    """Another dataset over the same data, with lists and dicts of its own."""
    if not hasattr(dataset, "__dict__") or isinstance(dataset, list | tuple):
        return dataset
    twin = object.__new__(type(dataset))
    vars(twin).update({key: held.copy() if type(held) in (list, dict) else held for key, held in vars(dataset).items()})
    return twin


def _subsets_in(dataset: Any) -> list[Any]:
    """The numbers by which splits pick their samples."""
    if isinstance(dataset, Subset):
        return [list(map(int, dataset.indices)), _subsets_in(dataset.dataset)]
    if isinstance(dataset, ConcatDataset):
        return list(map(_subsets_in, dataset.datasets))
    return []


def _as_is(item: Any) -> Any:
    return item


def _check_loader(loader: DataLoader[Any], loading: Loading) -> None:
    if loading.batch_size is not None or loading.collate_fn or loading.num_workers or loading.shuffle:
        raise BatchError(
            "A DataLoader was given together with batch_size, shuffle, collate_fn or num_workers.\n"
            "  Set them on the DataLoader, or pass its dataset."
        )


def distributed_sampler(data: Any) -> DistributedSampler[Any] | None:
    """That of a DataLoader, if it has one."""
    samplers = (data.sampler, getattr(data.batch_sampler, "sampler", None)) if isinstance(data, DataLoader) else ()
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


def _check_dataset(data: Any, loading: Loading, is_indexed: bool) -> None:
    if isinstance(data, str | bytes | torch.Tensor | dict) or not isinstance(data, Sized if is_indexed else Iterable):
        raise BatchError(
            f"A {type(data).__name__} is not a dataset.\n"
            "  Pass a map-style dataset with a length, an iterable or a DataLoader; wrap tensors in a TensorDataset."
        )
    size = loading.batch_size
    if (size is None and is_indexed) or (size is not None and (type(size) is not int or size < 1)):
        raise BatchError(f"batch_size is {size!r}.\n  Give the number of samples in a step, over all ranks.")
    if loading.shuffle and not is_indexed:
        raise BatchError("An iterable cannot be shuffled from outside.\n  Shuffle inside it, and leave shuffle out.")

"""Batches from a dataset or a DataLoader: the same on every rank, and the same again after a restart."""

from __future__ import annotations

import itertools
import random
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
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
from meshpass.errors import BatchError
from meshpass.layout import chunk
from meshpass.state.seeding import seeded

Collate = Callable[[list[Any]], Any]
_GLANCED_SAMPLES = 8


@dataclass(frozen=True)
class Delivery:
    """One step's data: this rank's share if `local`, else the global batch."""

    batch: Any
    local: bool


@dataclass(frozen=True)
class Loading:
    """How to make batches of a dataset."""

    batch_size: int | None = None
    shuffle: bool | None = False
    collate_fn: Collate | None = None
    num_workers: int = 0


class Batches:
    """Passes over the user's data.

    From a map-style dataset a rank loads just its share of each batch, unless there is a collate
    function, which may need to see all of it. An iterable is read in full by every rank.
    `share` gives this rank's share and their number, or None while a batch is still needed to choose the mesh.
    """

    def __init__(self, data: Any, loading: Loading, seed: int, share: Callable[[], tuple[int, int] | None]) -> None:
        self.seed, self._share, self._loading = seed, share, loading
        self._loader = data if isinstance(data, DataLoader) else None
        self._dataset = data if self._loader is None else data.dataset
        self._is_indexed = hasattr(self._dataset, "__getitem__") and not isinstance(self._dataset, IterableDataset)
        self._sampled_passes = 0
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
        return self._indexed(number, skip) if self._is_indexed else itertools.islice(self._streamed(number), skip, None)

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
            with seeded(self.seed, earlier):
                batches: list[Sequence[Any]] = [list(batch) for batch in self._loader.batch_sampler or ()]
        self._sampled_passes = number + 1
        return batches

    def _indexed(self, number: int, skip: int) -> Iterator[Delivery]:
        def fetcher() -> _Fetcher:
            return _Fetcher(self._dataset, self._loading.collate_fn, (self.seed, number), self._share() or (0, 1))

        jobs = list(enumerate(self._order(number)))[skip:]
        if self._share() is None:
            yield from self._in_workers(fetcher(), sampler=jobs[:1])
            del jobs[:1]
        yield from self._in_workers(fetcher(), sampler=jobs)

    def _in_workers(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        start = _WorkerStart(getattr(self._loader, "worker_init_fn", None))
        workers = self._loading.num_workers
        # A generator of its own, or the loader would draw its workers' seed from the user's stream.
        generator = torch.Generator().manual_seed(self.seed % 2**63)
        return DataLoader(
            dataset, None, collate_fn=_as_is, num_workers=workers, worker_init_fn=start, generator=generator, **options
        )

    def _streamed(self, number: int) -> Iterator[Delivery]:
        stream: Iterable[Any] = self._dataset if self._loader is None else self._loader
        if self._is_ready and self._loading.shuffle:
            stream = random.Random(digest(self.seed, number)).sample(self._dataset, len(self._dataset))
        if self._loader is None and isinstance(stream, IterableDataset) and self._loading.num_workers:
            stream = self._in_workers(stream)
        with seeded(self.seed, number):
            items = iter(stream)
        size = self._loading.batch_size if self._loader is None else None
        for position in itertools.count():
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

    def __getitem__(self, job: tuple[int, Sequence[Any]]) -> Delivery:
        if self._collate is None and self._share[1] > 1:
            share = self._load(*job, local=True)
            # Entries such as text are constants of the step, so every rank needs the same ones.
            if all(isinstance(leaf, torch.Tensor) for leaf in tree_flatten(share.batch)[0]):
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


def collate(samples: list[Any]) -> Any:
    """As torch's, but a column of lists of numbers, as a tokenized dataset has, becomes one tensor with a row each."""
    if not isinstance(samples[0], Mapping):
        return default_collate(samples)
    batch = {}
    for key, first in samples[0].items():
        column = [sample[key] for sample in samples]
        leaves = tree_leaves(first) if isinstance(first, list) else []
        try:
            is_numbers = leaves and all(isinstance(leaf, int | float) for leaf in leaves)
            batch[key] = torch.tensor(column) if is_numbers else default_collate(column)
        except (ValueError, RuntimeError) as error:
            raise BatchError(
                f"The samples' {key!r} cannot be stacked: {error}\n  Pad them, or pass a collate_fn that does."
            ) from None
    return batch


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
    if any(isinstance(s, DistributedSampler) for s in (loader.sampler, getattr(loader.batch_sampler, "sampler", None))):
        raise BatchError(
            "The DataLoader has a DistributedSampler, which repeats or drops samples to even out the ranks.\n"
            "  Remove it and give the global batch size: each rank will still load only its own samples."
        )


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

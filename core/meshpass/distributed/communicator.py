"""The ranks of a job, as one of them sees them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from meshpass._torch import store_in_memory
from meshpass.distributed.errands import Errands
from meshpass.distributed.streak import Streak

T = TypeVar("T")
Ranks = tuple[int, ...]
"""The members of a group in ascending order, which is also the order of their shards in a buffer."""


class Work(Protocol):
    """Communication that has been started."""

    def wait(self) -> object:
        """Return once its buffers may be used. On a GPU this orders streams, and does not block the host."""


class Works:
    """Several works, and what to do after them. gloo would hang on a second wait, so there is only one."""

    def __init__(self, works: Iterable[Any], then: Callable[[], object] | None = None) -> None:
        self._works, self._then = list(works), then

    def wait(self) -> None:
        works, then, self._works, self._then = self._works, self._then, [], None
        for work in works:
            work.wait()
        if then is not None:
            then()


class Transfer(NamedTuple):
    """A send or a receive."""

    tensor: torch.Tensor
    peer: int
    sends: bool


class Communicator(ABC):
    """Moves flat, contiguous tensors on `device`, and small Python objects on the host.

    Attributes:
        packs_below: the bytes under which copying a tensor into a shared buffer costs less than a call of its own.
        alignment: the bytes at whose multiples tensors start in a shared buffer. A GPU's fast kernels need it.
    """

    rank: int
    size: int
    device: torch.device
    packs_below: int
    alignment: int = 1

    @cached_property
    def errands(self) -> Errands:
        """What this rank is doing beside the steps."""
        return Errands()

    @cached_property
    def streak(self) -> Streak:
        """The run of steps without a host exchange, which `gather_objects` and `gather_numbers` must leave first."""
        return Streak(self.start_sum)

    @cached_property
    def notes(self) -> Any:
        """A `torch.distributed.Store` that all ranks see, and that any thread may use."""
        return store_in_memory()

    @abstractmethod
    def prepare(self, groups: Iterable[Ranks]) -> None:
        """Set up communicators. Every rank calls this with the same groups."""

    @abstractmethod
    def all_reduce(self, ranks: Ranks, tensor: torch.Tensor, reduction: str) -> Work:
        """Reduce in place by "sum", "max" or "min"."""

    @abstractmethod
    def all_gather(self, ranks: Ranks, output: torch.Tensor, piece: torch.Tensor) -> Work:
        """Fill `output` with each member's equally long shard."""

    @abstractmethod
    def reduce_scatter(self, ranks: Ranks, piece: torch.Tensor, terms: torch.Tensor, reduction: str) -> Work:
        """Fill `piece` with this member's part of the reduction of `terms`."""

    def all_gather_many(self, ranks: Ranks, outputs: list[torch.Tensor], pieces: list[torch.Tensor]) -> Work:
        """Several all-gathers as one operation, without packing them."""
        return Works([self.all_gather(ranks, *pair) for pair in zip(outputs, pieces, strict=True)])

    def reduce_scatter_many(
        self, ranks: Ranks, pieces: list[torch.Tensor], terms: list[torch.Tensor], reduction: str
    ) -> Work:
        """Several reduce-scatters of one dtype as one operation."""
        return Works([self.reduce_scatter(ranks, *pair, reduction) for pair in zip(pieces, terms, strict=True)])

    @abstractmethod
    def all_to_all(
        self, ranks: Ranks, output: torch.Tensor, pieces: torch.Tensor, receives: list[int], sends: list[int]
    ) -> Work:
        """Send each member a run of `pieces`, and receive one from each; the lists give their lengths."""

    @abstractmethod
    def broadcast(self, ranks: Ranks, tensor: torch.Tensor, root: int) -> Work:
        """Overwrite `tensor` with that of the rank `root`."""

    @abstractmethod
    def transfer(self, transfers: Sequence[Transfer]) -> Work:
        """Start sends and receives as one batched operation."""

    @abstractmethod
    def gather_objects(self, item: T) -> list[T]:
        """Every rank's item, on every rank."""

    def gather_numbers(self, numbers: list[int]) -> list[list[int]]:
        """As `gather_objects` for a fixed count of 64-bit ints, in fewer messages."""
        return self.gather_objects(numbers)

    def start_sum(self, numbers: list[int]) -> Callable[[], list[int]]:
        """Start adding up 64-bit ints over all ranks, beside the step's collectives. Call the result for the sums."""
        total = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        work = self.all_reduce(tuple(range(self.size)), total, "sum")

        def read_sums() -> list[int]:
            work.wait()
            return total.tolist()

        return read_sums

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`. Ranks that share a process share the result too."""
        return compute()


simulated: ContextVar[Any] = ContextVar("simulated_world", default=None)

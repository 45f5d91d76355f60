"""Worlds that do something around each operation of another world."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch

from meshpass.distributed.communicator import Communicator, Ranks, Transfer, Work, Works

T = TypeVar("T")


class Buffer(NamedTuple):
    """A tensor of an operation, which this rank's side of it reads, writes, or both."""

    tensor: torch.Tensor
    is_read: bool
    is_written: bool


class WrappedCommunicator(Communicator):
    """Sends every operation through `_start`."""

    def __init__(self, inner: Communicator) -> None:
        self.inner, self.rank, self.size, self.device = inner, inner.rank, inner.size, inner.device
        self.packs_below, self.alignment = inner.packs_below, inner.alignment
        self.errands, self.notes, self.streak = inner.errands, inner.notes, inner.streak

    @abstractmethod
    def _start(self, start: Callable[..., Work], *buffers: Buffer) -> Work:
        """`start` begins the inner world's operation on the tensors that it is given, one for each buffer."""

    def all_reduce(self, ranks: Ranks, tensor: torch.Tensor, reduction: str) -> Work:
        return self._start(lambda given: self.inner.all_reduce(ranks, given, reduction), Buffer(tensor, True, True))

    def all_gather(self, ranks: Ranks, output: torch.Tensor, piece: torch.Tensor) -> Work:
        return self._start(lambda *given: self.inner.all_gather(ranks, *given), *_out_and_in(output, piece))

    def reduce_scatter(self, ranks: Ranks, piece: torch.Tensor, terms: torch.Tensor, reduction: str) -> Work:
        return self._start(
            lambda out, given: self.inner.reduce_scatter(ranks, out, given, reduction), *_out_and_in(piece, terms)
        )

    def all_gather_many(self, ranks: Ranks, outputs: list[torch.Tensor], pieces: list[torch.Tensor]) -> Work:
        count = len(outputs)
        return self._start(
            lambda *given: self.inner.all_gather_many(ranks, [*given[:count]], [*given[count:]]),
            *_outs_and_ins(outputs, pieces),
        )

    def reduce_scatter_many(
        self, ranks: Ranks, pieces: list[torch.Tensor], terms: list[torch.Tensor], reduction: str
    ) -> Work:
        count = len(pieces)
        return self._start(
            lambda *given: self.inner.reduce_scatter_many(ranks, [*given[:count]], [*given[count:]], reduction),
            *_outs_and_ins(pieces, terms),
        )

    def all_to_all(
        self, ranks: Ranks, output: torch.Tensor, pieces: torch.Tensor, receives: list[int], sends: list[int]
    ) -> Work:
        return self._start(
            lambda out, given: self.inner.all_to_all(ranks, out, given, receives, sends), *_out_and_in(output, pieces)
        )

    def broadcast(self, ranks: Ranks, tensor: torch.Tensor, root: int) -> Work:
        buffer = Buffer(tensor, root == self.rank, root != self.rank)
        return self._start(lambda given: self.inner.broadcast(ranks, given, root), buffer)

    def transfer(self, transfers: Sequence[Transfer]) -> Work:
        routes = [(transfer.peer, transfer.sends) for transfer in transfers]
        return self._start(
            lambda *given: self.inner.transfer([Transfer(t, *route) for t, route in zip(given, routes, strict=True)]),
            *(Buffer(transfer.tensor, transfer.sends, not transfer.sends) for transfer in transfers),
        )

    def prepare(self, groups: Iterable[Ranks]) -> None:
        self.inner.prepare(groups)

    def gather_objects(self, item: T) -> list[T]:
        return self.inner.gather_objects(item)

    def gather_numbers(self, numbers: list[int]) -> list[list[int]]:
        return self.inner.gather_numbers(numbers)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        return self.inner.once(key, compute)


def _out_and_in(written: torch.Tensor, read: torch.Tensor) -> tuple[Buffer, Buffer]:
    return Buffer(written, False, True), Buffer(read, True, False)


def _outs_and_ins(written: list[torch.Tensor], read: list[torch.Tensor]) -> list[Buffer]:
    return [*(Buffer(one, False, True) for one in written), *(Buffer(one, True, False) for one in read)]


class StagedCommunicator(WrappedCommunicator):
    """Takes a device's tensors through host memory, since gloo cannot send a GPU's. Each start waits for the device."""

    def __init__(self, on_host: Communicator, device: torch.device) -> None:
        super().__init__(on_host)
        self.device = device

    def _start(self, start: Callable[..., Work], *buffers: Buffer) -> Work:
        staged = [
            tensor.to("cpu", copy=True) if is_read else torch.empty_like(tensor, device="cpu")
            for tensor, is_read, _ in buffers
        ]

        def copy_back() -> None:
            for buffer, arrived in zip(buffers, staged, strict=True):
                if buffer.is_written:
                    buffer.tensor.copy_(arrived)

        return Works([start(*staged)], copy_back)

"""Ranks as threads of one process, communicating under NCCL's rules."""

from __future__ import annotations

import contextvars
import pickle
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeVar

import torch

from meshpass._torch import keep_fake_device_guard, store_in_memory
from meshpass.compiler.matching import Matcher, Part, Started, deadlock
from meshpass.distributed.communicator import Communicator, Ranks, Transfer, Work, simulated
from meshpass.errors import RankError

T = TypeVar("T")

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class _Cluster:
    """One thread runs at a time, and gives way only when it has to wait."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.turn = threading.Condition()
        self.matcher = Matcher(self._move)
        self.running = set(range(size))
        self.waiting: dict[int, Started] = {}
        self.failure: BaseException | None = None
        self.results: dict[Hashable, Any] = {}
        self.notes = store_in_memory()

    @staticmethod
    def _move(parts: Sequence[Part]) -> None:
        # Data moves at the last legal moment, so that touching a buffer in flight gives a wrong result.
        with torch.no_grad():
            parts[0].payload[0]([part.payload[1:] for part in parts])

    def wait(self, rank: int, started: Started) -> None:
        generator_state = torch.get_rng_state()
        self.waiting[rank] = started
        while not started.done and self.failure is None:
            self.notice_deadlock()
            self.turn.notify_all()
            self.turn.wait_for(lambda: started.done or self.failure is not None)
        del self.waiting[rank]
        torch.set_rng_state(generator_state)
        if not started.done:
            raise RankError("Another simulated rank failed.")

    def notice_deadlock(self) -> None:
        blocked = {rank for rank, started in self.waiting.items() if not started.done}
        if self.failure is None and self.running and self.running <= blocked:
            self.failure = deadlock(self.matcher.stuck())
            if finished := sorted(set(range(self.size)) - self.running):
                self.failure.add_note(f"Rank {finished[0]} has finished: it ran out of data, or left its loop early.")


class _Work:
    def __init__(self, cluster: _Cluster, rank: int, started: Started) -> None:
        self._cluster, self._rank, self._started = cluster, rank, started

    def wait(self) -> None:
        if not self._started.done:
            self._cluster.wait(self._rank, self._started)


class SimulatedCommunicator(Communicator):
    """One simulated rank. By kind, `started` counts its calls and `received` the bytes that a ring would bring it."""

    # So low that tiny test models have tensors on both sides of it.
    packs_below = 256

    def __init__(self, cluster: _Cluster, rank: int) -> None:
        self._cluster, self.rank, self.size, self.device = cluster, rank, cluster.size, torch.device("cpu")
        self.received: Counter[str] = Counter()
        self.started: Counter[str] = Counter()
        self._asked: Counter[Hashable] = Counter()
        self.notes = cluster.notes

    def _start(self, started: Started) -> Work:
        self._cluster.matcher.start(self.rank, started)
        return _Work(self._cluster, self.rank, started)

    def _collective(
        self, kind: str, ranks: Ranks, signature: Hashable, nbytes: int, move: Callable[[Any], None], *buffers: Any
    ) -> Work:
        _require_contiguous(buffer for buffer in buffers if isinstance(buffer, torch.Tensor))
        self.received[kind] += nbytes
        self.started[kind] += 1
        return self._start(Started(ranks, [Part(self.rank, (kind, signature), kind, payload=(move, *buffers))]))

    def prepare(self, groups: Iterable[Ranks]) -> None:
        """Simulated groups need no set-up."""

    def all_reduce(self, ranks: Ranks, tensor: torch.Tensor, reduction: str) -> Work:
        def move(members: Any) -> None:
            total = reduce(_COMBINE[reduction], (own for (own,) in members))
            for (own,) in members:
                own.copy_(total)

        nbytes = 2 * tensor.nbytes * (len(ranks) - 1) // len(ranks)
        return self._collective("all_reduce", ranks, (_type(tensor), reduction), nbytes, move, tensor)

    def all_gather(self, ranks: Ranks, output: torch.Tensor, piece: torch.Tensor) -> Work:
        return self.all_gather_many(ranks, [output], [piece])

    def all_gather_many(self, ranks: Ranks, outputs: list[torch.Tensor], pieces: list[torch.Tensor]) -> Work:
        def move(members: Any) -> None:
            for i in range(len(outputs)):
                whole = torch.cat([given[i] for _, given in members])
                for out, _ in members:
                    out[i].copy_(whole)

        _require_contiguous([*outputs, *pieces])
        nbytes = sum(output.nbytes - piece.nbytes for output, piece in zip(outputs, pieces, strict=True))
        return self._collective("all_gather", ranks, tuple(map(_type, pieces)), nbytes, move, outputs, pieces)

    def reduce_scatter(self, ranks: Ranks, piece: torch.Tensor, terms: torch.Tensor, reduction: str) -> Work:
        return self.reduce_scatter_many(ranks, [piece], [terms], reduction)

    def reduce_scatter_many(
        self, ranks: Ranks, pieces: list[torch.Tensor], terms: list[torch.Tensor], reduction: str
    ) -> Work:
        def move(members: Any) -> None:
            for i in range(len(pieces)):
                total = reduce(_COMBINE[reduction], (given[i] for _, given in members))
                for (out, _), row in zip(members, total.view(len(members), -1), strict=True):
                    out[i].copy_(row)

        _require_contiguous([*pieces, *terms])
        nbytes = sum(term.nbytes - piece.nbytes for term, piece in zip(terms, pieces, strict=True))
        return self._collective("reduce_scatter", ranks, (*map(_type, terms), reduction), nbytes, move, pieces, terms)

    def all_to_all(
        self, ranks: Ranks, output: torch.Tensor, pieces: torch.Tensor, receives: list[int], sends: list[int]
    ) -> Work:
        def move(members: Any) -> None:
            for i, (arriving, _) in enumerate(members):
                for out, (_, leaving) in zip(arriving, members, strict=True):
                    out.copy_(leaving[i].view(out.shape))

        _require_contiguous([output, pieces])
        nbytes = (sum(receives) - receives[ranks.index(self.rank)]) * output.itemsize
        return self._collective(
            "all_to_all", ranks, pieces.dtype, nbytes, move, output.split(receives), pieces.split(sends)
        )

    def broadcast(self, ranks: Ranks, tensor: torch.Tensor, root: int) -> Work:
        def move(members: Any) -> None:
            for rank, (own,) in zip(ranks, members, strict=True):
                if rank != root:
                    own.copy_(members[ranks.index(root)][0])

        return self._collective(
            "broadcast", ranks, (_type(tensor), root), tensor.nbytes * (root != self.rank), move, tensor
        )

    def transfer(self, transfers: Sequence[Transfer]) -> Work:
        def move(sides: Any) -> None:
            (leaving,), (arriving,) = sides
            arriving.copy_(leaving)

        _require_contiguous(t.tensor for t in transfers)
        self.received["recv"] += sum(t.tensor.nbytes for t in transfers if not t.sends)
        parts = [
            Part(self.rank, _type(t.tensor), "send" if t.sends else "recv", t.peer, t.sends, (move, t.tensor))
            for t in transfers
        ]
        return self._start(Started(None, parts))

    def start_sum(self, numbers: list[int]) -> Callable[[], list[int]]:
        def move(members: Any) -> None:
            for out, _ in members:
                out.extend(map(sum, zip(*(given for _, given in members), strict=True)))

        def read_sums() -> list[int]:
            work.wait()
            return sums

        sums: list[int] = []
        work = self._collective("vote", tuple(range(self.size)), len(numbers), 0, move, sums, numbers)
        return read_sums

    def gather_objects(self, item: T) -> list[T]:
        def move(members: Any) -> None:
            for out, _ in members:
                out.extend(pickle.loads(given) for _, given in members)

        self.streak.leave()
        items: list[T] = []
        self._collective("objects", tuple(range(self.size)), None, 0, move, items, pickle.dumps(item)).wait()
        return items

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        self._asked[key] += 1
        key = (key, self._asked[key])
        if key not in self._cluster.results:
            self._cluster.results[key] = compute()
        result: T = self._cluster.results[key]
        return result


def _type(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.numel()


def _require_contiguous(tensors: Iterable[torch.Tensor]) -> None:
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise RankError("A strided tensor was handed to a collective, which gloo would get wrong in silence.")


def simulate(fn: Callable[..., T], nprocs: int, args: Sequence[Any] = ()) -> list[T]:
    """Like `launch`, on CPU threads of this process, and a hang is an error. Raises the first rank's failure.

    An Engine made inside `fn` joins the simulated ranks. Each rank has its own torch random state.
    """
    keep_fake_device_guard()
    cluster, results = _Cluster(nprocs), {}
    worlds = [SimulatedCommunicator(cluster, rank) for rank in range(nprocs)]
    generator_state = torch.get_rng_state()

    def run_rank(rank: int) -> None:
        with cluster.turn:
            simulated.set(worlds[rank])
            torch.set_rng_state(generator_state)
            try:
                results[rank] = fn(*args)
            except BaseException as error:
                cluster.failure = cluster.failure or error
            cluster.running.remove(rank)
            cluster.notice_deadlock()
            cluster.turn.notify_all()

    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(run_rank, rank), daemon=True)
        for rank in range(nprocs)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for world in worlds:
        world.errands.finish()
    torch.set_rng_state(generator_state)
    if cluster.failure is not None:
        raise cluster.failure
    if stuck := cluster.matcher.stuck():
        raise deadlock(stuck)
    for world in worlds:
        world.errands.raise_unseen()
    return [results[rank] for rank in range(nprocs)]

"""The communicator on `torch.distributed`: NCCL on GPUs, gloo on CPUs. docs/gpus.md lists what NCCL demands."""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from meshpass._torch import (
    abort_process_groups,
    coalesced_all_gather,
    coalesced_reduce_scatter,
    foreach_copy,
    prefixed_store,
)
from meshpass.distributed import host_exchange
from meshpass.distributed.communicator import Communicator, Ranks, Transfer, Work, Works, simulated
from meshpass.distributed.devices import choose_backend, choose_device, gpu_identity
from meshpass.distributed.errands import Errands
from meshpass.distributed.faults import NOTES, note_finished
from meshpass.distributed.rendezvous import start_process_group
from meshpass.distributed.slurm import torchrun_variables
from meshpass.distributed.watch import VOTE, Operation, Watch, Watched
from meshpass.distributed.wrapped import StagedCommunicator

T = TypeVar("T")
Tensors = list[torch.Tensor]

GLOO_AND_NCCL = "cpu:gloo,cuda:nccl"

_CPU = torch.device("cpu")
_REDUCE_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_SWAPPED_BYTES = 2**18
_POLL_SECONDS = 1e-4
_COMBINE: dict[str, Callable[..., torch.Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_REDUCED_AS = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}
"""Neither back end reduces these."""

_WATCHDOG_DELAY = 10.0
"""NCCL's watchdog ends the process without a cause. These seconds let the hosts notice first, and name the rank."""

# Renamed in torch 2.13.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """Threads started inside inherit Linux's batch policy: they get their share of a core, but never seize it.

    With every core busy, gloo's threads otherwise interrupt a rank as it sends, at up to milliseconds a message.
    """
    changed = False
    with suppress(AttributeError, OSError):  # Not Linux, or not allowed.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _gloo_group(ranks: Ranks | None, timeout: float) -> Any:
    """Without `ranks`, the hosts' own group of all, in which each talks to few."""
    with _threads_that_wait_their_turn(), nullcontext() if ranks else host_exchange.connecting_on_first_use():
        return dist.new_group(ranks and list(ranks), backend="gloo", timeout=timedelta(seconds=timeout))


class NcclCommunicator(Communicator):
    """Uses communicators of its own, so that the user's collectives cannot interleave with the step's.

    `control` is a gloo group of all ranks, so that what the hosts tell each other never waits for a device.
    """

    packs_below = 2**23
    alignment = 256

    def __init__(self, device: torch.device, control: Any, timeout: float) -> None:
        self.device, self._control, self._timeout = device, control, timeout
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._groups: dict[Ranks, Any] = {}
        self._everyone, self._watch = tuple(range(self.size)), None
        if self.size > 1:
            self.notes = prefixed_store("meshpass/notes")
            new_event = (lambda: torch.cuda.current_stream(device).record_event()) if device.type == "cuda" else None
            self._watch = Watch(prefixed_store(NOTES), self.rank, self.size, timeout, new_event)
            self._transfers = self._connected(self._everyone)
            self.prepare([self._everyone])

    def _new_group(self, ranks: Ranks) -> Any:
        return dist.new_group(list(ranks), backend="nccl", timeout=timedelta(seconds=self._timeout + _WATCHDOG_DELAY))

    def _connected(self, ranks: Ranks) -> Any:
        """NCCL makes a communicator in a group's first operation, which needs every member, even if it is a send."""
        group = self._new_group(ranks)
        if self.rank in ranks:
            dist.all_reduce(total := torch.zeros(1, device=self.device), group=group)
            total.item()  # It is over before the next communicator is made.
        return group

    def prepare(self, groups: Iterable[Ranks]) -> None:
        for ranks in sorted(set(groups) - set(self._groups)):
            self._groups[ranks] = self._connected(ranks)

    def close(self) -> None:
        """Let go of the communicators."""
        self._groups, self._control, self._transfers = {}, None, None
        if self._watch is not None:
            self._watch.close()

    def _started(
        self, kind: str, ranks: Ranks, nbytes: int | None, start: Callable[[], list[Any]], then: Any = None
    ) -> Work:
        operation = Operation(kind, ranks, nbytes)
        works = start() if self._watch is None else self._watch.wait(operation, start)
        return Watched(self._watch, operation, works, then)

    def all_reduce(self, ranks: Ranks, tensor: torch.Tensor, reduction: str) -> Work:
        if tensor.dtype in _REDUCED_AS:
            wide = tensor.to(_REDUCED_AS[tensor.dtype])
            return Works([self.all_reduce(ranks, wide, reduction)], lambda: tensor.copy_(wide))
        start = partial(dist.all_reduce, tensor, _REDUCE_OPS[reduction], self._groups[ranks], async_op=True)
        return self._started("all_reduce", ranks, tensor.nbytes, lambda: [start()])

    def all_gather(self, ranks: Ranks, output: torch.Tensor, piece: torch.Tensor) -> Work:
        return self.all_gather_many(ranks, [output], [piece])

    def all_gather_many(self, ranks: Ranks, outputs: Tensors, pieces: Tensors) -> Work:
        start = partial(self._all_gather, ranks, outputs, pieces)
        return self._started("all_gather", ranks, sum(output.nbytes for output in outputs), start)

    def _all_gather(self, ranks: Ranks, outputs: Tensors, pieces: Tensors) -> list[Any]:
        if len(outputs) > 1:
            return [coalesced_all_gather(self._groups[ranks], outputs, pieces)]
        return [_all_gather(outputs[0], pieces[0], self._groups[ranks], async_op=True)]

    def reduce_scatter(self, ranks: Ranks, piece: torch.Tensor, terms: torch.Tensor, reduction: str) -> Work:
        return self.reduce_scatter_many(ranks, [piece], [terms], reduction)

    def reduce_scatter_many(self, ranks: Ranks, pieces: Tensors, terms: Tensors, reduction: str) -> Work:
        if terms[0].dtype in _REDUCED_AS:
            wide, given = ([one.to(_REDUCED_AS[one.dtype]) for one in tensors] for tensors in (pieces, terms))
            return Works([self.reduce_scatter_many(ranks, wide, given, reduction)], lambda: foreach_copy(pieces, wide))
        start = partial(self._reduce_scatter, ranks, pieces, terms, reduction)
        return self._started("reduce_scatter", ranks, sum(one.nbytes for one in terms), start)

    def _reduce_scatter(self, ranks: Ranks, pieces: Tensors, terms: Tensors, reduction: str) -> list[Any]:
        if len(pieces) > 1:
            return [coalesced_reduce_scatter(self._groups[ranks], pieces, terms, _REDUCE_OPS[reduction])]
        return [_reduce_scatter(pieces[0], terms[0], _REDUCE_OPS[reduction], self._groups[ranks], async_op=True)]

    def all_to_all(
        self, ranks: Ranks, output: torch.Tensor, pieces: torch.Tensor, receives: list[int], sends: list[int]
    ) -> Work:
        start = partial(dist.all_to_all_single, output, pieces, receives, sends, self._groups[ranks], async_op=True)
        return self._started("all_to_all", ranks, None, lambda: [start()])

    def broadcast(self, ranks: Ranks, tensor: torch.Tensor, root: int) -> Work:
        start = partial(dist.broadcast, tensor, root, self._groups[ranks], async_op=True)
        return self._started("broadcast", ranks, tensor.nbytes, lambda: [start()])

    def transfer(self, transfers: Sequence[Transfer]) -> Work:
        # Even a lone send is a batch: NCCL would put it on a communicator of its own, where no batch meets it.
        ops = [dist.P2POp(dist.isend if t.sends else dist.irecv, t.tensor, t.peer, self._transfers) for t in transfers]
        kind = " and ".join(sorted({"send" if one.sends else "recv" for one in transfers}))
        peers, nbytes = tuple(sorted({one.peer for one in transfers})), sum(one.tensor.nbytes for one in transfers)
        return self._started(kind, peers, nbytes, lambda: dist.batch_isend_irecv(ops))

    def gather_objects(self, item: T) -> list[T]:
        return self._between_hosts(host_exchange.gather_objects, item)

    def gather_numbers(self, numbers: list[int]) -> list[list[int]]:
        return self._between_hosts(host_exchange.gather_numbers, numbers)

    def _between_hosts(self, gather: Callable[[Any, T], list[T]], item: T) -> list[T]:
        if self._watch is None:
            return [item]
        self.streak.leave()
        operation = Operation("the all_gather in which the hosts compare their calls", self._everyone)
        items: list[T] = self._watch.wait(operation, partial(gather, self._control, item))
        return items

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def start_sum(self, numbers: list[int]) -> Callable[[], list[int]]:
        assert self._watch is not None
        watch, operation, group = self._watch, Operation(VOTE, self._everyone), self._groups[self._everyone]
        if self.device.type != "cuda":
            return partial(watch.wait, operation, watch.wait(operation, partial(Communicator.start_sum, self, numbers)))
        # On a stream of its own, the result reaches the host without waiting for this step's kernels.
        on_host = torch.tensor(numbers, dtype=torch.int64, device="cpu", pin_memory=True)
        with torch.cuda.stream(self._side_stream):
            total = on_host.to(self.device, non_blocking=True)
            dist.all_reduce(total, group=group, async_op=True).wait()
            on_host.copy_(total, non_blocking=True)
            watch.follow_on_device(operation)
            arrived = self._side_stream.record_event()

        def read_sums() -> list[int]:
            while not arrived.query():
                if watch.verdict is not None:
                    raise watch.verdict
                time.sleep(_POLL_SECONDS)
            return on_host.tolist()

        return read_sums


class GlooCommunicator(NcclCommunicator):
    """The same on the host. gloo's own all-gather and reduce-scatter are three times slower than sends and receives."""

    packs_below = 2**19
    alignment = 1

    def _connected(self, ranks: Ranks) -> Any:
        return _gloo_group(ranks, self._timeout)

    def all_reduce(self, ranks: Ranks, tensor: torch.Tensor, reduction: str) -> Work:
        if len(ranks) != 2 or tensor.nbytes > _SWAPPED_BYTES or tensor.dtype in _REDUCED_AS:
            return super().all_reduce(ranks, tensor, reduction)
        # One message each way and no worker thread. Both ranks combine the same terms in the same order.
        terms = [tensor if rank == self.rank else torch.empty_like(tensor) for rank in ranks]
        theirs = 1 - ranks.index(self.rank)
        start = partial(_swap, self._groups[ranks], ranks, {ranks[theirs]: tensor}, {ranks[theirs]: terms[theirs]})
        return self._started("all_reduce", ranks, tensor.nbytes, start, lambda: _COMBINE[reduction](*terms, out=tensor))

    def _all_gather(self, ranks: Ranks, outputs: Tensors, pieces: Tensors) -> list[Any]:
        works = []
        for output, piece in zip(outputs, pieces, strict=True):
            rows = dict(zip(ranks, output.view(len(ranks), -1), strict=True))
            own = rows.pop(self.rank)
            works += _swap(self._groups[ranks], ranks, dict.fromkeys(rows, piece), rows)
            if own.data_ptr() != piece.data_ptr():
                own.copy_(piece)
        return works

    def _reduce_scatter(self, ranks: Ranks, pieces: Tensors, terms: Tensors, reduction: str) -> list[Any]:
        return [self._reduce_scatter_one(ranks, *pair, reduction) for pair in zip(pieces, terms, strict=True)]

    def _reduce_scatter_one(self, ranks: Ranks, piece: torch.Tensor, terms: torch.Tensor, reduction: str) -> Work:
        rows = dict(zip(ranks, terms.view(len(ranks), -1), strict=True))
        own = rows.pop(self.rank)
        arriving = {peer: torch.empty_like(piece) if i else piece for i, peer in enumerate(rows)}

        def combine() -> None:
            for term in (own, *list(arriving.values())[1:]):
                _COMBINE[reduction](piece, term, out=piece)

        return Works(_swap(self._groups[ranks], ranks, rows, arriving), combine if rows else lambda: piece.copy_(own))


def _swap(group: Any, ranks: Ranks, leaving: dict[int, torch.Tensor], arriving: dict[int, torch.Tensor]) -> list[Any]:
    works = [group.recv([tensor], ranks.index(peer), 0) for peer, tensor in arriving.items()]
    return works + [group.send([tensor], ranks.index(peer), 0) for peer, tensor in leaving.items()]


_joined: dict[tuple[Any, ...], Communicator] = {}
_open: list[NcclCommunicator] = []
_farewells: list[Callable[[], None]] = []


def current_world(device: str | None = None, timeout: float = 600.0) -> Communicator:
    """The simulator's communicator if there is one; else the default process group's, started if need be."""
    world: Communicator = simulated.get() or join_world(device, timeout)
    return world


def join_world(asked_device: str | None, timeout: float) -> Communicator:
    """The communicator of the default process group; of torchrun's or srun's environment; or else of one rank."""
    if not dist.is_initialized():
        os.environ.update(torchrun_variables(os.environ))
    device = choose_device(asked_device)
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        start_process_group(GLOO_AND_NCCL if device.type == "cuda" and dist.is_nccl_available() else "gloo", timeout)
        atexit.register(lambda: leave_world(abort=hasattr(sys, "last_value")))
    key = (dist.group.WORLD, device, timeout)
    if key not in _joined:
        _joined[key] = _new_world(device, timeout)
    return _joined[key]


def _new_world(device: torch.device, timeout: float) -> Communicator:
    control = _gloo_group(None, timeout) if dist.is_initialized() and dist.get_world_size() > 1 else None
    if control is not None and not _open:
        _farewells.append(partial(note_finished, prefixed_store(NOTES), dist.get_rank()))
        atexit.register(lambda: _say_farewell(hasattr(sys, "last_value")))
    identity = gpu_identity(device)
    on_nccl = choose_backend(host_exchange.gather_objects(control, identity) if control else [identity]) == "nccl"
    _open.append(
        world := NcclCommunicator(device, control, timeout) if on_nccl else GlooCommunicator(_CPU, control, timeout)
    )
    atexit.register(_exit_with_unseen_failure, world.errands)
    return world if world.device == device else StagedCommunicator(world, device)


def _exit_with_unseen_failure(errands: Errands) -> None:
    """A script whose last save failed must not look as if it had succeeded, and raising here would not change that."""
    for error in errands.failures.values():
        sys.stdout.flush()
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def finish_errands() -> None:
    """Wait for what goes on in the background, and raise a failure that the script has not seen."""
    for world in _open:
        world.errands.finish()
        world.errands.raise_unseen()


def _say_farewell(has_failed: bool) -> None:
    """Ranks that still wait for this one can then tell that it has finished, and not died."""
    while _farewells:
        farewell = _farewells.pop()
        if not has_failed:
            farewell()


def leave_world(abort: bool = False) -> None:
    """Close every communicator. Left to the interpreter's exit, gloo's threads can abort the process.

    A rank that has failed must `abort`: NCCL would wait for operations that its peers will never join.
    """
    for world in _open:
        world.errands.finish()
    _say_farewell(abort)
    on_nccl = any(world.device.type == "cuda" for world in _open)
    while _open:
        _open.pop().close()
    _joined.clear()
    if dist.is_initialized():
        abort_process_groups() if abort and on_nccl else dist.destroy_process_group()

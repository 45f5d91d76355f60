"""The code that GPUs communicate through, run on gloo."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from meshpass._torch import coalesced_all_gather, coalesced_reduce_scatter, real_tensors
from meshpass.distributed import Communicator, process_groups
from meshpass.distributed.buffers import as_bytes
from meshpass.distributed.process_groups import GlooCommunicator, NcclCommunicator
from meshpass.distributed.wrapped import StagedCommunicator

_NCCL_DTYPES = {torch.int8, torch.uint8, torch.int32, torch.int64}
_NCCL_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_POISON = 0xFF
"""NaN in every floating-point type."""

Tensors = Sequence[torch.Tensor]


class NcclRefusalError(Exception):
    """NCCL would raise, hang or race here."""


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise NcclRefusalError(fault)


class _Work:
    """Until the wait, what is read has to stay as it was, and what is written holds no result."""

    def __init__(self, unwaited: set[_Work], read: Tensors, written: Tensors, results: Tensors) -> None:
        self._unwaited, self._arriving = unwaited, list(zip(written, results, strict=True))
        for tensor in written:
            as_bytes(tensor).fill_(_POISON)
        self._in_flight = [(as_bytes(tensor), as_bytes(tensor).clone()) for tensor in (*read, *written)]
        unwaited.add(self)

    def wait(self) -> None:
        with real_tensors():
            _require(all(torch.equal(*pair) for pair in self._in_flight), "A buffer was written while in flight.")
            for tensor, result in self._arriving:
                tensor.copy_(result)
        self._in_flight, self._arriving = [], []
        self._unwaited.discard(self)


class StrictDistributed:
    """`torch.distributed` with NCCL's rules, and with NCCL's worst timing on both sides.

    A start blocks the host until its peers join, as NCCL's does whenever it first needs a connection. So ranks that
    start operations in different orders time out, even on different communicators. Yet results come only at the wait.
    """

    def __init__(self) -> None:
        self.unwaited: set[_Work] = set()
        self._used: set[Any] = set()
        self._all_gather, self._reduce_scatter = process_groups._all_gather, process_groups._reduce_scatter

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    def new_group(self, ranks: list[int] | None, backend: str, timeout: Any) -> Any:
        return dist.new_group(ranks, backend="gloo", timeout=timeout)

    def _start(self, group: Any, read: Tensors, written: Tensors, run: Callable[[Tensors, Tensors], object]) -> _Work:
        with real_tensors():
            for tensor in (*read, *written):
                _require(tensor.is_contiguous(), "NCCL takes only contiguous tensors.")
                _require(tensor.dtype in _NCCL_DTYPES, f"NCCL has no {tensor.dtype}.")
            self._used.add(group)
            results = [tensor.clone() for tensor in written]
            run([tensor.clone() for tensor in read], results)
            return _Work(self.unwaited, read, written, results)

    def all_reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, **options: bool) -> Any:
        _require(tensor.numel(), "An empty tensor was reduced.")
        work = self._start(group, [], [tensor], lambda _, out: dist.all_reduce(out[0], op, group))
        return work if options.get("async_op") else work.wait()

    def all_gather(self, output: torch.Tensor, piece: torch.Tensor, group: Any, async_op: bool) -> _Work:
        _require_own_row(output, piece, group)
        return self._start(group, [piece], [output], lambda given, out: self._all_gather(out[0], given[0], group))

    def reduce_scatter(self, piece: torch.Tensor, terms: torch.Tensor, op: Any, group: Any, async_op: bool) -> _Work:
        _require_own_row(terms, piece, group)
        return self._start(group, [terms], [piece], lambda src, out: self._reduce_scatter(out[0], src[0], op, group))

    def coalesced_all_gather(self, group: Any, outputs: Tensors, pieces: Tensors) -> _Work:
        for output, piece in zip(outputs, pieces, strict=True):
            _require_own_row(output, piece, group)
        return self._start(group, pieces, outputs, lambda src, out: coalesced_all_gather(group, [*out], [*src]).wait())

    def coalesced_reduce_scatter(self, group: Any, pieces: Tensors, terms: Tensors, op: Any) -> _Work:
        for term, piece in zip(terms, pieces, strict=True):
            _require_own_row(term, piece, group)
        return self._start(
            group, terms, pieces, lambda src, out: coalesced_reduce_scatter(group, [*out], [*src], op).wait()
        )

    def all_to_all_single(self, output: torch.Tensor, pieces: torch.Tensor, *rest: Any, async_op: bool) -> _Work:
        _require(not _overlap(output, pieces), "NCCL has no all-to-all in place.")
        return self._start(
            rest[-1], [pieces], [output], lambda given, out: dist.all_to_all_single(out[0], given[0], *rest)
        )

    def broadcast(self, tensor: torch.Tensor, root: int, group: Any, async_op: bool) -> _Work:
        _require(tensor.numel(), "An empty tensor was broadcast.")
        read, written = ([tensor], []) if root == dist.get_rank() else ([], [tensor])
        return self._start(group, read, written, lambda given, out: dist.broadcast([*given, *out][0], root, group))

    def batch_isend_irecv(self, ops: list[dist.P2POp]) -> list[_Work]:
        group = ops[0].group
        _require(group in self._used, "A communicator's first operation needs every member, so cannot be a send.")
        _require(all(op.tensor.numel() and not op.tag for op in ops), "A transfer is empty, or has a tag.")
        sends, receives = ([op for op in ops if op.op is kind] for kind in (dist.isend, dist.irecv))

        def run(given: Tensors, out: Tensors) -> None:
            pairs = zip((*sends, *receives), (*given, *out), strict=True)
            for work in dist.batch_isend_irecv([dist.P2POp(op.op, tensor, op.peer, group) for op, tensor in pairs]):
                work.wait()

        # NCCL gives one work for the batch, not one for each transfer.
        return [self._start(group, [op.tensor for op in sends], [op.tensor for op in receives], run)]


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    starts = first.data_ptr(), second.data_ptr()
    return max(starts) < min(starts[0] + first.nbytes, starts[1] + second.nbytes)


def _require_own_row(whole: torch.Tensor, piece: torch.Tensor, group: Any) -> None:
    is_even = piece.numel() and (whole.dtype, whole.numel()) == (piece.dtype, piece.numel() * group.size())
    _require(is_even, "NCCL needs pieces of one size and dtype, and not empty.")
    in_place = piece.data_ptr() == whole.data_ptr() + group.rank() * piece.nbytes
    _require(in_place or not _overlap(whole, piece), "A piece may share memory only with this rank's own row.")


def _worlds_made_by(make: Callable[[torch.device, Any, float], Communicator]) -> AbstractContextManager[Any]:
    def new_world(device: torch.device, timeout: float) -> Communicator:
        return make(device, process_groups._gloo_group(None, timeout) if dist.get_world_size() > 1 else None, timeout)

    return patch.multiple(process_groups, _new_world=new_world, _joined={})


@contextmanager
def strict_nccl_on_cpu() -> Iterator[StrictDistributed]:
    """Inside, Engines on launched CPU ranks take NCCL's code path, and are held to its rules."""
    strict = StrictDistributed()
    replaced = {"dist": strict, "_all_gather": strict.all_gather, "_reduce_scatter": strict.reduce_scatter}
    replaced |= {name: getattr(strict, name) for name in ("coalesced_all_gather", "coalesced_reduce_scatter")}
    with patch.multiple(process_groups, **replaced), _worlds_made_by(NcclCommunicator):  # type: ignore[call-overload]
        yield strict
    _require(not strict.unwaited, "An operation was never waited for, so NCCL would hold on to its tensors.")


def staged_on_cpu() -> AbstractContextManager[Any]:
    """Inside, Engines on launched CPU ranks communicate as ranks that share a GPU do."""
    return _worlds_made_by(
        lambda device, control, timeout: StagedCommunicator(GlooCommunicator(device, control, timeout), device)
    )

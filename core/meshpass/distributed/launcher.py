"""Starting ranks on this host."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from meshpass.distributed.process_groups import GLOO_AND_NCCL, finish_errands, leave_world
from meshpass.errors import RankError
from meshpass.hooks.registry import isolated_plugins, only_plugins

T = TypeVar("T")

_GRACE_SECONDS = 1.0
"""After a failure, how long the other ranks get to report an earlier cause."""


def launch(fn: Callable[..., T], nprocs: int, args: Sequence[Any] = ()) -> list[T]:
    """Run `fn(*args)` on `nprocs` local ranks, with the process group started, and return their results.

    Ranks take a GPU each if there are enough. If one fails, all are ended and `RankError` gives the
    first cause. As with `multiprocessing`, call this under `if __name__ == "__main__":`.
    """
    if type(nprocs) is not int or nprocs < 1:
        raise RankError(f"nprocs is {nprocs!r}.\n  Give a positive number of ranks.")
    # A fork server that has imported torch starts ranks in a fraction of a second.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["meshpass.auto", "torch._dynamo", "torch.export._trace"])
    job = cloudpickle.dumps((_with_plugins, (isolated_plugins(), fn, tuple(args))))
    processes, pipes = [], {}
    with tempfile.TemporaryDirectory(prefix="meshpass-") as folder:
        try:
            for rank in range(nprocs):
                ours, theirs = context.Pipe()
                settings = (rank, nprocs, os.path.join(folder, "store"), dict(os.environ), theirs)
                processes.append(context.Process(target=_run_rank, args=(job, *settings)))
                processes[-1].start()
                theirs.close()
                pipes[ours] = rank
            with _passing_on_sigterm(processes):
                results = _collect(dict(pipes), processes)
            for process in processes:
                process.join(30)
            return results
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
            for pipe in pipes:
                pipe.close()


def _with_plugins(isolated: dict[str, object] | None, fn: Callable[..., T], args: Sequence[Any]) -> T:
    """A rank sees the plugins that its launcher did."""
    with nullcontext() if isolated is None else only_plugins(**isolated):
        return fn(*args)


@contextmanager
def _passing_on_sigterm(processes: Sequence[Any]) -> Iterator[None]:
    """Let the ranks act on SIGTERM, which `fit` does by saving, and only then end as the signal asks."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []

    def pass_on(number: int, _frame: Any) -> None:
        received.append(number)
        for process in processes:
            process.terminate()

    before = signal.signal(signal.SIGTERM, pass_on)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        if received:
            raise SystemExit(128 + signal.SIGTERM)


def _collect(pipes: dict[Any, int], processes: Sequence[Any]) -> list[Any]:
    results, failures, deadline = {}, [], None
    while pipes and (ready := wait(list(pipes), None if deadline is None else max(deadline - time.monotonic(), 0))):
        for pipe in ready:
            rank = pipes.pop(pipe)
            try:
                failed_at, results[rank] = pickle.loads(pipe.recv_bytes())  # type: ignore[union-attr]
            except (EOFError, ConnectionError):
                processes[rank].join(5)
                # A death comes first: the others' errors are then only lost connections.
                failed_at, results[rank] = 0.0, f"Its process died with exit code {processes[rank].exitcode}."
            if failed_at is not None:
                failures.append((failed_at, rank))
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
    if failures:
        rank = min(failures)[1]
        raise RankError(f"Rank {rank} of {len(processes)} failed.\n{results[rank]}")
    return [results[rank] for rank in range(len(processes))]


def _run_rank(job: bytes, rank: int, nprocs: int, store: str, environment: dict[str, str], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher takes Ctrl-C, and ends the ranks.
    threading.Thread(target=_die_with_launcher, args=(pipe,), daemon=True).start()
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(nprocs), LOCAL_WORLD_SIZE=str(nprocs))
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    try:
        on_gpus = torch.cuda.device_count() >= nprocs and dist.is_nccl_available()
        if on_gpus:
            torch.cuda.set_device(rank)
        dist.init_process_group(GLOO_AND_NCCL if on_gpus else "gloo", f"file://{store}", rank=rank, world_size=nprocs)
        fn, args = pickle.loads(job)
        failed, report = False, cloudpickle.dumps((None, fn(*args)))
        finish_errands()
    except BaseException:
        failed, report = True, pickle.dumps((time.time(), traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(report)
    leave_world(abort=failed)


def _die_with_launcher(pipe: Connection) -> None:
    """The launcher never writes, so the pipe becomes readable only when the launcher is gone."""
    pipe.poll(None)
    os._exit(1)

"""Starting the process group from torchrun's environment, on the first attempt or after a restart."""

from __future__ import annotations

import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from meshpass._torch import prefixed_store
from meshpass.distributed.host_exchange import connecting_on_first_use
from meshpass.errors import RankError


def start_process_group(backend: str, timeout: float) -> None:
    """As `init_process_group`, in a fresh corner of the store.

    torchrun keeps its store across restarts, and gloo would connect to the addresses of the dead ranks.
    """
    limit = timedelta(seconds=timeout)
    store, rank, size = next(rendezvous("env://", timeout=limit))
    attempt = _welcome_all(store, size, timeout) if rank == 0 else _ask_for_welcome(store, rank)
    with connecting_on_first_use():  # The Engine does not use this group, and the script may not either.
        dist.init_process_group(
            backend, store=prefixed_store(attempt, store), rank=rank, world_size=size, timeout=limit
        )


def _ask_for_welcome(store: Any, rank: int) -> str:
    # Hosts count restarts differently, so the attempt's name has to come from rank 0, in answer to this process.
    token = secrets.token_hex(8)
    store.set(f"meshpass/hello/{rank}", token)
    attempt: str = store.get(f"meshpass/welcome/{token}").decode()
    store.set(f"{attempt}/joined/{rank}", "")
    return attempt


def _welcome_all(store: Any, size: int, timeout: float) -> str:
    attempt, deadline = f"meshpass/{secrets.token_hex(8)}", time.monotonic() + timeout
    awaited = list(range(1, size))
    while awaited := [rank for rank in awaited if not store.check([f"{attempt}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise RankError(f"Rank {awaited[0]} did not make its Engine within {timeout:g} s.\n  See that rank's log.")
        for rank in awaited:
            if store.check([f"meshpass/hello/{rank}"]):
                store.set(f"meshpass/welcome/{store.get(f'meshpass/hello/{rank}').decode()}", attempt)
        time.sleep(0.02)
    return attempt

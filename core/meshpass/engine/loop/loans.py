"""Gradients that the script is given where they were reduced, in buckets that the next backward fills again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack

from meshpass._torch import below_autograd, storage_id


class Loans:
    """Most scripts drop their gradients before the next backward. One that keeps any gets copies from then on."""

    def __init__(self, buckets: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._buckets = buckets
        self._lent: list[tuple[torch.Tensor, StorageWeakRef]] = []
        self._copies = False

    @contextmanager
    def kept_intact(self) -> Iterator[None]:
        """Around a backward and its `take`. What the script still holds is put back afterwards."""
        self._lent = [(bucket, alias) for bucket, alias in self._lent if not alias.expired()]
        saved = [(bucket, bucket.clone()) for bucket, _ in self._lent]
        self._copies |= bool(saved)
        try:
            yield
        finally:
            for bucket, values in saved:
                bucket.copy_(values)

    def take(self, gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The gradients as tensors that no later run changes."""
        buckets = list(self._buckets())
        if not buckets:
            return list(gradients)
        numbers = {storage_id(bucket): number for number, bucket in enumerate(buckets)}
        homes = [numbers.get(storage_id(gradient)) for gradient in gradients]
        pairs = zip(gradients, homes, strict=True)
        if self._copies:
            return [gradient if home is None else gradient.clone() for gradient, home in pairs]
        # Another storage over the same memory, whose end says that the script has let go.
        aliases = {home: from_dlpack(buckets[home]) for home in set(homes) if home is not None}
        self._lent += [(buckets[home], StorageWeakRef(alias.untyped_storage())) for home, alias in aliases.items()]
        with below_autograd():
            return [
                one if home is None else aliases[home].as_strided(one.shape, one.stride(), one.storage_offset())
                for one, home in pairs
            ]

"""A batch, split into its tensors and everything else."""

from __future__ import annotations

import pickle
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from meshpass._torch import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from meshpass.errors import BatchError

PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)


class Alone(NamedTuple):
    """A batch that is one tensor."""

    tensor: torch.Tensor


@dataclass(frozen=True)
class Batch:
    """The tensors of a batch, with the structure and constants around them.

    Attributes:
        with_gradient: the positions of the tensors whose gradients the caller wants.
    """

    tensors: tuple[torch.Tensor, ...]
    names: tuple[str, ...]
    constants: dict[str, Any]
    _keys: tuple[str | None, ...]
    _structure: TreeSpec
    _real: tuple[torch.Tensor, ...] = ()
    _rows: tuple[bool, ...] = ()
    with_gradient: tuple[int, ...] = ()

    @classmethod
    def of(cls, batch: Any, keywords: tuple[Collection[str], bool] = ((), True)) -> Batch:
        """Read a tensor, a sequence or a mapping. `keywords` are the model's, as `CapturedModule` has them."""
        if isinstance(batch, Batch):
            return batch
        if isinstance(batch, torch.Tensor):
            batch = Alone(batch)
        elif isinstance(batch, Mapping):
            batch = _as_forward_sees(batch, *keywords)
        elif isinstance(batch, list | tuple):
            batch = batch if isinstance(batch, Alone) else tuple(batch)
        else:
            raise BatchError(f"A {type(batch).__name__} is not a batch.\n  Pass a tuple or a mapping of tensors.")
        leaves, structure = tree_flatten(batch, is_leaf=_is_sequence_of_constants)
        tensors = tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
        for leaf in leaves:
            _check_leaf(leaf)
        if not any(tensor.ndim for tensor in tensors):
            raise BatchError("The batch has no tensor with a dim 0.\n  Stack the samples along dim 0.")
        flat = isinstance(batch, dict) and len(batch) == len(leaves)
        keys = [str(key) for key, entry in batch.items() if isinstance(entry, torch.Tensor)] if flat else []
        names = keys if len(keys) == len(tensors) else [f"batch.{i}" for i in range(len(tensors))]
        titles = list(map(str, batch)) if flat else [f"#{position}" for position in range(len(leaves))]
        others = tuple(None if isinstance(leaf, torch.Tensor) else t for t, leaf in zip(titles, leaves, strict=True))
        constants = {key: leaf for key, leaf in zip(others, leaves, strict=True) if key is not None}
        return cls(tensors, tuple(names), constants, others, structure)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Those of its tensors."""
        return tuple(tuple(tensor.shape) for tensor in self.tensors)

    @property
    def given(self) -> tuple[torch.Tensor, ...]:
        """Its tensors as the user gave them, also if it has been resized."""
        return self._real or self.tensors

    @property
    def size(self) -> int:
        """The number of samples: the most common length of dim 0, or on a tie the greatest."""
        rows = self._rows or [tensor.ndim > 0 for tensor in self.tensors]
        lengths = [len(tensor) for tensor in compress(self.tensors, rows)]
        return max(lengths, key=lambda length: (lengths.count(length), length))

    @property
    def per_sample(self) -> tuple[bool, ...]:
        """For each tensor, whether it has a row for each sample."""
        size = self.size
        return self._rows or tuple(tensor.ndim > 0 and len(tensor) == size for tensor in self.tensors)

    @property
    def has_only_samples(self) -> bool:
        """Whether dim 0 is the same in all tensors that have one."""
        return len({len(tensor) for tensor in self.tensors if tensor.ndim}) == 1

    def require_only_samples(self, because: str) -> None:
        """Refuse a batch in which it is unclear which tensors hold samples."""
        lengths = {name: len(t) for name, t in zip(self.names, self.tensors, strict=True) if t.ndim}
        if not self.has_only_samples:
            raise BatchError(
                f"The batch's tensors differ in dim 0 ({lengths}), and {because}.\n"
                "  Give each tensor a row for each sample, or make it a buffer of the model."
            )

    def resized(self, size: int) -> Batch:
        """A batch of `size` samples with these shapes and constants, and no data."""
        shapes = [
            (size, *t.shape[1:]) if rows else t.shape for t, rows in zip(self.tensors, self.per_sample, strict=True)
        ]
        hollow = [torch.empty(s, dtype=t.dtype, device="meta") for s, t in zip(shapes, self.tensors, strict=True)]
        return replace(self, tensors=tuple(hollow), _real=self.given, _rows=self.per_sample)

    def hollow(self) -> Batch:
        """Its shapes and constants, holding on to no data."""
        return replace(self.resized(self.size), _real=())

    def examples(self) -> list[torch.Tensor]:
        """Real tensors of its shapes. A resized batch repeats the rows that it was made from."""
        made = []
        for tensor, real in zip(self.tensors, self.given, strict=True):
            if real.is_meta or not real.numel():
                real = torch.zeros(tensor.shape, dtype=tensor.dtype)
            made.append(real.detach() if real.shape == tensor.shape else real[torch.arange(len(tensor)) % len(real)])
        return made

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> Batch:
        """The same structure and constants around other tensors."""
        return replace(self, tensors=tuple(tensors), _real=(), _rows=())

    def unflatten(self, constants: Mapping[str, Any] | None = None) -> Any:
        """The tuple or dict that the model and the loss take, optionally around other constants."""
        remaining, given = iter(self.tensors), self.constants if constants is None else constants
        return tree_unflatten([next(remaining) if key is None else given[key] for key in self._keys], self._structure)

    def signature(self, sizes: bool = True) -> Hashable:
        """Its structure, dtypes and sizes, or all but the sizes. It is equal across processes for like batches."""
        types = tuple((tuple(t.shape) if sizes else t.ndim, t.dtype) for t in self.tensors)
        return types, self._keys, str(self._structure), self.with_gradient

    def comparable(self, keys: Collection[str]) -> list[tuple[str, Hashable]]:
        """These constants, in a form that is equal across processes for equal ones."""
        return [(key, _constant_key(value)) for key, value in self.constants.items() if key in keys]

    def describe(self) -> str:
        """Names, dtypes and shapes, for messages."""
        parts = [f"{n}: {str(t.dtype)[6:]}{list(t.shape)}" for n, t in zip(self.names, self.tensors, strict=True)]
        return ", ".join(parts + [repr(leaf)[:40] for leaf in self.constants.values()][:8])


def is_text_column(entry: Any) -> bool:
    """Whether an entry is a list of strings, as collating a dataset's names or raw text gives."""
    return isinstance(entry, list | tuple) and bool(entry) and isinstance(entry[0], str)


def _as_forward_sees(batch: Mapping[Any, Any], named: Collection[str], takes_others: bool) -> dict[Any, Any]:
    """Keys that `forward` names are sorted, so that their order chooses no program. The others keep theirs."""
    batch = {key: e.tolist() if isinstance(e, np.ndarray) and e.dtype.kind in "US" else e for key, e in batch.items()}
    others = [key for key in batch if key not in named]
    if not takes_others:
        others = [key for key in others if key == "labels" or not is_text_column(batch[key])]
    return {key: batch[key] for key in (*sorted(key for key in batch if key in named), *others)}


def _is_sequence_of_constants(item: Any) -> bool:
    if type(item) not in (list, tuple) or not item or isinstance(item[0], torch.Tensor):
        return False
    return all(isinstance(leaf, PLAIN) for leaf in tree_leaves(item))


def _check_leaf(leaf: Any) -> None:
    if isinstance(leaf, np.ndarray):
        raise BatchError("The batch holds a numpy array.\n  Convert it with torch.from_numpy.")
    if isinstance(leaf, torch.Tensor):
        if leaf.layout != torch.strided or leaf.is_nested:
            raise BatchError("The batch holds a sparse or nested tensor.\n  Pass a dense one, padded if need be.")
    elif not isinstance(leaf, PLAIN):
        inside = leaf.values() if isinstance(leaf, Mapping) else getattr(leaf, "__dict__", {}).values()
        if any(isinstance(entry, torch.Tensor) for entry in inside):
            raise BatchError(
                f"The batch hides tensors in a {type(leaf).__name__}, where they would count as constants.\n"
                "  Put them in a tuple, list or dict."
            )


def _constant_key(leaf: Any) -> Hashable:
    if isinstance(leaf, PLAIN):
        return repr(leaf)
    try:
        return pickle.dumps(leaf)
    except Exception:  # What the model reads of it shows in the program, which the ranks compare too.
        return type(leaf).__qualname__

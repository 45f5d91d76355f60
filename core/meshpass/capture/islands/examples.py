"""Real tensors for the fake ones of a capture, so that an island can be run once to see what it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from meshpass._torch import FakeTensor, example_size, tree_leaves, tree_map
from meshpass.capture.placeholders import has_memory
from meshpass.ir.torch_sizes import SYMBOLIC


class Examples:
    """What follows from the batch alone is worked out, since code may rely on it. The rest is drawn at random."""

    def __init__(
        self, device: torch.device, samples: int, sources: Callable[[], Iterable[tuple[torch.Tensor, torch.Tensor]]]
    ) -> None:
        self._device, self.samples, self._sources = device, samples, sources
        self._calls: list[tuple[Any, Any, Any]] = []
        self._known: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._has_begun = False

    def note(self, func: Any, arguments: Any, results: Any) -> None:
        """The model has made this call on fake tensors."""
        self._calls.append((func, arguments, results))

    def of(self, tensor: torch.Tensor, is_weight: bool = False) -> torch.Tensor:
        """An example for one tensor. Call it on real tensors."""
        self._catch_up()
        if id(tensor) in self._known:
            return self._known[id(tensor)][1].detach().clone()
        if has_memory(tensor) and not tensor.is_meta:
            return tensor.detach().to(self._device, copy=True)
        shape = tuple(map(example_size, tensor.shape))
        drawn = torch.randn(shape, generator=torch.Generator().manual_seed(len(self._known) + sum(shape)), device="cpu")
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return (drawn > 0 if tensor.dtype is torch.bool else drawn * 0).to(self._device, tensor.dtype)
        return (drawn * shape[-1] ** -0.5 if is_weight and shape else drawn).to(self._device, tensor.dtype)

    def add(self, fake: torch.Tensor, real: torch.Tensor) -> None:
        """This is the example of `fake`."""
        self._known[id(fake)] = fake, real

    def _catch_up(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            for fake, real in self._sources():
                self.add(fake, real.detach().to(self._device, copy=True))
        calls, self._calls = self._calls, []
        for func, arguments, results in calls:
            fakes = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, FakeTensor)]
            if not all(id(fake) in self._known for fake in fakes):
                if results is None or any(results is fake for fake in fakes):  # It may have written to the first.
                    self._known.pop(id(fakes[0]), None)
                continue
            try:
                args, kwargs = tree_map(self._real, arguments)
                with torch.no_grad():
                    pairs = list(zip(tree_leaves(results), tree_leaves(func(*args, **kwargs)), strict=True))
            except Exception:  # It needs a number that depends on a weight.
                continue
            for fake, real in pairs:
                if isinstance(fake, FakeTensor):
                    self.add(fake, real)

    def _real(self, item: Any) -> Any:
        if isinstance(item, FakeTensor):
            return self._known[id(item)][1]
        if isinstance(item, slice):
            return slice(*map(self._real, (item.start, item.stop, item.step)))
        return example_size(item) if isinstance(item, SYMBOLIC) else item

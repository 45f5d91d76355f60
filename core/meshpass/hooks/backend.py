"""Code back ends, which compile the compute between a rank's communication."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch

from meshpass._torch import OpOverload
from meshpass.errors import PluginError, StrategyError
from meshpass.hooks.strategy import Strategy

GraphFunction = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


class CodeBackend(ABC):
    """Turns graphs of ATen kernels into faster functions.

    A graph has static shapes and strides and no autograd. It draws no random numbers, does not communicate, and
    writes only to tensors that it made. Equal graphs, such as those of repeated blocks, are compiled once.

    With `symbolic_sizes`, a graph's last inputs may be ints, from which its sizes follow. Its examples are then fake
    tensors and `SymInt`s, and what the back end assumes about those limits the batches that the program takes.
    """

    symbolic_sizes: ClassVar[bool] = False

    def takes(self, kernel: OpOverload) -> bool:
        """Whether graphs may hold this kernel. One that is refused runs on its own, between two graphs."""
        return True

    @abstractmethod
    def compile(self, graph: torch.fx.GraphModule, examples: list[torch.Tensor]) -> GraphFunction:
        """A function that returns what `graph(*inputs)` does, in new tensors on each call.

        It gets the inputs in one list, which it may empty to free them early. `examples` are zeros with the
        inputs' shapes, strides, dtypes and device. `graph` may be changed. It must not communicate.
        """


def chosen_backend(strategy: Strategy) -> tuple[str, CodeBackend] | None:
    """The code back end that is on, with its plugin's name."""
    offered = strategy.collect("meshpass_code_backends")
    for plugin, backend in offered:
        if not isinstance(backend, CodeBackend):
            raise PluginError(f"The plugin {plugin!r} offers {backend!r}, which is not a CodeBackend object.", plugin)
    if len(offered) > 1:
        raise StrategyError(
            f"The plugins {offered[0][0]!r} and {offered[1][0]!r} both offer a code back end.\n  Turn one off."
        )
    return offered[0] if offered else None

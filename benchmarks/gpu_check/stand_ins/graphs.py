"""CUDA graphs on a CPU: kernels are recorded and not run, and a replay repeats them on the same memory."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import torch

from meshpass._torch import FakeTensorMode, TorchDispatchMode, is_composite, tree_flatten, tree_leaves, tree_unflatten
from meshpass.ir.signature import written_arguments

_WITHOUT_KERNEL = (torch.ops.aten._unsafe_view, torch.ops.aten.set_)

Kernel = tuple[Any, Any, dict[str, Any], list[Any]]


class CpuRecorder(TorchDispatchMode):
    """Until a replay, what a recorded kernel returns holds no values, and reading one on the host is an error.

    `replays` is as in the plugin's `Recorder`.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shapes_only = FakeTensorMode(allow_non_fake_inputs=True)
        self._kernels: list[Kernel] = []
        self.replays: WeakSet[Any] = WeakSet()

    def synchronize(self) -> None:
        pass

    def free_unused(self) -> None:
        pass

    def recording(self) -> AbstractContextManager[None]:
        return nullcontext()

    def begin(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def end(self) -> Callable[[], object]:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        kernels, self._kernels = self._kernels, []
        return partial(_replay, kernels)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view and is_composite(func):  # Such as reshape, which may have to copy.
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or func.overloadpacket in _WITHOUT_KERNEL:
            return func(*args, **kwargs)
        if func.overloadpacket is torch.ops.aten.new_empty:
            # A graph's pool keeps this memory too, though only communication may ever touch it.
            self._kernels.append((_hold, [buffer := func(*args, **kwargs)], {}, []))
            return buffer
        if written := [args[at] if at < len(args) else kwargs[name] for at, name in written_arguments(func)]:
            self._kernels.append((func, args, kwargs, []))
            return None if isinstance(written[0], list) else written[0] if len(written) == 1 else tuple(written)
        with self._shapes_only:
            results, structure = tree_flatten(func(*args, **kwargs))
        places = [_without_values(result) if isinstance(result, torch.Tensor) else result for result in results]
        self._kernels.append((func, args, kwargs, places))
        return tree_unflatten(places, structure)


def _hold(_buffer: torch.Tensor) -> None:
    pass


def _without_values(like: torch.Tensor) -> torch.Tensor:
    place = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
    return place.fill_(torch.nan if like.is_floating_point() else 1)


def _replay(kernels: list[Kernel]) -> None:
    for func, args, kwargs, places in kernels:
        for place, result in zip(places, tree_leaves(func(*args, **kwargs)), strict=False):
            if isinstance(place, torch.Tensor):
                place.copy_(result)


def graphs_on_cpu() -> AbstractContextManager[Any]:
    """Inside, `cuda_graphs` records and replays on CPUs."""
    return patch("meshpass_cuda.recorder.recorder_on", lambda _device: CpuRecorder())

"""Tensors whose values must not be used: a sharded parameter in the user's model, or a shard in the optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from meshpass._torch import TorchDispatchMode, allow_foreach, tree_leaves, without_subclasses
from meshpass.errors import MeshpassError

_PAST_THE_DISPATCHER = {"numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__", "__format__"}
_PAST_THE_DISPATCHER |= {"data", "share_memory_", "apply_", "map_", "__cuda_array_interface__"}
_READ_OFTEN = {"shape", "dtype", "device", "requires_grad", "grad", "numel", "_version", "__hash__"}
_OF_EVERY_STEP = {torch.Tensor.grad.__get__, torch.Tensor.grad.__set__, torch.Tensor.requires_grad.__get__}  # type: ignore[union-attr, attr-defined]
"""`zero_grad` and clipping use these several times for each parameter."""
_OF_THE_SHAPE = {"stride", "is_contiguous", "dim_order"}
_FACTORIES = {f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")}
_FACTORIES |= {f"new_{fill}" for fill in ("empty", "zeros", "ones", "full", "tensor")}


class ValuesWantedError(MeshpassError):
    """A placeholder's values were asked for."""


def name_of(func: Any) -> str:
    """The name of a torch function, or of the property that it gets or sets."""
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name


class _NoKernels(TorchDispatchMode):
    def __init__(self, why: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._why = why

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise ValuesWantedError(self._why)


def without_values(func: Any, args: Any, kwargs: Any, why: str) -> Any:
    """Call a torch function if it needs nothing but shapes, dtypes and the like. Otherwise raise `why`."""
    name = name_of(func)
    if name in _PAST_THE_DISPATCHER:
        raise ValuesWantedError(why)
    with without_subclasses():
        if name in _OF_THE_SHAPE:
            return func(torch.empty(args[0].shape, device="meta"), *args[1:], **kwargs)
        if name in _FACTORIES or name in _READ_OFTEN:
            return func(*args, **kwargs)
        with _NoKernels(why):
            return func(*args, **kwargs)


class Placeholder(torch.Tensor):
    """Keeps its shape, dtype and identity, and raises `why` on any use of its values."""

    why: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OF_EVERY_STEP:
            with without_subclasses():
                return func(*args)
        leaves = args if args and isinstance(args[0], Placeholder) else tree_leaves((args, kwargs))
        first = next(arg for arg in leaves if isinstance(arg, Placeholder))
        return without_values(func, args, kwargs or {}, first.why)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<placeholder of shape {list(self.shape)}: {self.why.partition(',')[0]}>"


class PlaceholderParameter(Placeholder, nn.Parameter):
    """The same, for a parameter."""


class TrackedParameter(nn.Parameter):
    """A parameter of which there are copies. Writes through its `.data` count as changes, so the copies can follow."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copied = super().__deepcopy__(memo)  # type: ignore[no-untyped-call]
        copied.__class__ = nn.Parameter
        return copied

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.detach(), self.requires_grad))


allow_foreach(TrackedParameter)


def has_memory(item: Any) -> bool:
    """Whether it is an ordinary dense tensor."""
    return type(item) in (torch.Tensor, nn.Parameter, TrackedParameter) and item.layout is torch.strided


def track(tensor: torch.Tensor) -> None:
    """Make a plain parameter a tracked one, in place."""
    if type(tensor) is nn.Parameter:
        tensor.__class__ = TrackedParameter


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device, why: str) -> torch.Tensor:
    """A placeholder that takes no memory."""
    return seal(torch.zeros((), dtype=dtype, device=device).expand(tuple(shape)), why)


def seal(tensor: torch.Tensor, why: str, kind: type[Placeholder] | None = None) -> torch.Tensor:
    """Make the tensor a placeholder in place, so that every reference to it raises too. It keeps its memory."""
    if not isinstance(tensor, Placeholder):
        vars(tensor).update(why=why, unsealed_class=type(tensor))
        tensor.__class__ = kind or (PlaceholderParameter if isinstance(tensor, nn.Parameter) else Placeholder)
    return tensor


def unseal(tensor: torch.Tensor) -> torch.Tensor:
    """Undo `seal`."""
    if isinstance(tensor, Placeholder):
        del vars(tensor)["why"]
        tensor.__class__ = vars(tensor).pop("unsealed_class")
    return tensor


def values_of(entry: Any) -> Any:
    """A plain tensor over a sealed one's memory; anything else as it is."""
    if not isinstance(entry, Placeholder):
        return entry
    with without_subclasses():
        return entry.detach()


def free(tensor: torch.Tensor, name: str, device: torch.device) -> None:
    """Let go of the memory of a tensor of the model, and seal it."""
    if not isinstance(tensor, Placeholder):
        nothing = torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)
        if tensor.is_meta:  # Assigning to `.data` cannot take a tensor off the meta device.
            twin = nn.Parameter(nothing, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else nothing
            vars(twin).update(vars(tensor))
            torch.utils.swap_tensors(tensor, twin)
        else:
            tensor.data = nothing
        seal(
            tensor,
            f"{name} is spread over the ranks or not yet materialised, so the model cannot be used as it stands.\n"
            "  Use it inside `with engine.gathered():` on every rank, or call engine.state_dict(). "
            "Under auto.parallelize that is auto.engine_of(model); compute with a weight only inside a module's "
            "forward, and pass it every optimizer.",
        )


def restore(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Give a tensor of the model its values back."""
    unseal(tensor).data = data

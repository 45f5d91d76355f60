"""Recording the kernels under one torch op and under its vector-Jacobian product."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch

from meshpass._torch import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    quiet_fakes,
    storage_id,
    tree_leaves,
)
from meshpass.ir import map_values
from meshpass.ir.attention import Backends, choosing
from meshpass.ir.record import Backward
from meshpass.ir.shape_cache import ShapeCache
from meshpass.ir.signature import call_arguments, freeze, written_arguments
from meshpass.ir.stand_in_sizes import StandInSizes
from meshpass.ir.torch_sizes import TorchSizes
from meshpass.layout import Shape
from meshpass.layout.symbolic import sizes_in
from meshpass.ops.own_backward import call_op, filled

_ONE_GRADIENT_LAYOUT = {torch.ops.aten._scaled_dot_product_cudnn_attention.default}
"""torch caches these kernels' backward plans without the strides of the gradient, so it is given the result's."""

CHECKED_ONLY_ON_REAL_TENSORS = {torch.ops.aten.one_hot.default}
"""Under a trace these take another way, which accepts any value. So they stay one call."""


Sizes = TorchSizes | StandInSizes


class UntraceableError(Exception):
    """The op looks at its data, or at raw memory, so it has to run under real autograd."""


@dataclass(frozen=True, slots=True)
class Meta:
    """All that the choice of kernels depends on. Strides count: a composite op may skip a copy."""

    shape: Shape
    stride: Shape
    dtype: torch.dtype

    holds_sizes: ClassVar[bool] = True

    @classmethod
    def dense(cls, shape: Shape, dtype: torch.dtype) -> Meta:
        """A contiguous tensor."""
        stride, step = [], 1
        for size in reversed(shape):
            stride.append(step)
            step *= size or 1
        return cls(shape, tuple(reversed(stride)), dtype)

    @property
    def is_contiguous(self) -> bool:
        """As `Tensor.is_contiguous`."""
        dense = Meta.dense(self.shape, self.dtype).stride
        return all(n in (0, 1) or a == b for n, a, b in zip(self.shape, self.stride, dense, strict=True))


@dataclass(eq=False, slots=True)
class Slot:
    """A tensor in a trace. Slots with equal `storage` share memory."""

    meta: Meta
    storage: int
    step: Step | None = None
    constant: torch.Tensor | None = None


@dataclass(eq=False, slots=True)
class Step:
    """One kernel call. `outputs` is a slot, or a list with None for what is not a tensor."""

    function: OpOverload
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: Slot | list[Slot | None]


def slots_in(step: Step) -> list[Slot]:
    """The tensors that a step reads."""
    return [leaf for leaf in tree_leaves((step.args, step.kwargs)) if isinstance(leaf, Slot)]


@dataclass(frozen=True)
class BackwardTrace:
    """The steps from cotangents, and any slot of the forward trace, to gradients (None for zero)."""

    cotangents: list[Slot | None]
    steps: list[Step]
    gradients: list[Slot | None]


class _Recorder(TorchDispatchMode):
    def __init__(self, sizes: Sizes | None, inherited: _Recorder | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self._number = sizes.from_torch if sizes else lambda number: number
        # Holding each tensor keeps its id, and its storage's, from being reused.
        self._known: dict[int, tuple[torch.Tensor, Slot]] = dict(inherited._known) if inherited else {}

    def add(self, tensor: torch.Tensor) -> Slot:
        shape, stride = (tuple(map(self._number, sizes)) for sizes in (tensor.shape, tensor.stride()))
        slot = Slot(Meta(shape, stride, tensor.dtype), storage_id(tensor))
        self._known[id(tensor)] = tensor, slot
        return slot

    def slot(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self.slot(item) for item in argument]
        if not isinstance(argument, torch.Tensor):
            return self._number(argument)
        if id(argument) in self._known:
            return self._known[id(argument)][1]
        if isinstance(argument, FakeTensor):
            raise UntraceableError("a tensor appeared from nowhere")
        slot = self.add(argument)
        slot.constant = argument
        return slot

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if "as_strided" in func.__name__ or func.__name__.startswith(("set_", "resize_")):
            raise UntraceableError(f"{func} addresses raw memory")
        if func is torch.ops.aten.mkldnn_rnn_layer.default:
            raise UntraceableError(f"{func} gives its backward a workspace only while autograd is on")
        slot_args, slot_kwargs = self.slot(args), {name: self.slot(arg) for name, arg in kwargs.items()}
        returned = func(*args, **kwargs)
        several = isinstance(returned, list | tuple)
        outputs = [self.add(t) if isinstance(t, torch.Tensor) else None for t in (returned if several else [returned])]
        made = [slot for slot in outputs if slot is not None]
        if made:
            step = Step(func, slot_args, slot_kwargs, outputs if several else made[0])
            self.steps.append(step)
            for slot in made:
                slot.step = step
        elif returned is None:
            self.steps.append(Step(func, slot_args, slot_kwargs, []))
        return returned


@cache
def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


@contextmanager
def _faking(sizes: Sizes | None) -> Iterator[None]:
    try:
        with sizes.mode if sizes else _fake_mode(), torch.enable_grad(), quiet_fakes():
            yield
        if sizes is not None:
            # Running it under autograd costs less than a program for each side of a kernel's threshold.
            if not sizes.are_general():
                raise UntraceableError("its kernels depend on its sizes")
            sizes.commit()
    except Exception as error:
        raise UntraceableError(str(error)) from error


class Trace:
    """One op's forward kernels, and its backward ones on demand."""

    def __init__(
        self,
        target: OpOverload,
        args: Mapping[str, Any],
        metas: Sequence[Meta],
        differentiated: tuple[int, ...],
        device: torch.device,
        backward: Backward | None = None,
        is_proportional: bool = False,
    ) -> None:
        self._device, self._has_own_backward = device, backward is not None
        symbolic = sizes_in([dict(args), *metas])
        sizes: Sizes | None = None
        if symbolic and is_proportional:
            sizes = StandInSizes(_fake_mode(), [dict(args), [(meta.shape, meta.stride) for meta in metas]])
        elif symbolic:
            sizes = TorchSizes(symbolic[0].symbols)
        self._sizes = sizes
        self._recorder, self.is_symbolic = _Recorder(sizes), sizes is not None
        self._backwards: dict[Hashable, BackwardTrace] = {}
        with _faking(sizes):
            args = sizes.to_torch(dict(args)) if sizes else args
            self._inputs = [self._fake(meta).requires_grad_(i in differentiated) for i, meta in enumerate(metas)]
            self.operands = [self._recorder.add(tensor) for tensor in self._inputs]
            if target in CHECKED_ONLY_ON_REAL_TENSORS:
                positional, keywords = call_arguments(target, filled(args, self._inputs))
                self._outputs = [self._recorder.__torch_dispatch__(target, (), positional, keywords)]
            else:
                with self._recorder:
                    self._outputs = list(map(_resolved, call_op(target, args, self._inputs, backward)))
            self.results: list[Slot] = self._recorder.slot(self._outputs)
        self.steps = self._recorder.steps
        self.differentiable = tuple(tensor.requires_grad for tensor in self._outputs)

    def _fake(self, meta: Meta) -> torch.Tensor:
        shape, stride = self._sizes.to_torch((meta.shape, meta.stride)) if self._sizes else (meta.shape, meta.stride)
        return torch.empty_strided(shape, stride, dtype=meta.dtype, device=self._device)

    def backward(self, wrt: tuple[int, ...], cotangents: Sequence[Meta | None]) -> BackwardTrace:
        """The kernels that give the gradients of the operands at `wrt`."""
        key = (wrt, tuple(cotangents))
        if key not in self._backwards:
            recorder = _Recorder(self._sizes, self._recorder)
            with _faking(self._sizes):
                given = [self._fake(meta) if meta else None for meta in cotangents]
                slots = [None if tensor is None else recorder.add(tensor) for tensor in given]
                pairs = [(o, g) for o, g in zip(self._outputs, given, strict=True) if g is not None and o.requires_grad]
                gradients: Sequence[torch.Tensor | None] = [None] * len(wrt)
                if pairs:
                    outputs, seeds = zip(*pairs, strict=True)
                    leaves = [self._inputs[i] for i in wrt]
                    with recorder, torch.autograd.set_multithreading_enabled(False):
                        if any(step.function in _ONE_GRADIENT_LAYOUT for step in self.steps):
                            seeds = tuple(map(_laid_out_like, outputs, seeds))
                        gradients = torch.autograd.grad(outputs, leaves, seeds, retain_graph=True, allow_unused=True)
                        gradients = [None if one is None else _resolved(one) for one in gradients]
                wanted = recorder.slot(list(gradients))
            steps = _leading_to(wanted, recorder.steps) if self._has_own_backward else recorder.steps
            self._backwards[key] = BackwardTrace(slots, steps, wanted)
        return self._backwards[key]


def _leading_to(wanted: Sequence[Slot | None], steps: list[Step]) -> list[Step]:
    """A record's backward gives all gradients at once, so a weight's would be made with the input's and not later."""
    live, kept = {slot.storage for slot in wanted if slot}, []
    for step in reversed(steps):
        made = {slot.storage for slot in tree_leaves(step.outputs) if slot}
        acts = not made or written_arguments(step.function) or torch.Tag.nondeterministic_seeded in step.function.tags
        if acts or not live.isdisjoint(made):
            live.update(slot.storage for slot in slots_in(step))
            kept.append(step)
    return kept[::-1]


def _resolved(tensor: torch.Tensor) -> torch.Tensor:
    """A `Meta` does not say that a tensor is only marked as conjugated or negated."""
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def _laid_out_like(result: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return gradient if gradient.stride() == result.stride() else torch.empty_like(result).copy_(gradient)


_traces = ShapeCache[Trace]()


def trace(
    target: OpOverload,
    args: Mapping[str, Any],
    metas: Sequence[Meta],
    differentiated: tuple[int, ...],
    device: torch.device,
    backward: Backward | None = None,
    is_proportional: bool = False,
    backends: Backends = None,
) -> Trace:
    """The trace of `target`, with tensors like `metas` in the places of the values in `args`. Cached.

    The op `is_proportional` if it could be split along each of its symbolic dims. Attention is held to `backends`.
    """
    if "device" in args:
        args = {**args, "device": device}
    static = freeze({name: map_values(arg, lambda _: Ellipsis) for name, arg in args.items()})
    key = (target, static, tuple(metas), differentiated, device, backward, torch.get_default_dtype(), backends)

    @choosing(backends)
    def make() -> Trace:
        with suppress(UntraceableError) if is_proportional else nullcontext():
            return Trace(target, args, metas, differentiated, device, backward, is_proportional)
        return Trace(target, args, metas, differentiated, device, backward)

    return _traces.get(key, make)

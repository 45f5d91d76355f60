"""An `autograd.Function` stays one op, so that its own backward is the one that runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from meshpass._torch import (
    TorchDispatchMode,
    example_size,
    expression,
    real_tensors,
    symbol_hints,
    tensor_hooks,
    tree_leaves,
    tree_map,
    version,
)
from meshpass.capture.guards.assumptions import HostInputs
from meshpass.capture.guards.numbers import Number
from meshpass.capture.guards.walk import PLAIN
from meshpass.capture.recording import FunctionCall, Recording
from meshpass.ir.attention import choosing, chosen_backends, with_math
from meshpass.layout import Shape
from meshpass.ops import Meta, laid_out_as, zeros_like

_OTHER_SIZES = ((1, 1), (2, 3), (4, 67))
"""To learn how its results' sizes follow its arguments', it is also run with each symbolic size times, plus these."""
_NEARBY_SIZES, _MANY_ELEMENTS = ((1, 1), (1, 3)), 2**22
"""In their place, for a call that needs real data and is given many elements."""
_HUGE = 2**17 + 1


def call_function(
    recording: Recording,
    function: type,
    real_apply: Callable[..., Any],
    args: Sequence[Any],
    inputs: HostInputs,
    aside: Callable[[], AbstractContextManager[None]],
) -> Any:
    """What `real_apply(*args)` returns, around the results of a marker op."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    name, backends = function.__name__, chosen_backends()
    layouts = list(map(_Layout, tensors))
    plain = [None if isinstance(arg, torch.Tensor) else tree_map(_without_symbols, arg) for arg in args]
    is_tensor = [isinstance(arg, torch.Tensor) for arg in args]

    def call(given: Sequence[torch.Tensor], is_example: bool = False) -> Any:
        def real(item: Any) -> Any:
            if type(item) is not Number:
                return item
            return item.value if is_example or not inputs.values else item.formula.at(inputs.values)

        # Its kernel may walk memory in order, so it gets the strides that plain PyTorch would give it.
        remaining = (laid_out_as(t, one.meta(tuple(t.shape))) for t, one in zip(given, layouts, strict=True))
        with choosing(with_math(backends) if is_example else backends):
            return real_apply(
                *(next(remaining) if one else tree_map(real, arg) for one, arg in zip(is_tensor, plain, strict=True))
            )

    def run(given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [entry for entry in _as_tuple(call(given)) if isinstance(entry, torch.Tensor)]

    def example_for(shapes: Sequence[Shape], only_on_meta: bool = False) -> Any:
        metas = [layout.meta(shape) for layout, shape in zip(layouts, shapes, strict=True)]
        with aside(), real_tensors():
            try:
                with _FewOps() if only_on_meta else nullcontext():  # type: ignore[no-untyped-call]
                    results = call(examples := [zeros_like(meta, torch.device("meta")) for meta in metas], True)
            except Exception:  # It may need real data: numpy, or a kernel of its own.
                if only_on_meta:
                    raise
                results = call(examples := [zeros_like(meta, recording.device) for meta in metas], True)
            if any(map(version, examples)):
                raise recording.uncapturable(f"calls {name}, which changes an argument in place,")
        return results

    inputs.passed += [leaf.formula for leaf in tree_leaves(plain) if type(leaf) is Number]
    example = example_for([layout.shape for layout in layouts])
    made = [entry for entry in _as_tuple(example) if isinstance(entry, torch.Tensor)]
    shapes = _result_shapes(tensors, made, example_for)
    metas = tuple(
        Meta(shape, tuple(t.stride()) if all(type(n) is int for n in shape) else (), t.dtype)
        for shape, t in zip(shapes, made, strict=True)
    )
    is_plain = all(issubclass(type(leaf), PLAIN) for leaf in tree_leaves(plain))
    key = (function, repr(plain), backends) if is_plain else None
    marked = iter(recording.mark(FunctionCall(name, run, metas, recording.device, key=key), tensors))
    results = tuple(next(marked) if isinstance(entry, torch.Tensor) else entry for entry in _as_tuple(example))
    return results if isinstance(example, tuple) else results[0]


class _FewOps(TorchDispatchMode):
    """Gives up on a call that works in chunks, which would take minutes for a huge size even on the meta device."""

    left = 500

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.left -= 1
        if self.left < 0:
            raise RuntimeError("too many ops")
        return func(*args, **kwargs or {})


def _without_symbols(item: Any) -> Any:
    return int(item) if isinstance(item, torch.SymInt) else float(item) if isinstance(item, torch.SymFloat) else item


class _Layout:
    """How an argument lies in memory, for any sizes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self._stride = (tuple(map(example_size, sizes)) for sizes in (tensor.shape, tensor.stride()))
        self._dtype = tensor.dtype

    def meta(self, shape: Shape) -> Meta:
        if shape == self.shape:
            return Meta(shape, self._stride, self._dtype)
        # From the innermost dim outwards. A gap keeps its width, and a repeated dim its stride of 0.
        strides, old_extent, new_extent = [0] * len(shape), 1, 1
        for dim in sorted(range(len(shape)), key=lambda dim: (self._stride[dim], -dim)):
            if step := self._stride[dim]:
                strides[dim] = new_extent * max(step // old_extent, 1)
                old_extent, new_extent = step * max(self.shape[dim], 1), strides[dim] * max(shape[dim], 1)
        return Meta(shape, tuple(strides), self._dtype)


def _result_shapes(
    tensors: Sequence[torch.Tensor], made: Sequence[torch.Tensor], example_for: Callable[..., Any]
) -> list[tuple[Any, ...]]:
    """Each size of a result as a constant, a size of an argument or a product of those. Otherwise sizes stay static."""
    given, found = [tuple(tensor.shape) for tensor in tensors], [tuple(tensor.shape) for tensor in made]
    if not any(isinstance(size, torch.SymInt) for shape in given for size in shape):
        return found
    spans = [(i, a, b) for i, shape in enumerate(given) for b in range(1, len(shape) + 1) for a in reversed(range(b))]
    try:
        trials = [[tuple(map(example_size, shape)) for shape in given]]
        is_costly = not all(tensor.is_meta for tensor in made) and sum(map(math.prod, trials[0])) > _MANY_ELEMENTS
        changes = _NEARBY_SIZES if is_costly else _OTHER_SIZES
        trials += [[tuple(_moved(size, *change) for size in shape) for shape in given] for change in changes]
        with suppress(Exception):  # On the meta device this costs nothing, and shows where a length is cut off.
            example_for(huge := [tuple(_moved(size, 1, _HUGE) for size in shape) for shape in given], True)
            trials.append(huge)
        seen = [
            found,
            *(
                [tuple(t.shape) for t in _as_tuple(example_for(one)) if isinstance(t, torch.Tensor)]
                for one in trials[1:]
            ),
        ]

        def formula(sizes: Sequence[int]) -> Any:
            if len(set(sizes)) == 1:
                return sizes[0]
            i, a, b = next(s for s in spans if [math.prod(one[s[0]][s[1] : s[2]]) for one in trials] == list(sizes))
            return math.prod(given[i][a:b])

        return [tuple([formula(sizes) for sizes in zip(*shapes, strict=True)]) for shapes in zip(*seen, strict=True)]
    except Exception:
        [int(size) for shape in given for size in shape]
        return found


def _moved(size: Any, times: int, plus: int) -> int:
    """The size, were each of its symbols another."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    return int(expression(size).xreplace({s: n * times + plus for s, n in symbol_hints(size).items()}))


def with_hooks_of(real: torch.Tensor, stand_in: torch.Tensor, name: str, recording: Recording) -> torch.Tensor:
    """The stand-in, behind an op whose backward calls the hooks that are on the real tensor by then."""

    def run(given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        result = given[0].view_as(given[0])
        for hook in tensor_hooks(real) if result.requires_grad else ():
            result.register_hook(hook)
        return [result]

    recording.holds_model = True
    meta = Meta(tuple(real.shape), (), real.dtype)
    return recording.mark(FunctionCall(f"the hooks of {name}", run, (meta,), recording.device), [stand_in])[0]


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)

"""Calling torch ops by argument name, and finding what they return."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from meshpass._torch import FakeTensorMode, OpOverload, quiet_fakes, schema, tree_leaves
from meshpass.errors import CompileError
from meshpass.ir.attention import ATTENTION_BACKENDS, choosing, with_math
from meshpass.ir.op import Op, Value, map_values
from meshpass.ir.shape_cache import ShapeCache
from meshpass.ir.torch_sizes import TorchSizes
from meshpass.layout import Shape, typical
from meshpass.layout.symbolic import sizes_in

_results = ShapeCache[list[tuple[Shape, torch.dtype]]]()


def kind_of(target: OpOverload) -> str:
    """`aten.add` for any overload of add."""
    return str(schema(target).name).replace("::", ".")


@cache
def _declared(target: OpOverload) -> list[Any]:
    return list(schema(target).arguments)


@cache
def written_arguments(target: OpOverload) -> list[tuple[int, str]]:
    """The position and name of each argument that the op changes in place."""
    return [(i, a.name) for i, a in enumerate(_declared(target)) if a.alias_info and a.alias_info.is_write]


def mutated_by(op: Op) -> list[Value]:
    """The operands that an op with an effect changes in place."""
    found: list[Value] = []
    for _, name in written_arguments(op.target) if op.target is not None and op.record.has_effect else ():
        map_values(op[name], found.append)
    return found


def name_arguments(target: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument under its schema name, defaults included."""
    declared = _declared(target)
    if len(args) > len(declared) or not set(kwargs) <= {argument.name for argument in declared}:
        raise CompileError(f"Wrong arguments for {schema(target)}.")
    named = {}
    for position, argument in enumerate(declared):
        given = args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
        if given is not None and given is argument.default_value and _is_enum(argument):
            given = _enum_default(argument)
        named[argument.name] = list(given) if isinstance(given, list | tuple) else given
    return named


def _is_enum(argument: Any) -> bool:
    return any(name in str(argument.real_type) for name in ("ScalarType", "MemoryFormat"))


def _enum_default(argument: Any) -> Any:
    # Schemas give these defaults as bare numbers; the only ones in use are long and contiguous.
    return torch.int64 if "ScalarType" in str(argument.real_type) else torch.contiguous_format


def call_arguments(target: OpOverload, named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments for a call."""
    declared = _declared(target)
    return (
        [named[argument.name] for argument in declared if not argument.kwarg_only],
        {argument.name: named[argument.name] for argument in declared if argument.kwarg_only},
    )


def run_on(op: Op, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The results of a torch op with these tensors for its operands."""
    assert op.target is not None
    args, kwargs = call_arguments(op.target, op.args_with(tensors))
    with choosing(with_math(op.tags.get(ATTENTION_BACKENDS))):
        return [leaf for leaf in tree_leaves(op.target(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]


def freeze(argument: Any) -> Hashable:
    """A cache key for a static argument. It tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if type(argument) is int or argument is None:
        return argument
    if isinstance(argument, Value):
        return argument.shape, argument.dtype
    if isinstance(argument, (list, tuple)):
        return tuple(map(freeze, argument))
    if isinstance(argument, (dict, Mapping)):
        return tuple(zip(argument, map(freeze, argument.values()), strict=True))
    return repr(argument) if isinstance(argument, float | bool | complex) else argument


def infer_results(target: OpOverload, named: Mapping[str, Any]) -> list[tuple[Shape, torch.dtype]]:
    """The shape and dtype of each tensor that the op returns."""
    key = (target, freeze(named), torch.get_default_dtype())
    return _results.get(key, lambda: _run_on_fakes(target, named, key))


def typical_results(target: OpOverload, named: Mapping[str, Any]) -> list[tuple[Shape, torch.dtype]]:
    """The same for the batch at hand, which is far quicker to find than a formula."""
    key = (target, freeze(named), torch.get_default_dtype(), "typical")
    return _results.get(key, lambda: infer_results(target, typical_arguments(named)))


def typical_arguments(named: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, and the shapes of the values among them, without symbols."""
    return {n: map_values(typical(a), lambda v: Value(v.name, typical(v.shape), v.dtype)) for n, a in named.items()}


def _run_on_fakes(target: OpOverload, named: Mapping[str, Any], key: Hashable) -> list[tuple[Shape, torch.dtype]]:
    sizes = next((TorchSizes(size.symbols) for size in sizes_in(key)), None)
    to_torch = sizes.to_torch if sizes else lambda item: item
    with sizes.mode if sizes else FakeTensorMode(), quiet_fakes(), choosing(None):
        filled = {
            name: map_values(to_torch(arg), lambda v: torch.empty(to_torch(v.shape), dtype=v.dtype))
            for name, arg in named.items()
        }
        if "device" in filled:
            filled["device"] = torch.device("cpu")
        args, kwargs = call_arguments(target, filled)
        returned = [t for t in tree_leaves(target(*args, **kwargs)) if isinstance(t, torch.Tensor)]
    if sizes is None:
        return [(tuple(t.shape), t.dtype) for t in returned]
    sizes.commit()
    return [(tuple(map(sizes.from_torch, t.shape)), t.dtype) for t in returned]

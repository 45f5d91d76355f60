"""Giving an op as a 0-d tensor a number that only the running step knows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch

from meshpass._torch import python_source
from meshpass.ir import Builder, Op, OpRecord, Value
from meshpass.layout import SymbolicSize
from meshpass.layout.symbolic import run_source

aten = torch.ops.aten
TensorOf = Callable[[Any], Value | None]
"""Gives the tensor for a part of a formula, or None if that part is to be taken apart further, or as it is."""


@torch.library.custom_op("meshpass::formula", mutates_args=())
def _formula(source: str, tensors: list[torch.Tensor], sizes: list[int]) -> torch.Tensor:
    values = {f"t{i}": tensor.item() for i, tensor in enumerate(tensors)} | {f"n{i}": n for i, n in enumerate(sizes)}
    try:
        value = run_source(source, values)
    except (ArithmeticError, ValueError):  # Only one rank may get here, or a step that is about to be dropped.
        value = float("nan")
    return tensors[0].new_full((), value, dtype=torch.float64)


_formula.register_fake(lambda _source, tensors, _sizes: tensors[0].new_empty((), dtype=torch.float64))

RECORDS = [("meshpass.formula", OpRecord())]


def number_as_tensor(builder: Builder, number: SymbolicSize, tensor_of: TensorOf) -> Value | None:
    """The number as a float64 tensor, or None if no part of it has a tensor."""
    tensors: dict[Any, Value] = {}

    def visit(part: Any) -> None:
        if part not in tensors and part.free_symbols:
            if (tensor := tensor_of(part)) is not None:
                tensors[part] = tensor
            else:
                for smaller in part.args:
                    visit(smaller)

    visit(number.formula)
    if not tensors:
        return None
    if number.formula in tensors:
        return builder.cast(tensors[number.formula], torch.float64)
    formula = number.formula.xreplace({part: _renamed(part, f"t{i}") for i, part in enumerate(tensors)})
    others = sorted(formula.free_symbols & number.formula.free_symbols, key=str)
    formula = formula.xreplace({symbol: _renamed(symbol, f"n{i}") for i, symbol in enumerate(others)})
    sizes = [number.symbols.of(symbol) for symbol in others]
    named = {"source": python_source(formula), "tensors": list(tensors.values()), "sizes": sizes}
    target = torch.ops.meshpass.formula.default
    return builder.create("meshpass.formula", [((), torch.float64, None)], None, target, **named).result


def _renamed(part: Any, name: str) -> Any:
    return sympy.Symbol(name, integer=True) if part.is_integer else sympy.Symbol(name, real=True)


def with_number_operands(op: Op, builder: Builder, tensor_of: TensorOf) -> Value | None:
    """Replace an op that computes with such a number, and return its new result. `builder` stands before it."""
    name = next((n for n in ("other", "fill_value", "exponent") if isinstance(op.args.get(n), SymbolicSize)), None)
    if name is None or op.target is None or not (op.record.is_pointwise or name == "fill_value" or "div" in op.kind):
        return None
    overload = "Tensor_Tensor" if name == "exponent" else "Tensor_mode" if "rounding_mode" in op.args else "Tensor"
    target: Any = getattr(op.target.overloadpacket, "default" if op.kind == "aten.floor_divide" else overload, None)
    if (target is None and name != "fill_value") or (tensor := number_as_tensor(builder, op[name], tensor_of)) is None:
        return None
    dtype = op.result.tensor_dtype
    if name == "fill_value":
        made = builder.cast(tensor, dtype)
        made = builder.call(aten.expand.default, made, op.result.shape) if op.result.shape else made
    else:
        # As a Python number is: in the operand's precision, but no less than float32.
        own = op.operands[0].tensor_dtype
        wide = torch.promote_types(own, torch.float32) if own.is_floating_point else None
        tensor = builder.cast(tensor, wide or (torch.int64 if type(op[name].hint) is not float else torch.float64))
        made = builder.cast(builder.call(target, **{**op.args, name: tensor}), dtype)
    op.result.replace_uses(made)
    builder.program.erase(op)
    return made

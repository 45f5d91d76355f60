"""Recognising a linear layer in the ways that models write one."""

from __future__ import annotations

from dataclasses import dataclass

from meshpass.plugin import Op

CHOSEN = "float8.chosen"
"""Tags each linear that is to run in float8 with its name. Copies of the op, and its backward ops, inherit it."""

_ARGUMENTS = {
    "aten.linear": ("input", "weight", "bias"),
    "aten.addmm": ("mat1", "mat2", "self"),
    "aten.mm": ("self", "mat2", None),
    "aten.matmul": ("self", "other", None),
}


@dataclass(frozen=True)
class Linear:
    """The positions of an op's operands, and the dim of its weight that it sums over."""

    rows: int
    weight: int
    bias: int | None
    summed: int

    @classmethod
    def of(cls, op: Op) -> Linear | None:
        """None unless `op` multiplies rows by a matrix, and at most adds a vector."""
        if op.kind not in _ARGUMENTS or (op.args.get("alpha", 1), op.args.get("beta", 1)) != (1, 1):
            return None
        rows, weight, bias = _ARGUMENTS[op.kind]
        added = op[bias] if bias else None
        if len(op[weight].shape) != 2 or not op[weight].tensor_dtype.is_floating_point:
            return None
        if added is not None and added.shape != op.result.shape[-1:]:
            return None
        names = [name for name, given in op.args.items() if name in (rows, weight, bias) and given is not None]
        position = names.index(bias) if bias and added is not None else None
        return cls(names.index(rows), names.index(weight), position, int(op.kind == "aten.linear"))

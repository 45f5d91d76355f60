"""How each of a linear's three products rounds its operands. The recipes are torchao's, under the same names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class Rounding:
    """A cast to float8. Unless it `is_tensorwise`, each vector that the product sums over has its own scale."""

    dtype: torch.dtype
    is_tensorwise: bool
    in_powers_of_two: bool

    def dims(self, count: int, summed: Literal["first", "last"]) -> tuple[int, ...]:
        """Which of `count` dims share a scale, if the product sums over the last, or over all that come before it."""
        if self.is_tensorwise:
            return tuple(range(count))
        return (count - 1,) if summed == "last" else tuple(range(count - 1))


@dataclass(frozen=True)
class Recipe:
    """The roundings of each product's operands.

    Attributes:
        output: of the input and the weight.
        input_gradient: of the output's gradient and the weight.
        weight_gradient: of the output's gradient and the input, or None for high precision.
    """

    name: str
    output: tuple[Rounding, Rounding]
    input_gradient: tuple[Rounding, Rounding]
    weight_gradient: tuple[Rounding, Rounding] | None


_TENSOR, _WIDE_TENSOR = Rounding(E4M3, True, False), Rounding(E5M2, True, False)
_ROWS, _TENSOR_BESIDE_ROWS = Rounding(E4M3, False, True), Rounding(E4M3, True, True)

RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("tensorwise", (_TENSOR, _TENSOR), (_WIDE_TENSOR, _TENSOR), (_WIDE_TENSOR, _TENSOR)),
        Recipe("rowwise", (_ROWS, _ROWS), (_ROWS, _ROWS), (_ROWS, _ROWS)),
        Recipe("rowwise_with_gw_hp", (_ROWS, _ROWS), (_ROWS, _TENSOR_BESIDE_ROWS), None),
    )
}

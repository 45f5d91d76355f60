"""The symbols of an export, as the sizes of one program: plain numbers, or symbolic ones."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import sympy
import torch

from meshpass._torch import depends_on_data, expression, is_from_data, shape_conditions
from meshpass.ir.torch_sizes import SYMBOLIC
from meshpass.layout import Shape
from meshpass.layout.symbolic import Symbols, formula_of, sizes_in, typical

FROM_DATA = "found"
"""The names of the symbols that only running the step gives a value start with this."""

_TYPICAL_COUNT = 61


class Sizes:
    """Gives each number of an export as the program has it."""

    def __init__(self, captured: Sequence[Sequence[Any]], shapes: Sequence[Shape]) -> None:
        self._pairs = [pair for both in zip(captured, shapes, strict=True) for pair in zip(*both, strict=True)]
        symbolic = [(old, new) for old, new in self._pairs if isinstance(old, torch.SymInt)]
        bare = {expression(old): new for old, new in reversed(symbolic) if expression(old).is_Symbol}
        self._formulas = {symbol: formula_of(size) for symbol, size in bare.items()}
        self._hints = {symbol: formula_of(typical(size)) for symbol, size in bare.items()}
        self._conditions = shape_conditions(symbolic[0][0]) if symbolic else []
        self._known: dict[Any, Any] = {}
        self._counts: dict[Hashable, Any] = {}
        self.symbols = next((size.symbols for size in sizes_in(list(shapes))), None) or Symbols()

    def fit(self) -> bool:
        """Whether the export holds for the batch at hand."""
        try:
            return all(_formula(old).xreplace(self._hints) == typical(new) for old, new in self._pairs) and all(
                condition.xreplace(self._hints) is sympy.true for condition in self._conditions
            )
        except ZeroDivisionError:
            return False

    def hand_over_conditions(self) -> None:
        """What the model's Python assumed about its sizes holds for the program too."""
        for old, new in self._pairs:
            self.symbols.require(sympy.Eq(formula_of(new), _formula(old).xreplace(self._formulas)))
        for condition in self._conditions:
            self.symbols.require(ours := condition.xreplace(self._formulas))
            if isinstance(ours, sympy.Eq) and ours.rhs.is_number and ours.rhs > 1:  # Python took a product's value.
                self.symbols.pinned.update(symbol.name for symbol in ours.free_symbols)
        self.symbols.choose_probes()

    def count_by(self, mask: Hashable, shape: Sequence[Any]) -> None:
        """`shape` has the number of a mask's true elements, to which export gives a new symbol each time."""
        for size in filter(is_from_data, shape):
            if (symbol := expression(size)).is_Symbol and symbol not in self._formulas:
                self._formulas[symbol] = formula_of(
                    self._counts.get(mask) or self._counts.setdefault(mask, self.of(size))
                )

    def of(self, number: Any) -> Any:
        """A number of the export as a plain or a symbolic one; anything else as it is."""
        if not isinstance(number, SYMBOLIC):
            return number
        key = (expression(number), type(number))
        if key not in self._known:
            for symbol in filter(depends_on_data, key[0].free_symbols - self._formulas.keys()):
                made = self.symbols.new_from_data(
                    f"{FROM_DATA}{len(self._formulas)}", _TYPICAL_COUNT, symbol.is_integer
                )
                self._formulas[symbol] = made.formula
            formula = key[0].xreplace(self._formulas)
            if not formula.free_symbols:
                kind = {torch.SymInt: int, torch.SymFloat: float}.get(type(number), bool)
                self._known[key] = kind(formula)
            else:
                self._known[key] = self.symbols.of(formula)
        return self._known[key]


def _formula(size: Any) -> Any:
    return expression(size) if isinstance(size, torch.SymInt) else sympy.Integer(size)

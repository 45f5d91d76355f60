"""Symbolic sizes as torch's own, for running an op on fake tensors."""

from __future__ import annotations

from typing import Any

import torch

from meshpass._torch import FakeTensorMode, expression, new_shape_env, new_symbol, symbolic_number
from meshpass.layout.symbolic import SymbolicSize, Symbols, map_sizes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class TorchSizes:
    """Converts both ways, within one fake mode. What an op assumes here does not carry over to the next one."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self._env = symbols, new_shape_env()
        self.mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        self._theirs: dict[Any, Any] = {}
        self._made: dict[SymbolicSize, Any] = {}

    def to_torch(self, item: Any) -> Any:
        """`item` with a `SymInt` or a `SymFloat` for each symbolic size."""
        return map_sizes(item, self._number)

    def _number(self, size: SymbolicSize) -> Any:
        if size not in self._made:
            for symbol in sorted(size.formula.free_symbols - self._theirs.keys(), key=str):
                self._theirs[symbol] = new_symbol(self._env, symbol.name, self.symbols.hints[symbol.name])
            self._made[size] = symbolic_number(self._env, size.formula.xreplace(self._theirs), size.hint)
        return self._made[size]

    def from_torch(self, number: Any) -> Any:
        """The reverse, for one number."""
        return self.symbols.of(self._ours(expression(number))) if isinstance(number, SYMBOLIC) else number

    def _ours(self, formula: Any) -> Any:
        return formula.xreplace({theirs: ours for ours, theirs in self._theirs.items()})

    def conditions(self) -> list[Any]:
        """What torch has assumed so far."""
        return [self._ours(guard.expr) for guard in self._env.guards]

    def are_general(self) -> bool:
        """Whether those conditions leave most batches in."""
        return not self._env.replacements and all(map(self.symbols.is_general, self.conditions()))

    def commit(self) -> None:
        """Make them conditions of the program."""
        for condition in self.conditions():
            self.symbols.require(condition)

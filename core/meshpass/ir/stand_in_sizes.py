"""Symbolic sizes as primes, for tracing an op that treats the entries of each symbolic dim alone.

Every size and stride in such a trace is a product of the given ones, so its formula can be read off its factors. A
trace on plain numbers takes a fraction of the time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import sympy

from meshpass._torch import FakeTensorMode, tree_leaves
from meshpass.layout.symbolic import SymbolicSize, map_sizes

_SMALLEST = 40_000
"""Large enough to be no factor of a model's own numbers, and small enough for three to multiply without overflow."""


class StandInSizes:
    """Converts both ways, as `TorchSizes` does. `numbers` has the op's plain numbers, which no prime may divide."""

    def __init__(self, mode: FakeTensorMode, numbers: Any) -> None:
        self.mode, self._primes = mode, dict[SymbolicSize, int]()
        self._unused = _primes_apart_from([n for n in tree_leaves(numbers) if type(n) is int and abs(n) > _SMALLEST])

    def to_torch(self, item: Any) -> Any:
        """`item` with a number for each symbolic size."""
        return map_sizes(item, self._number)

    def _number(self, size: SymbolicSize) -> int:
        number, factors = _factors(size.formula)
        for formula, power in factors:
            if (factor := size.symbols.of(formula)) not in self._primes:
                self._primes[factor] = next(self._unused)
            number *= self._primes[factor] ** power
        return number

    def from_torch(self, number: Any) -> Any:
        """The reverse, for one number."""
        if type(number) is not int or not _SMALLEST < abs(number) < 2**62:
            return number
        factors = []
        for factor, prime in self._primes.items():
            while number % prime == 0:
                number //= prime
                factors.append(factor)
        return math.prod(factors, start=number)

    def are_general(self) -> bool:
        """Nothing is assumed."""
        return True

    def commit(self) -> None:
        """There are no conditions."""


def _primes_apart_from(numbers: list[int]) -> Iterator[int]:
    prime = _SMALLEST
    while prime := int(sympy.nextprime(prime)):
        if all(number % prime for number in numbers):
            yield prime


@lru_cache(maxsize=4096)
def _factors(formula: Any) -> tuple[int, list[tuple[Any, int]]]:
    number, rest = (sympy.factor(formula) if formula.is_Add else formula).as_coeff_Mul()
    powers = [factor.as_base_exp() for factor in sympy.Mul.make_args(rest)]
    if not number.is_Integer or number < 0 or not all(n.is_Integer and n > 0 for _, n in powers):
        return 1, [(formula, 1)]
    return int(number), [(base, int(power)) for base, power in powers]

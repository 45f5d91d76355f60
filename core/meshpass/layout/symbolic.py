"""Sizes that differ from batch to batch, so that one program serves them all."""

from __future__ import annotations

import math
import operator
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import Any

import sympy

from meshpass._torch import FloorDiv, IntTrueDiv, PythonMod, python_source
from meshpass.layout.mesh import ProcessMesh

Values = Mapping[str, int]
"""The value of each symbol, by name."""

RAGGED = "ragged_"
STEADY = f"{RAGGED}steady_"

_PROBES, _TRIES = 12, 400


class SymbolicSize:
    """A formula over the batch's sizes, which stands where a static program has an int.

    It equals only itself, and is divisible only by what divides it for every batch. Ordering it, or taking `int` of
    it, answers for the batch at hand, and limits the program to batches that give the same answer. To weigh costs
    without that, use `typical`.

    Example:
        >>> length = Symbols().new("length", 128)
        >>> 8 * length // 4, typical(8 * length)
        (2*length, 1024)
    """

    __slots__ = ("formula", "hint", "symbols")

    def __init__(self, formula: Any, hint: Any, symbols: Symbols) -> None:
        self.formula, self.hint, self.symbols = formula, hint, symbols

    def __repr__(self) -> str:
        return str(self.formula)

    def __format__(self, spec: str) -> str:
        return format(self.hint, spec) if spec else repr(self)

    def __deepcopy__(self, _memo: Any) -> SymbolicSize:
        return self

    def __index__(self) -> int:
        self.symbols.pin(self)
        return operator.index(self.hint)

    def __int__(self) -> int:
        self.symbols.pin(self)
        return int(self.hint)

    def __float__(self) -> float:
        self.symbols.pin(self)
        return float(self.hint)

    def __neg__(self) -> Any:
        return self * -1

    def __add__(self, other: Any) -> Any:
        return self.symbols.combine(operator.add, self, other)

    def __sub__(self, other: Any) -> Any:
        return self.symbols.combine(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return self.symbols.combine(operator.sub, other, self)

    def __mul__(self, other: Any) -> Any:
        return self.symbols.combine(operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Any:
        return self.symbols.combine(_ratio, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return self.symbols.combine(_ratio, other, self)

    def __floordiv__(self, other: Any) -> Any:
        return self.symbols.combine(_quotient, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self.symbols.combine(_quotient, other, self)

    def __mod__(self, other: Any) -> Any:
        return self.symbols.combine(_remainder, self, other)

    def __rmod__(self, other: Any) -> Any:
        return self.symbols.combine(_remainder, other, self)

    def __lt__(self, other: Any) -> bool:
        return self.symbols.is_less(self, other)

    def __gt__(self, other: Any) -> bool:
        return self.symbols.is_less(other, self)

    def __le__(self, other: Any) -> bool:
        return not self.symbols.is_less(other, self)

    def __ge__(self, other: Any) -> bool:
        return not self.symbols.is_less(self, other)


def _ratio(top: Any, bottom: Any) -> Any:
    return IntTrueDiv(top, bottom) if top.is_integer and bottom.is_integer else top / bottom


def _exact_quotient(top: Any, bottom: Any) -> Any:
    exact = sympy.cancel(top / bottom)
    return exact if sympy.denom(sympy.together(exact)) == 1 else None


def _quotient(top: Any, bottom: Any) -> Any:
    exact = _exact_quotient(top, bottom)
    return FloorDiv(top, bottom) if exact is None else exact


def _remainder(top: Any, bottom: Any) -> Any:
    return PythonMod(top, bottom) if _exact_quotient(top, bottom) is None else sympy.Integer(0)


class Symbols:
    """The symbols of one compilation, and all that it has assumed about them.

    Attributes:
        hints: each symbol's value in the batch that is being compiled for.
        pinned: the symbols whose very value something has used.
    """

    def __init__(self, mesh: ProcessMesh | None = None) -> None:
        self.mesh = mesh
        self.hints: dict[str, int] = {}
        self.pinned: set[str] = set()
        self._conditions: dict[Any, None] = {}
        self._checks: list[Callable[[Values], bool]] = []
        self._shares: dict[tuple[Any, ...], Any] = {}
        self._sizes: dict[Any, Any] = {}
        self._results: dict[tuple[Any, ...], Any] = {}
        self._probes: list[dict[str, int]] = []
        self._by_probes: dict[tuple[int, ...], Any] = {}

    def new(self, name: str, hint: int) -> Any:
        """The symbol of this name, which is at least 1."""
        if name not in self.hints:
            self.hints[name] = max(hint, 2)  # torch takes 0 and 1 for special cases.
            draw = random.Random(name)
            for probe in self._probes:
                probe[name] = draw.randint(2, 2 * hint + 16)
        return self.of(sympy.Symbol(name, integer=True, positive=True))

    def new_from_data(self, name: str, hint: int, is_integer: bool) -> Any:
        """A symbol for a number that the step itself computes, of which nothing is known."""
        for values in (self.hints, *self._probes):
            values[name] = hint if is_integer else hint / 1  # type: ignore[assignment]
        return self.of(sympy.Symbol(name, integer=True) if is_integer else sympy.Symbol(name, real=True))

    def share(self, size: Any, mesh: ProcessMesh, axis: str) -> Any:
        """A rank's chunk of `size` along an axis. It is one symbol for all ranks, so they can share a program."""
        count = mesh.size(axis)
        if size % count == 0:
            return size // count
        # A pipeline's stages are parts of one mesh, and their like ranks hold like chunks.
        key = (size, count, axis if self.mesh is not None and _agree_along(self.mesh, mesh, axis) else (mesh, axis))
        if key not in self._shares:
            made = self.new(f"share{len(self._shares)}", -(-size.hint // count))
            self._shares[key] = made, self.mesh if key[2] == axis else mesh, axis
            # Kernels mishandle empty shards, so those are left to a static program.
            self.require(sympy.Gt(size.formula, (count - 1) * FloorDiv(size.formula + count - 1, count)))
        return self._shares[key][0]

    def of(self, formula: Any) -> Any:
        """A plain number, or the one object for this formula."""
        if formula not in self._sizes:
            normal = sympy.expand(formula) if getattr(formula, "is_integer", False) else formula
            if not normal.free_symbols:
                self._sizes[normal] = int(normal) if normal.is_integer else float(normal)
            elif normal not in self._sizes:
                self._sizes[normal] = self._unified(SymbolicSize(normal, self._hint_of(normal), self))
            self._sizes[formula] = self._sizes[normal]
        return self._sizes[formula]

    def _hint_of(self, formula: Any) -> Any:
        try:
            return evaluate(formula, self.hints)
        except (ArithmeticError, ValueError):  # The hint of a number from data is made up.
            return 2 if formula.is_integer else 2.0

    def _unified(self, size: SymbolicSize) -> Any:
        """One size has many spellings, as after a strided convolution. Those that agree on all probes become one."""
        if not self._probes or type(size.hint) is not int or not all(s.is_positive for s in size.formula.free_symbols):
            return size
        values = (size.hint, *(evaluate(size.formula, probe) for probe in self._probes))
        if isinstance(size.formula, PythonMod) and any(values):  # It is mostly asked only whether it is zero.
            return size
        first = size.hint if len(set(values)) == 1 else self._by_probes.setdefault(values, size)
        if first is not size:
            self._conditions[sympy.Eq(size.formula, formula_of(first), evaluate=False)] = None
        return first

    def choose_probes(self) -> None:
        """Find other values of the symbols that meet the conditions so far."""
        draw, found = random.Random(0), list[dict[str, int]]()
        for attempt in range(0 if self._probes else _TRIES):
            # Later tries keep differences between the symbols, or their remainders.
            unit, common = 2 ** (attempt // 48 % 8), draw.randint(1, 24)
            probe = {
                name: hint + unit * (common if attempt % 48 > 29 else draw.randint(2 - hint, hint + 16))
                for name, hint in self.hints.items()
            }
            if min(probe.values(), default=0) > 1 and probe not in (self.hints, *found) and self._meets(probe):
                found.append(probe)
            if len(found) == _PROBES:
                self._probes = found
                for size in (size for size in list(self._sizes.values()) if isinstance(size, SymbolicSize)):
                    self._unified(size)
                return

    def is_general(self, condition: Any) -> bool:
        """Whether a condition holds on all the probes, and so on most batches."""
        return all(evaluate(condition, probe) for probe in self._probes)

    def combine(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        """`function` of two formulas."""
        if not all(isinstance(side, SymbolicSize | int | float) for side in (left, right)):
            return NotImplemented
        key = (function, left, right, type(left), type(right))
        if key not in self._results:
            self._results[key] = self.of(function(formula_of(left), formula_of(right)))
        return self._results[key]

    def is_less(self, left: Any, right: Any) -> bool:
        """The answer for this batch, which becomes a condition."""
        answer: bool = typical(left) < typical(right)
        if (sympy.Lt, left, right) not in self._results and math.inf not in (abs(typical(left)), abs(typical(right))):
            self._results[sympy.Lt, left, right] = answer
            self.require((sympy.Lt if answer else sympy.Ge)(formula_of(left), formula_of(right)))
        return answer

    def pin(self, size: SymbolicSize) -> None:
        """Limit the program to the batches in which `size` is what it is now."""
        self.require(sympy.Eq(size.formula, size.hint))
        self.pinned.update(symbol.name for symbol in size.formula.free_symbols)

    def require(self, condition: Any) -> None:
        """Limit the program to the batches that meet a sympy condition."""
        if condition is not sympy.true and all(symbol.is_positive for symbol in condition.free_symbols):
            self._conditions[condition] = None
        if isinstance(condition, sympy.Eq) and condition.lhs.is_Symbol and condition.rhs.is_number:
            self.pinned.add(condition.lhs.name)

    def require_that(self, check: Callable[[Values], bool]) -> None:
        """The same for what no formula says."""
        self._checks.append(check)

    def on_rank(self, given: Values, rank: int) -> dict[str, int]:
        """The values of all symbols, from those of the batch's own."""
        values = {**self.hints, **given}
        for (size, count, _), (made, mesh, axis) in list(self._shares.items()):
            total = evaluate(size.formula, values)
            step = -(-total // count)
            values[made.formula.name] = max(
                min(step, total - step * (mesh.index(rank, axis) if rank in mesh else 0)), 0
            )
        return values

    def hold(self, values: Values) -> bool:
        """Whether the program is right for these values."""
        return self._meets(values) and all(check(values) for check in self._checks)

    def _meets(self, values: Values) -> bool:
        try:
            return all(evaluate(condition, values) for condition in list(self._conditions))
        except ZeroDivisionError:
            return False


@lru_cache(maxsize=1024)
def _agree_along(whole: ProcessMesh, part: ProcessMesh, axis: str) -> bool:
    if axis not in whole.dim_names or whole.size(axis) != part.size(axis):
        return False
    return all(rank in whole and whole.index(rank, axis) == part.index(rank, axis) for rank in part.ranks)


@lru_cache(maxsize=8192)
def _compiled(formula: Any) -> Any:
    return compile(python_source(formula), "<size>", "eval")


_NAMES = {"math": math}


def evaluate(formula: Any, values: Mapping[str, Any]) -> Any:
    """A sympy formula at these values of its symbols."""
    return eval(_compiled(formula), _NAMES, values)


def run_source(source: str, values: Mapping[str, Any]) -> Any:
    """The same for a formula as `python_source` has written it."""
    return eval(source, _NAMES, values)


def formula_of(number: Any) -> Any:
    """A size, symbolic or not, for sympy."""
    if isinstance(number, SymbolicSize):
        return number.formula
    return sympy.Float(number, 17) if isinstance(number, float) else sympy.Integer(number)


def map_sizes(item: Any, convert: Callable[[SymbolicSize], Any]) -> Any:
    """`item` with each symbolic size converted, in lists, tuples, dicts and frozen dataclasses too."""
    kind = type(item)
    if kind is SymbolicSize:
        return convert(item)
    if kind is tuple or kind is list:
        return kind([entry if type(entry) is int else map_sizes(entry, convert) for entry in item])
    if kind is dict:
        return {key: map_sizes(entry, convert) for key, entry in item.items()}
    if getattr(kind, "holds_sizes", False) and is_dataclass(item) and not isinstance(item, type):
        return replace(item, **{one.name: map_sizes(getattr(item, one.name), convert) for one in fields(item)})
    return item


def sizes_in(item: Any) -> list[SymbolicSize]:
    """The symbolic sizes that `map_sizes` would find."""
    found: list[SymbolicSize] = []

    def note(size: SymbolicSize) -> SymbolicSize:
        found.append(size)
        return size

    map_sizes(item, note)
    return found


def typical(item: Any) -> Any:
    """A size or a shape as it is in the batch being compiled for. Decide by it what only changes the speed.

    Example:
        >>> typical((4, Symbols().new("length", 128)))
        (4, 128)
    """
    return map_sizes(item, _HINT)


_HINT = operator.attrgetter("hint")


def at(item: Any, values: Mapping[str, Any]) -> Any:
    """`item` for these values of the symbols."""
    return map_sizes(item, lambda size: evaluate(size.formula, values))


def names_in(sizes: Iterable[SymbolicSize]) -> set[str]:
    """The symbols that these sizes depend on."""
    return {symbol.name for size in sizes for symbol in size.formula.free_symbols}


def common_divisor(left: Any, right: Any) -> Any:
    """The greatest size that divides both, in every batch."""
    if not (symbolic := sizes_in((left, right))):
        return math.gcd(left, right)
    if left % right == 0 or right % left == 0:
        return min(left, right, key=typical)
    return symbolic[0].symbols.combine(sympy.gcd, left, right)


def is_ragged_size(size: Any) -> bool:
    """Whether it comes from `Program.ragged`, and so is known only to the tensors that have it."""
    return isinstance(size, SymbolicSize) and any(name.startswith(RAGGED) for name in names_in([size]))


def is_unsteady_size(size: Any) -> bool:
    """Whether it is ragged, and two tensors of one micro-batch may differ in it."""
    return is_ragged_size(size) and not all(name.startswith(STEADY) for name in names_in([size]))

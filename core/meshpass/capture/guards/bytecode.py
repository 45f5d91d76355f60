"""Which attributes, globals and outer variables a function's code mentions, and what it does with each."""

from __future__ import annotations

import dis
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Literal, NamedTuple


class Use(NamedTuple):
    """What code does with a value: `cfg["a"][0]` has the keys `("a", 0)`, and reads what it finds there."""

    keys: tuple[Hashable, ...] = ()
    action: Literal["read", "write", "append", "vars"] = "read"


READ, WRITE, VARS = Use(), Use(action="write"), Use(action="vars")
ANY_KEY = ...
Uses = dict[str, dict[Use, None]]
"""For each name, its uses in order."""

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "STORE_ATTR", "DELETE_ATTR")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_CELLS = ("LOAD_DEREF", "LOAD_CLOSURE", "STORE_DEREF", "DELETE_DEREF")


@dataclass
class Mentions:
    """The names in one code object.

    Attributes:
        only_called: for each global, whether the code does nothing but call it.
        whole_arguments: the local variables whose `__dict__` it takes.
    """

    attributes: Uses = field(default_factory=dict)
    globals: Uses = field(default_factory=dict)
    cells: Uses = field(default_factory=dict)
    imports: list[str] = field(default_factory=list)
    only_called: dict[str, bool] = field(default_factory=dict)
    whole_arguments: list[str] = field(default_factory=list)


@lru_cache(maxsize=4096)
def mentions_in(code: CodeType) -> Mentions:
    """The names in `code`, whichever of its branches they stand in."""
    found = Mentions()
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for position, one in enumerate(instructions):
        use = WRITE if one.opname.startswith(("STORE", "DELETE")) else _use_after(instructions, position)
        for kinds, uses in ((_ATTRIBUTES, found.attributes), (_GLOBALS, found.globals), (_CELLS, found.cells)):
            if one.opname in kinds:
                uses.setdefault(one.argval, {})[use] = None
        if one.opname == "LOAD_GLOBAL":  # The low bit asks for the stack slot that a call needs.
            found.only_called[one.argval] = found.only_called.get(one.argval, True) and bool((one.arg or 0) & 1)
        elif one.opname == "IMPORT_NAME":
            found.imports.append(one.argval)
        elif one.opname.startswith("LOAD_FAST") and use == VARS:
            found.whole_arguments.append(one.argval if isinstance(one.argval, str) else one.argval[-1])
    for name in code.co_freevars:
        found.cells.setdefault(name, {READ: None})
    for function, uses in (("attrgetter", found.attributes), ("globals", found.globals)):
        if function in code.co_names:
            for name in (name for text in code.co_consts if isinstance(text, str) for name in text.split(".")):
                uses.setdefault(name, {})[READ] = None
    return found


def _use_after(instructions: Sequence[dis.Instruction], position: int) -> Use:
    keys: list[Hashable] = []
    while len(following := instructions[position + 1 : position + 3]) == 2:
        first, second = following
        if first.opname == "LOAD_CONST" and isinstance(first.argval, str | int):
            if second.opname == "STORE_SUBSCR":
                return Use((*keys, first.argval), "write")
            if second.opname == "BINARY_SUBSCR":
                keys.append(first.argval)
                position += 2
                continue
        if first.opname in _VARIABLES and second.opname == "BINARY_SUBSCR":
            keys.append(ANY_KEY)
            position += 2
            continue
        if first.opname in _ATTRIBUTES[:2] and first.argval in ("append", "extend", "__dict__"):
            return Use(tuple(keys), "vars" if first.argval == "__dict__" else "append")
        break
    return Use(tuple(keys))

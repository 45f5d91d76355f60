"""The names that a strategy's own lists of ops may have."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from meshpass.plugin import Op, suggest


def names_of(op: Op) -> tuple[str, str]:
    """The op's own name, and that of the torch function that it is a part of, such as `batch_norm`."""
    return _plain(op.kind), op.origin.call


def checked_name(given: str) -> str:
    """A name from a custom list as `names_of` spells it, if torch has such an op or function."""
    namespace, _, name = given.replace("::", ".").rpartition(".")
    is_op = hasattr(getattr(getattr(torch.ops, namespace or "aten"), name, None), "overloads")
    if not is_op and (namespace or name not in _functions(F)):
        raise ValueError(f"torch has no op named {given!r}. {suggest(name, [*_functions(F), *_functions(torch)])}")
    return _plain(f"{namespace or 'aten'}.{name}")


def _plain(kind: str) -> str:
    return kind.removeprefix("aten.").strip("_")


def _functions(module: object) -> list[str]:
    return [name for name, held in vars(module).items() if callable(held) and name.islower() and name[0] != "_"]

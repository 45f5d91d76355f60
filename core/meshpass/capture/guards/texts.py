"""Text that the model makes of its tensors, to print it, log it or keep it. Each step makes it again."""

from __future__ import annotations

import builtins
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from meshpass._torch import FakeTensor, is_from_data

MARKER = re.compile(r"<value (\d+) of the step>")
_LOG_METHODS = ("debug", "info", "warning", "error", "critical", "log")


class Texts:
    """Under capture, such text has a marker in the place of each value. Text that goes nowhere costs nothing.

    Attributes:
        values: for each marker, the tensor or the number, and what makes text of it.
        calls: each call of `print` or of a logger that shows such a value.
    """

    def __init__(self) -> None:
        self.values: list[tuple[Any, Callable[[Any], str]]] = []
        self.calls: list[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = []

    def marker(self, value: Any, show: Callable[[Any], str]) -> str:
        """What stands for `show(value)`."""
        self.values.append((value, show))
        return f"<value {len(self.values) - 1} of the step>"

    @contextmanager
    def noting_output(self) -> Iterator[None]:
        """Inside, this thread's calls are noted and not made."""
        thread = threading.get_ident()

        def noting(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                is_torchs = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
                if is_torchs or threading.get_ident() != thread or not any(map(shows_a_value, args)):
                    return function(*args, **kwargs)
                return self.calls.append((function, args, kwargs))

            return call

        with ExitStack() as stack:
            stack.enter_context(patch.object(builtins, "print", noting(builtins.print)))
            for name in _LOG_METHODS:
                stack.enter_context(patch.object(logging.Logger, name, noting(getattr(logging.Logger, name))))
            yield


def shows_a_value(item: Any) -> bool:
    """Whether it is, or holds, a tensor of the step, a number from one, or a marker."""
    if type(item) in (list, tuple, dict):
        return any(map(shows_a_value, item.values() if isinstance(item, dict) else item))
    return isinstance(item, FakeTensor) or is_from_data(item) or (type(item) is str and MARKER.search(item) is not None)

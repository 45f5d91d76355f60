"""Having calls of the model's own modules reach the compiled programs, for trainers that keep the bare model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from meshpass._torch import CALL_OVERRIDE


class Routes:
    """They use the slot that `Module.compile` does, which copies and pickles of a module leave out."""

    def __init__(self) -> None:
        self._routes: list[tuple[dict[str, Any], Callable[..., Any]]] = []

    def lay(self, modules: Mapping[nn.Module, str], call: Callable[..., Any]) -> None:
        """From now on, `call(path, args, kwargs)` takes the calls of those modules that have parameters."""

        def routed(path: str, /, *args: Any, **kwargs: Any) -> Any:
            return call(path, args, kwargs)

        weighted = {module: path for module, path in modules.items() if next(module.parameters(), None) is not None}
        self._routes = [(vars(module), partial(routed, path)) for module, path in weighted.items()]
        for slots, route in self._routes:
            slots[CALL_OVERRIDE] = route

    def remove(self) -> list[tuple[dict[str, Any], Callable[..., Any]]]:
        """Undo that, and return what there was."""
        routes, self._routes = self._routes, []
        for slots, _ in routes:
            slots.pop(CALL_OVERRIDE, None)
        return routes

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Inside, modules are called as usual."""
        routes = self.remove()
        try:
            yield
        finally:
            self._routes = routes
            for slots, route in routes:
                slots[CALL_OVERRIDE] = route

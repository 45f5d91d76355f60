"""Writing and reading programs. Ops and values refer to each other too deeply for pickle's recursion."""

from __future__ import annotations

import marshal
import pickle
import sys
from dataclasses import fields
from functools import reduce
from importlib import import_module
from types import CodeType
from typing import IO, Any

import cloudpickle
import torch

from meshpass._torch import FakeTensor, OpOverload
from meshpass.engine.stored.fingerprints import NotStorableError, globals_of
from meshpass.hooks import Strategy, records_of
from meshpass.ir import Op, OpTable, Value
from meshpass.ops import RuleTable

_LINKED: dict[str, type] = {"op": Op, "value": Value}


class Writer(cloudpickle.Pickler):  # type: ignore[misc]
    """Each op and value is first only numbered. Their contents follow in rounds."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._numbers: dict[Op | Value, int] = {}
        self._waiting: list[Op | Value] = []
        self._plain_kinds: set[type] = set()

    def write(self, item: Any) -> None:
        """What `Reader.read` gives back."""
        self.dump(item)
        while waiting := self._waiting:
            self._waiting = []
            self.dump([(one, _contents(one)) for one in waiting])
        self.dump(None)

    def persistent_id(self, item: Any) -> Any:
        if (kind := type(item)) in self._plain_kinds:  # It is asked of every number and name, millions of times.
            return None
        if kind is Op or kind is Value:
            if item not in self._numbers:
                self._numbers[item] = len(self._numbers)
                self._waiting.append(item)
            return "op" if kind is Op else "value", self._numbers[item]
        if kind is OpTable or kind is RuleTable or kind is Strategy:
            return kind.__name__, ""
        if issubclass(kind, OpOverload):
            return "operator", str(item)
        if kind is CodeType:  # Cloudpickle would drop the name of its file.
            return "code", marshal.dumps(item)
        if kind is dict and type(name := item.get("__name__")) is str and item is globals_of(name):
            return "globals", name
        if issubclass(kind, type) and item.__module__ == "__main__":  # Cloudpickle would make a second class.
            return "class", item.__qualname__
        if issubclass(kind, torch.nn.Module | torch.nn.Parameter | FakeTensor):
            raise NotStorableError(f"it holds a {kind.__name__}")
        if kind is not dict and not issubclass(kind, type):
            self._plain_kinds.add(kind)
        return None


class Reader(pickle.Unpickler):
    """What comes from the plugins is taken from `strategy`."""

    def __init__(self, file: IO[bytes], strategy: Strategy) -> None:
        super().__init__(file)
        records = records_of(strategy)
        self._known: dict[Any, Any] = {("OpTable", ""): records, ("RuleTable", ""): RuleTable.of(records)}
        self._known["Strategy", ""] = strategy

    def read(self) -> Any:
        """The next item."""
        item = self.load()
        while (filled := self.load()) is not None:
            for one, contents in filled:
                for name, content in contents.items():
                    setattr(one, name, content)
        return item

    def persistent_load(self, key: Any) -> Any:
        kind, name = key
        if key not in self._known:
            if kind in _LINKED:
                self._known[key] = object.__new__(_LINKED[kind])
            elif kind == "code":
                self._known[key] = marshal.loads(name)
            elif kind == "globals":
                self._known[key] = vars(import_module(name))
            else:
                root = torch.ops if kind == "operator" else sys.modules["__main__"]
                self._known[key] = reduce(getattr, name.split("."), root)
        return self._known[key]


def _contents(item: Op | Value) -> dict[str, Any]:
    return vars(item) if isinstance(item, Op) else {one.name: getattr(item, one.name) for one in fields(item)}

"""A model as a script's own loop calls it: with any arguments, for whatever it returns."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from operator import is_
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution

from meshpass._torch import (
    register_container,
    tree_flatten,
    tree_flatten_with_names,
    tree_leaves,
    tree_map,
    tree_unflatten,
    version,
)
from meshpass.capture.batch import PLAIN, Batch
from meshpass.capture.captured_module import CapturedModule, OutputForm, Task
from meshpass.capture.guards.numbers import Number
from meshpass.errors import BatchError, CaptureError, MeshpassError

OUTPUT, KEPT, WRITTEN = "(output", "(kept", "(written"
"""They start the names of the tensors that a call returns, leaves in attributes, and changes among its arguments."""

_POSITIONAL, _AUTOCAST, CALLEE = "args.", "(autocast)", "(module)"


@dataclass
class _Fields:
    """An object that pytrees do not look into, as its class and its attributes."""

    kind: type
    fields: dict[str, Any]


register_container(_Fields, lambda one: (one.fields, one.kind), lambda fields, kind: _Fields(kind, fields))


class _LeftOutError(MeshpassError, AttributeError):
    """Libraries ask any output whether it has a `to` or a `detach`."""


@dataclass(frozen=True)
class _LeftOut:
    """Stands for an output such as a key-value cache. A model would take None for no cache, and go on without."""

    kind: str = "object"

    def why(self) -> str:
        return (
            f"A compiled call does not keep the {self.kind} that the model returns.\n"
            "  Make it yourself and pass it to the first call too, which then runs eagerly."
        )

    def __getattr__(self, name: str) -> Any:
        raise _LeftOutError(self.why())


def opened(tree: Any) -> Any:
    """The tree, with dataclasses and the like made into nodes of it."""

    def of(leaf: Any) -> Any:
        is_record = dataclasses.is_dataclass(leaf) and not isinstance(leaf, type | _LeftOut)
        if is_record and not hasattr(leaf, "__dict__"):
            return _Fields(type(leaf), opened({f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf)}))
        if is_record or isinstance(leaf, SimpleNamespace | UserDict):
            return _Fields(type(leaf), opened(vars(leaf)))
        return leaf

    return tree_map(of, tree)


def _closed(tree: Any) -> Any:
    def of(leaf: Any) -> Any:
        if not isinstance(leaf, _Fields):
            return leaf
        made = leaf.kind.__new__(leaf.kind)  # type: ignore[call-overload]
        for key, entry in _closed(leaf.fields).items():
            object.__setattr__(made, key, entry)
        return made

    return tree_map(of, tree, is_leaf=lambda item: isinstance(item, _Fields))


def batch_of_call(
    path: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], autocast: tuple[str, torch.dtype] | None
) -> Batch:
    """The arguments of a call of the module at `path`, with its autocast and the tensors that need a gradient."""
    entries = {f"{_POSITIONAL}{position}": arg for position, arg in enumerate(args)} | dict(kwargs)
    if not all(isinstance(entry, (torch.Tensor, *PLAIN)) for entry in entries.values()):
        entries = opened(entries)
        for leaf in (leaf for leaf in tree_leaves(entries) if isinstance(leaf, _LeftOut)):
            raise BatchError(leaf.why())
    # The path is in a key, so that it is part of the batch's signature.
    batch = Batch.of(entries | ({_AUTOCAST: autocast} if autocast else {}) | ({CALLEE + path: True} if path else {}))
    wanted = tuple(i for i, tensor in enumerate(batch.tensors) if tensor.requires_grad and torch.is_grad_enabled())
    return replace(batch, with_gradient=wanted) if wanted else batch


@dataclass(frozen=True)
class CallForm(OutputForm):
    """Also keeps the plain values of an output, and gives back as numbers those that were computed."""

    constants: tuple[Any, ...] = ()
    numbers: tuple[type | None, ...] = ()

    @classmethod
    def of(cls, output: Any) -> tuple[OutputForm, dict[str, torch.Tensor]]:
        """The form and the tensors, each named by its place. What is neither plain nor a tensor is left out."""
        places, leaves, structure = tree_flatten_with_names(opened(output))
        for leaf in filter(_hides_results, leaves):
            raise CaptureError(f"The model returns tensors in a {type(leaf).__name__}.\n  Use a tuple or a dataclass.")
        numbers = tuple(map(_kind_of_number, leaves))
        tensors = {
            f"{OUTPUT}{place})": torch.ones((), dtype=torch.float64) * leaf if number else leaf
            for place, leaf, number in zip(places, leaves, numbers, strict=True)
            if number or isinstance(leaf, torch.Tensor)
        }
        if not tensors:
            raise CaptureError(f"The model returns a {type(output).__name__}.\n  Return tensors, in tuples or dicts.")
        names = tuple(name if (name := f"{OUTPUT}{place})") in tensors else None for place in places)
        constants = tuple(
            leaf if type(leaf) in PLAIN else None if name else _LeftOut(type(leaf).__name__)
            for name, leaf in zip(names, leaves, strict=True)
        )
        return cls(structure, names, constants, numbers), tensors

    def rebuild(self, tensors: Mapping[str, Any]) -> Any:
        """The output, around these tensors."""
        leaves = [
            constant if name is None else number(tensors[name].item()) if number else tensors[name]
            for name, constant, number in zip(self.names, self.constants, self.numbers, strict=True)
        ]
        output = tree_unflatten(leaves, self.structure)
        return _closed(output) if "_Fields" in str(self.structure) else output


def _hides_results(leaf: Any) -> bool:
    """A key-value cache keeps its tensors further down, and is of no use to a training loop."""
    if isinstance(leaf, torch.Tensor | nn.Module) or type(leaf) is Number:
        return False
    inside = getattr(leaf, "__dict__", {}).values()
    return isinstance(leaf, Distribution) or any(isinstance(one, torch.Tensor) and one.requires_grad for one in inside)


def _kind_of_number(leaf: Any) -> type | None:
    if type(leaf) is Number:
        return int if isinstance(leaf, int) else float
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(leaf))


class CalledModule(CapturedModule):
    """It has no loss: under every task its results are the tensors that the model returns."""

    keeps_gradients = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, None)
        # As under DDP, a tensor in a plain attribute, such as a metric's count, is each rank's own Python state.
        attributes = {id(vars(module)) for module in self.modules}
        registered = {
            n: e for n, e in self.tensors.items() if any(id(holder) not in attributes for holder, _ in e.places)
        }
        self._adopt(dict(self.modules), registered)

    def compute(
        self, batch: Any, task: Task, loss: Callable[..., Any] | None = None
    ) -> tuple[dict[str, torch.Tensor], OutputForm | None]:
        """Call the model on a batch from `batch_of_call`, or on an ordinary one."""
        args, kwargs, module = batch, {}, self.model
        if isinstance(batch, dict):
            kwargs = _closed(copy.copy(batch))
            args = [kwargs.pop(key) for key in batch if key.startswith(_POSITIONAL)]
            for key in (key for key in batch if key.startswith(CALLEE) and kwargs.pop(key)):
                module = module.get_submodule(key.removeprefix(CALLEE))
        autocast = torch.autocast(*kwargs.pop(_AUTOCAST)) if _AUTOCAST in kwargs else nullcontext()
        before, structure = tree_flatten(opened((args, kwargs)))
        given = [(leaf, version(leaf)) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
        with autocast:
            output = module(*args, **kwargs)
        after, now = tree_flatten(opened((args, kwargs)))
        written = {f"{WRITTEN} {i})": tensor for i, (tensor, count) in enumerate(given) if version(tensor) != count}
        if now != structure or not all(map(is_, before, after)) or any(t.requires_grad for t in written.values()):
            raise CaptureError(
                "forward changes a list, a dict or a differentiable tensor that it is given.\n  Return that instead."
            )
        form, tensors = CallForm.of(output)
        return tensors | written, form

"""One call of a module or a function, as a function of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from meshpass._torch import TreeSpec, tree_flatten, tree_map, tree_unflatten, version
from meshpass.capture.captured_module import CapturedModule, OutputForm
from meshpass.capture.guards.walk import PLAIN
from meshpass.capture.islands.streams import drawing
from meshpass.capture.recording import OtherFormError, fetching
from meshpass.errors import CaptureError

OPAQUE = object()
"""Stands for an object among the results that is no tensor and no plain value."""


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor among the arguments or the results."""

    position: int


@dataclass(frozen=True)
class Form:
    """The structure around some tensors, with all that is not a tensor."""

    structure: TreeSpec
    leaves: tuple[Any, ...]

    def around(self, tensors: Sequence[Any], opaque: Any = OPAQUE) -> Any:
        """The structure filled."""
        filled = [tensors[x.position] if type(x) is Operand else opaque if x is OPAQUE else x for x in self.leaves]
        return tree_unflatten(filled, self.structure)


@dataclass(eq=False)
class Island:
    """Its operands are the tensors among the arguments, and then the model's tensors of `tensor_names`.

    Its results are the tensors that it returns or fetches, the operands that it has `written`, and a report: a zero,
    and for each operand whether a gradient may reach it.

    Attributes:
        scope, parent: its own name in `Paths`, and that of the code that calls it.
        needs_gradient: for each argument, whether it asks for a gradient in plain PyTorch.
        by_identity: the code holds some of the model's tensors itself, as a closure does.
        generators: the random generators of its own.
        examples: operands that it is known to run on, until `per_sample` has been `checked`. They hold `samples`.
    """

    scope: str
    parent: str | None
    why: str
    function: Callable[..., Any]
    subject: CapturedModule
    arguments: Form
    needs_gradient: list[bool]
    modes: Callable[[ExitStack], object]
    tensor_names: list[str]
    is_per_sample: bool
    results: Form | None = None
    written: list[int] = field(default_factory=list)
    by_identity: bool = False
    is_symbolic: bool = False
    draws: bool = False
    generators: list[Any] = field(default_factory=list)
    examples: list[torch.Tensor] = field(default_factory=list)
    samples: int = 0
    checked: Any = None

    def __repr__(self) -> str:
        return self.scope or "the model"

    @property
    def remedy(self) -> str:
        """What would keep it on a rank's own samples."""
        if self.scope.startswith("(") or not self.scope:
            return "Put the code that needs this in a function of its own, and wrap that in auto.per_sample."
        return f"If it treats each sample alone, say so in the strategy: per_sample: [{self.scope!r}]"

    def call(self, tensors: Sequence[torch.Tensor]) -> tuple[Form, list[torch.Tensor], dict[int, torch.Tensor]]:
        """Run the code. Returns the form and the tensors of what it gives, and the operands that it has changed."""
        count, entries = len(self.needs_gradient), self.subject.tensors
        # Copies, since it may write to them, and other ops may read them.
        given = [
            t if i >= count and entries[self.tensor_names[i - count]].is_parameter else t.clone()
            for i, t in enumerate(tensors)
        ]
        for tensor, is_needed in zip(given, self.needs_gradient, strict=False):
            if is_needed and not tensor.requires_grad:
                tensor.requires_grad_()
        held = dict(zip(self.tensor_names, given[count:], strict=True))
        stamps, fetched = [(version(tensor), tensor.data_ptr()) for tensor in given], dict[str, torch.Tensor]()
        args, kwargs = self.arguments.around(given)
        with ExitStack() as stack:
            if self.by_identity:
                stack.enter_context(_Swapping({id(entries[name].tensor): tensor for name, tensor in held.items()}))
            stack.enter_context(self.subject.holding(held))
            stack.callback(fetching.reset, fetching.set(fetched))
            self.modes(stack)
            returned = self.function(*args, **kwargs)
            now = [*given[:count], *(entries[name].tensor for name in held)]
        changed = {
            position: tensor
            for position, tensor in enumerate(now)
            if position in self.written
            or tensor is not given[position]
            or (version(tensor), tensor.data_ptr()) != stamps[position]
        }
        leaves, structure = tree_flatten((returned, fetched))
        made = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())
        places = {id(tensor): Operand(position) for position, tensor in enumerate(made)}
        plain = (places.get(id(x), x if isinstance(x, (*PLAIN, OutputForm)) else OPAQUE) for x in leaves)
        return Form(structure, tuple(plain)), made, changed

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The results of its op."""
        with drawing():
            form, made, changed = self.call(tensors)
        count = len(self.needs_gradient)
        results = [*made, *(changed.pop(position) for position in self.written)]
        reached = _leaves_behind(results)
        names = [self.tensor_names[position - count] for position in changed if position >= count]
        for name in (name for name in names if self.subject.tensors[name].is_parameter):
            raise CaptureError(f"forward changes the parameter {name}.\n  Change it between steps.")
        ours = set(map(id, tensors))
        if not reached <= ours:
            names += [name for name, entry in self.subject.tensors.items() if id(entry.tensor) in reached]
        if names:
            raise OtherFormError(tuple(names))
        if form != self.results or changed:
            raise OtherFormError(())
        used = [0.0, *(float(id(tensor) in reached) for tensor in tensors)]
        return [*results, torch.tensor(used, dtype=torch.float32, device=tensors[0].device)]


def _leaves_behind(results: Iterable[torch.Tensor]) -> set[int]:
    """The ids of the tensors that backward would give a gradient."""
    found = {id(tensor) for tensor in results if tensor.requires_grad and tensor.grad_fn is None}
    unseen: list[Any] = [tensor.grad_fn for tensor in results if tensor.grad_fn is not None]
    seen = set(unseen)
    while unseen:
        if hasattr(node := unseen.pop(), "variable"):
            found.add(id(node.variable))
        fresh = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        seen |= fresh
        unseen += fresh
    return found


class _Swapping(TorchFunctionMode):
    def __init__(self, others: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._others = others

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda item: self._others.get(id(item), item), (args, kwargs or {}))
        return func(*args, **kwargs)

"""The parameters' `.grad`: what compiled backwards and the script's own uses of a parameter add to it."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from meshpass._torch import after_backward, foreach_add, will_run, without_subclasses
from meshpass.distributed.consistency import check_same_call, digest, require_same
from meshpass.engine.loop.gradient_shards import GradientShard
from meshpass.engine.loop.halves import Reduced
from meshpass.errors import MeshpassError, RankError
from meshpass.state.sources import InMemory
from meshpass.state.store import Copy, Store


class _Tie(torch.autograd.Function):
    """Puts the parameters in the graph behind every call. No gradient passes through it."""

    @staticmethod
    def forward(context: Any, *parameters: torch.Tensor) -> torch.Tensor:
        context.nothing = (None,) * len(parameters)
        context.set_materialize_grads(False)
        return torch.empty(0, device=parameters[0].device)

    @staticmethod
    def backward(context: Any, _: None) -> Any:
        return context.nothing


class Gradients:
    """Keeps each gradient as the program that made it has it: a plain tensor, or a `GradientShard`.

    Attributes:
        tie: an input of every call, through which autograd says which parameters it wants gradients for.
        skip: whether amp's own loss scaling has overflowed since the last update.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._shards, self._entries = store, store.shards, store.subject.tensors
        self.tie: torch.Tensor | None = None
        self.skip: torch.Tensor | None = None
        self._tied: object = None
        self._nodes: dict[str, Any] = {}
        self._handles: list[Any] = []
        self._hooked: list[str] = []
        self._eager: dict[str, torch.Tensor] = {}

    def start_forward(self, trainable: tuple[str, ...]) -> None:
        """Have `tie` stand for these parameters."""
        self._eager.clear()
        hooked = self._store.subject.hooked_tensors()
        if not trainable or self._tied == (trainable, hooked, self._store.generation):
            self.tie, self._tied = (self.tie, self._tied) if trainable else (None, None)
            return
        self._tied, self._hooked = (trainable, hooked, self._store.generation), hooked
        for handle in self._handles:
            handle.remove()
        with without_subclasses(), torch.enable_grad():
            self._nodes = {name: get_gradient_edge(self._entries[name].tensor).node for name in trainable}
            # A program calls a parameter's hooks itself, and autograd would call them again with None.
            tied = [self._entries[name].tensor for name in trainable if name not in hooked]
            self.tie = _Tie.apply(*tied or [torch.empty(0, requires_grad=True)])  # type: ignore[no-untyped-call]
        own = weakref.ref(self)
        self._handles = [node.register_prehook(partial(_divert, own, name)) for name, node in self._nodes.items()]

    def release(self) -> None:
        """Leave the parameters to autograd, without the gradients that are sharded."""
        for handle in self._handles:
            handle.remove()
        for entry in self._entries.values():
            if entry.is_parameter and isinstance(entry.tensor.grad, GradientShard):
                entry.tensor.grad = None

    def wanted(self) -> Collection[str]:
        """Inside backward, the parameters that it is to give gradients to."""
        try:
            return {name for name, node in self._nodes.items() if will_run(node)}.union(
                self._hooked if self.tie is not None and will_run(self.tie.grad_fn) else ()
            )
        except RuntimeError:
            raise MeshpassError(
                "autograd.grad asks for the gradient of a parameter, which a compiled backward only adds to .grad.\n"
                "  Call backward, and read .grad."
            ) from None

    def add(self, names: Sequence[str], reduced: Reduced, layouts: Mapping[str, Copy]) -> None:
        """Add a backward's gradients, which are taken over."""
        if reduced.skip is not None and names:
            self.skip = reduced.skip if self.skip is None else self.skip | reduced.skip
        totals, terms = [], []
        with without_subclasses():
            for name in names:
                parameter, layout = self._entries[name].tensor, layouts[name]
                if (term := reduced.gradients.get(name)) is None:  # Another stage has the parameter.
                    term = torch.empty(0, dtype=layout.dtype, device=self._shards.device)
                if parameter.grad is None:
                    self._put(name, term, layout)
                else:
                    totals.append(self.local(name, layout, keeps=True))
                    terms.append(term)
        if totals:
            foreach_add(totals, terms)

    def _put(self, name: str, local: torch.Tensor, layout: Copy) -> None:
        parameter = self._entries[name].tensor
        is_plain = layout.dist is self._shards.everywhere and layout.dtype is parameter.dtype
        parameter.grad = local if is_plain else GradientShard.of(name, parameter, local, layout.dist, self._shards)

    def local(self, name: str, layout: Copy, keeps: bool = False) -> torch.Tensor:
        """This rank's part of a gradient, in this layout. With `keeps`, the gradient is that from now on."""
        gradient = self._entries[name].tensor.grad
        assert gradient is not None
        if isinstance(gradient, GradientShard):
            if gradient.layout_of_shard == layout.dist and gradient.local.dtype is layout.dtype:
                return gradient.local
            gradient.become_whole()
        if layout.dist is self._shards.everywhere and gradient.dtype is layout.dtype and gradient.is_contiguous():
            return gradient
        local = self._shards.own(InMemory(gradient), layout.dist).to(layout.dtype, copy=True).contiguous()
        if keeps:
            self._put(name, local, layout)
        return local

    def _add_eager(self) -> None:
        """Average what the script's own code has contributed, as DDP would. Ranks of one share have the same."""
        eager, self._eager, world = dict(sorted(self._eager.items())), {}, self._shards.world
        if not eager:
            return
        rows = check_same_call(world, "backward through a use of a parameter outside the model", [digest(list(eager))])
        if any(row != rows[0] for row in rows):
            require_same(world.gather_objects(list(eager)), RankError, "parameters in their losses", "Use the same.")
        with torch.no_grad():
            terms = {name: (term.to_dense() / world.size).contiguous() for name, term in eager.items()}
            for term in terms.values() if world.size > 1 else ():
                world.all_reduce(tuple(range(world.size)), term.view(-1), "sum").wait()
            layouts = {name: self._store.arrangements[name].copies[0] for name in terms}
            own = {
                n: self._shards.own(InMemory(t), layouts[n].dist).to(layouts[n].dtype).contiguous()
                for n, t in terms.items()
            }
            self.add(list(own), Reduced(own), layouts)


def _divert(own: weakref.ref[Gradients], name: str, arriving: tuple[torch.Tensor | None]) -> tuple[None] | None:
    if arriving[0] is None or (gradients := own()) is None:
        return None
    gradients._eager[name] = arriving[0]
    after_backward(gradients._add_eager)
    return (None,)

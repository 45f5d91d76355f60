"""Graphs of kernels, and the functions that a code back end makes of them."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from meshpass._torch import OpOverload, storage_id
from meshpass.codegen.calls import map_leaves
from meshpass.errors import CompileError
from meshpass.hooks.backend import CodeBackend, GraphFunction
from meshpass.hooks.registry import blame
from meshpass.ir.signature import freeze
from meshpass.ops import Meta, has_strides, strided_copy, zeros_like


@dataclass(frozen=True)
class Ref:
    """A tensor in a recipe: an input, or the result of a line. `item` picks one of several results."""

    is_input: bool
    number: int
    item: int | None = None


class Line(NamedTuple):
    """One kernel call of a recipe."""

    kernel: OpOverload
    args: list[Any]
    kwargs: dict[str, Any]


class Recipe(NamedTuple):
    """A graph with no trace of where it stands in the step, so that repeated blocks have equal ones."""

    inputs: list[Meta]
    lines: list[Line]
    outputs: list[tuple[Ref, Meta]]

    def as_module(self) -> torch.fx.GraphModule:
        """What a back end is given."""
        graph = torch.fx.Graph()
        nodes = {Ref(True, number): graph.placeholder(f"input_{number}") for number in range(len(self.inputs))}

        def node(ref: Ref) -> torch.fx.Node:
            if ref not in nodes:
                nodes[ref] = graph.call_function(operator.getitem, (nodes[Ref(False, ref.number)], ref.item))
            return nodes[ref]

        for number, (kernel, args, kwargs) in enumerate(self.lines):
            keywords = {name: map_leaves(arg, Ref, node) for name, arg in kwargs.items()}
            nodes[Ref(False, number)] = graph.call_function(kernel, tuple(map_leaves(args, Ref, node)), keywords)
        graph.output(tuple(node(ref) for ref, _ in self.outputs))
        return torch.fx.GraphModule(torch.nn.Module(), graph)


class Graph:
    """One distinct graph. Generated code calls `run` with a list of its inputs."""

    def __init__(self, recipe: Recipe, where: str, owner: Graphs) -> None:
        self._recipe, self._where = recipe, where
        self._plugin, self._backend, self._device = owner.plugin, owner.backend, owner.device
        self._function: GraphFunction | None = None
        self.run: GraphFunction = self._run_first

    def compile(self) -> GraphFunction:
        """Have the back end compile it, unless it has."""
        if self._function is None:
            with blame(self._plugin, f"compiling {self._where}"), torch.no_grad():
                examples = [zeros_like(meta, self._device) for meta in self._recipe.inputs]
                function = self._backend.compile(self._recipe.as_module(), examples)
                if not callable(function):
                    raise CompileError(f"It returned {function!r}, which is not a function.")
            self._function = function
        return self._function

    def _run_first(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Later code relies on each result's strides, and may overwrite it. Results unfit for that are copied."""
        function, metas = self.compile(), [meta for _, meta in self._recipe.outputs]
        results = function(list(inputs))
        with blame(self._plugin, f"running {self._where}"):
            found, wanted = ([(tuple(one.shape), one.dtype) for one in side] for side in (results, metas))
            if found != wanted:
                raise CompileError(f"Its function returned {found}, where the graph returns {wanted}.")
        storages, unfit = {storage_id(tensor) for tensor in inputs}, set()
        for position, (result, meta) in enumerate(zip(results, metas, strict=True)):
            if storage_id(result) in storages or not has_strides(result, meta.stride):
                unfit.add(position)
            storages.add(storage_id(result))

        def mended(given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            return [strided_copy(tensor, metas[i].stride) if i in unfit else tensor for i, tensor in enumerate(given)]

        self.run = (lambda inputs: mended(function(inputs))) if unfit else function
        return mended(results)


class Graphs:
    """The distinct graphs of a plan, and the back end that compiles them."""

    def __init__(self, plugin: str, backend: CodeBackend, device: torch.device) -> None:
        self.plugin, self.backend, self.device = plugin, backend, device
        self._known: dict[Hashable, Graph] = {}
        self._taken: dict[OpOverload, bool] = {}

    def takes(self, kernel: OpOverload) -> bool:
        """Whether the back end wants this kernel in its graphs."""
        if kernel not in self._taken:
            with blame(self.plugin, f"saying whether it takes {kernel}"):
                self._taken[kernel] = self.backend.takes(kernel)
        return self._taken[kernel]

    def of(self, recipe: Recipe, where: str) -> Graph:
        """The graph of this recipe. `where` names it in errors."""
        key = freeze(recipe)
        if key not in self._known:
            self._known[key] = Graph(recipe, where, self)
        return self._known[key]

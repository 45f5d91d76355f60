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
from meshpass.ir.torch_sizes import TorchSizes
from meshpass.layout.symbolic import SymbolicSize, at, evaluate, is_ragged_size, map_sizes, names_in, sizes_in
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

    @property
    def symbols(self) -> list[SymbolicSize]:
        """The sizes that the graph takes after its tensors."""
        sizes = sizes_in([self.inputs, [[line.args, line.kwargs] for line in self.lines]])
        return [sizes[0].symbols.new(name, 0) for name in sorted(names_in(sizes))]

    def as_module(self) -> torch.fx.GraphModule:
        """What a back end is given."""
        graph = torch.fx.Graph()
        nodes = {Ref(True, number): graph.placeholder(f"input_{number}") for number in range(len(self.inputs))}
        numbers = {symbol: graph.placeholder(f"size_{number}") for number, symbol in enumerate(self.symbols)}
        names, given = [repr(symbol) for symbol in numbers], tuple(numbers.values())

        def number_of(size: SymbolicSize) -> torch.fx.Node:
            def work_out(*values: Any) -> Any:
                return at(size, dict(zip(names, values, strict=True)))

            if size not in numbers:
                numbers[size] = graph.call_function(work_out, given)
            return numbers[size]

        def node(ref: Ref) -> torch.fx.Node:
            if ref not in nodes:
                nodes[ref] = graph.call_function(operator.getitem, (nodes[Ref(False, ref.number)], ref.item))
            return nodes[ref]

        for number, (kernel, args, kwargs) in enumerate(self.lines):
            args, kwargs = map_sizes([args, kwargs], number_of)
            keywords = {name: map_leaves(arg, Ref, node) for name, arg in kwargs.items()}
            nodes[Ref(False, number)] = graph.call_function(kernel, tuple(map_leaves(args, Ref, node)), keywords)
        graph.output(tuple(node(ref) for ref, _ in self.outputs))
        return torch.fx.GraphModule(torch.nn.Module(), graph)


class Graph:
    """One distinct graph. Generated code calls `run` with a list of its inputs."""

    def __init__(self, recipe: Recipe, where: str, owner: Graphs) -> None:
        self._recipe, self._where, self._symbols = recipe, where, recipe.symbols
        self._plugin, self._backend, self._device = owner.plugin, owner.backend, owner.device
        self._function: GraphFunction | None = None
        self.run: GraphFunction = self._run_first

    def compile(self) -> GraphFunction:
        """Have the back end compile it, unless it has."""
        if self._function is None:
            with blame(self._plugin, f"compiling {self._where}"), torch.no_grad():
                sizes = TorchSizes(self._symbols[0].symbols) if self._symbols else None
                function = self._backend.compile(self._recipe.as_module(), self._examples(sizes))
                if not callable(function):
                    raise CompileError(f"It returned {function!r}, which is not a function.")
                if sizes is not None and is_ragged_size(self._symbols[0]):
                    function = self._where_it_holds(function, sizes.conditions())
                elif sizes is not None:
                    sizes.commit()
            self._function = function
        return self._function

    def _where_it_holds(self, function: GraphFunction, conditions: list[Any]) -> GraphFunction:
        """Ragged sizes choose no program. Where they are not as the back end assumed, the kernels run one by one."""
        plain, names = self._recipe.as_module(), list(map(repr, self._symbols))

        def run(inputs: list[Any]) -> Sequence[torch.Tensor]:
            values = dict(zip(names, inputs[-len(names) :], strict=True))
            if min(values.values()) > 1 and all(evaluate(condition, values) for condition in conditions):
                return function(inputs)
            metas = self._metas_for(inputs)
            return [strided_copy(tensor, meta.stride) for tensor, meta in zip(plain(*inputs), metas, strict=True)]

        return run

    def _examples(self, sizes: TorchSizes | None) -> list[Any]:
        if sizes is None:
            return [zeros_like(meta, self._device) for meta in self._recipe.inputs]
        numbers = sizes.to_torch(self._symbols)
        with sizes.mode:
            metas: list[Meta] = sizes.to_torch(self._recipe.inputs)
            return [
                *(torch.empty_strided(m.shape, m.stride, dtype=m.dtype, device=self._device) for m in metas),
                *numbers,
            ]

    def _metas_for(self, inputs: list[Any]) -> list[Meta]:
        values = dict(zip(map(repr, self._symbols), inputs[len(self._recipe.inputs) :], strict=True))
        return [at(meta, values) for _, meta in self._recipe.outputs]

    def _run_first(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Later code relies on each result's strides, and may overwrite it. Results unfit for that are copied."""
        function, metas = self.compile(), self._metas_for(inputs)
        results = function(list(inputs))
        with blame(self._plugin, f"running {self._where}"):
            found, wanted = ([(tuple(one.shape), one.dtype) for one in side] for side in (results, metas))
            if found != wanted:
                raise CompileError(f"Its function returned {found}, where the graph returns {wanted}.")
        storages, unfit = {storage_id(tensor) for tensor in inputs[: len(self._recipe.inputs)]}, set()
        for position, (result, meta) in enumerate(zip(results, metas, strict=True)):
            if storage_id(result) in storages or not has_strides(result, meta.stride):
                unfit.add(position)
            storages.add(storage_id(result))

        def mended(wanted: list[Meta], given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            return [strided_copy(tensor, wanted[i].stride) if i in unfit else tensor for i, tensor in enumerate(given)]

        self.run = (lambda inputs: mended(self._metas_for(inputs), function(inputs))) if unfit else function
        return mended(metas, results)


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

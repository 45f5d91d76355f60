"""The functional form of an exported program: no op writes in place, and every op keeps its site."""

from __future__ import annotations

import operator

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from meshpass._torch import OpOverload, is_composite, is_from_data, schema, tree_leaves
from meshpass.ir.signature import kind_of

_DECOMPOSED_HERE = frozenset(
    f"aten.{name}"
    for name in "reshape reshape_as view_as flatten unflatten expand_as contiguous to type_as dropout".split()
)
"""Ops that may or may not return their operand. Where nothing is written that is all one, and records rewrite them."""


def functional(exported: ExportedProgram) -> ExportedProgram:
    """torch's way to it traces the graph again, which takes as long as the export. Most graphs have it already."""
    subgraphs = [one for one in exported.graph_module.modules() if isinstance(one, GraphModule)]
    if all(_is_functional(node) for graph in subgraphs for node in graph.graph.nodes if node.op == "call_function"):
        _inline_regions(exported.graph_module)
        return exported
    # Export wraps autocast and grad-mode regions in subgraphs. Inlining calls those as plain functions, which drops the
    # notes on their nodes; an interpreter passes them on.
    for subgraph in subgraphs[1:]:
        vars(subgraph)["forward"] = torch.fx.Interpreter(subgraph).run
    decomposed: ExportedProgram = exported.run_decompositions({})
    return decomposed


def _is_functional(node: Node) -> bool:
    examples = tree_leaves(node.meta.get("val"))
    if any(is_from_data(size) for one in examples for size in (one.shape if isinstance(one, torch.Tensor) else [one])):
        return False
    if not isinstance(target := node.target, OpOverload):
        is_arithmetic = bool(examples) and not any(isinstance(one, torch.Tensor) for one in examples)
        return target is operator.getitem or is_arithmetic or _body_of(node) is not None
    if schema(target).is_mutable or target.namespace not in ("aten", "meshpass"):
        return False
    may_alias = target.is_view or torch.Tag.maybe_aliasing_or_mutating in target.tags
    return not (may_alias and is_composite(target)) or kind_of(target) in _DECOMPOSED_HERE


def _body_of(node: Node) -> int | None:
    """For a region that changes no op inside it, which argument is its subgraph. The tracer has seen to `no_grad`."""
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled":
        return 1
    return 4 if name == "wrap_with_autocast" and node.args[2] is False else None


def _inline_regions(module: GraphModule) -> None:
    graph = module.graph
    for node in [node for node in graph.nodes if _body_of(node) is not None]:
        holder, *operands = node.args[_body_of(node) :]
        _inline_regions(body := module.get_submodule(holder.target))  # type: ignore[arg-type]
        copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))  # type: ignore[operator, union-attr]
        with graph.inserting_before(node):
            results = graph.graph_copy(body.graph, copies)  # type: ignore[arg-type]
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]] if isinstance(results, tuple | list) else results)
            graph.erase_node(user)
        graph.erase_node(node)

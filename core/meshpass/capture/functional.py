"""The functional form of an exported program: no op writes in place, and every op keeps its site."""

from __future__ import annotations

import operator

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from meshpass._torch import OpOverload, is_composite, is_from_data, schema, tree_leaves
from meshpass.ir.signature import kind_of

aten = torch.ops.aten

_DECOMPOSED_HERE = frozenset(
    f"aten.{name}"
    for name in "reshape reshape_as view_as flatten unflatten expand_as contiguous to type_as dropout".split()
)
"""Ops that may or may not return their operand. Where nothing is written that is all one, and records rewrite them."""


def functional(exported: ExportedProgram) -> ExportedProgram:
    """torch's way to it traces the graph again, which takes as long as the export. Most graphs have it already."""
    subgraphs = [one for one in exported.graph_module.modules() if isinstance(one, GraphModule)]
    calls = [node for graph in subgraphs for node in graph.graph.nodes if node.op == "call_function"]
    respelled = {node: plain for node in calls if (plain := _plainer(node))}
    if all(node in respelled or _is_functional(node) for node in calls):
        for node, (target, args) in respelled.items():
            node.target, node.args = target, (node.args[0], *args)
        _inline_regions(exported.graph_module)
        return exported
    # Export wraps autocast and grad-mode regions in subgraphs. Inlining calls those as plain functions, which drops the
    # notes on their nodes; an interpreter passes them on.
    for subgraph in subgraphs[1:]:
        vars(subgraph)["forward"] = torch.fx.Interpreter(subgraph).run
    decomposed: ExportedProgram = exported.run_decompositions({})
    return decomposed


def _plainer(node: Node) -> tuple[OpOverload, tuple[int, ...]] | None:
    """A functional op that does the same to the first operand, and its other arguments."""
    if node.kwargs or not node.args or not isinstance(source := node.args[0], Node):
        return None
    if node.target is aten.detach_.default:  # As in `torch.tensor([])`, with which a key/value cache starts.
        is_fresh = source.target is aten.lift_fresh_copy.default and len(source.users) == 1
        return (aten.detach.default, ()) if is_fresh else None
    if node.target is aten.chunk.default and not any(map(is_from_data, shape := source.meta["val"].shape)):
        chunks, dim = (*node.args[1:], 0)[:2]
        if isinstance(dim, int) and isinstance(chunks, int) and isinstance(size := shape[dim], int) and size:
            return aten.split.Tensor, (-(-size // chunks), dim)
    return None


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

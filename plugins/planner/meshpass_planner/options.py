"""The ways in which each node can lie along one mesh axis, from the sharding rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from meshpass.plugin import Op, Partial, Placement, Replicate, Rule, Shard, Split, Value
from meshpass_planner.graph import Graph, Node, Option, option_of

_MOST_OPTIONS = 12


def pieces(value: Value, placement: Placement, ranks: int) -> Hashable:
    """Equal for placements that give each rank the same elements, as 512 features and 8 heads of 64 may."""
    if not isinstance(placement, Shard):
        return placement
    length = value.shape[placement.dim] // (placement.outer * placement.inner)
    return placement.dim, placement.outer, -(-length // ranks) * placement.inner


def find_options(graph: Graph, axis: str, ranks: int, fits: Callable[[Node, Option], bool]) -> dict[Node, list[Option]]:
    """Whole, split by each factor, and split as its neighbours can be: by heads, say, or within each fused part."""
    found: dict[Node, dict[Hashable, Option]] = defaultdict(dict)
    tried: set[tuple[Node, Option]] = set()
    fresh: list[tuple[Node, Option]] = []

    def add(node: Node, option: Option) -> None:
        laid = list(zip((*node.operands, *node.results), (*option.takes, *option.gives), strict=True))
        key = tuple(pieces(value, placement, ranks) for value, placement in laid)
        if key not in found[node] and len(found[node]) < _MOST_OPTIONS and (node, option) not in tried:
            tried.add((node, option))
            if node in fixed or (all(_has_a_piece_each(v, p, ranks) for v, p in laid) and fits(node, option)):
                found[node][key] = option
                fresh.append((node, option))

    fixed = {node: option for node in graph.nodes if (option := _fixed(node, axis))}
    for node in graph.nodes:
        for option in [fixed[node]] if node in fixed else _own_options(graph, node):
            add(node, option)
    # Each end of a link: a node, and a position among its operands followed by its results.
    neighbours: dict[tuple[Node, int], list[tuple[Node, int]]] = defaultdict(list)
    for link in graph.links:
        source = (link.source, len(link.source.operands) + link.result)
        for use in link.uses:
            neighbours[source].append(use)
            neighbours[use].append(source)
    for node, option in fresh:  # The list grows meanwhile.
        for position, placement in enumerate((*option.takes, *option.gives)):
            for other, end in neighbours[node, position] if isinstance(placement, Shard) else ():
                if other not in fixed and (matching := _matching(graph, other, end, placement, ranks)):
                    add(other, matching)
    return {node: list(found[node].values()) for node in graph.nodes}


def _fixed(node: Node, axis: str) -> Option | None:
    """What the user has annotated stays so. Inputs and buffers are replicated."""
    if node.op is not None:
        asked = node.op["placements"].get(axis) if node.op.kind == "annotate" else None
        return asked and Option((asked,), (asked,))
    if node.state is not None and node.state.value.dist is not None:
        return Option((), (node.state.value.dist[axis],))
    return None if node.state is not None and node.state.kind == "parameter" else node.whole


def _own_options(graph: Graph, node: Node) -> Iterator[Option]:
    yield node.whole
    if node.op is None or (rule := graph.outline.rules.rule(node.op)) is None:
        return
    for factor in rule.factors:
        if _is_allowed(graph, node.op, rule, factor):
            yield option_of(rule, Split(factor))
    for group in rule.linear:
        if _passes_partial(node.op, group):
            takes = tuple(Partial() if i in group else Replicate() for i in range(len(node.operands)))
            yield Option(takes, (Partial(),) * len(node.results))


def _is_allowed(graph: Graph, op: Op, rule: Rule, factor: str) -> bool:
    """Only sums are differentiated."""
    return rule.reduction == "sum" or not rule.is_reduced(factor) or op.results[0] not in graph.outline.differentiated


def _passes_partial(op: Op, group: frozenset[int]) -> bool:
    """The compiler puts a reduction off only where that makes it no larger, no coarser and no more frequent."""
    terms, result = [op.operands[i] for i in group], op.results[0]
    if op.is_random or not terms or any(len(term.users) > 1 or term.dtype is not result.dtype for term in terms):
        return False
    return sum(value.nbytes for value in op.results) <= sum(term.nbytes for term in terms)


def _matching(graph: Graph, node: Node, end: int, shard: Placement, ranks: int) -> Option | None:
    """The option under which one of the node's operands or results lies as `shard`."""
    if node.op is None:
        return Option((), (shard,))
    rule = graph.outline.rules.rule(node.op)
    if rule is None or not isinstance(shard, Shard):
        return None
    split = Rule.split_for((*rule.operands, *rule.results)[end], shard, ranks)
    return option_of(rule, split) if split and _is_allowed(graph, node.op, rule, split.factor) else None


def _has_a_piece_each(value: Value, placement: Placement, ranks: int) -> bool:
    return not isinstance(placement, Shard) or value.shape[placement.dim] >= ranks * placement.outer * placement.inner

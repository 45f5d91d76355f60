"""Finding a model's repeated blocks from how its modules call one another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from meshpass.plugin import Op, Program, Value


@dataclass(eq=False)
class Call:
    """One call of a module, with every op made inside it. Modules of one class have the same `kind`."""

    path: str = ""
    kind: str = ""
    ops: list[Op] = field(default_factory=list)
    children: list[Call] = field(default_factory=list)

    def descendants(self) -> Iterator[Call]:
        """This call and all inside it."""
        yield self
        for child in self.children:
            yield from child.descendants()


def call_tree(program: Program) -> Call:
    """The step as a call, whose children are the calls of the model and of the loss."""
    root = Call()
    calls: dict[Hashable, Call] = {}
    for op in program.ops:
        parent = root
        root.ops.append(op)
        for entry in op.tags.get("module.calls", ()):
            if entry not in calls:
                calls[entry] = Call(entry.path, entry.kind)
                parent.children.append(calls[entry])
            parent = calls[entry]
            parent.ops.append(op)
    return root


def repeated_blocks(program: Program) -> list[list[Op]]:
    """The ops of each block. A model without nested blocks is cut at each of its repeated layers."""
    root = call_tree(program)
    if blocks := _blocks_in(root):
        return [block.ops for block in blocks]
    weights = {state.value for state in program.states.values() if state.kind == "parameter"}
    weights.update(op.result for op in program.ops if op.record.is_cast and op.operands[0] in weights)
    return _layers_in(root, weights)


def _blocks_in(parent: Call) -> list[Call]:
    """A block calls other modules, and has a sibling of its class. An encoder or a stage only holds blocks."""
    siblings = Counter(child.kind for child in parent.children if child.children)
    found = []
    for child in parent.children:
        inner = _blocks_in(child)
        found += [child] if child.children and siblings[child.kind] > 1 and not _is_stack(child, inner) else inner
    return found


def _is_stack(call: Call, inner: list[Call]) -> bool:
    """Whether `call` is mostly blocks that feed one another, unlike experts or heads, which stand side by side."""

    def feeds(first: Call, second: Call) -> bool:
        return not {value.producer for op in second.ops for value in op.operands}.isdisjoint(first.ops)

    return 2 * sum(len(block.ops) for block in inner) > len(call.ops) and any(feeds(*pair) for pair in pairwise(inner))


def _layers_in(parent: Call, weights: set[Value]) -> list[list[Op]]:
    """As `[conv, norm, relu], [conv, norm, relu]`: a region starts at each call of the first class that repeats."""
    weighted = [child for child in parent.children if any(not weights.isdisjoint(op.operands) for op in child.ops)]
    counts = Counter(child.kind for child in weighted)
    kind = next((kind for kind, count in counts.items() if count > 1), None)
    if kind is None:
        return [ops for child in parent.children for ops in _layers_in(child, weights)]
    starts = {child.ops[0] for child in weighted if child.kind == kind}
    regions: list[list[Op]] = []
    for op in parent.ops:
        if op in starts:
            regions.append([])
        if regions:
            regions[-1].append(op)
    return regions

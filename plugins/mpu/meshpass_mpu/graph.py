"""What the passes need to know about a forward program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from meshpass.plugin import (
    Builder,
    DistAttr,
    Op,
    Placement,
    Program,
    Rule,
    RuleTable,
    Shard,
    Split,
    State,
    Value,
    axis_owners,
)

AXIS = "mp"

MATMULS = ("aten.mm", "aten.bmm", "aten.matmul", "aten.addmm", "aten.baddbmm")
ROUTED = "meshpass.routed_product"
_PRODUCTS = (*MATMULS, "aten.linear", "aten.einsum", ROUTED)


@dataclass(frozen=True, eq=False)
class Projection:
    """A product of an activation and a weight, which are given by their positions among the operands."""

    op: Op
    rule: Rule
    input_position: int
    weight_position: int

    @property
    def input(self) -> Value:
        """The activation."""
        return self.op.operands[self.input_position]

    @property
    def weight(self) -> Value:
        """A parameter, or a value that is computed from parameters alone."""
        return self.op.operands[self.weight_position]

    @property
    def input_factors(self) -> dict[str, int]:
        """The factors of the weight that are summed over, with their sizes."""
        return {name: size for name, size in self._factors(self.weight_position).items() if self.rule.is_reduced(name)}

    @property
    def output_factors(self) -> dict[str, int]:
        """The factors of the weight that the input lacks, with their sizes."""
        shared = self._factors(self.input_position) | self.input_factors
        return {name: size for name, size in self._factors(self.weight_position).items() if name not in shared}

    def weight_placement(self, split: Split) -> Placement:
        """How `split` needs the weight to lie."""
        return self.rule.placements(split)[0][self.weight_position]

    def _factors(self, position: int) -> dict[str, int]:
        return {name: size for dim in self.rule.operands[position] for name, size in dim if name is not None}


class Graph:
    """A forward program with its projections.

    Attributes:
        ranks: the length of the axis.
        hidden: the values that are computed from a projection's result.
        leading_on: the projections, and the ops whose results one of them is computed from.
    """

    def __init__(self, program: Program, rules: RuleTable) -> None:
        self.program, self.rules, self.ranks = program, rules, program.mesh.size(AXIS)
        self.parameters = {state.value: state for state in program.states.values() if state.kind == "parameter"}
        self.from_batch = program.downstream([entry.value for entry in program.inputs])
        self.from_parameters = program.downstream(list(self.parameters))
        self.projections = {op: found for op in program.find(*_PRODUCTS) if (found := self._projection(op))}
        results = [op.result for op in self.projections]
        self.hidden = program.downstream(results)
        self.leading_on = set(program.upstream(results))
        self._inputs_lead_from = set(program.upstream([found.input for found in self.projections.values()]))

    def _projection(self, op: Op) -> Projection | None:
        if (rule := self.rules.rule(op)) is None:
            return None
        multiplied = [i for i, value in enumerate(op.operands) if i not in rule.addends and value.is_differentiable]
        if len(multiplied) != 2:
            return None
        first, second = sorted(multiplied, key=lambda position: op.operands[position] not in self.from_batch)
        weight = op.operands[second]
        is_weight = weight in self.from_parameters and weight not in self.from_batch and len(weight.shape) > 1
        return Projection(op, rule, first, second) if is_weight and op.operands[first] in self.from_batch else None

    def is_last(self, projection: Projection) -> bool:
        """Whether no other projection follows from this one."""
        return projection.op not in self._inputs_lead_from

    def sources(self, weight: Value) -> list[State]:
        """The parameters that `weight` is computed from."""
        found, pending = {weight: None}, [weight]
        while pending:
            producer = pending.pop().producer
            fresh = dict.fromkeys(value for value in (producer.operands if producer else ()) if value not in found)
            found |= fresh
            pending += fresh
        return [self.parameters[value] for value in found if value in self.parameters]

    def alike(self, value: Value, first: Placement, second: Placement) -> bool:
        """Whether the two placements give each rank the same elements of `value`."""
        if first == second:
            return True
        ours, theirs = (axis_owners(value.shape, DistAttr(self.program.mesh, {AXIS: p}), AXIS) for p in (first, second))
        return ours == theirs

    def follow(self, known: Mapping[Value, Shard], count: int) -> dict[Value, Shard]:
        """`known`, and the shards of the values that ops can compute from those `count` shards as they lie."""
        shards = dict(known)
        for op in self.program.ops:
            if shards.keys().isdisjoint(op.operands) or (rule := self.rules.rule(op)) is None:
                continue
            laid = [(dims, shards[v]) for dims, v in zip(rule.operands, op.operands, strict=True) if v in shards]
            if split := next(filter(None, (Rule.split_for(dims, shard, count) for dims, shard in laid)), None):
                given = zip(op.results, rule.placements(split)[1], strict=True)
                shards |= {value: placement for value, placement in given if isinstance(placement, Shard)}
        return shards

    def annotated(self, builder: Builder, value: Value, shard: Shard) -> Value:
        """`value`, split as `shard` along the axis."""
        return builder.annotate(value, builder.mesh or self.program.mesh, {AXIS: shard})


def asked_of(op: Op | None) -> Placement | None:
    """The placement along the axis that `op` fixes, if it is such an annotation."""
    placement: Placement | None = op["placements"].get(AXIS) if op and op.kind == "annotate" else None
    return placement


def before_reshapes(value: Value) -> Value:
    """The value that `value` is a reshape of, as far back as the last dim stays the same."""
    while (op := value.producer) and op.kind == "aten.reshape" and op["self"].shape[-1:] == value.shape[-1:]:
        value = op["self"]
    return value

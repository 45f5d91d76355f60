"""The forward pass: choosing how each weight is split. Completion derives the rest."""

from __future__ import annotations

from dataclasses import dataclass, field

from meshpass.plugin import Builder, Context, Op, PrePass, Program, Shard, Split, StrategyError, Value
from meshpass_mpu.fused import unbind_equal_slices
from meshpass_mpu.graph import AXIS, ROUTED, Graph, Projection, asked_of
from meshpass_mpu.regions import NotSplittableError, Region, region_ending_at
from meshpass_mpu.report import any_layer, describe_whole
from meshpass_mpu.sequence import split_sequence
from meshpass_mpu.vocabulary import split_embedding
from meshpass_mpu.weights import Weights

_HEAD_WIDENING = 4
"""A last projection that widens its input more than this is a head even if it could be a row."""


@dataclass(frozen=True)
class SplitModel(PrePass):
    """Attention by heads, MLPs by hidden features, embeddings and heads by vocabulary.

    Attributes:
        reasons: filled with why each parameter, by name, was not split.
        logits: filled with the results of the split heads.
    """

    name = "mpu"
    symbolic_sizes = True
    before = ("weights split",)

    include: tuple[str, ...]
    exclude: tuple[str, ...]
    sequence_parallel: bool
    reasons: dict[str, str] = field(default_factory=dict)
    logits: dict[Value, Shard] = field(default_factory=dict)

    def apply(self, program: Program, context: Context) -> None:
        if AXIS not in program.mesh.dim_names:
            raise StrategyError(
                f"mpu is on, but the mesh {program.mesh} has no axis {AXIS!r}.\n"
                f"  Give one, as in mesh: {{dp: -1, {AXIS}: 2}}, or turn mpu off."
            )
        unbind_equal_slices(program)
        graph = Graph(program, context.rules)
        splitter = _Splitter(graph, Weights(graph, self.include, self.exclude), context, self.reasons)
        if graph.ranks == 1:
            return
        splitter.split_regions()
        self.logits.update(splitter.split_heads())
        splitter.explain_the_rest()
        splitter.split_embeddings()
        if self.sequence_parallel:
            split_sequence(graph, splitter.columns, splitter.partial_sums, context)
        self._require_a_split(graph)

    def _require_a_split(self, graph: Graph) -> None:
        stored = [state.value.dist for state in graph.program.states.values() if state.value.dist]
        if any(AXIS in dist.order or dist.mesh != graph.program.mesh for dist in stored):
            return
        if not any(asked_of(op) or op.mesh for op in graph.program.ops):
            lines = describe_whole(list(graph.parameters.values()), self.reasons)[:5]
            raise StrategyError(
                "\n  ".join(
                    ["mpu finds nothing to split.", *lines, f"Annotate the model, or remove the axis {AXIS!r}."]
                )
            )


class _Splitter:
    """The steps of the pass, on one program.

    Attributes:
        columns: the projections that are split by output feature, and so need their input whole.
        partial_sums: the results of the rows and of the split embeddings.
    """

    def __init__(self, graph: Graph, weights: Weights, context: Context, reasons: dict[str, str]) -> None:
        self._graph, self._weights, self._context, self._reasons = graph, weights, context, reasons
        self._taken: set[Op] = set()
        self._not_a_row: dict[Projection, NotSplittableError] = {}
        self.columns: list[Projection] = []
        self.partial_sums: list[Value] = []

    def _open(self) -> list[Projection]:
        return [one for op, one in self._graph.projections.items() if op not in self._taken]

    def split_regions(self) -> None:
        """Widest first, so that an MLP's hidden features win over the residual stream and a low-rank adapter's."""
        for row in sorted(self._open(), key=lambda one: -_width(one.input_factors)):
            is_head = _width(row.output_factors) > _HEAD_WIDENING * _width(row.input_factors)
            if row.op in self._taken or (is_head and self._graph.is_last(row)):
                continue
            try:
                self._adopt(region_ending_at(self._graph, row, self._taken))
            except NotSplittableError as error:
                self._not_a_row[row] = error

    def _adopt(self, region: Region) -> None:
        if not self._split_together(region.projections):
            return
        # An expert has a row for each choice of a token, and no sequence to split.
        self.columns += [column for column in region.columns if column.op.kind != ROUTED]
        self.partial_sums += [row.op.result for row in region.rows if row.op.kind != ROUTED]
        for value, shard in region.sliced.items():
            assert value.producer is not None
            value.replace_uses(self._graph.annotated(Builder(self._graph.program).after(value.producer), value, shard))
        for fused in region.gathered:
            self._context.note(any_layer(f"mpu gathers the output of {fused.op}, whose parts differ in size"))
        for shared in self._projections_before(region.shared):
            self._explain(shared.weight, "all ranks need its output, as with fewer key/value heads than ranks")

    def _split_together(self, splits: dict[Projection, Split]) -> bool:
        """Split all of these or, if the user has ruled out one, none. Either way they are settled."""
        placements = {one: one.weight_placement(split) for one, split in splits.items()}
        self._taken.update(one.op for one in splits)
        objections = {one: self._weights.objection(one.weight, placement) for one, placement in placements.items()}
        if objection := next(filter(None, objections.values()), None):
            for one in splits:
                self._explain(one.weight, objections[one] or objection)
            return False
        for one, placement in placements.items():
            if isinstance(placement, Shard):
                self._explain(one.weight, "it is split for use, but the ops that prepare it need it whole")
                self._weights.split(one.op, one.weight_position, placement)
        return True

    def _projections_before(self, values: list[Value]) -> list[Projection]:
        found, seen, pending = [], set(values), list(values)
        while pending:
            op = pending.pop().producer
            if op in self._graph.projections:
                found += [self._graph.projections[op]] * (op not in self._taken)
            elif op is not None:
                pending += [value for value in op.operands if value in self._graph.hidden and value not in seen]
                seen.update(op.operands)
        return found

    def split_heads(self) -> dict[Value, Shard]:
        """Split the last projections by output feature, whatever loss follows, and return their results."""
        logits = {}
        for head in filter(self._graph.is_last, self._open()):
            sizes = head.output_factors
            if _width(sizes) < self._graph.ranks:
                self._explain(head.weight, "it has fewer outputs than there are ranks")
            elif self._split_together({head: (split := Split(max(sizes, key=sizes.__getitem__)))}):
                self.columns.append(head)
                if isinstance(shard := head.rule.placements(split)[1][0], Shard):
                    logits[head.op.result] = shard
        return logits

    def explain_the_rest(self) -> None:
        """Say of each projection that is left what stops it from being a column, and from being a row."""
        for one in self._open():
            causes = [f"before it, {self._not_a_row[one]}"] if one in self._not_a_row else []
            try:
                for factor in one.output_factors:
                    Region(self._graph, self._taken).grow(one, Split(factor))
            except NotSplittableError as error:
                causes.append(f"after it, {error}")
            self._explain(one.weight, self._weights.objection(one.weight) or "; ".join(causes))

    def split_embeddings(self) -> None:
        """Split by row each table that the batch's own ids look up."""
        graph = self._graph
        from_data = graph.program.downstream([e.value for e in graph.program.inputs if e.position is not None])
        for op in graph.program.find("aten.embedding"):
            table = op["weight"]
            if table in graph.from_batch or table not in graph.from_parameters:
                continue
            if op["indices"] not in from_data:
                self._explain(table, "it is looked up by position, not by ids from the batch")
            elif op["scale_grad_by_freq"]:
                self._explain(table, "it scales gradients by frequency")
            elif table.shape[0] < graph.ranks:
                self._explain(table, "it has fewer rows than there are ranks")
            elif objection := self._weights.objection(table, Shard(0)):
                self._explain(table, objection)
            else:
                self._weights.split(op, 0, Shard(0))
                self.partial_sums.append(split_embedding(graph, op))

    def _explain(self, weight: Value, reason: str) -> None:
        for state in self._graph.sources(weight):
            self._reasons.setdefault(state.name, reason)


def _width(factors: dict[str, int]) -> int:
    return max(factors.values(), default=1)

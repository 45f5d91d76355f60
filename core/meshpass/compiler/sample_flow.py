"""How the samples of a batch flow through a forward program, were it split into micro-batches."""

from __future__ import annotations

from collections.abc import Sequence

from meshpass.ir import Op, Program, Value
from meshpass.layout import Partial, Placement, Replicate, Shard
from meshpass.ops import Choice, PassPartial, Rule, RuleTable, Split


class SampleFlow:
    """Micro-batches are one more axis that the batch is split over, in time.

    Attributes:
        placement: how each value lies along that axis. A late value has none.
        choice: what each op that is not late does along it.
        early: the values that need no parameter, and so can be computed for the whole batch at once.
        late: the ops that need the totals of all micro-batches, and so can only follow them.
    """

    def __init__(self, program: Program, rules: RuleTable, size: int, per_sample: Sequence[bool]) -> None:
        self.program, self.rules, self.size = program, rules, size
        samples = [entry.value for entry, rows in zip(program.inputs, per_sample, strict=True) if rows]
        weighted = program.downstream([s.value for s in program.states.values() if s.kind == "parameter"])
        self.placement: dict[Value, Placement] = {entry.value: Replicate() for entry in program.inputs}
        self.placement |= {state.value: Replicate() for state in program.states.values()}
        self.placement |= dict.fromkeys(samples, Shard(0))
        self.from_samples = program.downstream(samples)
        self.early = set(self.placement) - weighted
        self.choice: dict[Op, Choice] = {}
        self.late: dict[Op, None] = {}
        for op in program.ops:
            if op.results:
                self.early.update(value for value in op.results if value not in weighted)
                self._visit(op)

    def mixing_op(self) -> Op | None:
        """The first op that stops the loss, or a prediction, from being made a micro-batch at a time."""
        outputs = self.program.outputs
        results = [outputs["loss"]] if "loss" in outputs else list(outputs.values())
        return next((op for op in self.program.upstream(results) if op in self.late), None)

    def _visit(self, op: Op) -> None:
        if not all(value in self.placement for value in op.operands):
            self.late[op] = None
            return
        rule = self.rules.rule(op)
        # An early value can be had in any form, so only the others bind the choice.
        bound = [i for i, v in enumerate(op.operands) if v not in self.early and self.placement[v] != Replicate()]
        choice = self._choose(op, rule, bound) if rule else None
        if rule is None or choice is None:
            if bound:
                self.late[op] = None
                return
            given: Sequence[Placement] = [Replicate()] * len(op.results)
        else:
            given = rule.placements(choice)[1]
        self.choice[op] = choice
        self.placement.update(zip(op.results, given, strict=True))

    def _choose(self, op: Op, rule: Rule, bound: list[int]) -> Choice:
        has = [self.placement[value] for value in op.operands]
        choices: list[Choice] = [self.split_for(rule.operands[i], has[i]) for i in bound or range(len(has))]
        if bound and not op.is_random:
            choices += [PassPartial(group) for group in rule.linear]
            choices += [PassPartial(frozenset({0}))] * adds_number(op)
        for choice in filter(None, choices):
            taken, given = rule.placements(choice)
            is_total = any(isinstance(placement, Partial) for placement in given)
            if is_total and (op.results[0] in self.early or (isinstance(choice, Split) and rule.reduction != "sum")):
                continue
            # A whole term joins a sum in shares, which integers cannot be cut into.
            shared = [v for v, old, new in zip(op.operands, has, taken, strict=True) if new == Partial() != old]
            if all(taken[i] == has[i] for i in bound) and all(value.is_differentiable for value in shared):
                return choice
        return None

    def split_for(self, dims: Sequence[Sequence[tuple[str | None, int]]], placement: object) -> Split | None:
        """The split that follows the samples into a tensor with `dims`, if `placement` has them."""
        return Rule.split_for(dims, placement, self.size) if isinstance(placement, Shard) else None  # type: ignore[arg-type]


def adds_number(op: Op) -> bool:
    """Whether `op` adds a Python number, of which each micro-batch can add its share."""
    return op.record.adds and len(op.operands) == 1 and op.result.is_differentiable

"""Turning the program of a whole batch into phases around a loop over micro-batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch

from meshpass.capture.paths import CHECK
from meshpass.compiler.sample_flow import SampleFlow, adds_number
from meshpass.errors import CompileError
from meshpass.ir import Builder, Cloner, Input, Op, Phase, Program, Value
from meshpass.layout import Partial, Placement, Replicate, Shape, Shard
from meshpass.ops import Choice, PassPartial

aten = torch.ops.aten
JOINS_ROWS = "micro_batches.joins_rows"

Form = Shard | Partial | Phase
"""A value as one micro-batch's shard, as one micro-batch's term of it, or whole in some phase."""


def as_one_micro_batch(program: Program) -> None:
    """Set the phases of a program that runs on its whole batch at once. One that pauses reports before it does."""
    for entry in program.inputs:
        entry.phase = Phase.BEFORE
    # Totals of the batch alone go first, so that their reduction is over by the time the loss needs it.
    not_early = program.downstream(
        [state.value for state in program.states.values()]
        + [v for op in program.ops if op.is_random for v in op.results]
    )
    totals = [op.result for op in program.find("aten.sum") if op.result.numel == 1 and op.result not in not_early]
    for op in program.upstream(totals):
        op.phase = Phase.BEFORE
    pauses = bool(program.find("give"))
    for op in program.find("output"):
        if op["name"] == "loss" or not pauses:
            _report(op, Builder(program).before(op), op["value"])


def check_early(program: Program) -> None:
    """Decide the branches that follow from the batch alone first, so that a step on a wrong path ends there."""
    varying = [entry.value for entry in program.inputs if entry.phase is Phase.MICRO]
    varying += [state.value for state in program.states.values() if state.kind != "constant"]
    checks = [op for op in program.find("output") if op["name"].startswith(CHECK)]
    late = program.downstream(varying + [v for op in program.ops if op.is_random for v in op.results]) if checks else ()
    for output in (op for op in checks if op["value"] not in late):
        if (total := output["value"].producer) is not None and total.kind == "accumulate":
            output.set_args(value=total["value"])
            program.erase(total)
        for op in (*program.upstream([output["value"]]), output):
            op.phase = Phase.BEFORE


def as_averaged(program: Program, size: int, total: int, weight: float, whole_outputs: Mapping[str, Value]) -> None:
    """Make the program of one micro-batch of `size` samples contribute its share of an average."""
    rows = _Rows(program, size, total)
    for op in program.ops:
        if op.is_random:
            op.tags["random.per_micro"] = True
    for op in program.find("output"):
        builder, value, whole = Builder(program).before(op), op["value"], whole_outputs.get(op["name"])
        if op["name"].startswith(CHECK):
            _report(op, builder, value)
        elif op["name"].startswith("(kept") and not op["name"].startswith("(kept number"):
            _keep_if_constant(program, op, whole)
        elif whole is not None and whole.shape == value.shape:
            _report(op, builder, builder.call(aten.mul.Tensor, value, weight))
        elif whole is not None and whole.shape == (total, *value.shape[1:]) and value.shape[0] == size:
            _report(op, builder, rows.spread(builder, value, Shard(0), whole.shape))
        else:
            raise CompileError(
                f"The shape of the fetched {op['name']!r} depends on the micro-batch, other than by a row a sample.\n"
                "  Reduce it before fetching it."
            )


def _keep_if_constant(program: Program, output: Op, whole: Value | None) -> None:
    """A tensor that forward assigns has no average. A cache that every micro-batch would fill alike needs none."""
    value = output["value"]
    varying = [entry.value for entry in program.inputs] + [v for op in program.ops if op.is_random for v in op.results]
    if whole is None or whole.shape != value.shape or value in program.downstream(varying):
        program.erase(output)
        return
    builder, copies = Builder(program).before(output, phase=Phase.AFTER), dict[Value, Value]()
    for op in program.upstream([value]):
        twin = builder.like(op, phase=Phase.AFTER).clone(op, [copies.get(operand, operand) for operand in op.operands])
        copies.update(zip(op.results, twin.results, strict=True))
    output.set_args(value=copies.get(value, value))
    output.phase = Phase.AFTER


def _report(output: Op, builder: Builder, term: Value) -> None:
    output.set_args(value=builder.accumulate(term, output["name"]))
    output.phase = Phase.AFTER


class _Rows:
    """Moves between a full value and one micro-batch's shard, by the numbers of its samples."""

    def __init__(self, program: Program, size: int, total: int) -> None:
        self._size, self._total = size, total
        self._numbers = Value("rows", (size,), torch.int64)
        program.inputs.append(Input(self._numbers, None))

    def piece_shape(self, shape: Shape, shard: Shard) -> Shape:
        return (*shape[: shard.dim], shape[shard.dim] // self._total * self._size, *shape[shard.dim + 1 :])

    @staticmethod
    def _factored(shape: Shape, shard: Shard, count: int) -> Shape:
        return (*shape[: shard.dim], shard.outer, count, shard.inner, *shape[shard.dim + 1 :])

    def select(self, builder: Builder, whole: Value, shard: Shard) -> Value:
        factored = builder.reshape(whole, self._factored(whole.shape, shard, self._total))
        local = builder.call(aten.index_select.default, factored, shard.dim + 1, self._numbers)
        return builder.reshape(local, self.piece_shape(whole.shape, shard))

    def spread(self, builder: Builder, piece: Value, shard: Shard, shape: Shape) -> Value:
        """The shard in its place among zeros, so that the shards add up to the whole."""
        zeros = builder.full(self._factored(shape, shard, self._total), 0, piece.tensor_dtype)
        factored = builder.reshape(piece, self._factored(shape, shard, self._size))
        placed = builder.call_op(aten.index_copy.default, zeros, shard.dim + 1, self._numbers, factored)
        placed.tags[JOINS_ROWS] = True
        return builder.reshape(placed.result, shape)


class ExactSplit:
    """Builds programs whose micro-batches add up to exactly the whole batch's step.

    One walk back from the outputs finds the forms in which each value is wanted. One walk forward
    then copies each op once for each form that it must give.
    """

    def __init__(self, flow: SampleFlow) -> None:
        self._flow = flow
        self._wanted: dict[Value, dict[Form, None]] = defaultdict(dict)
        self._source: dict[tuple[Value, Form], Form] = {}
        self._copies: dict[Op, dict[tuple[Choice, Phase], None]] = defaultdict(dict)
        for op in reversed(flow.program.ops):
            for value in op.results:
                self._plan(value, op)
            if not op.results or (op.record.has_effect and not self._copies[op]):
                self._copies[op][None, Phase.AFTER] = None
            for choice, phase in self._copies[op]:
                for value, form in zip(op.operands, self._forms(op, choice, phase)[0], strict=True):
                    self._wanted[value][form] = None
        for entry in flow.program.inputs:
            for form in self._wanted[entry.value]:
                natural = form == flow.placement[entry.value]
                self._source[entry.value, form] = form if natural else Phase.BEFORE

    def _forms(self, op: Op, choice: Choice, phase: Phase) -> tuple[list[Form], list[Form]]:
        if op.kind == "output" and op["name"] == "loss":
            return [Partial()], []
        rule = self._flow.rules.rule(op)
        if rule is None or choice is None:
            return [phase] * len(op.operands), [phase] * len(op.results)

        def forms(placements: list[Placement]) -> list[Form]:
            return [phase if isinstance(placement, Replicate) else placement for placement in placements]

        taken, given = rule.placements(choice)
        return forms(taken), forms(given)

    def _plan(self, value: Value, op: Op) -> None:
        flow, natural = self._flow, self._flow.placement.get(value)
        rule, free = flow.rules.rule(op), value in flow.early or natural == Replicate()
        # A random op must draw once: if it is wanted in several forms, they all come from the whole.
        draws_once = op.is_random and len({form for result in op.results for form in self._wanted[result]}) > 1
        for form in self._wanted[value]:
            choice: Choice = None
            phase = form if isinstance(form, Phase) else Phase.MICRO
            if natural is None:
                phase = Phase.AFTER
            elif not free:
                choice, phase = flow.choice[op], Phase.MICRO
            elif rule and not draws_once and (split := flow.split_for(rule.results[op.results.index(value)], form)):
                choice = None if rule.is_reduced(split.factor) else split
            if choice is None and value in flow.early and (value in flow.from_samples or op.is_random):
                phase = Phase.BEFORE
            self._copies[op][choice, phase] = None
            self._source[value, form] = self._forms(op, choice, phase)[1][op.results.index(value)]

    def build(self, size: int) -> Program:
        """The program for micro-batches of `size` samples."""
        source, total = self._flow.program, self._flow.size
        program = Program(source.mesh)
        cloner, rows = Cloner(source, program), _Rows(program, size, total)
        states = {state.value: cloner.state(state) for state in source.states.values()}
        made: dict[tuple[Value, Form], Value] = {}
        for entry in source.inputs:
            for form in dict.fromkeys(self._source[entry.value, form] for form in self._wanted[entry.value]):
                if isinstance(form, Shard):
                    made[entry.value, form] = cloner.input(entry, rows.piece_shape(entry.value.shape, form))
                else:
                    made[entry.value, form] = cloner.input(entry, phase=Phase.BEFORE)

        def get(builder: Builder, value: Value, form: Form) -> Value:
            if (value, form) not in made:
                have = Phase.BEFORE if value in states else self._source[value, form]
                result = states[value] if value in states else made[value, have]
                if isinstance(form, Shard):
                    result = rows.select(builder, result, form)
                elif isinstance(form, Partial):
                    result = builder.call(aten.mul.Tensor, result, size / total)
                elif not isinstance(have, Phase):
                    term = rows.spread(builder, result, have, value.shape) if isinstance(have, Shard) else result
                    result = builder.accumulate(term, f"total:{value.name}")
                made[value, form] = result
            return made[value, form]

        for op in source.ops:
            for choice, phase in self._copies[op]:
                taken, given = self._forms(op, choice, phase)
                builder = Builder(program).like(op, phase=Phase.MICRO)
                operands = [get(builder, value, form) for value, form in zip(op.operands, taken, strict=True)]
                if op.kind == "output" and op["name"] == "loss":
                    operands = [builder.accumulate(operands[0], "loss")]
                shapes = [
                    rows.piece_shape(value.shape, form) if isinstance(form, Shard) else value.shape
                    for value, form in zip(op.results, given, strict=True)
                ]
                twin = builder.like(op, phase=phase).clone(op, operands, shapes)
                if isinstance(choice, PassPartial) and adds_number(op):
                    number = "other" if isinstance(op["self"], Value) else "self"
                    twin.set_args(**{number: op[number] * size / total})
                if choice is not None and op.is_random:
                    twin.tags["random.per_micro"] = True
                made.update(zip(zip(op.results, given, strict=True), twin.results, strict=True))
        return program

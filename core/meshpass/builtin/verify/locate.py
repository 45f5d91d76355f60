"""Finding the first op whose values are wrong, from trials that probed every op."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch

from meshpass.builtin.verify.compare import TOLERANCES, Comparison
from meshpass.builtin.verify.probes import Reading, distance, magnitude, name_of
from meshpass.builtin.verify.trial import Trial
from meshpass.plugin import Op, Program, SymbolicSize, Value
from meshpass.plugin.tools import run_on

Readings = Mapping[int | None, Reading]
"""A value in each micro-batch, or under None outside them."""


@dataclass(frozen=True)
class Finding:
    """An op, and what is wrong with it. With `by_rule`, it does not compute its own result when it is split."""

    op: Op
    cause: str
    by_rule: bool = False
    user_site: str = ""


class _Probed:
    """One step of a trial, by op."""

    def __init__(self, trial: Trial, step: int) -> None:
        self.programs, self._readings = trial.programs, trial.steps[min(step, len(trial.steps) - 1)].readings
        self._numbers = {op: number for number, program in enumerate(self.programs) for op in program.ops}
        self.ops = {self.identity(op): op for op in self._numbers}

    def identity(self, op: Op) -> Hashable:
        """The same for the same op of a program compiled with a pass more, which may shift backward's names."""
        if op.kind == "backward":
            return self.identity(op["residuals"].producer), op["wrt"]
        return self._numbers[op], op.kind, name_of(op) if op.kind != "update" else "", op.origin

    def operand(self, op: Op, position: int) -> Readings:
        """As the op took it."""
        if op.kind != "update":
            return self._readings.get((self._numbers[op], name_of(op), ("in", position)), {})
        count = len(op["names"])
        taken = ("gradient", op["names"][position - count]) if count <= position < 2 * count else None
        return self._readings.get((self._numbers[op], "update", taken), {})

    def scale(self, update: Op) -> Readings:
        """What the update multiplies the gradients by."""
        return self._readings.get((self._numbers[update], "update", "scale"), {None: Reading(torch.ones(()))})

    def result(self, value: Value) -> Readings:
        """As the op gave it."""
        op = value.producer
        if op is None or value not in op.results:
            return {}
        if op.kind != "accumulate":
            return self._readings.get((self._numbers[op], name_of(op), ("out", op.results.index(value))), {})
        sums = [one for program in self.programs for one in program.find("accumulate") if one["key"] == op["key"]]
        terms = [reading.tensor for one in sums for reading in self.operand(one, 0).values()]
        return {None: Reading(torch.stack(terms).sum(0))} if terms else {}


def locate(bad: Trial, good: Trial | None, mismatch: Comparison) -> Finding | None:
    """The first op on the way to `mismatch` that errs, or that differs from the `good` trial with a pass less."""
    ours, theirs = _Probed(bad, mismatch.step), None if good is None else _Probed(good, mismatch.step)
    share = TOLERANCES[bad.precision][0]
    for program in bad.programs:
        for op in _leading_to(program, mismatch):
            finding = _changed_on_the_way(ours, op, share) or _split_wrongly(ours, op, share)
            if finding is None and theirs is not None:
                finding = _changed_by_pass(ours, theirs, op, share)
            if finding is not None:
                return finding
    return None


def _leading_to(program: Program, mismatch: Comparison) -> list[Op]:
    if mismatch.kind == "loss":
        return program.upstream([program.outputs["loss"]])
    writes = [op for op in program.find("write_state") if program.states[op["state"].name].source == mismatch.name]
    if mismatch.kind == "buffer":
        return program.upstream([op["value"] for op in writes])
    (update,) = program.find("update")
    gradients = dict(zip(update["names"], update["gradients"], strict=True))
    # Through clipping, any gradient can spoil this one, but its own ops are the first suspects.
    own = program.upstream([gradients[mismatch.name]]) if mismatch.name in gradients else []
    return list(dict.fromkeys([*own, *program.upstream(list(update.results))]))


def _differ(first: Readings, second: Readings, share: float) -> bool:
    pairs = [(one, second.get(micro) or second.get(None)) for micro, one in first.items()]
    return any(
        max(distance(one.tensor, other.tensor), one.spread) > share * magnitude(other.tensor)
        for one, other in pairs
        if other is not None and one.tensor.shape == other.tensor.shape
    )


def _source(value: Value) -> Value:
    while value.producer is not None and value.producer.kind in ("reshard", "widen"):
        value = value.producer["value"]
    return value


def _changed_on_the_way(ours: _Probed, op: Op, share: float) -> Finding | None:
    for position, value in enumerate(op.operands):
        source = _source(value)
        if source.producer is not None and _differ(ours.operand(op, position), ours.result(source), share):
            cause = f"its result, which lies as {source.dist}, has changed when {op} takes it as {value.dist}"
            return Finding(source.producer, cause)
    return None


def _split_wrongly(ours: _Probed, op: Op, share: float) -> Finding | None:
    """Run the op on its full operands, and compare with the ranks' shards."""
    if any(isinstance(size, SymbolicSize) for value in (*op.operands, *op.results) for size in value.shape):
        return None  # Its readings are padded.
    operands = [ours.operand(op, position) for position in range(len(op.operands))]
    for micro in ours.result(op.results[0]) if op.results and all(operands) else ():
        given = [readings[micro].tensor for readings in operands]
        if op.kind in ("alias", "annotate"):
            expected = given
        elif op.target is not None and not op.is_random:
            expected = _run_for_each_rank(op, given, op.results[0].layout.per_rank_axes)
        else:
            return None
        for value, whole in zip(op.results, expected, strict=True):
            found = ours.result(value)
            if micro in found and _differ({micro: found[micro]}, {micro: Reading(whole)}, share):
                layouts = f"taking {', '.join(map(str, op.layout.operands))} and giving {value.dist}"
                return Finding(op, f"{layouts}, it does not give what it would on whole tensors", by_rule=True)
    return None


def _run_for_each_rank(op: Op, given: list[torch.Tensor], axes: tuple[str, ...]) -> list[torch.Tensor]:
    if not axes:
        return run_on(op, given)
    has_axis = [axes[0] in dist.per_rank_axes for dist in op.layout.operands]
    rows = [
        _run_for_each_rank(op, [t[index] if has else t for t, has in zip(given, has_axis, strict=True)], axes[1:])
        for index in range(op.layout.mesh.size(axes[0]))
    ]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def _changed_by_pass(ours: _Probed, theirs: _Probed, op: Op, share: float) -> Finding | None:
    twin = theirs.ops.get(ours.identity(op))
    if twin is None:
        return None
    if op.kind == "update" and _differ(ours.scale(op), theirs.scale(twin), share):
        return Finding(op, "it multiplies the gradients by another factor than before the pass")
    results = zip(op.results, twin.results, strict=False)
    changed = [
        position
        for position in range(len(op.operands) if len(op.operands) == len(twin.operands) else 0)
        if _differ(ours.operand(op, position), theirs.operand(twin, position), share)
    ]
    for position in changed:
        source = _source(op.operands[position]).producer
        if source is not None and ours.identity(source) not in theirs.ops:
            return Finding(source, f"it is new, and gives {op} another operand than before the pass", user_site=op.site)
    if changed or any(_differ(ours.result(new), theirs.result(old), share) for new, old in results):
        return Finding(op, f"its {'operands differ' if changed else 'result differs'} from before the pass")
    return None

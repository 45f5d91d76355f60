"""Choosing the linears. It looks at the model as it was captured, so no other part of the strategy has a say."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate

from meshpass.plugin import Context, Op, PrePass, Program, StrategyError, Value, suggest
from meshpass_float8.kernel import ALIGNMENT
from meshpass_float8.linears import CHOSEN, Linear

_HAS_CHECKED = "float8.has_checked_globs"


@dataclass(frozen=True)
class ChooseLinears(PrePass):
    """Tags the linears that are to run in float8, and lists the others in the plan."""

    name = "float8.choose"
    symbolic_sizes = True
    when = "capture"

    include: Sequence[str] | None
    exclude: Sequence[str]

    def apply(self, program: Program, context: Context) -> None:
        linears, uses = _linears(program), _Uses(program)
        self._check_globs(program, context, linears.values())
        passed_over: dict[str, list[str]] = defaultdict(list)
        for op, name in linears.items():
            if reason := self._objection(op, name, uses):
                passed_over[reason].append(name)
            else:
                op.tags = {**op.tags, CHOSEN: name}
        for reason, names in passed_over.items():
            context.note(f"float8 passes over {listed(names)}: {reason}")

    def _objection(self, op: Op, name: str, uses: _Uses) -> str | None:
        if _matches(name, self.exclude):
            return "excluded"
        if self.include is not None and not _matches(name, self.include):
            return "not included"
        shape = _weight(op).shape
        if any(not isinstance(size, int) or not size or size % ALIGNMENT for size in shape):
            return f"the kernel takes multiples of {ALIGNMENT}, and the weight is {shape[0]} x {shape[1]}"
        if self.include is not None:
            return None
        if op.tags.get("autocast.enabled") is False:
            return "the model turns autocast off there"
        if op.result not in uses.multiplied:
            return "a head runs in float8 only if `include` names it"
        return "a router runs in float8 only if `include` names it" if op.result in uses.ranked else None

    def _check_globs(self, program: Program, context: Context, names: Iterable[str]) -> None:
        """Only in the first program that trains, since evaluation and other branches leave modules out."""
        trains = any(state.trainable for state in program.states.values())
        if not trains or context.has_branches or context.decisions.get(_HAS_CHECKED):
            return
        known = list(dict.fromkeys(outer for name in names for outer in _lineage(name)))
        for key, globs in (("include", self.include or ()), ("exclude", self.exclude)):
            for glob in globs:
                if not any(fnmatchcase(path, glob) for path in known):
                    raise StrategyError(f"float8.{key}: {glob!r} matches no linear layer.\n  {suggest(glob, known)}")
        context.decisions[_HAS_CHECKED] = True


class _Uses:
    """The values that reach another matrix product, and those that reach a choice, such as `topk`, before any."""

    def __init__(self, program: Program) -> None:
        self.multiplied: set[Value] = set()
        self.ranked: set[Value] = set()
        for op in reversed(program.ops):
            multiplies = op.record.flops is not None or (op.kind == "island" and len(op.operands) > 1)
            if multiplies or not self.multiplied.isdisjoint(op.results):
                self.multiplied.update(op.operands)
            chooses = op.record.gives_positions and any(v.users and not v.is_differentiable for v in op.results)
            if not multiplies and (chooses or not self.ranked.isdisjoint(op.results)):
                self.ranked.update(op.operands)


def _linears(program: Program) -> dict[Op, str]:
    """The products with a matrix that follows from parameters and not from the batch, each with its name."""
    weights = program.downstream([state.value for state in program.states.values() if state.kind == "parameter"])
    weights -= program.downstream([entry.value for entry in program.inputs])
    return {op: _name(op) for op in program.ops if Linear.of(op) and _weight(op) in weights}


def _weight(op: Op) -> Value:
    linear = Linear.of(op)
    assert linear is not None
    return op.operands[linear.weight]


def _name(op: Op) -> str:
    """The path of its module. A product in the model's own `forward` goes by that of its weight."""
    source = _weight(op)
    while source.producer is not None and source.producer.operands:
        source = source.producer.operands[0]
    return op.origin.module or source.name


def _lineage(path: str) -> list[str]:
    return list(accumulate(path.split("."), "{}.{}".format))


def _matches(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(path, glob) for path in _lineage(name) for glob in globs)


def listed(names: Iterable[str]) -> str:
    """For the plan. Names that differ only in a layer's number are given once, as in `blocks.*.up`."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        alike[re.sub(r"(?<=\.)\d+(?=\.)", "*", name)].append(name)
    return ", ".join(f"{len(group)} of {glob}" if len(group) > 1 else group[0] for glob, group in alike.items())

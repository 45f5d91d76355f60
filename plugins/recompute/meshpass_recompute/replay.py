"""Making the backward ops of each region read recomputed values, so that the forward ones can be freed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from meshpass.plugin import Builder, Context, Op, Phase, PrePass, Program, Role, RuleTable, Value
from meshpass_recompute.regions import REGION


@dataclass(frozen=True)
class Recompute(PrePass):
    """Copies forward ops into backward, each just before the first backward op that needs it."""

    name = "recompute"
    symbolic_sizes = True
    when = "step"
    after = ("update formed",)
    before = ("activations chosen",)

    selective: bool

    def apply(self, program: Program, context: Context) -> None:
        backward_ops = program.find("backward")
        if not backward_ops:
            return
        regions = _regions(program)
        kept = _costly_ops(program) if self.selective else set()
        replays = [_Replay(program, [op for op in ops if op not in kept], context.rules) for ops in regions]
        replay_of = {op: replay for ops, replay in zip(regions, replays, strict=True) for op in ops}
        for op in backward_ops:
            if replay := replay_of.get(op["residuals"].producer):
                replay.serve(op)
        copies = [len(replay.copies) for replay in replays if replay.copies]
        context.note(f"recompute: {sum(copies)} ops in {len(copies)} regions run again in backward")


def _regions(program: Program) -> list[list[Op]]:
    """The ops of each region that may run again. One that spans stages or meshes is a region on each."""
    written = {op["state"] for op in program.find("write_state") if op.phase is Phase.MICRO}
    regions: dict[Hashable, list[Op]] = defaultdict(list)
    for op in program.ops:
        if REGION in op.tags and op.role is Role.FORWARD and op.phase is Phase.MICRO and op.results:
            is_transfer = any(value.layout.mesh != op.layout.mesh for value in op.operands if value.producer)
            # By the time of backward, a buffer holds its next contents.
            if (
                op.kind != "accumulate"
                and not op.record.has_effect
                and not is_transfer
                and written.isdisjoint(op.operands)
            ):
                regions[op.tags[REGION], op.stage, op.layout.mesh].append(op)
    return list(regions.values())


def _costly_ops(program: Program) -> set[Op]:
    """Matrix products, and the reductions that finish them."""
    reductions = {op for op in program.find("reshard") if op["value"].layout.partial_axes}
    return {*(op for op in program.ops if op.record.flops), *reductions}


class _Replay:
    """The copies of one region's ops. Their tags are the originals', so a random op draws the same numbers."""

    def __init__(self, program: Program, ops: list[Op], rules: RuleTable) -> None:
        self._program, self._rules = program, rules
        self._position = {op: index for index, op in enumerate(ops)}
        self._again: dict[Value, Value] = {}
        self.copies: set[Op] = set()

    def serve(self, backward: Op) -> None:
        """Recompute what `backward` reads of the region, and have it read that."""
        needed = [value for value in (*backward["operands"], *backward["results"]) if value is not None]
        if needed or not self._is_linear(backward["residuals"].producer):
            needed.append(backward["residuals"])
        for op in self._missing(needed):
            builder = Builder(self._program).before(backward)
            builder = builder.like(op, role=Role.BACKWARD, tags={**op.tags, "recompute.copy": True})
            copy = builder.clone(op, [self._again.get(value, value) for value in op.operands])
            self._again.update(zip(op.defined, copy.defined, strict=True))
            self.copies.add(op)
        backward.set_operands([self._again.get(value, value) for value in backward.operands])

    def _is_linear(self, op: Op) -> bool:
        """Such an op keeps nothing. Copying a block's last add would repeat the matmul and reduction before it."""
        rule = self._rules.rule(op)
        return rule is not None and any(group.issuperset(op.differentiated) for group in rule.linear)

    def _missing(self, values: list[Value]) -> list[Op]:
        """The ops of the region, in order, that `values` come from and that have no copy yet."""
        found: set[Op] = set()
        while values:
            op = values.pop().producer
            if op is not None and op in self._position and op not in self.copies and op not in found:
                found.add(op)
                values.extend(op.operands)
        return sorted(found, key=self._position.__getitem__)

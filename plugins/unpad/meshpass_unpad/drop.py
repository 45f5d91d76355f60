"""The pass: whether dropping rows is worth it, and what the plan says of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from meshpass.plugin import Context, Op, PrePass, Program, SymbolicSize, expected_layouts
from meshpass_unpad.choose import Chooser, Packing
from meshpass_unpad.known import Known
from meshpass_unpad.needs import ATTENTION, Needs
from meshpass_unpad.pack import Packer
from meshpass_unpad.work import Work

_FEWEST_FLOPS = 2e7
"""Of a micro-batch's forward. Below this, finding the live rows costs more than computing all."""
_LEAST_PACKED_SHARE, _LEAST_DEAD_SHARE = 0.1, 0.03


@dataclass(frozen=True)
class DropDeadRows(PrePass):
    """It follows the cut into stages, so that packed rows, whose number only their rank knows, never cross one."""

    name = "unpad"
    symbolic_sizes = True
    after = ("positions split",)
    before = ("rows chosen",)

    balances: bool
    is_asked_for: bool

    def apply(self, program: Program, context: Context) -> None:
        has_tokens = any(len(entry.value.shape) > 1 and not entry.value.is_differentiable for entry in program.inputs)
        if not (self.is_asked_for or has_tokens):
            return
        known = Known(program)
        if (total := sum(map(known.flops_of, program.ops))) < _FEWEST_FLOPS and not self.is_asked_for:
            return
        if context.strategy.cuda_graphs:
            context.note("unpad drops no rows: cuda_graphs replays one number of them")
            return
        needs = Needs(program, context, known)
        packings = Chooser(program, context, known, needs, {}).choose()
        if not self.is_asked_for and sum(map(known.flops_of, packings)) < _LEAST_PACKED_SHARE * total:
            packings = {}
        if packings and not (self.is_asked_for or needs.has_keys or _looks_padded(program, context, known, packings)):
            context.note("unpad drops no rows: nothing shows that batches have padding. If they do, write `unpad: {}`")
            return
        layouts = expected_layouts(program, context.rules) if packings and len(program.mesh.ranks) > 1 else {}
        packings = Chooser(program, context, known, needs, layouts).choose() if layouts else packings
        if packings or needs.has_keys or self.is_asked_for:
            _report(program, context, known, needs, packings)
        if packings:
            work = Work.of(program, known, packings)
            program.sample_work = work if self.balances and work.flops else None
            Packer(program, needs, packings, layouts).rewrite()


def _looks_padded(program: Program, context: Context, known: Known, packings: Mapping[Op, Packing]) -> bool:
    """The batches vary in length, or the one at hand has dead rows."""
    if any(isinstance(size, SymbolicSize) for entry in program.inputs for size in entry.value.shape[1:]):
        return True
    return bool(context.batch) and Work.of(program, known, packings).dead_share(context.batch) >= _LEAST_DEAD_SHARE


def _report(program: Program, context: Context, known: Known, needs: Needs, packings: Mapping[Op, Packing]) -> None:
    if packings:
        total, attentions = sum(map(known.flops_of, program.ops)), program.find(ATTENTION)
        by_keys = sum(known.flops_of(op) for op, one in packings.items() if any(term.is_keys for term in one.own.live))
        others = sum(map(known.flops_of, packings)) - by_keys
        parts = [f"{by_keys / total:.0%} of the arithmetic skips padding"] * bool(by_keys)
        parts += [f"{others / total:.0%} of the arithmetic skips all rows that the loss leaves out"] * bool(others)
        if count := sum(op in packings for op in attentions):
            parts.append(f"{count} of {len(attentions)} attentions run on each sample or document alone")
        context.note(f"unpad: {'; '.join(parts)}")
    left = [op for op in program.ops if op.record.splits_backward and op.record.flops and op not in packings]
    if (stop := needs.last_stop_after(left)) is not None:
        is_code = stop.kind != "aten.detach" and (stop.target is not None or "call" in stop.args)
        context.note(f"unpad keeps all rows ahead of {stop if is_code else 'an output'}, which may use any of them")

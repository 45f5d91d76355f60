"""Master weights, and the dtypes in which gradients are summed and sent."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import torch

from meshpass.plugin import Builder, Context, Op, Phase, PrePass, Program, Value
from meshpass_amp.policy import CASTABLE, HALVES
from meshpass_amp.section import AmpSection


@dataclass(frozen=True)
class RetypeGradients(PrePass):
    """Leaves each gradient as `accumulate -> cast -> reshard -> cast -> update`, without the needless casts."""

    name = "amp.gradients"
    symbolic_sizes = True
    when = "step"
    before = ("gradients formed",)

    options: AmpSection

    def apply(self, program: Program, context: Context) -> None:
        _spell_out_backward_casts(program)
        tails: dict[str, list[Op]] = defaultdict(list)
        for op in program.ops:
            if "gradient.of" in op.tags and (op.kind == "accumulate" or op.phase is Phase.AFTER):
                tails[op.tags["gradient.of"]].append(op)
        sent = torch.float32 if self.options.use_master_grad else self.options.low
        for update in program.find("update"):
            if self.options.level == "o2":
                _add_masters(program, update)
            columns = update["names"], update["parameters"], update["gradients"]
            for name, parameter, gradient in zip(*columns, strict=True):
                if (applied := parameter.dtype) in CASTABLE:
                    tail = tails[name]
                    travelling = sent if any(map(_communicates, tail)) else applied
                    # The sum of one term is that term, so it need not be widened only to be rounded again.
                    summed = travelling if context.strategy.accumulate_steps == 1 else applied
                    _retype_tail(program, tail, gradient, summed, travelling, applied)


def _spell_out_backward_casts(program: Program) -> None:
    """The backward of a cast is a cast. Without residuals, other passes are free to move the forward one."""
    for op in program.find("backward"):
        if op.table.of(op["of"]).is_cast and op.result.dtype in CASTABLE and op["cotangents"][0].dtype in CASTABLE:
            (cotangent,), forward = op["cotangents"], op["residuals"].producer
            if cotangent.dist == op.result.dist:
                op.result.replace_uses(Builder(program).before(op).cast(cotangent, op.result.tensor_dtype))
                program.erase(op)
                forward.residuals, forward.differentiated = None, ()


def _add_masters(program: Program, update: Op) -> None:
    """Update a float32 copy of each half-precision weight, and then round it into the weight."""
    builder, parameters = Builder(program).after(update), list(update["parameters"])
    for position, (name, updated) in enumerate(zip(update["names"], update.results, strict=True)):
        weight = program.states[parameters[position].name]
        if (low := weight.value.dtype) in HALVES:
            master = program.add_state(f"master:{name}", weight.value.dist, copy_of=weight, dtype=torch.float32)
            parameters[position], updated.dtype = master.value, torch.float32
            rounded = builder.cast(updated, low)
            updated.replace_uses(rounded)
            if weight.kind == "parameter":
                builder.write_state(weight, rounded)
            else:  # A full copy that only the update used, whose place the master takes.
                del program.states[weight.name]
    update.set_args(parameters=parameters)


def _communicates(op: Op) -> bool:
    if op.kind != "reshard":
        return False
    old, new = op["value"].layout, op.result.layout
    return old.mesh != new.mesh or any(old[axis] != new[axis] for axis in (*old.order, *old.partial_axes))


def _retype_tail(
    program: Program,
    tail: list[Op],
    gradient: Value,
    summed: torch.dtype,
    travelling: torch.dtype,
    applied: torch.dtype,
) -> None:
    """`tail` is a gradient's `accumulate` ops, one a mesh, and the ops that bring their sums together."""
    for op in tail:
        builder = Builder(program).before(op)
        if op.kind == "accumulate":
            op.set_args(value=builder.cast(_before_widening(op["value"], summed), summed))
            op.result.dtype = summed
            op.result.replace_uses(builder.after(op, phase=Phase.AFTER).cast(op.result, travelling))
        else:
            op.result.dtype = travelling
    if gradient.dtype is not applied:
        assert gradient.producer is not None
        gradient.replace_uses(Builder(program).after(gradient.producer, phase=Phase.AFTER).cast(gradient, applied))


def _before_widening(term: Value, dtype: torch.dtype) -> Value:
    cast = term.producer
    if cast is not None and cast.record.is_cast and term.dtype is torch.float32:
        return cast.operands[0] if cast.operands[0].dtype is dtype else term
    return term

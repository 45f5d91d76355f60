"""Loss scaling for float16, as ops of the program, so that no rank has to ask its device or its peers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from meshpass.plugin import Builder, Context, DistAttr, Op, PrePass, Program, State, StrategyError, Value
from meshpass_amp.section import AmpSection

aten = torch.ops.aten

_LOGS = ("loss_scale", "skipped_steps")


@dataclass(frozen=True)
class ScaleLoss(PrePass):
    """Backward starts from the scale, and the update divides by it, or is skipped.

    The norm of the reduced gradients is the same on every rank, and is not finite if any element of any
    gradient is not. So it is the overflow test, and costs no communication of its own.
    """

    name = "amp.scaling"
    symbolic_sizes = True
    when = "step"
    after = ("gradients formed",)
    before = ("update formed",)

    options: AmpSection

    def apply(self, program: Program, context: Context) -> None:
        if not program.find("update"):
            return
        if taken := [name for name in _LOGS if name in program.outputs]:
            raise StrategyError(f"The model fetches {taken[0]!r}, which amp reports too.\n  Fetch it by another name.")
        (norm,), (update,) = program.find("grad_norm"), program.find("update")
        scale = _add_state(program, "loss_scale", self.options.init_loss_scaling)
        _scale_seed(program, scale.value)
        overflow = _unscale(program, norm, update, scale.value)
        scalars = _Scalars(Builder(program).like(update))
        skipped = _add_state(program, "skipped_steps", 0)
        written = {skipped: scalars(aten.add.Tensor, skipped.value, overflow)}
        if self.options.use_dynamic_loss_scaling:
            written |= self._adapt(scalars, scale, overflow)
        for name, state in zip(_LOGS, (scale, skipped), strict=True):
            scalars.builder.output(written.get(state, state.value), name)
        for state, value in written.items():
            scalars.builder.write_state(state, value)

    def _adapt(self, scalars: _Scalars, scale: State, overflow: Value) -> dict[State, Value]:
        """The next scale, and the lengths of the present runs of good and of bad steps."""
        options, program = self.options, scalars.builder.program
        good, bad = _add_state(program, "good_steps", 0), _add_state(program, "bad_steps", 0)
        grows, good_run = scalars.count_run(
            good, scalars(aten.logical_not.default, overflow), options.incr_every_n_steps
        )
        shrinks, bad_run = scalars.count_run(bad, overflow, options.decr_every_n_nan_or_inf)
        larger = scalars(aten.mul.Tensor, scale.value, options.incr_ratio)
        grows = scalars(aten.logical_and.default, grows, scalars.is_finite(larger))
        smaller = scalars(aten.clamp.default, scalars(aten.mul.Tensor, scale.value, options.decr_ratio), 1.0)
        adapted = scalars(aten.where.self, grows, larger, scalars(aten.where.self, shrinks, smaller, scale.value))
        return {scale: adapted, good: good_run, bad: bad_run}


class _Scalars:
    """Arithmetic on numbers that every rank holds."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def __call__(self, target: Any, *args: Any) -> Value:
        return self.builder.call(target, *args, dist=DistAttr(self.builder.program.mesh))

    def is_finite(self, magnitude: Value) -> Value:
        return self(aten.lt.Scalar, magnitude, torch.inf)

    def count_run(self, run: State, continues: Value, limit: int) -> tuple[Value, Value]:
        """Whether this step makes it `limit` in a row, and the count for the next, which then starts over."""
        length = self(aten.mul.Tensor, self(aten.add.Tensor, run.value, 1), continues)
        return self(aten.ge.Scalar, length, limit), self(aten.mul.Tensor, length, self(aten.lt.Scalar, length, limit))


def _add_state(program: Program, name: str, initial: float) -> State:
    dtype = torch.float32 if isinstance(initial, float) else torch.int64
    return program.add_state(f"amp.{name}", DistAttr(program.mesh), initial=torch.tensor(initial, dtype=dtype))


def _scale_seed(program: Program, scale: Value) -> None:
    (seed,) = (op for op in program.ops if op.tags.get("gradient.seed"))
    builder, dist = Builder(program).after(seed, tags={}), seed.result.layout
    seed.result.replace_uses(builder.call(aten.mul.Tensor, seed.result, builder.reshard(scale, dist), dist=dist))


def _unscale(program: Program, norm: Op, update: Op, scale: Value) -> Value:
    """Have clipping and the logs see the true norm and the update the true gradients. Returns whether to skip."""
    early, late = _Scalars(Builder(program).after(norm)), _Scalars(Builder(program).before(update))
    true_norm = early(aten.div.Tensor, norm.result, scale)
    norm.result.replace_uses(true_norm)
    overflow = late(aten.logical_not.default, late.is_finite(true_norm))
    clip, skip = update["scale"], update["skip"]
    update.set_args(
        scale=late(aten.reciprocal.default, scale) if clip is None else late(aten.div.Tensor, clip, scale),
        skip=overflow if skip is None else late(aten.logical_or.default, skip, overflow),
    )
    return overflow

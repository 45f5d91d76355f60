"""Recognising the casts that mixed precision, or the model itself, puts around a weight and its gradient."""

from __future__ import annotations

from meshpass.plugin import Builder, Op, Value


def is_narrowing(op: Op) -> bool:
    """Whether `op` casts to a smaller dtype."""
    return op.record.is_cast and op.result.nbytes < op.operands[0].nbytes


def cast_source(value: Value) -> Value | None:
    """What `value` is a cast of. The backward of a cast is one too."""
    op = value.producer
    if op is not None and op.record.is_cast:
        source: Value = op.operands[0]
    elif op is not None and op.kind == "backward" and op.table.of(op["of"]).is_cast:
        source = op["cotangents"][0]
    else:
        return None
    return source if source.dist == value.dist else None


def spell_out_backward(cast: Op, builder: Builder) -> None:
    """Make the backward ops of `cast` plain casts, which do not need it to have run on the full tensor."""
    for backward in list(cast.residuals.users if cast.residuals else ()):
        here, gradient = builder.before(backward), backward.result
        plain = here.cast(backward["cotangents"][0], gradient.tensor_dtype)
        gradient.replace_uses(here.reshard(plain, gradient.layout))
        builder.program.erase(backward)

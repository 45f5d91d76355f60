"""Gradients cross the wire in bfloat16."""

from dataclasses import dataclass

import torch

from meshpass.plugin import Builder, ByteSize, Context, Op, PrePass, Program, Section


class CompressSection(Section):
    """Sends gradients in bfloat16, which halves their traffic and rounds them to three digits."""

    name = "compress"

    min_size: ByteSize = ByteSize(0)
    """Smaller gradients, such as those of biases, are sent as they are."""


@dataclass(frozen=True)
class CompressGradients(PrePass):
    """Puts a cast on each side of the reshard that sums a gradient over the ranks."""

    name = "compress.gradients"
    when = "step"  # By then backward is there, and each value has its layout.
    after = ("layouts final",)  # Earlier passes may rewrite the same reshards.

    options: CompressSection

    def apply(self, program: Program, context: Context) -> None:
        chosen = [op for op in program.find("reshard") if self._is_worth_it(op)]
        for op in chosen:
            builder = Builder(program).before(op)
            summed = builder.reshard(builder.cast(op["value"], torch.bfloat16), op.result.layout)
            op.result.replace_uses(builder.cast(summed, op.result.tensor_dtype))
        if chosen:
            context.note(f"compress: {len(chosen)} gradients are sent in bfloat16")

    def _is_worth_it(self, op: Op) -> bool:
        terms = op["value"]
        sums_a_gradient = "gradient.of" in op.tags and bool(terms.layout.partial_axes)
        is_wide = terms.dtype in (torch.float32, torch.float64)
        return sums_a_gradient and is_wide and terms.nbytes >= self.options.min_size

"""The pass that puts float8 products in the place of each chosen linear and of its backward ops."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from meshpass.plugin import Builder, Context, Op, PrePass, Program, StrategyError, Value
from meshpass_float8.choose import listed
from meshpass_float8.linears import CHOSEN, Linear
from meshpass_float8.ops import OUTER, PROJECT, SUM_ROWS
from meshpass_float8.recipes import Recipe, Rounding
from meshpass_float8.scaled import Scaled, call, replicated, round_to_float8, summed_axes
from meshpass_float8.weights import Weights

_OF_WEIGHTS = "gradient.of_weights"
_OLDEST_GPU = (8, 9)


@dataclass(frozen=True)
class ConvertLinears(PrePass):
    """It runs late, so that other passes see ordinary linears, and the layouts tell which ranks share a scale."""

    name = "float8"
    symbolic_sizes = True
    when = "step"
    after = ("layouts final",)
    before = ("compute final",)

    recipe: Recipe
    emulate: bool

    def apply(self, program: Program, context: Context) -> None:
        emulate = self.emulate or context.device.type != "cuda"
        chosen = [op.tags[CHOSEN] for op in program.ops if CHOSEN in op.tags]
        linears = {op: linear for op in program.ops if CHOSEN in op.tags and (linear := Linear.of(op))}
        if linears and not emulate:
            _require_kernels(context.device)
        converter = _Converter(program, self.recipe, emulate)
        for op in program.ops:
            if op in linears:
                converter.forward(op, linears[op])
            elif op.kind == "backward" and (source := op["residuals"].producer) in linears:
                converter.backward(op, source, linears[source])
        converter.weights.finish()
        converted = {op.tags[CHOSEN]: None for op in linears}
        how = f"{self.recipe.name}{', emulated' * emulate}"
        context.note(f"float8 ({how}) converts {listed(converted) or 'nothing'}")
        if count := len(converter.weights.gathered):
            context.note(f"float8: {count} weights are gathered in float8")
        if lost := [name for name in chosen if name not in converted]:
            context.note(f"float8 passes over {listed(lost)}: another pass has replaced the product")


def _require_kernels(device: torch.device) -> None:
    if not torch.cuda.is_available():  # A plan for another machine.
        return
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        raise StrategyError(
            f"float8 needs an NVIDIA GPU of compute capability 8.9 or later, and {device} is "
            f"{torch.cuda.get_device_name(device)}.\n"
            "  Remove the section, or set float8.emulate to true for the same rounding with no gain in speed."
        )


class _Converter:
    def __init__(self, program: Program, recipe: Recipe, emulate: bool) -> None:
        self._program, self._recipe, self._emulate = program, recipe, emulate
        self._made: dict[Hashable, Scaled] = {}
        self.weights = Weights(program)

    def forward(self, op: Op, linear: Linear) -> None:
        bias = None if linear.bias is None else op.operands[linear.bias]
        rows, weight = op.operands[linear.rows], op.operands[linear.weight]
        made = self._project(op, op.result, rows, weight, bias, linear.summed, self._recipe.output, fast=True)
        op.result.replace_uses(made)

    def backward(self, op: Op, forward: Op, linear: Linear) -> None:
        # Another pass may have given backward a recomputed input, or a weight that is gathered again.
        rows, weight = (op["operands"][i] or forward.operands[i] for i in (linear.rows, linear.weight))
        (cotangent,) = op["cotangents"]
        for position, gradient in zip(op["wrt"], op.results, strict=True):
            if position == linear.rows:
                roundings = self._recipe.input_gradient
                made = self._project(op, gradient, cotangent, weight, None, 1 - linear.summed, roundings, fast=False)
            elif position == linear.weight:
                made = self._weight_gradient(op, gradient, cotangent, rows, linear)
            else:
                made = call(Builder(self._program).before(op), SUM_ROWS, gradient.shape, gradient.layout, cotangent)
            gradient.replace_uses(made)

    def _project(
        self,
        op: Op,
        old: Value,
        rows: Value,
        weight: Value,
        bias: Value | None,
        summed: int,
        roundings: tuple[Rounding, Rounding],
        fast: bool,
    ) -> Value:
        builder, (of_rows, of_weight) = Builder(self._program).before(op), roundings
        whole = _axes_to_sum([rows, weight])
        left = self._rounded(op, rows, of_rows, of_rows.dims(len(rows.shape), "last"))
        dims = of_weight.dims(2, "last" if summed else "first")
        if self.weights.is_steady(weight):
            right = self.weights.rounded(weight, of_weight, dims, op)
        else:
            right = self._rounded(op, weight, of_weight, dims)
        bias = bias and builder.reshard(bias, replicated(bias.layout, whole))
        arguments = *left, *right, bias, summed, old.dtype, fast, self._emulate
        return builder.reshard(call(builder, PROJECT, old.shape, replicated(old.layout, whole), *arguments), old.layout)

    def _weight_gradient(self, op: Op, old: Value, cotangent: Value, rows: Value, linear: Linear) -> Value:
        builder, pair, whole = Builder(self._program).before(op), (cotangent, rows), []
        operands: list[tuple[Value, Value | None]] = [(value, None) for value in pair]
        if (roundings := self._recipe.weight_gradient) is not None:
            whole = _axes_to_sum(pair)
            operands = [
                self._rounded(op, value, rounding, rounding.dims(len(value.shape), "first"))
                for value, rounding in zip(pair, roundings, strict=True)
            ]
        left, right = operands if linear.summed else reversed(operands)
        made = call(builder, OUTER, old.shape, replicated(old.layout, whole), *left, *right, old.dtype, self._emulate)
        return builder.reshard(made, old.layout)

    def _rounded(self, op: Op, value: Value, rounding: Rounding, dims: tuple[int, ...]) -> Scaled:
        """Linears with one input share its rounding. So do forward and backward, which then keeps only float8."""
        if (key := (value, rounding, dims, op.stage, op.phase)) not in self._made:
            # A schedule may put off the weight's gradient, but not what the input's gradient needs too.
            tags = {tag: entry for tag, entry in op.tags.items() if tag != _OF_WEIGHTS}
            builder = Builder(self._program).before(op, tags=tags)
            total = builder.reshard(value, replicated(value.layout, summed_axes(value.layout)))
            self._made[key] = round_to_float8(builder, total, rounding, dims)
        return self._made[key]


def _axes_to_sum(operands: Sequence[Value]) -> list[str]:
    """A linear may take a partial sum. It is summed before it is rounded, and so the product is whole on those axes."""
    return [axis for value in operands for axis in summed_axes(value.layout)]

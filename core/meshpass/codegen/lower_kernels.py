"""Expanding torch ops, and their backward ops, into kernel calls."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from meshpass._torch import OpOverload
from meshpass.codegen.calls import Call, Intrinsic, Memory, Text, Var, map_leaves
from meshpass.compiler.memory_format import CHANNELS_LAST
from meshpass.distributed.collectives import identity
from meshpass.errors import CompileError
from meshpass.ir import Op, Value
from meshpass.ir.attention import ATTENTION_BACKENDS, choosing
from meshpass.ir.signature import call_arguments, name_arguments, written_arguments
from meshpass.layout import DistAttr, Partial, Shape, local_shape, typical
from meshpass.layout.symbolic import is_ragged_size, sizes_in
from meshpass.ops import Meta, Slot, Step, Trace, UntraceableError, dense_in_order, trace
from meshpass.ops.own_backward import call_op

_NO_ATTENTION_KERNEL = ("No available kernel", "No viable backend")


class NeedsAutogradError(Exception):
    """An op's backward turned out to be untraceable after its forward was expanded."""

    def __init__(self, target: OpOverload | None) -> None:
        self.target = target


@dataclass
class _Traced:
    """One forward op's trace, and the variables that its slots became."""

    trace: Trace
    variables: dict[Slot, Var]


class KernelLowering:
    """Emits the calls of compute ops into `calls`. Ops of the `eager` targets run under real autograd."""

    def __init__(self, calls: list[Call], rank: int, device: torch.device, eager: set[OpOverload | None]) -> None:
        self.calls, self.rank, self.device, self._eager = calls, rank, device, eager
        self._forwards: dict[Op, _Traced | Var | None] = {}
        self._ragged_operands: dict[Op, list[Var]] = {}

    def emit(
        self, op: Op | None, function: OpOverload | Intrinsic, args: Sequence[Any], outputs: Any, effect: bool = False
    ) -> Any:
        """Append a call and return its outputs."""
        self.calls.append(Call(function, list(args), {}, outputs, op, effect))
        return outputs

    def dense(self, value: Value, memory: Memory | None = None) -> Var:
        """A variable for the contiguous local tensor of `value`."""
        return Var(Meta.dense(value.local_shape(self.rank), value.tensor_dtype), memory or Memory())

    def _filled(self, op: Op, shape: Shape, dtype: torch.dtype, fill: float = 0) -> Var:
        made = Var(Meta.dense(shape, dtype))
        source = op["residuals"].producer if op.kind == "backward" else op
        for like in self._ragged_operands.get(source, ()):  # A ragged size can only be read from a tensor.
            call = Call(torch.ops.aten.new_full.default, [like, list(shape), fill], {"dtype": dtype}, made, op)
            if call.measures and None not in call.measures.values():
                self.calls.append(call)
                return made
        self.emit(op, Intrinsic.FULL, [shape, fill, dtype], made)
        return made

    def forward(self, op: Op, operands: list[Var]) -> list[Var]:
        """The variables of the results of a torch op or an autograd function."""
        if op.target is not None and op.starts_ragged_size:
            given, keywords = call_arguments(op.target, op.args_with(operands))
            results = [self.dense(value) for value in op.results]
            self.calls.append(Call(op.target, given, keywords, results[0] if len(results) == 1 else [*results], op))
            return results
        shapes = [value.local_shape(self.rank) for value in op.results]
        self._ragged_operands[op] = [var for var in operands if any(map(is_ragged_size, var.tensor.shape))]
        local = zip((*op.operands, *op.results), (*(var.tensor.shape for var in operands), *shapes), strict=True)
        if any(value.numel and 0 in shape for value, shape in local):
            # Kernels mishandle empty shards. Only a term that passes through can still matter.
            if all(0 in shape for shape in shapes) or not any(dist.partial_axes for dist in op.layout.operands):
                self._forwards[op] = None
                return [
                    self._filled(op, shape, value.tensor_dtype, _neutral(value.layout, value.tensor_dtype))
                    for value, shape in zip(op.results, shapes, strict=True)
                ]
            operands = [
                self._filled(op, tuple(n or 1 for n in var.tensor.shape), var.tensor.dtype)
                if 0 in var.tensor.shape
                else var
                for var in operands
            ]
        if len(orders := op.tags.get("operand.dim_orders", ())) == len(operands) and op.target is not None:
            operands = [self._in_order(op, var, order) for var, order in zip(operands, orders, strict=True)]
        if CHANNELS_LAST in op.tags and "input" in op.args:
            shape, dtype = operands[0].tensor.shape, operands[0].tensor.dtype
            wanted = dense_in_order(shape, dtype, (0, *range(2, len(shape)), 1))
            operands = [self._as_traced(op, operands[0], wanted), *operands[1:]]
        args = dict(op.args)
        if name := op.record.shape_argument:
            args[name] = list(shapes[0])
        traced = self._trace(op, args, operands)
        if traced is None or any(map(_draws, traced.steps)):
            key = op.tags.get("random.key", zlib.crc32(f"{op.origin.module}{op.origin.line}".encode()))
            own = (*op.layout.split_axes, *op.tags.get("random.own_axes", ()))
            axes = tuple(axis for axis in op.layout.mesh.dim_names if axis in own)
            pieces = self.emit(None, Intrinsic.SHARD_NUMBER, [op.layout.mesh, axes], Var(hint="piece"))
            self.emit(
                op,
                Intrinsic.RESEED,
                [key, pieces, Text("micro") if op.tags.get("random.per_micro") else None],
                [],
                True,
            )
        if traced is None:
            return self._eager_forward(op, args, operands)
        variables = dict(zip(traced.operands, operands, strict=True))
        self._replay(op, traced.steps, variables, variables.__getitem__)
        self._forwards[op] = _Traced(traced, variables)
        results = [variables[slot] for slot in traced.results]
        if (found := [var.tensor.shape for var in results]) != shapes and not _are_equal(found, shapes):
            raise CompileError(
                f"{op} gives pieces of shape {found} on rank {self.rank}, where its layouts call for {shapes}.\n"
                "  Its sharding rule splits a dim that has to stay whole.",
                op,
            )
        return [self._as_traced(op, var) if _may_pass_for_either_format(var) else var for var in results]

    def _in_order(self, op: Op, var: Var, order: Sequence[int]) -> Var:
        if op.kind.startswith("aten.") or len(order) != len(var.tensor.shape):  # It only inherited the tag.
            return var
        wanted = dense_in_order(var.tensor.shape, var.tensor.dtype, order)
        return var if wanted == var.tensor else self._as_traced(op, var, wanted)

    def _as_traced(self, op: Op, var: Var, wanted: Meta | None = None) -> Var:
        wanted = wanted or var.tensor
        made: Var = self.emit(op, Intrinsic.WITH_STRIDES, [var, wanted.stride], Var(wanted, var.memory))
        return made

    def _packed(self, op: Op, var: Var) -> Var:
        made: Var = self.emit(op, Intrinsic.COPY, [var], Var(Meta.dense(var.tensor.shape, var.tensor.dtype)))
        return made

    def _trace(self, op: Op, args: dict[str, Any], operands: list[Var]) -> Trace | None:
        if op.target is None or op.target in self._eager:
            return None
        metas = [var.tensor for var in operands]
        is_proportional = bool(sizes_in(metas)) and _splits_along_symbolic_dims(op)
        backward, backends = op.record.backward, op.tags.get(ATTENTION_BACKENDS)
        try:
            return trace(op.target, args, metas, op.differentiated, self.device, backward, is_proportional, backends)
        except UntraceableError as error:
            if backends is not None and any(text in str(error) for text in _NO_ATTENTION_KERNEL):
                raise CompileError(
                    f"sdpa_kernel allows only {', '.join(backends) or 'nothing'} for {op}, and torch has no such "
                    f"kernel for its {metas[0].dtype} operands on {self.device.type}.\n"
                    "  Allow SDPBackend.MATH too. On a GPU, flash attention needs half precision, as under amp.",
                    op,
                ) from None
            return None

    def _eager_forward(self, op: Op, args: dict[str, Any], operands: list[Var]) -> list[Var]:
        args = {**args, "device": self.device} if "device" in args else args
        graph, results = Var(hint="graph"), [self.dense(value, Memory(borrowed=True)) for value in op.results]
        for var in operands:
            var.memory.borrowed = True
        expected = tuple((var.tensor.shape, var.tensor.dtype) for var in results)
        function = _EagerCall(op, args) if op.target else _WithSizes(op["call"], args.get("sizes", ()), expected)
        self.emit(
            op,
            Intrinsic.EAGER_FORWARD,
            [function, operands, op.differentiated, expected],
            [graph, *results],
            op.record.has_effect,
        )
        self._forwards[op] = graph
        return results

    def backward(self, op: Op, variable: Callable[[Value], Var]) -> list[Var]:
        """The variables of the gradients that a backward op gives."""
        source = op["residuals"].producer
        forward = self._forwards[source]
        cotangents = [value and variable(value) for value in op["cotangents"]]
        if isinstance(forward, Var):
            gradients: list[Var | None] = [self.dense(value, Memory(borrowed=True)) for value in op.results]
            self.emit(op, Intrinsic.EAGER_BACKWARD, [forward, op["wrt"], cotangents], gradients)
        elif forward is None:
            gradients = [None] * len(op.results)
        else:
            if not forward.trace.is_symbolic:  # A part of a tensor may have a static shape and symbolic strides.
                cotangents = [self._packed(op, var) if var and sizes_in(var.meta) else var for var in cotangents]
            try:
                traced = forward.trace.backward(op["wrt"], [var.tensor if var else None for var in cotangents])
            except UntraceableError:
                raise NeedsAutogradError(source.target) from None
            variables = {slot: var for slot, var in zip(traced.cotangents, cotangents, strict=True) if slot}
            # A pass may have put an equal value in a saved one's place, so that the first can be freed.
            named = zip(
                (*forward.trace.operands, *forward.trace.results), (*op["operands"], *op["results"]), strict=True
            )
            for slot, value in named:
                if value and (var := variable(value)) is not forward.variables[slot] and var.meta == slot.meta:
                    variables[slot] = var
            replaced = {slot.storage for slot in variables}

            def resolve(slot: Slot) -> Var:
                if slot not in variables and slot.storage in replaced and slot.step and slot.step.function.is_view:
                    self._replay(op, [slot.step], variables, resolve)
                return variables.get(slot) or forward.variables[slot]

            self._replay(op, traced.steps, variables, resolve)
            gradients = [resolve(slot) if slot else None for slot in traced.gradients]
        shapes = [local_shape(value.shape, value.layout, self.rank) for value in op.results]
        return [
            self._filled(op, shape, value.tensor_dtype) if var is None or 0 in shape else var
            for var, value, shape in zip(gradients, op.results, shapes, strict=True)
        ]

    def _replay(
        self, op: Op, steps: Sequence[Step], variables: dict[Slot, Var], resolve: Callable[[Slot], Var]
    ) -> None:
        for step in steps:
            memories: dict[int, Memory] = {}

            def read(slot: Slot, memories: dict[int, Memory] = memories) -> Var:
                if slot.constant is not None and slot not in variables:
                    variables[slot] = self.emit(None, Intrinsic.CONSTANT, [slot.constant], Var(slot.meta, Memory(True)))
                var = resolve(slot)
                memories[slot.storage] = var.memory
                return var

            def write(slot: Slot, memories: dict[int, Memory] = memories) -> Var:
                variables[slot] = Var(slot.meta, memories.setdefault(slot.storage, Memory()))
                return variables[slot]

            args = map_leaves(step.args, Slot, read)
            kwargs = {name: map_leaves(arg, Slot, read) for name, arg in step.kwargs.items()}
            call = Call(step.function, args, kwargs, map_leaves(step.outputs, Slot, write), op)
            if None in call.measures.values():
                raise NeedsAutogradError(op["residuals"].producer.target if op.kind == "backward" else op.target)
            is_check = not (call.made or written_by(call))
            call.effect = _draws(step) or is_check or op.record.has_effect
            for var in written_by(call):
                var.memory.mutated = True
            self.calls.append(call)


def _splits_along_symbolic_dims(op: Op) -> bool:
    if sizes_in([argument for name, argument in op.args.items() if name != op.record.shape_argument]):
        return False
    if op.record.is_pointwise or op.record.rearranges:
        return True
    if (rule := op.record.rule and op.record.rule(op)) is None:
        return False
    factors = (factor for tensor in (*rule.operands, *rule.results) for dim in tensor for factor in dim)
    return all(name is not None or type(size) is int for name, size in factors)


def written_by(call: Call) -> list[Var]:
    """The variables that a kernel call changes in place."""
    if isinstance(call.function, Intrinsic):
        return []
    found: list[Var] = []
    for position, name in written_arguments(call.function):
        map_leaves(call.args[position] if position < len(call.args) else call.kwargs.get(name), Var, found.append)
    return found


def _are_equal(found: list[Shape], wanted: list[Shape]) -> bool:
    """For formulas that are spelled differently. That they stay equal becomes a condition."""
    if typical(found) != typical(wanted):
        return False
    pairs = [pair for shapes in zip(found, wanted, strict=True) for pair in zip(*shapes, strict=True)]
    return all(first <= second <= first for first, second in pairs)


def _may_pass_for_either_format(var: Var) -> bool:
    """Whether it counts as channels-last hangs on strides of dims of size 1, where fake and real views differ."""
    meta = var.tensor
    may_be_one = 1 in meta.shape or bool(sizes_in(meta.shape))
    return len(meta.shape) in (4, 5) and may_be_one and meta.stride[1] == 1 and not meta.is_contiguous


def _draws(step: Step) -> bool:
    if torch.Tag.nondeterministic_seeded not in step.function.tags:
        return False
    return name_arguments(step.function, step.args, step.kwargs).get("dropout_p") != 0


def _neutral(dist: DistAttr, dtype: torch.dtype) -> float:
    return next((identity(p.op, dtype) for p in dist.placements if isinstance(p, Partial)), 0)


@dataclass(frozen=True)
class _WithSizes:
    """A function of tensors that also takes the values of some sizes."""

    call: Any
    sizes: tuple[int, ...]
    expected: tuple[tuple[Shape, torch.dtype], ...]
    holds_sizes: ClassVar[bool] = True

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results: list[torch.Tensor] = self.call.run_checked(tensors, self.sizes, self.expected)
        return results


@dataclass(frozen=True, repr=False)
class _EagerCall:
    """A torch op as a function of its tensor operands."""

    op: Op
    args: dict[str, Any]
    holds_sizes: ClassVar[bool] = True

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        assert self.op.target is not None
        with choosing(self.op.tags.get(ATTENTION_BACKENDS)):
            return call_op(self.op.target, self.args, tensors, self.op.record.backward)

    def __repr__(self) -> str:
        return self.op.kind

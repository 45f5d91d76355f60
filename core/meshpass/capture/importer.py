"""From an exported graph to ops."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from meshpass._torch import FakeTensor, OpOverload, tree_leaves
from meshpass.capture.export import Export
from meshpass.capture.islands import Island
from meshpass.capture.paths import STEP, UncapturableError
from meshpass.capture.recording import Annotation, CoreOp, FunctionCall, Recording
from meshpass.capture.sizes import Sizes
from meshpass.capture.spans import found_in
from meshpass.capture.tracer import SITE_KEY
from meshpass.errors import CaptureError
from meshpass.ir import Builder, Op, Program, State, Value
from meshpass.ir.signature import kind_of, name_arguments
from meshpass.ir.spellings import Spellings
from meshpass.layout import SymbolicSize, typical
from meshpass.ops.own_backward import filled
from meshpass.ops.table import ROWS

_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_READS_STRIDES = ("aten.as_strided", "aten.as_strided_scatter", "aten.as_strided_copy")


def import_graph(export: Export, sizes: Sizes, program: Program) -> dict[str, Value]:
    """Append the graph's ops to a program that has its states and inputs, in the order export got them.

    Returns, for each symbol that `item` made, the tensor that it is the value of.
    """
    exported, recording, rebound, names = export.graph, export.recording, export.rebound, export.results
    builder = Builder(program)
    made: dict[Node, Any] = {}
    numbers: dict[str, Value] = {}
    scope: str | None = STEP
    spellings = Spellings()
    given = iter([*(state.value for state in program.states.values()), *(entry.value for entry in program.inputs)])
    placeholders = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            made[node] = next(given)
        else:
            made[node] = _constant(program, {**exported.constants, **exported.state_dict}.get(spec.target or ""))
    for node in exported.graph.nodes:
        if node.op == "call_function":
            if (index := node.meta.get("custom", {}).get(SITE_KEY)) is not None:
                site = recording.sites[index]
                builder.origin, builder.tags, builder.mesh = site.origin, site.tags, site.mesh
                scope = site.scope
            args, kwargs = map_arg((node.args, node.kwargs), made.get)
            if (mask := _mask_of(node, args)) is not None:
                sizes.count_by(spellings.of(mask), node.meta["val"].shape)
            try:
                made[node] = _import_call(builder, recording, sizes, node, args, kwargs)
            except UncapturableError as error:
                raise UncapturableError(scope, f"{error.why} at {builder.origin.file}:{builder.origin.line}") from None
            if node.target in _ITEMS:
                numbers |= dict.fromkeys(found_in(made[node]) - numbers.keys(), args[0])

    returned, written = [], {}
    by_placeholder = {node.name: made[node] for node in placeholders}
    for node, out in zip(exported.graph.output_node().args[0], exported.graph_signature.output_specs, strict=True):
        if out.kind is OutputKind.USER_OUTPUT:
            returned.append(made[node])
        else:
            written[by_placeholder.get(out.target or "")] = made[node]
    for name, value in zip(rebound, returned[len(names) :], strict=True):
        written[program.states[name].value] = value
    builder = Builder(program)
    for name, value in zip(names, returned, strict=False):
        builder.output(value, name)
    _write_back(builder, written)
    return numbers


def _mask_of(node: Node, args: Any) -> Value | None:
    """The mask that decides how many rows the call gives."""
    indices = [index for index in args[1] if index] if node.target is torch.ops.aten.index.Tensor else []
    if len(indices) == 1 and indices[0].dtype is torch.bool:
        return cast(Value, indices[0])
    return cast(Value, args[0]) if node.target is torch.ops.aten.nonzero.default else None


def _constant(program: Program, tensor: Any) -> Value:
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, FakeTensor) or tensor.is_meta:
        raise CaptureError("The model uses a constant that has no value.\n  Register it as a buffer.")
    name = f"constant.{sum(state.kind == 'constant' for state in program.states.values())}"
    program.states[name] = State(name, Value(name, tuple(tensor.shape), tensor.dtype), "constant", initial=tensor)
    return program.states[name].value


def _import_call(builder: Builder, recording: Recording, sizes: Sizes, node: Node, args: Any, kwargs: Any) -> Any:
    if node.target is operator.getitem:
        return args[0][args[1]]
    example, call = node.meta.get("val"), builder.origin.call or node.name
    several = isinstance(example, list | tuple)
    examples = [sizes.of(entry) for entry in (example if isinstance(example, list | tuple) else [example])]
    types = [(tuple(map(sizes.of, t.shape)), t.dtype, None) for t in examples if isinstance(t, torch.Tensor)]
    if isinstance(examples[0], int | float | SymbolicSize):  # Arithmetic on sizes.
        return examples[0]
    if getattr(node.target, "__name__", "").startswith("auto_functionalized"):
        results = iter(_mutating_call(builder, node.target, args[0], kwargs, types, recording.device).results)
        return [next(results) if isinstance(entry, torch.Tensor) else entry for entry in examples]
    if not isinstance(node.target, OpOverload):
        raise UncapturableError(None, f"uses {node.target}")
    kind = kind_of(node.target)
    if not types and kind != "aten._assert_async" and not builder.program.records.of(kind).has_effect:
        return example  # A check of shapes, which hold for the whole program.
    named = name_arguments(node.target, args, kwargs)
    if named.get("device") is not None:  # Ranks share a program, and each runs it on a GPU of its own.
        named["device"] = torch.device(torch.device(named["device"]).type)
    if kind in _READS_STRIDES:
        raise UncapturableError(None, f"reads strides in {call}")
    if kind == "aten.instance_norm" and named["use_input_stats"] and named["running_mean"] is not None:
        raise UncapturableError(None, "updates running statistics in a way that export does not record")
    if kind != "meshpass.mark":
        op = builder.create(kind, types, None, node.target, **named)
        results = iter(op.results)
        if node.target.namespace != "aten":
            op.tags["operand.dim_orders"] = _dim_orders(node, sizes)
    elif isinstance(note := recording.marks[named["index"]], Annotation):
        return [builder.annotate(named["tensors"][0], note.mesh, note.placements, note.spread)]
    elif isinstance(note, CoreOp):
        operands = dict(zip(note.operands, named["tensors"], strict=True))
        return builder.create(note.kind, types, **operands, **note.args).results
    else:
        kind = "island" if isinstance(note.body, Island) else "function"
        op = builder.create(kind, types, inputs=named["tensors"], call=note)
        op.tags.update({ROWS: (note, note.rows)} if note.rows else {})
        return op.results
    values = [next(results) if isinstance(entry, torch.Tensor) else entry for entry in examples]
    return values if several else values[0]


def _mutating_call(
    builder: Builder, on_copies: Any, target: OpOverload, kwargs: Any, types: list[Any], device: torch.device
) -> Op:
    """Export wraps a custom op that mutates, so that it runs on copies and returns them. That becomes one function."""
    operands = [leaf for leaf in tree_leaves(dict(kwargs)) if isinstance(leaf, Value)]

    def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        returned = on_copies(target, **filled(kwargs, tensors))
        return [leaf for leaf in tree_leaves(returned) if isinstance(leaf, torch.Tensor)]

    return builder.create("function", types, inputs=operands, call=FunctionCall(kind_of(target), run, (), device))


def _dim_orders(node: Node, sizes: Sizes) -> tuple[tuple[int, ...], ...]:
    """For each operand, its dims from the outermost in memory. A kernel from outside torch may rely on that."""
    assert isinstance(node.target, OpOverload)
    named = name_arguments(node.target, node.args, node.kwargs)
    examples = [given.meta.get("val") for given in tree_leaves(named) if isinstance(given, Node)]
    strides = [typical(list(map(sizes.of, t.stride()))) for t in examples if isinstance(t, torch.Tensor)]
    return tuple(
        tuple(sorted(range(len(steps)), key=lambda dim: -steps[dim] if all(steps) else 0)) for steps in strides
    )


def _write_back(builder: Builder, written: dict[Any, Value]) -> None:
    program = builder.program
    inputs = [entry.value for entry in program.inputs]
    for old, new in written.items():
        if old in inputs:  # The step works on a copy of the batch.
            continue
        where = new.producer.origin if new.producer else ""
        state = program.states.get(old.name) if old is not None else None
        if state is None or state.kind == "constant" or state.trainable:
            what = f"the parameter {state.name}" if state and state.trainable else "a tensor outside the model"
            raise CaptureError(
                f"forward changes {what} {where}.\n  Register it as a buffer, or change it between steps."
            )
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise CaptureError(
                f"forward turns {state.name} from {old.dtype}{list(old.shape)} into {new.dtype}{list(new.shape)} "
                f"{where}.\n  Give the buffer its final shape and dtype from the start."
            )
        (builder.like(new.producer) if new.producer else builder).write_state(state, new)

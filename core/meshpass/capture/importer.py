"""From an exported graph to ops."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from meshpass._torch import FakeTensor, OpOverload, tree_leaves
from meshpass.capture.export import Export
from meshpass.capture.failures import DATA_DEPENDENT_REMEDY
from meshpass.capture.recording import Annotation, CoreOp, FunctionCall, Recording
from meshpass.capture.sizes import Sizes, UnknownSizeError
from meshpass.capture.tracer import SITE_KEY
from meshpass.errors import CaptureError
from meshpass.ir import Builder, Op, Program, State, Value
from meshpass.ir.signature import kind_of, name_arguments
from meshpass.ops import Meta
from meshpass.ops.own_backward import filled

_READS_STRIDES = ("aten.as_strided", "aten.as_strided_scatter", "aten.as_strided_copy")


def import_graph(export: Export, sizes: Sizes, program: Program) -> None:
    """Append the graph's ops to a program that has its states and inputs, in the order export got them."""
    exported, recording, rebound, names = export.graph, export.recording, export.rebound, export.results
    builder = Builder(program)
    made: dict[Node, Any] = {}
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
            args, kwargs = map_arg((node.args, node.kwargs), made.get)
            made[node] = _import_call(builder, recording, sizes, node, args, kwargs)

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
    try:
        examples = [sizes.of(entry) for entry in (example if isinstance(example, list | tuple) else [example])]
        types = [(tuple(map(sizes.of, t.shape)), t.dtype, None) for t in examples if isinstance(t, torch.Tensor)]
    except UnknownSizeError:
        raise CaptureError(
            f"The result of {call} {builder.origin} depends on data.\n  {DATA_DEPENDENT_REMEDY}"
        ) from None
    if isinstance(examples[0], int | float):  # Arithmetic on sizes.
        return examples[0]
    if getattr(node.target, "__name__", "").startswith("auto_functionalized"):
        results = iter(_mutating_call(builder, node.target, args[0], kwargs, types, recording.device).results)
        return [next(results) if isinstance(entry, torch.Tensor) else entry for entry in examples]
    if not isinstance(node.target, OpOverload):
        raise CaptureError(
            f"The model uses {node.target} {builder.origin}, which cannot be split or differentiated here.\n"
            "  Write it with ordinary torch ops, or wrap it in a torch.autograd.Function."
        )
    kind = kind_of(node.target)
    if not types and kind != "aten._assert_async" and not builder.program.records.of(kind).has_effect:
        return example  # A check of shapes, which hold for the whole program.
    named = name_arguments(node.target, args, kwargs)
    if named.get("device") is not None:  # Ranks share a program, and each runs it on a GPU of its own.
        named["device"] = torch.device(torch.device(named["device"]).type)
    if kind in _READS_STRIDES or named.get("generator") is not None:
        cause, remedy = (
            ("reads strides", "unfold or reshape") if kind in _READS_STRIDES else ("takes a generator", "seed")
        )
        raise CaptureError(f"{call} {builder.origin} {cause}, which a split tensor lacks.\n  Use {remedy} instead.")
    if kind == "aten.instance_norm" and named["use_input_stats"] and named["running_mean"] is not None:
        raise CaptureError(
            f"instance_norm {builder.origin} updates running statistics in a way that export does not record.\n"
            "  Use track_running_stats=False, which is the default."
        )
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
        return builder.create("function", types, inputs=named["tensors"], call=note).results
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

    results = tuple(Meta.dense(shape, dtype) for shape, dtype, _ in types)
    return builder.create("function", types, inputs=operands, call=FunctionCall(kind_of(target), run, results, device))


def _dim_orders(node: Node, sizes: Sizes) -> tuple[tuple[int, ...], ...]:
    """For each operand, its dims from the outermost in memory. A kernel from outside torch may rely on that."""
    assert isinstance(node.target, OpOverload)
    named = name_arguments(node.target, node.args, node.kwargs)
    examples = [given.meta.get("val") for given in tree_leaves(named) if isinstance(given, Node)]
    strides = [list(map(sizes.of, t.stride())) for t in examples if isinstance(t, torch.Tensor)]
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

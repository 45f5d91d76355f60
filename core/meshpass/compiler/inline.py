"""Writing part of a program in plain torch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from meshpass.capture import Batch, CapturedModule, Capturer
from meshpass.compiler.exact_random import make_draws_exact
from meshpass.hooks import Context
from meshpass.ir import Builder, Program, State, Value
from meshpass.ir.builder import copy_program
from meshpass.ir.signature import freeze

_templates: WeakKeyDictionary[Program, dict[Hashable, Program]] = WeakKeyDictionary()


class _Template(nn.Module):
    """The operands are parameters, so that torch treats them as it treats any tensor that needs a gradient."""

    def __init__(self, fn: Callable[..., Any], values: tuple[Value, ...]) -> None:
        super().__init__()
        self.fn = fn
        empties = (torch.empty(value.shape, dtype=value.dtype, device="meta") for value in values)
        self.operands = nn.ParameterList(nn.Parameter(empty, empty.is_floating_point()) for empty in empties)

    def forward(self, _batch: torch.Tensor) -> Any:
        return self.fn(*(operand.clone() for operand in self.operands))


def inline(builder: Builder, context: Context, fn: Callable[..., Any], *values: Value, **constants: Any) -> list[Value]:
    """Insert the ops of `fn(*values, **constants)`, which is plain torch, and return its results.

    It is for capture and forward passes. `fn` may hold a per-rank region, and must depend on its arguments alone:
    in one program it is captured once for each set of shapes and constants. It gets copies, which it may change.
    """
    program = builder.program
    mesh = builder.mesh or program.mesh
    key = (fn, freeze(constants), mesh.shape, tuple((value.shape, value.dtype) for value in values))
    known = _templates.setdefault(program, {})
    if key not in known:
        module = CapturedModule(_Template(partial(fn, **constants), values), None)
        trainable = [name for name, entry in module.tensors.items() if entry.tensor.requires_grad]
        capturer = Capturer(module, mesh, context.device)
        known[key] = capturer.capture(Batch.of(torch.empty(1)), "predict", trainable, program.records).program
    template = copy_program(known[key])
    first_key = 1 + max((op.tags.get("random.key", 0) for op in program.ops), default=0)
    for op in (op for op in template.ops if "random.key" in op.tags):
        op.tags["random.key"] += first_key
    if context.strategy.rng == "exact":
        make_draws_exact(template)
    made = {template.states[f"operands.{position}"].value: value for position, value in enumerate(values)}
    for state in (state for state in template.states.values() if state.kind == "constant"):
        name = f"constant.inlined.{program.values_made}.{len(program.states)}"
        made[state.value] = Value(name, state.value.shape, state.value.dtype)
        program.states[name] = State(name, made[state.value], "constant", initial=state.initial)
    for op in (op for op in template.ops if op.kind != "output"):
        twin = builder.clone(op, [made[value] for value in op.operands])
        own = {name: tag for name, tag in op.tags.items() if name != "module.calls"}
        twin.tags = {name: tag for name, tag in twin.tags.items() if name != "random.key"} | own
        made.update(zip(op.results, twin.results, strict=True))
    return [made[value] for value in template.outputs.values()]

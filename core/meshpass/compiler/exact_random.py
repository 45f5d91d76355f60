"""`rng: "exact"`: draws that depend on an element's global position, and so on no layout or micro-batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from meshpass._torch import OpOverload
from meshpass.errors import CompileError
from meshpass.ir import Builder, Program, Value
from meshpass.ir.record import BUILTIN_RECORDS
from meshpass.ir.signature import infer_results, kind_of, run_on
from meshpass.layout import ProcessMesh
from meshpass.ops import RuleTable
from meshpass.ops.table import ROWS


def make_draws_exact(program: Program) -> None:
    """Rewrite each random op that could be split into one whole draw of a seed, and ordinary ops.

    An op with no rule is never split, so it needs nothing.
    """
    rules = RuleTable.of(program.records)
    for op in program.ops:
        if not op.is_random or op.target is None:  # Code that runs eagerly draws as it does in plain PyTorch.
            continue
        if rewrite := op.record.exact_draw:
            made = rewrite(Builder(program).before(op), op)
            for old, new in zip(op.results, [made] if isinstance(made, Value) else made, strict=True):
                old.replace_uses(Builder(program).before(op).cast(new, old.tensor_dtype))
            program.erase(op)
        elif "params" in op.args:  # A recurrent layer's dropout is inside its kernel, so that runs on the whole batch.
            op.tags[ROWS] = op.target, None
        elif rules.rule(op) is not None:
            raise CompileError(
                f"rng is 'exact', but {op} has no exact form.\n  Write it with torch.rand, or use 'fast'."
            )
    program.remove_dead_ops()


def exact_draw(target: OpOverload, named: Mapping[str, Any]) -> Any:
    """What the exact form of a call gives on real tensors, seeded by torch's generator. None if it has no such form."""
    kind = kind_of(target)
    rewrite = BUILTIN_RECORDS.of(
        {"aten.normal_": "aten.normal_functional"}.get(kind, kind.removesuffix("_"))
    ).exact_draw
    if rewrite is None:
        return None
    builder = Builder(Program(ProcessMesh.of(rank=1)))
    given = {name: arg for name, arg in named.items() if isinstance(arg, torch.Tensor)}
    values = {name: builder.program.new_value(tuple(t.shape), t.dtype) for name, t in given.items()}
    args, tensors = {**named, **values}, {values[name]: tensor for name, tensor in given.items()}
    op = builder.create(kind, [(*result, None) for result in infer_results(target, args)], **args)
    made = rewrite(builder, op)
    for step in builder.program.ops_after(op):
        tensors.update(zip(step.results, run_on(step, [tensors[value] for value in step.operands]), strict=True))
    pairs = zip([made] if isinstance(made, Value) else made, op.results, strict=True)
    results = [tensors[new].to(old.dtype) for new, old in pairs]
    if kind.endswith("_"):
        return named["self"].copy_(results[0])
    return results[0] if len(results) == 1 else tuple(results)

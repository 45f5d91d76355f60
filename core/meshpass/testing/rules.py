"""Testing sharding rules by running every split that they allow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from meshpass._torch import tree_leaves
from meshpass.capture import Batch, CapturedModule, capture
from meshpass.distributed import current_world, simulate
from meshpass.hooks import Strategy
from meshpass.ir import Builder, Op, OpDist, Program
from meshpass.ir.builder import copy_program
from meshpass.layout import DistAttr, Partial, ProcessMesh
from meshpass.ops import Choice, PassPartial, Rule, Split
from meshpass.testing.programs import compile_program, run_program

_AXIS = "x"


def check_rules(fn: Callable[..., Any], *tensors: torch.Tensor, ranks: int = 4, tolerance: float = 1e-9) -> set[str]:
    """Run each op of `fn(*tensors)` under each choice of its rule, forward and backward, against PyTorch.

    Use float64, and sizes such as 5 and 3 that leave short and empty shards on four ranks. Floating-point
    tensors get gradients. Returns the kinds of the ops that were split in at least one way.
    """
    model = _Probe(fn, tensors)
    mesh, rules = ProcessMesh.of(**{_AXIS: ranks}), Strategy().registry.rules()
    values = {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    expected = {"loss": (loss := model(None)).detach()}
    if loss.requires_grad:
        loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    expected |= {f"gradient:{name}": gradient for name, gradient in gradients.items()}
    captured = capture(
        CapturedModule(model, None), Batch.of(torch.zeros(1)), gradients, mesh, torch.device("cpu")
    ).program
    captured.inputs.clear()
    values |= {name: state.initial for name, state in captured.states.items() if state.initial is not None}
    checked = set()
    for position, op in enumerate(captured.ops):
        rule = rules.rule(op) if op.origin.module == "subject" else None
        for choice in _choices(rule) if rule else ():
            program = copy_program(captured)
            noise = _force(program, program.ops[position], rule, choice)  # type: ignore[arg-type]
            programs = compile_program(program)

            def run(programs: Any = programs, noise: dict[str, torch.Tensor] = noise) -> dict[str, torch.Tensor]:
                return run_program(programs, values | {name: t[current_world().rank] for name, t in noise.items()})

            for outputs in simulate(run, ranks):
                context = f"{op} under {choice}".replace("{", "(").replace("}", ")") + ": {}"
                torch.testing.assert_close(outputs, expected, rtol=tolerance, atol=tolerance, msg=context.format)
            checked.add(op.kind)
    return checked


class _Subject(nn.Module):
    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = fn


class _Probe(nn.Module):
    """A loss that weighs each element of each result differently."""

    def __init__(self, fn: Callable[..., Any], tensors: tuple[torch.Tensor, ...]) -> None:
        super().__init__()
        self.subject, self.count = _Subject(fn), len(tensors)
        for i, tensor in enumerate(tensors):
            if tensor.is_floating_point():
                self.register_parameter(
                    f"t{i}", nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format))
                )
            else:
                self.register_buffer(f"t{i}", tensor.clone(memory_format=torch.contiguous_format))

    def forward(self, _batch: Any) -> torch.Tensor:
        results = tree_leaves(self.subject(*(getattr(self, f"t{i}") for i in range(self.count))))
        terms = [
            r.double() * torch.arange(1, r.numel() + 1, dtype=torch.float64).cos().reshape(r.shape) for r in results
        ]
        return torch.stack([term.sum() for term in terms]).sum()


def _choices(rule: Rule) -> list[Choice]:
    choices: list[Choice] = [PassPartial(group) for group in rule.linear if group]
    for factor, size in rule.factors.items():
        choices.append(Split(factor))
        if size % 2 == 0 and size > 2:
            choices += [Split(factor, outer=2), Split(factor, inner=2)]
    return choices


def _force(program: Program, op: Op, rule: Rule, choice: Choice) -> dict[str, torch.Tensor]:
    """Fix the op's layouts. Partial operands get terms that cancel, since zeros would hide a wrong rule."""
    op.dist, whole = rule.op_dist(program.mesh, {_AXIS: choice}), DistAttr(program.mesh)
    builder, operands, noise = Builder(program).before(op), list(op.operands), {}
    for position, needed in enumerate(op.dist.operands):
        value = operands[position]
        if needed[_AXIS] == Partial():
            terms = torch.randint(-3, 4, (len(program.mesh.ranks), *value.shape)).to(value.tensor_dtype)
            terms[0] -= terms.sum(0)
            state = program.add_state(f"noise{position}", needed, initial=terms[0])
            noise[state.name] = terms
            operands[position] = builder.call(torch.ops.aten.add.Tensor, value, state.value)
            adder = operands[position].producer
            assert adder is not None
            adder.dist, operands[position].dist = OpDist(program.mesh, (needed, needed), (needed,)), needed
    op.set_operands(operands)
    for value, dist in zip(op.results, op.dist.results, strict=True):
        value.dist = dist
    for state in program.states.values():
        state.value.dist = state.value.dist or whole
    return noise

"""A step whose loss is the caller's eager code: outputs are given to it, and their gradients come back from it.

Usually the program pauses between forward and backward. Micro-batches and pipeline stages interleave the two, so
such a program runs ahead instead: it does its backward at once, for a guess at the gradients of its scalar outputs.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import torch

from meshpass.capture.called_module import KEPT, OUTPUT
from meshpass.capture.paths import CHECK
from meshpass.compiler.check import check
from meshpass.compiler.gradient_flow import GIVEN_AS, carrying_gradient, sources_of_gradient
from meshpass.compiler.partition import RankClass
from meshpass.compiler.shares.own import OwnShares
from meshpass.errors import StrategyError
from meshpass.ir import AFTER_UPDATE, Builder, Job, Op, Program, Value, verify
from meshpass.layout import Shape
from meshpass.layout.symbolic import is_ragged_size, sizes_in, typical
from meshpass.ops import RuleTable

aten = torch.ops.aten

_FOLLOWS_UPDATE = "update.precedes"

_LARGE_OUTPUT = 2**16


@dataclass(frozen=True)
class Caller:
    """What the caller is known to do with the outputs.

    Attributes:
        differentiated: those that its loss has depended on. Until there are any, the compiler guesses.
        dropped: those that it does not read.
        runs_ahead: the program cannot pause.
    """

    differentiated: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    runs_ahead: bool = False


@dataclass
class Lent:
    """The outputs of a program for a `Caller`.

    Attributes:
        reaches: for each output that has a gradient, the parameters and inputs that it reaches.
        differentiated: those of them whose gradients the program takes.
        dropped: the shape and dtype of each output that it leaves out.
        costs: for each output that could be dropped, the matrix products and exchanges that it needs.
    """

    runs_ahead: bool
    reaches: dict[str, frozenset[str]] = field(default_factory=dict)
    differentiated: tuple[str, ...] = ()
    dropped: dict[str, tuple[Shape, torch.dtype]] = field(default_factory=dict)
    costs: dict[str, frozenset[object]] = field(default_factory=dict)

    def spare(self, unread: Collection[str]) -> tuple[str, ...]:
        """Those of the unread outputs that cost something."""
        needed = frozenset().union(*(cost for name, cost in self.costs.items() if name not in unread))
        return tuple(name for name, cost in self.costs.items() if name in unread and not cost <= needed)


def input_gradient(position: int) -> str:
    """The name under which a program gives the gradient of one of the batch's tensors."""
    return f"(gradient {position})"


def lend_outputs(
    program: Program,
    rules: RuleTable,
    samples: Sequence[Value],
    caller: Caller,
    with_gradient: Collection[int],
    synchronised: Collection[str],
    can_repeat: bool,
) -> Lent:
    """Rewrite the program of a rank's share. Unless the call `can_repeat`, no guess may leave anything out."""
    shares, lent = OwnShares(program, rules, samples, synchronised), Lent(caller.runs_ahead)
    for op in shares.ops:
        shares.visit(op)
    for entry in (entry for entry in program.inputs if entry.position in with_gradient):
        for edge in entry.value.users:
            edge.tags[GIVEN_AS] = input_gradient(entry.position or 0)
    outputs = {op["name"]: op for op in program.find("output") if not op["name"].startswith(CHECK)}
    _survey(program, outputs, lent, can_repeat)
    for name in (name for name in caller.dropped if name in lent.costs):
        lent.dropped[name] = outputs[name]["value"].shape, outputs[name]["value"].tensor_dtype
        program.erase(outputs.pop(name))
    lent.differentiated = _chosen(lent, outputs, caller, can_repeat, bool(with_gradient))
    terms = []
    for name, op in outputs.items():
        builder = Builder(program).before(op)
        value = shares.as_own(builder, op["value"])
        if lent.runs_ahead or not lent.differentiated:
            op.set_args(value=shares.leave(builder, value))
            if name in lent.differentiated:
                weight = builder.create("cotangent", [((), torch.float32, None)], value=None, name=name).result
                terms.append(
                    builder.call(aten.mul.Tensor, builder.cast(builder.reshape(value, ()), torch.float32), weight)
                )
        else:
            stand_in = builder.create("give", [((), torch.float32, None)], value=value, name=name).result
            terms += [stand_in] * (name in lent.differentiated)
            program.erase(op)
    if terms:
        builder = Builder(program)
        shares.own.add(total := reduce(lambda a, b: builder.call(aten.add.Tensor, a, b), terms))
        builder.output(shares.leave(builder, total), "loss")
    else:
        for state in program.states.values():
            state.trainable = False
    program.remove_dead_ops()
    program.states = {name: state for name, state in program.states.items() if state.value.users}
    return lent


def _survey(program: Program, outputs: dict[str, Op], lent: Lent, can_repeat: bool) -> None:
    carrying, sources = carrying_gradient(program), sources_of_gradient(program)
    is_spread = lent.runs_ahead or any(
        program.mesh.size(a) > 1 for a in program.mesh.dim_names if a not in program.data_axes
    )
    for name, output in outputs.items():
        value, ops = output["value"], program.upstream([output["value"]])
        if value in carrying and name.startswith((OUTPUT, KEPT)):
            reached = {value}
            for op in reversed(ops):
                if not reached.isdisjoint(op.results):
                    reached.update(operand for operand in op.operands if operand in carrying)
            lent.reaches[name] = frozenset(source for one, source in sources.items() if one in reached)
        if name.startswith(OUTPUT) and can_repeat and not any(map(is_ragged_size, sizes_in(value.shape))):
            # A large one costs even if the loss needs it too, since a pass could otherwise leave parts of it out.
            has_own_cost = (is_spread and value.numel != 1) or typical(value.numel) >= _LARGE_OUTPUT
            lent.costs[name] = frozenset([*(op for op in ops if op.record.flops), *[name] * has_own_cost])


def _chosen(lent: Lent, outputs: dict[str, Op], caller: Caller, can_repeat: bool, has_inputs: bool) -> tuple[str, ...]:
    """The guess is that a model which returns a scalar returns its loss."""
    possible = [name for name in lent.reaches if name in outputs]
    known, scalars = (
        [n for n in possible if n in caller.differentiated],
        [n for n in possible if outputs[n]["value"].numel == 1],
    )
    if not lent.runs_ahead:
        is_returned = any(name.startswith(OUTPUT) for name in scalars)
        return tuple((known or (scalars if is_returned else possible)) if can_repeat else possible)
    if possible and (has_inputs or not scalars or not set(known) <= set(scalars)):
        needs = "The model's arguments need gradients" if has_inputs else "The loss is computed outside the model"
        raise StrategyError(
            f"{needs}, but under pipeline or accumulate_steps backward cannot wait for the script.\n"
            "  Wrap a module that returns the loss, or leave those out and accumulate in the loop."
        )
    return tuple((known or scalars[:1]) if can_repeat else scalars)


def add_any_loss(program: Program) -> None:
    """Have a planner price a model whose loss it cannot see: by its first scalar, or else the sum of its outputs."""
    outputs = [op for op in program.find("output") if op["name"].startswith(OUTPUT)]
    carrying, builder = carrying_gradient(program), Builder(program)
    values = [op["value"] for op in outputs if op["value"] in carrying] or [outputs[0]["value"]]
    sums = [
        builder.call(aten.sum.dim_IntList, builder.cast(value, torch.float32), list(range(len(value.shape))))
        for value in [value for value in values if value.numel == 1][:1] or values
    ]
    builder.output(reduce(lambda a, b: builder.call(aten.add.Tensor, a, b), sums), "loss")
    for op in outputs:
        program.erase(op)
    program.remove_dead_ops()


def can_pause(program: Program) -> bool:
    """Whether every rank has the outputs at the end of its forward."""
    return all(op.layout.mesh == program.mesh for op in program.find("give"))


def leave_update_to_caller(program: Program) -> None:
    """After the step passes: follow a scaled seed, drop the norm, and mark what has to wait for the optimizer."""
    scaled = program.downstream([state.value for state in program.states.values()])
    seeds = [op["value"] for op in program.find("cotangent") if op["value"] in scaled]
    for op in program.find("cotangent"):
        if (seed := op["value"]) in scaled:
            builder = Builder(program).after(op)
            op.result.replace_uses(builder.call(aten.mul.Tensor, op.result, builder.cast(seed, op.result.tensor_dtype)))
        op.set_args(value=None)
        op.dist = replace(op.layout, operands=())
    for op in program.find("give") if seeds else ():
        if GIVEN_AS in op.tags:
            op.set_args(value=Builder(program).before(op).call(aten.div.Tensor, op["value"], seeds[0]))
    for op in program.find("output"):
        if op["name"] == "grad_norm":
            program.erase(op)
    updated = program.downstream([value for op in program.find("update") for value in op.results])
    for op in program.ops:
        if not updated.isdisjoint(op.operands):
            op.tags[_FOLLOWS_UPDATE] = True


def put_off_refreshing(classes: Sequence[RankClass]) -> None:
    """Move what follows from the update into a last job, which runs after the caller's `optimizer.step`."""
    for program in (one.program for one in classes):
        later = {value for op in program.find("update") for value in op.results}
        for op in program.ops:
            if _FOLLOWS_UPDATE in op.tags or not later.isdisjoint(op.operands):
                later.update(op.results)
                op.job = AFTER_UPDATE
                program.insert(op)
        program.schedule.append(Job(AFTER_UPDATE))
        verify(program)
    check(classes)

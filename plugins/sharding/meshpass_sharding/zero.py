"""The pass: shard the stored weights, then the update, then the gradients that it takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from meshpass.plugin import Builder, Context, Op, Phase, PrePass, Program, StrategyError, Value, suggest
from meshpass_sharding.casts import is_narrowing
from meshpass_sharding.gradients import ShardedGradient
from meshpass_sharding.layouts import Slicing
from meshpass_sharding.owners import owners_of
from meshpass_sharding.weights import Gathers, Stored, is_read_only_in_low_precision


@dataclass(frozen=True)
class Zero(PrePass):
    """Stage 1 shards what the optimizer keeps, 2 also the sums of gradients, and 3 also the weights."""

    name = "sharding"
    symbolic_sizes = True
    when = "step"
    after = ("activations chosen",)
    before = ("layouts final",)

    stage: int
    degree: int | None
    axes: Sequence[str] | None = None

    def apply(self, program: Program, context: Context) -> None:
        for axis in self.axes or ():
            if axis not in (known := program.mesh.dim_names):
                raise StrategyError(f"sharding.axes has {axis!r}, which the mesh lacks.\n  {suggest(axis, known)}")
        axes = tuple(dict.fromkeys(self.axes or (*program.data_axes, *program.position_axes)))
        ranks, over = math.prod(map(program.mesh.size, axes)), " x ".join(axes)
        degree = _checked_degree(self.degree or ranks, ranks, over)
        if degree == 1:
            context.note(f"sharding has nothing to do: it is given one rank of {over}")
            return
        _require_separable_optimizer(program)
        slicings = _choose_slicings(program, degree, axes)
        stored = _store_in_shards(list(slicings) if self.stage == 3 else _masters(program, slicings, context), slicings)
        Gathers(program, stored, once_a_step=self.stage < 3).insert()
        # With one micro-batch, stage 1 has no reason to hold on to full gradients.
        in_each_micro_batch = self.stage > 1 or context.strategy.accumulate_steps == 1
        for update in program.find("update"):
            _shard_gradients(program, update, slicings, in_each_micro_batch)
            _shard_update(program, update, slicings, stored)
        groups = f", in each of {ranks // degree} groups" if degree < ranks else ""
        context.note(f"sharding stage {self.stage} over {degree} ranks{groups}")


def _masters(program: Program, slicings: dict[Value, Slicing], context: Context) -> list[Value]:
    """The updated states that the model reads only in low precision, if at all. No rank needs them whole."""
    if updates := program.find("update"):
        context.decisions["sharding.updated"] = frozenset(value.name for op in updates for value in op["parameters"])
    # Evaluation has no update, and should find the weights where training left them.
    updated = context.decisions.get("sharding.updated", ())
    return [value for value in slicings if value.name in updated and is_read_only_in_low_precision(value)]


def _checked_degree(degree: int, ranks: int, over: str) -> int:
    if ranks % degree:
        divisors = [str(number) for number in range(2, ranks + 1) if ranks % number == 0] or ["1"]
        choices = " or ".join(filter(None, [", ".join(divisors[:-1]), divisors[-1]]))
        raise StrategyError(
            f"sharding.degree is {degree}, which does not divide the mesh's {over} size of {ranks}.\n"
            f"  Use {choices}, or leave it out to shard over all of {over}."
        )
    return degree


def _require_separable_optimizer(program: Program) -> None:
    if program.needs_whole_update and not program.whole_parameters:
        raise StrategyError(
            "sharding gives the optimizer slices of each parameter, but this one is not known to be element-wise, "
            "so its update could differ.\n"
            "  Use SGD, the Adam family, Muon or Adafactor, or turn sharding off. If your optimizer does treat each "
            "element alone, set `elementwise = True` on it, and if it treats each parameter alone, "
            "`per_parameter = True`."
        )


def _choose_slicings(program: Program, degree: int, axes: Sequence[str]) -> dict[Value, Slicing]:
    """How to cut each parameter, and each copy of one. Those that the model writes to stay replicated."""
    parameters = {state.source for state in program.states.values() if state.kind == "parameter"}
    written = {op["state"] for op in program.find("write_state") if op.phase is not Phase.AFTER}
    values = [s.value for s in program.states.values() if s.source in parameters and s.value not in written]
    return {value: slicing for value in values if (slicing := Slicing.choose(value, degree, axes))}


def _store_in_shards(values: list[Value], slicings: dict[Value, Slicing]) -> dict[Value, Stored]:
    stored = {value: Stored(value, slicings[value], value.layout) for value in values}
    for value in values:
        value.dist = slicings[value].sharded(value.layout)
    return stored


def _shard_gradients(program: Program, update: Op, slicings: dict[Value, Slicing], in_each_micro_batch: bool) -> None:
    gradients = []
    rebuilt: dict[Value, Value] = {}
    for parameter, gradient in zip(update["parameters"], update["gradients"], strict=True):
        if parameter in slicings:
            sharded = ShardedGradient(program, slicings[parameter], in_each_micro_batch)
            gradient = sharded.shard_of(gradient)
            rebuilt |= sharded.rebuilt
        gradients.append(gradient)
    update.set_args(gradients=gradients)
    for norm in program.find("grad_norm"):
        norm.set_operands([rebuilt.get(value, value) for value in norm.operands])


def _shard_update(program: Program, update: Op, slicings: dict[Value, Slicing], stored: dict[Value, Stored]) -> None:
    """Have the optimizer update shards, and refresh from them whatever stands for the same weights."""
    builder, parameters = Builder(program).after(update), []
    owners = owners_of(program, update)
    for parameter, updated in zip(update["parameters"], update.results, strict=True):
        if (slicing := slicings.get(parameter)) and parameter in owners:
            whole, readers, state = updated.layout, list(updated.users), program.states[parameter.name]
            updated.dist = owners[parameter]
            shard = builder.reshard(updated, slicing.sharded(whole))
            if all(user is update for user in parameter.users):  # A master weight.
                parameter.dist = updated.dist
            else:
                builder.write_state(state, shard if parameter in stored else slicing.gather(builder, shard, whole))
                parameter = program.add_state(f"owned:{state.name}", updated.layout, copy_of=state).value
            _hand_on(program, updated, readers, Stored(shard, slicing, whole), stored)
        elif slicing:
            whole = updated.layout
            if parameter not in stored:
                state = program.states[parameter.name]
                builder.write_state(state, updated)
                parameter = program.add_state(f"shard:{state.name}", slicing.sharded(whole), copy_of=state).value
            readers = list(updated.users)
            updated.dist = parameter.dist
            _hand_on(program, updated, readers, Stored(updated, slicing, whole), stored)
        parameters.append(parameter)
    update.set_args(parameters=parameters)


def _hand_on(program: Program, value: Value, readers: list[Op], source: Stored, stored: dict[Value, Stored]) -> None:
    """Give each reader of an updated weight the shard if that will do, and else the gathered tensor."""
    for op in readers:
        builder = Builder(program).before(op)
        if is_narrowing(op):
            cast = Stored(builder.cast(source.shard, op.result.tensor_dtype), source.slicing, source.whole)
            _hand_on(program, op.result, list(op.result.users), cast, stored)
        elif op.kind == "write_state" and op["state"] in stored:
            op.set_args(value=source.shard)
        else:
            whole = source.slicing.gather(builder, source.shard, source.whole)
            op.set_operands([whole if operand is value else operand for operand in op.operands])

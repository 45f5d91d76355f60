"""Putting casts into the forward program. Backward is derived from it, and so reads the same casts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import torch

from meshpass.plugin import Builder, Context, Op, PrePass, ProcessMesh, Program, Value
from meshpass_amp.policy import CASTABLE, Precision, choose_precisions
from meshpass_amp.section import AmpSection


@dataclass(frozen=True)
class InsertCasts(PrePass):
    """Gives each op its operands in the precision that it is to run in."""

    name = "amp"
    symbolic_sizes = True
    after = ("layouts asked",)
    before = ("precision chosen",)

    options: AmpSection

    def apply(self, program: Program, context: Context) -> None:
        options = self.options
        precisions = choose_precisions(program, options)
        wide = [state for state in program.states.values() if state.value.dtype is torch.float32]
        caster = _Caster(program, options.low)
        if options.level != "o1":
            caster.store_weights_low()
        for op, precision in precisions.items():
            caster.retype(op, precision)
        caster.keep_fragile_weights()
        low = sum(any(value.dtype is options.low for value in op.results) for op in precisions)
        context.note(f"amp {options.level}: {low} of {len(precisions)} forward ops give {options.dtype}")
        if rounded := sum(not state.trainable and state.value.dtype is options.low for state in wide):
            context.note(f"amp stores {rounded} untrained weights in {options.dtype}, without masters")


class _Caster:
    def __init__(self, program: Program, low: torch.dtype) -> None:
        self._program, self._low = program, low
        self._captured = {value: value.dtype for op in program.ops for value in op.operands}
        self._weights = [state.value for state in program.states.values() if state.kind == "parameter"]
        self._weight_views = set(self._weights)
        for op in program.ops:
            is_view = op.record.is_view and len(op.operands) == 1 and op.results[0].dtype is op.operands[0].dtype
            if is_view and op.operands[0] in self._weight_views:
                self._weight_views.update(op.results)
        self._casts: dict[tuple[Value, torch.dtype, ProcessMesh | None], Value] = {}

    def store_weights_low(self) -> None:
        written = {op["state"] for op in self._program.find("write_state")}
        for weight in self._weights:
            if weight.dtype in CASTABLE and weight.users and weight not in written:
                weight.dtype = self._low

    def keep_fragile_weights(self) -> None:
        """A weight that some op reads in float32 is stored so after all, and cast down for its other readers."""
        self._program.remove_dead_ops()
        widened: dict[Value, list[Value]] = {}
        for (value, dtype, _), cast in self._casts.items():
            if value.producer is None and cast.users and dtype is self._captured[value] is torch.float32:
                widened.setdefault(value, []).append(cast)
        position = {op: index for index, op in enumerate(self._program.ops)}
        for weight, casts in widened.items():
            weight.dtype = torch.float32
            for user in sorted(weight.users, key=position.__getitem__):
                if not user.record.is_cast:
                    user.set_operands([self._cast(v, self._low, user) if v is weight else v for v in user.operands])
            for cast in casts:
                cast.replace_uses(weight)

    def retype(self, op: Op, precision: Precision) -> None:
        """Cast the operands of `op`, and give its results the dtypes that follow."""
        wanted = self._operand_dtypes(op, precision)
        operands = [self._cast(value, dtype, op) for value, dtype in zip(op.operands, wanted, strict=True)]
        changed = wanted != [self._captured[value] for value in op.operands]
        self._stay_with_weight(op)
        op.set_operands(operands)
        if changed:
            for result, dtype in zip(op.results, self._result_dtypes(op), strict=True):
                result.dtype = dtype

    def _operand_dtypes(self, op: Op, precision: Precision) -> list[torch.dtype | None]:
        kept = [op[name] for name in op.record.keeps_dtype]
        floats = [value for value in op.operands if value.dtype in CASTABLE and value not in kept]
        if precision is Precision.AS_CAPTURED or not floats:
            return [self._captured[value] for value in op.operands]
        if precision is not Precision.FOLLOW:
            common = self._low if precision is Precision.LOW else torch.float32
        elif op.record.promotes:
            # As in torch, a 0-d tensor does not widen a larger one. Without a cast, backward keeps the narrow operand.
            common = _widest([value for value in floats if value.shape] or floats)
            floats = [value for value in floats if value in self._weight_views and common is torch.float32]
        else:
            common = _widest(floats)
        return [common if value in floats else value.dtype for value in op.operands]

    def _result_dtypes(self, op: Op) -> list[torch.dtype | None]:
        if op.target is None:
            return [op.operands[0].dtype for _ in op.results]
        trial = Builder(self._program).call_op(op.target, **op.args)
        self._program.erase(trial)
        return [value.dtype for value in trial.results]

    def _stay_with_weight(self, op: Op) -> None:
        """An op runs where its annotated weight lies, which a cast between the two would hide."""
        meshes = [v.dist.mesh for v in op.operands if v.producer is None and v in self._weight_views and v.dist]
        if op.mesh is None and meshes and meshes[0] != self._program.mesh:
            op.mesh = meshes[0]

    def _cast(self, value: Value, dtype: torch.dtype | None, user: Op) -> Value:
        """`value` in `dtype`: made for its first user, in the first phase that has the value, and then shared."""
        if dtype is None or value.dtype is dtype:
            return value
        view = value.producer if value in self._weight_views else None
        # Each mesh casts a weight for itself, unless the user has said where the weight lies.
        mesh = user.mesh if value.producer is None and value.dist is None else None
        if (value, dtype, mesh) in self._casts:
            return self._casts[value, dtype, mesh]
        if view is not None:
            # The view of a cast weight, since the cast of a view would be repeated in each micro-batch.
            source = self._cast(view.operands[0], dtype, user)
            twin = Builder(self._program).before(user).like(view).clone(view, [source])
            for old, new in zip(view.results, twin.results, strict=True):
                new.dtype, self._casts[old, dtype, None] = dtype, new
        else:
            builder = Builder(self._program).before(user, phase=self._program.phase_of(value), mesh=mesh)
            self._casts[value, dtype, mesh] = builder.call(torch.ops.aten._to_copy.default, value, dtype=dtype)
        return self._casts[value, dtype, mesh]


def _widest(values: list[Value]) -> torch.dtype:
    return reduce(torch.promote_types, (value.tensor_dtype for value in values))

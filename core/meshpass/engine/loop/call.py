"""One call of the model, as a node of the script's autograd graph."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from meshpass._torch import tree_leaves, tree_map_only, version, without_subclasses
from meshpass.capture import Batch, Task
from meshpass.capture.called_module import OUTPUT, WRITTEN, batch_of_call
from meshpass.compiler.lending import input_gradient
from meshpass.compiler.loss_terms import LOSS_COUNT
from meshpass.distributed.consistency import all_or_none, check_same_call, digest, meet, require_same
from meshpass.engine.loop.halves import Halves, Reduced
from meshpass.engine.loop.outputs import deferred, watch
from meshpass.engine.loop.stepper import WATCHED_CALLS, CallStepper, DrawKeys, Habits
from meshpass.errors import CaptureError, MeshpassError, RankError
from meshpass.layout.symbolic import at

Cotangents = Mapping[str, torch.Tensor | None]


def call_model(
    stepper: CallStepper, path: str, args: tuple[Any, ...], kwargs: dict[str, Any], differentiates: bool
) -> Any:
    """The output of the module at `path` for this rank's samples. Collective."""
    kind = stepper.world.device.type
    task: Task = "train" if differentiates else "predict"
    autocast = (kind, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
    try:
        batch = batch_of_call(path, args, kwargs, autocast)
    except MeshpassError as error:
        with stepper.compiled_code():
            stepper.fail_together(error, task)
    habits = stepper.habits(batch, task)
    if habits.is_eager and not stepper.view.is_spread:
        return _with_first_ranks_buffers(stepper, call_eagerly(stepper, path, args, kwargs))
    try:
        call = Call(stepper, batch, task, habits, autocast == (kind, torch.float16))
    except CaptureError as error:
        if stepper.view.is_spread or len(stepper.in_force.mesh.ranks) > stepper.data_size:
            raise
        reason = str(error).splitlines()[0]
    else:
        return call.output(batch)
    output = all_or_none(stepper.world, lambda: call_eagerly(stepper, path, args, kwargs))
    habits.is_eager = True
    stepper.warn(
        f"The model runs eagerly, as under DDP, and the strategy does not apply to this call.\n  {reason}", reason
    )
    return _with_first_ranks_buffers(stepper, output)


def _with_first_ranks_buffers(stepper: CallStepper, output: Any) -> Any:
    check_same_call(stepper.world, "an eager call")
    for entry in stepper.store.subject.tensors.values():
        if not entry.is_parameter:
            # Backward may have saved it, and would refuse a write that it can see.
            entry.tensor.data.copy_(stepper.store.shards.broadcast(entry.tensor.detach().contiguous().clone(), 0))
    return output


def call_eagerly(stepper: CallStepper, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same from the model itself, which has to have its full weights."""
    if torch.is_grad_enabled():
        stepper.gradients.start_forward(stepper.trainable())
    device = stepper.world.device
    if any(isinstance(leaf, torch.Tensor) and leaf.device != device for leaf in tree_leaves((args, kwargs))):
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    with stepper.routes.lifted():
        return stepper.store.subject.model.get_submodule(path)(*args, **kwargs)


class _Compiled(torch.autograd.Function):
    """Forward has run already. `tie` stands for the parameters."""

    @staticmethod
    def forward(context: Any, call: Call, outputs: dict[str, torch.Tensor], tie: Any, *inputs: torch.Tensor) -> Any:
        context.call, context.names = call, list(outputs)
        context.set_materialize_grads(False)
        return tuple(tensor.data for tensor in outputs.values())

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        return None, None, None, *context.call.backward(dict(zip(context.names, cotangents, strict=True)))


class Call:
    """Runs forward when it is made, and again if backward or the script wants something that the first run left out.

    Attributes:
        is_stale: a weight that it used has been updated since.
    """

    def __init__(self, stepper: CallStepper, batch: Batch, task: Task, habits: Habits, may_underflow: bool) -> None:
        self._stepper, self._task, self._may_underflow = stepper, task, may_underflow
        self._inputs = [batch.tensors[position] for position in batch.with_gradient]
        self._late: dict[str, torch.Tensor] | None = None
        self.is_stale = False
        with stepper.compiled_code():
            # Copies, since the script may refill its tensors before backward.
            self._batch = batch.with_tensors([tensor.detach().clone() for tensor in batch.tensors])
            self._habits, self._number = habits, stepper.next_call(habits)
            self._keys = DrawKeys(self._number)
            self.halves = stepper.start(self._batch, task, self._keys, self._habits.weights, self._habits)
        self._habits.last = self.halves.split.lent
        self._guards = self.halves.running.guards[0]
        self._values, self._versions = self._guards.values(), self._weight_versions()
        stepper.gradients.start_forward(stepper.trainable(task))
        stepper.waiting.add(self)

    def output(self, given: Batch) -> Any:
        """What the model returns. Its assignments to Python state, and its writes to the arguments, are made too."""
        stepper, halves = self._stepper, self.halves
        outputs, lent = self._joined(halves), halves.split.lent
        self._guards.write(outputs, stepper.world.device)
        for position, tensor in enumerate(given.tensors):
            if (values := outputs.get(f"{WRITTEN} {position})")) is not None:
                tensor.copy_(values)
        stepper.logs.pop(LOSS_COUNT, None)
        self._log(outputs)
        if self._habits.calls <= WATCHED_CALLS:
            for name in lent.costs.keys() & outputs.keys():
                watch(outputs[name], partial(self._habits.read.add, name))
        for name, (shape, dtype) in lent.dropped.items():
            sizes = at(shape, next(iter(halves.sizes.values.values())))
            outputs[name] = deferred(
                sizes, dtype, stepper.world.device, name in lent.reaches, partial(self._compute, name)
            )
        form = halves.running.plan.compiled.output
        assert form is not None
        return form.rebuild(outputs)

    def _joined(self, halves: Halves) -> dict[str, torch.Tensor]:
        outputs, halves.outputs = halves.outputs, {}
        carrying = {name: outputs[name] for name in halves.split.lent.reaches if name in outputs}
        if carrying:
            joined = _Compiled.apply(self, carrying, self._stepper.gradients.tie, *self._inputs)  # type: ignore[no-untyped-call]
            outputs.update(zip(carrying, joined, strict=True))
        return outputs

    def _log(self, outputs: Mapping[str, torch.Tensor]) -> None:
        self._stepper.logs.update({name: t for name, t in outputs.items() if name[0] != "(" and name != "loss"})

    def _weight_versions(self) -> list[int]:
        with without_subclasses():
            return list(map(version, self.halves.split.tensors))

    def _compute(self, name: str) -> torch.Tensor:
        """An output that was dropped."""
        if self._late is None:
            stepper, what = self._stepper, f"The model's output{name.removeprefix(OUTPUT)[:-1]}"
            why = f"{what} was not read in the first {WATCHED_CALLS} calls, so it is no longer computed"
            remedy = f"Read it, on any rank, in one of the first {WATCHED_CALLS} calls."
            if self.is_stale:
                raise MeshpassError(f"{why}, and the weights have been updated since this one.\n  {remedy}")
            with stepper.compiled_code():
                meet(stepper.world, "a late output", stepper.in_force.strategy.timeout, why, remedy)
                self._habits.caller = replace(self._habits.caller, dropped=())
                twin = object.__new__(Call)
                vars(twin).update(vars(self), halves=self._repeated(self._habits.weights, why, remedy))
            stepper.waiting.add(twin)
            with torch.set_grad_enabled(self._task == "train"):
                self._late = twin._joined(twin.halves)
        return self._late[name]

    def _repeated(self, weights: dict[str, float], why: str, remedy: str) -> Halves:
        """Forward once more, as it was then. Collective."""
        stepper, first = self._stepper, self.halves

        def require_repeatable() -> bool:
            if first.running.checks.islands:
                raise MeshpassError(f"{why}. Forward cannot run again for it, since it has an island.\n  {remedy}")
            if self._weight_versions() != self._versions:
                raise MeshpassError(f"{why}. Forward cannot run again for it: a weight has changed.\n  {remedy}")
            stepper.capturer.see(self._batch)
            now = self._guards.values() if self._guards.hold() else None
            return now is not None and all(now.get(path) is value for path, value in self._values.items())

        is_unchanged = all_or_none(stepper.world, require_repeatable)
        capture = replace(first.running.plan.compiled.captures[0], guards=self._guards)
        tensors = stepper.store.tensors
        now = {name: tensors[name].clone() for name in first.buffers}
        try:
            for name, before in first.buffers.items():
                tensors[name].copy_(before)
            stepper.view.note_unedited()
            with nullcontext() if is_unchanged else stepper.capturer.pinning(capture, self._values):
                return stepper.start(self._batch, self._task, self._keys, weights, self._habits)
        finally:
            for name, latest in now.items():
                tensors[name].copy_(latest)
            stepper.view.note_unedited()

    def backward(self, cotangents: Cotangents) -> list[torch.Tensor | None]:
        """Add to the parameters' gradients, and return those of the inputs. Collective."""
        stepper, given = self._stepper, {name: one for name, one in cotangents.items() if one is not None}
        if torch.is_grad_enabled():
            raise MeshpassError(
                "create_graph=True asks for the gradient of a compiled backward.\n"
                "  Take that gradient inside the forward of the module that you parallelize, and return the penalty."
            )
        wanted = stepper.gradients.wanted()
        with stepper.compiled_code():
            used, factor = self._agree(given)
            self._habits.read.update(used)
            reduced = self._reduced(given, used, factor)
            halves = self.halves
            reached = frozenset[str]().union(*(halves.split.lent.reaches[name] for name in used))
            names = filter(
                (reached if wanted is None else reached.intersection(wanted)).__contains__, halves.split.layouts
            )
            stepper.gradients.add_reduced(halves.used(list(names)), reduced, halves.split)
        stepper.finished[halves.split] = halves
        outputs, halves.outputs = halves.outputs, {}
        self._log(outputs)
        found = [
            outputs.get(name) if name in reached else None for name in map(input_gradient, self._batch.with_gradient)
        ]
        return [one if one is None else one.to(like.device) for one, like in zip(found, self._inputs, strict=True)]

    def _agree(self, given: Mapping[str, torch.Tensor]) -> tuple[list[str], float | None]:
        """The outputs that have a gradient on some rank and, if all ranks have one, the factor on a run ahead."""
        world, halves, factor = self._stepper.world, self.halves, None
        if halves.split.lent.runs_ahead and given.keys() <= halves.weights.keys():
            ratios = {given[name].item() / weight if name in given else 0.0 for name, weight in halves.weights.items()}
            factor = ratios.pop() if len(ratios) == 1 else None
        is_changed = self.is_stale or self._weight_versions() != self._versions
        rows = check_same_call(world, "backward", [self._number, digest(list(given)), digest(factor), is_changed])
        require_same([row[0] for row in rows], RankError, "calls in backward", "Build the loss alike on every rank.")
        if any(row[3] for row in rows):
            raise MeshpassError(
                "A weight was updated or written to between a forward and its backward.\n"
                "  Call backward before the optimizer's step, or call the model again."
            )
        used = list(given)
        if any(row[1] != rows[0][1] for row in rows):
            used = sorted(set[str]().union(*world.gather_objects(used)))
        is_common = all(row[2] == rows[0][2] for row in rows) and (factor == 1 or not self._may_underflow)
        return used, factor if is_common else None

    def _reduced(self, given: Mapping[str, torch.Tensor], used: list[str], factor: float | None) -> Reduced:
        habits, lent = self._habits, self.halves.split.lent
        is_covered = set(used) <= set(lent.differentiated)
        if not is_covered:
            habits.caller = replace(habits.caller, differentiated=tuple(sorted({*habits.caller.differentiated, *used})))
        if lent.runs_ahead and factor is not None and self.halves.can_go_on:
            return self.halves.scaled(factor)
        if lent.runs_ahead:
            own = {
                name: given[name].item() if name in given and given[name].numel() == 1 else 0.0 for name in lent.reaches
            }
            why = "Under pipeline or accumulate_steps backward has run already, for another loss than the script's"
            self.halves = self._repeated(
                own, why, "Call backward once, on the model's loss times a number that all ranks share."
            )
            everyone = self._stepper.world.gather_objects(own)
            if all(theirs == own for theirs in everyone):
                habits.weights = {name: weight for name, weight in own.items() if weight and math.isfinite(weight)}
            else:
                self._stepper.warn(
                    "The ranks weigh the model's loss differently. Under pipeline or accumulate_steps, each such "
                    "step is computed twice.\n  Pass the weight to the model, and multiply there.",
                    "weights",
                )
            return self.halves.scaled(1)
        if not is_covered or not self.halves.can_go_on:
            why = (
                "Backward runs a second time"
                if is_covered
                else "The loss uses another output than the model's own loss"
            )
            self.halves = self._repeated({}, why, "Add the losses up and call backward once, straight after forward.")
        return self.halves.backward(given)

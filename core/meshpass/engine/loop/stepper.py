"""Choosing the program for a call of the model, from what the script has been seen to do with its outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from meshpass._torch import outside_checkpoints, tree_leaves, without_subclasses
from meshpass.capture import Batch, Task
from meshpass.capture.called_module import opened
from meshpass.codegen.executor import Update
from meshpass.compiler.lending import Caller, Lent
from meshpass.distributed.faults import reporting_faults
from meshpass.engine.batches import Compared, share_leaders
from meshpass.engine.loop.gradients import Gradients
from meshpass.engine.loop.halves import Halves, Reduced, Split
from meshpass.engine.loop.loans import Loans
from meshpass.engine.loop.routes import Routes
from meshpass.engine.plan_cache import Wanted
from meshpass.engine.running import RunningPlan
from meshpass.engine.stepper import Stepper
from meshpass.errors import BatchError, CaptureError
from meshpass.hooks import BATCH_AXIS

WATCHED_CALLS = 3
_CALLS_A_STEP = 2**20


@dataclass
class Habits:
    """What the script does with the outputs of one kind of call.

    Attributes:
        read: the outputs that this rank has used in the first calls.
        is_eager: the model cannot be captured for such a call.
        weights: the last gradients of the scalar outputs, with which a program that runs ahead starts.
    """

    caller: Caller = field(default_factory=Caller)
    calls: int = 0
    read: set[str] = field(default_factory=set)
    weights: dict[str, float] = field(default_factory=dict)
    last: Lent | None = None
    is_eager: bool = False


@dataclass
class DrawKeys:
    """What keys a call's random draws: its number, or one that it drew from torch's generator on the host."""

    number: int
    drawn: int | None = None


class CallStepper(Stepper):
    """Runs programs in parts: forward at the call, backward under autograd, and the rest after the optimizer's step.

    Attributes:
        waiting: the calls whose backward may still come.
        finished: for each program that has given gradients since the last update, its latest run.
    """

    def __init__(self, *args: Any) -> None:
        self._reduced: list[Reduced] = []
        super().__init__(*args)
        self._view.leaves_plain_weights = True
        self._may_vote = False  # The script's own code runs between forward and the update.
        self.store, self.world, self.view = self._store, self._world, self._view
        self.gradients = Gradients(self._store)
        self.routes, self._loans = Routes(), Loans(self.runtime.buckets)
        self._trainable: tuple[object, tuple[str, ...]] = None, ()
        self.logs: dict[str, torch.Tensor] = {}
        self.waiting: WeakSet[Any] = WeakSet()
        self.finished: dict[Split, Halves] = {}
        self._habits: dict[Hashable, Habits] = defaultdict(Habits)
        self._splits: WeakKeyDictionary[RunningPlan, Split] = WeakKeyDictionary()
        self._calls = (0, 0)
        self._keys, self._weights = DrawKeys(0), dict[str, float]()
        self._started: Halves | None = None
        self._caller = Caller()

    @property
    def data_size(self) -> int:
        """How many ranks' gradients are averaged."""
        return self.in_force.shares.size(BATCH_AXIS)

    @contextmanager
    def compiled_code(self) -> Iterator[None]:
        """The script's modes are part of a program, and must not act on it again."""
        kind = self.world.device.type
        with (
            reporting_faults(self.world, self.in_force.strategy.timeout),
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
            torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext(),
            torch.enable_grad(),
            outside_checkpoints(),
            self.routes.lifted(),
        ):
            yield

    def trainable(self, task: Task = "train") -> tuple[str, ...]:
        """As under DDP, a parameter gets a gradient whichever optimizer holds it."""
        subject = self.store.subject
        if task == "train" and self._trainable[0] != (key := (flags := subject.gradient_flags(), self.view.revision)):
            self._trainable = key, tuple(n for n in compress(subject.tensors, flags) if subject.tensors[n].is_parameter)
        return self._trainable[1] if task == "train" else ()

    def has_gradients(self, module: nn.Module, arguments: Any) -> bool:
        """Whether one of the module's parameters or arguments asks for one."""
        with without_subclasses():
            if any(parameter.requires_grad for parameter in module.parameters()):
                return True
            return any(getattr(leaf, "requires_grad", False) is True for leaf in tree_leaves(opened(arguments)))

    def may_draw(self, module: nn.Module) -> bool:
        """Whether a call without gradients needs a program all the same, to draw what a call with them would."""
        if not module.training or self.view.is_gathered:
            return False
        has_dropout = any(isinstance(one, nn.Dropout) and one.p and one.training for one in module.modules())
        return has_dropout or any(split.draws for split in self._splits.values())

    def habits(self, batch: Batch, task: Task) -> Habits:
        """Those for calls like this one."""
        return self._habits[batch.signature(sizes=False), task, self.store.subject.model.training]

    def next_call(self, habits: Habits) -> int:
        """Count a call, and return its number. Collective."""
        if habits.calls == WATCHED_CALLS and habits.last is not None:
            read = set[str]().union(*self.world.gather_objects(habits.read))
            spare = self.world.gather_objects(habits.last.spare(habits.last.costs.keys() - read))[0]
            habits.caller = replace(habits.caller, dropped=spare)
        habits.calls += 1
        steps, count = self._calls
        self._calls = self.runtime.steps, (count + 1 if steps == self.runtime.steps else 1)
        return self.runtime.steps * _CALLS_A_STEP + self._calls[1]

    def start(self, batch: Batch, task: Task, keys: DrawKeys, weights: dict[str, float], habits: Habits) -> Halves:
        """Run forward. `weights` are for a program that runs ahead. Collective."""
        self._keys, self._weights, self._caller = keys, weights, habits.caller
        try:
            self._run_checked(batch, task, True)
            assert self._started is not None
            return self._started
        finally:
            self._runs, self._started = self._runs + 1, None

    def _run_once(self, running: RunningPlan, batch: Batch, task: Task, local: bool) -> dict[str, torch.Tensor]:
        if running not in self._splits:
            self._splits[running] = Split(running.plan.compiled, self.store)
        self._started = Halves(
            running,
            self._splits[running],
            self.store,
            self._key_for(self._splits[running]),
            self._reduced,
            self._loans,
            1 / self.data_size,
        )
        try:
            return self._started.forward(batch, self._weights)
        finally:
            self.view.note_unedited()

    def _key_for(self, split: Split) -> int:
        """A script that restores the generator's state, as `checkpoint` does, expects the same draws again."""
        keys, shares = self._keys, self.in_force.shares
        if keys.drawn is None and split.draws:
            keys.drawn = int(torch.randint(2**62, (), device="cpu"))
        if self.world.size > self.data_size:
            keys.drawn = self.world.gather_numbers([keys.drawn or 0])[share_leaders(shares)[self.world.rank]][0] or None
        return keys.drawn or keys.number

    def _updater(self) -> Update:
        reduced = self._reduced
        return lambda names, gradients, *flags: reduced.append(
            Reduced(dict(zip(names, gradients, strict=True)), *flags)
        )

    def _require_work(self, task: Task) -> None:
        """An argument alone may need a gradient."""

    def _wanted(self, batch: Batch, task: Task, fewest: int | None) -> Wanted:
        return Wanted(batch, task, self.trainable(task), fewest, False, self._caller if fewest else None)

    def _fewest_if_apart(self, compared: Compared, task: Task) -> int | None:
        if 0 in compared.sizes:
            raise BatchError(f"Data rank {compared.sizes.index(0)} has no samples.\n  Skip the call on every rank.")
        return super()._fewest_if_apart(compared._replace(can_be_joined=False), task)

    def _note_left_out(self, running: RunningPlan) -> None:
        if (
            outside := list(running.guards[0].assumptions.outside_parameters)
            if running.plan.global_program.find("cotangent")
            else ()
        ):
            self._adopted = None
            raise CaptureError(
                f"forward uses {outside[0]}, which needs a gradient and is neither a parameter nor an argument.\n"
                "  Make it one of those, or detach it."
            )

"""Choosing, with the other ranks, the program for a batch, and running it."""

from __future__ import annotations

import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch

from meshpass._torch import steps_unobserved
from meshpass.capture import Batch, Capturer, Task
from meshpass.capture.paths import CHECK
from meshpass.codegen import Graphs, Runtime, runtime_for
from meshpass.codegen.executor import Update
from meshpass.compiler import Compiled, Request, compile_step
from meshpass.cost import Cluster
from meshpass.distributed.consistency import all_or_none, check_same_call, digest, require_same
from meshpass.engine.batches import (
    Compared,
    Glance,
    check_contents,
    compare_batches,
    gather_shares,
    refuse_other_glances,
    share_leaders,
)
from meshpass.engine.data import Delivery
from meshpass.engine.gathers import warnings_of
from meshpass.engine.plan import Plan
from meshpass.engine.plan_cache import PlanCache, Wanted
from meshpass.engine.plan_maker import PlanMaker
from meshpass.engine.planning import Workbench
from meshpass.engine.resolution import InForce, resolve_together
from meshpass.engine.running import RunningPlan
from meshpass.engine.steady import Steady
from meshpass.engine.timing import median_seconds, scratch_store
from meshpass.errors import BatchError, MeshpassError, MeshpassWarning, RankError, StrategyError
from meshpass.hooks import BATCH_AXIS, Strategy, chosen_backend, home_for
from meshpass.ir.shape_cache import age_shape_caches
from meshpass.layout import ProcessMesh
from meshpass.state.followers import Followers
from meshpass.state.left_out import LeftOut
from meshpass.state.model_view import ModelView
from meshpass.state.step_hooks import Gradients, HookedStep, require_same_replicas
from meshpass.state.store import Store

CACHED_PLANS = 32
_EDITED, _HOOKED, _UNSTEADY = 1, 2, 4
_RECENT_STEPS, _TOO_MANY_COMPILATIONS = 32, 16


_INSTALL_CUDA = "\n  Install meshpass-cuda, with `pip install ./plugins/cuda` in the checkout."


class _Summary(NamedTuple):
    """What each rank tells the others before a step. Ranks that compute their shares apart may differ in `program`."""

    program: int = 0
    common: int = 0
    flags: int = 0
    settings: int = 0
    glance: int = 0
    samples: int = 0


class Stepper:
    """Keeps the most recently used plans. A step that reuses one costs a tiny exchange, or in a streak a vote."""

    def __init__(
        self, store: Store, view: ModelView, in_force: InForce, capturer: Capturer, seed: int, is_trial: bool = False
    ) -> None:
        self._store, self._view, self.in_force, self.capturer = store, view, in_force, capturer
        self._world, self._optimizer = store.shards.world, store.optimizer.local
        self._torch_optimizer = self._optimizer.optimizer if self._optimizer else None
        self.followers = Followers(store, view, in_force.strategy)
        self.runtime = runtime_for(in_force.strategy, self._world, seed, self._updater())
        self.runtime.early = store.optimizer.use_home(home_for(in_force.strategy, self._world.device))
        self.claim: Callable[[], None] = lambda: None
        self._steady, self._has_voted, self._may_vote = Steady(store, view, self.runtime), False, not is_trial
        self._is_trial, self._revision = is_trial, view.revision
        self._glance, self._left_out = Glance(), LeftOut()
        self._generation, self._is_hooked, self._needs_totals = store.generation, False, False
        self._hooked: list[HookedStep] = []
        self._adopted: RunningPlan | None = None
        self._decisions: dict[str, Any] = {}
        self._warned: set[str] = set()
        self._written: set[str] = set()
        self._runs = self._samples = 0
        self._maker = PlanMaker(self.runtime, self._compile)
        self.plans = PlanCache(self._world, capturer, self._maker)
        self._fewest: dict[Task, int] = {}
        """For the tasks whose shares are computed apart, the samples of the smallest share in the last step."""
        self._averaged: set[Task] = set()
        self._compiled_at: deque[int] = deque(maxlen=_TOO_MANY_COMPILATIONS)

    @property
    def last_plan(self) -> Plan | None:
        """The plan that ran last."""
        return None if self._adopted is None else self._adopted.plan

    def _updater(self) -> Update:
        # Generated code holds the runtime until its plan is let go of, so nothing here may hold the plans.
        optimizer, followers, stepper = self._optimizer, self.followers, weakref.proxy(self)

        def update(names: Sequence[str], gradients: Sequence[torch.Tensor], scale: Any, skip: Any) -> None:
            if optimizer is not None and stepper.runtime.is_wanted():
                optimizer.update(names, gradients, scale, skip)
                if followers:
                    followers.follow(skip)

        return update

    def plan(self, batch: Any, cluster: Cluster | None, record_passes: bool) -> Plan:
        """The training plan for a global batch, compiled without the other ranks if need be."""
        parsed = Batch.of(batch, self.capturer.subject.keywords)
        strategy, mesh, decisions = self.in_force.strategy, self.in_force.mesh, self._decisions
        if not self.in_force.is_resolved("train"):
            resolution = Workbench(self._open_request(parsed, "train"), self._torch_optimizer, cluster).resolve()
            strategy, cluster = resolution.strategy, cluster or resolution.cluster
            mesh, decisions = strategy.process_mesh(len(self.in_force.first_mesh.ranks)), {}
        if cluster is None and not record_passes and (cached := self._cached(parsed, "train", None, is_static=True)):
            return cached.plan
        request = replace(self._request(parsed, "train", strategy, mesh, decisions), record_passes=record_passes)
        if cluster is not None:
            cluster.require_room_for(len(request.mesh.ranks))
            # Only the passes read this, so the process need not have such a device.
            request = replace(request, device=torch.device(cluster.device))
        return self._warn_of(self._plan_of(compile_step(request), cluster))

    def resolve(self, batch: Any, task: Task, local: bool) -> None:
        """Have the strategy ready for a task, by resolving it on this batch if need be. Collective."""
        if self.in_force.is_resolved(task):
            return
        world, shares = self._world, self.in_force.shares
        parsed = all_or_none(world, lambda: self._checked(batch, task, local))
        self._take_edits()
        compared = compare_batches(world, shares, parsed, local)
        check_contents(world, shares, parsed, local, not compared.can_be_joined)
        whole = parsed.resized(sum(compared.sizes)) if local and parsed.has_only_samples else parsed
        request = all_or_none(world, lambda: self._open_request(whole, task))

        def timer(strategy: Strategy, steps: int) -> float:
            given = (gather_shares(world, shares, parsed, compared.can_be_joined) if local else parsed).unflatten()
            return median_seconds(world, lambda: self._step_on_copies(strategy, given, task), steps)

        self.in_force.adopt(resolve_together(world, request, self._torch_optimizer, timer), request, world)
        self.plans.clear()
        self._adopted, self._decisions = None, {}

    def _step_on_copies(self, strategy: Strategy, batch: Any, task: Task) -> Callable[[], Plan]:
        store, in_force = scratch_store(self._store), InForce(strategy, strategy.process_mesh(self._world.size))
        trial = Stepper(store, ModelView(store), in_force, self.capturer, self.runtime.seed, is_trial=True)
        return lambda: trial.run(batch, task, False)[2]

    def ready(self, batch: Any, task: Task, local: bool, may_vote: bool = False) -> tuple[Batch, bool, RunningPlan]:
        """The batch, whether it is still a share, and its plan, with the store arranged for that. Collective.

        With `may_vote`, the ranks may not have agreed on it yet.
        """
        self.claim()
        world, shares, fewest = self._world, self.in_force.shares, self._fewest.get(task) if local else None
        parsed, running, own = self._look(batch, task, local, may_vote)
        leaders = share_leaders(shares) if local and parsed is not None else [0] * world.size
        may_switch = fewest is not None and world.size == shares.size(BATCH_AXIS) and not self._store.has_sources
        self._has_voted = False
        if (
            parsed is not None
            and running
            and not own.flags
            and self._steady.can_go_along(running, parsed, local, may_switch)
        ):
            self._steady.go_along(
                (running, parsed, local), (own.common, own.settings), (own.program, own.glance), leaders
            )
            self._has_voted = True
            return parsed, local, self._arranged_for(running, task, is_hooked=False)
        try:
            table = list(map(_Summary._make, check_same_call(world, f"{task}{' (local=True)' * local}", own)))
        except MeshpassError:
            if own.samples:
                self._glance.undo()
            raise
        is_settled = all(
            (row.common, row.settings) == (own.common, own.settings)
            and row.program == table[leader].program != 0
            and row.glance == table[leader].glance
            and not row.flags & _EDITED
            for row, leader in zip(table, leaders, strict=True)
        )
        self._samples = sum(table[leader].samples for leader in set(leaders))
        if fewest is not None and fewest != min(self.in_force.strategy.accumulate_steps, *(r.samples for r in table)):
            is_settled = False
        if parsed is None or running is None or not is_settled:
            parsed, local, running = self._prepare(batch, task, local)
            refuse_other_glances([row.glance for row in table], leaders)
        elif not any(row.flags for row in table):
            self._steady.note_calm(running, parsed, local)
        if local and not self._takes_shares(running):
            parsed, local = gather_shares(world, self.in_force.shares, parsed), False
        return parsed, local, self._arranged_for(running, task, any(row.flags & _HOOKED for row in table))

    def _look(
        self, batch: Any, task: Task, local: bool, may_vote: bool
    ) -> tuple[Batch | None, RunningPlan | None, _Summary]:
        """What this rank can tell by itself. An error is raised again on the slow way, where every rank hears of it."""
        parsed = running = None
        own, data_size = _Summary(flags=_UNSTEADY), self.in_force.shares.size(BATCH_AXIS)
        fewest = self._fewest.get(task) if local else None
        with suppress(Exception):
            parsed = self._checked(batch, task, local)
            is_hooked = self._optimizer is not None and not all(map(steps_unobserved, self._optimizer.members))
            flags = _HOOKED * is_hooked | _EDITED * bool(self._view.edited())
            glance = self._glance.of(parsed.tensors) if self._world.size > 1 else 0
            own = _Summary(0, 0, flags | _UNSTEADY, 0, glance, parsed.size)
            joins = local and fewest is None and data_size > 1
            whole = parsed.resized(parsed.size * data_size) if joins else parsed
            if (parsed.has_only_samples or not joins) and (running := self._cached(whole, task, fewest)):
                is_steady = (
                    may_vote
                    and self._steady.can_repeat(running)
                    and (not local or self._takes_shares(running))
                    and (fewest is None or self.in_force.strategy.accumulate_steps == fewest <= parsed.size)
                    and not self._world.errands.failures
                )
                common = running.digest if fewest is None else running.crossing
                settings = self._settings(parsed, local, fewest is not None, running)
                own = _Summary(running.digest, common, flags | _UNSTEADY * (not is_steady), settings, *own[4:])
        return parsed, running, own

    def _takes_shares(self, running: RunningPlan) -> bool:
        is_apart = running.plan.compiled.form.fewest is not None
        return is_apart or (running.feed.takes_shares and self.in_force.takes_shares)

    def _arranged_for(self, running: RunningPlan, task: Task, is_hooked: bool) -> RunningPlan:
        if running is not self._adopted:
            self._adopt(running)
        if self._generation != self._store.generation:
            self._generation = self._store.generation
            for other in self.plans:
                other.release()
        for guards in running.guards:
            guards.feed()
        if self._optimizer is not None and task == "train":
            self._store.optimizer.take_edits()
            if self.followers:
                self.followers.prepare()
            self._is_hooked = is_hooked
        return running

    def _settings(self, batch: Batch, local: bool, is_apart: bool, running: RunningPlan) -> int:
        """A digest of what the ranks must agree on, beside the program and the samples."""
        if is_apart:
            return digest(self._optimizer_settings(), _outside_the_batch(running.guards[0].numbers()))
        scalars = [tensor for tensor in batch.tensors if not tensor.ndim and tensor.is_cpu] if local else []
        return digest(
            self._optimizer_settings(), [guards.numbers() for guards in running.guards], batch.shapes, *scalars
        )

    @contextmanager
    def with_hooks(self, is_hooked: bool) -> Iterator[None]:
        """Around an update, if on some rank the optimizer has hooks. They then see full tensors. Collective."""
        if self._optimizer is None or not is_hooked:
            yield
            return

        def around(gradients: Gradients, *calls: Callable[[], Any]) -> None:
            self._hooked.append(HookedStep(self._store, gradients))
            self._hooked[-1].run(*calls)

        self._hooked, self._optimizer.around = [], around if self._store.updates_pieces else None
        try:
            yield
        finally:
            self._optimizer.around = None
        if self._store.updates_pieces:
            all_or_none(self._world, self._finish_hooks)
        if self._world.size > 1:
            require_same_replicas(self._store)

    def run(self, batch: Any, task: Task, local: bool) -> tuple[dict[str, torch.Tensor], int, Plan]:
        """The outputs of one run on a batch, its number of samples, and the plan that gave them. Collective."""
        outputs, running = self._run_checked(batch, task, local)
        self._runs += 1
        self.runtime.steps += task == "train"
        if not self._is_trial:
            running.guards[0].write(outputs, self._world.device)
        if (writes := running.guards[0].assumptions.writes).changes or writes.output:
            outputs = {name: tensor for name, tensor in outputs.items() if not name.startswith("(kept")}
        return outputs, self._samples, running.plan

    def run_loaded(self, loaded: Delivery, task: Task) -> tuple[dict[str, torch.Tensor], int, Plan]:
        """As `run`. Shares that were padded apart give way to the global batch, unless they add up to its result."""
        if loaded.whole is None:
            return self.run(loaded.batch, task, loaded.local)
        self._needs_totals = True
        try:
            return self.run(loaded.batch, task, True)
        except BatchError:
            return self.run(loaded.whole(), task, False)
        finally:
            self._needs_totals = False

    def _run_checked(self, batch: Any, task: Task, local: bool) -> tuple[dict[str, torch.Tensor], RunningPlan]:
        """Run programs until one turns out to be the right one for the batch."""
        turned, streak = set[object](), self._world.streak
        while True:
            parsed, is_share, running = self.ready(batch, task, local, task == "train" and self._may_vote)
            self._store.changed |= self._written
            outputs: dict[str, torch.Tensor] = {}
            with ExitStack() as stack:
                if self._has_voted:
                    stack.enter_context(self._steady.undone_unless(running, streak.holds))
                if running.checks.names:
                    stack.enter_context(running.checks.attempt(self._world, self._store.tensors, outputs))
                outputs |= self._run_once(running, parsed, task, is_share)
            if running.checks.names or (self._has_voted and not streak.holds()):
                self._view.note_unedited()
            if self._has_voted and not streak.holds():
                self._glance.undo()
                continue
            self._samples = streak.total if self._has_voted else self._samples
            if not running.checks.learn(self._world, outputs, self.capturer.paths, turned):
                # An output inside the micro-batches has a pair for its key.
                return {key: tensor for key, tensor in outputs.items() if not str(key).startswith(CHECK)}, running

    def _run_once(self, running: RunningPlan, batch: Batch, task: Task, local: bool) -> dict[str, torch.Tensor]:
        updates = self.runtime.steps
        try:
            # Evaluation draws from keys of its own, so that it changes nothing in training.
            self.runtime.steps = updates if task == "train" else -self._runs - 1
            with self.with_hooks(task == "train" and self._is_hooked):
                return running.run(batch, local, self._store)
        finally:
            self.runtime.steps = updates
            self._view.note_unedited()

    def _finish_hooks(self) -> None:
        hooked, self._hooked = self._hooked, []
        if any(one.gathers for one in hooked):
            self.warn(
                "A hook of the optimizer uses weights or gradients, so each step gathers all of them on every rank.\n"
                "  That takes time and memory. To clip gradients, use the strategy key max_grad_norm.",
                "hooks",
            )
        for one in hooked:
            if one.failure is not None:
                raise one.failure

    def fail_together(self, error: MeshpassError, task: Task) -> NoReturn:
        """Raise what went wrong with a share before it could be read, also on the ranks that are in `ready`."""

        def fail() -> NoReturn:
            raise error

        check_same_call(self._world, f"{task} (local=True)")
        if self.in_force.is_resolved(task):
            self._take_edits()
        all_or_none(self._world, fail)

    def require_mesh_fits(self) -> None:
        """A mesh of another size can be planned, but not run."""
        wanted, size = len(self.in_force.mesh.ranks), self._world.size
        if wanted != size:
            raise StrategyError(
                f"The mesh {self.in_force.strategy.mesh} has {wanted} ranks, but this job has {size}.\n"
                f"  Start {wanted} with torchrun or auto.launch, or change the mesh; a size may be -1."
            )

    def require_not_gathered(self) -> None:
        """Programs run on the shards, which follow the model only at the end of `gathered`."""
        if self._view.is_gathered:
            raise MeshpassError("The Engine cannot run inside `with engine.gathered():`.\n  Leave that block first.")

    def _require_work(self, task: Task) -> None:
        if task == "train" and not self.trainable():
            raise MeshpassError("There is nothing to train.\n  Give the Engine an optimizer with unfrozen parameters.")

    def _checked(self, batch: Any, task: Task, local: bool) -> Batch:
        self.require_mesh_fits()
        self._require_work(task)
        if task == "train":
            self.followers.require_own_weights("A training step was taken")
        self.require_not_gathered()
        if torch.is_autocast_enabled(self._world.device.type) or torch.is_inference_mode_enabled():
            raise MeshpassError(
                "The Engine was called under torch.autocast or inference mode, which do not reach a compiled step.\n"
                "  Call it outside; for mixed precision, use the amp plugin."
            )
        return Batch.of(batch, self.capturer.subject.keywords)

    def _optimizer_settings(self) -> list[list[tuple[str, Any]]]:
        return self._optimizer.settings() if self._optimizer else []

    def trainable(self, task: Task = "train") -> tuple[str, ...]:
        """The parameters that a task computes gradients for."""
        return self._optimizer.trainable() if self._optimizer and task == "train" else ()

    def _wanted(self, batch: Batch, task: Task, fewest: int | None) -> Wanted:
        return Wanted(batch, task, self.trainable(task), fewest, fewest is not None and task in self._averaged)

    def _cached(self, batch: Batch, task: Task, fewest: int | None, is_static: bool = False) -> RunningPlan | None:
        fitting = self.plans.fitting(self._wanted(batch, task, fewest))
        return next((one for one in fitting if not (is_static and one.plan.compiled.form.is_symbolic)), None)

    def _prepare(self, batch: Any, task: Task, local: bool) -> tuple[Batch, bool, RunningPlan]:
        """The slow way into a step, for when anything is new or wrong on any rank."""
        self.resolve(batch, task, local)
        world, shares = self._world, self.in_force.shares
        self._take_edits()
        parsed = all_or_none(world, lambda: self._checked(batch, task, local))
        settings = world.gather_objects([pair for group in self._optimizer_settings() for pair in group])
        remedy = "Step every rank's scheduler, and change a setting on every rank."
        require_same(settings, RankError, "learning rates or other settings of the optimizer", remedy)
        compared = compare_batches(world, shares, parsed, local)
        fewest = self._fewest_if_apart(compared, task) if local else None
        check_contents(world, shares, parsed, local, fewest is not None)
        first, *others = map(dict, world.gather_objects(parsed.comparable(parsed.constants)))
        self.capturer.expect_unread(key for key in first if any(other.get(key) != first[key] for other in others))
        whole = parsed.resized(sum(compared.sizes)) if local and fewest is None else parsed
        running, is_new = self.plans.agreed(
            self._wanted(whole, task, fewest),
            [whole.shapes] if fewest is None else compared.shapes,
            [0] * world.size if fewest is None else share_leaders(shares),
            lambda: self._request(whole, task, self.in_force.strategy, self.in_force.mesh, self._decisions),
            chosen_backend(self.in_force.strategy) is not None,
        )
        digests = world.gather_objects(running.digest if fewest is None else running.crossing)
        if len(set(digests)) > 1 and fewest is not None and task not in self._averaged:
            self._averaged.add(task)  # Their totals do not pair up, as when there is one for each time step.
            return self._prepare(batch, task, local)
        if (
            self._needs_totals
            and fewest is not None
            and any(world.gather_objects(running.plan.compiled.alone is not None))
        ):
            raise BatchError("The shares do not add up.")
        if is_new:
            self._warn_of(running.plan)
            self._note_compilation(whole)
        self._require_same_inputs(parsed, running, fewest is not None)
        if local:
            self._fewest.pop(task, None)
        # Shares that happen to be alike then need no program of their own.
        if fewest is not None and (
            all(world.gather_objects(running.plan.compiled.alone is None)) or not parsed.has_only_samples
        ):
            self._fewest[task] = fewest
        if len(set(digests)) > 1:
            del self.plans[running]
            remedy = "Keep the model's code, mode and constants the same on every rank."
            remedy += " If the model does something else for some shapes, pad the shares alike." * (fewest is not None)
            listing = str(running.plan.global_program).splitlines()
            require_same(world.gather_objects(listing), RankError, "programs", remedy)
            raise RankError(f"The ranks' programs use different constants, or differ after a post pass.\n  {remedy}")
        if self.in_force.strategy.cuda_graphs and type(self.runtime) is Runtime:
            is_installed = "cuda" in self.in_force.strategy.registry.plugins
            lack, remedy = ("this rank has no GPU", "") if is_installed else ("its plugin is missing", _INSTALL_CUDA)
            self.warn(f"cuda_graphs is on, but {lack}, so its steps are not replayed.{remedy}", "cuda_graphs")
        world.prepare(running.plan._groups)
        while len(self.plans) > CACHED_PLANS:
            self.plans.pop(next(old for old in self.plans if old is not running))
            age_shape_caches()
        if local and fewest is None and not compared.lie_as_cut:
            return gather_shares(world, shares, parsed), False, running
        return parsed, local, running

    def _fewest_if_apart(self, compared: Compared, task: Task) -> int | None:
        """None if the shares are to be joined. Otherwise as many micro-batches as all of them can be cut into."""
        if compared.can_be_joined and (task not in self._fewest or 0 in compared.sizes):
            return None
        if 0 in compared.sizes or not self.in_force.takes_shares:
            cause = "one has no samples" if 0 in compared.sizes else "the planner's mesh has other data ranks"
            raise BatchError(
                f"The ranks' shares differ in shape ({compared.shapes}), and {cause}.\n"
                "  Pad them alike, or pass every rank the global batch."
            )
        return min([int(self.in_force.strategy.accumulate_steps), *compared.sizes])

    def _take_edits(self) -> None:
        self._view.take_edits()
        if self._revision != self._view.revision:
            self._revision, self._adopted = self._view.revision, None
            self.plans.clear()
            self.capturer.forget()

    def _require_same_inputs(self, batch: Batch, running: RunningPlan, is_apart: bool) -> None:
        guards = running.guards[0]
        read = [key for key in batch.constants if f"batch[{key!r}]" not in guards.assumptions.unread and not is_apart]
        shown = [f"{key} = {batch.constants[key]!r:.60}" for key in read]
        numbers = _outside_the_batch(guards.numbers()) if is_apart else guards.numbers()
        own = [f"{path} = {number!r}" for path, number in numbers.items()]
        entries, texts, everyone = zip(
            *self._world.gather_objects((digest(batch.comparable(read)), shown, own)), strict=True
        )
        require_same(
            entries, BatchError, "batches", "The model reads that entry, so make it equal, or a tensor.", texts
        )
        require_same(everyone, RankError, "Python values", "The step reads that value, so change it on every rank.")

    def _request(
        self, batch: Batch, task: Task, strategy: Strategy, mesh: ProcessMesh, decisions: dict[str, Any]
    ) -> Request:
        if batch.size == 0:
            raise BatchError("The batch has no samples.\n  Skip the step.")
        device, trainable = self._world.device, set(self.trainable(task))
        request = Request(self.capturer.on(mesh), batch, task, trainable, strategy, mesh, device, decisions=decisions)
        return request if self._optimizer is None else replace(request, **self._optimizer.needs())

    def _open_request(self, batch: Batch, task: Task) -> Request:
        return self._request(batch, task, self.in_force.wanted, self.in_force.first_mesh, {})

    def _compile(self, request: Request) -> Plan:
        return self._plan_of(self.in_force.compile(request, self._torch_optimizer))

    def _plan_of(self, compiled: Compiled, cluster: Cluster | None = None) -> Plan:
        backend, device = chosen_backend(self.in_force.strategy), self._world.device
        if (
            backend
            and (note := f"{backend[0]} compiles the compute, and estimates leave that out") not in compiled.notes
        ):
            compiled.notes.append(note)
        return Plan(compiled, device, backend and Graphs(*backend, device), self._torch_optimizer, cluster)

    def _note_compilation(self, batch: Batch) -> None:
        self._compiled_at.append(self._runs)
        if len(self._compiled_at) == _TOO_MANY_COMPILATIONS and self._runs - self._compiled_at[0] < _RECENT_STEPS:
            cause, remedy = batch.describe(), "Pad batches to a few lengths (pad_to_multiple_of=64, say)."
            if self._maker.why_static:
                remedy = f"Sizes are static because {self._maker.why_static}. {remedy}"
            if self.capturer.changed:
                cause = f"a new value of {', '.join(self.capturer.changed[:3])}"
                remedy = (
                    "The model's Python needs the value itself. Change it less often, or use it only in arithmetic."
                )
            self.warn(
                f"{_TOO_MANY_COMPILATIONS} of the last {_RECENT_STEPS} steps each needed a new program, the latest for "
                f"{cause}.\n  {remedy}",
                "recompiling",
            )

    def _warn_of(self, plan: Plan) -> Plan:
        for topic, text in warnings_of(plan.compiled).items():
            self.warn(text, topic)
        return plan

    def warn(self, text: str, topic: str) -> None:
        """Once for each topic."""
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(text, MeshpassWarning, stacklevel=2)

    def _adopt(self, running: RunningPlan) -> None:
        self._store.check_sources()
        self._written = self._store.adopt(running.plan.global_program)
        self._adopted, self._decisions = running, running.plan.compiled.decisions
        self.plans.move_to_end(running)
        self._note_left_out(running)

    def _note_left_out(self, running: RunningPlan) -> None:
        program, tensors = running.plan.global_program, self._store.subject.tensors
        if program.find("update"):
            unheld = [s.source for s in program.states.values() if s.kind == "parameter" and s.source in tensors]
            unheld = [name for name in unheld if name and not self._store.optimizer.trains(name)]
            left_out = {name: t for name in unheld if name and (t := tensors[name].tensor).requires_grad}
            self._left_out.note(left_out | running.guards[0].assumptions.outside_parameters)


def _outside_the_batch(numbers: dict[str, Any]) -> dict[str, Any]:
    return {path: number for path, number in numbers.items() if not path.startswith("batch")}

"""The Engine: compiles a training step for each batch shape, and runs this rank's part of it."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec, TypeVar

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import IterableDataset

from meshpass import __version__
from meshpass.capture import CapturedModule, Capturer, Task
from meshpass.capture.objective import WithObjective
from meshpass.capture.placeholders import Placeholder
from meshpass.cost import Cluster, ClusterLike
from meshpass.distributed import Communicator, current_world
from meshpass.distributed.consistency import all_or_none, check_same_call, digest, require_same
from meshpass.distributed.faults import grace_seconds, reporting_faults
from meshpass.engine import inference
from meshpass.engine.batches import require_same_data
from meshpass.engine.callbacks import Callback, EarlyStopping, FitState, SaveBest
from meshpass.engine.collating import Collate
from meshpass.engine.data import Batches, Delivery, Loading, distributed_sampler
from meshpass.engine.fit import Fit, Position, Schedule
from meshpass.engine.own_data import OwnBatches
from meshpass.engine.plan import Plan
from meshpass.engine.planning import Resolution
from meshpass.engine.resolution import InForce
from meshpass.engine.stepper import Stepper
from meshpass.errors import BatchError, MeshpassError, MeshpassWarning, RankError, StrategyError
from meshpass.hooks import BATCH_AXIS, Strategy
from meshpass.hooks.registry import tool
from meshpass.hooks.strategy import CoreOptions
from meshpass.state import checkpoint
from meshpass.state.model_view import ModelView
from meshpass.state.optimizer import LocalOptimizer
from meshpass.state.optimizer_state import OptimizerStates
from meshpass.state.several import members_of, one_optimizer, one_scheduler
from meshpass.state.shards import Shards
from meshpass.state.sharing import Keeper
from meshpass.state.store import Store
from meshpass.state.weights import Weights, first_values

P = ParamSpec("P")
T = TypeVar("T")


def _collective(method: Callable[Concatenate[Engine, P], T]) -> Callable[Concatenate[Engine, P], T]:
    """Marks a call in which the ranks wait for each other, so that a fault on one is explained on all."""

    @functools.wraps(method)
    def reporting(engine: Engine, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with engine._reporting_faults():
            engine._keeper.claim()
            return method(engine, *args, **kwargs)

    return reporting


def _join(options: Strategy | CoreOptions) -> Communicator:
    return current_world(options.device, options.timeout - grace_seconds(options.timeout))


def tell_other_ranks(error: MeshpassError) -> NoReturn:
    """Raise an error from reading the strategy, on ranks whose own strategy was sound too."""

    def fail() -> NoReturn:
        raise error

    world = _join(CoreOptions())
    check_same_call(world, "Engine")
    all_or_none(world, fail)


class EngineParts(NamedTuple):
    """What chooses and runs an Engine's programs, the tensors that it keeps, and the model's view of those."""

    stepper: Stepper
    store: Store
    view: ModelView


class Engine:
    """Trains an unmodified model on all the ranks of a job. Every rank makes every call.

    It uses the default process group if there is one, else starts one from torchrun's environment,
    else runs as one rank. The model moves to the rank's device, and all ranks start from rank 0's weights.

    Args:
        loss: called as `loss(output, labels)`. With None, the model's output or its `.loss` is the loss.
        optimizer: one, or a list of several over different parameters.
        objective: in place of `loss`, called as `objective(model, batch)`. It gives the loss, or a mapping with
            `loss` whose other entries go to `logs`.
        strategy: a `Strategy`, or what one takes. It is copied. By default, data parallel over all ranks.
        metrics: a torchmetrics metric, or a list or dict of them, for `evaluate`.
        lr_scheduler: one or a list, stepped after each update.
        weights: safetensors files, a Hugging Face folder or a hub name to start from. Of a model built on the meta
            device, each rank reads or initialises only the shards that it will hold.

    Attributes:
        logs: tensors from the last step: `loss`, `grad_norm` before clipping, and whatever is fetched.
    """

    _serves_a_loop = False

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., torch.Tensor] | None = None,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        *,
        objective: Callable[[Any, Any], Any] | None = None,
        strategy: Strategy | Mapping[str, Any] | str | os.PathLike[str] | None = None,
        metrics: Any = None,
        lr_scheduler: Any = None,
        weights: Weights | None = None,
    ) -> None:
        self.model, self._given_optimizer, self.lr_scheduler = model, optimizer, lr_scheduler
        self.logs: dict[str, torch.Tensor] = {}
        self._position, self._has_warned_of_mode = Position(), False
        try:
            self._strategy = Strategy(strategy)
        except MeshpassError as error:
            tell_other_ranks(error)
        self._world = world = _join(self._strategy)
        with self._reporting_faults():
            check_same_call(world, "Engine")
            self._subject = all_or_none(world, lambda: self._new_subject(model, loss, objective))
            earlier = Keeper.hand_over(self._subject, world)
            all_or_none(world, lambda: self._take(optimizer, metrics))
            self._require_same_job()
            seed = world.gather_objects(torch.initial_seed())[0] if self._strategy.seed is None else self._strategy.seed
            sources, shards = all_or_none(world, lambda: first_values(self._subject, weights, seed)), Shards(world)
            self._store = Store(self._subject, shards, OptimizerStates(self._optimizer, shards), sources)
        self._view, self._saver = ModelView(self._store), checkpoint.Saver(self._store, self._strategy.timeout)
        self._keeper = Keeper(self._store, self._view, earlier)
        self._stepper = self._new_stepper(Capturer(self._subject, self._in_force.mesh, world.device), seed)
        self._stepper.claim = self._keeper.claim

    def _new_subject(self, model: nn.Module, loss: Any, objective: Any) -> CapturedModule:
        if objective is None:
            return CapturedModule(model, loss)
        if loss is not None:
            raise MeshpassError("The Engine was given both a loss and an objective.\n  Call the loss in the objective.")
        return WithObjective(model, objective)

    def _new_stepper(self, capturer: Capturer, seed: int) -> Stepper:
        return Stepper(self._store, self._view, self._in_force, capturer, seed)

    @property
    def optimizer(self) -> Any:
        """The optimizer that the Engine was given. Its groups and state can be edited, but it cannot be replaced."""
        return self._given_optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        if optimizer is not self._given_optimizer:
            raise MeshpassError("An Engine keeps its optimizer.\n  Make a new Engine, or edit its param_groups.")

    @property
    def parts(self) -> EngineParts:
        """What tools such as the profiler work on."""
        return EngineParts(self._stepper, self._store, self._view)

    def _reporting_faults(self) -> AbstractContextManager[None]:
        return reporting_faults(self._world, self._strategy.timeout)

    def _take(self, optimizer: Any, metrics: Any) -> None:
        if any(isinstance(one, ReduceLROnPlateau) for one in members_of(one_scheduler(self.lr_scheduler))):
            raise MeshpassError("ReduceLROnPlateau needs a metric.\n  Step it in a Callback's on_evaluate instead.")
        self._metrics = inference.name_metrics(metrics)
        self._in_force = InForce(self._strategy, self._strategy.process_mesh(self._world.size))
        self._subject.refuse_unsupported()
        tensors = {name: entry.tensor for name, entry in self._subject.tensors.items()}
        for name, tensor in tensors.items():
            if isinstance(tensor, Placeholder):
                raise MeshpassError(
                    f"Another Engine has spread {name} over the ranks, and is gone.\n  Keep it until this one is made."
                )
        self._subject.refuse_shared_memory()
        optimizer = one_optimizer(optimizer)
        self._optimizer = None if optimizer is None else LocalOptimizer(optimizer, tensors, self._serves_a_loop)
        if self._optimizer is not None:
            self._optimizer.names()

    def _require_same_job(self) -> None:
        plugins = [f"{info.name} {info.version}" for info in self._strategy.registry.plugins.values()]
        tensors = [
            f"{name} {entry.tensor.dtype}{list(entry.tensor.shape)}{' on meta' * entry.tensor.is_meta}"
            + (
                f" with optimizer state {list(state)}"
                if self._optimizer and (state := self._optimizer.state_of(name))
                else ""
            )
            for name, entry in self._subject.tensors.items()
        ]
        settings = {key: value for key, value in self._strategy.to_dict().items() if key != "device"}
        job = [f"meshpass {__version__}", *plugins], settings, tensors
        if len({row[0] for row in self._world.gather_numbers([digest(job)])}) == 1:
            return
        software, strategies, models = zip(*self._world.gather_objects(job), strict=True)
        require_same(software, RankError, "software", "Install the same versions on every host.")
        require_same(strategies, StrategyError, "strategies", "Give every rank the same one.")
        require_same(models, RankError, "models", "Build the same model and optimizer on every rank.")

    @property
    def data_size(self) -> int:
        """The number of shares that a batch is split into. Once read it holds, whatever mesh a planner chooses."""
        return self._in_force.promise_shares().size(BATCH_AXIS)

    @property
    def data_rank(self) -> int:
        """Which of those shares is this rank's."""
        self._stepper.require_mesh_fits()
        return self._in_force.promise_shares().index(self._world.rank, BATCH_AXIS)

    @property
    def strategy(self) -> Strategy:
        """A copy of the strategy in force: under a planner, its choice, from the first step or `resolve` on."""
        return Strategy(self._in_force.strategy)

    @_collective
    def resolve(self, batch: Any = None, *, local: bool = False) -> Resolution:
        """Have a planner choose the strategy for training on batches like this one, unless that has been done.

        The first step does so itself. Returns the `.strategy`, and prints as the planner's report.
        """
        check_same_call(self._world, "resolve")
        if batch is None and not self._in_force.is_resolved("train"):
            raise MeshpassError("The strategy has not been chosen yet.\n  Pass a batch, or take a step first.")
        if local:
            self._in_force.promise_shares()
        self._stepper.resolve(batch, "train", local)
        return replace(self._in_force.resolution, strategy=self.strategy)

    def plan(self, batch: Any, cluster: ClusterLike | None = None, *, record_passes: bool = False) -> Plan:
        """Compile the step for a global batch of these shapes. This needs no other rank, whatever the mesh.

        Under a planner that has yet to choose, it is the plan that the estimates favour, and binds nothing.

        Args:
            cluster: what to plan and estimate for: `h100`, `a100`, a file or a mapping. By default, this host.
            record_passes: keep the IR after each pass, for `plan.to_html()`.
        """
        described = None if cluster is None else Cluster.load(cluster, self._world.device)
        return self._stepper.plan(batch, described, record_passes)

    @_collective
    def step(self, batch: Any, *, local: bool = False) -> torch.Tensor:
        """One optimizer update on a global batch, or with `local` on the batch that the ranks' shares make up.

        Returns the global loss as a 0-d tensor, without waiting for the device.
        """
        if local:
            self._in_force.promise_shares()
        self._update(Delivery(batch, local))
        return self.logs["loss"]

    @_collective
    def profile(self, batch: Any, path: str | os.PathLike[str] = "trace.json", *, local: bool = False) -> Path:
        """Time a training step on every rank. Rank 0 writes one trace, which Perfetto opens, to the path returned.

        This does not train: weights, buffers, the optimizer's state and the step count are afterwards as before.
        """
        if local:
            self._in_force.promise_shares()
        tool("profile")(self.parts, batch, local, Path(path))
        return Path(path)

    def _update(self, delivery: Delivery) -> tuple[int, Plan]:
        self.logs, samples, plan = self._stepper.run_loaded(delivery, "train")
        if (scheduler := one_scheduler(self.lr_scheduler)) is not None:
            scheduler.step()
        return samples, plan

    def _data_seed(self, reader: checkpoint.Reader | None) -> int:
        """Each call of `fit` shuffles anew, unless it continues another."""
        if reader is not None and reader.loop is not None:
            return int(reader.loop["seed"])
        start = self._stepper.runtime if reader is None else reader.manifest
        return digest(start.seed, start.steps)

    def _batches(self, data: Any, loading: Loading, task: Task, local: bool | None, seed: int | None = None) -> Batches:
        def share() -> tuple[int, int] | None:
            shares = self._in_force.shares
            known = self._in_force.is_resolved(task)
            return (shares.index(self._world.rank, BATCH_AXIS), shares.size(BATCH_AXIS)) if known else None

        key = self._stepper.runtime.seed if seed is None else seed
        all_or_none(self._world, self._stepper.require_mesh_fits)
        world, has_rows = self._world, task == "predict" or (task == "evaluate" and bool(self._metrics))
        if local or distributed_sampler(data):
            if local is False or task == "predict":
                raise BatchError(
                    "The DataLoader has a DistributedSampler, but every rank has to be given the same data here.\n"
                    "  Remove it and give the global batch size: each rank will still load only its own samples."
                )
            shares = self._in_force.promise_shares()
            own = all_or_none(world, lambda: OwnBatches(data, loading, key, world, shares, task == "train", has_rows))
            own.compare()
            return own
        batches = all_or_none(world, lambda: Batches(data, loading, key, share))
        require_same_data(world, batches)
        if local is None and not has_rows:
            batches.collates_shares = all(world.gather_objects(all_or_none(world, batches.can_collate_shares)))
        return batches

    @_collective
    def fit(
        self,
        data: Any,
        batch_size: int | None = None,
        epochs: int | None = None,
        *,
        max_steps: int | None = None,
        local: bool | None = None,
        steps_per_epoch: int | None = None,
        shuffle: bool | None = None,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        valid_data: Any = None,
        valid_freq: int | None = None,
        log_freq: int | None = 10,
        save_dir: str | os.PathLike[str] | None = None,
        save_freq: int | None = None,
        save_keep: int | None = None,
        save_best: str | os.PathLike[str] | None = None,
        trainable_only: bool = False,
        resume: bool | str | os.PathLike[str] = False,
        callbacks: Sequence[Callback] = (),
    ) -> dict[str, list[Any]]:
        """Train on a map-style dataset, an iterable or a DataLoader, in whatever mode the model is in.

        Args:
            batch_size: over all ranks. Leave it out for a DataLoader, or an iterable of batches.
            epochs: by default one, or as many as `max_steps` takes.
            max_steps: counted from the start of the run, over any resumes.
            local: True if each data rank has data of its own, as it has behind a DistributedSampler. False to have
                every rank collate the global batch.
            steps_per_epoch: by default one pass. Epochs go on through the data where the last one stopped.
            shuffle: by default, a map-style dataset is shuffled.
            valid_freq: in steps. By default, at the end of each epoch.
            save_freq: likewise. Training goes on while a checkpoint is written.
            save_keep: how many checkpoints stay. The newest is in `save_dir`, and the others in `step-N` inside it.
            save_best: a folder for the checkpoint with the lowest validation loss. `SaveBest` takes other measures.
            trainable_only: checkpoints leave out frozen weights.
            log_freq: in steps. None turns the progress display off.
            resume: a checkpoint to continue from, or True for the newest whole one in `save_dir`, if there is any.

        Returns this call's `loss` for each step, and `val_NAME` for each evaluation.
        """
        epochs = 1 if epochs is None and max_steps is None else epochs
        schedule = Schedule(epochs, steps_per_epoch, log_freq, valid_freq, save_freq, max_steps, save_keep)
        callbacks = [*callbacks, *([] if save_best is None else [SaveBest(save_best, trainable_only=trainable_only)])]
        stops_early = any(isinstance(callback, EarlyStopping) for callback in callbacks)
        for wanted, needed, names in (
            (save_freq or resume is True, save_dir, "save_freq and resume=True need save_dir"),
            (save_keep, save_dir, "save_keep needs save_dir"),
            (valid_freq or stops_early, valid_data, "valid_freq and EarlyStopping need valid_data"),
            (any(isinstance(one, SaveBest) for one in callbacks), valid_data, "Saving the best needs valid_data"),
        ):
            if wanted and needed is None:
                raise MeshpassError(f"{names}.\n  Pass it too.")
        folder = save_dir if resume is True else resume
        reader, damaged = None, list[Path]()
        if folder:
            self._world.errands.finish()
            check_same_call(self._world, "load")
            reader, damaged = checkpoint.newest_whole(self._world, Path(folder), may_be_empty=resume is True)
        loading = Loading(batch_size, shuffle, collate_fn, num_workers)
        batches = self._batches(data, loading, "train", local, self._data_seed(reader))
        is_stream = isinstance(getattr(valid_data, "dataset", valid_data), IterableDataset)
        valid_local = local if is_stream or local is False else None
        valid = (
            None
            if valid_data is None
            else self._batches(valid_data, batches.loading_for(valid_data), "evaluate", valid_local)
        )

        def save(state: dict[str, Any], manner: checkpoint.Manner) -> None:
            retention = checkpoint.Retention(set(self._saver.ours), save_keep, list(damaged))
            self._save(Path(save_dir or ""), None, trainable_only, state, retention, manner)
            damaged.clear()

        loop = Fit(
            FitState(self, self._world.rank),
            self._world,
            batches,
            schedule,
            callbacks,
            self._update,
            None if valid is None else lambda: self._evaluate(valid),
            None if save_dir is None else save,
        )
        if save_dir is not None:
            self._saver.check(Path(save_dir), self._snapshot(loop.state_dict(), None, False))
        if reader is not None:
            loop.check_resumable(reader.loop)
            self._load(reader, True, True)
            loop.resume(reader.loop, reader.manifest.steps)
            del reader  # It holds files open that the next save removes.
        if not any(module.training for module in self.model.modules()) and not self._has_warned_of_mode:
            self._has_warned_of_mode = True
            warnings.warn(
                "The model is in eval mode, as from_pretrained leaves it, so fit trains with dropout off and batch "
                "norm frozen.\n  Call model.train() first, unless that is meant.",
                MeshpassWarning,
                stacklevel=3,
            )
        try:
            with self._reporting_faults():
                return loop.run()
        finally:
            self._world.errands.finish()
            self._position = Position(loop.reached, save_dir and Path(save_dir).resolve(), loop.is_finished)

    @_collective
    def evaluate(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        local: bool | None = None,
    ) -> dict[str, Any]:
        """The loss, the metrics and the fetched values over `data`, in eval mode, with each sample counted once.

        `loss` is that of all the data as one batch, where it is made of means and sums. `local` is as in `fit`.
        """
        return self._evaluate(
            self._batches(data, Loading(batch_size, False, collate_fn, num_workers), "evaluate", local)
        )

    def _evaluate(self, batches: Batches) -> dict[str, Any]:
        with self._weights_to_evaluate():
            return inference.evaluate(self._stepper, batches, self._metrics)

    def _weights_to_evaluate(self) -> AbstractContextManager[Any]:
        follower = self._stepper.followers.for_evaluation
        return nullcontext() if follower is None else self.using(follower)

    @_collective
    def predict(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        has_labels: bool | None = None,
    ) -> Any:
        """The model's output for all of `data`, in eval mode and in order, on every rank's CPU.

        Each tensor is joined along dim 0, or is a list of samples if batches differ in its other dims.
        One without a row for each sample is a list of the batches' tensors.
        Labels in the data are left out; say `has_labels` where the model's signature cannot tell.
        """
        batches = self._batches(data, Loading(batch_size, False, collate_fn, num_workers), "predict", None)
        with self._weights_to_evaluate():
            return inference.predict(self._stepper, batches, has_labels)

    @_collective
    def save(
        self, path: str | os.PathLike[str], extra: Any = None, *, trainable_only: bool = False, wait: bool = True
    ) -> checkpoint.Saving | None:
        """Write a checkpoint that loads under any strategy, to a folder that all hosts share.

        An earlier checkpoint there is replaced only once this one is complete. `extra` is rank 0's numbers,
        text, lists, dicts and small tensors, which `load` gives back. `trainable_only` leaves out frozen weights.

        Without `wait` it returns once the state is copied, with a handle whose `result()` waits for the files.
        If writing them fails, the next call raises on every rank.
        """
        manner: checkpoint.Manner = "blocking" if wait else "background"
        loop = self._position.kept_in(Path(path))
        saving = self._save(Path(path), extra, trainable_only, loop, checkpoint.Retention(), manner)
        return None if wait else saving

    def _save(
        self,
        path: Path,
        extra: Any,
        trainable_only: bool,
        loop: Any,
        retention: checkpoint.Retention,
        manner: checkpoint.Manner,
    ) -> checkpoint.Saving:
        self._world.errands.finish()
        self._meet_outside_gathered("save", trainable_only=trainable_only, wait=manner != "background")
        return self._saver.save(path, self._snapshot(loop, extra, trainable_only), retention, manner)

    def _snapshot(self, loop: Any, extra: Any, trainable_only: bool) -> checkpoint.Snapshot:
        runtime = self._stepper.runtime
        scheduler, strategy, mesh = one_scheduler(self.lr_scheduler), self._in_force.strategy, self._in_force.mesh
        return checkpoint.Snapshot(scheduler, runtime.seed, runtime.steps, loop, extra, trainable_only, strategy, mesh)

    @_collective
    def load(self, path: str | os.PathLike[str], strict: bool = True, load_optimizer: bool = True) -> checkpoint.Loaded:
        """Load a checkpoint, or refuse it and change nothing. Returns its `.extra`, and what was `.skipped`.

        Without `load_optimizer` only the model's tensors load. Without `strict`, what does not fit is skipped.
        """
        self._world.errands.finish()
        check_same_call(self._world, "load")
        return self._load(all_or_none(self._world, lambda: checkpoint.Reader(Path(path))), strict, load_optimizer)

    def _load(self, reader: checkpoint.Reader, strict: bool, load_optimizer: bool) -> checkpoint.Loaded:
        self._meet_outside_gathered("load")
        loaded = checkpoint.load(reader, self._store, one_scheduler(self.lr_scheduler), strict, load_optimizer)
        self._view.note_unedited()
        self._position = Position(reader.loop if load_optimizer else None, reader.folder.resolve())
        if load_optimizer:
            self._saver.ours.add(reader.manifest.data)
            self._stepper.runtime.seed, self._stepper.runtime.steps = reader.manifest.seed, reader.manifest.steps
        return loaded

    def _meet_outside_gathered(self, call: str, **options: bool) -> None:
        rows = check_same_call(self._world, call, list(options.values()))
        for name, column in zip(options, zip(*rows, strict=True), strict=False):
            require_same(list(map(bool, column)), RankError, name, "Pass the same on every rank.")
        if call in ("save", "load"):
            self._stepper.followers.require_own_weights(f"{call} was called")
        if self._view.is_gathered:
            raise MeshpassError(f"{call} was called inside `with engine.gathered():`.\n  Leave that block first.")
        self._view.take_edits()

    @_collective
    def state_dict(self, *, rank0_only: bool = False, trainable_only: bool = False) -> dict[str, torch.Tensor]:
        """Whole CPU copies of the model's tensors, under its own names. With `rank0_only`, others get `{}`."""
        if self._view.is_spread:
            self._meet_outside_gathered("state_dict", trainable_only=trainable_only)
        return self._view.state_dict(not rank0_only or self._world.rank == 0, trainable_only)

    @contextmanager
    def using(self, follower: str) -> Iterator[nn.Module]:
        """Inside, the model has the weights that a plugin keeps under this name, such as their average, `ema`."""
        with self._reporting_faults():
            self._keeper.claim()
            self._meet_outside_gathered("using")
            with self._stepper.followers.using(follower):
                yield self.model

    @contextmanager
    def gathered(self, *, optimizer: bool = False) -> Iterator[nn.Module]:
        """Inside, the model has its full, current weights on every rank. What is written to it there is kept.

        With `optimizer`, so is the optimizer's state, for its `state_dict` or for edits.
        """
        self._keeper.claim()
        with ExitStack() as stack:
            if self._view.is_spread or (optimizer and not self._view.is_gathered):
                stack.enter_context(self._reporting_faults())
                check_same_call(self._world, "gathered")
                self._view.show()
                stack.callback(self._view.hide)
            elif not self._view.is_gathered:
                stack.callback(self._view.refresh_copies)
            if optimizer and self._optimizer is not None:
                stack.enter_context(self._store.optimizer.gathered())
            yield self.model

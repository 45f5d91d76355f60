"""A Lightning strategy with Meshpass in the place of DDP."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from meshpass import auto

__all__ = ["MeshpassStrategy"]


class MeshpassStrategy(DDPStrategy):
    """Compiles each call that `training_step` makes of the module or its submodules. The rest of it runs eagerly.

    After `fit` the module is a plain one again, with its full weights.

    Example:
        >>> trainer = lightning.Trainer(devices=8, strategy=MeshpassStrategy("strategy.yaml"))

    Args:
        strategy: what `auto.Strategy` takes.
        options: those of `DDPStrategy` for starting the processes, such as `start_method` and `timeout`.
    """

    strategy_name = "meshpass"

    def __init__(self, strategy: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self._settings = auto.Strategy(strategy).given()
        self._parallel: Any = None
        self._metrics: list[Metric] = []
        self._has_failed = False

    @property
    def engine(self) -> auto.Engine:
        """The Engine behind the module, during `fit`."""
        if self._parallel is None:
            raise auto.MeshpassError("The strategy has an Engine only during fit.")
        return auto.engine_of(self._parallel)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Ranks that split a model between them get the same samples."""
        if self._parallel is None:
            return super().distributed_sampler_kwargs
        return {"num_replicas": self.engine.data_size, "rank": self.engine.data_rank}

    def configure_ddp(self) -> None:
        """Nothing wraps the module."""

    def setup(self, trainer: Trainer) -> None:
        """Once there are optimizers, hand the module to Meshpass."""
        super().setup(trainer)
        if trainer.state.fn == TrainerFn.FITTING and self.lightning_module is not None:
            strategy = self._settings | {"device": str(self.root_device)}
            self._parallel, _ = auto.parallelize(self.lightning_module, self.optimizers, strategy)
            self._parallel.take_direct_calls()
            self._has_failed = False
            if self.engine.data_size < self.world_size:
                self._count_each_share_once(self.lightning_module)

    def _count_each_share_once(self, module: torch.nn.Module) -> None:
        """A metric would add up its state over all ranks, of which several have seen the same samples."""
        shares = self.all_gather(torch.tensor(self.engine.data_rank, device=self.root_device)).tolist()
        metrics = (one for one in module.modules() if isinstance(one, Metric))
        self._metrics = [one for one in metrics if one.dist_sync_fn is None and one.process_group is None]
        for metric in self._metrics:
            metric.dist_sync_fn = partial(_gather_from, sorted(set(map(shares.index, shares))))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """A sum counts each share of the samples once."""
        reduced = super().reduce(tensor, group, reduce_op)
        is_sum = reduce_op in ("sum", torch.distributed.ReduceOp.SUM) and torch.is_tensor(reduced)
        if not is_sum or self._parallel is None or (copies := self.world_size // self.engine.data_size) == 1:
            return reduced
        return reduced / copies if reduced.is_floating_point() else reduced // copies

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Every process has a vote."""
        votes = super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum")
        return bool(votes == self.world_size if all else votes)

    def on_exception(self, exception: BaseException) -> None:
        """The other ranks may be gone, so nothing is gathered afterwards."""
        self._has_failed = True
        super().on_exception(exception)

    def teardown(self) -> None:
        """Gather the weights, which Lightning then moves to the host."""
        while self._metrics:
            self._metrics.pop().dist_sync_fn = None
        parallel, self._parallel = self._parallel, None
        if parallel is not None and self._has_failed:
            return
        if parallel is not None:
            parallel.release()
        super().teardown()


def _gather_from(ranks: list[int], state: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    everyones = gather_all_tensors(state, group)
    return [everyones[rank] for rank in ranks]

"""Parity cases in which the loop is not the Engine's. Each takes a few steps of SGD on one batch."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from gpu_check.jobs import Job, Record, language_model, plainly, require_close
from gpu_check.machine import Cluster
from gpu_check.models import TINY_LLAMA, token_batch
from meshpass import auto

Settings = dict[str, Any]

_STEPS, _SHARE, _MAX_NORM = 3, 2, 0.5


def _job(cluster: Cluster) -> Job:
    """The shares are even, so the mean of their losses is the batch's."""
    return replace(language_model(TINY_LLAMA), batches=[token_batch(TINY_LLAMA, _SHARE * cluster.ranks, 0)] * _STEPS)


def _require_plain_weights(found: Record, job: Job, cluster: Cluster) -> None:
    expected = plainly(job, cluster.device, _MAX_NORM)
    require_close(found, {name: expected[name] for name in job.make_model().state_dict()}, job.tolerance)


def own_loop(cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """DDP's script, with `auto.parallelize` in DDP's place."""
    job = _job(cluster)
    model, optimizer, scheduler = job.start()
    model, optimizer = auto.parallelize(model.to(cluster.device), optimizer, strategy)
    for batch in job.batches:
        model(*(tensor.chunk(cluster.ranks)[dist.get_rank()].to(cluster.device) for tensor in batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), _MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    _require_plain_weights(auto.engine_of(model).state_dict(), job, cluster)


class _WithNamedLoss(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": self.inner(input_ids, labels)}


def trainer(cluster: Cluster, strategy: Settings, path: Path) -> None:
    """transformers' Trainer, which chooses the device itself."""
    import transformers

    import meshpass_transformers

    job = _job(cluster)
    model, optimizer, scheduler = job.start()
    data = [{"input_ids": tokens, "labels": labels} for tokens, labels in zip(*job.batches[0], strict=True)]
    quiet = {"disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no", "report_to": []}
    settings = {"per_device_train_batch_size": _SHARE, "max_steps": _STEPS, "max_grad_norm": _MAX_NORM, **quiet}
    with _as_under_torchrun(cluster):
        arguments = transformers.TrainingArguments(str(path), use_cpu=cluster.is_rehearsal, **settings)
        made = meshpass_transformers.parallelize(transformers.Trainer, strategy)(
            _WithNamedLoss(model).to(cluster.device), arguments, train_dataset=data, optimizers=(optimizer, scheduler)
        )
        made.remove_callback(transformers.PrinterCallback)
        made.train()
    weights = {name.removeprefix("inner."): tensor for name, tensor in made.engine.state_dict().items()}
    _require_plain_weights(weights, job, cluster)


def under_lightning(cluster: Cluster, strategy: Settings, path: Path) -> None:
    """Lightning's Trainer. An epoch is one step."""
    import lightning
    from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

    from meshpass_lightning import MeshpassStrategy

    job = _job(cluster)
    model, optimizer, scheduler = job.start()

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.inner = model

        def training_step(self, batch: list[Tensor]) -> Any:
            return self.inner(*batch)

        def configure_optimizers(self) -> Any:
            return [optimizer], [scheduler]

    quiet: Settings = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    with _as_under_torchrun(cluster):
        lightning.Trainer(
            accelerator=cluster.device.type,
            devices=cluster.ranks,
            strategy=MeshpassStrategy(
                {key: setting for key, setting in strategy.items() if key != "device"},
                cluster_environment=TorchElasticEnvironment(),
            ),
            max_epochs=_STEPS,
            gradient_clip_val=_MAX_NORM,
            enable_checkpointing=False,
            default_root_dir=path,
            **quiet,
        ).fit(Module(), DataLoader(TensorDataset(*job.batches[0]), _SHARE))
    _require_plain_weights(model.state_dict(), job, cluster)


def _as_under_torchrun(cluster: Cluster) -> Any:
    ranks, rank = str(cluster.ranks), str(dist.get_rank())
    places = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": "0", "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return patch.dict(os.environ, places)

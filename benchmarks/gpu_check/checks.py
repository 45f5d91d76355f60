"""What each kind of parity case does on a rank."""

from __future__ import annotations

import runpy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from gpu_check.jobs import SAMPLES, Job, language_model, plainly, require_close, with_meshpass
from gpu_check.machine import Cluster
from gpu_check.models import TINY_GPT2, LanguageModel, token_batch
from gpu_check.preflight import CHECKOUT
from gpu_check.real_models import Workload
from meshpass import auto
from meshpass.distributed import current_world
from meshpass.distributed.collectives import Group
from meshpass.layout import Cut, chunk

Settings = dict[str, Any]

_WITH_DROPOUT = replace(TINY_GPT2, dropout=0.2)
_DTYPES = (
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool),
)


def equals_plain(job: Job, cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """Losses, gradient norms and final tensors equal those of one plain process on the same device."""
    expected = plainly(job, cluster.device, strategy.get("max_grad_norm"))
    require_close(with_meshpass(job, cluster, strategy), expected, job.tolerance)


def family(name: str, cluster: Cluster, strategy: Settings, path: Path) -> None:
    """The same for one of the test suite's tiny transformers models. Some compute parts in float32."""
    models = runpy.run_path(str(CHECKOUT / "tests" / "tiny_models.py"))
    job = Job(lambda: models["job"](name)()[0], models["batches"](name, SAMPLES), models["TOLERANCE"][name])
    equals_plain(job, cluster, strategy, path)


def real_workload(name: str, cluster: Cluster, strategy: Settings, path: Path) -> None:
    """The same for a real workload, under the plugins that are on once installed. Convolutions in float32 use TF32."""
    workload = Workload(name, "tiny" if cluster.is_rehearsal else "as written")
    dtype = torch.float64 if name == "resnet" else torch.float32
    batches = [
        {key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in batch.items()}
        for batch in workload.batches(SAMPLES, 3)
    ]
    job = Job(lambda: workload.model().to(dtype), batches, 1e-3, rate=0.01, waits=True)
    equals_plain(job, cluster, strategy, path)


def collectives(cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """Uneven and empty pieces, in a mesh order that is not the ranks'. Even a lone rank calls its back end."""
    world = current_world(strategy["device"], strategy["timeout"])
    world.prepare([tuple(range(world.size))])
    group = Group(world, tuple(reversed(range(world.size))))
    for dtype in _DTYPES:
        for rows in (0, 1, 2 * world.size + 1):
            whole = (torch.arange(rows * 3).reshape(rows, 3) % 4).to(world.device, dtype)
            by_rows, by_columns = Cut((rows, 3), 0, 1, rows, 3), Cut((rows, 3), 1, rows, 3, 1)
            own = slice(*chunk(rows, world.size, group.index))
            total, parcels = (whole * world.size).to(dtype), group.coalesced([by_rows], dtype)
            found_and_expected = [
                (group.all_reduce([whole.clone()], "sum").wait(), total),
                (parcels.reduce_scatter([whole], "sum").wait(), total[own]),
                (parcels.all_gather([whole[own]]).wait(), whole),
                (group.broadcast([whole], (rows, 3), dtype, 0).wait(), whole),
            ]
            columns = group.slice(whole, by_columns)
            width, height = columns.shape[1], own.stop - own.start
            leaving, arriving = Cut((rows, width), 0, 1, rows, width), Cut((height, 3), 1, height, 3, 1)
            found_and_expected.append((group.all_to_all(columns, leaving, arriving).wait(), whole[own]))
            for (found,), expected in found_and_expected:
                torch.testing.assert_close(found, expected, rtol=0, atol=0)


def skips_overflow(cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """With AdamW as it comes, a step that overflows changes nothing, and the host never learns of it."""
    batches = torch.randn(4, 2, SAMPLES, 16, generator=torch.Generator().manual_seed(0))

    def trained(steps: list[torch.Tensor]) -> auto.Engine:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
        optimizer = torch.optim.AdamW(model.parameters())
        engine = auto.Engine(model, F.mse_loss, optimizer, strategy=strategy)
        engine.step(tuple(steps[0]))
        with cluster.refusing_waits(optimizer):
            for inputs, targets in [(step[0], step[1]) for step in steps[1:]]:
                engine.step((inputs, targets))
        return engine

    ours, unbroken = trained([*batches[:2], batches[2] * 1e6, batches[3]]), trained([*batches[:2], batches[3]])
    require_close(ours.state_dict() | ours.logs, unbroken.state_dict() | {"skipped_steps": torch.tensor(1)}, 1e-6)


def recomputes_dropout(cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """Backward draws the masks that forward drew, and the user's own random numbers are left alone."""
    job, once = language_model(_WITH_DROPOUT), {**strategy, "recompute": False}
    require_close(with_meshpass(job, cluster, strategy), with_meshpass(job, cluster, once), job.tolerance)
    after_training = torch.rand(4, device=cluster.device)
    job.start()
    torch.testing.assert_close(after_training, torch.rand(4, device=cluster.device))


def replays(cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """Replayed steps equal ordinary ones: with dropout, a changing learning rate and two shapes in turn."""
    batches = [token_batch(_WITH_DROPOUT, SAMPLES, seed, (16, 9)[seed % 2]) for seed in range(8)]
    job = replace(language_model(_WITH_DROPOUT), batches=batches)
    replayed = with_meshpass(job, cluster, {**strategy, "cuda_graphs": True})
    require_close(replayed, with_meshpass(job, cluster, strategy), job.tolerance)


def replays_fused_dropout(cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """Fused attention draws the same masks too. Its backward sums in no fixed order, so the weights are held still."""
    job = replace(language_model(_WITH_DROPOUT, under_amp=True), rate=0.0)
    replayed, ordinary = (with_meshpass(job, cluster, {**strategy, "cuda_graphs": on}) for on in (True, False))
    require_close(replayed, {name: tensor for name, tensor in ordinary.items() if name.startswith("loss")}, 1e-6)
    require_close(replayed, ordinary, job.tolerance)


def outlives_checkpoint(cluster: Cluster, strategy: Settings, path: Path) -> None:
    """A job that is saved, and loaded into a data-parallel one, goes on as if unbroken."""
    data = token_batch(TINY_GPT2, 2 * SAMPLES, 0)

    def engine_for(settings: Settings, seed: int) -> auto.Engine:
        torch.manual_seed(seed)
        model = LanguageModel(TINY_GPT2).double()
        return auto.Engine(model, None, torch.optim.AdamW(model.parameters(), eps=1e-3), strategy=settings)

    first = engine_for(strategy, 0)
    first.fit(TensorDataset(*data), SAMPLES, log_freq=None)
    first.save(path)
    second = engine_for(cluster.strategy({"max_grad_norm": strategy.get("max_grad_norm")}), 1)
    second.load(path)
    for engine in (first, second):
        engine.step(token_batch(TINY_GPT2, SAMPLES, 1))
    require_close(second.state_dict(), first.state_dict(), 1e-9)
    evaluated = torch.tensor(first.evaluate(TensorDataset(*data), SAMPLES)["loss"], dtype=torch.float64)
    with first.gathered() as model, torch.no_grad():
        require_close({"loss": evaluated}, {"loss": model(*(tensor.to(cluster.device) for tensor in data))}, 1e-9)

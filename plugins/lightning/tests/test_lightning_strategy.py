"""A LightningModule under MeshpassStrategy logs and learns what it does in one process."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import SumMetric

from meshpass import auto
from meshpass_lightning import MeshpassStrategy

pytestmark = pytest.mark.filterwarnings("ignore")
GENERATOR = torch.Generator().manual_seed(0)
DATA = TensorDataset(torch.randn(16, 6, generator=GENERATOR), torch.randint(3, (16,), generator=GENERATOR))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8)), nn.Linear(8, 3)
        self.temperature, self.labels = nn.Parameter(torch.ones(())), SumMetric()

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch):
        loss = F.cross_entropy(self.head(self.body(batch[0])) * self.temperature, batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("valid", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)
        self.log("samples", float(len(batch[0])), reduce_fx="sum", sync_dist=True)
        self.labels.update(batch[1])
        self.log("labels", self.labels)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Unshuffled(DataLoader):
    """Lightning would give a training loader a sampler that shuffles."""

    def __init__(self, trainer, shares):
        sampler = torch.utils.data.DistributedSampler(DATA, shuffle=False, **trainer.distributed_sampler_kwargs or ONE)
        super().__init__(DATA, 4 // shares, sampler=sampler)


ONE = {"num_replicas": 1, "rank": 0}


def fit(folder, shares, epochs, resume=None, **options):
    model = Classifier()
    model.train_dataloader = lambda: Unshuffled(model.trainer, shares)
    model.val_dataloader = lambda: DataLoader(DATA, 4 // shares)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = ModelCheckpoint(folder, "best", monitor="valid")
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.2,
        callbacks=[saving],
        **quiet,
        **options,
    )
    trainer.fit(model, ckpt_path=resume)
    return dict(trainer.callback_metrics), dict(model.state_dict())


def on_ranks(folder, strategy, shares):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), GROUP_RANK="0", LOCAL_WORLD_SIZE="2")

    def options():
        return {"devices": 2, "strategy": MeshpassStrategy(strategy, cluster_environment=TorchElasticEnvironment())}

    fit(folder / "first", shares, 1, **options())
    return fit(folder / "second", shares, 2, folder / "first" / "best.ckpt", **options())


@pytest.mark.parametrize(
    ("strategy", "shares"),
    [({"sharding": {"stage": 3}}, 2), pytest.param({"mesh": {"mp": 2}, "mpu": {}}, 1, marks=pytest.mark.sweep)],
)
def test_a_resumed_run_equals_one_process(strategy, shares, tmp_path):
    found = auto.launch(on_ranks, 2, (tmp_path, strategy, shares))[1]
    torch.testing.assert_close(found, fit(tmp_path / "plain", 1, 2))
    saved = [torch.load(tmp_path / name / "best.ckpt") for name in ("second", "plain")]
    torch.testing.assert_close(*((one["state_dict"], one["optimizer_states"][0]["state"]) for one in saved))

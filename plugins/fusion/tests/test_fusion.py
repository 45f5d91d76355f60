"""The fused head against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from padded_models import HEADS_AS, LOSSES, VOCAB, job, padded_batch
from torch import nn

import meshpass_fusion
from meshpass import auto
from meshpass.testing import assert_equals_reference, only_plugins

FUSED = {"fusion": {"block_rows": 5}}
BY_ROWS = ("preference", "by hand", "z loss")


@pytest.fixture(autouse=True)
def alone():
    with only_plugins(fusion=meshpass_fusion):
        yield


def fused_ops(plan):
    return [op.kind.partition(".")[2] for op in plan.global_program.ops if op.kind.startswith("meshpass_fusion.")]


def widest(plan):
    """The most rows that any tensor of logits has."""
    shapes = [var.meta.shape for call in plan.kernels(0).calls for var in call.made if var.meta]
    return max(torch.Size(shape).numel() // VOCAB for shape in shapes if shape[-1:] == (VOCAB,))


@pytest.mark.parametrize(("loss", "head"), list(zip(LOSSES[:8], [*HEADS_AS, "capped"], strict=True)))
def test_each_loss_and_head(loss, head):
    batches = [padded_batch(seed, samples=5) for seed in range(2)]
    plan = assert_equals_reference(job(loss=loss, head=head, layers=0), batches, FUSED, ranks=2)
    assert fused_ops(plan) == ["row_terms" if loss in BY_ROWS else "summed_loss"]
    assert widest(plan) == 5


@pytest.mark.parametrize("loss", ["weighted", "z loss", "preference"])
def test_classes_that_are_split_unevenly(loss):
    strategy = FUSED | {"mesh": {"mp": 3}, "annotate": {"head.weight": ["mp", None]}}
    plan = assert_equals_reference(job(loss=loss, head="capped", layers=0), [padded_batch(0)], strategy, ranks=3)
    (op,) = plan.global_program.find("meshpass_fusion.row_terms")
    assert op.result.layout.partial_axes == ("mp",)


def test_lengths_that_vary_in_micro_batches():
    batches = [padded_batch(seed, 6, length) for seed, length in enumerate((7, 9, 5))]
    assert_equals_reference(job(head="tied", layers=0), batches, FUSED | {"accumulate_steps": 2}, ranks=2)


class Head(nn.Module):
    def __init__(self, use=None):
        super().__init__()
        self.body, self.head, self.use = nn.Linear(3, 4), nn.Linear(4, VOCAB), use

    def forward(self, x):
        logits = self.head(self.body(x))
        return self.use(logits) if self.use else logits


def simple_job(loss=F.cross_entropy, use=None, change=lambda model: None):
    def make():
        change(model := Head(use).double())
        return model, loss, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)

    return make


BATCH = torch.linspace(-2, 2, 36).view(12, 3).double(), torch.arange(12) + 1


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (simple_job(lambda logits, y: F.cross_entropy(logits, y) + logits.square().mean()), "also used by aten."),
        (simple_job(use=lambda logits: (auto.fetch(logits, "logits"), logits)[1]), "also returned, fetched"),
        (simple_job(use=lambda logits: logits.tanh().tanh()), "in a way that the kernel lacks"),
        (simple_job(lambda logits, y: F.cross_entropy(logits, F.one_hot(y, VOCAB).double())), "are probabilities"),
    ],
)
def test_the_plan_says_why_a_head_stays(make, reason):
    plan = assert_equals_reference(make, [BATCH], FUSED, ranks=1)
    assert not fused_ops(plan) and reason in str(plan)


def test_a_frozen_head_and_a_class_that_is_ruled_out():
    def change(model):
        model.head.requires_grad_(False).bias[0] = -torch.inf

    batch = BATCH[0], BATCH[1].masked_fill(BATCH[1] % 3 == 0, -100)
    plan = assert_equals_reference(simple_job(change=change), [batch] * 2, FUSED, ranks=2)
    (kernel,) = (call for call in plan.kernels(0).calls if call.name == "head")
    assert kernel.kwargs["wanted"] == [True, False, False]


@pytest.mark.parametrize("label", [-1, VOCAB])
def test_a_label_outside_the_vocabulary_raises(label):
    engine = auto.Engine(*simple_job()(), strategy=FUSED)
    with pytest.raises(RuntimeError, match="out of bounds"):
        engine.step((BATCH[0], torch.full((12,), label)))


def test_by_default_only_a_large_head_is_fused():
    def plan_for(rows):
        return auto.Engine(*simple_job()()).plan((torch.zeros(rows, 3).double(), torch.zeros(rows).long()))

    assert not fused_ops(plan_for(12)) and fused_ops(plan_for(4096))

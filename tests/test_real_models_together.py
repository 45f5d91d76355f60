"""Symbolic sizes, ragged shares, branches, spans and islands under the plugins."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from tiny_models import MODELS, VOCAB
from torch import nn

from meshpass import auto
from meshpass.testing import launch, simulate

PIPELINE = {"mesh": {"pp": 2, "dp": 2}, "pipeline": {}, "accumulate_steps": 2}
MEMORY = {"sharding": {"stage": 3}, "recompute": {}}
TENSOR = {"mesh": {"mp": 2, "dp": 2}, "mpu": {"sequence_parallel": True}}


def text(lengths, seed=0, width=None):
    mask = torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, VOCAB, (len(lengths), 64), generator=torch.Generator().manual_seed(seed))[
        :, : mask.shape[1]
    ]
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def own_share(batch, rank):
    rows = {key: entry.chunk(2)[rank] for key, entry in batch.items()}
    return {key: entry[:, : rows["attention_mask"].sum(1).max()] for key, entry in rows.items()}


def assert_alike(make, batches, strategy, tolerance, local=False, real=False):
    """Returns the number of programs, and the ops that gather."""

    def run():
        torch.manual_seed(0)
        model, losses = make(), []
        engine = auto.Engine(model, None, torch.optim.SGD(model.parameters(), 0.1), strategy=strategy)
        for step, batch in enumerate(batches):
            random.seed(step)
            losses.append(engine.step(own_share(batch, engine.data_rank) if local else batch, local=local))
        stepper = engine._stepper
        return (losses, engine.state_dict()), len(stepper.plans), list(map(str, stepper._adopted.plan.gathering))

    torch.manual_seed(0)
    model, losses = make(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(batches):
        random.seed(step)
        optimizer.zero_grad()
        output = model(**batch)
        (loss := getattr(output, "loss", output)).backward()
        optimizer.step()
        losses.append(loss.detach())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trained, *rest = (launch if real else simulate)(run, 4 if "mesh" in strategy else 2)[0]
    torch.testing.assert_close(trained, (losses, model.state_dict()), rtol=tolerance, atol=tolerance, check_dtype=False)
    return rest


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.up, self.down = kind, nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        hidden = self.up(x.cumsum(1)).tanh()
        if self.kind == "island":
            hidden.register_hook(lambda gradient: gradient * 2)
        if self.kind == "random":
            hidden = hidden * random.uniform(0.5, 1.5)
        if self.kind == "branch" and hidden[:, 0, 0].sum() > 0:
            hidden = hidden * 2
        return x + self.down(hidden)


class Tagger(nn.Module):
    def __init__(self, *kinds, picks=False):
        super().__init__()
        self.embed, self.head, self.picks = nn.Embedding(VOCAB, 8), nn.Linear(8, VOCAB), picks
        self.blocks = nn.Sequential(*map(Block, kinds))
        self.double()

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.blocks(self.embed(input_ids))
        if not self.picks:
            return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())
        if (attention_mask == 0).any():
            hidden = hidden * attention_mask[..., None]
        return F.cross_entropy(self.head(hidden[labels != -100]), labels[labels != -100])


STREAM = [
    text([3, 5, 4, 2], 0),
    text([6, 6, 6, 6], 1),
    text([2, 9, 7, 3], 2),
    text([4, 3, 11, 8], 3),
    text([7, 2, 2, 3], 4),
]
STRATEGIES = {"pipeline": PIPELINE, "memory": MEMORY, "tensor": TENSOR}


@pytest.mark.parametrize("name", STRATEGIES)
def test_new_lengths_and_batch_sizes_compile_nothing(name):
    stream = [text([5, 3] * 2), text([6, 2] * 4), text([9, 4, 7] * 2 + [3]), text([4, 12] * 3)]
    assert assert_alike(lambda: Tagger("", ""), stream, STRATEGIES[name], 1e-9) == [2, []]


def test_new_lengths_compile_nothing_under_inductor():
    assert assert_alike(lambda: Tagger(""), STREAM, {"inductor": {}}, 1e-9) == [2, []]


@pytest.mark.parametrize("name", STRATEGIES)
def test_each_rank_pads_to_its_own_longest_row(name):
    stream = [STREAM[0], *STREAM[2:], STREAM[1]]
    assert assert_alike(lambda: Tagger("", ""), stream, STRATEGIES[name], 1e-9, local=True) == [1, []]


def test_a_llama_on_real_ranks_that_each_pad_their_own_share():
    assert assert_alike(MODELS["llama"], STREAM, {}, 1e-5, local=True, real=True) == [1, []]


@pytest.mark.parametrize("name", STRATEGIES)
def test_branches_and_masks_gather_nothing(name):
    assert not assert_alike(lambda: Tagger("branch", "", picks=True), STREAM[:3], STRATEGIES[name], 1e-9)[1]


@pytest.mark.parametrize("name", [*STRATEGIES, "amp"])
def test_islands(name):
    strategy = {**STRATEGIES.get(name, {"amp": {"level": "o2"}}), "per_sample": ["blocks.0"]}
    make = (lambda: Tagger("island", "").float()) if name == "amp" else lambda: Tagger("island", "")
    assert not assert_alike(make, STREAM[:3], strategy, 2e-2 if name == "amp" else 1e-9)[1]


def test_an_island_that_draws_is_not_run_again_by_recompute():
    assert assert_alike(lambda: Tagger("random", "random"), STREAM[:1] * 2, MEMORY, 1e-9)[1]

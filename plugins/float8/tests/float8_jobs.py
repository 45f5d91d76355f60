"""Small models, and training them under Meshpass and under torchao in one process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from meshpass import auto
from meshpass.testing import launch, simulate

RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]
WIDTH, HIDDEN, VOCAB = 16, 48, 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.LayerNorm(WIDTH), nn.Linear(HIDDEN, WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(WIDTH, HIDDEN)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Model(nn.Module):
    def __init__(self, layers=1):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks, self.head = nn.Sequential(*(Block() for _ in range(layers))), nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))


def loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def job(kind=Model, dtype=torch.float64, **options):
    """In float64, since a last digit that differs can round a number the other way, which is a large step."""
    torch.manual_seed(0)
    model = kind(**options).to(dtype)
    return model, loss, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)


def batch(seed, samples=4, length=3):
    return tuple(torch.randint(VOCAB, (2, samples, length), generator=torch.Generator().manual_seed(seed)))


def converted(model, recipe, chosen=lambda name: "head" not in name):
    """torchao's version of `model`, emulated."""
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", True)
    return float8.convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: chosen(name))


def reference(make, batches, recipe, micro_batches=1, **options):
    """The loss of each step, and how far each weight has moved. Without a recipe, in high precision."""
    model, criterion, optimizer = make()
    start, losses = {name: t.clone() for name, t in model.state_dict().items()}, []
    model = converted(model, recipe, **options) if recipe else model
    for inputs, targets in batches:
        optimizer.zero_grad()
        parts = zip(inputs.chunk(micro_batches), targets.chunk(micro_batches), strict=True)
        terms = [criterion(model(x), y) * len(x) / len(inputs) for x, y in parts]
        sum(terms).backward()
        losses.append(sum(terms).detach())
        optimizer.step()
    return {"losses": torch.stack(losses)} | {name: t - start[name] for name, t in model.state_dict().items()}


def _train(make, batches, strategy, with_plan):
    model, criterion, optimizer = make()
    start = {name: t.clone() for name, t in model.state_dict().items()}
    engine = auto.Engine(model, criterion, optimizer, strategy=strategy)
    losses = torch.stack([engine.step(one) for one in batches])
    moved = {name: t - start[name] for name, t in engine.state_dict().items()}
    return {"losses": losses} | moved, engine.parts.stepper.last_plan if with_plan else None


def trained(make, batches, strategy, ranks, real=False):
    """The same under Meshpass, and the plan of the last batch."""
    (first, plan), *others = (launch if real else simulate)(_train, ranks, (make, batches, strategy, not real))
    for record, _ in others:
        torch.testing.assert_close(record, first, rtol=0, atol=0)
    return first, plan


def error(found, expected):
    """The largest over the tensors, as a share of each one's norm. Float8 itself makes it 0.05 or more."""
    assert found.keys() == expected.keys()
    shares = [(found[name] - one).norm() / one.norm().clamp(min=1e-12) for name, one in expected.items()]
    return float(torch.stack(shares).max())


def assert_equals_torchao(make, batches, strategy, ranks, real=False, **options):
    found, plan = trained(make, batches, strategy, ranks, real)
    recipe, micro_batches = strategy["float8"].get("recipe", "tensorwise"), strategy.get("accumulate_steps", 1)
    assert error(found, reference(make, batches, recipe, micro_batches, **options)) < 1e-4
    return plan

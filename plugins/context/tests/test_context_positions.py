"""What is not attention: ops that move or mix positions, the rest of the Engine, and mistakes."""

import pytest
import torch
import torch.nn.functional as F
from context_models import VOCAB, batches, job, local_shapes, notes, padded, strategy
from torch import nn

from meshpass import auto
from meshpass.plugin import StrategyError
from meshpass.testing import assert_equals_reference, simulate

sweep = pytest.mark.sweep
DATA = batches(13, 13)


class Convolution(nn.Conv1d):
    def __init__(self, hidden):
        super().__init__(hidden, hidden, 3, padding=2, groups=hidden)

    def forward(self, x):
        return super().forward(x.mT)[..., : x.shape[1]].mT


class Recurrence(nn.GRU):
    def __init__(self, hidden):
        super().__init__(hidden, hidden, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0]


def scan(_hidden):
    return lambda x: x.cumsum(1)


def mirror(_hidden):
    return lambda x: x + x.flip(1) + x.roll(2, 1)


def loop(_hidden):
    def run(x):
        states = [x[:, 0]]
        for position in range(1, x.shape[1]):
            states.append(0.5 * states[-1] + x[:, position])
        return torch.stack(states, 1)

    return run


@pytest.mark.parametrize(
    ("mix", "kind"),
    [
        (Convolution, "aten.conv1d"),
        (scan, "aten.cumsum"),
        pytest.param(Recurrence, "aten.", marks=sweep),
        pytest.param(mirror, "aten.flip", marks=sweep),
        pytest.param(loop, "aten.select", marks=sweep),
    ],
)
def test_an_op_that_mixes_positions_is_right_and_its_cost_is_told(mix, kind):
    plan = assert_equals_reference(job(mix=mix), DATA, strategy("ring", 3), ranks=3)
    (note,) = [line for line in notes(plan).splitlines() if line.startswith(f"context: {kind}")][:1]
    assert "each of the 3 ranks gathers 3.25 KiB" in note
    assert (2, 13, VOCAB) not in local_shapes(plan)


def token_shift(_hidden):
    return lambda x: x + F.pad(x, (0, 0, 1, -1)) + F.pad(x[:, 2:], (0, 0, 0, 2), value=0.5)


def centring(_hidden):
    return lambda x: x - x.mean(1, keepdim=True)


def first_and_last(logits, batch):
    return F.cross_entropy(logits[:, 0] + logits[:, -1:].squeeze(1), batch["ids"][:, 0])


@pytest.mark.parametrize("lengths", [(13, 13), pytest.param((13, 8, 9, 10, 22, 6), marks=sweep)])
@pytest.mark.parametrize("options", [{"mix": token_shift}, {"mix": centring, "loss": first_and_last}])
def test_shifts_means_and_picks_gather_nothing(options, lengths):
    plan = assert_equals_reference(job(**options), batches(*lengths), strategy("ring", 3), ranks=3)
    assert notes(plan) == "context: 1 attention op over 3 ranks by ring"


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gates, delay):
        context.save_for_backward(x, gates)
        context.delay = delay
        return F.pad(x * gates, (0, 0, delay, -delay))

    @staticmethod
    def backward(context, gradient):
        (x, gates), gradient = context.saved_tensors, F.pad(gradient, (0, 0, -context.delay, context.delay))
        return gradient * gates, (gradient * x).sum_to_size(gates.shape), None


def gated(delay, flat=False):
    def run(x):
        if flat:
            return Gate.apply(x.flatten(0, 1), x.flatten(0, 1).tanh(), delay).view(x.shape)
        return Gate.apply(x, torch.arange(x.shape[1], dtype=x.dtype).cos()[None, :, None], delay)

    return lambda _hidden: run


@pytest.mark.parametrize(
    ("delay", "flat", "data"), [(0, False, 1), (9, False, 1), *(pytest.param(0, f, 2, marks=sweep) for f in (0, 1))]
)
def test_a_function_is_split_if_it_treats_positions_alone(delay, flat, data):
    lengths = (13, 13) if data == 1 else (13, 8, 9)
    settings = strategy("ring", mesh={"dp": data})
    plan = assert_equals_reference(job(mix=gated(delay, flat)), batches(*lengths), settings, ranks=2 * data)
    assert ("context: Gate" in notes(plan)) == bool(delay) and not plan.gathering


class TorchsOwn(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.embed, self.attention = nn.Embedding(VOCAB, 8), nn.MultiheadAttention(8, 2)
        self.head, self.need_weights = nn.Linear(8, VOCAB), need_weights

    def forward(self, ids, keep, starts):
        x, later = self.embed(ids.T), torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        x, _ = self.attention(x, x, x, ~keep, self.need_weights, later)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.T.flatten())


@sweep
@pytest.mark.parametrize("mode", ["heads", "gather", "ring"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_with_the_positions_first(need_weights, mode):
    def make():
        model = TorchsOwn(need_weights).double()
        return model, None, torch.optim.SGD(model.parameters(), 0.1)

    plan = assert_equals_reference(make, DATA, strategy(mode), ranks=2)
    assert len(notes(plan).splitlines()) == 1 and "scores" not in notes(plan)


def dropping(query, key, value, **options):
    return F.dropout(F.scaled_dot_product_attention(query, key, value, dropout_p=0.25, **options), 0.25)


@pytest.mark.parametrize("mode", ["ring", pytest.param("heads", marks=sweep)])
def test_exact_draws_do_not_depend_on_the_split(mode):
    def train(settings):
        torch.manual_seed(0)
        engine = auto.Engine(*job(padded, attend=dropping)(), strategy={**settings, "rng": "exact"})
        return [engine.step(batch) for batch in DATA], engine.state_dict()

    torch.testing.assert_close(simulate(train, 2, (strategy(mode),))[0], train({}), rtol=1e-9, atol=1e-9)


@sweep
@pytest.mark.parametrize("mode", ["heads", "ring"])
def test_shares_of_their_own_length(mode):
    shares = [batches(7 + step, 12 - step) for step in range(3)]

    def train(settings):
        torch.manual_seed(0)
        engine = auto.Engine(*job(padded)(), strategy=settings)
        return [engine.step(pair[engine.data_rank], local=True) for pair in shares], engine.state_dict()

    found = simulate(train, 4, (strategy(mode, mesh={"dp": 2}),))
    torch.testing.assert_close(found, simulate(train, 2, ({},)) * 2, rtol=1e-9, atol=1e-9)


def test_predictions_have_all_positions():
    make = job(padded, loss=lambda logits, _: logits)

    def predict():
        torch.manual_seed(0)
        return auto.Engine(make()[0], strategy=strategy("ring")).predict([DATA[0]])

    torch.manual_seed(0)
    expected = make()[0](**DATA[0])
    torch.testing.assert_close(simulate(predict, 2), [expected] * 2, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context": {}, "mesh": {"dp": 2}}, "has no axis 'cp'"),
        (strategy(), "finds no attention"),
        ({"mesh": {"cp": 2}}, "Nothing uses the mesh axis 'cp'"),
    ],
)
def test_a_mistake_is_named(settings, message):
    model = nn.Linear(4, 3)
    engine = auto.Engine(model, nn.MSELoss(), torch.optim.SGD(model.parameters()), strategy=settings)
    with pytest.raises(StrategyError, match=message):
        engine.plan((torch.zeros(2, 5, 4), torch.zeros(2, 5, 3)))

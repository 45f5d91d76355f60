"""With `local=True`, each rank's share is computed at its own size, and sums and counts are global."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from scripts import assert_trains_alike
from small_jobs import job
from torch import nn

from meshpass import auto
from meshpass.testing import launch, simulate, this_rank

SHAPES = [((2, 5), (3, 3)), ((2, 4), (2, 4)), ((1, 7), (4, 2)), ((3, 9), (2, 6))]


def share(step, rank):
    generator = torch.Generator().manual_seed(2 * step + rank)
    return tuple(torch.randn(*SHAPES[step][rank], width, dtype=torch.float64, generator=generator) for width in (4, 3))


def assert_shares_train_alike(make, joined_loss, share=share, strategy=None, real=False, warns=None, steps=4):
    """`joined_loss(model, shares)` is the reference. Returns how many programs rank 0 compiled."""

    def run():
        torch.manual_seed(0)
        engine = auto.Engine(*make(), strategy=strategy)
        losses = [engine.step(share(step, engine.data_rank), local=True) for step in range(steps)]
        return losses, engine.state_dict(), len(engine._stepper.plans)

    torch.manual_seed(0)
    (model, _, optimizer), expected = make(), []
    for step in range(steps):
        optimizer.zero_grad()
        (loss := joined_loss(model, [share(step, rank) for rank in range(2)])).backward()
        optimizer.step()
        expected.append(loss.detach())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = (launch if real else simulate)(run, 2)
    for *trained, _ in found:
        torch.testing.assert_close(trained, [expected, model.state_dict()], rtol=1e-9, atol=1e-9)
    said = [str(one.message) for one in caught if one.category is auto.MeshpassWarning]
    assert [warns in text for text in said] == [True] * 2 if warns else not said, said
    return found[0][2]


def predictions(self, x):
    return self.b((self.a(x) + self.places[: x.shape[1]]).cumsum(1))


def with_places(forward):
    return job(forward, places=lambda: nn.Parameter(torch.randn(9, 4)))


def over_all_tokens(model, shares):
    errors = torch.cat([(predictions(model, x) - y).flatten() for x, y in shares])
    return errors.square().mean()


MEANS = {
    "a loss function's": lambda self, x, y: F.mse_loss(predictions(self, x), y),
    "by numel": lambda self, x, y: (predictions(self, x) - y).square().sum() / y.numel(),
    "dim by dim": lambda self, x, y: (predictions(self, x) - y).square().sum() / y.shape[0] / y.shape[1] / 3,
    "by ones": lambda self, x, y: (predictions(self, x) - y).square().sum() / torch.ones_like(y).sum(),
    "by len": lambda self, x, y: (predictions(self, x) - y).square().sum() / float(len(y) * y.shape[1] * 3),
    "by positions": lambda self, x, y: (
        (predictions(self, x) - y).square().sum() / ((torch.arange(y.shape[1]) >= 0).sum() * 3 * len(y))
    ),
    "by a mask": lambda self, x, y: (predictions(self, x) - y).square().sum() / (y == y).sum(),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_is_over_the_tokens_of_all_shares_and_needs_one_program(name):
    assert assert_shares_train_alike(with_places(MEANS[name]), over_all_tokens) == 1


def test_on_real_ranks_and_in_micro_batches():
    make = with_places(MEANS["a loss function's"])
    assert_shares_train_alike(make, over_all_tokens, strategy={"accumulate_steps": 2}, real=True)


def test_batch_norm_sees_the_tokens_of_all_shares():
    def forward(self, x, y):
        return F.mse_loss(self.b(self.norm(self.a(x).flatten(0, 1))), y.flatten(0, 1))

    def joined(model, shares):
        return model(*(torch.cat([one.flatten(0, 1) for one in column])[None] for column in zip(*shares, strict=True)))

    assert_shares_train_alike(job(forward, norm=lambda: nn.BatchNorm1d(4)), joined)


def test_a_model_that_loops_over_the_length_gets_a_program_on_each_rank():
    def forward(self, x, y):
        state = x[:, 0]
        for step in range(1, x.shape[1]):
            state = self.a(state + x[:, step]).tanh()
        return F.mse_loss(self.b(state), y[:, 0])

    def by_samples(model, shares):
        return sum(model(x, y) * len(x) for x, y in shares) / sum(len(x) for x, _ in shares)

    assert_shares_train_alike(job(forward), by_samples, steps=3)


def test_an_op_that_mixes_samples_sees_its_own_share_and_a_warning_says_so():
    def forward(self, x, y):
        return F.mse_loss(self.b(self.a(x).softmax(0)), y, reduction="sum")

    reference = lambda model, shares: sum(model(*one) for one in shares)  # noqa: E731
    assert_shares_train_alike(job(forward), reference, two_steps, warns="sees only its rank's share", steps=2)


def graph(step, rank):
    generator, nodes = torch.Generator().manual_seed(2 * step + rank), 5 + step + 3 * rank
    edges = torch.randint(nodes, (2, 2 * nodes + 1), generator=generator)
    x, y = (torch.randn(nodes, width, dtype=torch.float64, generator=generator) for width in (4, 3))
    return x, edges, torch.tensor(0.5, dtype=torch.float64), y


def passes_messages(self, x, edges, gain, y):
    hidden = self.a(x)
    return F.mse_loss(self.b(self.norm(hidden.index_add(0, edges[1], hidden[edges[0]] * gain))), y)


def as_one_graph(shares):
    (x, edges, gain, y), (x2, edges2, _, y2) = shares
    return torch.cat([x, x2]), torch.cat([edges, edges2 + len(x)], 1), gain, torch.cat([y, y2])


def test_each_share_may_have_an_edge_list_of_its_own():
    make = job(passes_messages, norm=lambda: nn.BatchNorm1d(4))
    assert assert_shares_train_alike(make, lambda model, shares: model(*as_one_graph(shares)), graph) == 1


def test_a_count_that_is_an_entry_of_the_share_is_global_too():
    def forward(self, x, edges, gain, y):
        return (self.b(x) - y).square().sum() / (edges[0] >= 0).cumsum(0)[-1] + self.a.weight.square().sum()

    assert_shares_train_alike(job(forward), lambda model, shares: model(*as_one_graph(shares)), graph)


def two_steps(step, rank):
    return share((0, 3)[step], rank)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, y: (self.b(x) - y).abs().max(),
        lambda self, x, y: sum(F.mse_loss(self.b(x[:, t]), y[:, t]) for t in range(x.shape[1])),
        lambda self, x, y: (self.b(x) - y).square().sum() / y.shape.numel(),
    ],
    ids=["maximum", "a loss for each time step", "a count that Python has taken"],
)
def test_what_does_not_add_up_is_averaged_by_samples_with_a_warning(forward):
    def by_samples(model, shares):
        return sum(model(x, y) * len(x) for x, y in shares) / sum(len(x) for x, _ in shares)

    assert_shares_train_alike(job(forward), by_samples, two_steps, warns="sees only its rank's share", steps=2)


def test_a_global_batch_may_have_entries_that_are_not_samples():
    data = [as_one_graph([graph(step, 0), graph(step, 1)]) for step in range(4)]
    stepper = assert_trains_alike(job(passes_messages, norm=nn.Identity), data, gathers=True)
    assert len(stepper.plans) == 2


def test_noise_differs_between_the_ranks():
    def forward(self, x, y):
        noise = torch.rand(x.shape[0], dtype=x.dtype)
        auto.fetch((noise * x[:, 0, 0]).sum(), "difference")
        return F.mse_loss(self.b(x), y)

    def run():
        engine, length = auto.Engine(*job(forward)()), 3 + this_rank()
        engine.step(
            (torch.full((2, length, 4), 1.0 - 2 * this_rank()).double(), torch.zeros(2, length, 3).double()), local=True
        )
        return engine.logs["difference"]

    first, second = simulate(run, 2)
    assert first == second != 0

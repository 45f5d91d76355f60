"""Code that cannot be captured runs eagerly, as one op."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scripts import assert_same_script, assert_trains_alike, train
from small_jobs import Custom, batches, job, sgd
from torch import nn

from meshpass import auto
from meshpass.testing import simulate, this_rank

DATA = batches(6, 6, 6, 6)


def around(inner, **members):
    """A model whose middle module, `island`, has `inner` as its forward."""

    def forward(self, x, y):
        return F.mse_loss(self.b(self.island(self.a(x))), y)

    return job(forward, island=lambda: Custom(inner, c=nn.Linear(4, 4), **{k: v() for k, v in members.items()}))


def seeded(step):
    random.seed(step), np.random.seed(step), torch.manual_seed(step)


def hooks(self, x):
    hidden = self.c(x)
    hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return hidden.tanh()


def takes_forces(self, x):
    (force,) = torch.autograd.grad(self.c(x).tanh().sum(), x, create_graph=True)
    return force


def draws_in_python(self, x):
    return self.c(x) * random.uniform(0.5, 1.5)


def draws_in_numpy(self, x):
    return self.c(x) + np.random.rand()


def drops_a_layer(self, x):
    return x if torch.rand(()) < 0.5 else self.c(x)


def loops_over_data(self, x):
    return torch.stack(
        [self.c(row) * (2 if first > 0 else 1) for row, first in zip(x, x[:, 0].tolist(), strict=True)]
    ) + int(x.detach().numpy().ndim)


def reads_strides(self, x):
    return self.c(x).as_strided((len(x), 4), (4, 1))


ALONE = [hooks, takes_forces, draws_in_python, draws_in_numpy, drops_a_layer, loops_over_data, reads_strides]


@pytest.mark.parametrize("inner", ALONE, ids=lambda f: f.__name__)
def test_an_island_sees_the_whole_batch_and_one_warning_says_how_to_mend_that(inner):
    stepper = assert_trains_alike(around(inner), DATA, between=seeded, warns="per_sample: ['island']")
    assert list(stepper.capturer.paths.islands) == ["island"] and len(stepper.plans) == 1


@pytest.mark.parametrize("inner", ALONE, ids=lambda f: f.__name__)
def test_per_sample_keeps_it_on_a_ranks_own_samples(inner):
    assert_trains_alike(around(inner), DATA, {"per_sample": ["isl*"]}, between=seeded)


def test_per_sample_islands_add_up_over_micro_batches_and_take_new_sizes():
    strategy = {"per_sample": ["island"], "accumulate_steps": 2}
    assert len(assert_trains_alike(around(takes_forces), batches(6, 8, 7, 10, 12), strategy).plans) == 3


def test_the_users_random_stream_goes_on_from_step_to_step_on_real_ranks():
    assert_trains_alike(around(draws_in_python), DATA, real=True, between=lambda step: step or random.seed(1))


def test_ranks_that_are_seeded_differently_still_draw_alike():
    def run():
        torch.manual_seed(0)
        engine = auto.Engine(*around(drops_a_layer)())
        torch.manual_seed(this_rank())
        return train(engine, data=DATA)

    with pytest.warns(auto.MeshpassWarning):
        first, second = simulate(run, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_layer_that_is_never_dropped_is_no_island():
    stepper = assert_trains_alike(around(lambda self, x: x if torch.rand(()) < 0.0 else self.c(x)), DATA)
    assert not stepper._adopted.checks.names


@pytest.mark.parametrize(
    "inner",
    [
        lambda self, x: self.c(x + x.roll(1, 0) if random.random() < 0.2 else x),
        lambda self, x: self.c(x - x.mean(0)) * random.random(),
        lambda self, x: (y := self.c(x), y.requires_grad and y.register_hook(lambda g: g / g.norm()))[0],
    ],
)
def test_per_sample_is_refused_where_the_code_mixes_samples(inner):
    engine = auto.Engine(*around(inner)(), strategy={"per_sample": ["island"]})
    with pytest.raises(auto.CaptureError, match="island is marked per_sample, but it mixes samples"):
        engine.step(DATA[0])


def test_per_sample_allows_dropout_and_names_a_glob_that_matches_nothing():
    make = around(lambda self, x: F.dropout(self.c(x)) + torch.randn_like(x))
    assert auto.Engine(*make(), strategy={"per_sample": ["island"]}).step(DATA[0]).isfinite()
    with pytest.raises(auto.StrategyError, match="'iland' matches no module.*\n.*island"):
        auto.Engine(*make(), strategy={"per_sample": ["iland"]}).step(DATA[0])


def test_a_marked_function_may_use_the_models_weights():
    def forward(self, x, y):
        return F.mse_loss(self.b(auto.per_sample(lambda x: self.a(x) * random.random())(x)), y)

    assert_trains_alike(job(forward), DATA, between=seeded)


def test_hooks_of_modules_and_of_parameters_are_called_once_a_step():
    def script(make_engine):
        model, loss, optimizer = around(lambda self, x: self.c(x))()
        seen = []
        model.island.register_full_backward_hook(
            lambda _, given, __: (seen.append(given[0].norm()), (given[0] * 3,))[1]
        )
        model.b.weight.register_hook(lambda gradient: gradient / gradient.norm())
        return train(make_engine(model, loss, optimizer), data=DATA), seen

    assert_same_script(script, warns="backward hook")


def test_a_gradient_penalty_makes_an_island_of_all_that_it_differentiates():
    def forward(self, x, y):
        x = x.clone().requires_grad_()
        hidden = self.a(x)
        return self.penalty(x, hidden) + F.mse_loss(self.b(hidden), y)

    def penalty(self, x, hidden):
        return torch.autograd.grad((x * hidden).sin().sum(), x, create_graph=True)[0].square().mean()

    stepper = assert_trains_alike(job(forward, penalty=lambda: Custom(penalty)), DATA, gathers=True)
    assert "" in stepper.capturer.paths.islands


@pytest.mark.parametrize("keeps", ["tensor", "number"])
def test_what_an_island_keeps_for_its_caller_widens_it(keeps):
    def inner(self, x):
        hidden = self.c(x) * random.random()
        self.extra = hidden.square().mean() if keeps == "tensor" else random.random()
        return hidden

    def forward(self, x, y):
        return F.mse_loss(self.b(self.island(self.a(x))), y) * (1 + self.island.extra)

    make = job(forward, island=lambda: Custom(inner, c=nn.Linear(4, 4)))
    assert_trains_alike(make, DATA, gathers=True, between=seeded)


def test_an_islands_buffers_counters_and_fetches_are_as_in_plain_pytorch():
    def inner(self, x):
        self.calls += 1
        auto.fetch(x.sum(), "total")
        return self.norm(self.c(x)[:, None].expand(-1, 2, -1)).mean(1) * self.rng.random()

    def script(make_engine):
        members = {"norm": lambda: nn.InstanceNorm1d(2, track_running_stats=True), "rng": lambda: random.Random(3)}
        engine = make_engine(*around(inner, calls=int, **members)())
        trained = train(engine, data=DATA)
        assert not isinstance(engine, auto.Engine) or set(engine.logs) == {"loss", "grad_norm", "total"}
        return trained, engine.model.island.calls

    assert_same_script(script, warns="samples of all ranks")


def test_results_whose_shape_depends_on_data_widen_the_island():
    def inner(self, x):
        return self.c(x)[: 1 + random.randrange(len(x))]

    def forward(self, x, y):
        return self.b(self.island(self.a(x))).square().sum()

    make = job(forward, island=lambda: Custom(inner, c=nn.Linear(4, 4)))
    assert_trains_alike(make, DATA, gathers=True, between=seeded)


def test_a_loop_until_convergence_is_an_island():
    def inner(self, x):
        while x.abs().max() > 0.3:
            x = self.c(x).tanh() * 0.1 + x / 2
        return x

    assert_trains_alike(around(inner), DATA, gathers=True)


def test_a_loss_function_can_be_an_island():
    def loss(output, target):
        order = np.argsort(output.detach().numpy()[:, 0])
        return F.mse_loss(output[order], target)

    assert_trains_alike(lambda: sgd(nn.Linear(4, 3), loss), DATA, gathers=True)


def test_what_feeds_only_an_argument_that_an_island_leaves_unused_is_not_updated():
    def forward(self, x, y):
        return F.mse_loss(self.b(self.pick(self.a(x), x)), y)

    def make():
        model = job(forward, pick=lambda: Custom(lambda self, first, second: random.choice([first, second])))()[0]
        return model, None, torch.optim.Adam(model.parameters(), 0.01)

    assert_trains_alike(make, batches(*[6] * 6), gathers=True, between=seeded)


def test_verify_compares_a_model_with_an_island():
    def inner(self, x):
        (hidden := self.c(x)).register_hook(lambda gradient: 2 * gradient)
        return hidden

    with pytest.warns(auto.MeshpassWarning, match="samples of all ranks"):
        assert auto.verify(*around(inner)(), DATA[0]).ok

"""However a layer of experts is written, it becomes products that each rank computes on its own tokens."""

from functools import partial

import pytest
import torch
from mixtures import (
    LISTS,
    RARER_LISTS,
    RARER_STACKS,
    STACKS,
    Model,
    batches,
    by_masks,
    gated_after,
    gated_before,
    job,
    over_those_hit,
)

from meshpass import auto
from meshpass.testing import assert_equals_reference

DATA = batches((4, 3), (4, 3))
RARER = RARER_LISTS + RARER_STACKS


def products(plan):
    return plan.global_program.find("meshpass.routed_product")


@pytest.mark.parametrize("form", [*LISTS, *STACKS, *(pytest.param(form, marks=pytest.mark.sweep) for form in RARER)])
def test_each_form_equals_the_reference_and_gathers_nothing(form):
    plan = assert_equals_reference(job(form, experts=3), DATA, ranks=2)
    assert len(products(plan)) == 2 and not plan.gathering


def by_reversed_counts(self, x, chosen, weights):
    order, counts = chosen.flatten().argsort(stable=True), torch.bincount(chosen.flatten(), minlength=3).tolist()
    parts = x[order // self.k].split(counts[::-1])
    rows = torch.cat([part @ self.up[i].T @ self.down[i].T for i, part in enumerate(parts)])
    return torch.zeros_like(x).index_add(0, order // self.k, rows)


@pytest.mark.parametrize(
    "form",
    [partial(gated_before, activation=torch.sigmoid), partial(gated_after, blank=0.1), by_reversed_counts],
    ids=["an expert makes something of nothing", "gates are not zero", "counts are of other experts"],
)
def test_what_only_looks_like_a_form_is_left_alone(form):
    def make():
        model, _, optimizer = job(gated_after, experts=3)()
        model.layers[0].form = form
        return model, None, optimizer

    assert not products(assert_equals_reference(make, DATA[:1], ranks=1))


def test_one_program_serves_whichever_experts_are_idle():
    make, data = job(over_those_hit, experts=5, k=1), batches(*[(2, 1)] * 5)
    assert_equals_reference(make, data, ranks=2)
    engine = auto.Engine(*make())
    for batch in data:
        engine.step(batch)
    assert engine._stepper.capturer.exports == 1


def test_a_loop_that_counts_its_turns_keeps_its_checks():
    def counting(self, x, chosen, weights):
        out, turns = torch.zeros_like(x), 0
        for (number,) in (torch.nn.functional.one_hot(chosen, 3).sum((0, 1)) > 0).nonzero():
            token, _ = torch.where(chosen == number)
            out.index_add_(0, token, x[token] @ self.up[number].T @ self.down[number].T)
            turns += 1
        return out / turns

    def make():
        model = Model(over_those_hit, experts=3, favour=[9, 9, -9]).double()
        model.layers[0].form = counting
        return model, None, torch.optim.SGD(model.parameters(), 0.1)

    assert_equals_reference(make, DATA, ranks=2)


def test_a_token_with_more_experts_than_the_router_chose_leaves_the_loop_as_it_is():
    def with_neighbours(self, x, chosen, weights):
        return by_masks(self, x, torch.cat([chosen, (chosen + 1) % 3], 1), weights.repeat(1, 2))

    assert not products(assert_equals_reference(job(with_neighbours, experts=3, k=1), DATA, ranks=2))


@pytest.mark.parametrize("highest", [2, 5])
def test_counts_of_a_given_length_stay_on_their_rank_until_a_number_exceeds_it(highest):
    class Weighted(torch.nn.Linear):
        def forward(self, x, classes):
            counts = torch.bincount(classes, minlength=3)
            return (super().forward(x).square().sum(0) * counts[:3]).sum() / counts.square().sum()

    def make():
        model = Weighted(4, 3).double()
        return model, None, torch.optim.SGD(model.parameters(), 0.1)

    data = [(x[:, 0], torch.tensor([0, 2, 2, last])) for (x, _), last in zip(DATA, (1, highest), strict=True)]
    plan = assert_equals_reference(make, data, ranks=2)
    assert highest > 2 or not plan.gathering


def test_each_layer_checks_its_own_loop():
    def with_next_too(self, x, chosen, weights):
        also = torch.where(self.favour[0] > 0, (chosen + 1) % 3, chosen)
        return by_masks(self, x, torch.cat([chosen, also], 1), weights.repeat(1, 2))

    def make():
        model, _, optimizer = job(with_next_too, layers=2, experts=3, k=1)()
        model.layers[0].favour[0] = 0.01
        return model, None, optimizer

    assert_equals_reference(make, DATA[:1], ranks=1)

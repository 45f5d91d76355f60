"""Python that looks at data: branches, numbers and sizes that come from tensors."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from scripts import Plain, assert_same_script, assert_trains_alike, train
from small_jobs import batches, job
from torch import nn

from meshpass import auto
from meshpass.testing import simulate

DATA = batches(6, 6, 6, 6)


def picks_rows(self, x, y):
    kept = y[:, 0] > 0
    return F.mse_loss(self.b(self.a(x)[kept]), y[kept])


def picks_labelled_tokens(self, x, y):
    labels = torch.where(x > 0.2, (x * 7).long() % 3, -100)
    scores = self.b(self.a(x)[:, None] * x[..., None])
    return F.cross_entropy(scores[labels != -100], labels[labels != -100])


def puts_rows_back(self, x, y):
    hidden = self.a(x).clone()
    hot = hidden > 0.1
    hidden[hot] = hidden[hot].sqrt()
    return F.mse_loss(self.b(hidden), y)


def scatters(self, x, y):
    hidden, kept = self.a(x), x[:, 0] > 0
    return F.mse_loss(self.b(x.masked_scatter(kept[:, None], hidden[kept].tanh())), y)


def scatters_a_part_for_each_sample(self, x, y):
    mask = torch.zeros_like(x, dtype=torch.bool).scatter(1, x.topk(3).indices, True)
    return F.mse_loss(self.b(self.a(x).masked_scatter(mask, self.b(x))), y)


def assigns_by_sample(self, x, y):
    hidden = self.a(x).clone()
    hidden[torch.arange(len(x)), x.argmax(1) - 2] = y[:, 0]
    return F.mse_loss(self.b(hidden), y)


def writes_its_mask_twice(self, x, y):
    picked = self.b(self.a(x))[y > 0]
    return F.mse_loss(picked, y[y > 0]) + picked.sum() / max(len(picked), 1)


def selects(self, x, y):
    return (self.b(self.a(x)) - y).masked_select(y > 0).square().sum() / len(x)


def routes_by_position(self, x, y):
    weights, choices = self.b(x).softmax(-1).topk(2)
    mixed = torch.zeros_like(x)
    for number in range(3):
        token, slot = torch.where(choices == number)
        mixed.index_add_(0, token, self.a(x[token] + number) * weights[token, slot, None])
    return F.mse_loss(self.b(mixed), y)


def routes_by_mask(self, x, y):
    choices, mixed = self.b(x).argmax(-1), torch.zeros_like(x)
    for number in range(3):
        mixed[choices == number] = self.a(x[choices == number] * (number + 1))
    return F.mse_loss(self.b(mixed), y)


def takes_nonzero(self, x, y):
    rows = (y[:, 0] > 0).nonzero().squeeze(1)
    return F.mse_loss(self.b(self.a(x).index_select(0, rows)), y[rows], reduction="sum")


def repeats_rows(self, x, y):
    times = (x[:, 0].abs() * 2).long() + 1
    return self.b(self.a(x).repeat_interleave(times, dim=0)).square().mean()


def divides_by_an_item(self, x, y):
    return F.mse_loss(self.b(self.a(x)), y, reduction="sum") / max((y > 0).sum().item(), 1) ** 0.5


def branches_on_the_batch(self, x, y):
    hidden = self.a(x)
    return F.mse_loss(self.b(hidden.tanh() if x.sum() > 0 else hidden), y)


def asserts(self, x, y):
    assert x.isfinite().all()
    if not (y.abs() < 100).all():
        raise ValueError("y is too large")
    torch._check((x != 1234).sum().item() == x.numel())
    return F.mse_loss(self.b(self.a(x)), y)


ROWS_ALONE = [picks_rows, picks_labelled_tokens, puts_rows_back, scatters, selects, routes_by_position, routes_by_mask]
ROWS_ALONE += [takes_nonzero, repeats_rows, divides_by_an_item, branches_on_the_batch, asserts]
ROWS_ALONE += [scatters_a_part_for_each_sample, assigns_by_sample, writes_its_mask_twice]


@pytest.mark.parametrize("forward", ROWS_ALONE, ids=lambda f: f.__name__)
def test_rows_that_stand_alone_stay_on_their_rank_and_add_up_over_micro_batches(forward):
    assert_trains_alike(job(forward), DATA, {"accumulate_steps": 2}, ranks=3)


def test_spans_take_new_sizes_on_real_ranks():
    assert_trains_alike(job(picks_labelled_tokens), batches(6, 5, 8, 7), real=True)


def counts_classes(self, x, y):
    _, inverse, counts = (x[:, 0] > 0).long().unique(return_inverse=True, return_counts=True)
    return ((self.b(self.a(x)) - y).square().sum(1) / counts[inverse]).sum()


def centres_picked_rows(self, x, y):
    picked = self.b(self.a(x))[x[:, 0] > -0.5]
    return (picked - picked.mean(0)).square().mean()


def pairs_other_rows(self, x, y):
    first, hidden = x[:, 0] > x[:, 0].median(), self.b(self.a(x))
    return (hidden[first] * hidden[~first]).sum()


def takes_the_first_picked(self, x, y):
    return self.b(self.a(x))[x[:, 0] > -1].cumsum(0).square().sum()


def scatters_across_samples(self, x, y):
    return F.mse_loss(self.b(self.a(x).masked_scatter(x > 0.5, self.b(x))), y)


def splits_by_lengths(self, x, y):
    first = (x[:, 0] > 0).sum()
    return F.mse_loss(
        torch.cat([self.b(part).cumsum(0) for part in x.split(torch.stack([first, len(x) - first]).tolist())]), y
    )


def uses_row_numbers(self, x, y):
    rows = (y[:, 0] > -1).nonzero()[:, 0]
    return (self.b(self.a(x))[rows].sum(1) * rows).sum()


MIXING = [counts_classes, centres_picked_rows, pairs_other_rows, takes_the_first_picked, scatters_across_samples]


@pytest.mark.parametrize("forward", [*MIXING, splits_by_lengths, uses_row_numbers])
def test_rows_that_do_mix_are_gathered_with_a_warning(forward):
    assert_trains_alike(job(forward), DATA, gathers=True)


def test_a_length_from_the_batch_cuts_every_sample():
    def forward(self, x, y):
        return self.a(x)[:, : int((x[:, 0] > 0).sum().clamp(1, 4))].square().sum()

    assert_trains_alike(job(forward), DATA)


@pytest.mark.parametrize("real", [False, True])
def test_a_branch_on_weights_that_turns_leaves_no_trace_of_the_dropped_step(real):
    def forward(self, x, y):
        hidden = self.norm(self.a(x))
        self.calls += 1
        return F.mse_loss(self.b(hidden * 2 if (hidden[:, 0] * y[:, 0]).mean() > 0 else hidden.tanh()), y)

    make = job(forward, norm=lambda: nn.BatchNorm1d(4), calls=lambda: torch.zeros(()))
    stepper = assert_trains_alike(make, batches(*[6] * 8), real=real)
    assert real or len(stepper.plans) == 2


def test_a_failed_assertion_raises_the_models_own_error_and_training_goes_on():
    def script(make_engine):
        engine = make_engine(*job(asserts)())
        engine.step(DATA[0])
        with pytest.raises((ValueError, auto.CaptureError), match="y is too large"):
            engine.step((DATA[1][0], DATA[1][1].index_fill(0, torch.tensor([5]), 1000)))
        return train(engine, data=DATA)

    assert_same_script(script)


def test_items_that_are_logged_are_the_whole_batchs():
    def forward(self, x, y):
        loss = F.mse_loss(self.b(self.a(x)), y)
        assert not math.isnan(loss.item())
        self.log.append((math.exp(loss.item()), int((y > 0).sum()), float(loss) * 2))
        return loss

    def script(make_engine):
        engine = make_engine(*job(forward, log=list)())
        return train(engine, data=DATA), engine.model.log

    assert_same_script(script)


def test_an_error_on_one_ranks_rows_is_raised_on_all_and_changes_nothing():
    def forward(self, x, y):
        kept = x[:, 0] > -9
        return F.cross_entropy(self.b(x[kept]), y[:, 0].abs().long()[kept], reduction="sum")

    def run():
        torch.manual_seed(0)
        engine, (x, y) = auto.Engine(*job(forward)()), DATA[0]
        before = engine.state_dict()
        with pytest.raises((IndexError, auto.RankError), match="Target 7 is out of bounds"):
            engine.step((x, torch.zeros_like(y).index_fill(0, torch.tensor([5]), 7)))
        torch.testing.assert_close(engine.state_dict(), before)

    simulate(run, 2)


def test_values_are_printed_logged_and_kept_as_text_in_every_step(capsys):
    def forward(self, x, y):
        loss = F.mse_loss(self.b(self.a(x)), y)
        print(f"loss {loss:.4f}, or {loss.item():.2f}", (y > 0).sum().item())
        logging.getLogger("model").error("rows: %d", (x[:, 0] > 0).sum())
        self.last = f"{loss.item():.3f}"
        return loss

    def shown(make_engine):
        torch.manual_seed(0)
        engine = make_engine(*job(forward)())
        train(engine, data=DATA)
        return capsys.readouterr(), engine.model.last

    assert shown(auto.Engine) == shown(Plain)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("is_padded", [True, False])
def test_ctc_loss_stays_on_a_ranks_own_samples(reduction, is_padded):
    def forward(self, x, y):
        scores = self.b(self.a(x)[None] * x.T[..., None]).log_softmax(-1)
        targets, is_used = (y > 0).long() + 1, torch.arange(3) <= (x[:, :1] > 0)
        frames = 3 + (x[:, 1] > 0).long()
        return F.ctc_loss(scores, targets if is_padded else targets[is_used], frames, is_used.sum(1), 0, reduction)

    assert_trains_alike(job(forward), DATA, {"accumulate_steps": 2}, warns=None if is_padded else "samples of all")


def test_one_samples_integer_is_read_without_gathering_the_batch():
    assert_trains_alike(job(lambda self, x, y: F.mse_loss(self.b(x) * (x * 3).long()[-1, 0], y)), DATA, ranks=3)

"""Against torchao's converted model, in one process and on the global batch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from float8_jobs import (
    RECIPES,
    VOCAB,
    WIDTH,
    Model,
    assert_equals_torchao,
    batch,
    converted,
    error,
    job,
    loss,
    reference,
    trained,
)
from tiny_models import hf
from torch import nn

from meshpass import auto
from meshpass.testing import simulate, this_rank

sweep = pytest.mark.sweep
BATCHES = [batch(0), batch(1)]
STAGE_3 = {"sharding": {"stage": 3}}

STRATEGIES = {
    "one rank": (1, {}),
    "stage 1": (2, {"sharding": {"stage": 1}}),
    "stage 2": (2, {"sharding": {"stage": 2}, "accumulate_steps": 2}),
    "stage 3": (2, STAGE_3),
    "uneven shards": (3, STAGE_3),
    "groups": (4, {"sharding": {"stage": 3, "degree": 2}}),
    "mpu": (4, {"mesh": {"dp": 2, "mp": 2}, "mpu": {}, **STAGE_3}),
    "sequence": (2, {"mesh": {"mp": 2}, "mpu": {"sequence_parallel": True}}),
    "pipeline": (4, {"mesh": {"pp": 2, "dp": 2}, "pipeline": {}, "accumulate_steps": 2, **STAGE_3}),
    "zero bubble": (2, {"mesh": {"pp": 2}, "pipeline": {"schedule_mode": "ZBH1"}, "accumulate_steps": 4}),
    "recompute": (2, {"recompute": {}, **STAGE_3}),
    "short micro-batch": (2, {"accumulate_steps": 3}),
    "fusion": (2, {"fusion": {}}),
    "interleaved": (
        2,
        {"mesh": {"pp": 2}, "pipeline": {"schedule_mode": "ZBV"}, "accumulate_steps": 4, "recompute": {}},
    ),
}
QUICK = {("stage 3", "rowwise_with_gw_hp"), ("mpu", "rowwise"), ("pipeline", "tensorwise"), ("recompute", "tensorwise")}


@pytest.mark.parametrize(
    ("name", "recipe"),
    [pytest.param(n, r, marks=() if (n, r) in QUICK else sweep) for n in STRATEGIES for r in RECIPES],
)
def test_strategies(name, recipe):
    ranks, strategy = STRATEGIES[name]
    make = partial(job, layers=4 if name == "interleaved" else 1 + ("pipeline" in strategy))
    batches = [batch(0, 5), batch(1, 5)] if name == "short micro-batch" else BATCHES
    assert_equals_torchao(make, batches, {"float8": {"recipe": recipe}, **strategy}, ranks)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_comparison_would_notice_high_precision(recipe):
    assert error(reference(job, BATCHES, None), reference(job, BATCHES, recipe)) > 0.02


@pytest.mark.parametrize("recipe", ["tensorwise", pytest.param("rowwise", marks=sweep)])
def test_on_real_ranks(recipe):
    assert_equals_torchao(job, BATCHES, {"float8": {"recipe": recipe}, **STAGE_3}, 2, real=True)


@sweep
@pytest.mark.parametrize("recipe", RECIPES)
def test_sizes_that_vary_share_a_program(recipe):
    batches = [batch(seed, samples, length) for seed, (samples, length) in enumerate([(4, 3), (6, 5), (5, 7), (8, 4)])]
    plan = assert_equals_torchao(job, batches, {"float8": {"recipe": recipe}, **STAGE_3}, 2)
    assert plan.compiled.form.is_symbolic


@sweep
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_rank_without_samples(recipe):
    assert_equals_torchao(job, [batch(0, 2)], {"float8": {"recipe": recipe}}, 3)


@sweep
def test_micro_batches_change_nothing_if_only_rows_have_scales():
    found, _ = trained(job, BATCHES, {"float8": {"recipe": "rowwise_with_gw_hp"}, "accumulate_steps": 2}, 2)
    assert error(found, reference(job, BATCHES, "rowwise_with_gw_hp")) < 1e-4


@sweep
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("is_a_rank_idle", [False, True])
def test_unpad_leaves_dead_rows_out_of_the_maxima(recipe, is_a_rank_idle):
    ids, targets = batch(0, 4, 5)
    targets[:, 3:] = targets[0, 1:] = -100
    if is_a_rank_idle:
        targets[2:] = -100
    strategy = {"float8": {"recipe": recipe}, "unpad": {"balance": False}, **STAGE_3}
    found, plan = trained(job, [(ids, targets)], strategy, 2)
    assert "live" in str(plan.global_program.find("meshpass_float8.project")[0].result.shape)
    live = targets >= 0
    live[::2, 0] = True  # A rank always keeps its first row.
    assert error(found, reference(job, [(ids[live][None], targets[live][None])], recipe)) < 1e-4


@sweep
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("stage", [1, 3])
def test_amp_is_autocast(recipe, stage):
    class Half(nn.Module):
        """Linears alone, so that it is plain where amp rounds."""

        def __init__(self, casts):
            super().__init__()
            self.casts, self.first, self.second = casts, nn.Linear(WIDTH, 32, bias=False), nn.Linear(32, WIDTH, False)

        def forward(self, x):
            return self.second(self.first(x.bfloat16() if self.casts else x).relu()).float()

    def make(casts=False):
        model, _, optimizer = job(Half, torch.float32, casts=casts)
        return model, F.mse_loss, optimizer

    batches = [tuple(torch.randn(2, 8, WIDTH))]
    strategy = {"float8": {"recipe": recipe, "include": ["*"]}, "amp": {"use_master_grad": True}}
    expected = reference(partial(make, True), batches, recipe)
    found, _ = trained(make, batches, strategy | {"sharding": {"stage": stage}}, 2)
    assert error(found, expected) < 2**-8  # Each rank rounds its term of a weight's gradient to bfloat16.


@sweep
def test_an_overflow_in_float16_skips_the_step():
    def run():
        amp = {"dtype": "float16", "level": "o2", "init_loss_scaling": 2.0**24, "decr_every_n_nan_or_inf": 1}
        engine = auto.Engine(
            *job(dtype=torch.float32), strategy={"float8": {}, "amp": amp | {"decr_ratio": 2.0**-12}, **STAGE_3}
        )
        losses = [float(engine.step(batch(0))) for _ in range(3)]
        return losses, int(engine.logs["skipped_steps"])

    (first, second, third), skipped = simulate(run, 2)[0]
    assert skipped == 1 and first == second > third


class Forms(Model):
    """The first linear takes a sum of terms that lie on the ranks, or a tensor that no sample has a part in."""

    def __init__(self):
        super().__init__()
        self.place, self.of_places = nn.Parameter(torch.randn(3, WIDTH)), nn.Linear(WIDTH, WIDTH)
        self.wide, self.narrow, self.after = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def forward(self, ids):
        x = self.frozen(self.embed(ids) + self.of_places(self.place))
        return self.head(self.after(self.narrow(self.wide(self.blocks(self.blocks(x))).tanh())))


@sweep
@pytest.mark.parametrize("recipe", RECIPES)
def test_partial_sums_frozen_weights_and_a_layer_that_runs_twice(recipe):
    strategy = {"float8": {"recipe": recipe}, "mesh": {"dp": 2, "mp": 2}, "annotate": {"narrow.weight": [None, "mp"]}}
    assert_equals_torchao(partial(job, Forms), BATCHES, strategy | STAGE_3, 4)


@sweep
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_tied_head_on_another_stage(recipe):
    def make():
        model, _, _ = job(layers=2)
        model.head.weight = model.embed.weight
        return model, loss, torch.optim.SGD(model.parameters(), 0.1)

    strategy = {"float8": {"recipe": recipe, "include": ["*"]}, **STRATEGIES["pipeline"][1]}
    assert_equals_torchao(make, BATCHES, strategy, 4, chosen=lambda name: True)


@sweep
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_users_own_loop(recipe):
    def run():
        model, _, optimizer = job()
        start = {name: t.clone() for name, t in model.state_dict().items()}
        model, optimizer = auto.parallelize(model, optimizer, {"float8": {"recipe": recipe}, **STAGE_3})
        for one in batches:
            ids, targets = (t.flatten(0, 1)[None].split([5, t.numel() - 5], 1)[this_rank()] for t in one)
            (loss(model(ids), targets) * 2 * ids.numel() / one[0].numel()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {name: t - start[name] for name, t in auto.engine_of(model).state_dict().items()}

    batches = [batch(0), batch(1, 4, 4)]
    expected = reference(job, batches, recipe)
    del expected["losses"]
    assert error(simulate(run, 2)[0], expected) < 1e-4


@sweep
def test_prediction_and_a_checkpoint_that_needs_no_float8(tmp_path):
    def run():
        engine = auto.Engine(*job(), strategy={"float8": {}, **STAGE_3})
        engine.step(BATCHES[0])
        engine.save(tmp_path / "saved")
        predicted = engine.predict(list(BATCHES[1][0]), 4)
        return engine.state_dict(), predicted, engine.step(BATCHES[1])

    def resume(strategy):
        engine = auto.Engine(*job(), strategy=strategy)
        engine.load(tmp_path / "saved")
        return engine.state_dict(), engine.step(BATCHES[1])

    _, predicted, second = simulate(run, 2)[0]
    weights, plain = simulate(resume, 1, ({},))[0]
    torch.testing.assert_close(simulate(resume, 1, ({"float8": {}},))[0][1], second)
    assert plain != second
    (model := job()[0]).load_state_dict(weights)
    torch.testing.assert_close(predicted, converted(model, "tensorwise")(BATCHES[1][0]))


class Language(nn.Module):
    """A transformers model, whose head is called as the reference expects."""

    def __init__(self, family):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
        config = getattr(hf, f"{family}Config")(vocab_size=VOCAB, num_key_value_heads=2, use_cache=False, **sizes)
        self.inner = getattr(hf, f"{family}ForCausalLM")(config)

    def forward(self, ids):
        return self.inner(ids).logits


@sweep
@pytest.mark.parametrize(
    ("family", "strategy"),
    [
        ("Llama", {"mesh": {"dp": 2, "mp": 2}, "mpu": {"sequence_parallel": True}, "recompute": {}}),
        ("Llama", {"mesh": {"dp": 2, "cp": 2}, "context": {}}),
        ("Mixtral", {"mesh": {"dp": 2, "ep": 2}, "expert": {}}),
    ],
)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_transformers_models(family, strategy, recipe):
    make = partial(job, Language, torch.float32 if family == "Mixtral" else torch.float64, family=family)
    assert_equals_torchao(make, [batch(0, 4, 8)], {"float8": {"recipe": recipe}, **strategy, **STAGE_3}, 4)


@sweep
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_inductor(recipe):
    assert_equals_torchao(job, BATCHES, {"float8": {"recipe": recipe}, "inductor": {}}, 1)

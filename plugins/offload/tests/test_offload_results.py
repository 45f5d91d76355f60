"""Training under offload equals plain PyTorch, and the state lies where the strategy says."""

import copy

import pytest
import torch
import torch.nn.functional as F
from offload_jobs import (
    BATCHES,
    OPTIMIZERS,
    assert_same,
    engine_for,
    in_folder,
    make,
    masters,
    moments,
    offloaded,
    plain,
    train,
)

from meshpass import auto
from meshpass.testing import launch, simulate

sweep = pytest.mark.sweep


def trained(strategy, kind="adamw"):
    engine = engine_for(strategy, kind)
    result = train(engine)
    engine.step(BATCHES[0])
    early = [op for op in engine.parts.stepper.last_plan.program(0).find("update") if op.job != "after"]
    return result, in_folder(moments(engine), strategy["offload"]["optimizer"]), len(early)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_kind_of_optimizer(kind, tmp_path):
    result, places, early = trained(offloaded(tmp_path), kind)
    assert_same(result, plain(kind))
    # An entry that shares its memory with another has to stay where it is.
    assert early > 1 and places == ([True, False, False] * 8 if kind == "counting" else [True] * len(places))
    assert len(places) >= 8


def test_the_host_of_a_cpu_only_updates_early():
    result, _, early = trained(offloaded("host"))
    assert_same(result, plain())
    assert early > 1


PIPELINE = {"mesh": {"pp": 2}, "accumulate_steps": 4}


@pytest.mark.parametrize(
    ("ranks", "strategy"),
    [
        (2, {}),
        (2, {"sharding": {"stage": 1}, "accumulate_steps": 3}),
        (3, {"sharding": {"stage": 2}}),
        (2, {"sharding": {"stage": 3}}),
        (2, {"mesh": {"mp": 2}, "mpu": {}}),
        (2, PIPELINE | {"pipeline": {}}),
        pytest.param(2, PIPELINE | {"pipeline": {"schedule_mode": "ZBH1"}}, marks=sweep),
        pytest.param(2, PIPELINE | {"pipeline": {"schedule_mode": "VPP"}}, marks=sweep),
        pytest.param(4, {"mesh": {"dp": 2, "mp": 2}, "mpu": {}, "sharding": {"stage": 3}}, marks=sweep),
        pytest.param(2, {"sharding": {"stage": 3}, "recompute": {"modules": ["2", "4"]}, "ema": {}}, marks=sweep),
    ],
    ids=str,
)
def test_with_other_strategies(ranks, strategy, tmp_path):
    for result, places, early in simulate(trained, ranks, (offloaded(tmp_path, **strategy),)):
        assert_same(result, plain())
        assert places and all(places) and early


def test_on_real_ranks(tmp_path):
    for result, places, early in launch(trained, 2, (offloaded(tmp_path, sharding={"stage": 2}),)):
        assert_same(result, plain())
        assert places and all(places) and early
    assert not list(tmp_path.iterdir())


def test_clipping(tmp_path):
    expected = plain("sgd", 0.1)
    for result, places, early in simulate(trained, 2, (offloaded(tmp_path, max_grad_norm=0.1, sharding={}), "sgd")):
        assert_same(result, expected)
        assert min(expected[2]) > 0.1 and all(places) and not early


OVERFLOWING = {"dtype": "float16", "init_loss_scaling": 2.0**19, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.125}


@pytest.mark.parametrize(
    ("amp", "stage", "kind"),
    [
        ({"level": "o1"}, 0, "adamw"),
        ({"level": "o2"}, 0, "adamw"),
        ({"level": "o2"} | OVERFLOWING, 2, "sgd"),
        pytest.param({"level": "o2"}, 3, "adamw", marks=sweep),
        pytest.param({"level": "o1"} | OVERFLOWING, 1, "adamw", marks=sweep),
        pytest.param({"level": "o3"} | OVERFLOWING, 0, "adamw", marks=sweep),
    ],
    ids=str,
)
def test_amp_gives_the_bits_that_it_gives_without_offload(amp, stage, kind, tmp_path):
    strategy = offloaded(tmp_path, amp=amp, sharding={"stage": stage} if stage else False)

    def run(strategy):
        engine = engine_for(strategy, kind, torch.float32)
        result = train(engine)[:2]
        return result, [in_folder(kept(engine), tmp_path) for kept in (moments, masters)], engine.logs

    ranks = 2 if stage else 1
    result, (of_moments, of_masters), logs = simulate(run, ranks, (strategy,))[-1]
    assert_same(result, simulate(run, ranks, (strategy | {"offload": False},))[-1][0], 0)
    assert of_moments and all(of_moments) and of_masters == [True] * 8 * (amp["level"] == "o2")
    if "dtype" in amp:
        assert 0 < logs["skipped_steps"] < len(BATCHES)
    else:
        assert_same(result[0], plain(kind)[0], 3e-3)


@pytest.mark.parametrize("strategy", [{}, {"sharding": {"stage": 3}}], ids=str)
def test_in_a_loop_of_the_users_own_with_its_state_dicts(strategy, tmp_path):
    def script():
        model, optimizer, scheduler = make()
        model, optimizer = auto.parallelize(model, optimizer, offloaded(tmp_path, **strategy))
        engine = auto.engine_of(model)

        def step(x, y):
            F.mse_loss(model(x.chunk(2)[engine.data_rank]), y.chunk(2)[engine.data_rank]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()

        for batch in BATCHES:
            step(*batch)
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            step(*BATCHES[0])
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
            scheduler.step()
        result = copy.deepcopy((model.module.state_dict(), optimizer.state_dict()["state"]))
        step(*BATCHES[0])
        return result, in_folder(moments(engine), tmp_path), engine.parts.stepper.last_plan.compiled.notes

    for result, places, notes in simulate(script, 2):
        assert_same(result, plain("adamw", 0.1)[:2])
        assert places == [True] * 16 and "because the script calls optimizer.step itself" in " ".join(notes)


def test_a_checkpoint_goes_from_offload_to_none_and_back(tmp_path):
    folder = tmp_path / "state"

    def leg(strategy, batches):
        engine = engine_for(strategy)
        if batches.start:
            engine.load(tmp_path / "run")
        result = train(engine, BATCHES[batches])
        engine.save(tmp_path / "run")
        return result[:2], in_folder(moments(engine), folder)

    simulate(leg, 2, (offloaded(folder, sharding={"stage": 3}), slice(0, 2)))
    assert not any(leg({}, slice(2, 3))[1])
    result, places = simulate(leg, 2, (offloaded(folder, sharding={"stage": 1}), slice(3, 4)))[1]
    assert_same(result, plain()[:2])
    assert places == [True] * 16


def test_masters_are_saved_and_loaded_with_all_their_bits(tmp_path):
    def engine(offload):
        strategy = offloaded(tmp_path / "state") if offload else {}
        return engine_for(strategy | {"amp": {"level": "o2"}}, dtype=torch.float32)

    first, second, unbroken = engine(True), engine(False), engine(False)
    train(first, BATCHES[:2])
    first.save(tmp_path / "run")
    second.load(tmp_path / "run")
    train(second, BATCHES[2:3])
    second.save(tmp_path / "run")
    first.load(tmp_path / "run")
    assert_same(train(first, BATCHES[3:])[:2], train(unbroken)[:2], 0)
    assert in_folder(masters(first), tmp_path / "state") == [True] * 8


@sweep
def test_muon_beside_adamw_under_sharding_and_masters(tmp_path):
    def run(strategy):
        model = make(dtype=torch.float32)[0]
        held = list(model.parameters())
        optimizers = [torch.optim.Muon(held[::2], 0.02), torch.optim.AdamW(held[1::2], 0.05)]
        engine = auto.Engine(model, F.mse_loss, optimizers, strategy=strategy)
        for x, y in BATCHES:
            engine.step((x.float(), y.float()))
        return engine.state_dict(), in_folder(moments(engine), tmp_path)

    strategy = offloaded(tmp_path, sharding={"stage": 2}, amp={"level": "o2"})
    weights, places = simulate(run, 2, (strategy,))[1]
    assert_same(weights, simulate(run, 2, (strategy | {"offload": False},))[1][0], 0)
    assert places and all(places)

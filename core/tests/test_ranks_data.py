"""Ranks that disagree about the data are caught, and ordinary data is accepted."""

import os
import random
import socket
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from small_jobs import Custom, batch, batches, job, regression, sgd
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset, random_split

from meshpass import auto
from meshpass.distributed.slurm import torchrun_variables
from meshpass.testing import simulate, this_rank

DATA = TensorDataset(*batch(64))


def shuffled():
    rows = list(DATA)
    random.Random(this_rank()).shuffle(rows)
    return {"data": rows, "batch_size": 8}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"data": random_split(DATA, [48, 16])[0], "batch_size": 8}, "different splits.*\n.*manual_seed"),
        (lambda: {"data": TensorDataset(*batch(64 - this_rank())), "batch_size": 8}, "0 has 64 and rank 1 has 63"),
        (
            lambda: {"data": DataLoader(DATA, 8, sampler=SubsetRandomSampler(torch.randperm(64)[:32].tolist()))},
            "samplers",
        ),
        (shuffled, "different samples"),
        (lambda: {"data": iter(batches(*[6] * (3 - this_rank())))}, "Rank 1 ran out of data, while rank 0 has more"),
    ],
    ids=["random_split", "length", "sampler", "own shuffle", "short stream"],
)
def test_fit_refuses_data_that_differs_between_ranks(options, message):
    def run():
        torch.manual_seed(this_rank())
        with pytest.raises(auto.BatchError, match=message):
            auto.Engine(*regression()).fit(**options(), log_freq=None)

    simulate(run, 2)


def test_augmentation_by_a_generator_of_the_datasets_own_is_no_disagreement():
    class Noisy(Dataset):
        def __init__(self):
            self.dice = random.Random(this_rank())

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return DATA[index][0] + self.dice.random(), DATA[index][1]

    assert len(simulate(lambda: auto.Engine(*regression()).fit(Noisy(), 4, log_freq=None), 2)[0]["loss"]) == 2


@pytest.mark.parametrize("local", [False, True])
def test_batches_that_differ_at_a_later_step_are_caught_before_it(local):
    def run():
        strategy = {"mesh": {"mp": 2}, "annotate": {"0.weight": ["mp", None]}} if local else {}
        engine = auto.Engine(*regression(), strategy=strategy)
        for _ in range(2):
            engine.step(batch(), local=local)
        before = engine.state_dict()
        with pytest.raises(auto.BatchError, match="different (samples|shares)"):
            engine.step(batch(seed=this_rank()), local=local)
        torch.testing.assert_close(engine.state_dict(), before, rtol=0, atol=0)
        return engine.step(batch(), local=local)

    assert simulate(run, 2)[0].isfinite()


def passes_messages(model, x, edges):
    hidden = model.a(x)
    return model.b(hidden.index_add(0, edges[:, 1], hidden[edges[:, 0]])).square().mean()


def places_images(model, tokens, images):
    text = model.a(tokens[..., None].expand(-1, -1, 4).double())
    return model.b(text.masked_scatter((tokens == 9)[..., None], model.a(images))).square().mean()


@pytest.mark.parametrize(
    ("forward", "data", "entry"),
    [
        (passes_messages, {"x": batch(4)[0], "edges": torch.tensor([[0, 1], [1, 0], [0, 1], [1, 1]])}, "edges refers"),
        (passes_messages, {"x": batch(4)[0], "edges": torch.tensor([[0, 3], [2, 0], [3, 1]])}, "'edges': 3"),
        (
            lambda m, x, near: m.b(near @ m.a(x)).sum().sqrt(),
            {"x": batch(4)[0], "near": torch.eye(4).double()},
            "near may",
        ),
        (
            places_images,
            {"tokens": torch.tensor([[9, 9], [9, 1], [1, 9], [1, 1]]), "images": batch(4)[0]},
            "tokens refers",
        ),
    ],
    ids=["edge list", "fewer edges", "adjacency", "images"],
)
@pytest.mark.filterwarnings("ignore::meshpass.errors.MeshpassWarning")
def test_an_entry_that_spans_the_samples_is_not_cut_into_micro_batches(forward, data, entry):
    with pytest.raises(auto.BatchError, match=entry) as caught:
        auto.Engine(*job(forward)(), strategy={"accumulate_steps": 2}).step(data)
    assert "accumulate_steps" in str(caught.value)


def test_mining_within_a_micro_batch_is_still_averaged():
    def mines(model, x, labels):
        hidden = model.a(x)
        hardest = (hidden @ hidden.T).masked_fill(labels[:, None] == labels, -9).argmax(1)
        return (hidden * hidden[hardest]).mean()

    engine = auto.Engine(*job(mines)(), strategy={"accumulate_steps": 2})
    with pytest.warns(auto.MeshpassWarning, match="averaged"):
        assert engine.step((batch(4)[0], torch.tensor([0, 1, 0, 1]))).isfinite()


def test_fit_takes_a_list_of_batches():
    def losses(fits):
        torch.manual_seed(0)
        engine, data = auto.Engine(*regression()), batches(6, 6, 4)
        return engine.fit(data, epochs=2, log_freq=None)["loss"] if fits else [engine.step(b).item() for b in data * 2]

    assert simulate(losses, 2, [True])[0] == pytest.approx(losses(False), abs=1e-12)


class Tokenized:
    """As a `datasets.Dataset` with no format: rows of Python lists, and the raw text."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"ids": [index, 1, 2], "labels": index % 3, "text": f"row {index}"}


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 3)

    def forward(self, ids):
        return self.table(ids).sum(1)


def test_fit_takes_rows_of_lists_and_ignores_their_text():
    def losses(fits):
        torch.manual_seed(0)
        engine = auto.Engine(*sgd(Bag(), F.cross_entropy))
        if fits:
            return engine.fit(Tokenized(), 4, shuffle=False, log_freq=None)["loss"], len(engine._stepper.plans)
        ids = torch.tensor([[index, 1, 2] for index in range(8)])
        return [engine.step((rows, rows[:, 0] % 3)).item() for rows in ids.split(4)], 1

    torch.testing.assert_close(simulate(losses, 2, [True])[0], losses(False))


def test_fit_warns_once_of_a_model_in_eval_mode():
    engine = auto.Engine(*sgd(Custom(lambda m, x, y: m.a(x).sum(), a=nn.Linear(4, 1)).eval()))
    with pytest.warns(auto.MeshpassWarning, match=r"eval mode.*\n.*model.train\(\)") as caught:
        [engine.fit(DATA, 32, log_freq=None) for _ in range(2)]
    assert len(caught) == 1


SRUN = {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "gpu[03-05,9],cpu1"}


def test_only_the_tasks_of_an_srun_become_ranks():
    found = torchrun_variables(SRUN)
    assert (found["RANK"], found["WORLD_SIZE"], found["MASTER_ADDR"]) == ("3", "4", "gpu03")
    script = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}
    for other in (script, SRUN | {"WORLD_SIZE": "8"}, SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, {}):
        assert torchrun_variables(other) == {}


def test_tasks_of_srun_train_one_model_and_one_that_exits_is_named():
    source = (
        "import os, torch; from meshpass import auto\n"
        "model = torch.nn.Linear(2, 1)\n"
        "engine = auto.Engine(model, lambda out, _: out.sum(), torch.optim.SGD(model.parameters(), 0.1))\n"
        "for _ in range(3 - int(os.environ['SLURM_PROCID'])):\n"
        "    print(engine.data_size, engine.step((torch.ones(2, 2), torch.ones(2))).item(), flush=True)\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = SRUN | {"SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": port}
    shared["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    tasks = [
        subprocess.Popen([sys.executable, "-c", source], env=os.environ | shared | {"SLURM_PROCID": rank}, **options)
        for rank in "01"
    ]
    (first, complaint), (second, _) = (task.communicate(timeout=120) for task in tasks)
    assert first == second and first.startswith("2 ") and "Rank 1 has finished" in complaint


def test_a_launched_rank_that_returns_early_is_named():
    def run():
        engine = auto.Engine(*regression())
        for _ in range(3 - this_rank()):
            engine.step(batch())

    with pytest.raises(auto.RankError, match="Rank 1 has finished"):
        auto.launch(run, 2)

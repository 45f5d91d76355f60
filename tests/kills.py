"""One job, killed again and again at random moments. Every step of every attempt must be the unbroken run's."""

import argparse
import os
import random
import signal
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from meshpass import auto
from meshpass.distributed.consistency import digest

LONGEST_LIFE = 0.25
# A save waits for the one before it, so by this step of an attempt one is whole, however slow the host is.
LATEST_START = 7


class Outcome(NamedTuple):
    wrong: list
    mid_save: int
    steps: int


class Witness(auto.Callback):
    def __init__(self, log, victims, steps_left, delay):
        self.log, self.victims, self.steps_left = log, victims, steps_left
        self.timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))

    def on_step(self, state):
        weights = state.engine.state_dict()
        if state.rank == 0:
            with self.log.open("a") as file:
                file.write(f"{state.step} {digest(*weights.values())}\n")
        state.engine.state_dict()  # No rank dies before the first line is written.
        self.steps_left -= 1
        if state.rank in self.victims and self.steps_left == 0:
            self.timer.start()


def train(folder, log, steps, victims=(), start=0, delay=0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 4))
    data = torch.utils.data.TensorDataset(torch.randn(100, 16), torch.randn(100, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    strategy = {"timeout": 60, "sharding": {"stage": 3}}
    engine = auto.Engine(model, F.mse_loss, optimizer, lr_scheduler=scheduler, strategy=strategy)
    saving = {"save_dir": folder, "save_freq": 2, "save_keep": 2, "resume": True} if folder else {}
    engine.fit(data, 8, max_steps=steps, log_freq=None, callbacks=[Witness(log, victims, start, delay)], **saving)


def logged(log):
    return {int(step): found for step, found in map(str.split, log.read_text().splitlines())} if log.exists() else {}


def survive(folder, count):
    draws, mid_save, attempts = random.Random(0), 0, []
    for kill in range(count):
        victims, delay = draws.choice([(0,), (1,), (0, 1)]), draws.uniform(0, LONGEST_LIFE)
        start = draws.randint(1, LATEST_START)
        left_before = set(folder.glob("run/data-*/.disposable"))
        with suppress(auto.RankError):
            auto.launch(train, 2, (folder / "run", folder / f"{kill}.log", 10**9, victims, start, delay))
        mid_save += bool(set(folder.glob("run/data-*/.disposable")) - left_before)
        attempts.append(logged(folder / f"{kill}.log"))
    steps = max(max(one, default=0) for one in attempts) + 1
    auto.launch(train, 2, (folder / "run", folder / "last.log", steps))
    auto.launch(train, 2, (None, folder / "unbroken.log", steps))
    attempts.append(logged(folder / "last.log"))
    unbroken, starts = logged(folder / "unbroken.log"), [min(one, default=0) for one in attempts]
    wrong = [
        number
        for number, one in enumerate(attempts)
        if not one or not one.items() <= unbroken.items() or starts[number] < max(starts[: number + 1])
    ]
    return Outcome(wrong + ["no progress"] * (starts[-1] == 1), mid_save, steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=200)
    count = parser.parse_args().count
    with tempfile.TemporaryDirectory() as name:
        os.environ["MESHPASS_CACHE"] = f"{name}/cache"
        outcome = survive(Path(name), count)
    print(f"{count} kills over {outcome.steps} steps, {outcome.mid_save} of them mid-save; wrong: {outcome.wrong}")
    raise SystemExit(bool(outcome.wrong))

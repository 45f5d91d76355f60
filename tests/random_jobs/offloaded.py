"""The jobs of `draw` under `offload`, with early updates that run as soon or as late as they may."""

import random
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

from meshpass_offload import homes
from random_jobs.draw import draw
from random_jobs.judge import judge


class AtOnce:
    """In the place of the worker thread. It shows an update of a weight that the step still reads."""

    def start(self, update):
        update()

    def wait(self):
        pass


class AtTheEnd:
    """It shows a gradient that is overwritten, or a new weight that is read, before the wait."""

    def __init__(self):
        self._updates = []

    def start(self, update):
        self._updates.append(update)

    def wait(self):
        while self._updates:
            self._updates.pop(0)()


def draw_offloaded(seed):
    """Most lose their clipping, which would leave nothing to update early."""
    job, rng = draw(seed), random.Random(f"offload {seed}")
    section = {"optimizer": tempfile.gettempdir(), "part_size": rng.choice([1, 1, 100, 400])}
    dropped = "max_grad_norm" if rng.random() < 0.8 else None

    def changed(strategy, offload):
        return {key: value for key, value in strategy.items() if key != dropped} | {"offload": offload}

    resumed = job.resumed_as and changed(job.resumed_as, rng.choice([section, False]))
    return replace(job, strategy=changed(job.strategy, section), resumed_as=resumed)


def judge_offloaded(job, real=False):
    worker = random.Random(f"worker {job.seed}").choice([AtOnce, AtOnce, AtTheEnd, None])
    with patch.object(homes, "Worker", worker) if worker else nullcontext():
        return judge(job, real)

"""Random jobs of padded rows, for `unpad` and `fusion` beside every other plugin."""

import math
import random
import traceback
from contextlib import nullcontext
from dataclasses import dataclass

from padded_models import ATTENTIONS, HEADS_AS, LOSSES, job, padded_batch

from meshpass.testing import assert_equals_reference
from random_jobs.judge import Verdict
from random_jobs.running import RunGraphs, with_plugins
from random_jobs.strategy import SCHEDULES


@dataclass(frozen=True)
class Padded:
    """`batches` has the arguments of `padded_batch` for each step."""

    model: dict
    batches: tuple
    strategy: dict
    in_graphs: bool


def draw_padded(seed):
    rng = random.Random(f"padded {seed}")
    choices = {"attention": ATTENTIONS, "loss": LOSSES, "head": HEADS_AS, "has_encoder": [False] * 5 + [True]}
    model = {key: rng.choice(values) for key, values in choices.items()}
    axes = [axis for axis, odds in {"dp": 0.7, "mp": 0.35, "pp": 0.3, "cp": 0.1}.items() if rng.random() < odds]
    mesh = {axis: rng.choice([2, 2, 3]) if axis == "dp" else 2 for axis in axes[:3] or ["dp"]}
    strategy = {"mesh": mesh, "unpad": {}, "fusion": rng.choice([False, {}, {"block_rows": 4}])}
    strategy["accumulate_steps"] = rng.choice([1, 1, 2, 3])
    if "dp" in mesh and rng.random() < 0.5:
        strategy["sharding"] = {"stage": rng.randint(1, 3)}
    if "mp" in mesh:
        strategy["mpu"] = {"sequence_parallel": rng.random() < 0.4}
    if "pp" in mesh:
        strategy["pipeline"] = {"schedule_mode": rng.choice([name for name in SCHEDULES if name != "VPP"])}
    if "cp" in mesh:
        strategy["context"] = {}
    if rng.random() < 0.3:
        strategy["recompute"] = {"modules": ["blocks.*"], "mode": rng.choice(["full", "selective"])}
    samples, length = rng.choice([2, 4, 5, 6, 8]), rng.choice([6, 8])
    lengths = (length, length + 3, length + 1) if rng.random() < 0.2 else (length, length)
    batches = tuple((rng.randrange(999), samples, own, rng.choice(["left", "right"])) for own in lengths)
    return Padded(model, batches, strategy, rng.random() < 0.2)


def judge_padded(drawn, real=False):
    ranks, batches = math.prod(drawn.strategy["mesh"].values()), [padded_batch(*one) for one in drawn.batches]
    try:
        with with_plugins(graphs=RunGraphs()) if drawn.in_graphs else nullcontext():
            assert_equals_reference(job(**drawn.model), batches, drawn.strategy, ranks=ranks, real=real)
    except Exception as error:
        return Verdict("fault", f"{type(error).__name__}: {str(error).strip().splitlines()[0]}", traceback.format_exc())
    return Verdict("equal")

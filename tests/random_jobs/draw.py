"""One random job: a model, an optimizer, batches and a strategy, all from one seed."""

import math
import pprint
import random
import warnings
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch

from random_jobs.model import Form, run_source, write_model
from random_jobs.reference import default_dtype, train_plainly
from random_jobs.strategy import Annotator, draw_mesh, draw_strategy, left_to_planner, with_context, with_experts

FAMILY = 8

# Mostly SGD, since Adam hides a gradient that is wrong by a constant factor.
OPTIMIZERS = [
    "torch.optim.SGD(held, 0.1)",
    "torch.optim.SGD(held, 0.05, momentum=0.9, weight_decay=0.1)",
    "torch.optim.SGD(held, 0.05, momentum=0.5, nesterov=True, foreach=True)",
    "torch.optim.SGD([{'params': held[::2]}, {'params': held[1::2], 'lr': 0.02, 'weight_decay': 0.1}], 0.1)",
    "torch.optim.AdamW(held, 0.05, eps=0.1)",
]

MAKE = """

def make():
    torch.manual_seed(0)
    model = Model()
    parameters = dict(model.named_parameters())
    for name in {frozen}:
        parameters[name].requires_grad_(False)
    held = [parameter for name, parameter in parameters.items() if name not in {left_out}]
    return model, loss, {optimizer}
"""


@dataclass(frozen=True)
class Draw:
    """`source` defines `make()`. `sizes` has the samples and positions of each step's batch."""

    seed: int
    source: str
    traits: frozenset
    form: Form
    sizes: tuple
    strategy: dict
    ranks: int
    evaluates: bool = False
    in_graphs: bool = False
    passes_shares: bool = False
    resumed_as: dict | None = None

    @property
    def low_precision(self):
        return getattr(torch, self.strategy["amp"]["dtype"]) if "amp" in self.strategy else None

    @property
    def micro_batches(self):
        """As asked for. A planner may choose more, but only where that changes nothing."""
        return self.strategy.get("accumulate_steps", 1)

    @cached_property
    def names(self):
        return run_source(self.source, f"<random job {self.seed}>")

    def make(self):
        """The model, loss and optimizer. Under amp, the first weights are exact in both half precisions."""
        with default_dtype(torch.float32):
            model, loss, optimizer = self.names["make"]()
        return model.to(torch.bfloat16).to(torch.get_default_dtype()), loss, optimizer

    def batches(self):
        generator, form = torch.Generator().manual_seed(self.seed // FAMILY), self.form

        def values(*shape):
            return torch.randn(shape, generator=generator, dtype=torch.float32).to(torch.get_default_dtype())

        batches = []
        for shape in self.sizes:
            ids, classes = torch.randint(form.classes, (2, *shape), generator=generator)
            mask = (values(*shape) > -0.5) | (torch.arange(shape[1]) == 0)
            x = ids if form.takes_ids else values(*shape, form.width)
            y = classes.masked_fill(~mask, -100) if form.gives_classes else values(*shape, form.classes)
            batches.append((x, mask.to(torch.get_default_dtype()), y))
        return batches

    def __getstate__(self):
        return {key: value for key, value in vars(self).items() if key != "names"}

    def __str__(self):
        notes = {
            f"Seed {self.seed}: {self.ranks} ranks, batches of (samples, positions) {list(self.sizes)}.": True,
            "The first step is followed by an evaluation.": self.evaluates,
            "A code back end runs the compute as graphs.": self.in_graphs,
            "Each rank passes its share of a batch that divides, with local=True.": self.passes_shares,
            f"The last step follows a checkpoint, under {self.resumed_as}.": self.resumed_as,
        }
        strategy = pprint.pformat(self.strategy, width=108, sort_dicts=False)
        return "\n".join([self.source, f"strategy = {strategy}", *(f"# {note}" for note, on in notes.items() if on)])


def draw(seed):
    """The job of this seed. Each run of `FAMILY` seeds shares a model, a mesh and batches, and so one capture."""
    job, pipelined, amp = _family(seed // FAMILY)
    rng, model = random.Random(f"strategy {seed}"), job.make()[0]

    def strategy():
        settings = job.strategy | draw_strategy(
            rng, Annotator(rng, job.strategy["mesh"], pipelined), model, pipelined, amp
        )
        if "mixes" in job.traits and settings["accumulate_steps"] > 1:
            settings["accumulate_steps"] = 2 + seed // FAMILY % 3  # Each count would need a capture of its own.
        if pipelined and "shard_op" in job.source:
            settings["pipeline"].pop("split_points", None)
        # Unless they are asked for, these two leave jobs of this size alone.
        return settings | {name: {} for name in ("unpad", "fusion") if random.Random(f"{name} {seed}").random() < 0.6}

    drawn = replace(job, seed=seed, strategy=strategy(), in_graphs=rng.random() < 0.15)
    if "mixes" in job.traits and not _trains(drawn, averaged=True):
        drawn.strategy["accumulate_steps"] = 1
    if rng.random() < 0.04:
        annotated = any(word in job.source for word in ("auto.shard", "auto.reshard", "mpu."))
        return replace(drawn, strategy=left_to_planner(rng, drawn.strategy, annotated))
    if rng.random() < 0.1:
        # These keys decide what the reference is, so they stay.
        kept = {key: drawn.strategy.get(key) for key in ("accumulate_steps", "max_grad_norm", *["amp"] * amp)}
        drawn = replace(drawn, resumed_as=strategy() | kept)
    return replace(drawn, passes_shares=rng.random() < 0.15)


@lru_cache(maxsize=1)
def _family(number):
    """Models that plain PyTorch cannot train are passed over."""
    rng = random.Random(f"model {number}")
    while True:
        with torch.random.fork_rng([]):
            torch.manual_seed(number)
            mesh = draw_mesh(rng)
            pipelined, amp = "pp" in mesh and rng.random() < 0.85, rng.random() < 0.15
            mesh = mesh if amp else with_experts(random.Random(f"experts {number}"), mesh)
            mesh = with_context(random.Random(f"context {number}"), mesh)
            job = _candidate(rng, number * FAMILY, mesh, pipelined, amp)
            longer = replace(job, sizes=(*job.sizes[:-1], (job.sizes[-1][0], job.form.positions + 1)))
            for candidate in [longer, job] if rng.random() < (0.3 if "cp" in mesh else 0.1) else [job]:
                if _trains(candidate, averaged=False):
                    return candidate, pipelined, amp


def _candidate(rng, seed, mesh, pipelined, amp):
    sizes = (rng.choice(choices) for choices in ([2, 3, 4], [4, 4, 6], [4, 5]))
    form = Form(*sizes, takes_ids=rng.random() < 0.5, gives_classes=rng.random() < 0.5)
    if "cp" in mesh:
        form = replace(form, positions=rng.choice([2, 3, 4, 5, 7, 8, 9]))
    # Rounding moves a value across a kink, and then no tolerance is sound.
    without = ["kinked", "random"] if amp else []
    blocks = rng.choice([1, 1, 2]) + (min(mesh["pp"], 3) - 1 + (rng.random() < 0.4) if pipelined else 0)
    source, traits = write_model(rng, form, blocks, Annotator(rng, mesh, pipelined), without)
    model = run_source(source)["Model"]()
    frozen, left_out = (
        [name for name, _ in model.named_parameters() if rng.random() < share]
        for share in (rng.choice([0, 0, 0.2, 0.6]), rng.choice([0, 0, 0, 0.2]))
    )
    source += MAKE.format(frozen=frozen, left_out=left_out, optimizer=rng.choice(OPTIMIZERS))
    strategy = {"mesh": mesh} | ({"rng": "exact"} if "random" in traits else {})
    first, other = rng.choices([1, 2, 3, 4, 4, 5, 6, 7, 8, 8], k=2)
    shapes = tuple((count, form.positions) for count in [first, first, other if rng.random() < 0.15 else first])
    return Draw(seed, source, frozenset(traits), form, shapes, strategy, math.prod(mesh.values()), rng.random() < 0.1)


def _trains(job, averaged):
    try:
        with warnings.catch_warnings(action="error"):
            record = train_plainly(job, [averaged] * (len(job.sizes) + 1))
    except (RuntimeError, ValueError, IndexError, AssertionError, UserWarning):
        return False
    return record["gradient norm of step 0"] > 1e-3 and all(tensor.abs().max() < 200 for tensor in record.values())

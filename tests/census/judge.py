"""Training one job both ways, and saying what came of it."""

import warnings
from typing import NamedTuple

import torch

from meshpass import auto
from meshpass.capture import Batch, CapturedModule
from meshpass.testing import simulate, this_rank


class Verdict(NamedTuple):
    """`kind` is equal, gathered, refused, skipped (plain PyTorch does not run it), or else a fault: wrong or error."""

    kind: str
    reason: str = ""


FAULTS = ("wrong", "error")


def first_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def changes(model, state):
    """Rounding is judged against the update, which is far smaller than the weights."""
    before = model.state_dict()
    return {name: state[name] - before[name] for name in before if before[name].is_floating_point()}


def train_plainly(make, batches):
    model, losses = make(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in map(Batch.of, batches):
        optimizer.zero_grad()
        loss = CapturedModule(model, None).compute_loss(
            batch.with_tensors([t.clone() for t in batch.tensors]).unflatten()
        )
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), changes(make(), model.state_dict())


def train_on_ranks(make, batches, strategy, captures=None):
    """As `train_plainly`, and the plan. `captures` carries exports over from one strategy to the next."""

    def run():
        model = make()
        engine = auto.Engine(model, None, torch.optim.SGD(model.parameters(), 0.01), strategy=strategy)
        for capture in captures or ():
            engine._stepper.capturer.share(capture)
        losses = torch.stack([engine.step(batch) for batch in batches])
        plan = engine._stepper._adopted.plan
        if captures is not None and this_rank() == 0:
            captures[:] = plan.compiled.captures
        return (losses, engine.state_dict()), plan

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (losses, state), plan = simulate(run, 2)[0]
    return (losses, changes(make(), state)), plan


def distance(found, expected):
    """The larger of the relative errors of the losses and of the update."""
    update, wanted = (torch.cat([t.flatten().double() for t in side[1].values()]) for side in (found, expected))
    pairs = ((found[0].double(), expected[0].double()), (update, wanted))
    return max(float(((a - b).norm() / b.norm().clamp(min=1e-12)).nan_to_num(torch.inf)) for a, b in pairs)


def judge(make, batches, strategy, expected, tolerance, captures=None):
    try:
        found, plan = train_on_ranks(make, batches, strategy, captures)
    except Exception as error:
        is_refusal = isinstance(error, auto.CaptureError | auto.StrategyError | auto.BatchError)
        is_refusal |= "The loss does not depend on any parameter" in str(error)
        return Verdict("refused" if is_refusal else "error", first_line(error))
    if (error := distance(found, expected)) > tolerance:
        return Verdict("wrong", f"off by {error:.1e}")
    if gathering := plan.gathering:
        return Verdict("gathered", f"{gathering[0].args.get('call', gathering[0].kind)} {gathering[0].site}")
    return Verdict("equal", "; ".join(note for note in plan.compiled.notes if note.startswith(("unpad", "fusion l"))))

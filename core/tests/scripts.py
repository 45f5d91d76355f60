"""Running one script both ways: under an Engine on several ranks, and in one plain PyTorch process."""

import contextlib
import warnings

import torch
from small_jobs import batches

from meshpass import auto
from meshpass.testing import launch, simulate


class Plain:
    """The part of an Engine that scripts use, in plain PyTorch."""

    def __init__(self, model, loss, optimizer):
        self.model, self.loss, self.optimizer = model, loss, optimizer

    def step(self, batch):
        self.model.zero_grad()
        if isinstance(batch, dict):
            inputs = {key: entry for key, entry in batch.items() if key != "labels" or self.loss is None}
            loss = self.model(**inputs)
            loss = getattr(loss, "loss", loss) if self.loss is None else self.loss(loss, batch["labels"])
        else:
            loss = self.model(*batch) if self.loss is None else self.loss(self.model(*batch[:-1]), batch[-1])
        loss.backward()
        self.optimizer.step()
        self.model.zero_grad()
        return loss.detach()

    def state_dict(self):
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    def gathered(self, optimizer=False):
        return contextlib.nullcontext(self.model)


def assert_same_script(script, strategy=None, ranks=2, real=False, tolerance=1e-9, warns=None):
    """`script(make_engine)` gives tensors. It must give the same under the strategy, and warn only as `warns` says."""

    def under_meshpass():
        torch.manual_seed(0)
        return script(lambda *job: auto.Engine(*job, strategy=strategy))

    torch.manual_seed(0)
    expected = script(Plain)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = (launch if real else simulate)(under_meshpass, ranks)
    torch.testing.assert_close(found, [expected] * ranks, rtol=tolerance, atol=tolerance)
    said = [str(one.message) for one in caught if one.category is auto.MeshpassWarning]
    assert real or [warns in text for text in said] == [True] * ranks if warns else not said, said


def train(engine, change=lambda step: None, data=None):
    """The losses of five steps and the weights after them. `change` is called before each."""
    losses = []
    for step, batch in enumerate(data or batches(*[6] * 5)):
        change(step)
        losses.append(engine.step(batch))
    return losses, engine.state_dict()


def assert_trains_alike(make, data, strategy=None, ranks=2, gathers=False, real=False, warns=None, between=None):
    """Training on `data` equals plain PyTorch, and gathers the batch only if it `gathers`. Returns a rank's stepper."""
    steppers = []

    def script(make_engine):
        engine = make_engine(*make())
        steppers.append(getattr(engine, "_stepper", None))
        return train(engine, between or (lambda step: None), data)

    assert_same_script(script, strategy, ranks, real, warns="samples of all ranks" if gathers else warns)
    return steppers[-1]

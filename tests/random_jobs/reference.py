"""What one plain PyTorch process computes for a job, and how far rounding could move that."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import nn

from meshpass import auto


@contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def train_plainly(job, averaged, rounding=None):
    """Each step's loss, gradient norm and fetched values, and how far each tensor of the model has moved.

    `averaged` says for each step, and then for the evaluation, whether to use plain gradient accumulation.
    """
    with default_dtype(torch.float64):
        model, loss, optimizer = job.make()
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        first, record = {name: tensor.clone() for name, tensor in model.state_dict().items()}, {}
        for step, batch in enumerate(job.batches()):
            optimizer.zero_grad()
            with rounding or nullcontext():
                logs = _logs(model, loss, batch, job.micro_batches if averaged[step] else 1)
            logs["gradient norm"] = nn.utils.clip_grad_norm_(held, job.strategy.get("max_grad_norm", torch.inf))
            optimizer.step()
            record |= {f"{name} of step {step}": value for name, value in logs.items()}
            if job.evaluates and step == 0:
                with torch.no_grad(), rounding or nullcontext(), _evaluating(model):
                    count = job.micro_batches if averaged[-1] else 1
                    record["loss of the evaluation"] = _logs(model, loss, batch, count)["loss"]
        return record | movement(first, model.state_dict())


def movement(first, last):
    return {f"change of {name}": last[name].double() - first[name].double() for name in first}


@contextmanager
def _evaluating(model):
    modes = {module: module.training for module in model.modules()}
    model.eval()
    yield
    for module, mode in modes.items():
        module.training = mode


def _logs(model, loss, batch, micro_batches):
    fetched = {}

    def fetch(value, name):
        fetched.setdefault(name, []).append(value.detach().clone() * (1 if value.dim() else share))
        return value

    total = 0
    for *inputs, y in zip(*(tensor.clone().chunk(micro_batches) for tensor in batch), strict=True):
        share = len(y) / len(batch[0])
        with patch.object(auto, "fetch", fetch):
            term = loss(model(*inputs), y) * share
        if torch.is_grad_enabled():
            term.backward()
        total = total + term.detach()
    return {"loss": total} | {
        name: torch.cat(parts) if parts[0].dim() else sum(parts) for name, parts in fetched.items()
    }

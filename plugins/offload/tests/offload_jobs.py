"""A small job, under Meshpass and in plain PyTorch."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn, optim

from meshpass import auto

GENERATOR = torch.Generator().manual_seed(0)
BATCHES = [tuple(torch.randn(8, n, generator=GENERATOR, dtype=torch.float64) for n in (6, 4)) for _ in range(4)]


class Counting(optim.Optimizer):
    """Its rate falls with each call, it replaces one entry in each step, and another is a view of a third."""

    elementwise = True

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not (state := self.state[weight]):
                    state.update(mean=torch.zeros_like(weight), total=torch.zeros_like(weight))
                    state["seen"] = state["total"].view_as(weight)
                state["mean"] = 0.5 * state["mean"] + weight.grad
                state["total"].add_(weight.grad)
                weight.sub_(state["mean"] + state["seen"], alpha=group["lr"] / group["calls"])


# A large eps keeps Adam from hiding a gradient that is wrong by a factor.
OPTIMIZERS = {
    "adamw": lambda held: optim.AdamW(held, 0.05, eps=0.1),
    "adam": lambda held: optim.Adam([{"params": held[::2]}, {"params": held[1::2], "amsgrad": True}], 0.05, eps=0.1),
    "sgd": lambda held: optim.SGD(held, 0.1, momentum=0.9, nesterov=True, foreach=True),
    "adagrad": lambda held: optim.Adagrad(held, 0.1, lr_decay=0.1, eps=0.1),
    "adafactor": lambda held: optim.Adafactor(held, 0.05),
    "counting": Counting,
}


def make(kind="adamw", dtype=torch.float64):
    torch.manual_seed(0)
    layers = [layer for sizes in ((6, 8), (8, 8), (8, 8)) for layer in (nn.Linear(*sizes), nn.Tanh())]
    model = nn.Sequential(*layers, nn.Linear(8, 4)).to(dtype)
    optimizer = OPTIMIZERS[kind](list(model.parameters()))
    return model, optimizer, optim.lr_scheduler.StepLR(optimizer, 1, 0.8)


def plain(kind="adamw", max_norm=None, job=None):
    """The weights, the optimizer's state and the gradient norms."""
    model, optimizer, scheduler = job or make(kind)
    norms = []
    for x, y in BATCHES:
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm or torch.inf))
        optimizer.step()
        scheduler.step()
    return model.state_dict(), optimizer.state_dict()["state"], norms


def engine_for(strategy, kind="adamw", dtype=torch.float64, job=None):
    model, optimizer, scheduler = job or make(kind, dtype)
    return auto.Engine(model, F.mse_loss, optimizer, strategy=strategy, lr_scheduler=scheduler)


def train(engine, batches=BATCHES):
    """The same as `plain` gives."""
    dtype, norms = next(engine.model.parameters()).dtype, []
    for batch in batches:
        engine.step(tuple(tensor.to(dtype) for tensor in batch))
        norms.append(engine.logs["grad_norm"])
    with engine.gathered(optimizer=True):
        state = engine.optimizer.state_dict()["state"]
        state = {number: {key: entry.clone() for key, entry in one.items()} for number, one in state.items()}
    return engine.state_dict(), state, norms


def offloaded(folder, **strategy):
    """Parts and buckets so small that this model has several."""
    return {"offload": {"optimizer": str(folder), "part_size": 100}, "overlap": {"bucket_size": 300}, **strategy}


def in_folder(tensors, folder):
    """For each tensor, whether the system says that it lies in a file of the folder."""
    lines = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if f" {folder}/" in line]
    spans = [range(*(int(end, 16) for end in line.split("-"))) for line in lines]
    return [any(tensor.data_ptr() in span for span in spans) for tensor in tensors]


def moments(engine):
    """This rank's tensors of the optimizer's state, without the counters."""
    states = map(engine.parts.store.optimizer.of, dict(engine.model.named_parameters()))
    return [entry for state in states for entry in state.values() if entry.ndim]


def masters(engine):
    return [tensor for name, tensor in engine.parts.store.tensors.items() if name.startswith("master:")]


def assert_same(found, expected, tolerance=1e-10):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)

"""One script, run under `auto.parallelize` and under DDP's contract in plain PyTorch."""

import contextlib

import torch
from torch import nn

from meshpass import auto
from meshpass.distributed import current_world, simulate


class Averaged(nn.Module):
    """What DDP does, over any communicator: rank 0's buffers before forward, and mean gradients after backward."""

    def __init__(self, module):
        super().__init__()
        self.module, self.world = module, current_world("cpu", 60)
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self.note)

    def note(self, _):
        self.is_due = True
        torch.autograd.Variable._execution_engine.queue_callback(self.average)

    def average(self):
        for parameter in self.parameters() if self.is_due else ():
            if given := [one for one in self.world.gather_objects(parameter.grad) if one is not None]:
                parameter.grad = sum(given) / self.world.size
        self.is_due = False

    def forward(self, *args, **kwargs):
        output = self.module(*args, **kwargs)
        for buffer in self.buffers() if self.training else ():
            buffer.data.copy_(self.world.gather_objects(buffer.clone())[0])
        return output

    no_sync = contextlib.nullcontext


def assert_same_loop(script, strategy=None, ranks=2, shares=None, **tolerance):
    """`script(wrap, data_rank)` returns tensors. `data_rank()` may be asked once the model is wrapped."""

    def plain():
        return script(lambda model, optimizer: (Averaged(model), optimizer), lambda: current_world("cpu", 60).rank)

    def compiled():
        engines = []

        def wrap(model, optimizer):
            model, optimizer = auto.parallelize(model, optimizer, strategy)
            engines.append(auto.engine_of(model))
            return model, optimizer

        return script(wrap, lambda: engines[0].data_rank), engines[0].data_rank

    expected = simulate(plain, shares or ranks)
    for found, share in simulate(compiled, ranks):
        torch.testing.assert_close(found, expected[share], **tolerance)


def samples(rank, step, rows=4, width=8):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(rows, width, generator=generator), torch.randint(4, (rows,), generator=generator)


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 4))


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0.1)


def weights(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}

"""Independent copies of a job, so that each simulated rank has its own and the user's is left alone."""

from __future__ import annotations

import inspect
from copy import deepcopy
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from meshpass.plugin import TrainingJob
from meshpass.plugin.tools import copy_optimizer, tree_leaves


def copy_job(job: TrainingJob) -> TrainingJob:
    """A copy on the CPU, with the same batch."""
    memo: dict[int, Any] = {}
    model, loss = deepcopy(job[:2], memo)
    optimizer = copy_optimizer(job.optimizer, memo)
    for module in (model, loss):
        if isinstance(module, nn.Module):
            module.cpu()
    for state in optimizer.state.values():
        state |= {key: entry.cpu() for key, entry in state.items() if isinstance(entry, torch.Tensor)}
    return TrainingJob(model, _rebound(loss, memo) if inspect.isfunction(loss) else loss, optimizer, job.batch)


def _rebound(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """The function, with the copy in place of the model wherever it reaches for that, as a weight penalty does."""

    def swapped(item: Any) -> Any:
        reaches = any(isinstance(leaf, nn.Module | torch.Tensor) and id(leaf) in memo for leaf in tree_leaves(item))
        return deepcopy(item, memo) if reaches else item

    names, known = set(_global_names(function.__code__)), function.__globals__
    twin = FunctionType(
        function.__code__,
        known | {name: swapped(known[name]) for name in names & known.keys()},
        function.__name__,
        swapped(function.__defaults__),
        tuple(CellType(swapped(cell.cell_contents)) for cell in function.__closure__ or ()),
    )
    twin.__kwdefaults__ = swapped(function.__kwdefaults__)
    return twin


def _global_names(code: Any) -> list[str]:
    return [*code.co_names, *(name for one in code.co_consts if inspect.iscode(one) for name in _global_names(one))]

"""From a command's argument to a job."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from meshpass.capture import Batch
from meshpass.engine.jobs.job import TrainingJob
from meshpass.engine.jobs.pretrained import transformers_job
from meshpass.errors import BatchError, MeshpassError, suggest

_HUGE_BYTES = 2**30
_FORM = "Name a function as in job.py:make_job, which returns (model, loss, optimizer, batch)."


def load_job(
    source: str,
    *,
    weights: bool = True,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    default_batch_size: int = 8,
) -> TrainingJob:
    """Build the job that `FILE:FUNCTION` returns, or one around a transformers name, folder or configuration file.

    Without `weights` the parameters are on the meta device, so a model of any size costs no memory.
    `default_batch_size` is for a transformers model, which brings no batch of its own.
    """
    torch.manual_seed(0)
    named = re.fullmatch(r"(.+):([^/\\]*)", source)
    if named is None and source.endswith(".py"):
        raise MeshpassError(f"{source} names no function.\n  {_FORM}")
    with nullcontext() if weights else _parameters_on_meta():
        if named is None:
            return transformers_job(source, weights, batch_size or default_batch_size, sequence_length)
        if sequence_length is not None:
            raise MeshpassError(f"A sequence length is for transformers models.\n  Change the batch in {source}.")
        job = _called(Path(named[1]), named[2])
    return job if batch_size is None else job._replace(batch=_with_samples(Batch.of(job.batch), batch_size))


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves buffers and the batch their values."""

    def hollow(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            empty = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            vars(empty).update(vars(parameter))
            torch.utils.swap_tensors(parameter, empty)  # In place, so that ties hold.

    with register_module_parameter_registration_hook(hollow), _HugeOnMeta():
        yield


class _HugeOnMeta(TorchFunctionMode):
    """A weight is allocated before it is registered, which a host may refuse for a single huge one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn):
            hollow = func(*args, **{**(kwargs or {}), "device": "meta"})
            if hollow.nbytes > _HUGE_BYTES:
                return hollow
        return func(*args, **(kwargs or {}))


def _called(file: Path, name: str) -> TrainingJob:
    spec = importlib.util.spec_from_file_location(file.stem, file) if file.is_file() else None
    if spec is None or spec.loader is None:
        raise MeshpassError(f"There is no Python file {file}.\n  {_FORM}")
    # As when Python runs the file: its neighbours can be imported, and its classes found again by name.
    sys.path.insert(0, str(file.resolve().parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        own = [key for key, item in vars(module).items() if getattr(item, "__module__", None) == spec.name]
        raise MeshpassError(f"{file} has no function {name!r}.\n  {suggest(name, own)}")
    returned = function()
    items = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(items) != 4 or not isinstance(items[0], nn.Module) or not isinstance(items[2], torch.optim.Optimizer):
        found = ", ".join(type(item).__name__ for item in items)
        raise MeshpassError(f"{file}:{name} returns ({found}).\n  Return (model, loss, optimizer, batch).")
    return TrainingJob(*items)


def _with_samples(batch: Batch, size: int) -> Any:
    if batch.size == 0:
        raise BatchError("The job's batch has no samples to repeat.\n  Give it at least one.")
    rows = torch.arange(size) % batch.size
    tensors = [t[rows] if per_sample else t for t, per_sample in zip(batch.tensors, batch.per_sample, strict=True)]
    return batch.with_tensors(tensors).unflatten()

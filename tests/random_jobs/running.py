"""Training a job under Meshpass."""

import tempfile
import warnings
from contextlib import nullcontext
from functools import lru_cache
from unittest.mock import patch

import torch

from meshpass import auto
from meshpass.capture import capturer
from meshpass.hooks.registry import available_plugins
from meshpass.plugin import CodeBackend, hookimpl
from meshpass.testing import only_plugins
from random_jobs.reference import default_dtype, movement


class RunGraphs(CodeBackend):
    """A plugin whose back end compiles nothing, which tests how the core cuts graphs at no cost."""

    symbolic_sizes = True

    @hookimpl
    def meshpass_code_backends(self):
        return [self]

    def compile(self, graph, examples):
        return lambda inputs: graph(*inputs)


def with_plugins(**more):
    return only_plugins(**{info.name: info.load() for info in available_plugins()}, **more)


def run(job, start):
    """For each rank, the record that `train_plainly` makes, and the op that had each of its runs averaged, if any."""
    quiet = warnings.catch_warnings(action="ignore", category=auto.MeshpassWarning)
    with default_dtype(_dtype(job)), quiet, _sharing_exports(job.source), tempfile.TemporaryDirectory() as folder:
        return start(_train, job.ranks, (job, folder))


def _dtype(job):
    return torch.float32 if job.low_precision else torch.float64


@lru_cache(maxsize=2)
def _exports_of(_source):
    return {}


def _sharing_exports(source):
    """Export is two thirds of a job's cost, and of the strategy only the mesh has a part in it."""
    export, known = capturer.export, _exports_of(source)

    def shared(subject, batch, task, trainable, recording, *rest):
        key = (batch.signature(), task, frozenset(trainable), recording.mesh, repr(rest), recording.paths.version)
        if key not in known:
            known[key] = export(subject, batch, task, trainable, recording, *rest)
        return known[key]

    return patch.object(capturer, "export", shared)


def _engine(job, strategy):
    with with_plugins(graphs=RunGraphs()) if job.in_graphs else nullcontext():
        return auto.Engine(*job.make(), strategy=strategy)


def _train(job, folder):
    torch.set_default_dtype(_dtype(job))
    first, engine = job.make()[0].state_dict(), _engine(job, job.strategy)
    record, averaged, evaluation = {}, [], ""
    for step, batch in enumerate(job.batches()):
        if job.resumed_as and step == len(job.sizes) - 1:
            engine.save(folder)
            engine = _engine(job, job.resumed_as)
            engine.load(folder)
        if job.passes_shares and len(batch[0]) % engine.data_size == 0:
            engine.step(tuple(tensor.chunk(engine.data_size)[engine.data_rank] for tensor in batch), local=True)
        else:
            engine.step(batch)
        averaged.append(_mixing_op(engine))
        logs = {"gradient norm" if name == "grad_norm" else name: value for name, value in engine.logs.items()}
        record |= {f"{name} of step {step}": value.double().clone() for name, value in logs.items()}
        if job.evaluates and step == 0:
            record["loss of the evaluation"] = torch.tensor(engine.evaluate(iter([batch]))["loss"], dtype=torch.float64)
            evaluation = _mixing_op(engine)
    return record | movement(first, engine.state_dict()), [*averaged, evaluation]


def _mixing_op(engine):
    return str(engine._stepper._adopted.plan.compiled.mixing_op or "")

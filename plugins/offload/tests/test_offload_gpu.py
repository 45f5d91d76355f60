"""The code for GPUs, on a CPU, with stand-ins for `torch.cuda` that hold it to CUDA's rules."""

import ctypes
import gc
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from offload_jobs import assert_same, engine_for, in_folder, masters, moments, offloaded, train

import meshpass_offload
from meshpass import auto
from meshpass.testing import simulate
from meshpass_offload import gpu, homes


class Stream:
    """Copies to the host happen only when it is synchronised, and a side stream starts only behind an event."""

    def __init__(self, _device=None):
        self.queued, self.events = [], 0

    def record_event(self):
        return self

    def wait_event(self, other):
        self.events += other is not self

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()


class Cuda(threading.local):
    """Each thread has its own current stream."""

    Stream, device, synchronize = Stream, staticmethod(nullcontext), staticmethod(lambda _device: None)

    def __init__(self, log):
        self.log, self.current = log, Stream()

    def current_stream(self, _device):
        return self.current

    @contextmanager
    def stream(self, side):
        before, self.current, events = self.current, side, side.events
        try:
            yield
        finally:
            self.current = before
        assert side.events == events + 1 and not side.queued
        self.log.on_side += 1

    def cudart(self):
        return SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self.log.pinned.pop)

    def _register(self, address, nbytes, flags):
        if not self.log.status:
            self.log.pinned[address] = range(address, address + nbytes)
        return self.log.status

    def check_error(self, status):
        if status:
            raise RuntimeError("out of memory")


@pytest.fixture
def log(monkeypatch):
    log = SimpleNamespace(pinned={}, on_side=0, status=0, fetched=0, most_fetched=0)
    log.is_pinned = lambda tensor: any(tensor.data_ptr() in span for span in log.pinned.values())
    cuda = Cuda(log)

    def as_tensor(array, device):
        interface = array.__cuda_array_interface__
        memory = (ctypes.c_uint8 * interface["shape"][0]).from_address(interface["data"][0])
        memory.owner = array
        return torch.from_numpy(np.frombuffer(memory, interface["typestr"]))

    class Copying(gpu.Gpu):
        def upload(self, tensor):
            copy = tensor.clone()
            tensor.fill_(torch.nan)  # A kernel must not use the host's copy.
            log.fetched += tensor.nbytes
            log.most_fetched = max(log.most_fetched, log.fetched)
            return copy

        def download(self, tensor, into):
            log.fetched -= tensor.nbytes
            source = tensor.detach()
            cuda.current.queued.append(lambda: into.copy_(source))

    monkeypatch.setattr(gpu, "torch", SimpleNamespace(cuda=cuda, as_tensor=as_tensor))
    monkeypatch.setattr(homes, "Gpu", Copying)
    monkeypatch.setattr(meshpass_offload, "CpuHome", lambda options: homes.GpuHome(options, torch.device("cpu")))
    yield log
    for _ in range(2):  # An Engine lets go of its generated code first.
        gc.collect()
    assert not log.pinned


@pytest.mark.parametrize(
    ("in_a_folder", "kind", "ranks", "strategy"),
    [
        (False, "adamw", 1, {}),
        (True, "sgd", 2, {"sharding": {"stage": 3}}),
        pytest.param(False, "counting", 1, {}, marks=pytest.mark.sweep),
        pytest.param(False, "adamw", 2, {"sharding": {}, "max_grad_norm": 0.1}, marks=pytest.mark.sweep),
    ],
)
def test_state_visits_the_device_a_part_at_a_time(in_a_folder, kind, ranks, strategy, log, tmp_path):
    def run(strategy):
        engine = engine_for(strategy, kind, torch.float32)
        result, entries = train(engine)[:2], moments(engine)[:: 3 if kind == "counting" else 1]
        places = in_folder(entries, tmp_path) if in_a_folder else list(map(log.is_pinned, entries))
        return result, places + list(map(log.is_pinned, masters(engine))), sum(entry.nbytes for entry in entries)

    strategy = offloaded(tmp_path if in_a_folder else "host", amp={"level": "o2"}, **strategy)
    result, places, nbytes = simulate(run, ranks, (strategy,))[0]
    assert_same(result, simulate(run, ranks, (strategy | {"offload": False},))[0][0], 0)
    assert len(places) >= 16 and all(places) and log.fetched == 0
    assert bool(log.on_side) == (kind != "counting" and "max_grad_norm" not in strategy)
    assert log.most_fetched == nbytes if kind == "counting" else 0 < log.most_fetched < ranks * nbytes * 0.6


def test_memory_that_cannot_be_pinned(log):
    log.status = 2
    with pytest.raises(auto.StrategyError, match="cannot pin .* out of memory"):
        train(engine_for({"offload": {}}))

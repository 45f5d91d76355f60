"""The code that GPUs take, on CPUs that are held to a GPU's rules. None of this has a GPU in it."""

import os
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpu_check import checks, jobs, parity, preflight, real_models
from gpu_check.cases import Case, cases_for
from gpu_check.machine import Cluster
from gpu_check.stand_ins.graphs import CpuRecorder, _hold, _replay, graphs_on_cpu
from gpu_check.stand_ins.host_reads import HostReadError, refusing_host_reads
from gpu_check.stand_ins.worlds import NcclRefusalError, strict_nccl_on_cpu
from torch import nn, optim
from torch.multiprocessing.reductions import StorageWeakRef

from meshpass import auto
from meshpass._torch import tree_leaves, unowned
from meshpass.distributed import devices, process_groups
from meshpass.errors import MeshpassWarning
from meshpass.testing import assert_equals_reference, simulate
from meshpass_cuda import replay


class Small(nn.Module):
    def __init__(self, dropout=0.0, extra=None):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Dropout(dropout)) for _ in "ab"))
        self.extra = extra or nn.Identity()

    def forward(self, x):
        return F.mse_loss(self.extra(self.layers(x)), x)


def rows(*sizes):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(size, 5, dtype=torch.float64, generator=generator),) for size in sizes]


PLAIN = jobs.Job(lambda: Small().double(), rows(7, 7, 7))
NOISY = jobs.Job(lambda: Small(0.3).double(), rows(7, 4, 7, 4, 7, 4, 7))
SHARDED = {"sharding": {"stage": 3}, "accumulate_steps": 2, "max_grad_norm": 0.1}
PIPELINE = {"mesh": {"pp": 2}, "pipeline": {}, "accumulate_steps": 3}


def replays(cluster, strategy, _path):
    replayed = jobs.with_meshpass(NOISY, cluster, {**strategy, "cuda_graphs": True})
    jobs.require_close(replayed, jobs.with_meshpass(NOISY, cluster, strategy), 1e-12)


CASES = [
    Case("collectives", checks.collectives),
    *(Case("parity", partial(checks.equals_plain, PLAIN), strategy) for strategy in ({}, SHARDED, PIPELINE)),
    *(Case("graphs", replays, strategy) for strategy in (SHARDED, PIPELINE)),
]


@pytest.mark.parametrize("shares_gpus", [False, True], ids=["NCCL's path", "through host memory"])
def test_real_ranks_on_the_paths_that_gpus_take(shares_gpus, tmp_path):
    cases = [CASES[0], CASES[-1]] if shares_gpus else CASES
    auto.launch(parity._run_cases, 2, (Cluster(2, shares_gpus, is_rehearsal=True), cases, tmp_path))
    assert len(list(tmp_path.glob("*.passed"))) == len(cases)


def break_each_rule():
    def forget_to_wait():
        with strict_nccl_on_cpu() as strict:
            strict.all_reduce(torch.ones(1), async_op=True)

    with strict_nccl_on_cpu() as strict:
        group, whole = dist.group.WORLD, torch.zeros(4)
        other_row = whole.chunk(2)[1 - dist.get_rank()]
        faults = {
            "first operation": lambda: strict.batch_isend_irecv([dist.P2POp(dist.isend, whole, 1 - dist.get_rank())]),
            "contiguous": lambda: strict.all_reduce(whole[::2]),
            "no torch.int16": lambda: strict.all_reduce(whole.short()),
            "one size": lambda: strict.all_gather(whole, torch.zeros(3), group, True),
            "own row": lambda: strict.all_gather(whole, other_row, group, True),
            "never waited": forget_to_wait,
        }
        for message, fault in faults.items():
            with pytest.raises(NcclRefusalError, match=message):
                fault()
        work = strict.all_reduce(whole, async_op=True)
        assert whole.isnan().all()
        whole.zero_()
        with pytest.raises(NcclRefusalError, match="in flight"):
            work.wait()
        strict.unwaited.clear()


def test_the_strict_stand_in_refuses_what_nccl_would():
    auto.launch(break_each_rule, 2)


def test_the_back_end_follows_the_gpus(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    assert [devices.choose_backend(gpus) for gpus in (["a", "b"], ["a", None], [None])] == ["nccl", "gloo", "gloo"]
    with pytest.warns(MeshpassWarning, match="3 ranks share 2 GPUs"):
        assert devices.choose_backend(["a", "b", "a"]) == "gloo"


@pytest.mark.parametrize(
    ("asked", "backends", "count", "expected"),
    [
        (None, None, 4, "cuda:3"),
        (None, None, 1, "cuda:0"),
        (None, "cuda:nccl", 4, "cuda:3"),
        (None, "cpu:gloo,cuda:gloo", 4, "cpu"),
        ("cuda", "cpu:gloo,cuda:gloo", 2, "cuda:1"),
        ("cuda:2", process_groups.GLOO_AND_NCCL, 4, "cuda:2"),
    ],
)
def test_which_device_local_rank_three_takes(monkeypatch, asked, backends, count, expected):
    made_current = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "set_device", made_current.append)
    monkeypatch.setattr(dist, "is_initialized", lambda: backends is not None)
    monkeypatch.setattr(dist, "get_backend_config", lambda: backends)
    assert devices.choose_device(asked) == torch.device(expected)
    assert made_current == [torch.device(expected)] * (expected != "cpu")


def started(optimizer=optim.SGD, strategy=None, **options):
    torch.manual_seed(0)
    model = Small(**options)
    engine = auto.Engine(model, None, optimizer(model.parameters(), lr=0.1), strategy=strategy)
    engine.step(X)
    return engine


X = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
FP16 = {"amp": {"dtype": "float16", "level": "o2"}, "max_grad_norm": 1.0}


@pytest.mark.parametrize(
    ("optimizer", "strategy"),
    [
        *((kind, FP16) for kind in (optim.Adam, optim.AdamW, partial(optim.SGD, momentum=0.9))),
        *((kind, {"amp": {}, "max_grad_norm": 1.0}) for kind in (optim.AdamW, optim.RMSprop, optim.Adagrad)),
    ],
)
def test_the_host_reads_nothing_in_a_step(optimizer, strategy):
    engine = started(optimizer, strategy, dropout=0.1)
    with refusing_host_reads(engine.optimizer):
        engine.step(X * 1e6)
        engine.step(X)
    assert "float16" not in str(strategy) or engine.logs["skipped_steps"] >= 1


def test_but_for_one_flag_where_a_step_may_be_skipped_and_no_kernel_can_do_it():
    engine = started(optim.RMSprop, FP16)
    with pytest.raises(HostReadError), refusing_host_reads(engine.optimizer):
        engine.step(X)


class Filled(nn.Module):
    def __init__(self):
        super().__init__()
        self.fill = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        filled = x.masked_fill(x > 0.3, self.fill)
        filled[x[:, 0] < 0] = self.fill * 2
        return filled


def test_filling_by_a_mask_neither_counts_it_nor_reads_the_value():
    def make():
        model = Small(extra=Filled()).double()
        return model, None, optim.SGD(model.parameters(), 0.1)

    assert_equals_reference(make, rows(7, 7), ranks=2)
    engine = started(extra=Filled())
    with refusing_host_reads(engine.optimizer):
        engine.step(X)


def test_replayed_steps_follow_edits_and_evaluation_and_run_no_generated_code(monkeypatch):
    def train(strategy):
        engine, kept = started(optim.AdamW, {**FP16, **strategy}, dropout=0.3), []
        for step in range(6):
            kept += [engine.step(X * (1e6 if step == 2 else step)), engine.evaluate(iter([(X * step,)]))["loss"]]
            with torch.no_grad(), engine.gathered() as model:
                model.layers[0][0].bias.add_(step)
        return kept, engine.state_dict(), engine.logs

    recordings = []
    monkeypatch.setattr(CpuRecorder, "recording", lambda _: recordings.append(1) or torch.no_grad())
    with graphs_on_cpu():
        replayed = train({"cuda_graphs": True})
    assert len(recordings) == 3  # Training's is made again after the first evaluation, which is ordinary.
    torch.testing.assert_close(replayed, train({}), rtol=0, atol=0, equal_nan=True)


class WatchedPool(CpuRecorder):
    """Knows which graphs live, and spoils their memory as the other graphs of a shared pool would."""

    def __init__(self):
        super().__init__()
        self.graphs, self.recorded = weakref.WeakSet(), 0

    def recording(self):
        self.recorded += 1
        return super().recording()

    def end(self):
        self.graphs.add(graph := super().end())
        return graph

    def spoil(self):
        for func, args, _, places in (kernel for graph in self.graphs for kernel in graph.args[0]):
            for tensor in args if func is _hold else places:
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    tensor.fill_(torch.nan)


def test_shapes_share_a_pool_that_the_largest_has_laid_out_and_no_ordinary_step_runs_beside_it(monkeypatch):
    pool, events = WatchedPool(), []
    monkeypatch.setattr("meshpass_cuda.recorder.recorder_on", lambda _device: pool)

    def train(strategy):
        engine, losses = started(optim.AdamW, strategy, dropout=0.3), []
        for samples in (6, 12, 6, 12, 6, 12, 3, 12, 6, 3, 6):
            before, recorded = set(map(weakref.ref, pool.graphs)), pool.recorded
            losses.append(engine.step(X.repeat(2, 1)[:samples]))
            pool.spoil()
            kind = "recorded" if pool.recorded > recorded else "replayed" if pool.graphs else "ordinary"
            events.append(f"{samples} {kind}{' beside others' * (kind == 'recorded' and any(g() for g in before))}")
        return losses, engine.state_dict()

    torch.testing.assert_close(train({"cuda_graphs": True}), train({}), rtol=0, atol=0)
    assert events[:11] == [
        *("6 recorded", "12 ordinary", "6 recorded", "12 recorded", "6 recorded beside others", "12 replayed"),
        *("3 ordinary", "12 recorded", "6 recorded beside others", "3 recorded beside others", "6 replayed"),
    ]


def test_a_recordings_inputs_and_outputs_hold_no_memory_of_their_own():
    with graphs_on_cpu():
        engine = started(strategy={"cuda_graphs": True})
    engine.step(X)
    (recorded,) = engine._stepper.runtime.recorder.replays
    tensors = [*recorded._inputs, *recorded._outputs.values()]
    in_pool = [t for graph in recorded._tape.entries if graph.func is _replay for t in tree_leaves(graph.args[0])]
    storages = {t.data_ptr(): StorageWeakRef(t.untyped_storage()) for t in in_pool if isinstance(t, torch.Tensor)}
    recorded._tape = in_pool = None
    assert len(tensors) > 1 and all(storages[tensor.data_ptr()].expired() for tensor in tensors)


def test_a_recording_keeps_the_buffers_that_no_kernel_reads(monkeypatch):
    def train():
        engine = started(strategy={"cuda_graphs": True, "sharding": {"stage": 3}, "overlap": {"enable": False}})
        for _ in range(3):
            engine.step(X[:2])  # Three ranks gather weights, and have no sample to use them on.
        return engine

    lent = []
    monkeypatch.setattr(replay, "unowned", lambda t: lent.append(StorageWeakRef(t.untyped_storage())) or unowned(t))
    with graphs_on_cpu():
        engines = simulate(train, 5)
    assert engines and lent and not any(storage.expired() for storage in lent)


def test_a_changed_tensor_outside_the_model_reaches_a_replay():
    class Scaled(nn.Module):
        def forward(self, x):
            return x * outside

    def train(strategy):
        outside.data = torch.ones(5)
        engine, losses = started(strategy=strategy, extra=Scaled()), []
        for step in range(6):
            outside.data = outside + 1 if step == 3 else outside.add_(0.1)
            losses.append(engine.step(X))
        return losses

    outside = torch.ones(5)
    with graphs_on_cpu():
        torch.testing.assert_close(train({"cuda_graphs": True}), train({}), rtol=0, atol=0)


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _context, x: x * 2)


@torch.library.custom_op("gpu_rules::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)
halved.register_autograd(lambda _context, gradient: gradient / 2)


@pytest.mark.parametrize("function", [Doubled.apply, halved], ids=["Doubled", "halved"])
def test_python_that_a_graph_would_leave_out_is_refused_before_the_first_step(function):
    class Calls(nn.Module):
        def forward(self, x):
            return function(x)

    with graphs_on_cpu(), pytest.raises(auto.StrategyError, match=r"cuda_graphs is on, but .* in extra at .*py:\d+"):
        started(strategy={"cuda_graphs": True}, extra=Calls())


def test_a_failed_recording_says_so_and_changes_nothing(monkeypatch):
    with graphs_on_cpu():
        engine = started(strategy={"cuda_graphs": True})
    before = engine.state_dict()
    monkeypatch.setattr(engine._stepper.runtime, "output", lambda _name, tensor: tensor.item())
    with pytest.raises(RuntimeError, match="while recording a graph"):
        engine.step(X)
    torch.testing.assert_close(engine.state_dict(), before, rtol=0, atol=0)


def test_without_a_gpu_cuda_graphs_warns_and_trains():
    with pytest.warns(MeshpassWarning, match="has no GPU"):
        assert started(strategy={"cuda_graphs": True}).logs["loss"] == started().logs["loss"]


def test_a_wrong_result_fails_its_case_and_the_rest_go_on(monkeypatch, capfd):
    def check(rate, cluster, strategy, _path):
        found = jobs.with_meshpass(replace(PLAIN, rate=rate), cluster, strategy)
        jobs.require_close(found, jobs.plainly(PLAIN, cluster.device, None), PLAIN.tolerance)

    cases = [Case("wrong", partial(check, 0.0500001)), Case("right", partial(check, 0.05)), Case("x", 0, {"no": {}})]
    monkeypatch.setattr(parity, "cases_for", lambda _: cases)
    assert parity.run(Cluster(1, is_rehearsal=True), [""]) == [False, True]
    printed = capfd.readouterr().out
    assert "FAILED    wrong" in printed and "loss 1 is off by" in printed and "x, for want of no" in printed


def test_every_plugin_that_a_strategy_can_ask_for_has_a_case():
    asked = {key for cluster in (Cluster(1), Cluster(4)) for case in cases_for(cluster) for key in case.settings}
    on_in_every_case = {"overlap", "reshard", "cpu"}
    assert set(auto.Strategy().registry.sections) - on_in_every_case <= asked


@pytest.mark.sweep
def test_the_real_workloads_as_written_are_the_benchmarks():
    from real_jobs import WORKLOADS

    assert tuple(WORKLOADS) == real_models.NAMES
    for name, (make, batch) in WORKLOADS.items():
        workload, written = real_models.Workload(name, "as written"), batch(0)
        torch.testing.assert_close(workload.batches(len(written["labels"]), 1)[0], written, rtol=0, atol=0)
        with torch.device("meta"):
            assert repr(workload.model()) == repr(make())


def test_the_check_names_all_that_a_machine_lacks(monkeypatch, tmp_path):
    versions = dict.fromkeys(
        ("numpy", "sympy", "PyYAML", "cloudpickle", "safetensors", "typer", "rich", "packaging"), "99"
    )
    versions |= {"torch": "2.11.0+cu130", "pluggy": "1.4"}

    def version(name):
        if name not in versions:
            raise preflight.metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(preflight.metadata, "version", version)
    monkeypatch.setattr(preflight, "_put_first", lambda _: None)
    problem = preflight.use_checkout(tmp_path, tmp_path / "wheels")
    assert "lacks pluggy>=1.5, importlib-metadata, pydantic>=2.7" in problem and "make gpu-wheels" in problem


@pytest.mark.sweep
@pytest.mark.timeout(3600)
def test_the_whole_check_in_rehearsal():
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", "ARGS=--rehearse"]
    done = subprocess.run(command, cwd=preflight.CHECKOUT, env=os.environ, capture_output=True, text=True)
    assert done.returncode == 0 and "0 failed, on no GPU" in done.stdout, done.stdout + done.stderr

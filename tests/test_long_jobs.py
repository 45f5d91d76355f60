"""Real processes under torchrun and `launch`: restarts, signals, and two hosts."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import kills
import long_job
import pytest
import torch
from one_node_slurm import one_node_slurm
from safetensors.torch import load_file

from meshpass import auto
from meshpass.plugin.tools import Reader

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LOCAL = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
ON_LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    auto.launch(long_job.train, 2, (folder, 3))
    return load_file(folder / "final.safetensors")


def ranks_of(folder):
    return [int(file.name.split("-")[2]) for file in folder.glob("pid-*")]


def test_a_job_whose_rank_is_killed_restarts_to_the_same_weights(tmp_path, unbroken):
    command = [*TORCHRUN, *LOCAL, "--max-restarts", "1", long_job.__file__, tmp_path, "3"]
    subprocess.run(command, env={**ON_LOOPBACK, "KILL_AT_STEP": "8"}, check=True, timeout=240)
    assert len(ranks_of(tmp_path)) == 4
    torch.testing.assert_close(load_file(tmp_path / "final.safetensors"), unbroken, rtol=0, atol=0)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_save_on_sigterm_outlives_the_ranks_that_torchrun_kills(tmp_path):
    command = [*TORCHRUN, *LOCAL, long_job.__file__, tmp_path, str(10**6)]
    with subprocess.Popen(command, env={**ON_LOOPBACK, "PAUSE_AT_STEP": "4", "SECONDS_A_FLUSH": "0.5"}) as job:
        try:
            wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
            job.terminate()
            wait_until(lambda: len(list(tmp_path.glob("checkpoint/data-*/rank-*"))) == 2)
            for rank in ranks_of(tmp_path):  # As torchrun does when its time is up.
                os.killpg(rank, signal.SIGKILL)
            wait_until((tmp_path / "checkpoint" / "manifest.json").exists)
        finally:
            job.kill()
    (reader := Reader(tmp_path / "checkpoint")).verify(with_optimizer=True)
    assert reader.manifest.steps == 4


@pytest.mark.slurm
def test_under_slurm_a_job_restarts_after_a_kill_and_is_requeued_before_its_time_limit(tmp_path, unbroken):
    script, log = Path(__file__).parent.parent / "examples" / "slurm.sh", tmp_path / "log"
    resources = ["--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=0", "--cpus-per-task=1", f"--output={log}"]
    with one_node_slurm(tmp_path, {**ON_LOOPBACK, "KILL_AT_STEP": "5", "PAUSE_AT_STEP": "10"}) as slurm:
        job = slurm("sbatch", "--parsable", *resources, script, long_job.__file__, tmp_path, "3")
        wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # Slurm's own clock now sends the signal.
        wait_until(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", job))
        assert Reader(tmp_path / "checkpoint").manifest.steps == 10
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60", "StartTime=now")
        wait_until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job))
        assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert "Attempt 1 ended" in log.read_text()
    assert len(ranks_of(tmp_path)) == 6
    torch.testing.assert_close(load_file(tmp_path / "final.safetensors"), unbroken, rtol=0, atol=0)


@pytest.mark.slurm
def test_under_slurm_a_preempted_job_saves_first(tmp_path):
    script = Path(__file__).parent.parent / "examples" / "slurm.sh"
    resources = ["--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=0", "--cpus-per-task=1", f"--chdir={tmp_path}"]
    with one_node_slurm(tmp_path, {**ON_LOOPBACK, "PAUSE_AT_STEP": "4", "SECONDS_A_FLUSH": "1"}) as slurm:
        job = slurm("sbatch", "--parsable", *resources, script, long_job.__file__, tmp_path, str(10**6))
        wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
        slurm("scontrol", "requeuehold", job)
        wait_until(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", job))
    assert Reader(tmp_path / "checkpoint").manifest.steps == 4


@pytest.mark.sweep
def test_random_kills_resume_to_the_weights_of_an_unbroken_run(tmp_path):
    assert kills.survive(tmp_path, 8).wrong == []


def group_is_alive(group):
    states = [
        file.read_text().rpartition(")")[2].split() for file in Path("/proc").glob("[0-9]*/stat") if file.exists()
    ]
    return any(state[0] != "Z" and int(state[2]) == group for state in states)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_leaves_no_process_and_sigterm_saves_first(tmp_path, number):
    command = [sys.executable, long_job.__file__, tmp_path, str(10**6), "launch"]
    with subprocess.Popen(
        command, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as job:
        try:
            wait_until(lambda: len(ranks_of(tmp_path)) == 2)
            # A terminal signals the whole group; `kill` signals just the one process.
            (os.killpg if number == signal.SIGINT else os.kill)(job.pid, number)
            assert job.wait(60) in (-number, 128 + number)
            wait_until(lambda: not group_is_alive(job.pid))
        finally:
            job.kill()
    assert (tmp_path / "checkpoint" / "manifest.json").exists() == (number == signal.SIGTERM)


@pytest.mark.multi_host
def test_two_hosts_in_network_namespaces(tmp_path, unbroken):
    def ip(*words):
        subprocess.run(["ip", *words], check=True)

    hosts = {f"meshpass-{os.getpid()}-{node}": f"10.77.0.{node + 1}" for node in range(2)}
    with ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        first, second = hosts
        ip("link", "add", "wire", "netns", first, "type", "veth", "peer", "wire", "netns", second)
        jobs = []
        for node, (host, address) in enumerate(hosts.items()):
            ip("-n", host, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("wire", "lo"):
                ip("-n", host, "link", "set", device, "up")
            options = [
                "--nnodes",
                "2",
                "--node-rank",
                str(node),
                "--master-addr",
                hosts[first],
                "--local-addr",
                address,
            ]
            command = ["ip", "netns", "exec", host, *TORCHRUN, *options, long_job.__file__, tmp_path, "3"]
            jobs.append(
                stack.enter_context(subprocess.Popen(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "wire"}))
            )
            stack.callback(jobs[-1].terminate)
        assert [job.wait(240) for job in jobs] == [0, 0]
    torch.testing.assert_close(load_file(tmp_path / "final.safetensors"), unbroken, rtol=0, atol=0)

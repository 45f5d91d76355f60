"""A Slurm cluster of this one host, in a network namespace of its own. It needs root, iproute2, Slurm and munge."""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

SETTINGS = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
GresTypes=gpu
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=all Nodes={host} Default=YES MaxTime=INFINITE State=UP
"""


@contextmanager
def one_node_slurm(parent, environment):
    """Yields a function that runs one of Slurm's commands, and returns what it prints."""
    folder, namespace = parent / "slurm", f"meshpass-slurm-{os.getpid()}"
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    (folder / "slurm.conf").write_text(SETTINGS.format(host=socket.gethostname().partition(".")[0], folder=folder))
    # No cgroups are mounted in the namespace. Told their version, slurmd does not look for them.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").write_bytes(secrets.token_bytes(64))
    (folder / "munge.key").chmod(0o600)
    path = f"{Path(sys.executable).parent}:{environment['PATH']}"
    environment = {**environment, "SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}

    def inside(*command):
        return ["ip", "netns", "exec", namespace, *map(str, command)]

    def run(*command):
        return subprocess.check_output(inside(*command), env=environment, text=True, timeout=60).strip()

    with ExitStack() as stack:
        subprocess.run(["ip", "netns", "add", namespace], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", namespace], check=True)
        run("ip", "link", "set", "lo", "up")
        # Slurm looks up no address on a host that has only 127.0.0.1.
        run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        munged = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        for daemon in (
            ["munged", "-Ff", f"--socket={folder}/munge.socket", *munged],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            process = stack.enter_context(subprocess.Popen(inside(*daemon), env=environment))
            stack.callback(process.terminate)
            time.sleep(1)
            assert process.poll() is None, f"{daemon[0]} did not start"
        stack.callback(run, "scancel", "--partition=all")
        yield run

"""A job for the tests that signal, kill and restart real processes. Its arguments: FOLDER EPOCHS [launch]."""

import os
import select
import signal
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from meshpass import auto


class Reporter(auto.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_step(self, state):
        (self.folder / f"pid-{state.rank}-{os.getpid()}").touch()
        if (state.rank, str(state.step)) == (1, os.environ.get("KILL_AT_STEP")) and self.is_first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if str(state.step) == os.environ.get("PAUSE_AT_STEP") and self.is_first_time(f"paused-{state.rank}"):
            # Until a signal comes, and with a disk that then takes longer than a launcher's patience.
            os.fsync = lambda _: time.sleep(float(os.environ.get("SECONDS_A_FLUSH", 0)))
            readable, writable = os.pipe2(os.O_NONBLOCK)
            signal.set_wakeup_fd(writable)
            (self.folder / f"waiting-{state.rank}").touch()
            select.select([readable], [], [])

    def is_first_time(self, name):
        is_new = not (self.folder / name).exists()
        (self.folder / name).touch()
        return is_new


def train(folder, epochs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
    data = torch.utils.data.TensorDataset(torch.randn(20, 4), torch.randn(20, 3))
    engine = auto.Engine(model, F.mse_loss, torch.optim.AdamW(model.parameters()), strategy={"timeout": 60})
    saving = {"save_dir": folder / "checkpoint", "save_freq": 3 if epochs < 100 else 10**9, "resume": True}
    engine.fit(data, 4, epochs, log_freq=None, callbacks=[Reporter(folder)], **saving)
    if weights := engine.state_dict(rank0_only=True):
        save_file(weights, folder / "final.safetensors")


if __name__ == "__main__":
    arguments = Path(sys.argv[1]), int(sys.argv[2])
    if "launch" in sys.argv:
        auto.launch(train, 2, arguments)
    else:
        train(*arguments)

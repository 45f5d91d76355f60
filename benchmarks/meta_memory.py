"""The memory that a rank needs to materialise a model built on the meta device, beside the model's size."""

from __future__ import annotations

import argparse
import re
import tempfile
import threading
import time
from pathlib import Path

import torch
from decoder import Decoder, Workload, make_batch, token_loss
from safetensors.torch import save_file

from meshpass import auto

WORKLOAD = Workload(width=1024, depth=16, heads=8, vocab=8192, seq=4, batch=4)


def private_bytes() -> int:
    """Resident memory that no file backs. Linux only."""
    found = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def peak_growth(device: str, weights: Path | None) -> int:
    """The most that this rank grows, from before the model is built to the end of a forward pass."""
    data = [*zip(*make_batch(WORKLOAD), strict=True)]
    before, peak, done = private_bytes(), [0], threading.Event()

    def watch() -> None:
        while not done.is_set():
            peak[0] = max(peak[0], private_bytes())
            time.sleep(0.002)

    tracer = threading.Thread(target=watch)
    tracer.start()
    with torch.device(device):
        model = Decoder(WORKLOAD)
    strategy = {"device": "cpu", "sharding": {"stage": 3}}
    auto.Engine(model, token_loss, strategy=strategy, weights=weights).evaluate(data, WORKLOAD.batch)
    done.set()
    tracer.join()
    return peak[0] - before


def main() -> None:
    """Print the largest growth of any rank, for each way of building the model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    ranks, state = parser.parse_args().ranks, Decoder(WORKLOAD).state_dict()
    print(f"model: {sum(tensor.nbytes for tensor in state.values()) / 2**20:.0f} MiB, on {ranks} ranks")
    with tempfile.TemporaryDirectory() as folder:
        save_file(state, file := Path(folder, "model.safetensors"))
        ways = {"meta, initialisers": ("meta", None), "meta, weights file": ("meta", file), "whole": ("cpu", None)}
        for name, way in ways.items():
            print(f"{name}: {max(auto.launch(peak_growth, ranks, way)) / 2**20:.0f} MiB a rank")


if __name__ == "__main__":
    main()

import itertools
import os
import random
import re
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import settings

# Two cores serve many ranks only if each keeps to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# The suite compares with references on the CPU. `make gpu-check` is the one for GPUs.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A test compiles what it runs.
os.environ["MESHPASS_CACHE"] = "off"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever tests ran before it."""
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)


def listed(name):
    return (Path(__file__).parent / "tests" / name).read_text().splitlines()[1:]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    swept = re.compile("|".join(re.escape(line).replace(r"\*", ".*") for line in listed("swept.txt")))
    cases = {test: itertools.count() for test in listed("thinned.txt")}
    for item in (item for item in items if not item.get_closest_marker("sweep")):
        number = cases.get(item.nodeid.partition("[")[0])
        if swept.fullmatch(item.nodeid) or (number and next(number) % 3):
            item.add_marker(pytest.mark.sweep)

import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Two cores serve many ranks only if each keeps to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# The suite compares with references on the CPU. `make gpu-check` is the one for GPUs.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = (Path(__file__).parent / "tests" / "swept.txt").read_text().splitlines()[1:]
    swept = re.compile("|".join(re.escape(line).replace(r"\*", ".*") for line in lines))
    for item in items:
        if swept.fullmatch(item.nodeid):
            item.add_marker(pytest.mark.sweep)

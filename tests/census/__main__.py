"""`python -m census operators` counts a whole family; `python -m census architectures causal:llama` judges one."""

import importlib
import multiprocessing
import sys
from collections import Counter
from fnmatch import fnmatchcase
from typing import Annotated

import torch
import typer

from census.judge import FAULTS, Verdict, train_on_ranks

SECONDS = 240


class Warming(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        return super().forward(x).sum()


def in_a_process(verdicts, name):
    """A crash or a hang is a verdict too."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(False)
    child = context.Process(target=lambda: writer.send(verdicts(name)))
    child.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(SECONDS) else {"any": Verdict("error", f"it takes over {SECONDS} s")}
    except EOFError:
        return {"any": Verdict("error", "the process died")}
    finally:
        child.kill()
        child.join()


def main(family: str, globs: Annotated[list[str] | None, typer.Argument()] = None, part: str = "1/1"):
    """Judge the members of FAMILY that GLOBS match. `--part 2/3` takes every third. Exits with 1 on a fault."""
    torch.set_num_threads(1)
    module, (number, parts) = importlib.import_module(f"census.{family}"), map(int, part.split("/"))
    names = [name for name in module.NAMES if any(fnmatchcase(name, glob) for glob in globs or ["*"])]
    counts = Counter()
    # What the first step imports and sets up, every child then has.
    train_on_ranks(Warming, [(torch.ones(2, 2),)], {})
    for name in names[number - 1 :: parts]:
        for strategy, verdict in in_a_process(module.verdicts, name).items():
            counts[strategy, verdict.kind] += 1
            print(f"{name} | {strategy} | {verdict.kind} | {verdict.reason}", flush=True)
    for (strategy, kind), count in sorted(counts.items()):
        print(f"{count:6} {kind}, under {strategy}")
    sys.exit(any(kind in FAULTS for _, kind in counts))


if __name__ == "__main__":
    typer.run(main)

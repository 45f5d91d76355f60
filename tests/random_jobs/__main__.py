"""`python -m random_jobs 17` prints and judges one job, and `python -m random_jobs 0:2000` counts a range."""

import sys
from collections import Counter

import torch
import typer

from random_jobs import draw, judge
from random_jobs.offloaded import draw_offloaded, judge_offloaded
from random_jobs.padded import draw_padded, judge_padded
from random_jobs.user import draw_script, judge_script


def main(seeds: list[str], real: bool = False, user: bool = False, padded: bool = False, offload: bool = False):
    """Judge the jobs of SEEDS, each a number or START:STOP, on simulated or real ranks. Exits with 1 on a fault.

    With --user, a job is a script that acts between its steps. With --padded, it has padded rows and attention.
    With --offload, it is the seed's usual job under that plugin.
    """
    torch.set_num_threads(1)
    numbers = []
    for text in seeds:
        start, _, stop = text.partition(":")
        numbers += range(int(start), int(stop or int(start) + 1))
    counts = Counter()
    drawer, judger = (draw_script, judge_script) if user else (draw_padded, judge_padded) if padded else (draw, judge)
    drawer, judger = (draw_offloaded, judge_offloaded) if offload else (drawer, judger)
    for seed in numbers:
        job = drawer(seed)
        if len(numbers) == 1:
            print(job)
        verdict = judger(job, real)
        counts[verdict.kind, verdict.reason] += 1
        print(f"{seed}: {verdict.kind} {verdict.reason}".strip(), flush=True)
        if len(numbers) == 1:
            print(verdict.details)
    for (kind, reason), count in sorted(counts.items()):
        print(f"{count:6} {kind} {reason}".rstrip())
    sys.exit(any(kind == "fault" for kind, _ in counts))


if __name__ == "__main__":
    typer.run(main)

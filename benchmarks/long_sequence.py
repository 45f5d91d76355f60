"""One long sequence through transformers' Llama, on one rank and on `cp: 2`, all with the same matrix kernels."""

from __future__ import annotations

import argparse
import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from decoder import Workload, make_batch
from harness import LOSS_TOLERANCE, RANKS, Step, make_optimizer
from memory import measure_memory
from real import SIZES
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from meshpass import auto
from meshpass.testing import simulate

WORKLOAD = Workload(SIZES["hidden_size"], 2, SIZES["num_attention_heads"], vocab=4096, seq=8192, batch=1)
SAME_KERNELS = {"device": "cpu", "plugins": ["cpu"]}
ALONE = "Meshpass, one rank"


def make_model(workload: Workload, attention: str = "sdpa") -> torch.nn.Module:
    """The same weights for every contender."""
    sizes: dict[str, Any] = SIZES | {"num_hidden_layers": workload.depth, "max_position_embeddings": workload.seq}
    torch.manual_seed(0)
    config = hf.LlamaConfig(vocab_size=workload.vocab, **sizes)
    model: torch.nn.Module = hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model


def with_meshpass(workload: Workload, mode: str | None) -> Step:
    """Without a mode, on a world of this rank alone."""

    def make() -> auto.Engine:
        model, spread = make_model(workload), {"mesh": {"cp": RANKS}, "context": {"mode": mode}} if mode else {}
        return auto.Engine(model, None, make_optimizer(model.parameters()), strategy=SAME_KERNELS | spread)

    engine = make() if mode else simulate(make, 1)[0]
    return lambda tokens, _: engine.step({"input_ids": tokens, "labels": tokens})


def _loop(model: torch.nn.Module, arguments: Callable[[Tensor], dict[str, Any]]) -> Step:
    optimizer = make_optimizer(model.parameters())

    def step(tokens: Tensor, _: Tensor) -> Tensor:
        loss: Tensor = model(**arguments(tokens)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def plain(workload: Workload) -> Step:
    """Eager PyTorch."""
    return _loop(make_model(workload), lambda tokens: {"input_ids": tokens, "labels": tokens})


def ulysses(workload: Workload) -> Step:
    """DeepSpeed's `DistributedAttention` under DDP. The positions and the shifted labels are dealt out by hand."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.sequence.layer import DistributedAttention

    def attend(*operands: Tensor) -> Tensor:
        query, key, value = (tensor.transpose(1, 2) for tensor in operands)
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)

    deepspeed.init_distributed("gloo", dist_init_required=False, verbose=False)
    spread = DistributedAttention(attend, dist.group.WORLD, scatter_idx=2, gather_idx=1)
    hf.AttentionInterface.register(
        "ulysses", lambda _, q, k, v, *_mask, **_more: (spread(*(t.transpose(1, 2) for t in (q, k, v)), 0), None)
    )

    def own_positions(tokens: Tensor) -> dict[str, Any]:
        labels, positions = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100), torch.arange(workload.seq)[None]
        whole = {"input_ids": tokens, "position_ids": positions, "labels": labels, "shift_labels": labels}
        own = {name: entry.chunk(RANKS, 1)[dist.get_rank()] for name, entry in whole.items()}
        return own | {"num_items_in_batch": (workload.seq - 1) / RANKS}

    return _loop(DistributedDataParallel(make_model(workload, "ulysses")), own_positions)


CONTENDERS: dict[str, tuple[Callable[[Workload], Step], int]] = {
    ALONE: (partial(with_meshpass, mode=None), 1),
    "PyTorch, one rank": (plain, 1),
    **{mode: (partial(with_meshpass, mode=mode), RANKS) for mode in ("auto", "heads", "gather", "ring")},
    **({"DeepSpeed Ulysses": (ulysses, RANKS)} if importlib.util.find_spec("deepspeed") else {}),
}
"""How each is built, and on how many ranks it runs."""


def measure_time(names: list[str], workload: Workload, steps: int) -> dict[str, float]:
    """Each contender's median step, after one that compiles. They take turns, and a rank that is left out waits."""
    built = {name: CONTENDERS[name][0](workload) for name in names if dist.get_rank() < CONTENDERS[name][1]}
    times: dict[str, list[float]] = {name: [] for name in names}
    for step in range(1 + steps):
        batch, losses = make_batch(workload, step), {}
        for name in names[step % len(names) :] + names[: step % len(names)]:
            dist.barrier()
            start = time.perf_counter()
            loss = built[name](*batch).clone() if name in built else torch.zeros(())
            dist.barrier()
            times[name].append(time.perf_counter() - start)
            dist.all_reduce(loss)
            losses[name] = loss.item() / CONTENDERS[name][1]
        if max(losses.values()) - min(losses.values()) > LOSS_TOLERANCE:
            raise RuntimeError(f"The losses differ at step {step}: {losses}")
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def activation_bytes(name: str, workload: Workload) -> int:
    """The fullest rank's peak, less what it holds between steps. Each contender gets a launch of its own."""
    build, ranks = CONTENDERS[name]
    return max(memory.peak - memory.lasting for memory in auto.launch(measure_memory, ranks, (build, workload)))


def main() -> None:
    """Print a Markdown table for each measure."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--measure", nargs="+", choices=("time", "memory"), default=["time", "memory"])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--length", type=int, default=WORKLOAD.seq)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    names, workload = list(dict.fromkeys([ALONE, *options.only])), replace(WORKLOAD, seq=options.length)
    if "time" in options.measure:
        print("| Contender | Step | One rank's / its |\n| --- | --- | --- |")
        times = auto.launch(measure_time, RANKS, (names, workload, options.steps))[0]
        for name, seconds in times.items():
            print(f"| {name} | {seconds:.2f} s | {times[ALONE] / seconds:.2f}x |", flush=True)
    if "memory" in options.measure:
        print("\n| Contender | Activations of a rank | Its / one rank's |\n| --- | --- | --- |")
        held = {}
        for name in names:
            held[name] = activation_bytes(name, workload)
            print(f"| {name} | {held[name] / 2**20:.0f} MiB | {held[name] / held[ALONE]:.2f}x |", flush=True)


if __name__ == "__main__":
    main()

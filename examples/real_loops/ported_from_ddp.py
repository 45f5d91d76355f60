"""A DDP script, ported by one line. `--ddp` runs it as it was.

torchrun --nproc-per-node 2 examples/real_loops/ported_from_ddp.py
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from toy_data import paragraphs
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from meshpass import auto


def main() -> None:
    """Train, and print rank 0's losses."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--ddp", action="store_true")
    options = parser.parse_args()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    data: Any = [tokenizer(text, truncation=True, max_length=96) for _, text in paragraphs()]
    loader = DataLoader(
        data, 2, sampler=DistributedSampler(data), collate_fn=DataCollatorForLanguageModeling(tokenizer, False)
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    if options.ddp:
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        model, optimizer = auto.parallelize(model, optimizer, {"sharding": {"stage": 3}})

    for step, batch in zip(range(options.steps), loader, strict=False):
        loss = model(**batch.to(device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()

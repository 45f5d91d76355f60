"""Pretraining from a stream that is split by rank, with Muon for the matrices and AdamW for the rest.

torchrun --nproc-per-node 2 examples/real_loops/pretrain_stream.py --output run    # Run it again to resume.

torch's Muon computes in bfloat16, which takes minutes a step on a CPU that has no instructions for it.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from toy_data import paragraphs
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from meshpass import auto


def main() -> None:
    """Train, with logs and checkpoints in the output folder."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="gives the shape and the tokenizer"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path("run"))
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.float32)
    ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    matrices = dict.fromkeys(weight for weight in model.parameters() if weight.ndim == 2 and weight not in ends)
    optimizers = [
        torch.optim.Muon(list(matrices), lr=2e-2),
        torch.optim.AdamW([weight for weight in model.parameters() if weight not in matrices], lr=3e-3),
    ]
    warm_ups = [torch.optim.lr_scheduler.LinearLR(optimizer, 0.2) for optimizer in optimizers]
    strategy = {"sharding": {"stage": 3}, "max_grad_norm": 1.0}
    engine = auto.Engine(model, None, optimizers, lr_scheduler=warm_ups, strategy=strategy)

    def tokenize(row: dict[str, str]) -> Any:
        return tokenizer(row["text"], truncation=True, max_length=96)

    texts = Dataset.from_dict({"text": [text for _, text in paragraphs()]}).to_iterable_dataset(num_shards=8)
    stream = split_dataset_by_node(texts, engine.data_rank, engine.data_size).map(tokenize, remove_columns=["text"])
    engine.fit(
        stream, 2 * engine.data_size, max_steps=options.steps, local=True, log_freq=2,
        collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        save_dir=options.output / "checkpoint", resume=True, callbacks=[auto.CSVLogger(options.output / "log.csv")],
    )  # fmt: skip


if __name__ == "__main__":
    main()

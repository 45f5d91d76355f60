"""Preference tuning through TRL's DPOTrainer: it learns to prefer an answer to the same words in reverse.

torchrun --nproc-per-node 2 examples/real_loops/dpo.py --output preferred
"""

from __future__ import annotations

import argparse

import torch
from datasets import Dataset
from toy_data import paragraphs
from trl import DPOConfig, DPOTrainer

import meshpass_transformers


def main() -> None:
    """Train and save."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="preferred")
    options = parser.parse_args()
    pairs = [
        {"prompt": f"About {topic}:", "chosen": f" {text}", "rejected": " " + " ".join(reversed(text.split()))}
        for topic, text in paragraphs()[: 4 * options.steps]
    ]
    has_gpu = torch.cuda.is_available()
    args = DPOConfig(
        options.output, max_steps=options.steps, per_device_train_batch_size=1, learning_rate=2e-6, max_length=96,
        logging_steps=1, bf16=has_gpu, use_cpu=not has_gpu, disable_tqdm=True, save_strategy="no",
    )  # fmt: skip
    trainer_class = meshpass_transformers.parallelize(DPOTrainer, {"sharding": {"stage": 2}})
    trainer = trainer_class(options.model, args=args, train_dataset=Dataset.from_list(pairs))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()

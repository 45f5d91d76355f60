"""LoRA fine-tuning of a chat model through TRL's SFTTrainer. peft loads the folder that it writes.

torchrun --nproc-per-node 2 examples/real_loops/lora_sft.py --output adapter
"""

from __future__ import annotations

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from toy_data import paragraphs
from trl import SFTConfig, SFTTrainer

import meshpass_transformers


def main() -> None:
    """Train and save."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="adapter")
    options = parser.parse_args()
    chats = [
        {"messages": [{"role": "user", "content": f"Tell me about {topic}."}, {"role": "assistant", "content": text}]}
        for topic, text in paragraphs()[: 8 * options.steps]
    ]
    has_gpu = torch.cuda.is_available()
    args = SFTConfig(
        options.output, max_steps=options.steps, per_device_train_batch_size=2, learning_rate=1e-3, max_length=128,
        logging_steps=1, bf16=has_gpu, use_cpu=not has_gpu, disable_tqdm=True,
    )  # fmt: skip
    trainer_class = meshpass_transformers.parallelize(SFTTrainer, {"sharding": {"stage": 3}})
    trainer = trainer_class(options.model, args, train_dataset=Dataset.from_list(chats), peft_config=LoraConfig(r=8))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()

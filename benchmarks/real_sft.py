"""A pretrained chat model fine-tuned through TRL's SFTTrainer, with and without the one line, compiles included."""

from __future__ import annotations

import argparse
import itertools
import os
import random
import tempfile
import time
from typing import Any

from datasets import Dataset
from harness import RANKS
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

import meshpass_transformers
from meshpass import auto

STRATEGY = {"plugins": ["cpu"]}


def conversations(count: int) -> Dataset:
    """Prompts of 10 to 120 words and answers of 4 to 50, of which only the answers have labels."""
    draw, words = random.Random(0), (argparse.ArgumentParser.__doc__ or "").split()

    def turn(role: str, fewest: int, most: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(draw.choices(words, k=draw.randint(fewest, most)))}]

    rows = [{"prompt": turn("user", 10, 120), "completion": turn("assistant", 4, 50)} for _ in range(count)]
    return Dataset.from_list(rows)


class Clock(TrainerCallback):  # type: ignore[misc]
    """The time since it was made, at the end of each step."""

    def __init__(self) -> None:
        self.start, self.times = time.perf_counter(), list[float]()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter() - self.start)


def train(model: str, steps: int, with_meshpass: bool) -> tuple[list[float], list[float]]:
    """The time at the end of each step, from before the trainer is made, and each step's loss."""
    data, clock = conversations(4 * RANKS * steps), Clock()
    kind = meshpass_transformers.parallelize(SFTTrainer, STRATEGY) if with_meshpass else SFTTrainer
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder, max_steps=steps, per_device_train_batch_size=4, learning_rate=1e-5, logging_steps=1, use_cpu=True,
            bf16=False, gradient_checkpointing=False, save_strategy="no", disable_tqdm=True, ddp_backend="gloo",
            ddp_find_unused_parameters=False, model_init_kwargs={"dtype": "float32"},
        )  # fmt: skip
        trainer = kind(model, settings, train_dataset=data, callbacks=[clock])
        trainer.train()
    return clock.times, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    """One launch for each, one after the other."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "MESHPASS_CACHE": "off"}
    (ours, losses), (theirs, expected) = (
        auto.launch(train, RANKS, (options.model, options.steps, on))[0] for on in (True, False)
    )
    for name, times in (("Meshpass", ours), ("DDP", theirs)):
        print(f"{name}: steps of", *(f"{b - a:.1f}" for a, b in itertools.pairwise([0.0, *times])), "s")
    half = options.steps // 2
    steady = [(times[-1] - times[half - 1]) / (options.steps - half) for times in (ours, theirs)]
    behind = [step for step, (a, b) in enumerate(zip(ours, theirs, strict=True), 1) if a > b]
    print(f"End to end {theirs[-1] / ours[-1]:.2f}x; over the second half {steady[1] / steady[0]:.2f}x.")
    if ours[-1] <= theirs[-1]:
        print(f"The compile is paid back at step {max(behind, default=0) + 1}.")
    elif steady[0] < steady[1]:
        more = (ours[-1] - theirs[-1]) / (steady[1] - steady[0])
        print(f"At that rate the compile would be paid back at step {options.steps + more:.0f}.")
    print(f"The losses differ by at most {max(abs(a - b) for a, b in zip(losses, expected, strict=True)):.1e}.")


if __name__ == "__main__":
    main()

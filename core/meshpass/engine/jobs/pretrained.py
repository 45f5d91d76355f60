"""A job around a transformers model: float32, AdamW, the model's own loss and a random batch."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from meshpass.engine.jobs.job import TrainingJob
from meshpass.errors import MeshpassError

_LENGTH_TO_RUN, _LENGTH_TO_PLAN = 32, 2048

MakeBatch = Callable[[Any, int, int], dict[str, torch.Tensor]]


def _tokens(config: Any, samples: int, length: int) -> torch.Tensor:
    return torch.randint(config.get_text_config().vocab_size, (samples, length))


def _text(config: Any, samples: int, length: int) -> dict[str, torch.Tensor]:
    tokens = _tokens(config, samples, length)
    return {"input_ids": tokens, "labels": tokens.clone()}


def _classes(config: Any, samples: int) -> torch.Tensor:
    return torch.randint(config.num_labels, (samples,)) if config.num_labels > 1 else torch.randn(samples)


def _labelled_text(config: Any, samples: int, length: int) -> dict[str, torch.Tensor]:
    return {"input_ids": _tokens(config, samples, length), "labels": _classes(config, samples)}


def _labelled_tokens(config: Any, samples: int, length: int) -> dict[str, torch.Tensor]:
    labels = torch.randint(config.num_labels, (samples, length))
    return {"input_ids": _tokens(config, samples, length), "labels": labels}


def _labelled_images(config: Any, samples: int, _length: int) -> dict[str, torch.Tensor]:
    size = getattr(config, "image_size", 224)
    sides = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.randn(samples, config.num_channels, *sides), "labels": _classes(config, samples)}


_TASKS: dict[str, tuple[str, MakeBatch]] = {
    "AutoModelForSeq2SeqLM": ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", _text),
    "AutoModelForMaskedLM": ("MODEL_FOR_MASKED_LM_MAPPING", _text),
    "AutoModelForCausalLM": ("MODEL_FOR_CAUSAL_LM_MAPPING", _text),
    "AutoModelForImageClassification": ("MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING", _labelled_images),
    "AutoModelForSequenceClassification": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", _labelled_text),
    "AutoModelForTokenClassification": ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING", _labelled_tokens),
}
"""Each auto class with its table of models. The first that fits serves a configuration that names no head."""


def transformers_job(source: str, weights: bool, samples: int, length: int | None) -> TrainingJob:
    """A name or folder brings its published weights, if `weights` are wanted; a configuration file, fresh ones."""
    try:
        import transformers
    except ImportError:
        raise MeshpassError(
            f"{source} is not FILE:FUNCTION, so it is taken for a transformers model.\n  Install transformers."
        ) from None
    try:
        config = transformers.AutoConfig.from_pretrained(source)
    except (OSError, ValueError, TypeError) as error:
        raise MeshpassError(
            f"{source} is not FILE:FUNCTION, and transformers cannot read it: {str(error).splitlines()[0]}\n"
            "  Give a model's name or folder, or a config.json with a model_type."
        ) from None
    config.use_cache = False
    limit = getattr(config, "max_position_embeddings", None)
    if length is not None and limit is not None and length > limit:
        raise MeshpassError(f"{source} takes {limit} tokens at most, not {length}.\n  Lower the sequence length.")
    usual = _LENGTH_TO_RUN if weights else _LENGTH_TO_PLAN
    auto_class, make_batch = _task_of(transformers, config, source)
    if not weights or Path(source).is_file():
        model = auto_class.from_config(config, dtype=torch.float32)
    else:
        try:
            model = auto_class.from_pretrained(source, config=config, dtype=torch.float32)
        except OSError as error:
            raise MeshpassError(
                f"The weights of {source} cannot be read: {str(error).splitlines()[0]}\n"
                "  Name its config.json to start from fresh ones."
            ) from None
    batch = make_batch(config, samples, length or min(usual, limit or usual))
    return TrainingJob(model.train(), None, torch.optim.AdamW(model.parameters(), lr=1e-4), batch)


def _task_of(transformers: Any, config: Any, source: str) -> tuple[Any, MakeBatch]:
    fitting = []
    for name, (table, make_batch) in _TASKS.items():
        if type(config) in (models := getattr(transformers, table)):
            found = models[type(config)]
            names = {model.__name__ for model in (found if isinstance(found, tuple) else [found])}
            fitting.append((names.isdisjoint(config.architectures or ()), getattr(transformers, name), make_batch))
    if not fitting:
        raise MeshpassError(
            f"{source} is neither a language model nor a classifier, so no batch can be made up for it.\n"
            "  Write a function that returns (model, loss, optimizer, batch), and name it as FILE:FUNCTION."
        )
    return min(fitting, key=lambda task: task[0])[1:]

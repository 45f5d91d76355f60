"""A transformers model's folder, written by transformers itself: only it knows the keys that its files have."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError

from meshpass.auto import CheckpointError
from meshpass.plugin.tools import Manifest


def hollow_model(manifest: Manifest, keys: Collection[str]) -> Any:
    """The checkpoint's model on the meta device, if transformers can build one with just these keys."""
    if manifest.model_config_json is None or find_spec("transformers") is None:
        return None
    import transformers

    settings = json.loads(manifest.model_config_json)
    kind = getattr(transformers, manifest.model_class or (settings.get("architectures") or [""])[0], None)
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        return None
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(settings))  # type: ignore[attr-defined]
    return model if set(model.state_dict()) == set(keys) else None


def save_as_pretrained(model: Any, state: dict[str, torch.Tensor], folder: Path, max_shard_size: str) -> Path:
    """Write the folder. What it held before is replaced only once all the files are written."""
    model.to(next(tensor.dtype for tensor in state.values() if tensor.is_floating_point()))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".partial") as draft:
            model.save_pretrained(draft, state_dict=state, max_shard_size=max_shard_size)
            written = os.listdir(draft)
            mode = Path(draft, "config.json").stat().st_mode
            for name in written:
                Path(draft, name).chmod(mode)  # safetensors ignores the umask.
                os.replace(Path(draft, name), folder / name)
        for pattern in ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"):
            for stale in (file for file in folder.glob(pattern) if file.name not in written):
                stale.unlink()
    except (OSError, SafetensorError, ValueError) as error:
        raise CheckpointError(f"{folder} could not be written: {error}") from None
    return folder / "model.safetensors" if "model.safetensors" in written else folder

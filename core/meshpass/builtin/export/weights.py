"""Merging a checkpoint into a plain state dict."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import torch

from meshpass.auto import CheckpointError
from meshpass.builtin.export.pretrained import hollow_model, save_as_pretrained
from meshpass.plugin.tools import Manifest, Reader, named_dtype, whole_box, write_weights


def export_weights(checkpoint: Path, output: Path, follower: str | None = None, max_shard_size: str = "5GB") -> Path:
    """Write the model's state dict to a `.safetensors` file. A folder gets what `from_pretrained`, or peft, loads."""
    reader = Reader(checkpoint)
    reader.verify(with_optimizer=follower is not None)
    manifest = reader.manifest
    if follower is not None and not any(name.startswith(f"{follower}:") for name in manifest.plugins):
        raise CheckpointError(f"{checkpoint} has no {follower} of the weights.\n  Leave out --weights.")
    by_key = {key: name for name, stored in manifest.model.items() for key in stored.keys}

    def read(name: str) -> torch.Tensor:
        stored = manifest.plugins.get(f"{follower}:{name}") or manifest.model[name]
        return reader.source(stored).read(whole_box(stored.shape)).to(named_dtype(manifest.model[name].model_dtype))

    file, config = output, None
    if output.suffix != ".safetensors" and manifest.adapter is not None and manifest.adapter.keys is not None:
        by_key = {key: by_key[own] for key, own in manifest.adapter.keys.items() if own in by_key}
        file, config = output / "adapter_model.safetensors", ("adapter_config.json", manifest.adapter.config_json)
    elif output.suffix != ".safetensors":
        _refuse_incomplete_folder(checkpoint, manifest, by_key)
        if (model := hollow_model(manifest, by_key)) is not None:
            tensors = {name: read(name) for name in set(by_key.values())}
            return save_as_pretrained(
                model, {key: tensors[name] for key, name in by_key.items()}, output, max_shard_size
            )
        file = output / "model.safetensors"
        config = None if manifest.model_config_json is None else ("config.json", manifest.model_config_json)
    write_weights({key: read(name) for key, name in by_key.items()}, file, config)
    return file


def _refuse_incomplete_folder(checkpoint: Path, manifest: Manifest, keys: Iterable[str]) -> None:
    """`from_pretrained` would fill whatever it does not find with random numbers."""
    if manifest.model_config_json is None:
        return
    if manifest.adapter is not None or any(key.startswith("base_model.model.") for key in keys):
        raise CheckpointError(
            f"{checkpoint} is of a peft model, and lacks what it takes to write an adapter's folder.\n"
            "  Load it, and call the model's save_pretrained inside `with engine.gathered():`."
        )
    if manifest.trainable_only:
        raise CheckpointError(
            f"{checkpoint} has only the trainable weights, so it is not a whole model.\n"
            "  Export it to a .safetensors file, for load_state_dict with strict=False."
        )

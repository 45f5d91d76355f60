"""Where the model's first values come from: safetensors files, or its initialisers if it is on the meta device."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError

from meshpass.capture import CapturedModule
from meshpass.errors import CheckpointError, MeshpassWarning, suggest
from meshpass.state.initialisers import Initialised
from meshpass.state.sources import InFiles, MappedFile, Source, StoredPiece, whole_box
from meshpass.state.transformers_names import as_transformers_loads

Weights = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def first_values(subject: CapturedModule, weights: Weights | None, seed: int) -> dict[str, Source]:
    """A source for each tensor that `weights` has, and for each other one that has no values."""
    sources = {} if weights is None else _from_files(subject, weights)
    lacking = [name for name, entry in subject.tensors.items() if entry.tensor.is_meta and name not in sources]
    hollow = subject.hollow() if lacking else {}
    return sources | {name: Initialised(subject, name, seed, hollow) for name in lacking}


def _from_files(subject: CapturedModule, weights: Weights) -> dict[str, Source]:
    paths = [_found(weights)] if isinstance(weights, str | os.PathLike) else [Path(path) for path in weights]
    files = {key: source for path in paths for file in _files_at(path) for key, source in _tensors_in(file).items()}
    _refuse_quantized(files, paths, subject)
    stored = as_transformers_loads(subject.model, files)
    sources: dict[str, Source] = {}
    missing = []
    persistent = set(subject.state_dict_names().values())
    matches = {
        name: [(len(alias) - len(key), key) for alias in entry.aliases if (key := _key_for(alias, stored))]
        for name, entry in subject.tensors.items()
        if name in persistent
    }
    # A key belongs to the name that is closest to it: `norm.weight` is not also `blocks.9.norm.weight`.
    claims = sorted((abs(extra), key, name) for name, found in matches.items() for extra, key in found)
    owners = {key: name for _, key, name in reversed(claims)}
    keys = {name: key for _, key, name in reversed(claims) if owners[key] == name}
    for name in matches:
        entry, key = subject.tensors[name], keys.get(name)
        if key is None:
            missing.append(name)
        elif stored[key].shape != tuple(entry.tensor.shape):
            raise CheckpointError(
                f"weights has {key} with shape {list(stored[key].shape)}, but {name} has {list(entry.tensor.shape)}.\n"
                "  Build the model from the configuration that these weights belong to."
            )
        else:
            sources[name] = stored[key]
    # A new head or adapter may start afresh. A tensor that will never be trained may not.
    fixed = [
        name
        for name in missing
        if subject.tensors[name].is_parameter and not subject.tensors[name].tensor.requires_grad
    ]
    if fixed or not sources:
        name = (fixed or missing)[0]
        raise CheckpointError(f"weights has no tensor for {name}.\n  {suggest(name, stored)}")
    _refuse_half_loaded(subject, missing, {key: stored[key] for key in stored.keys() - owners.keys()})
    if missing:
        listing = ", ".join(missing[:4]) + (f" and {len(missing) - 4} more" if len(missing) > 4 else "")
        warnings.warn(f"weights has no tensor for {listing}; they start untrained.", MeshpassWarning, stacklevel=2)
    return sources


def _found(given: str | os.PathLike[str]) -> Path:
    """Text that looks like a hub name, and is no path here, is downloaded to the host's cache. Its ranks take turns."""
    path = Path(given)
    is_name = (
        isinstance(given, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", given) and path.suffix != ".safetensors"
    )
    if not is_name or path.exists() or (len(path.parts) > 1 and path.parent.exists()):
        return path
    try:
        from huggingface_hub import snapshot_download

        patterns = ["config.json", "model.safetensors.index.json", "model.safetensors", "model-*.safetensors"]
        return Path(snapshot_download(str(given), allow_patterns=patterns))
    except Exception as error:
        raise CheckpointError(
            f"{given} is no file or folder here, and could not be had from the Hugging Face hub: {error}\n"
            "  Check the name, and that huggingface_hub is installed."
        ) from None


def _refuse_quantized(files: dict[str, InFiles], paths: list[Path], subject: CapturedModule) -> None:
    """Such a tensor means something only with its scales, which a cast would ignore."""
    own = {entry.tensor.dtype for entry in subject.tensors.values()}
    found = [
        f"{key} in {source.dtype}"
        for key, source in files.items()
        if _is_quantized(source.dtype) and source.dtype not in own
    ]
    for config in (path / "config.json" for path in paths):
        if config.is_file() and b'"quantization_config": {' in config.read_bytes():
            found.append(f"a quantization_config in {config}")
    if found:
        raise CheckpointError(
            f"weights is quantized: it has {found[0]}.\n"
            "  Use the unquantized checkpoint, or dequantize this one with from_pretrained and save it again."
        )


def _is_quantized(dtype: torch.dtype) -> bool:
    return dtype is torch.int8 or (dtype.is_floating_point and dtype.itemsize == 1)


def _refuse_half_loaded(subject: CapturedModule, missing: list[str], unused: dict[str, Source]) -> None:
    """A new head is a few tensors. Where most find nothing while the files have as much to spare, names differ."""
    lacking = [name for name in missing if subject.tensors[name].is_parameter]
    parameters = sum(entry.is_parameter for name, entry in subject.tensors.items())
    shapes = {source.shape for source in unused.values()}
    misnamed = [name for name in lacking if tuple(subject.tensors[name].tensor.shape) in shapes]
    if len(misnamed) > max(parameters / 4, 4) or (misnamed and len(lacking) > parameters / 2):
        raise CheckpointError(
            f"weights has no tensor for {len(lacking)} of the model's {parameters} parameters, such as {misnamed[0]}, "
            f"and has {len(unused)} that the model lacks.\n  {suggest(misnamed[0], unused)} Rename them in the files."
        )


def _key_for(name: str, stored: dict[str, Source]) -> str | None:
    """The key that is `name`, but for the wrappers that a task head or an adapter adds or lacks."""
    parts = [part for part in name.split(".") if part != "base_layer"]
    shortest = 1 if len(parts) == 1 else 2
    endings = (".".join(parts[start:]) for start in range(len(parts) - shortest + 1))
    if found := next((key for key in (name, *endings) if key in stored), None):
        return found
    wrapped = [key for key in stored if key.partition(".")[2] == name]
    return wrapped[0] if len(wrapped) == 1 else None


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    index = path / "model.safetensors.index.json"
    if index.is_file():
        try:
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{index} cannot be read: {error!r}") from None
        return [path / Path(name).name for name in sorted(names)]
    files = (
        [path / "model.safetensors"] if (path / "model.safetensors").exists() else sorted(path.glob("*.safetensors"))
    )
    if not files:
        raise CheckpointError(f"{path} has no safetensors file.\n  A Meshpass checkpoint is read by engine.load.")
    return files


def _tensors_in(path: Path) -> dict[str, InFiles]:
    try:
        file = MappedFile(path)
        # The tensors are mapped, not read.
        mapped = {key: file.tensors.get_tensor(key) for key in file.tensors.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{path} cannot be read as safetensors: {error}\n"
            "  Pass files or a folder on this host, or a model's name on the Hugging Face hub."
        ) from None
    shapes = {key: tuple(tensor.shape) for key, tensor in mapped.items()}
    return {key: InFiles(s, mapped[key].dtype, [StoredPiece(file, key, whole_box(s))]) for key, s in shapes.items()}

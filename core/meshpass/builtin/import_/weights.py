"""Reading the model's tensors from a torch.distributed.checkpoint, a file's worth at a time."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from meshpass.auto import CheckpointError
from meshpass.plugin.tools import write_weights

_FILE_BYTES = 5 * 10**9
_MODEL_NAMES = ("model", "module", "state_dict")
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def import_weights(checkpoint: Path, output: Path, key: str | None = None) -> Path:
    """Write the state dict under `key` as safetensors. By default that is the model's, where one can be told."""
    if not (checkpoint / ".metadata").is_file():
        raise CheckpointError(f"{checkpoint} has no .metadata.\n  Pass the folder that dcp.save wrote.")
    try:
        metadata = dcp.FileSystemReader(checkpoint).read_metadata()  # type: ignore[attr-defined]
    except Exception as error:  # Unpickling may raise anything.
        raise CheckpointError(f"{checkpoint / '.metadata'} cannot be read: {error!r}") from None
    tensors: dict[str, Any] = {
        name: entry for name, entry in metadata.state_dict_metadata.items() if hasattr(entry, "size")
    }
    places = {name: tuple(map(str, (metadata.planner_data or {}).get(name, [name]))) for name in tensors}
    chosen = _chosen(checkpoint, {".".join(place[:-1]) for place in places.values()}, key)
    names = {
        name: ".".join(part for part in place[-1].split(".") if part not in _WRAPPERS)
        for name, place in places.items()
        if ".".join(place[:-1]) == chosen
    }
    is_folder, groups, size = output.suffix != ".safetensors", [list[str]()], 0
    for name in names:
        size += (nbytes := math.prod(tensors[name].size) * tensors[name].properties.dtype.itemsize)
        if is_folder and size > _FILE_BYTES and groups[-1]:
            groups, size = [*groups, []], nbytes
        groups[-1].append(name)
    files = [output / f"model-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups))]
    files = files if len(groups) > 1 else [output / "model.safetensors" if is_folder else output]
    for file, group in zip(files, groups, strict=True):
        state = {name: torch.empty(tensors[name].size, dtype=tensors[name].properties.dtype) for name in group}
        _read(checkpoint, state)
        write_weights({names[name]: tensor for name, tensor in state.items()}, file)
    if is_folder:
        index = {names[name]: file.name for file, group in zip(files, groups, strict=True) for name in group}
        (output / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return output


def _chosen(checkpoint: Path, dicts: Collection[str], key: str | None) -> str:
    """An optimizer's state has a dict for each parameter, under `state`."""
    candidates = sorted(name for name in dicts if "state" not in name.split(".")[:-1] or name.endswith(_MODEL_NAMES))
    likely = [name for name in candidates if name.rpartition(".")[2] in _MODEL_NAMES] or candidates
    if key in dicts or (key is None and len(likely) == 1):
        return likely[0] if key is None else key
    raise CheckpointError(
        f"{checkpoint} has tensors under {', '.join(map(repr, candidates[:8])) or 'no key'}.\n"
        "  Say with --key which of those is the model's state dict."
    )


def _read(checkpoint: Path, state: dict[str, torch.Tensor]) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # That there is no process group.
            dcp.load(state, checkpoint_id=checkpoint, no_dist=True)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise CheckpointError(f"{checkpoint} is damaged or incomplete: {str(error).splitlines()[-1]}") from None

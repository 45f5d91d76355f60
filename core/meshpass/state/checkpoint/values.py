"""Python values as JSON, exactly and without pickle."""

from __future__ import annotations

import base64
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from meshpass.distributed.collectives import as_bytes
from meshpass.errors import CheckpointError


def dtype_name(dtype: torch.dtype) -> str:
    """`float32` for `torch.float32`."""
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    """The inverse of `dtype_name`."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def encode(value: Any, where: str) -> Any:
    """JSON for `value`. Each JSON object is `{tag: contents}`, so that no user's key can be taken for a tag."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, f"{where}[{i}]") for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        pairs = [[encode(key, where), encode(item, f"{where}[{key!r}]")] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, torch.Tensor):
        data = base64.b64encode(as_bytes(value.detach().cpu().contiguous()).numpy().data).decode()
        return {"tensor": [dtype_name(value.dtype), list(value.shape), data]}
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold.\n"
        "  Use numbers, text, lists, dicts and tensors."
    )


def decode(stored: Any) -> Any:
    """The inverse of `encode`."""
    if isinstance(stored, list):
        return [decode(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    ((tag, contents),) = stored.items()
    if tag == "float":
        return float(contents)
    if tag == "tensor":
        dtype, shape, data = contents
        tensor = torch.empty(shape, dtype=named_dtype(dtype), device="cpu")
        as_bytes(tensor).numpy()[:] = np.frombuffer(base64.b64decode(data), np.uint8)
        return tensor
    items = decode(contents)
    return tuple(items) if tag == "tuple" else Counter(dict(items)) if tag == "counter" else dict(items)

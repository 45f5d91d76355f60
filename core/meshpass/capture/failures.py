"""Saying why a capture failed: the user's own error first, and advice only where capture is the cause."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch

from meshpass._torch import example_size, real_tensors, tree_leaves, tree_map
from meshpass.capture.paths import STEP, UncapturableError
from meshpass.capture.recording import is_user_code
from meshpass.errors import CaptureError
from meshpass.ops import Meta, zeros_like

_DATA_DEPENDENT = ("DataDependent", "DynamicOutputShape", "numpy()")
_OF_TRACING = ("FakeTensor", "fake tensor", "fake impl", "data pointer", "Proxy", "tensor subclass", "Meta kernel")
_MOST_ELEMENTS = 2**26


def note_what_torch_says(error: Exception, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """A torch call failed on fake tensors. Make it on zeros, to learn whether it would in plain PyTorch, and how."""

    def zeros(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return example_size(item) if isinstance(item, torch.SymInt) else item
        shape, strides = (tuple(map(example_size, sizes)) for sizes in (item.shape, item.stride()))
        return zeros_like(Meta(shape, strides, item.dtype), torch.device("cpu"))

    if _mentions(error, _DATA_DEPENDENT):
        return
    with real_tensors(), torch.random.fork_rng([]):
        try:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            if sum(example_size(tensor.numel()) for tensor in tensors) > _MOST_ELEMENTS:
                return
            args, kwargs = tree_map(zeros, (args, kwargs))
        except Exception:  # A size that depends on data has no example.
            return
        try:
            func(*args, **kwargs)
        except Exception as plain:
            vars(error)["in_plain_torch"] = plain
        else:
            vars(error)["in_plain_torch"] = None


def explain(error: Exception) -> CaptureError:
    """The error to raise for one that ended a capture."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_code(frame.filename)]
    # Export calls the step through code that it generates.
    frames = [frame for frame in frames if frame.filename != "<string>" or frame is not frames[0]]
    part = vars(error).get("raised_in")
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    where += f" (`{frames[-1].line}`)" if frames and frames[-1].line else ""
    scope = None if vars(error).get("is_plain") else vars(error).get("scope", STEP)
    if scope is not None and _mentions(error, _DATA_DEPENDENT):
        vars(needs := UncapturableError(scope, f"needs a tensor's values{where}"))["needs_values"] = True
        return needs
    plain = vars(error).get("in_plain_torch", None if _mentions(error, _OF_TRACING) and scope is not None else error)
    if isinstance(error, AttributeError) and isinstance(error.obj, torch.Tensor):
        plain = AttributeError(f"'Tensor' object has no attribute {error.name!r}")
    cause = plain or error
    text = f"{type(cause).__name__}: {_summary(cause)}\n  The step could not be captured{where}"
    text += f", in {part}." if part else "."
    if plain is None:
        return UncapturableError(scope, f"needs real tensors{where} ({type(error).__name__}: {_summary(error)})")
    made = CaptureError(text)
    # Only running the code on real tensors shows whether the error is its own.
    doubt = UncapturableError(scope, f"fails on fake tensors{where} ({_summary(error)})")
    vars(made).update(doubt=doubt, texts={_summary(error), _summary(cause)})
    return made


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _mentions(error: Exception, signs: tuple[str, ...]) -> bool:
    return any(sign in f"{type(error).__name__} {_summary(error)}" for sign in signs)

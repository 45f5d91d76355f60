"""The user's choice of attention kernels, as `torch.nn.attention.sdpa_kernel` makes it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from meshpass._torch import sdpa_settings, set_sdpa_settings
from meshpass.ir.op import Op

Backends = tuple[str, ...] | None
"""The names of the allowed `SDPBackend`s, the preferred first. None leaves the choice to torch."""

ATTENTION_BACKENDS = "attention.backends"
"""Tags the ops that were captured under a choice, with that choice."""

_FLASH, _EFFICIENT, _MATH, _CUDNN = "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH", "CUDNN_ATTENTION"
_TORCHS_OWN = ((_FLASH, _EFFICIENT, _MATH, _CUDNN, "OVERRIDEABLE"), (_CUDNN, _FLASH, _EFFICIENT, _MATH, "OVERRIDEABLE"))
"""On some GPUs, torch changes from the first order to the second at its first attention."""


def chosen_backends() -> Backends:
    """The choice that is in force."""
    allowed, order = sdpa_settings()
    chosen = tuple(name for name in order if name in allowed)
    return None if chosen in _TORCHS_OWN else chosen


def with_math(backends: Backends) -> Backends:
    """The same with a last resort, for finding shapes: the step may have another device or dtype."""
    return backends if backends is None or _MATH in backends else (*backends, _MATH)


@contextmanager
def choosing(backends: Backends) -> Iterator[None]:
    """Inside, this is the choice, whatever it is outside."""
    if backends == chosen_backends():
        yield
        return
    allowed, order = sdpa_settings()
    wanted = backends if backends is not None else order if order in _TORCHS_OWN else _TORCHS_OWN[0]
    # An order that will do is left alone, so that torch's own change of it lasts.
    reorders = wanted != tuple(name for name in order if name in wanted)
    set_sdpa_settings(wanted, (*wanted, *(name for name in order if name not in wanted)) if reorders else None)
    try:
        yield
    finally:
        set_sdpa_settings(allowed, order if reorders else None)


def prefers_flash(op: Op, device: torch.device) -> bool:
    """Whether `sdpa_kernel` lets flash attention do the op's work. Ask before putting such a kernel in its place.

    if prefers_flash(op, context.device):
        rewrite(op)
    """
    if (backends := op.tags.get(ATTENTION_BACKENDS)) is None:
        return True
    if device.type == "cpu":  # There torch pays no heed to the order.
        return _FLASH in backends
    return next((name for name in backends if name != _CUDNN), None) == _FLASH

"""What a user may write in a model. In plain PyTorch each of these changes nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import nn

from meshpass._torch import example_size
from meshpass.capture.recording import Annotation, Recording, current, fetching
from meshpass.errors import CaptureError, LayoutError, StrategyError
from meshpass.layout import ProcessMesh, Spec, resolve_spec

LAYOUT_ATTRIBUTE = "_meshpass_layout"
RECOMPUTE_ATTRIBUTE = "_meshpass_recompute"
PER_SAMPLE_ATTRIBUTE = "_meshpass_per_sample"

T = TypeVar("T", bound=torch.Tensor)
C = TypeVar("C", bound=Callable[..., Any])
M = TypeVar("M", bound=nn.Module)


def shard_tensor(x: T, mesh: ProcessMesh | None, spec: Spec) -> T:
    """Say how a parameter or buffer is stored, or how a value inside `forward` lies.

    `spec` is a placement per mesh axis, an axis name or None per tensor dim, or a mapping that fixes
    only some axes. `mesh=None` is the strategy's mesh. The layout spreads to the ops on both sides.
    """
    if (recording := current.get()) is not None:
        return _annotate(recording, x, mesh, spec, spread=True)
    if mesh is not None:
        resolve_spec(spec, mesh, tuple(x.shape))
    if x.grad_fn is None:
        setattr(x, LAYOUT_ATTRIBUTE, (mesh, spec))
    return x


def reshard(x: T, mesh: ProcessMesh | None, spec: Spec) -> T:
    """Move a value inside `forward` to a layout. Unlike `shard_tensor`, earlier ops are not affected."""
    recording = current.get()
    return x if recording is None else _annotate(recording, x, mesh, spec, spread=False)


def current_mesh() -> ProcessMesh | None:
    """The mesh that the running `forward` is being compiled for, or None in plain PyTorch."""
    recording = current.get()
    return None if recording is None else _checked(recording, recording.op_mesh)


def shard_op(
    fn: Callable[..., Any],
    mesh: ProcessMesh | None,
    in_specs: Sequence[Spec | None] | None = None,
    out_specs: Sequence[Spec | None] | None = None,
) -> Callable[..., Any]:
    """A function like `fn` whose ops run on `mesh`.

    `in_specs` has a spec for each positional argument and `out_specs` one for each result; None leaves
    the choice to the compiler.
    """

    def placed(*args: Any, **kwargs: Any) -> Any:
        recording = current.get()
        if recording is None:
            return fn(*args, **kwargs)
        outer, recording.op_mesh = recording.op_mesh, _checked(recording, mesh)
        try:
            result = fn(*_annotate_each(recording, args, mesh, in_specs), **kwargs)
            if out_specs is None:
                return result
            if isinstance(result, list | tuple):
                return getattr(type(result), "_make", type(result))(_annotate_each(recording, result, mesh, out_specs))
            return _annotate_each(recording, [result], mesh, out_specs)[0]
        finally:
            recording.op_mesh = outer

    return placed


def recompute(module: M) -> M:
    """Mark each call of `module` as a region whose activations are recomputed in backward, not kept."""
    if not isinstance(module, nn.Module):
        raise StrategyError(
            f"recompute got a {type(module).__name__}.\n  Pass a module, or use torch.utils.checkpoint."
        )
    setattr(module, RECOMPUTE_ATTRIBUTE, True)
    return module


def fetch(value: T, name: str) -> T:
    """Report `value`, from inside the step, as `engine.logs[name]`."""
    if (recording := current.get()) is not None:
        if not isinstance(value, torch.Tensor):
            raise recording.refusal(f"fetches a {type(value).__name__}", "Fetch a tensor.")
        if name in ("loss", "grad_norm", *recording.fetched):
            raise recording.refusal(f"fetches a second value named {name!r}", "Give it a name of its own.")
        # A copy, since the model may change the tensor in place afterwards.
        recording.fetched[name] = value.detach().clone()
    elif (in_island := fetching.get()) is not None:
        in_island[name] = value.detach().clone()
    return value


def per_sample(code: C) -> C:
    """Give your word that a module or a function treats each sample alone.

    It then runs eagerly, on a rank's own samples, whatever Python it holds. The first use checks the word, by running
    a batch whole and in parts.

    Example:
        >>> jitter = per_sample(lambda x: x * random.uniform(0.9, 1.1))
    """
    if isinstance(code, nn.Module):
        setattr(code, PER_SAMPLE_ATTRIBUTE, True)
        return code
    if not callable(code) or isinstance(code, type):
        raise StrategyError(f"per_sample got {code!r}.\n  Pass a module or a function, such as MyFunction.apply.")

    @functools.wraps(code)
    def marked(*args: Any, **kwargs: Any) -> Any:
        recording = current.get()
        if recording is None or recording.call_eagerly is None:
            return code(*args, **kwargs)
        return recording.call_eagerly(code, args, kwargs)

    return cast(C, marked)


def _checked(recording: Recording, mesh: ProcessMesh | None) -> ProcessMesh:
    if mesh is not None and not isinstance(mesh, ProcessMesh):
        raise CaptureError(f"{mesh!r} is not a mesh, {recording.origin()}.\n  Pass a ProcessMesh or None.")
    recording.mesh_was_read = True
    return mesh or recording.mesh


def _annotate(recording: Recording, x: T, mesh: ProcessMesh | None, spec: Spec, spread: bool) -> T:
    if not isinstance(x, torch.Tensor):
        raise recording.refusal(f"gives a layout to a {type(x).__name__}", "Only tensors have layouts.")
    mesh = _checked(recording, mesh)
    try:
        placements = resolve_spec(spec, mesh, tuple(map(example_size, x.shape)))
    except LayoutError as error:
        raise LayoutError(f"{error}\n  The annotation is {recording.origin()}.") from None
    return cast(T, recording.mark(Annotation(mesh, placements, spread), [x])[0])


def _annotate_each(
    recording: Recording, values: Sequence[Any], mesh: ProcessMesh | None, specs: Sequence[Spec | None] | None
) -> list[Any]:
    if specs is None:
        return list(values)
    if len(specs) != len(values):
        raise recording.refusal(f"gives shard_op {len(specs)} specs for {len(values)} values", "Give one each.")
    return [v if s is None else _annotate(recording, v, mesh, s, True) for v, s in zip(values, specs, strict=True)]

"""Watching the model run under `torch.export`, to keep what export alone would lose in silence."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.fx.traceback
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from meshpass._torch import (
    FakeTensor,
    checkpoint_regions,
    counted_momentum,
    intercepted_functions,
    intercepted_modules,
    is_in_function_forward,
    plain_sync_batch_norm,
    storage_id,
    version,
)
from meshpass.capture.branches import Branches
from meshpass.capture.experts.idle_turns import MOST_TURNS, positions_in
from meshpass.capture.failures import note_what_torch_says
from meshpass.capture.function_calls import call_function
from meshpass.capture.guards import Observer
from meshpass.capture.guards.numbers import Number
from meshpass.capture.guards.operands import call_with_numbers
from meshpass.capture.islands.examples import Examples
from meshpass.capture.islands.maker import IslandMaker, widened
from meshpass.capture.mask_counts import MaskCounts
from meshpass.capture.mended import MENDED, bincount, ctc_loss, masked_scatter
from meshpass.capture.placeholders import Placeholder, has_memory
from meshpass.capture.recording import Recording, Site
from meshpass.errors import CaptureError, MeshpassError
from meshpass.ir.attention import ATTENTION_BACKENDS, choosing, chosen_backends, with_math

SITE_KEY = "meshpass_site"

_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__", "__imod__"}
_TAKE_VALUES = {"item", "tolist", "numpy", "__float__", "__int__", "__index__", "__bool__", "__format__"}
_NEEDS_EAGER = {"register_hook": "hooks a tensor's gradient", "grad": "calls autograd.grad"}
_NEEDS_EAGER |= dict.fromkeys(("numpy", "__array__"), "takes a tensor's values")
_COMPARISONS: dict[str, Any] = {"equal": torch.eq, "allclose": torch.isclose}
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}


class Tracer(TorchFunctionMode):
    """Sees each torch call of the model: notes its site, and makes `no_grad` explicit as `detach`."""

    def __init__(
        self,
        recording: Recording,
        observer: Observer,
        stand_ins: Sequence[tuple[torch.Tensor, torch.Tensor]],
        aliased: Mapping[int, str],
        examples: Examples,
        islands: IslandMaker,
    ) -> None:
        super().__init__()
        self.recording, self._observer, self._aliased = recording, observer, aliased
        self._stand_ins = {id(real): fake for real, fake in stand_ins}
        self._originals = {id(fake): real for real, fake in stand_ins}
        self._examples, self._islands, self.branches = examples, islands, Branches(recording)
        self.texts, self._inside_call = observer.assumptions.writes.texts, False
        self._counts = MaskCounts()
        self._masks: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._detached: dict[int, torch.Tensor] = {}
        self._widened: dict[tuple[int, Any], torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._observer.paused():
            return self._trace(func, *_map_tensors((args, kwargs or {}), self.traced))

    def traced(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that stands for this one in the graph."""
        # A closure may hold a parameter itself, rather than reach it through its module.
        if (stand_in := self._stand_ins.get(id(tensor))) is not None:
            return stand_in
        if isinstance(tensor, Placeholder):
            raise CaptureError(tensor.why)
        if id(tensor) in self._aliased:
            raise CaptureError(
                f"{self._aliased[id(tensor)]} are different tensors that share memory.\n"
                "  Take the view in forward, or clone it."
            )
        if not isinstance(tensor, FakeTensor):
            reference, island = self._islands.leaked.get(id(tensor), (None, None))
            if island is not None and reference() is tensor:  # type: ignore[misc]
                raise self.recording.remember(widened(island, f"uses a tensor that {island} keeps rather than returns"))
            self._observer.touched.add(id(tensor))
            if torch.is_grad_enabled():
                self._observer.differentiable.add(id(tensor))
        return tensor

    def _trace(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")
            if attribute == "data" and name == "__set__":
                raise self.recording.uncapturable("assigns to .data")
            if attribute == "requires_grad" and name == "__get__" and id(args[0]) in self._originals:
                self._observer.assumptions.reads_flags = True  # A stand-in's says whether this task trains it.
                return self._originals[id(args[0])].requires_grad
            if attribute == "data":
                func, name = torch.Tensor.detach, "detach"
            elif attribute not in _VIEW_PROPERTIES:
                return func(*args, **kwargs)
        if name in ("__format__", "__repr__") and isinstance(args[0], FakeTensor):
            return self.texts.marker(args[0], partial(_shown, func, args[1:]))
        if name == "backward":
            raise self.recording.refusal("calls backward", "Return the loss; the Engine differentiates it.")
        if name in _NEEDS_EAGER and (name in ("grad", "register_hook") or isinstance(args[0], FakeTensor)):
            raise self.recording.uncapturable(_NEEDS_EAGER[name])
        if kwargs.get("generator") is not None:
            raise self.recording.uncapturable("draws from a generator of its own")
        if is_in_function_forward():
            raise self.recording.refusal(
                f"uses an autograd.Function, whose backward cannot be kept on torch {torch.__version__},",
                "Use a release of torch that Meshpass supports, or a torch.library.custom_op.",
            )
        recording, sites = self.recording, self.recording.sites
        scope = recording.scopes[-1] if recording.scopes else None
        tags, backends = self._tags(name, args, kwargs), chosen_backends()
        tags = tags if backends is None else {**tags, ATTENTION_BACKENDS: backends}
        sites.append(Site(recording.origin(name.strip("_")), tags, recording.op_mesh, scope))
        was_inside, self._inside_call = self._inside_call, True
        try:
            with torch.fx.traceback.annotate({SITE_KEY: len(sites) - 1}), choosing(with_math(backends)):
                results = self._call(func, name, args, kwargs)
            self._counts.note(name, args, results)
            if name == "nonzero" and isinstance(results, FakeTensor) and args[0].ndim == 1:
                self._masks[id(results)] = results, args[0].clone()
            self._examples.note(func, (args, kwargs), results)
            return results
        except MeshpassError:
            raise
        except Exception as error:
            note_what_torch_says(error, func, args, kwargs)
            raise
        finally:
            self._inside_call = was_inside

    def _tags(self, name: str, args: Any, kwargs: Any) -> dict[str, Any]:
        """`x.float()` on a float32 tensor leaves no op, so the module's later uses of `x` get `autocast.float32`."""
        tags = self.recording.tags
        scope = tags.get("module.calls", ())[-1:]
        tensors: list[torch.Tensor] = []
        _map_tensors(args, tensors.append)
        asks = name == "float" or (
            name in ("to", "type") and any(a is torch.float32 for a in (*args, *kwargs.values()))
        )
        if asks and tensors and tensors[0].dtype is torch.float32:
            self._widened[id(tensors[0]), scope] = tensors[0]
        return {**tags, "autocast.float32": True} if any((id(t), scope) in self._widened for t in tensors) else tags

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        in_place = name in _IN_PLACE or kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        if in_place and name not in ("requires_grad_", "detach_") and args and isinstance(args[0], FakeTensor):
            hidden = not torch.is_grad_enabled() and args[0].requires_grad
            if hidden or storage_id(args[0]) in self._detached:
                if any(
                    storage_id(fake) == storage_id(args[0]) and fake.requires_grad for fake in self._stand_ins.values()
                ):
                    raise self.recording.refusal("changes a parameter in place", "Change it between steps.")
                raise self.recording.uncapturable("changes a tensor in place where autograd cannot see it")
        if args and isinstance(args[0], FakeTensor):
            if name == "__bool__" and args[0].numel() == 1 and args[0].constant is None:
                return self.branches.ask(args[0])
            if name in _COMPARISONS:
                fits = name != "equal" or args[0].shape == args[1].shape
                return fits and self.branches.ask(_COMPARISONS[name](*args, **kwargs).all(), True)
        if args and has_memory(args[0]):
            if name in _TAKE_VALUES:
                self._observer.valued[id(args[0])] = f"in {name}"
            elif in_place and name not in ("requires_grad_", "detach_"):
                args = (self._carried(args[0]), *args[1:])
        if name == "detach":
            return self._detach(args[0])
        if not torch.is_grad_enabled():
            args, kwargs = _map_tensors((args, kwargs), lambda t: self._detach(t) if t.requires_grad else t)
        if name in ("masked_scatter", "masked_scatter_") and len(args) == 3:
            scattered = masked_scatter(self.branches.ask, *args)
            return args[0].copy_(scattered) if in_place else scattered
        if name == "bincount":
            func = partial(bincount, self.branches.ask)
        func = partial(ctc_loss, self.recording) if func is F.ctc_loss else MENDED.get(func, func)
        if any(type(leaf) is Number for leaf in _leaves((args, kwargs))):
            return call_with_numbers(func, args, kwargs, self._observer.assumptions.inputs)
        return func(*args, **kwargs)

    def _carried(self, outside: torch.Tensor) -> torch.Tensor:
        copy = self._stand_ins[id(outside)] = outside.clone()
        if not self._observer.carry(outside, copy):
            raise self.recording.refusal("changes a tensor outside the model in place", "Make it a buffer.")
        return copy

    def _detach(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad and isinstance(tensor, FakeTensor):
            self._detached[storage_id(tensor)] = tensor
        return tensor.detach()

    def rows_of(self, tensor: torch.Tensor) -> Iterator[torch.Tensor] | None:
        """What a loop over the tensor goes through, if it has the positions in a short mask."""
        _, mask = self._masks.get(id(tensor), (None, None))
        if mask is None or type(mask.shape[0]) is not int or mask.shape[0] > MOST_TURNS or version(tensor):
            return None
        return positions_in(mask, self.branches, self.recording)

    def is_in_model_code(self) -> bool:
        """False inside a torch call, whose own autograd functions are torch's business."""
        return not self._inside_call

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        """What runs inside is not the model's code under capture."""
        was_inside, self._inside_call = self._inside_call, True
        try:
            with self._observer.paused(), self._observer.without_shadows():
                yield
        finally:
            self._inside_call = was_inside

    def apply_function(self, function: Any, real_apply: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Keep an `autograd.Function` as one op, so that its own backward is the one that runs."""
        if function is CheckpointFunction:
            with self.recording.recompute_region():
                results = args[0](*args[2:])
            # Torch would view an argument that comes back as it is, with gradients off.
            return _map_tensors(results, lambda t: t.view_as(t) if any(t is arg for arg in args) else t)
        nested: list[torch.Tensor] = []
        _map_tensors([arg for arg in args if not isinstance(arg, torch.Tensor)], nested.append)
        if nested:
            raise self.recording.uncapturable(f"passes {function.__name__} a list of tensors")
        with self._observer.paused():
            given = [self.traced(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
            inputs = self._observer.assumptions.inputs
            return call_function(self.recording, function, real_apply, given, inputs, self.standing_aside)


def _shown(method: Callable[..., str], rest: Any, tensor: torch.Tensor) -> str:
    return method(tensor, *rest)


def _leaves(item: Any) -> Iterator[Any]:
    if type(item) in (list, tuple, dict):
        for entry in item.values() if isinstance(item, dict) else item:
            yield from _leaves(entry)
    else:
        yield item


def _map_tensors(item: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(item, torch.Tensor):
        return convert(item)
    if type(item) in (list, tuple):
        return type(item)(_map_tensors(entry, convert) for entry in item)
    if type(item) is dict:
        return {key: _map_tensors(entry, convert) for key, entry in item.items()}
    return item


@contextmanager
def tracing(tracer: Tracer, call_module: Callable[..., Any]) -> Iterator[None]:
    """Watch torch calls, module calls, autograd functions, checkpoints and autocast regions."""
    recording = tracer.recording
    open_scopes: list[ExitStack] = []

    iterate: Any = torch.Tensor.__iter__
    enter: Any = torch.autocast.__enter__
    leave: Any = torch.autocast.__exit__

    def enter_autocast(region: Any) -> Any:
        entered = enter(region)
        open_scopes.append(scope := ExitStack())
        scope.enter_context(recording.tagging("autocast.enabled", torch.is_autocast_enabled(region.device)))
        return entered

    def leave_autocast(region: Any, *exception: Any) -> Any:
        open_scopes.pop().close()
        return leave(region, *exception)

    with (
        intercepted_modules(call_module),
        tracer.branches.asking_numbers(tracer.texts, tracer.is_in_model_code),
        tracer.texts.noting_output(),
        patch.multiple(torch.autocast, __enter__=enter_autocast, __exit__=leave_autocast),
        patch.object(torch.Tensor, "__iter__", lambda tensor: tracer.rows_of(tensor) or iterate(tensor)),
        counted_momentum(),
        plain_sync_batch_norm(),
        checkpoint_regions(recording.recompute_region),
        intercepted_functions(tracer.apply_function, tracer.is_in_model_code),
        torch.fx.traceback.preserve_node_meta(),
        tracer,
    ):
        yield

"""Watching the model run under `torch.export`, to keep what export alone would lose in silence."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.fx.traceback
from torch import nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from meshpass._torch import (
    FakeTensor,
    checkpoint_regions,
    counted_momentum,
    intercepted_functions,
    is_in_function_forward,
    real_tensors,
    storage_id,
    tree_map,
    version,
)
from meshpass.capture.annotations import RECOMPUTE_ATTRIBUTE
from meshpass.capture.failures import note_what_torch_says
from meshpass.capture.guards import Observer
from meshpass.capture.guards.numbers import Number
from meshpass.capture.guards.operands import call_with_numbers
from meshpass.capture.mended import MENDED
from meshpass.capture.placeholders import Placeholder, has_memory
from meshpass.capture.recording import FunctionCall, Recording, Site
from meshpass.errors import CaptureError, MeshpassError
from meshpass.ops import Meta, laid_out_as, zeros_like

SITE_KEY = "meshpass_site"

_NEEDS_AUTOGRAD = {
    "register_hook": "To change a gradient, use a torch.autograd.Function; to look at a value, auto.fetch.",
    "backward": "Return the loss; the Engine differentiates it.",
    "grad": "Gradients of gradients are not supported.",
}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__", "__imod__"}
_TAKE_VALUES = {"item", "tolist", "numpy", "__float__", "__int__", "__index__", "__bool__", "__format__"}
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}


class Tracer(TorchFunctionMode):
    """Sees each torch call of the model: notes its site, and makes `no_grad` explicit as `detach`."""

    def __init__(
        self,
        recording: Recording,
        observer: Observer,
        stand_ins: Sequence[tuple[torch.Tensor, torch.Tensor]],
        aliased: Mapping[int, str],
    ) -> None:
        super().__init__()
        self.recording, self._observer, self._aliased = recording, observer, aliased
        self._stand_ins = {id(real): fake for real, fake in stand_ins}
        self._originals = {id(fake): real for real, fake in stand_ins}
        self._inside_call = False
        self._detached: dict[int, torch.Tensor] = {}
        self._widened: dict[tuple[int, Any], torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._observer.paused():
            return self._trace(func, *_map_tensors((args, kwargs or {}), self._traced))

    def _traced(self, tensor: torch.Tensor) -> torch.Tensor:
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
            self._observer.touched.add(id(tensor))
            if torch.is_grad_enabled():
                self._observer.differentiable.add(id(tensor))
        return tensor

    def _trace(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")
            if attribute == "data" and name == "__set__":
                raise self.recording.refusal("assigns to .data", "Use copy_ on a buffer instead.")
            if attribute == "requires_grad" and name == "__get__" and id(args[0]) in self._originals:
                self._observer.assumptions.reads_flags = True  # A stand-in's says whether this task trains it.
                return self._originals[id(args[0])].requires_grad
            if attribute == "data":
                func, name = torch.Tensor.detach, "detach"
            elif attribute not in _VIEW_PROPERTIES:
                return func(*args, **kwargs)
        if name in _NEEDS_AUTOGRAD:
            raise self.recording.refusal(f"calls {name}, which a compiled step would drop,", _NEEDS_AUTOGRAD[name])
        if is_in_function_forward():
            raise self.recording.refusal(
                f"uses an autograd.Function, whose backward cannot be kept on torch {torch.__version__},",
                "Use a release of torch that Meshpass supports, or a torch.library.custom_op.",
            )
        sites = self.recording.sites
        sites.append(
            Site(self.recording.origin(name.strip("_")), self._tags(name, args, kwargs), self.recording.op_mesh)
        )
        self._inside_call = True
        try:
            with torch.fx.traceback.annotate({SITE_KEY: len(sites) - 1}):
                return self._call(func, name, args, kwargs)
        except MeshpassError:
            raise
        except Exception as error:
            note_what_torch_says(error, func, args, kwargs)
            raise
        finally:
            self._inside_call = False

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
                raise self.recording.refusal(
                    "changes a tensor that needs a gradient in place, where autograd cannot see it,",
                    "Compute a new tensor, as in x + (changed - x).detach(), or change weights between steps.",
                )
        if args and has_memory(args[0]):
            if name in _TAKE_VALUES:
                self._observer.valued[id(args[0])] = f"in {name}"
            elif in_place and name not in ("requires_grad_", "detach_"):
                args = (self._carried(args[0]), *args[1:])
        if name == "detach":
            return self._detach(args[0])
        if not torch.is_grad_enabled():
            args, kwargs = _map_tensors((args, kwargs), lambda t: self._detach(t) if t.requires_grad else t)
        func = MENDED.get(func, func)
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

    def is_in_model_code(self) -> bool:
        """False inside a torch call, whose own autograd functions are torch's business."""
        return not self._inside_call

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
            raise self.recording.refusal(f"passes {function.__name__} a list of tensors", "Pass them one by one.")
        with self._observer.paused():
            return self._mark_function(function.__name__, real_apply, args)

    def _mark_function(self, name: str, real_apply: Callable[..., Any], args: Sequence[Any]) -> Any:
        tensors = [self._traced(arg) for arg in args if isinstance(arg, torch.Tensor)]
        metas, inputs = list(map(_meta_of, tensors)), self._observer.assumptions.inputs
        constants = [(isinstance(arg, torch.Tensor), None if isinstance(arg, torch.Tensor) else arg) for arg in args]

        def call(given: Sequence[torch.Tensor], is_example: bool = False) -> Any:
            def real(item: Any) -> Any:
                if type(item) is not Number:
                    return item
                return item.value if is_example else item.formula.at(inputs.values)

            # Its kernel may walk memory in order, so it gets the strides that plain PyTorch would give it.
            remaining = map(laid_out_as, given, metas)
            return real_apply(*(next(remaining) if is_tensor else tree_map(real, arg) for is_tensor, arg in constants))

        def run(given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            return [entry for entry in _as_tuple(call(given)) if isinstance(entry, torch.Tensor)]

        inputs.passed += [leaf.formula for leaf in _leaves(args) if type(leaf) is Number]
        example = self._example_results(name, partial(call, is_example=True), metas)
        shapes = tuple(_meta_of(t) for t in _as_tuple(example) if isinstance(t, torch.Tensor))
        made = iter(self.recording.mark(FunctionCall(name, run, shapes, self.recording.device), tensors))
        results = tuple(next(made) if isinstance(entry, torch.Tensor) else entry for entry in _as_tuple(example))
        return results if isinstance(example, tuple) else results[0]

    def _example_results(self, name: str, call: Callable[..., Any], metas: Sequence[Meta]) -> Any:
        self._inside_call = True
        try:
            with real_tensors():
                try:
                    examples = [zeros_like(meta, torch.device("meta")) for meta in metas]
                    results = call(examples)
                except Exception:  # It may need real data: numpy, or a kernel of its own.
                    examples = [zeros_like(meta, self.recording.device) for meta in metas]
                    results = call(examples)
                changed = any(version(example) for example in examples)
        finally:
            self._inside_call = False
        if changed:
            raise self.recording.refusal(f"calls {name}, which changes an argument in place,", "Return a new tensor.")
        return results


def decomposed(exported: ExportedProgram) -> ExportedProgram:
    """The functional form of an exported program, with every op's site.

    Export wraps autocast and grad-mode regions in subgraphs. Inlining calls those as plain functions,
    which drops the notes on their nodes; an interpreter passes them on.
    """
    for subgraph in exported.graph_module.modules():
        if subgraph is not exported.graph_module and isinstance(subgraph, torch.fx.GraphModule):
            vars(subgraph)["forward"] = torch.fx.Interpreter(subgraph).run
    functional: ExportedProgram = exported.run_decompositions({})
    return functional


def _meta_of(tensor: torch.Tensor) -> Meta:
    return Meta(tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride())), tensor.dtype)


def _leaves(item: Any) -> Iterator[Any]:
    if type(item) in (list, tuple, dict):
        for entry in item.values() if isinstance(item, dict) else item:
            yield from _leaves(entry)
    else:
        yield item


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _map_tensors(item: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(item, torch.Tensor):
        return convert(item)
    if type(item) in (list, tuple):
        return type(item)(_map_tensors(entry, convert) for entry in item)
    if type(item) is dict:
        return {key: _map_tensors(entry, convert) for key, entry in item.items()}
    return item


@contextmanager
def tracing(tracer: Tracer, paths: Mapping[nn.Module, str]) -> Iterator[None]:
    """Watch torch calls, module calls, autograd functions, checkpoints and autocast regions."""
    recording = tracer.recording
    open_scopes: list[ExitStack] = []

    def enter_module(module: nn.Module, _args: Any) -> None:
        open_scopes.append(scope := ExitStack())
        if module in paths:
            scope.enter_context(recording.module_call(paths[module], type(module)))
        if getattr(module, RECOMPUTE_ATTRIBUTE, False):
            scope.enter_context(recording.recompute_region())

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

    hooks = nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(enter_module),
        hooks.register_module_forward_hook(lambda *_: open_scopes.pop().close(), always_call=True),
        patch.multiple(torch.autocast, __enter__=enter_autocast, __exit__=leave_autocast),
        counted_momentum(),
        checkpoint_regions(recording.recompute_region),
        intercepted_functions(tracer.apply_function, tracer.is_in_model_code),
        torch.fx.traceback.preserve_node_meta(),
        tracer,
    ):
        yield

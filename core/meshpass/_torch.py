"""Every use of torch's private API, so that a new torch release breaks one file."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from itertools import chain, product
from operator import attrgetter, floordiv
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
import torch.utils.checkpoint
from torch import nn
from torch._functorch import config as functorch_config
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.optim.optimizer import _foreach_supported_types, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from torch.utils._sympy.functions import FloorDiv, IntTrueDiv, PythonMod
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "IntTrueDiv",
    "OpOverload",
    "PythonMod",
    "TorchDispatchMode",
    "TreeSpec",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

foreach_copy = torch._foreach_copy_
foreach_mul = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_add = torch._foreach_add_

CALL_OVERRIDE = "_compiled_call_impl"
"""The attribute of a module that is called in place of its hooks and `forward`, if it is set."""

MODULE_INTERNALS = (
    *("_modules", "_parameters", "_buffers", "_forward_pre_hooks", "_forward_hooks"),
    *("_backward_hooks", "_backward_pre_hooks"),
)
"""The attributes of a module that every call of it depends on."""
HOOK_OPTIONS = ("_forward_hooks_always_called", "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
"""These change only together with the hooks themselves."""

# The same function, but torch 2.11's asks for the remainder, so that each pooling ties a program to a size's parity.
vars(torch._meta_registrations)["div_rtn"] = floordiv


def schema(op: OpOverload) -> Any:
    """The op's declared signature."""
    return op._schema


def direct_call(op: OpOverload) -> Callable[..., Any]:
    """The function under an overload, which is about 1 us cheaper to call."""
    return op._op


def python_binding(name: str) -> Callable[..., Any] | None:
    """The generated C binding of an ATen op, which is cheaper still."""
    return getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None)


def onednn_linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` by oneDNN, on ordinary CPU tensors."""
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return result


def fused_adam(
    weights: list[torch.Tensor],
    gradients: list[torch.Tensor],
    moments: list[list[torch.Tensor]],
    counts: tuple[torch.Tensor, ...],
    group: dict[str, Any],
) -> None:
    """The kernel under `Adam(fused=True)`, with a parameter group's settings. The counts include this step."""
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    kernel(weights, gradients, *moments, counts, beta1=group["betas"][0], beta2=group["betas"][1], **settings)


def steps_unobserved(optimizer: torch.optim.Optimizer) -> bool:
    """Whether no hook or wrapper, other than a scheduler's, would notice a call of `step`."""
    hooks = [getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post")]
    hooks += [hook for hook in _global_optimizer_pre_hooks.values() if not hasattr(hook, "ignores_engines")]
    wrapper: Any = vars(optimizer).get("step")
    plain = wrapper is None or (
        hasattr(wrapper, "_wrapped_by_lr_sched") and wrapper.__wrapped__ is type(optimizer).step
    )
    return plain and not any((*hooks, _global_optimizer_post_hooks))


@contextmanager
def innermost_step_hooks(
    optimizer: torch.optim.Optimizer, before: Callable[[], None], after: Callable[[], None]
) -> Iterator[None]:
    """Call these two right around the update itself, inside all of the user's hooks and wrappers."""
    with (
        optimizer.register_step_pre_hook(lambda *_: before()),
        optimizer.register_step_post_hook(lambda *_: after()) as handle,
    ):
        optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
        yield


def allow_foreach(kind: type) -> None:
    """Let optimizers take their fast paths for parameters of this class."""
    _foreach_supported_types.append(kind)  # type: ignore[arg-type]


def note_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell a scheduler that an update has been made."""
    vars(optimizer)["_opt_called"] = True


def register_container(
    kind: type, take_apart: Callable[[Any], tuple[dict[str, Any], Any]], build: Callable[[dict[str, Any], Any], Any]
) -> None:
    """Have pytrees look into a class. `take_apart` gives its entries by name, and what else `build` needs."""

    def flatten(item: Any) -> tuple[list[Any], Any]:
        entries, rest = take_apart(item)
        return list(entries.values()), (tuple(entries), rest)

    def with_keys(item: Any) -> tuple[list[Any], Any]:
        values, context = flatten(item)
        return list(zip(map(_pytree.GetAttrKey, context[0]), values, strict=True)), context

    def unflatten(values: Any, context: Any) -> Any:
        return build(dict(zip(context[0], values, strict=True)), context[1])

    _pytree.register_pytree_node(kind, flatten, unflatten, flatten_with_keys_fn=with_keys)


def tree_flatten_with_names(tree: Any) -> tuple[list[str], list[Any], TreeSpec]:
    """How each leaf is reached, as in `[0].logits`, with the leaves and the structure."""
    pairs, structure = _pytree.tree_flatten_with_path(tree)
    return [_pytree.keystr(path) for path, _ in pairs], [leaf for _, leaf in pairs], structure


@contextmanager
def outside_checkpoints() -> Iterator[None]:
    """Set aside what `checkpoint` puts around its function: hooks on saved tensors, or a Function's forward."""
    autograd: Any = torch._C._autograd
    aside = []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
        aside.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        with torch.autograd.forward_ad._set_fwd_grad_enabled(True):
            yield
    finally:
        for hooks in reversed(aside):
            autograd._push_saved_tensors_default_hooks(*hooks)


def will_run(node: Any) -> bool:
    """Inside backward, whether autograd is going to run this node. Raises for a leaf's under `autograd.grad`."""
    return bool(torch._C._will_engine_execute_node(node))


def after_backward(callback: Callable[[], None]) -> None:
    """Inside backward, have this called at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def storage_id(tensor: torch.Tensor) -> int:
    """A number shared by exactly the live tensors that share memory, fake ones included."""
    return int(tensor.untyped_storage()._cdata)


def owns_memory(tensor: torch.Tensor) -> bool:
    """Whether no other tensor shares its memory."""
    storage = tensor.untyped_storage()  # This object is the other user.
    return bool(torch._C._storage_Use_Count(storage._cdata) <= 2)


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor over the same memory that does not keep it allocated."""
    held = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), tensor.device, held.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


_SDPA_SWITCHES = {
    "FLASH_ATTENTION": "flash",
    "EFFICIENT_ATTENTION": "mem_efficient",
    "MATH": "math",
    "CUDNN_ATTENTION": "cudnn",
    "OVERRIDEABLE": "overrideable",
}
_SDPA_NAMES = {int(getattr(torch._C._SDPBackend, name)): name for name in _SDPA_SWITCHES}


def sdpa_settings() -> tuple[list[str], tuple[str, ...]]:
    """The names of the attention back ends that are switched on, and of all in their order of priority."""
    allowed = [name for name, switch in _SDPA_SWITCHES.items() if getattr(torch._C, f"_get_{switch}_sdp_enabled")()]
    return allowed, tuple(_SDPA_NAMES[number] for number in torch._C._get_sdp_priority_order() if number in _SDPA_NAMES)


def set_sdpa_settings(allowed: Collection[str], order: Collection[str] | None) -> None:
    """Set what `sdpa_settings` reads. `sdpa_kernel` itself does not restore the places of those that are off."""
    for name, switch in _SDPA_SWITCHES.items():
        getattr(torch._C, f"_set_sdp_use_{switch}")(name in allowed)
    if order is not None:
        torch._C._set_sdp_priority_order([int(getattr(torch._C._SDPBackend, name)) for name in order])


def is_composite(op: OpOverload) -> bool:
    """Whether the op is defined by other ops, which a trace sees in its place."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


version: Callable[[torch.Tensor], int] = attrgetter("_version")
"""A counter that grows with each in-place change."""


def below_autograd() -> AbstractContextManager[Any]:
    """Skip the dispatcher's autograd and view bookkeeping."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


@contextmanager
def real_tensors() -> Iterator[None]:
    """Run on real tensors, unrecorded, in the middle of a trace."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def clear_fake_tensor_cache() -> None:
    """torch remembers the result of every op on every shape, for the whole process."""
    FakeTensorMode.cache.clear()


def keep_fake_device_guard() -> None:
    """Call this on a lasting thread before short-lived ones use fake tensors.

    On a CUDA build of torch 2.11 with no GPU, the first thread to do so owns a guard that all threads then use.
    """
    with FakeTensorMode():
        pass


def module_slots(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The dicts in which a module keeps its parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def global_forward_hooks() -> tuple[int, ...]:
    """The handle numbers of the hooks that run around every module's `forward`."""
    return (*nn.modules.module._global_forward_pre_hooks, *nn.modules.module._global_forward_hooks)


def counted_momentum() -> AbstractContextManager[Any]:
    """Have a batch norm with `momentum=None` keep its count of batches a tensor, where it would take `float` of it."""
    return patch.object(nn.modules.batchnorm, "float", lambda count: count.double(), create=True)


def plain_sync_batch_norm() -> AbstractContextManager[Any]:
    """Have a `SyncBatchNorm` call `batch_norm`, whose sums the compiler makes global itself."""
    return patch.object(nn.SyncBatchNorm, "forward", nn.modules.batchnorm._BatchNorm.forward)


def has_backward_hooks(modules: Collection[nn.Module], tensors: Collection[torch.Tensor]) -> bool:
    """Whether any of these has hooks that autograd would call."""
    return (
        any(map(attrgetter("_backward_hooks"), chain(modules, tensors)))
        or any(map(attrgetter("_backward_pre_hooks"), modules))
        or any(map(attrgetter("_post_accumulate_grad_hooks"), tensors))
    )


@contextmanager
def checkpoint_regions(region: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Make non-reentrant `torch.utils.checkpoint` run its function plainly, inside `region()`.

    Callers bind `checkpoint` itself at import, so the helper it looks up on each call is replaced.
    """

    def around_function(*_args: Any, **_kwargs: Any) -> Iterator[None]:
        with region():
            yield

    name = "_checkpoint_without_reentrant_generator"
    since_2_14 = f"{name}_impl"
    with patch.object(
        torch.utils.checkpoint, since_2_14 if since_2_14 in vars(torch.utils.checkpoint) else name, around_function
    ):
        yield


@contextmanager
def intercepted_functions(handler: Callable[..., Any], wanted: Callable[[], bool]) -> Iterator[None]:
    """While `wanted()`, have `handler(cls, real_apply, args)` give the results of each `autograd.Function.apply`.

    Callers often bind `MyFunction.apply` at import, and from torch 2.14 it is C code throughout. So what is
    replaced is the `forward` that it looks up on the class.
    """
    grad_was_enabled = True

    def look_up(cls: Any, name: str) -> Any:
        nonlocal grad_was_enabled
        if name in ("_backward_cls", "setup_context", "forward") and wanted():
            if name == "forward":
                return partial(forward, cls, grad_was_enabled)
            if name == "setup_context":  # Without one of its own, forward is always given a context.
                cls = torch.autograd.Function
            else:  # This is looked up before `apply` turns gradients off.
                grad_was_enabled = torch.is_grad_enabled()
        return type.__getattribute__(cls, name)

    def forward(cls: Any, grad_enabled: bool, _context: Any, *args: Any, **kwargs: Any) -> Any:
        with _grad_mode(grad_enabled):
            return handler(cls, partial(cls.apply, **kwargs), args)

    with _function_attributes(look_up):
        yield


def around_function_forwards(around: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[Any]:
    """Run the forward of each `autograd.Function` inside `around()`."""

    def inside(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with around():
            return forward(*args, **kwargs)

    def look_up(cls: Any, name: str) -> Any:
        found = type.__getattribute__(cls, name)
        return wraps(found)(partial(inside, found)) if name == "forward" else found

    return _function_attributes(look_up)


def _function_attributes(look_up: Callable[[Any, str], Any]) -> AbstractContextManager[Any]:
    """Have this thread read the attributes of `autograd.Function` classes through `look_up`."""
    thread = threading.get_ident()

    def read(cls: Any, name: str) -> Any:
        return look_up(cls, name) if threading.get_ident() == thread else type.__getattribute__(cls, name)

    return patch.object(torch.autograd.function.FunctionMeta, "__getattribute__", read)


@contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    """Undo what `Function.apply` does to the grad modes, as unseen by a trace as that was."""
    with torch._C.DisableTorchFunction():
        before = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        torch._C._set_grad_enabled(enabled)
        torch._C._set_fwd_grad_enabled(True)
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            torch._C._set_grad_enabled(before[0])
            torch._C._set_fwd_grad_enabled(before[1])


def is_in_function_forward() -> bool:
    """Whether an `autograd.Function` is running its forward, which alone turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def true_lstm_shapes() -> AbstractContextManager[Any]:
    """Under export, torch 2.11 gives an LSTM's final states one dim too many."""
    module: Any = torch._decomp.decompositions
    original = module.one_layer_lstm

    def mended(inputs: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        outputs, last = original(inputs, first, *args, **kwargs)
        return outputs, tuple(
            new.squeeze(0) if new.ndim > old.ndim else new for new, old in zip(last, first, strict=True)
        )

    return patch.object(module, "one_layer_lstm", mended)


def without_subclasses() -> AbstractContextManager[Any]:
    """Treat tensor subclasses as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def example_size(size: Any) -> int:
    """A size as it is in the capture under way, without making the capture depend on it."""
    is_known = isinstance(size, torch.SymInt) and size.node.hint is not None
    return int(size.node.hint) if is_known else int(size)


def expression(number: Any) -> Any:
    """The sympy expression of a symbolic number."""
    return number.node.expr


def shape_conditions(size: torch.SymInt) -> list[Any]:
    """All that a trace assumed about its symbolic sizes, of which this is one, as sympy conditions."""
    env: Any = size.node.shape_env
    assumed = [guard.expr for guard in env.guards]
    assumed += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
    for symbol, bounds in env.var_to_range.items():
        assumed += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
        assumed += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    return [env.replace(one) for one in assumed if not any(map(depends_on_data, one.free_symbols))]


def depends_on_data(symbol: Any) -> bool:
    """Whether a symbol of a trace stands for a number that only real tensors can give."""
    return bool(symbol.name.startswith(("u", "zuf")))


class _Printer(PythonPrinter):
    def _print_Float(self, number: Any) -> str:
        return repr(float(number))

    def _print_BooleanTrue(self, _: Any) -> str:
        return "True"

    def _print_BooleanFalse(self, _: Any) -> str:
        return "False"


def python_source(formula: Any) -> str:
    """A sympy formula, torch's own functions included, as a Python expression that may use `math`."""
    return str(_Printer().doprint(formula)).replace("torch.sym_float", "float").replace("torch._sym_sqrt", "math.sqrt")


def new_shape_env() -> Any:
    """What keeps a fake mode's symbols, and its assumptions about them."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(duck_shape=False, should_record_events=False)


def new_symbol(env: Any, name: str, hint: int) -> Any:
    """A sympy symbol that `env` takes for a size of at least 2."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    return env.create_symbol(hint, LocalSource(name), DimDynamic.DYNAMIC)


def symbolic_number(env: Any, formula: Any, hint: float) -> Any:
    """The `SymInt` or `SymFloat` of a formula over the symbols of `env`."""
    from torch.fx.experimental.sym_node import SymNode

    kind: Any = torch.SymInt if isinstance(hint, int) else torch.SymFloat
    return kind(SymNode(formula, env, type(hint), hint))


def assume(condition: Any) -> None:
    """Tell a trace that a condition on symbolic sizes holds."""
    torch._check(condition)


def is_profiling() -> bool:
    """Whether torch's profiler is recording this thread."""
    return torch._C._autograd._profiler_enabled()


def mixing_with_the_host(device: torch.device) -> AbstractContextManager[Any]:
    """Let fake tensors on the host meet those on `device`, where the result then lies."""
    scope: AbstractContextManager[Any] = functorch_config.patch(fake_tensor_prefer_device_type=device.type)
    return scope


def abort_process_groups() -> None:
    """End every communicator without waiting for what it has started."""
    torch.distributed.distributed_c10d._abort_process_group()


def store_in_memory() -> Any:
    """A key-value store for the threads of one process."""
    return torch._C._distributed_c10d.HashStore()


def coalesced_all_gather(group: Any, outputs: list[torch.Tensor], pieces: list[torch.Tensor]) -> Any:
    """Start several all-gathers as one, which NCCL runs in one kernel. The method was renamed in torch 2.13."""
    return (getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced)(
        outputs, pieces
    )


def coalesced_reduce_scatter(group: Any, pieces: list[torch.Tensor], terms: list[torch.Tensor], op: Any) -> Any:
    """The same for reduce-scatters."""
    options = torch._C._distributed_c10d.ReduceScatterOptions()
    options.reduceOp = op
    start = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
    return start(pieces, terms, options)


def prefixed_store(prefix: str, store: Any = None) -> Any:
    """A corner of a key-value store, by default of the one under the default process group."""
    base = torch.distributed.distributed_c10d._get_default_store() if store is None else store
    return torch._C._distributed_c10d.PrefixStore(prefix, base)


def called_module(frame: FrameType) -> nn.Module | None:
    """The module that a frame is the call of, hooks included."""
    return frame.f_locals["self"] if frame.f_code is _plain_module_call.__code__ else None


@contextmanager
def without_fx_extras() -> Iterator[None]:
    """Export would give each node a stack trace and each passing graph its Python source. Capture reads neither."""
    from torch.fx._lazy_graph_module import _use_lazy_graph_module

    before = getattr(torch.fx.config, "do_not_emit_stack_traces", False)
    torch.fx.config.do_not_emit_stack_traces = True
    try:
        with _use_lazy_graph_module(True):
            yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = before


def modules_called_unprinted() -> AbstractContextManager[Any]:
    """For a module outside the exported one, torch 2.11 logs its `str`, which reads numbers that forward does not."""
    from torch.fx.experimental.proxy_tensor import _ModuleStackTracer

    original = _ModuleStackTracer.call_module

    def call_module(tracer: Any, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        try:
            tracer.path_of_module(module)
        except NameError:
            pass
        else:
            return original(tracer, module, forward, args, kwargs)
        return forward(*args, **kwargs)

    return patch.object(_ModuleStackTracer, "call_module", call_module)


def symbol_hints(size: torch.SymInt) -> dict[Any, Any]:
    """The symbols of the trace that a size belongs to, each with its value in the example."""
    env: Any = size.node.shape_env
    return dict(env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val)


def grouped_mm(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """One product for each group of rows, or of the contracted dim."""
    return torch._grouped_mm(left, right, ends)


def is_from_data(number: Any) -> bool:
    """Whether it is a symbolic number that only real tensors could give."""
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbolic and any(map(depends_on_data, getattr(expression(number), "free_symbols", ())))


@contextmanager
def asked_numbers(
    ask: Callable[[Any, bool | None], bool], as_text: Callable[[Any, str], str], wanted: Callable[[], bool]
) -> Iterator[None]:
    """While `wanted()`, have `ask(condition, guess)` decide conditions on data, and `as_text` format such numbers."""
    as_bool: Any = torch.SymBool.__bool__
    check: Any = torch._check_with

    def decide(condition: Any) -> bool:
        if not wanted() or not is_from_data(condition):
            return bool(as_bool(condition))
        formula = expression(condition)
        # A count is seldom zero.
        is_of_count = formula.is_Relational and formula.lhs.is_integer and formula.rhs == 0
        return ask(condition, bool(formula.func(1, 0)) if is_of_count else None)

    def checked(kind: Any, condition: Any, *args: Any, **kwargs: Any) -> Any:
        caller: Any = sys._getframe(1)
        while caller.f_code.co_name.startswith("_check") and caller.f_globals is vars(torch):
            caller = caller.f_back
        is_asked = wanted() and is_from_data(condition) and caller.f_globals is not vars(torch)
        return check(kind, ask(condition, True) if is_asked else condition, *args, **kwargs)

    def formatted(number: Any, spec: str = "") -> str:
        return as_text(number, spec) if wanted() and is_from_data(number) else format(repr(number), spec)

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.SymBool, "__bool__", decide))
        stack.enter_context(patch.object(torch, "_check_with", checked))
        for kind, name in product((torch.SymInt, torch.SymFloat), ("__format__", "__str__")):
            stack.enter_context(patch.object(kind, name, formatted))
        yield


def intercepted_modules(handler: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Have `handler(module, call, args, kwargs)` make this thread's calls of modules, hooks included."""
    thread = threading.get_ident()

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return _plain_module_call(module, *args, **kwargs)
        return handler(module, partial(_plain_module_call, module), args, kwargs)

    return patch.object(nn.Module, "_call_impl", call)


_plain_module_call: Any = nn.Module._call_impl


@contextmanager
def outside_export() -> Iterator[None]:
    """Run code as plain PyTorch would, in the middle of an export. Torch function modes of its own still work."""
    overrides: Any = torch.overrides

    with ExitStack() as stack:
        for _ in overrides._get_current_function_mode_stack():
            stack.enter_context(overrides._pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(patch.multiple(torch.compiler, _is_compiling_flag=False, _is_exporting_flag=False))
        yield


def tensor_hooks(tensor: torch.Tensor) -> list[Callable[[torch.Tensor], torch.Tensor | None]]:
    """What `register_hook` has been given."""
    with without_subclasses():
        return list((tensor._backward_hooks or {}).values())


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    """Whether it has a hook that would run once `.grad` is filled."""
    with without_subclasses():
        return bool(tensor._post_accumulate_grad_hooks)


def counts_taken_for_several() -> AbstractContextManager[Any]:
    """Where torch asks whether a size that depends on data is 0 or 1, to work out a shape, have it hear "no".

    The op itself later runs on real tensors, and asks again.
    """
    from torch.fx.experimental.sym_node import SymNode
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    exact = SymNode.guard_bool

    def guard_bool(node: Any, file: str, line: int) -> bool:
        try:
            return bool(exact(node, file, line))
        except GuardOnDataDependentSymNode:
            counts = list(filter(depends_on_data, node.expr.free_symbols))
            if len(counts) == len(node.expr.free_symbols) == 1 and counts[0] in node.shape_env.size_like:
                answers = {bool(node.expr.subs(counts[0], size)) for size in (2, 3, 64, 10**9 + 7)}
                if len(answers) == 1:
                    return answers.pop()
            raise

    return patch.object(SymNode, "guard_bool", guard_bool)


@contextmanager
def quiet_fakes() -> Iterator[None]:
    """A fake mode logs each error before it raises it."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@contextmanager
def size_arithmetic_remembered() -> Iterator[None]:
    """Each fake tensor works out its strides and storage anew, with the same few formulas in every layer."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.fx.experimental.sym_node import SymNode

    def remembering(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        known: dict[tuple[Any, ...], dict[str, Any]] = {}

        def remembered(left: Any, right: Any) -> Any:
            # A size without a hint depends on data, and under the proxy mode the operation has to be recorded.
            if not (type(left.hint) is type(right.hint) is int) or get_proxy_mode():
                return operation(left, right)
            if (key := (left.shape_env, left._expr, right._expr)) not in known:
                known[key] = vars(operation(left, right)).copy()
            result = object.__new__(SymNode)  # The tracer tells sizes apart by identity.
            vars(result).update(known[key])
            return result

        return remembered

    names = ("_add", "_sub", "_mul", "_eq", "_ne", "_lt", "_le", "_gt", "_ge", "_sym_max")
    patched: dict[str, Any] = {name: remembering(getattr(SymNode, name)) for name in names}
    with patch.multiple(SymNode, **patched):
        yield

"""Every use of torch's private API. Inductor takes seconds to import, so that waits until it is needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch

GraphFunction = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


@cache
def default_options() -> dict[str, Any]:
    """Inductor's settings by name."""
    from torch._inductor import config

    return dict(config.get_config_copy())


def missing_cpp_compiler(options: Mapping[str, Any]) -> str | None:
    """The C++ compilers that Inductor looks for, if none of them runs."""
    from torch._inductor import config, cpp_builder, exc

    with config.patch(dict(options)):
        try:
            cpp_builder.get_cpp_compiler()
        except exc.InvalidCxxCompiler:
            wanted: Any = config.cpp.cxx
            return wanted if isinstance(wanted, str) else ", ".join(filter(None, wanted))
    return None


def compile_graph(
    graph: torch.fx.GraphModule, examples: list[torch.Tensor], options: Mapping[str, Any]
) -> GraphFunction:
    """Inductor's own function for a graph, without the wrappers that autograd and aliased arguments would need."""
    from torch._functorch import config as autograd_config
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    made = []

    def compile_and_keep(*args: Any, **kwargs: Any) -> Any:
        made.append(compile_fx_inner(*args, **kwargs))
        return made[-1]

    # Inductor's cache works only with a shape environment. The cache above it would skip `compile_and_keep`.
    if examples and isinstance(examples[-1], torch.SymInt):
        mode = detect_fake_mode(examples) or FakeTensorMode(shape_env=examples[-1].node.shape_env)
    else:
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
        examples = [mode.from_tensor(one) for one in examples]
    with tracing(TracingContext(mode)), autograd_config.patch(enable_autograd_cache=False):
        compile_fx(graph, examples, compile_and_keep, dict(options))
    (compiled,) = made
    return _checking_strides_once(getattr(compiled, "current_callable", compiled))


def _checking_strides_once(function: GraphFunction) -> GraphFunction:
    """Inductor's code asserts the strides of each tensor that it is handed. Here they are the same in every call."""
    names = getattr(function, "__globals__", {})
    if not isinstance(function, MethodType) or "assert_size_stride" not in names:
        return function
    # Any builtin that takes all arguments and does nothing with them is cheaper to call than a lambda.
    twin = FunctionType(function.__code__, {**names, "assert_size_stride": "".format})
    unchecked = MethodType(twin, function.__self__)
    current: GraphFunction = function

    def run(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        nonlocal current
        results, current = current(inputs), unchecked
        return results

    return run

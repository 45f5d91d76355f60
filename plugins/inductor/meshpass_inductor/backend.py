"""What Inductor is given, and how it is set."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from meshpass.plugin import CodeBackend, StrategyError
from meshpass_inductor import _torch
from meshpass_inductor.losses import rewrite_losses

_INDEXED_SUMS = frozenset(
    """
    embedding_dense_backward index_add index_add_ index_put index_put_ _index_put_impl_ scatter_add scatter_add_
    scatter_reduce scatter_reduce_
    """.split()
)
"""Inductor would add these up with atomics, in no fixed order, and replicas would drift apart."""

_LOOKUPS = frozenset({"embedding", "index_select", "gather", "nll_loss2d_forward"})
"""Inductor may count a negative index from the end, where torch raises an error."""

_DAMAGED_LIBRARY = re.compile(r"(\S+\.so): (?:file too short|invalid ELF header)")

_OPTIONS = {
    # Without this, a fused kernel skips the roundings that the model or `amp` asks for.
    "emulate_precision_casts": True,
    "triton.cudagraphs": False,
    "freezing": False,
}

TUNING_OPTIONS = (
    *("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning"),
    *("benchmark_fusion", "benchmark_combo_kernel"),
)
"""Ranks that time kernels may choose different ones, so `deterministic` forbids it unless one of these asks for it."""

_CPU_OPTIONS = {
    # The patterns take seconds to set up, and are for GPUs or for frozen weights.
    "pattern_matcher": False,
}


class Inductor(CodeBackend):
    """Inductor keeps what it compiles on disk, in the folder that `torch.compile` uses."""

    symbolic_sizes = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)

    def takes(self, kernel: Any) -> bool:
        return kernel.overloadpacket.__name__ not in _INDEXED_SUMS | _LOOKUPS

    def compile(self, graph: torch.fx.GraphModule, examples: list[torch.Tensor]) -> _torch.GraphFunction:
        on_cpu = all(example.device.type == "cpu" for example in examples if isinstance(example, torch.Tensor))
        # The defaults have what variables such as TORCHINDUCTOR_MAX_AUTOTUNE say.
        tunes = any(self._options.get(name, _torch.default_options().get(name)) for name in TUNING_OPTIONS)
        options = _OPTIONS | {"deterministic": not tunes} | (_CPU_OPTIONS if on_cpu else {}) | self._options
        if on_cpu and (missing := _torch.missing_cpp_compiler(options)):
            raise StrategyError(
                f"inductor is on, but this host has no working C++ compiler; tried {missing}.\n"
                "  Install g++, or name a compiler in the variable CXX, or remove the section inductor."
            )
        try:
            return _torch.compile_graph(rewrite_losses(graph), examples, options)
        except Exception as error:
            if damaged := _DAMAGED_LIBRARY.search(str(error)):
                raise StrategyError(
                    f"{damaged[1]} in Inductor's cache is damaged, as when a compile is killed.\n"
                    "  Delete it or the whole cache, and start again."
                ) from error
            raise

"""The hook between lowering and code generation: passes over a rank's kernel calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch

from meshpass.codegen.calls import Call, Text, Var
from meshpass.errors import CompileError, PluginError
from meshpass.hooks import Context, Pass, Strategy, order_passes
from meshpass.hooks.registry import blame


@dataclass
class KernelProgram:
    """The calls that a rank's program has been lowered to, set-up first. `print` lists them with their types."""

    calls: list[Call]
    device: torch.device

    def __str__(self) -> str:
        names: dict[Var, str] = {}

        def shown(item: Any) -> str:
            if isinstance(item, Var):
                return names.setdefault(item, f"%{len(names)}{'.' * bool(item.hint)}{item.hint}")
            if isinstance(item, list):
                return f"[{', '.join(map(shown, item))}]"
            if isinstance(item, torch.Tensor):
                return f"tensor{list(item.shape)}"
            return item.source if isinstance(item, Text) else getattr(item, "__name__", None) or repr(item)

        def typed(var: Var) -> str:
            return shown(var) + (f": {str(var.meta.dtype)[6:]}{list(var.meta.shape)}" if var.meta else "")

        lines, job = [], None
        for call in self.calls:
            if job != (job := f"job {call.op.job}:" if call.op else "set-up:"):
                lines.append(job)
            args = [*map(shown, call.args), *(f"{name}={shown(arg)}" for name, arg in call.kwargs.items())]
            made = ", ".join(map(typed, call.made))
            lines.append(f"  {made}{' = ' * bool(made)}{call.kernel or call.name or 'list'}({', '.join(args)})")
        return "\n".join(lines)


class KernelPass(Pass, ABC):
    """Rewrites a rank's kernel calls, for example to put a faster kernel in the place of one of torch's.

    With `when = "simplified"` the calls are still free of in-place forms, and the core optimises what the pass
    adds. With `when = "final"` nothing changes them afterwards, unless a code back end gathers them into graphs.
    """

    when: ClassVar[Literal["simplified", "final"]] = "final"

    @abstractmethod
    def apply(self, program: KernelProgram, context: Context) -> None:
        """Change `program.calls`. A new call takes the `op` of the one that it stands for."""


def kernel_passes_of(strategy: Strategy) -> list[tuple[str, KernelPass]]:
    """The kernel passes that are on, in order, each with its plugin's name."""
    offered = strategy.collect("meshpass_kernel_passes")
    for plugin, one in offered:
        if not isinstance(one, KernelPass):
            raise PluginError(f"The plugin {plugin!r} returns {one!r} from meshpass_kernel_passes, not a KernelPass.")
    return order_passes(offered, ("simplified", "final"))


def run_kernel_passes(calls: list[Call], device: torch.device, context: Context | None, when: str) -> list[Call]:
    """The calls after the passes that declare `when`."""
    if context is None:
        return calls
    program = KernelProgram(calls, device)
    for plugin, one in kernel_passes_of(context.strategy):
        if one.when == when:
            with blame(plugin, f"running the kernel pass {one.name!r}"):
                inputs = {var for call in program.calls for var in call.read if var.call is None}
                one.apply(program, context)
                _require_definitions(program, inputs)
    return program.calls


def _require_definitions(program: KernelProgram, defined: set[Var]) -> None:
    defined.update(var for call in program.calls if call.op is None for var in call.made)
    for call in program.calls:
        if not defined.issuperset(call.read):
            raise CompileError(f"it has {call.name} read a variable that no earlier call assigns, for {call.op}.")
        defined.update(call.made)

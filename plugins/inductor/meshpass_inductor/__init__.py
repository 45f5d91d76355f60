"""The compute between collectives, compiled by Inductor, the compiler under `torch.compile`."""

from typing import Any

from pydantic import Field, field_validator

from meshpass.plugin import CodeBackend, Section, Strategy, hookimpl, suggest
from meshpass_inductor import _torch
from meshpass_inductor.backend import TUNING_OPTIONS, Inductor

__all__: list[str] = []


class InductorSection(Section):
    """Compiles the compute between collectives with Inductor. It needs a C++ compiler, or Triton on a GPU."""

    name = "inductor"

    options: dict[str, Any] = Field(default_factory=dict)
    """Inductor's settings, as `torch.compile(options=...)` takes them, such as `{max_autotune: true}`."""

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = {name.replace("-", "_"): setting for name, setting in options.items()}
        for name, setting in options.items():
            defaults = _torch.default_options()
            if name not in defaults:
                raise ValueError(f"Inductor has no option {name!r}. {suggest(name, defaults)}")
            if isinstance(defaults[name], bool) and not isinstance(setting, bool):
                raise ValueError(f"Set {name} to true or false")
            if name in ("triton.cudagraphs", "freezing") and setting:
                raise ValueError(f"Leave {name} off: it is for a whole model, and each graph here is part of a step")
        if options.get("deterministic") and (tuning := next(filter(options.get, TUNING_OPTIONS), None)):
            raise ValueError(
                f"{tuning} chooses kernels by timing them, which deterministic forbids. Drop one of the two"
            )
        return options


@hookimpl
def meshpass_sections() -> list[type[Section]]:
    return [InductorSection]


@hookimpl
def meshpass_code_backends(strategy: Strategy) -> list[CodeBackend]:
    return [Inductor(strategy.inductor.options)]

"""Parameters that need a gradient but are not in the Engine's optimizer, and so get none."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from meshpass.errors import MeshpassError


class LeftOut:
    """Makes any other optimizer raise, where it would step such a parameter and so do nothing in silence."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._is_hooked = False

    def note(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """These are the ones that the running program reads."""
        names = self._names
        names.clear()
        names.update({id(parameter): name for name, parameter in parameters.items()})
        if self._is_hooked or not names:
            return

        def refuse(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if not vars(optimizer).get("is_stepped_by_engine"):
                for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                    if id(parameter) in names and parameter.requires_grad and parameter.grad is None:
                        raise MeshpassError(
                            f"{names[id(parameter)]} is not in the Engine's optimizer, so engine.step gave it no "
                            f"gradient, and this {type(optimizer).__name__} cannot move it.\n"
                            "  Make it a parameter of the model or the loss, in a group of the Engine's optimizer."
                        )

        vars(refuse)["ignores_engines"] = self._is_hooked = True
        weakref.finalize(self, register_optimizer_step_pre_hook(refuse).remove)

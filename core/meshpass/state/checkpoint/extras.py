"""What a model or an optimizer keeps beside the tensors that the store has."""

from __future__ import annotations

import json
import sys
from typing import Any

import torch
from torch import nn

from meshpass._torch import storage_id
from meshpass.capture import CapturedModule
from meshpass.state.optimizer import LocalOptimizer

EXTRA_STATE = "_extra_state"
"""How torch ends the state-dict key of what `get_extra_state` returns."""


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that have a `get_extra_state`, by its key in the state dict."""
    return {
        f"{path}.{EXTRA_STATE}".lstrip("."): module
        for path, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def has_own_state_dict(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the class may keep more than its groups and each parameter's state."""
    return type(optimizer).state_dict is not torch.optim.Optimizer.state_dict


def own_state_dict(local: LocalOptimizer) -> Any:
    """The optimizer's own state dict, without the state of each parameter, which is stored in shards."""
    with local.without_state():
        return local.optimizer.state_dict()


def adapter_of(subject: CapturedModule) -> dict[str, Any] | None:
    """For a peft model, its adapter's configuration, and the state-dict key behind each key of an adapter file."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(subject.model, peft.PeftModel):
        return None
    model: Any = subject.model
    config = model.peft_config[model.active_adapter]
    text = json.dumps(config.to_dict() | {"inference_mode": True}, indent=2, sort_keys=True, default=_as_json)
    if config.is_prompt_learning:  # Its file has what the prompt's encoder computes.
        return {"config_json": text, "keys": None}
    with subject.holding(subject.hollow()):
        state = subject.state_as_held()
        chosen = peft.get_peft_model_state_dict(model, state, model.active_adapter, save_embedding_layers=False)
    keys = {storage_id(tensor): key for key, tensor in state.items() if isinstance(tensor, torch.Tensor)}
    found = {key: keys.get(storage_id(tensor)) for key, tensor in chosen.items()}
    return {"config_json": text, "keys": None if None in found.values() else found}


def _as_json(item: Any) -> Any:
    return sorted(item) if isinstance(item, set) else str(item)

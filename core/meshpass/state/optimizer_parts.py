"""What a user finds in an optimizer: the ones that it wraps, sealed shards, and state that follows from either key."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import optim

from meshpass.capture.placeholders import PlaceholderParameter, placeholder, seal
from meshpass.errors import MeshpassError
from meshpass.state.several import members_of


def parts_of(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    """The optimizer and those that it wraps, in attributes or in lists or dicts of them, outermost first."""
    found = [optimizer]
    for part in found:
        for key, held in vars(part).items():
            if key not in ("state", "param_groups"):
                inside = (
                    held.values() if isinstance(held, Mapping) else held if isinstance(held, list | tuple) else [held]
                )
                found += [one for one in inside if isinstance(one, optim.Optimizer) and one not in found]
    return found


def copy_optimizer(optimizer: optim.Optimizer, memo: dict[int, Any]) -> optim.Optimizer:
    """A deep copy with all of its attributes, which torch's own leaves out. `memo` gives replacements by id.

    A scheduler's wrapper around `step` and an Engine's hooks are left behind, since they belong to the original.
    """
    for member in (member for member in members_of(optimizer) if member is not optimizer):
        copy_optimizer(member, memo)
    for key, hooks in vars(optimizer).items():
        if key.endswith("state_dict_pre_hooks") or key.endswith("state_dict_post_hooks"):
            users = OrderedDict((number, hook) for number, hook in hooks.items() if not _is_an_engines(hook))
            memo.setdefault(id(hooks), users)
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    vars(twin).update(deepcopy({key: held for key, held in vars(optimizer).items() if key != "step"}, memo))
    return twin


def _is_an_engines(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("meshpass.")


class _Shard(PlaceholderParameter):
    """Its gradient and `requires_grad` are the parameter's: freezing and `zero_grad` work, a step by hand raises."""

    original: torch.Tensor

    @property
    def grad(self) -> torch.Tensor | None:
        return None if self.original.grad is None else placeholder(self.shape, self.dtype, self.device, self.why)

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            raise MeshpassError(self.why)
        self.original.grad = None

    @property
    def requires_grad(self) -> bool:
        return self.original.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.original.requires_grad = wanted

    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        self.original.requires_grad_(requires_grad)
        return self


def seal_shard(shard: torch.Tensor, original: torch.Tensor, name: str) -> torch.Tensor:
    """Make the shard that the optimizer updates raise on any other use."""
    vars(shard)["original"] = original
    why = (
        f"The optimizer holds only this rank's shard of {name}, which engine.step updates.\n"
        "  Use the model's own parameter inside `with engine.gathered():`; `optimizer=True` puts it in its group."
    )
    return seal(shard, why, _Shard)


class AliasedState(defaultdict[torch.Tensor, Any]):
    """An optimizer's `state`. Its keys are the model's parameters, and `originals` has them by the ids of stand-ins."""

    def __init__(self, originals: Mapping[int, torch.Tensor], entries: Mapping[torch.Tensor, Any]) -> None:
        super().__init__(dict)
        self._originals = originals
        for key, entry in entries.items():
            self[key] = entry

    def __getitem__(self, key: torch.Tensor) -> Any:
        return super().__getitem__(self._originals.get(id(key), key))

    def __setitem__(self, key: torch.Tensor, entry: Any) -> None:
        super().__setitem__(self._originals.get(id(key), key), entry)

    def __delitem__(self, key: torch.Tensor) -> None:
        super().__delitem__(self._originals.get(id(key), key))

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._originals.get(id(key), key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._originals.get(id(key), key), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(self._originals.get(id(key), key), *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(self._originals.get(id(key), key), default)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> defaultdict[torch.Tensor, Any]:  # type: ignore[override]
        return defaultdict(dict, self)

    __copy__ = copy  # type: ignore[assignment]

"""The values of a meta tensor, from the model's own initialisers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from meshpass._torch import module_slots, version
from meshpass.capture import CapturedModule
from meshpass.errors import MeshpassError
from meshpass.layout import Box
from meshpass.state.seeding import seeded
from meshpass.state.sources import InMemory, Source


class Initialised(Source):
    """Runs the initialisers of the modules above one tensor, while every other tensor is a meta one.

    So only that tensor takes memory, and its values depend on the seed and its name alone.
    """

    is_made_whole = True

    def __init__(self, subject: CapturedModule, name: str, seed: int, hollow: dict[str, torch.Tensor]) -> None:
        self._subject, self._name, self._seed, self._hollow = subject, name, seed, hollow
        self.shape, self.dtype = tuple(hollow[name].shape), hollow[name].dtype

    def read(self, box: Box) -> torch.Tensor:
        return self.opened().read(box)

    def opened(self) -> Source:
        entry = self._subject.tensors[self._name]
        # A value that no initialiser gives shows which elements were left out.
        unset = torch.nan if self.dtype.is_floating_point or self.dtype.is_complex else 0
        tensor = torch.full(self.shape, unset, dtype=self.dtype, device="cpu")
        tensor = nn.Parameter(tensor, requires_grad=False) if entry.is_parameter else tensor
        with (
            self._subject.holding({**self._hollow, self._name: tensor}),
            _attributes_restored(self._subject),
            seeded(self._seed, self._name),
            torch.no_grad(),
        ):
            stamp = version(tensor)
            self._initialise()
            result = entry.tensor.detach()
            touched = entry.tensor is not tensor or version(tensor) != stamp or unset != 0
        if not touched or result.is_meta or result.shape != self.shape or result.isnan().any():
            raise MeshpassError(
                f"{self._name} is on the meta device, and no initialiser gives it values.\n"
                "  Set it in its module's reset_parameters(), build it on a real device, or pass it in `weights`."
            )
        return InMemory(result.to(self.dtype))

    def _initialise(self) -> None:
        """Innermost module first, as construction goes; then the conventions by which a model overrides those."""
        subject, aliases = self._subject, self._subject.tensors[self._name].aliases
        paths = {module: path for module, path in subject.modules.items() if _is_above(path, aliases[0])}
        chain = sorted(paths, key=lambda module: -len(paths[module]))
        for module in chain:
            for method in ("reset_parameters", "_reset_parameters"):
                getattr(module, method, lambda: None)()
        # An adapter's layers belong to the adapter, not to the model around it.
        if adapter := next((module for module in chain if hasattr(module, "reset_lora_parameters")), None):
            for name in set(aliases[0].split(".")) & set(adapter.lora_A):  # type: ignore[arg-type]
                adapter.reset_lora_parameters(name, True)  # type: ignore[operator]
                return
        for position, module in enumerate(chain):
            owner = next((above for above in chain[position:] if "_init_weights" in dir(type(above))), None)
            if owner is not None:
                owner._init_weights(module)  # type: ignore[operator]
            elif "init_weights" in dir(type(module)) and not any("_init_weights" in dir(type(m)) for m in chain):
                module.init_weights()  # type: ignore[operator]


@contextmanager
def _attributes_restored(subject: CapturedModule) -> Iterator[None]:
    """Initialisers run once for each tensor, so whatever else they assign is undone."""
    holders = [holder for module in subject.modules for holder in (vars(module), *module_slots(module))]
    saved = [holder.copy() for holder in holders]
    try:
        yield
    finally:
        for holder, contents in zip(holders, saved, strict=True):
            holder.clear()
            holder.update(contents)


def _is_above(path: str, name: str) -> bool:
    return name.startswith(f"{path}.") if path else not name.startswith("(loss)")

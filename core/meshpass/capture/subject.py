"""The user's model and loss: their tensors by name, and how to call them on a batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from operator import getitem
from typing import Any, Literal

import torch
from torch import nn

from meshpass._torch import TreeSpec, has_backward_hooks, module_slots, tree_flatten, tree_unflatten
from meshpass.capture.python_state import PythonState, entries
from meshpass.errors import BatchError, CaptureError

Task = Literal["train", "evaluate", "measure", "predict"]
"""What a program is for. The first three give the loss; the last two give the model's output."""

Place = tuple[dict[str, Any], str]


@dataclass(eq=False)
class ModelTensor:
    """A parameter, buffer or plain tensor attribute, with each place that refers to it."""

    name: str
    is_parameter: bool
    places: list[Place] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)

    @property
    def tensor(self) -> torch.Tensor:
        """What the model holds now."""
        holder, key = self.places[0]
        held: torch.Tensor = holder[key]
        return held

    def put(self, tensor: torch.Tensor) -> None:
        """Make every place refer to `tensor`."""
        for holder, key in self.places:
            holder[key] = tensor


@dataclass(frozen=True)
class OutputForm:
    """The structure of the model's output. Its tensors are the program's outputs `(output 0)`, `(output 1)`..."""

    structure: TreeSpec
    names: tuple[str | None, ...]

    @classmethod
    def of(cls, output: Any) -> tuple[OutputForm, dict[str, torch.Tensor]]:
        """The form and the named tensors. What is not a tensor, such as a cache, becomes None."""
        leaves, structure = tree_flatten(output)
        names = tuple(f"(output {i})" if isinstance(leaf, torch.Tensor) else None for i, leaf in enumerate(leaves))
        if not any(names):
            raise CaptureError(f"The model returns a {type(output).__name__}.\n  Return tensors, in tuples or dicts.")
        return cls(structure, names), {name: leaf for name, leaf in zip(names, leaves, strict=True) if name}

    def rebuild(self, tensors: Mapping[str, Any]) -> Any:
        """The output, around these tensors."""
        return tree_unflatten([name and tensors[name] for name in self.names], self.structure)


class Subject:
    """What is being trained. Tied tensors are merged by identity, under their first name."""

    def __init__(self, model: nn.Module, loss: Callable[..., Any] | None) -> None:
        if not isinstance(model, nn.Module):
            raise CaptureError(f"The model is a {type(model).__name__}.\n  Pass a torch.nn.Module.")
        if loss is not None and not callable(loss):
            raise CaptureError(f"The loss is a {type(loss).__name__}.\n  Pass a function, a module or None.")
        self.model, self.loss = model, loss
        named = list(model.named_modules(remove_duplicate=False))
        if isinstance(loss, nn.Module):
            named += loss.named_modules(prefix="(loss)", remove_duplicate=False)
        self.modules: dict[nn.Module, str] = {}
        by_identity: dict[int, ModelTensor] = {}
        for path, module in named:
            self.modules.setdefault(module, path)
            parameters, buffers, _ = module_slots(module)
            for holder in (parameters, buffers, vars(module)):
                for key, held in holder.items():
                    if isinstance(held, torch.Tensor) and held.grad_fn is None:
                        name = f"{path}.{key}" if path else key
                        entry = by_identity.setdefault(id(held), ModelTensor(name, isinstance(held, nn.Parameter)))
                        entry.places.append((holder, key))
                        entry.aliases.append(name)
        self.tensors = {entry.name: entry for entry in by_identity.values()}
        first_places = [entry.places[0] for entry in self.tensors.values()]
        self._holders, self._keys = [holder for holder, _ in first_places], [key for _, key in first_places]

    def held(self) -> list[torch.Tensor]:
        """What the model holds now for each of `tensors`. It is quick enough for every step."""
        return list(map(getitem, self._holders, self._keys))

    def refuse_unsupported(self) -> None:
        """Raise for what a compiled step would silently leave out."""
        hooked = [path or "the model" for module, path in self.modules.items() if has_backward_hooks([module], ())]
        for name, entry in self.tensors.items():
            if nn.parameter.is_lazy(entry.tensor):
                raise CaptureError(f"{name} is not initialised yet.\n  Run one batch through the model first.")
            if has_backward_hooks((), [entry.tensor]):
                hooked.append(name)
        if hooked:
            raise CaptureError(
                f"{hooked[0]} has a backward hook, which a compiled step would never call.\n"
                "  Remove it. To change a gradient, use a torch.autograd.Function."
            )

    def refuse_shared_memory(self) -> None:
        """Two tensors over one memory would be trained as two, where plain PyTorch updates one."""
        spans = sorted(
            (
                t.data_ptr(),
                t.data_ptr() + t.itemsize * (1 + sum((n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True))),
                name,
            )
            for name, entry in self.tensors.items()
            if not (t := entry.tensor).is_meta and t.numel()
        )
        for (_, stop, first), (start, _, second) in pairwise(spans):
            if start < stop and any(self.tensors[name].tensor.requires_grad for name in (first, second)):
                raise CaptureError(
                    f"{first} and {second} are different tensors that share memory.\n"
                    "  To tie them, use one parameter and take its view in forward; otherwise clone one."
                )

    def python_state(self) -> PythonState:
        """The plain values, such as `training` or a temperature, as they are laid out now."""
        return PythonState({**self.modules, getattr(self.loss, "__self__", self.loss): "(loss)"})

    def loss_variables(self) -> list[Any]:
        """The current values of the outer variables that a loss function reads."""
        if not inspect.isfunction(self.loss):
            return []
        cells = [cell.cell_contents for cell in self.loss.__closure__ or ()]
        return [*cells, *(self.loss.__globals__.get(name) for name in self.loss.__code__.co_names)]

    @contextmanager
    def holding(self, stand_ins: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Swap in other tensors, and afterwards undo that and whatever `forward` assigned."""
        holders = [holder for _, holder in self.python_state().holders]
        holders += [holder for module in self.modules for holder in module_slots(module)]
        saved = [holder.copy() for holder in holders]
        try:
            for name, tensor in stand_ins.items():
                self.tensors[name].put(tensor)
            yield
        finally:
            for holder, contents in zip(holders, saved, strict=True):
                if [(k, id(v)) for k, v in entries(holder)] != [(k, id(v)) for k, v in entries(contents)]:
                    holder.clear()
                    (holder.update if isinstance(holder, dict) else holder.extend)(contents)

    def compute(self, batch: Any, task: Task) -> tuple[dict[str, torch.Tensor], OutputForm | None]:
        """The task's results by name. A batch for prediction has no labels."""
        if task == "predict":
            form, tensors = OutputForm.of(self._call_model(batch))
            return tensors, form
        output = self._call_model(batch if self.loss is None else split_labels(batch)[0])
        results = {"loss": self._loss_of(output, batch)}
        if task != "measure":
            return results, None
        form, tensors = OutputForm.of(output)
        return results | tensors | {"(labels)": split_labels(batch)[1]}, form

    def compute_loss(self, batch: tuple[Any, ...] | dict[str, Any]) -> torch.Tensor:
        """Call the model and the loss as the batch's form says."""
        return self.compute(batch, "train")[0]["loss"]

    def _call_model(self, inputs: tuple[Any, ...] | dict[str, Any]) -> Any:
        return self.model(**inputs) if isinstance(inputs, dict) else self.model(*inputs)

    def _loss_of(self, output: Any, batch: Any) -> torch.Tensor:
        if self.loss is None:
            loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        else:
            loss = self.loss(output, split_labels(batch)[1])
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            found = f"{loss.dtype}{list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            remedy = "Reduce it with mean or sum" if self.loss else "Pass a loss to the Engine, or labels to the model"
            raise CaptureError(f"The loss is {found}, not one floating-point number.\n  {remedy}.")
        return loss.reshape(())


def split_labels(batch: tuple[Any, ...] | dict[str, Any]) -> tuple[Any, Any]:
    """The model's inputs, and the targets: a tuple's last entry, or a mapping's `labels`."""
    if isinstance(batch, dict):
        if "labels" not in batch:
            raise BatchError(f"The batch has the keys {list(batch)}.\n  Put the targets under 'labels'.")
        return {key: entry for key, entry in batch.items() if key != "labels"}, batch["labels"]
    if len(batch) < 2:
        raise BatchError("The batch has one entry.\n  Pass (inputs, targets), or no loss to the Engine.")
    return batch[:-1], batch[-1]

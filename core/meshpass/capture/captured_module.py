"""The user's model and loss: their tensors by name, and how to call them on a batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from operator import getitem
from typing import Any, Literal

import torch
from torch import nn

from meshpass._torch import (
    TreeSpec,
    has_accumulation_hooks,
    has_backward_hooks,
    module_slots,
    storage_id,
    tree_flatten,
    tree_unflatten,
    without_subclasses,
)
from meshpass.errors import BatchError, CaptureError, MeshpassError
from meshpass.ops.strides import is_channels_last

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


class CapturedModule:
    """What is being trained. Tied tensors are merged by identity, under their first name.

    Attributes:
        aliased: by id, the plain attributes that are views of a parameter, each named with that parameter.
        channels_last: the tensors that were given in that memory format.
        keeps_gradients: a tensor that forward leaves in an attribute stays differentiable.
        is_surveyed: the model's `state_dict` is being called for Meshpass's own use, so that no hook should gather.
    """

    keeps_gradients = is_surveyed = False

    def __init__(self, model: nn.Module, loss: Callable[..., Any] | None) -> None:
        if not isinstance(model, nn.Module):
            raise CaptureError(f"The model is a {type(model).__name__}.\n  Pass a torch.nn.Module.")
        if loss is not None and not callable(loss):
            raise CaptureError(f"The loss is a {type(loss).__name__}.\n  Pass a function, a module or None.")
        self.model, self.loss = model, loss
        self.modules: dict[nn.Module, str] = {}
        self.tensors: dict[str, ModelTensor] = {}
        self.aliased: dict[int, str] = {}
        self._adopt(*self._survey(None))
        self.channels_last = {name for name, entry in self.tensors.items() if is_channels_last(entry.tensor)}

    def _survey(self, attributes: Collection[str] | None) -> tuple[dict[nn.Module, str], dict[str, ModelTensor]]:
        """Of tensors that are plain attributes, the `attributes` count as the model's. The rest are Python state."""
        named = list(self.model.named_modules(remove_duplicate=False))
        if isinstance(self.loss, nn.Module):
            named += self.loss.named_modules(prefix="(loss)", remove_duplicate=False)
        modules: dict[nn.Module, str] = {}
        by_identity: dict[int, ModelTensor] = {}
        weights = _weights_by_memory(named) if attributes is None else {}
        for path, module in named:
            modules.setdefault(module, path)
            parameters, buffers, _ = module_slots(module)
            for holder in (parameters, buffers, vars(module)):
                for key, held in holder.items():
                    if not isinstance(held, torch.Tensor) or held.grad_fn is not None:
                        continue
                    name = f"{path}.{key}" if path else key
                    if holder is vars(module) and attributes is not None and name not in attributes:
                        continue
                    if holder is vars(module) and held.layout is torch.strided and storage_id(held) in weights:
                        self.aliased[id(held)] = f"{name} and {weights[storage_id(held)]}"
                        continue
                    entry = by_identity.setdefault(id(held), ModelTensor(name, isinstance(held, nn.Parameter)))
                    entry.places.append((holder, key))
                    entry.aliases.append(name)
        return modules, {entry.name: entry for entry in by_identity.values()}

    def _adopt(self, modules: dict[nn.Module, str], tensors: dict[str, ModelTensor]) -> None:
        for ours, found in ((self.modules, modules), (self.tensors, tensors)):
            ours.clear()
            ours.update(found)  # type: ignore[arg-type]
        first_places = [entry.places[0] for entry in self.tensors.values()]
        self._holders, self._keys = [holder for holder, _ in first_places], [key for _, key in first_places]

    def refresh(self) -> tuple[list[str], list[str]]:
        """Follow modules that were swapped, added or removed. Returns the buffers that came, and those that went."""
        modules, tensors = self._survey({alias for entry in self.tensors.values() for alias in entry.aliases})
        came, went = ([n for n in a if n not in b] for a, b in ((tensors, self.tensors), (self.tensors, tensors)))
        for name in (*came, *went):
            if (tensors.get(name) or self.tensors[name]).is_parameter:
                raise MeshpassError(
                    f"The model's modules or tensors changed after the Engine was made: the parameter {name} was "
                    f"{'added' if name in came else 'removed'}.\n  Make a new Engine."
                )
        self._adopt(modules, tensors)
        return came, went

    def held(self) -> list[torch.Tensor]:
        """What the model holds now for each of `tensors`. It is quick enough for every step."""
        return list(map(getitem, self._holders, self._keys))

    def roots(self, constants: dict[str, Any]) -> dict[str, Any]:
        """Where the Python state of a step starts."""
        return {"model": self.model, "loss": self.loss, "batch": constants}

    def gradient_flags(self) -> list[bool]:
        """For each of `tensors`, whether it asks for a gradient."""
        with without_subclasses():  # A placeholder would run Python for each attribute.
            return [tensor.requires_grad for tensor in self.held()]

    def hooked_tensors(self) -> list[str]:
        """Those of `tensors` on which autograd would call a hook."""
        with without_subclasses():
            if not has_backward_hooks((), held := self.held()):
                return []
            return [name for name, tensor in zip(self.tensors, held, strict=True) if has_backward_hooks((), [tensor])]

    @property
    def loss_name(self) -> str:
        """The loss, for messages."""
        function = getattr(self.loss, "func", self.loss)
        return str(getattr(function, "__qualname__", type(function).__name__))

    @property
    def keywords(self) -> tuple[frozenset[str], bool]:
        """The names that the model's `forward` has parameters for, and whether it takes any other."""
        forward = self.model.forward
        return _keywords_of(getattr(forward, "__func__", forward))

    def refuse_unsupported(self) -> None:
        """Raise for what a compiled step would silently leave out."""
        for name, entry in self.tensors.items():
            if nn.parameter.is_lazy(entry.tensor):
                raise CaptureError(f"{name} is not initialised yet.\n  Run one batch through the model first.")
            if has_accumulation_hooks(entry.tensor):
                raise CaptureError(
                    f"{name} has a hook on its accumulated gradient, which a compiled step would never call.\n"
                    "  Use register_hook, or a hook on the optimizer's step."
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

    @contextmanager
    def holding(self, stand_ins: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Swap in other tensors, and afterwards put the model's own back."""
        held = [(holder, key, holder[key]) for name in stand_ins for holder, key in self.tensors[name].places]
        try:
            for name, tensor in stand_ins.items():
                self.tensors[name].put(tensor)
            yield
        finally:
            for holder, key, tensor in held:
                holder[key] = tensor

    def state_dict_names(self) -> dict[str, str | None]:
        """For each key of the model's state dict, which of `tensors` is behind it, if any. It reads no values."""
        hollow = self.hollow()
        names = {storage_id(tensor): name for name, tensor in hollow.items()}
        with self.holding(hollow):
            found = self.state_as_held()
        return {key: names.get(storage_id(t)) if isinstance(t, torch.Tensor) else None for key, t in found.items()}

    def state_as_held(self, keep_vars: bool = False) -> dict[str, Any]:
        """The model's state dict, of the tensors that it holds now."""
        self.is_surveyed = True
        try:
            return self.model.state_dict(keep_vars=keep_vars)
        finally:
            self.is_surveyed = False

    def synchronised_norms(self) -> set[str]:
        """The paths of the batch norms that ask for the statistics of all ranks."""
        norms = {path: one for one, path in self.modules.items() if isinstance(one, nn.SyncBatchNorm) and one.training}
        for path, norm in norms.items():
            if norm.process_group is not None and norm.process_group.size() != torch.distributed.get_world_size():
                raise CaptureError(f"{path} has a process group of its own.\n  Leave it out, to use all data ranks.")
        return set(norms)

    def hollow(self) -> dict[str, torch.Tensor]:
        """A meta stand-in for each tensor."""
        made = {n: torch.empty(e.tensor.shape, dtype=e.tensor.dtype, device="meta") for n, e in self.tensors.items()}
        return {name: nn.Parameter(t, False) if self.tensors[name].is_parameter else t for name, t in made.items()}

    def compute(
        self, batch: Any, task: Task, loss: Callable[..., Any] | None = None
    ) -> tuple[dict[str, torch.Tensor], OutputForm | None]:
        """The task's results by name. A batch for prediction has no labels. `loss` is called in place of the user's."""
        if task == "predict":
            form, tensors = OutputForm.of(self._call_model(batch))
            return tensors, form
        output = self._call_model(batch if self.loss is None else split_labels(batch)[0])
        results = {"loss": self._loss_of(output, batch, loss or self.loss)}
        if task != "measure":
            return results, None
        form, tensors = OutputForm.of(output)
        return results | tensors | {"(labels)": split_labels(batch)[1]}, form

    def compute_loss(self, batch: tuple[Any, ...] | dict[str, Any]) -> torch.Tensor:
        """Call the model and the loss as the batch's form says."""
        return self.compute(batch, "train")[0]["loss"]

    def _call_model(self, inputs: tuple[Any, ...] | dict[str, Any]) -> Any:
        return self.model(**inputs) if isinstance(inputs, dict) else self.model(*inputs)

    def _loss_of(self, output: Any, batch: Any, function: Callable[..., Any] | None) -> torch.Tensor:
        if function is None:
            loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        else:
            labels = split_labels(batch)[1]
            try:
                loss = function(output, labels)
            except Exception as error:
                vars(error)["raised_in"] = f"the loss {self.loss_name}"
                raise
        return as_loss(
            loss, "Reduce it with mean or sum" if self.loss else "Pass a loss to the Engine, or labels to the model"
        )


def as_loss(loss: Any, remedy: str) -> torch.Tensor:
    """It as a 0-d tensor, if it is one floating-point number."""
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        found = f"{loss.dtype}{list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise CaptureError(f"The loss is {found}, not one floating-point number.\n  {remedy}.")
    return loss.reshape(())


def _weights_by_memory(modules: Iterable[tuple[str, nn.Module]]) -> dict[int, str]:
    return {
        storage_id(held): f"{path}.{key}".lstrip(".")
        for path, module in modules
        for key, held in module_slots(module)[0].items()
        if held is not None and not nn.parameter.is_lazy(held)
    }


@lru_cache(maxsize=16)
def _keywords_of(forward: Callable[..., Any]) -> tuple[frozenset[str], bool]:
    try:
        parameters = inspect.signature(forward).parameters.values()
    except ValueError:  # A built-in.
        return frozenset(), True
    named = frozenset(one.name for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL))
    return named, any(one.kind is one.VAR_KEYWORD for one in parameters)


def split_labels(batch: tuple[Any, ...] | dict[str, Any]) -> tuple[Any, Any]:
    """The model's inputs, and the targets: a tuple's last entry, or a mapping's `labels`."""
    if isinstance(batch, dict):
        if "labels" not in batch:
            raise BatchError(f"The batch has the keys {list(batch)}.\n  Put the targets under 'labels'.")
        return {key: entry for key, entry in batch.items() if key != "labels"}, batch["labels"]
    if len(batch) < 2:
        raise BatchError("The batch has one entry.\n  Pass (inputs, targets), or no loss to the Engine.")
    return batch[:-1], batch[-1]

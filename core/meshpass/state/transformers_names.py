"""Reading a transformers model's files as its own loader does, which renames, fuses and splits their tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import nn

from meshpass.errors import CheckpointError
from meshpass.layout import Box
from meshpass.state.sources import InMemory, Source, whole_box


class Converted(Source):
    """A tensor that is made from stored ones when it is read, so that only one is in memory at a time."""

    def __init__(self, like: torch.Tensor, make: Callable[[], torch.Tensor], parts: list[Source]) -> None:
        self.shape, self.dtype, self._make, self._parts = tuple(like.shape), like.dtype, make, parts

    def read(self, box: Box) -> torch.Tensor:
        return self.opened().read(box)

    def opened(self) -> Source:
        return InMemory(self._make())

    def check(self) -> None:
        for part in self._parts:
            part.check()


def pretrained_part(model: nn.Module) -> tuple[str, Any] | None:
    """The path and the module of the outermost transformers model in `model`, if there is just one."""
    library = sys.modules.get("transformers.modeling_utils")
    found = [(p, m) for p, m in model.named_modules() if library and isinstance(m, library.PreTrainedModel)]
    return found[0] if found and all(path.startswith(found[0][0]) for path, _ in found) else None


def transformers_class(model: nn.Module) -> str | None:
    """The name of the model's class, if it is one of transformers' own."""
    return type(model).__name__ if type(model).__module__.startswith("transformers.") else None


def as_transformers_loads(model: nn.Module, stored: Mapping[str, Source]) -> dict[str, Source]:
    """`stored`, with what transformers' loader would take under the names, and in the forms, that `model` has."""
    if (part := pretrained_part(model)) is None:
        return dict(stored)
    try:
        from transformers import core_model_loading as loader
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # Before version 5, files have the model's own names.
        return dict(stored)
    path, pretrained = part
    # An adapter moves the layer that it wraps.
    names = {
        key.replace(".base_layer.", "."): f"{path}.{key}".lstrip(".") for key in pretrained.state_dict(keep_vars=True)
    }
    transforms = get_model_conversion_mapping(pretrained)
    renamings = [one for one in transforms if isinstance(one, loader.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loader.WeightConverter)]
    found: dict[str, Source] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=loader.dot_natural_key):
        target, pattern = loader.rename_source_key(key, renamings, converters, pretrained.base_model_prefix, names)
        if target not in names:
            target, pattern = loader.rename_source_key(key, [], [], pretrained.base_model_prefix, names)
        if target not in names:
            found[key] = stored[key]
        elif pattern is None:
            found[names[target]] = stored[key]
        else:
            groups.setdefault(target, []).append((key, pattern))
    for target, members in groups.items():
        converter = next(one for one in reversed(converters) if members[0][1] in one.source_patterns)
        convert = partial(_convert, converter, pretrained, target, [(*member, stored[member[0]]) for member in members])
        parts = [stored[key] for key, _ in members]
        for name, like in convert(on_meta=True).items():
            if name in names:
                found[names[name]] = Converted(like, lambda convert=convert, name=name: convert()[name], parts)  # type: ignore[misc]
    return found


def _convert(
    converter: Any, model: Any, target: str, members: list[tuple[str, str, Source]], on_meta: bool = False
) -> dict[str, torch.Tensor]:
    converter = deepcopy(converter)
    for key, pattern, source in members:
        shape = source.shape
        tensor = torch.empty(shape, dtype=source.dtype, device="meta") if on_meta else source.read(whole_box(shape))
        converter.add_tensor(target, key, pattern, tensor)
    try:
        made = converter.convert(target, model=model, config=model.config)
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot make {target} from {members[0][0]} and the tensors beside it: {error}\n"
            "  Build the model from the configuration that these weights belong to, or load it with from_pretrained."
        ) from error
    return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

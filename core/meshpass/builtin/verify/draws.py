"""Giving plain PyTorch the random numbers that a program draws under `rng: exact`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from meshpass.plugin import Op, Program
from meshpass.plugin.tools import (
    OpOverload,
    TorchDispatchMode,
    around_function_forwards,
    called_module,
    exact_draw,
    mixed_seed,
    name_arguments,
)


class KeyedDraws(TorchDispatchMode):
    """Each random call of the model is seeded as the program's next op from the same module and line is."""

    def __init__(self, program: Program, modules: Mapping[nn.Module, str], seed: int, step: int, micro: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        by_key = {op.tags["random.key"]: op for op in program.ops if op.is_random and "random.key" in op.tags}
        self._waiting = [by_key[key] for key in sorted(by_key)]
        self._paths = {id(module): path for module, path in modules.items()}
        self._seed, self._step, self._micro = seed, step, micro
        self._matches: dict[int, Op | None] = {}
        self._in_function = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this the model draws as the program does, forward and backward."""
        with around_function_forwards(self._function_call), self:
            yield

    def _seed_next(self, function: bool) -> bool:
        """Seed the generator for the call under way. A draw that nothing uses has no op, and stays as it is."""
        # A checkpointed region rewinds the generator, so its second run gets the same token.
        token = int(torch.randint(2**62, ()))
        if token not in self._matches:
            here = _position(self._paths)
            found = (op for op in self._waiting if (op.kind == "function") == function and _is_at(op, *here))
            match = next(found, None)
            if match is None and function:  # The generator is rewound, so the token belongs to the next draw.
                return False
            self._matches[token] = match
            self._waiting = [op for op in self._waiting if op is not match]
        if (op := self._matches[token]) is not None:
            micro = self._micro if op.tags.get("random.per_micro") else 0
            torch.manual_seed(mixed_seed(self._seed, self._step, op.tags["random.key"], 0, micro))
        return op is not None

    @contextmanager
    def _function_call(self) -> Iterator[None]:
        if self._in_function:
            yield
            return
        state, self._in_function = torch.get_rng_state(), True
        try:
            self._in_function = self._seed_next(function=True)
            if not self._in_function:
                torch.set_rng_state(state)
            yield
        finally:
            self._in_function = False

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._in_function or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        named = name_arguments(func, args, kwargs)
        if named.get("dropout_p") == 0 or not self._seed_next(function=False):
            return func(*args, **kwargs)
        drawn = exact_draw(func, named)
        return func(*args, **kwargs) if drawn is None else drawn


def _position(paths: Mapping[int, str]) -> tuple[str, set[tuple[str, int]]]:
    """The innermost module that is running, and every line on the stack."""
    modules, lines, frame = [], set(), inspect.currentframe()
    while frame is not None:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        if id(module := called_module(frame)) in paths:
            modules.append(paths[id(module)])
        frame = frame.f_back
    return next(iter(modules), ""), lines


def _is_at(op: Op, module: str, lines: set[tuple[str, int]]) -> bool:
    origin = op.origin
    in_module = origin.module == module or (not module and origin.module == "(loss)")
    return in_module and (not origin.file or (origin.file, origin.line) in lines)

"""The calls of modules, of the loss and of the whole step. Each is traced, or else runs as an island."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from meshpass._torch import has_backward_hooks, tree_map_only
from meshpass.capture.annotations import PER_SAMPLE_ATTRIBUTE, RECOMPUTE_ATTRIBUTE
from meshpass.capture.captured_module import CapturedModule, Task
from meshpass.capture.guards import Observer
from meshpass.capture.islands.maker import IslandMaker
from meshpass.capture.paths import LOSS, STEP, UncapturableError
from meshpass.capture.tracer import Tracer
from meshpass.errors import StrategyError, suggest


class Scopes:
    """Keeps `recording.scopes` true, and notes on an error the scope that it came from."""

    def __init__(self, tracer: Tracer, observer: Observer, subject: CapturedModule, islands: IslandMaker) -> None:
        self._tracer, self._observer, self._subject, self._islands = tracer, observer, subject, islands
        self._recording = recording = tracer.recording
        self._is_eager = False
        recording.call_eagerly = self._call_marked
        for glob in recording.per_sample:
            if not any(fnmatchcase(path, glob) for path in subject.modules.values()):
                raise StrategyError(
                    f"per_sample: {glob!r} matches no module.\n  {suggest(glob, subject.modules.values())}"
                )

    def call_step(self, batch: Any, task: Task) -> Any:
        """As `CapturedModule.compute`."""
        subject = self._subject
        if STEP in self._recording.paths.islands:
            return self._eagerly(STEP, partial(subject.compute, task=task), subject, (batch,), {}, False)
        loss = subject.loss
        if loss is not None and not isinstance(loss, nn.Module):
            return self._traced(
                STEP, subject.compute, (batch, task, lambda *args: self._call(LOSS, loss, None, args, {})), {}
            )
        return self._traced(STEP, subject.compute, (batch, task), {})

    def call_module(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Any call of any module."""
        if self._is_eager:
            return call(*args, **kwargs)
        recording, path = self._recording, self._subject.modules.get(module)
        with ExitStack() as stack:
            if path is not None:
                stack.enter_context(recording.module_call(path, type(module)))
            if getattr(module, RECOMPUTE_ATTRIBUTE, False):
                stack.enter_context(recording.recompute_region())
            if has_backward_hooks([module], ()) and path not in recording.paths.islands:
                scope = recording.scopes[-1] if path is None else path
                raise recording.remember(UncapturableError(scope, "has a backward hook"))
            is_marked = vars(module).get(PER_SAMPLE_ATTRIBUTE, False)
            if is_marked or (path is not None and any(fnmatchcase(path, glob) for glob in recording.per_sample)):
                return self._eagerly(type(module).__name__ if path is None else path, call, module, args, kwargs, True)
            return call(*args, **kwargs) if path is None else self._call(path, call, module, args, kwargs)

    def _call_marked(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__qualname__", repr(function))
        return self._eagerly(name, function, getattr(function, "__self__", None), args, kwargs, True)

    def _call(self, scope: str, function: Callable[..., Any], owner: Any, args: Any, kwargs: Any) -> Any:
        if scope in self._recording.paths.islands:
            return self._eagerly(scope, function, owner, args, kwargs, False)
        return self._traced(scope, function, args, kwargs)

    def _traced(self, scope: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        scopes = self._recording.scopes
        self._refuse_draws()
        scopes.append(scope)
        try:
            results = function(*args, **kwargs)
            self._refuse_draws()
        except Exception as error:
            vars(error).setdefault("scope", scope)
            raise
        finally:
            scopes.pop()
        return results

    def _refuse_draws(self) -> None:
        recording = self._recording
        if recording.paths.locates_draws and recording.scopes:
            with self._observer.paused():
                if self._observer.has_drawn():
                    why = "draws from Python's or numpy's random numbers"
                    raise recording.remember(UncapturableError(recording.scopes[-1], why))

    def _eagerly(
        self, scope: str, function: Callable[..., Any], owner: Any, args: Any, kwargs: Any, per_sample: bool
    ) -> Any:
        self._refuse_draws()
        with self._tracer.standing_aside():
            self._is_eager = True
            try:
                arguments = tree_map_only(torch.Tensor, self._tracer.traced, (args, kwargs))
                return self._islands.make(scope, function, owner, arguments, per_sample)
            except UncapturableError as error:
                raise self._recording.remember(error)  # noqa: B904
            finally:
                self._is_eager = False

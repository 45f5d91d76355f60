"""The evaluation and prediction loops."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from meshpass._torch import tree_leaves
from meshpass.capture import Batch, CapturedModule
from meshpass.capture.captured_module import split_labels
from meshpass.compiler.loss_terms import MEAN, REST, TOTAL, WEIGHT
from meshpass.distributed.consistency import all_or_none, check_same_call
from meshpass.engine.data import Batches
from meshpass.engine.stepper import Stepper
from meshpass.errors import BatchError, MeshpassError


def name_metrics(metrics: Any) -> dict[str, Any]:
    """One metric, a list or a mapping, as a mapping. A metric has `reset`, `update` and `compute`."""
    if metrics is None:
        return {}
    listed = metrics if isinstance(metrics, list | tuple) else [metrics]
    named = dict(metrics) if isinstance(metrics, Mapping) else {type(metric).__name__: metric for metric in listed}
    if len(named) < len(listed) or "loss" in named:
        raise MeshpassError("Two metrics, or one and the loss, share a name.\n  Pass a dict with a name for each.")
    for name, metric in named.items():
        if not all(callable(getattr(metric, method, None)) for method in ("reset", "update", "compute")):
            raise MeshpassError(f"The metric {name} lacks reset, update or compute.\n  Use a torchmetrics metric.")
    return named


@contextmanager
def _in_eval_mode(subject: CapturedModule) -> Iterator[None]:
    modes = {module: module.training for module in subject.modules}
    try:
        for root in (subject.model, subject.loss):
            if isinstance(root, nn.Module):
                root.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _without_syncing(metrics: Mapping[str, Any]) -> Iterator[None]:
    """Every rank sees every sample, so a metric that summed over ranks would count each several times."""
    parts = [part for metric in metrics.values() if isinstance(metric, nn.Module) for part in metric.modules()]
    checks = {part: part.distributed_available_fn for part in parts if hasattr(part, "distributed_available_fn")}
    try:
        for part in checks:
            vars(part)["distributed_available_fn"] = lambda: False
        yield
    finally:
        for part, check in checks.items():
            vars(part)["distributed_available_fn"] = check


class _Results:
    """Joins values over batches: rows of samples end to end, numbers as a mean by samples, the rest as a list."""

    def __init__(self) -> None:
        self._parts: dict[str, list[tuple[torch.Tensor, int]]] = defaultdict(list)

    def add(self, outputs: Mapping[str, torch.Tensor], samples: int) -> None:
        for name, tensor in outputs.items():
            self._parts[name].append((tensor.cpu() if tensor.ndim else tensor, samples))

    def joined(self) -> dict[str, Any]:
        if not self._parts:
            raise BatchError("The data has no samples.\n  A generator can be read only once; pass a dataset.")
        return {name: self._join(parts) for name, parts in self._parts.items()}

    @staticmethod
    def _join(parts: list[tuple[torch.Tensor, int]]) -> Any:
        tensors = [tensor for tensor, _ in parts]
        if all(tensor.shape[:1] == (samples,) for tensor, samples in parts):
            alike = len({tensor.shape[1:] for tensor in tensors}) == 1
            return torch.cat(tensors) if alike else [row for tensor in tensors for row in tensor]
        if any(tensor.ndim for tensor in tensors):
            return tensors
        total = torch.stack([tensor.double() * samples for tensor, samples in parts]).sum()
        return total.item() / sum(samples for _, samples in parts)


class _WholeLoss:
    """The loss of all batches together, if each has reported the same terms."""

    def __init__(self) -> None:
        self._sums: dict[str, torch.Tensor] = {}
        self._forms: set[frozenset[str]] = set()

    @property
    def is_known(self) -> bool:
        return len(self._forms) == 1 and bool(self._sums)

    def add(self, outputs: Mapping[str, torch.Tensor], samples: int) -> None:
        terms = {name: tensor.double() for name, tensor in outputs.items() if name.startswith((MEAN, TOTAL, REST))}
        self._forms.add(frozenset(terms))
        for name, term in terms.items():
            weight = outputs.get(name.replace(MEAN, WEIGHT)) if name.startswith(MEAN) else None
            weight = term.new_tensor(1 if name.startswith(TOTAL) else samples) if weight is None else weight
            pair = torch.stack([(term * weight).where(weight != 0, 0), weight])  # A mean over nothing is NaN.
            self._sums[name] = self._sums[name] + pair if name in self._sums else pair

    def value(self) -> float:
        return float(
            sum(total if name.startswith(TOTAL) else total / weight for name, (total, weight) in self._sums.items())
        )


def evaluate(stepper: Stepper, batches: Batches, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The loss, the fetched values and the metrics over one pass."""
    results, loss, world = _Results(), _WholeLoss(), stepper.runtime.world
    for metric in metrics.values():
        getattr(metric, "to", lambda _: None)(world.device)
        metric.reset()
    with _in_eval_mode(stepper.capturer.subject), _without_syncing(metrics):
        for loaded in batches.read(0):
            outputs, samples, plan = stepper.run_loaded(loaded, "measure" if metrics else "evaluate")
            loss.add(outputs, samples)
            results.add({name: t for name, t in outputs.items() if not name.startswith("(")}, samples)
            if (form := plan.compiled.output) is not None:
                scores = _scores(form.rebuild(outputs))
                for metric in metrics.values():
                    metric.update(scores, outputs["(labels)"])
        check_same_call(world, "the end of the data")
        report = results.joined()
        report["loss"] = loss.value() if loss.is_known else report["loss"]
        for name, metric in metrics.items():
            computed = all_or_none(world, metric.compute)
            for key, value in (computed if isinstance(computed, Mapping) else {name: computed}).items():
                report[key] = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    return report


def _scores(output: Any) -> torch.Tensor:
    """What a metric compares with the labels: `logits`, or the first tensor that has a dim."""
    chosen = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    for leaf in tree_leaves(chosen):
        if isinstance(leaf, torch.Tensor) and leaf.ndim:
            return leaf
    raise MeshpassError("The model returns only a loss, so the metrics have no scores.\n  Return its logits too.")


def predict(stepper: Stepper, batches: Batches, has_labels: bool | None) -> Any:
    """The model's output for every sample of one pass, in order."""
    results, subject, form = _Results(), stepper.capturer.subject, None
    with _in_eval_mode(subject):
        for loaded in batches.read(0):
            inputs = Batch.of(loaded.batch).unflatten()
            if _has_labels(subject, inputs) if has_labels is None else has_labels:
                inputs = split_labels(inputs)[0]
            outputs, samples, plan = stepper.run(inputs, "predict", loaded.local)
            results.add(outputs, samples)
            form = plan.compiled.output
    check_same_call(stepper.runtime.world, "the end of the data")
    joined = results.joined()
    assert form is not None
    return form.rebuild(joined)


def _has_labels(subject: CapturedModule, batch: Any) -> bool:
    if isinstance(batch, dict):
        return "labels" in batch
    if subject.loss is None or len(batch) == 1:
        return False

    def accepts(count: int) -> bool:
        try:
            inspect.signature(subject.model.forward).bind(*range(count))
        except TypeError:
            return False
        return True

    if accepts(len(batch)) and accepts(len(batch) - 1):
        raise BatchError(
            f"The model takes {len(batch) - 1} or {len(batch)} inputs, so the batch's last entry may be either.\n"
            "  Say which, with has_labels=True or False."
        )
    return not accepts(len(batch))

"""Finding a product whose only use is a loss, and what is done to its logits on the way."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from meshpass.plugin import Op, Value

LIKELIHOODS = ("aten.nll_loss", "aten.nll_loss_nd", "aten.nll_loss2d")
READERS = ("aten.cross_entropy_loss", *LIKELIHOODS, "aten.gather")
_NORMALISERS = ("aten.log_softmax", "aten._log_softmax")
_MOVES = ("aten.reshape", "aten.permute", "aten.slice", "aten.select")
_STEPS = (*_NORMALISERS, *_MOVES, "aten.tanh", "aten.mul", "aten.div", "aten.add")
_PRODUCTS = ("aten.linear", "aten.matmul", "aten.mm", "aten.addmm")


class NotFusableError(Exception):
    """Its text says why, for the plan."""


@dataclass
class Head:
    """A product, and the op that reads one class of each of its rows.

    Attributes:
        steps: the ops between the two, in order.
        weight: `[classes, width]` for a `linear`, and otherwise the transpose.
        moves: the steps that only rearrange or drop rows.
        dim: where the classes lie in what `reader` takes.
        factors: 0-d tensors that the logits are multiplied or divided by, before any cap.
        is_normalised: a log-softmax has been taken.
        log_sums: the ops that take `logsumexp` of what `reader` takes.
    """

    product: Op
    reader: Op
    steps: list[Op]
    rows: Value
    weight: Value
    bias: Value | None
    moves: list[Op] = field(default_factory=list)
    dim: int = 0
    scale: float = 1.0
    cap: float = 0.0
    factors: list[Op] = field(default_factory=list)
    is_normalised: bool = False
    log_sums: list[Op] = field(default_factory=list)

    @property
    def classes(self) -> int:
        """The size of the vocabulary."""
        return self.product.result.shape[-1]

    @property
    def target(self) -> Value:
        """The class that is read of each row."""
        target: Value = self.reader["index" if self.reader.kind == "aten.gather" else "target"]
        return target

    def follow(self) -> None:
        """Read the steps, or raise if the logits have another use."""
        self.dim = len(self.product.result.shape) - 1
        for made, user in zip([self.product, *self.steps], [*self.steps, self.reader], strict=True):
            others = [op for op in made.result.users if op is not user]
            if user is self.reader and not self.is_normalised:
                self.log_sums = [op for op in others if op.kind == "aten.logsumexp" and self._is_along(op)]
            if other := next((op for op in others if op not in self.log_sums), None):
                raise NotFusableError(f"the logits are also {_use_by(other)}")
            if user is not self.reader and not self._take(user):
                raise NotFusableError(f"{user} changes them in a way that the kernel lacks")
        self._check_reader()

    def _is_along(self, op: Op) -> bool:
        dims = op["dim"] if isinstance(op["dim"], list) else [op["dim"]]
        return [dim % len(op["self"].shape) for dim in dims] == [self.dim]

    def _take(self, op: Op) -> bool:
        if op.record.is_cast:
            return op.result.is_differentiable and op.result.dtype in (torch.float32, self.rows.dtype)
        if op.kind in _MOVES:
            self.moves.append(op)
            return self._move(op)
        if self.is_normalised:
            return False
        if op.kind in _NORMALISERS:
            self.is_normalised = self._is_along(op)
            return self.is_normalised
        if op.kind == "aten.tanh" and not self.cap:
            self.cap = 1.0
            return True
        if op.kind == "aten.add":
            is_plain = not (self.cap or self.factors or self.bias) and self.scale == op["alpha"] == 1
            self.bias = op.operands[-1]
            fits = self.bias.shape == (self.classes,) and self.bias.dtype is self.rows.dtype
            return is_plain and fits and len(op.operands) == 2 and self.dim == len(op.result.shape) - 1
        return op.kind != "aten.tanh" and op.args.get("rounding_mode") is None and self._scale_by(op)

    def _move(self, op: Op) -> bool:
        before, after = op["self"].shape, op.result.shape
        if op.kind == "aten.permute":
            self.dim = [dim % len(before) for dim in op["dims"]].index(self.dim)
            return True
        if op.kind == "aten.reshape":
            is_last, self.dim = self.dim == len(before) - 1, len(after) - 1
            return is_last and after[-1:] == before[-1:]
        cut, old = op["dim"] % len(before), self.dim
        self.dim -= op.kind == "aten.select" and cut < old
        return bool(cut != old)

    def _scale_by(self, op: Op) -> bool:
        if isinstance(other := op["other"], Value):
            self.factors.append(op)
            return not other.shape and not self.cap
        if type(other) not in (int, float) or not other:
            return False
        factor = other if op.kind == "aten.mul" else 1 / other
        self.scale, self.cap = (self.scale, self.cap * factor) if self.cap else (self.scale * factor, 0.0)
        return True

    def _check_reader(self) -> None:
        reader, scores = self.reader, self.reader["self"].shape
        if self.target.is_differentiable:
            raise NotFusableError("its targets are probabilities")
        if reader.kind == "aten.gather":
            fits = self._is_along(reader) and self.target.shape == (*scores[: self.dim], 1, *scores[self.dim + 1 :])
        else:
            fits = self.dim == 1 and (self.is_normalised or reader.kind not in LIKELIHOODS)
        if not fits:
            raise NotFusableError(f"{reader} does not read one class of each row's log-softmax")


def head_before(reader: Op, from_batch: Collection[Value]) -> Head | None:
    """The head that `reader` reads, if it is a loss or picks log-probabilities."""
    steps: list[Op] = []
    op = reader["self"].producer
    while op is not None and (op.record.is_cast or op.kind in _STEPS) and isinstance(op["self"], Value):
        steps.insert(0, op)
        op = op["self"].producer
    if op is None or op.kind not in _PRODUCTS or (op.args.get("alpha", 1), op.args.get("beta", 1)) != (1, 1):
        return None
    rows, weight, *bias = (*op.operands[1:], op.operands[0]) if op.kind == "aten.addmm" else op.operands
    if len(weight.shape) != 2 or weight in from_batch or any(one.shape != op.result.shape[-1:] for one in bias):
        return None
    users = (user for made in (op, *steps) for user in made.result.users)
    if reader.kind == "aten.gather" and not any(user.kind in (*_NORMALISERS, "aten.logsumexp") for user in users):
        return None
    return Head(op, reader, steps, rows, weight, next(iter(bias), None)) if len(rows.shape) > 1 else None


def _use_by(op: Op) -> str:
    return (
        f"used by {op}"
        if op.kind != "aten.detach" and (op.target is not None or "call" in op.args)
        else "returned, fetched or annotated"
    )

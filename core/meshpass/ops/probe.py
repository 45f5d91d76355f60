"""Finding out whether code treats the rows of its operands alone, by running it on all of them and on parts."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import torch

from meshpass._torch import real_tensors
from meshpass.ir import Op
from meshpass.layout import Shape, Shard, typical
from meshpass.ops.rule import Factor, Label, Rule

Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
_GRADIENT_SCALES = (1.0, 1e-4, 1e2, 1e6)


class RowDims(NamedTuple):
    """Where the rows lie in each operand and result. An operand without is shared; a result without is their sum."""

    operands: tuple[Shard | None, ...]
    results: tuple[Shard | None, ...]


def rule_of_rows(op: Op, factors: Sequence[RowDims]) -> Rule:
    """The rule with one factor for each of these. Those that are in one dim must not overlap."""
    labels: list[list[Label]] = []
    for position, value in enumerate((*op.operands, *op.results)):
        shards = {f"r{number}": (*found.operands, *found.results)[position] for number, found in enumerate(factors)}
        labels.append([_factored(size, shards, dim) for dim, size in enumerate(value.shape)])
    return Rule.of(op, labels[: len(op.operands)], labels[len(op.operands) :])


def _factored(size: int, shards: Mapping[str, Shard | None], dim: int) -> list[Factor]:
    own = [(name, shard) for name, shard in shards.items() if shard is not None and shard.dim == dim]
    parts, done = list[Factor](), 1
    for name, shard in sorted(own, key=lambda pair: typical(pair[1].outer)):
        parts += [(None, shard.outer // done), (name, size // (shard.outer * shard.inner))]
        done = size // shard.inner
    return [*parts, (None, size // done if size else 0)]


def rows_of(tensor: torch.Tensor, shard: Shard | None, start: int, stop: int) -> torch.Tensor:
    """These rows of a tensor, or all of one that has none."""
    if shard is None:
        return tensor
    factored: torch.Tensor = tensor.unflatten(shard.dim, (shard.outer, -1, shard.inner))
    return factored.narrow(shard.dim + 1, start, stop - start).flatten(shard.dim, shard.dim + 2).contiguous()


def trial_operands(types: Sequence[tuple[Shape, torch.dtype]], device: torch.device) -> Iterator[list[torch.Tensor]]:
    """Seeded operands of several kinds, since an op may take only probabilities, or positive definite matrices."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Shape, dtype: torch.dtype, kind: str) -> torch.Tensor:
        unit = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        if not (dtype.is_floating_point or dtype.is_complex):
            return _small_numbers(unit, kind).to(dtype)
        if kind == "ties":
            return (4 * unit).floor().to(dtype)
        if kind == "definite" and len(shape) > 1 and shape[-1] == shape[-2]:
            unit = unit @ unit.mT + torch.eye(shape[-1], device="cpu")
        return (4 * unit - 2 if kind == "signed" else unit).to(dtype)

    for kind in ("signed", "definite", "probabilities", "ties"):
        yield [draw(shape, dtype, kind).to(device) for shape, dtype in types]


def _small_numbers(unit: torch.Tensor, kind: str) -> torch.Tensor:
    """They serve as indices, lengths or offsets. They are never all alike, since that could hide how they are used."""
    place = torch.arange(unit.numel(), device="cpu").reshape(unit.shape)
    if kind == "signed":
        return place * 3 // max(unit.numel(), 3)
    mixed = (unit < 0.5).long().masked_fill(place == 0, 0).masked_fill(place == unit.numel() - 1, 1)
    return mixed + (kind == "definite")


def with_unlike_rows(tensors: Sequence[torch.Tensor], shards: Sequence[Shard | None]) -> list[torch.Tensor]:
    """The operands with one row far larger than the others, which sets off clipping and rescaling."""
    scaled = [tensor.clone() for tensor in tensors]
    for tensor, shard in zip(scaled, shards, strict=True):
        if shard is not None and tensor.is_floating_point():
            factored = tensor.unflatten(shard.dim, (shard.outer, -1, shard.inner))
            factored.select(shard.dim + 1, -1).mul_(
                torch.finfo(tensor.dtype).max ** 0.5 if tensor.itemsize < 4 else 1e6
            )
    return scaled


@contextmanager
def probing() -> Iterator[None]:
    """Real tensors and gradients, and no trace left in the random state or the warnings."""
    with real_tensors(), torch.enable_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def result_rows(
    run: Run, trials: Iterable[list[torch.Tensor]], shards: Sequence[Shard | None], wrt: Sequence[int]
) -> list[Shard | None] | None:
    """Where the rows lie in the results, if the results and gradients of the parts add up in every trial that runs."""
    answers = []
    for number, tensors in enumerate(trials):
        try:
            whole = run([tensor.clone() for tensor in tensors])
        except Exception:  # These operands are not in its domain.
            continue
        try:
            answer = _compare(run, tensors, shards, wrt, whole, _GRADIENT_SCALES[number % len(_GRADIENT_SCALES)])
        except Exception:
            return None
        if answer is None:
            return None
        # Results that are all alike, or all NaN, would agree whatever the code does.
        if any(
            result.numel() == 1 or bool((result.isfinite() & (result != result.flatten()[:1])).any())
            for result in whole
            if result.numel()
        ):
            answers.append(answer)
    return answers[0] if answers and all(answer == answers[0] for answer in answers) else None


def _compare(
    run: Run,
    tensors: list[torch.Tensor],
    shards: Sequence[Shard | None],
    wrt: Sequence[int],
    whole: list[torch.Tensor],
    scale: float,
) -> list[Shard | None] | None:
    first, lead = next((t, s) for t, s in zip(tensors, shards, strict=True) if s is not None)
    rows = first.shape[lead.dim] // (lead.outer * lead.inner)
    edges = sorted({0, 1, (rows + 1) // 2, rows})
    cuts = list(pairwise(edges))
    parts = [[rows_of(t, s, *cut) for t, s in zip(tensors, shards, strict=True)] for cut in cuts]
    outputs = [run([tensor.clone() for tensor in part]) for part in parts]
    found: list[Shard | None] = []
    for full, *pieces in zip(whole, *outputs, strict=True):
        fitting = [s for s in _candidates(full, pieces[0], rows, lead) if _adds_up(full, pieces, s, cuts)]
        if not fitting:
            return None
        found.append(fitting[0])
    generator = torch.Generator().manual_seed(1)
    seeds = [
        (torch.randn(t.shape, generator=generator, device="cpu") * (scale if t.itemsize > 2 else min(scale, 1e2))).to(t)
        for t in whole
    ]
    try:
        gradients = _gradients(run, tensors, wrt, seeds)
    except NotImplementedError:  # Then no step can ask for them.
        return found
    of_parts = [
        _gradients(run, part, wrt, [rows_of(seed, s, *cut) for seed, s in zip(seeds, found, strict=True)])
        for part, cut in zip(parts, cuts, strict=True)
    ]
    if any(result.dtype is torch.float32 for result in whole):  # Then float64 gradients have its rounding too.
        gradients, *of_parts = (
            [t.float() if t.dtype is torch.float64 else t for t in row] for row in (gradients, *of_parts)
        )
    agree = (
        _adds_up(full, pieces, shards[i], cuts) for i, full, *pieces in zip(wrt, gradients, *of_parts, strict=True)
    )
    return found if all(agree) else None


def _candidates(full: torch.Tensor, one_row: torch.Tensor, rows: int, lead: Shard) -> list[Shard | None]:
    differing = [dim for dim, sizes in enumerate(zip(full.shape, one_row.shape, strict=True)) if len(set(sizes)) > 1]
    if not differing:
        return [] if full.dtype is torch.bool else [None]
    dim, each = differing[0], one_row.shape[differing[0]]
    if len(differing) > 1 or each * rows != full.shape[dim]:
        return []
    return [Shard(dim, outer, each // outer) for outer in dict.fromkeys((1, lead.outer, each)) if each % outer == 0]


def _gradients(
    run: Run, tensors: Sequence[torch.Tensor], wrt: Sequence[int], seeds: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    leaves = [tensor.clone().requires_grad_(i in wrt) for i, tensor in enumerate(tensors)]
    pairs = [pair for pair in zip(run(leaves), seeds, strict=True) if pair[0].requires_grad] if wrt else []
    if not pairs:
        return [torch.zeros_like(leaves[i]) for i in wrt]
    outputs, given = [result for result, _ in pairs], [seed.clone() for _, seed in pairs]
    return list(torch.autograd.grad(outputs, [leaves[i] for i in wrt], given, materialize_grads=True))


def _adds_up(
    full: torch.Tensor, pieces: Sequence[torch.Tensor], shard: Shard | None, cuts: Sequence[tuple[int, int]]
) -> bool:
    if shard is None:
        terms = torch.stack([piece.detach() for piece in pieces])
        return _is_close(terms.sum(0).to(full.dtype), full, terms)
    return all(_is_close(piece, rows_of(full, shard, *cut), piece) for piece, cut in zip(pieces, cuts, strict=True))


def _is_close(found: torch.Tensor, wanted: torch.Tensor, like: torch.Tensor) -> bool:
    if found.shape != wanted.shape or not found.numel() or not (found.is_floating_point() or found.is_complex()):
        return found.shape == wanted.shape and torch.equal(found, wanted)
    tolerance = torch.finfo(found.dtype).eps ** 0.6
    largest = float(like.detach().abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(found.detach(), wanted.detach(), tolerance, tolerance * largest, equal_nan=True)

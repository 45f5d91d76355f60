"""torch's own samples of each operator that has a gradient, behind a trained weight."""

import warnings

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from census.judge import Verdict, first_line, judge, train_plainly

OPERATORS = {
    ".".join(filter(None, (op.name, op.variant_test_name))): op
    for op in op_db
    if op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu")
}
NAMES = list(OPERATORS)


class Behind(nn.Module):
    """The batch is the sample's input, and each other tensor in `cut`. The rest are buffers."""

    def __init__(self, operator, arguments, cut):
        super().__init__()
        self.operator, self.cut = operator, cut
        leaves, self.structure = tree_flatten(arguments)
        self.constants = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor) and position not in cut:
                self.register_buffer(f"leaf{position}", leaf.contiguous().clone())
        self.weight = nn.Parameter(torch.ones((), dtype=torch.float64))

    def results(self, *rows):
        given = dict(zip(self.cut, (rows[0] * self.weight, *rows[1:]), strict=True))
        leaves = [given.get(i, getattr(self, f"leaf{i}", constant)) for i, constant in enumerate(self.constants)]
        first, args, kwargs = tree_unflatten(leaves, self.structure)
        made = [leaf for leaf in tree_leaves(self.operator(first, *args, **kwargs)) if isinstance(leaf, torch.Tensor)]
        return [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in made if t.requires_grad]

    def forward(self, *rows):
        return sum(result.double().sin().sum() for result in self.results(*rows))


class Draws(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen |= torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__
        return func(*args, **(kwargs or {}))


def stands_alone(model, rows):
    """Whether plain PyTorch gives, on the first row and on the others, the two parts of each whole result."""
    has_pivots = any(t.dtype is torch.int32 for t in (*rows, *model.buffers()))
    if has_pivots and (rows[0].ndim < 3 or len(rows) < 2):  # LAPACK would follow them out of bounds.
        return False
    try:
        whole, *parts = (model.results(*(t[cut] for t in rows)) for cut in (slice(None), slice(1), slice(1, None)))
        joined = [torch.cat(pair) for pair in zip(*parts, strict=True)]
        return all(a.shape == b.shape and torch.allclose(a, b) for a, b in zip(joined, whole, strict=True))
    except Exception:
        return False


def jobs(operator):
    """For each sample that plain PyTorch trains on, whether its rows stand alone, its model, its batch, its result."""
    torch.manual_seed(0)
    for sample in list(operator.sample_inputs("cpu", torch.float64))[:60]:
        arguments = (sample.input, sample.args, sample.kwargs)
        leaves = tree_leaves(arguments)
        first = leaves[0] if leaves else None
        if not (isinstance(first, torch.Tensor) and first.is_floating_point() and first.layout is torch.strided):
            continue
        if not first.ndim or len(first) < 2 or not first.numel():
            continue
        alike = [
            i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.shape[:1] == first.shape[:1]
        ]
        # A batch norm's kernel does not check the lengths of its vectors.
        for cut in [[0]] if len(alike) == 1 or "batch_norm" in operator.name else [alike, [0]]:
            make, batch = (
                (lambda a=arguments, cut=cut: Behind(operator.op, a, cut)),
                tuple(leaves[i].contiguous() for i in cut),
            )
            try:
                expected, again = (train_plainly(make, [batch]) for _ in range(2))
            except Exception:
                continue
            if expected[0].isfinite().all() and expected[1]["weight"].isfinite() and torch.equal(expected[0], again[0]):
                yield stands_alone(make(), batch), first.ndim, make, batch, expected


def verdicts(name):
    """On the sample with the most dims, of those whose rows stand alone if there are any."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            alone, _, make, batch, expected = max(jobs(OPERATORS[name]), key=lambda job: job[:2])
        except Exception as error:
            return {"data parallel": Verdict("skipped", first_line(error))}
        with Draws() as draws:
            make()(*batch)
        if draws.seen:
            return {"data parallel": Verdict("skipped", "it draws random numbers")}
        verdict = judge(make, [batch], {}, expected, 1e-7)
    return {"data parallel": Verdict("equal") if verdict.kind == "gathered" and not alone else verdict}

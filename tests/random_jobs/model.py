"""Writing the source of a random model, by trying each line on an example tensor."""

import linecache
import math
import re
import warnings
from dataclasses import dataclass, field

import torch

from random_jobs import moves

HEADER = '''\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshpass_mpu as mpu
from meshpass import auto


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


class Softened(torch.autograd.Function):
    """Its backward is not its forward's derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


class Experts(nn.Module):
    def __init__(self, width, count, k, form):
        super().__init__()
        self.router, self.k, self.form = nn.Linear(width, count), k, form
        if form in ("looped", "split"):
            self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))
        else:
            self.up, self.bias, self.down = weight(count, width, 4), weight(count, 4), weight(count, 4, width)

    def forward(self, x):
        tokens = x.reshape(-1, x.shape[-1])
        weights, chosen = self.router(tokens).softmax(-1).topk(self.k)
        if self.form == "gated before":
            gates = tokens.new_zeros(len(tokens), len(self.up)).scatter(1, chosen, weights)
            rows = (tokens.repeat(len(self.up), 1) * gates.T.reshape(-1, 1)).view(len(self.up), -1, x.shape[-1])
            return (torch.bmm(rows, self.up).tanh() @ self.down).sum(0).view(x.shape)
        if self.form == "gated after":
            gates = tokens.new_zeros(len(tokens), len(self.up)).scatter(1, chosen, weights)
            hidden = (torch.einsum("td,edh->teh", tokens, self.up) + self.bias).tanh()
            return (torch.einsum("teh,ehd->ted", hidden, self.down) * gates[..., None]).sum(1).view(x.shape)
        if self.form == "split":
            order, counts = chosen.flatten().argsort(), F.one_hot(chosen, len(self.experts)).sum((0, 1)).tolist()
            parts = tokens[order // self.k].split(counts)
            rows = torch.cat([expert(part) for expert, part in zip(self.experts, parts)])
            rows = rows * weights.flatten()[order, None]
            return torch.zeros_like(tokens).index_add(0, order // self.k, rows).view(x.shape)
        if self.form == "batched":
            hidden = (torch.einsum("td,tkdh->tkh", tokens, self.up[chosen]) + self.bias[chosen]).tanh()
            return (torch.einsum("tkh,tkhd->tkd", hidden, self.down[chosen]) * weights[..., None]).sum(1).view(x.shape)
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == number)
            out = out.index_add(0, token, expert(tokens[token]) * weights[token, slot, None])
        return out.view(x.shape)
'''

# No other dim has this size, so it shows where the samples are.
EXAMPLE_SAMPLES = 13
MOST_ELEMENTS = 160


def run_source(source, name="<random job>"):
    """The names that `source` defines. Errors and plans can quote its lines."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    names = {"__name__": "random_job"}
    exec(compile(source, name, "exec"), names)
    return names


def choose_line(rng, table, without=()):
    """A line of `table` that has none of the traits in `without`, and its traits."""
    lines = [line.partition(" ! ") for line in table.strip().splitlines()]
    return rng.choice(
        [(text, set(traits.split())) for text, _, traits in lines if not set(traits.split()) & set(without)]
    )


@dataclass
class Body:
    """A module's two methods, written a line at a time. `values` are forward's locals on the example."""

    rng: object
    values: dict
    init: list = field(default_factory=list)
    forward: list = field(default_factory=list)
    traits: set = field(default_factory=set)

    @property
    def shape(self):
        return tuple(self.values["x"].shape[1:])

    def attempt(self, template, traits=()):
        """Add the line if it runs and leaves a usable tensor. Returns whether it did."""
        rng, shape, name = self.rng, self.shape, f"m{len(self.forward)}"
        d, e = (rng.randint(1, len(shape)) - rng.choice([0, len(shape) + 1]) for _ in "de")
        h, g = (rng.choice([i for i in range(1, size + 1) if size % i == 0]) for size in (shape[-1], shape[0]))
        sizes = {"n": shape[-1], "c": shape[0], "h": h, "g": g, "k": rng.choice([2, 3, 4, 4, 6])}
        text = template.format(d=d, e=e, b=rng.random() < 0.5, name=name, **sizes)
        line, _, attribute = text.partition(" | ")
        line = re.sub(r"\bM\b", f"self.{name}", line)
        init = [f"self.{name} = {attribute}"] if attribute else []
        values = dict(self.values)
        try:
            with warnings.catch_warnings(action="error"), torch.no_grad():
                exec("\n".join([*init, line]), values)
        except Exception:
            return False
        if not (_is_usable(values["x"]) and _is_usable(values["a"])):
            return False
        self.values, self.traits = values, self.traits | set(traits)
        self.init += init
        self.forward.append(line)
        return True


def _is_usable(x):
    sized = x.dim() in (2, 3, 4) and x.shape[0] == EXAMPLE_SAMPLES and 0 < x[0].numel() <= MOST_ELEMENTS
    return sized and EXAMPLE_SAMPLES not in x.shape[1:] and bool(x.abs().max() < 100) and bool(x.std() > 0.02)


_FORMS_OF_EXPERTS = (*["looped"] * 3, *["split", "gated before"] * 2, "gated after", "batched", "batched")


def write_block(rng, name, shape, annotator, without):
    """A class whose forward keeps `shape`, and the traits of its lines."""
    values = run_source(HEADER + annotator.preamble)
    owner = torch.nn.Module()
    owner.name = ""
    x, a = torch.randn(2, EXAMPLE_SAMPLES, *shape)
    body = Body(rng, values | {"self": owner, "x": x, "a": a, "mask": torch.ones(EXAMPLE_SAMPLES, shape[0])})
    tables = [moves.LAYERS, moves.ATTENTION, moves.VIEWS, moves.ARITHMETIC, moves.REDUCTIONS]
    if "cp" in annotator.mesh:
        any(body.attempt(*choose_line(rng, moves.ATTENTION + moves.MASKED.lstrip(), without)) for _ in range(10))
    for _ in range(rng.randint(1, 5)):
        (table,) = rng.choices(tables, [5, 1, 5, 4, 4])
        # With no dim for positions, attention is across the samples.
        across = table is moves.ATTENTION and len(body.shape) == 1
        added = any(body.attempt(*choose_line(rng, table, without)) for _ in range(10))
        body.traits |= {"mixes"} if added and across else set()
        if line := annotator.line(body.values["x"].shape):
            body.attempt(line)
    if "ep" in annotator.mesh:
        settings = rng.randint(2, 5), rng.randint(1, 2), _FORMS_OF_EXPERTS[int(rng.random() * 10)]
        # Weights for one feature are no matrices, so they do not count as experts.
        call = "M(x) | Experts({n}" if body.shape[-1] > 1 else "M(torch.cat([x, x.cos()], -1))[..., :1] | Experts(2"
        body.attempt(f"x = x + {call}, %d, %d, %r)" % settings, ["kinked"])
    _restore_shape(body, shape)
    lines = [
        f"class {name}(nn.Module):",
        "    def __init__(self, name):",
        *(f"        {line}" for line in ["super().__init__()", "self.name = name", *body.init]),
        "",
        "    def forward(self, x, a, mask):",
        *(f"        {line}" for line in [*body.forward, "return x"]),
    ]
    return "\n".join(lines), body.traits


def _restore_shape(body, shape):
    size = math.prod(shape)
    if len(body.shape) != 2 or body.shape[0] != shape[0]:
        if math.prod(body.shape) != size:
            body.init.append(f"self.back = nn.Linear({math.prod(body.shape)}, {size})")
            body.forward.append("x = self.back(x.flatten(1))")
        body.forward.append(f"x = x.reshape(-1, {shape[0]}, {shape[1]})")
    elif body.shape != shape or not body.init:
        body.init.append(f"self.back = nn.Linear({body.shape[1]}, {shape[1]})")
        body.forward.append("x = self.back(x)")


@dataclass(frozen=True)
class Form:
    """The sizes and kinds of a model's data."""

    positions: int
    width: int
    classes: int
    takes_ids: bool
    gives_classes: bool


def write_model(rng, form, blocks, annotator, without):
    """Source that defines `Model` and `loss`, and the traits of its lines."""
    classes, traits, made = [], set(), []
    for i in range(blocks):
        if not made or "once" in traits or rng.random() < 0.5:
            source, more = write_block(rng, f"Block{len(classes)}", (form.positions, form.width), annotator, without)
            classes.append(source)
            traits |= more
        made.append(f'Block{len(classes) - 1}("{i}.")')
    parallel = annotator.mesh.get("mp", 1) > 1 and rng.random() < 0.25
    embedding, head = (
        ("mpu.VocabParallelEmbedding", "mpu.ColumnParallelLinear") if parallel else ("nn.Embedding", "nn.Linear")
    )
    init = [
        f"self.embed = {embedding}({form.classes}, {form.width}, padding_idx={rng.choice([None, None, 1])})"
        if form.takes_ids
        else f"self.embed = {rng.choice(['nn.Identity', 'nn.Linear'])}({form.width}, {form.width})",
        f"self.blocks = nn.ModuleList([{', '.join(made)}])",
        f"self.head = {head}({form.width}, {form.classes}, bias={rng.random() < 0.5})",
    ]
    if form.takes_ids and rng.random() < 0.5:
        init.append("self.head.weight = self.embed.weight")
    if rng.random() < 0.07:
        init.append(f"auto.recompute(self.blocks[{rng.randrange(blocks)}])")
    calls = list(range(blocks))
    if "once" not in traits and rng.random() < 0.15:
        calls.append(rng.randrange(blocks))
    forward = ["h0 = self.embed(x)"]
    for i, block in enumerate(calls):
        call = annotator.placed(f"self.blocks[{block}]", i / len(calls))
        arguments = f"h{i}, h{rng.randint(0, i)}, mask"
        # Plain PyTorch's checkpoint would update a buffer twice.
        marked = rng.random() < 0.05 and not any(word in "".join(classes) for word in ("Buffer", "BatchNorm", "fetch"))
        call = f"checkpoint({call}, {arguments}, use_reentrant=False)" if marked else f"{call}({arguments})"
        forward.append(f"h{i + 1} = {call}{rng.choice(['', '', f' + h{rng.randint(0, i)}'])}")
    penalty = rng.choice([None, None, None, f"h{rng.randint(1, len(calls))}", "self.head.weight"])
    forward.append(f"return self.head(h{len(calls)}), {f'{penalty}.square().mean() / 8' if penalty else 0}")
    loss, more = choose_line(rng, moves.CLASS_LOSSES if form.gives_classes else moves.VALUE_LOSSES, without)
    model = [
        "class Model(nn.Module):",
        "    def __init__(self):",
        *(f"        {line}" for line in ["super().__init__()", *init]),
        "",
        "    def forward(self, x, mask):",
        *(f"        {line}" for line in forward),
    ]
    function = f"def loss(output, y):\n    out, penalty = output\n    return {loss} + penalty\n"
    return "\n\n\n".join([HEADER + annotator.preamble, *classes, "\n".join(model), function]), traits | more

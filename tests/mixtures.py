"""Small mixtures of experts, in the ways in which people write them."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HIDDEN = 6, 8


def by_positions(self, x, chosen, weights):
    out = torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        token, slot = torch.where(chosen == number)
        out.index_add_(0, token, (expert(x[token]) * weights[token, slot, None]).to(out.dtype))
    return out


def by_masks(self, x, chosen, weights):
    out = torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        mask = (chosen == number).any(-1)
        out[mask] += expert(x[mask]) * (weights * (chosen == number)).sum(-1, keepdim=True)[mask]
    return out


def slot_by_slot(self, x, chosen, weights):
    out = torch.zeros_like(x)
    for slot in range(chosen.shape[1]):
        for number, expert in enumerate(self.experts):
            mask = chosen[:, slot] == number
            out[mask] += weights[:, slot : slot + 1][mask] * expert(x[mask])
    return out


def on_copies(self, x, chosen, weights):
    copies, flat = x.repeat_interleave(chosen.shape[1], 0), chosen.view(-1)
    out = torch.zeros_like(copies)
    for number, expert in enumerate(self.experts):
        out[flat == number] = expert(copies[flat == number])
    return (out.view(*weights.shape, -1) * weights[..., None]).sum(1)


def by_one_hot(self, x, chosen, weights):
    out, masks = torch.zeros_like(x), F.one_hot(chosen, len(self.experts)).permute(2, 1, 0)
    for number, expert in enumerate(self.experts):
        slot, token = torch.where(masks[number])
        out.index_add_(0, token, expert(x[None, token].reshape(-1, WIDTH)) * weights[token, slot, None])
    return out


def skipping_idle_experts(self, x, chosen, weights):
    out = torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        token, slot = torch.where(chosen == number)
        if token.numel():
            out[token] += expert(x[token]) * weights[token, slot, None]
    return out


def by_sample_and_position(self, x, chosen, weights):
    x, chosen, weights = (tensor.view(-1, 3, tensor.shape[-1]) for tensor in (x, chosen, weights))
    out = torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        sample, position, slot = torch.where(chosen == number)
        out[sample, position] += expert(x[sample, position]) * weights[sample, position, slot, None]
    return out


def by_two_masks(self, x, chosen, weights):
    out = torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        slots = chosen == number
        tokens = slots.any(-1)
        out[tokens] += expert(x[tokens]) * weights[slots][:, None]
    return out


def after_counting(self, x, chosen, weights):
    out, counts = torch.zeros_like(x), torch.bincount(chosen.flatten(), minlength=len(self.experts)).tolist()
    for number, expert in enumerate(self.experts):
        if counts[number] == 0:
            continue
        token, slot = torch.where(chosen == number)
        out[token] += expert(x[token]) * weights[token, slot, None]
    return out


def over_those_hit(self, x, chosen, weights):
    out, masks = torch.zeros_like(x), F.one_hot(chosen, len(self.up)).permute(2, 1, 0)
    for (number,) in (masks.sum((1, 2)) > 0).nonzero():
        slot, token = torch.where(masks[number])
        hidden = F.linear(x[token], self.up[number], self.up_bias[number]).tanh()
        out.index_add_(0, token, F.linear(hidden, self.down[number]) * weights[token, slot, None])
    return out


def batched(self, x, chosen, weights):
    hidden = (torch.einsum("td,tkhd->tkh", x, self.up[chosen]) + self.up_bias[chosen]).tanh()
    return ((self.down[chosen] @ hidden[..., None]).squeeze(-1) * weights[..., None]).sum(1)


def flat_batches(self, x, chosen, weights):
    flat, rows = chosen.flatten(), x.repeat_interleave(chosen.shape[1], 0)
    gate, up = (torch.bmm(rows[:, None], self.up[flat].mT)[:, 0] + self.up_bias[flat]).chunk(2, -1)
    rows = torch.bmm(self.down[flat], torch.cat([F.silu(gate) * up, up], -1)[..., None])[..., 0]
    return (rows.view(*weights.shape, -1) * weights[..., None]).sum(1)


def sorted_and_split(self, x, chosen, weights):
    order, counts = chosen.flatten().argsort(), torch.bincount(chosen.flatten(), minlength=len(self.experts))
    token = order // chosen.shape[1]
    parts = x[token].split(counts.tolist())
    rows = torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)])
    return torch.zeros_like(x).index_add(0, token, rows * weights.flatten()[order, None])


def split_for_each_product(self, x, chosen, weights):
    counts = x.new_zeros(len(x), len(self.up)).scatter(1, chosen, 1).long().sum(0).tolist()
    order = chosen.flatten().sort().indices
    token = order.div(chosen.shape[1], rounding_mode="trunc")
    rows = torch.cat([F.linear(part, self.up[i], self.up_bias[i]) for i, part in enumerate(x[token].split(counts))])
    gate, up = rows.chunk(2, -1)
    rows = torch.cat([F.silu(gate) * up, up], -1)
    rows = torch.cat([F.linear(part, self.down[i]) for i, part in enumerate(rows.split(counts))])
    return torch.zeros_like(x).index_add(0, token, rows * weights.flatten()[order, None])


def gated_before(self, x, chosen, weights, activation=F.silu):
    gates = x.new_full((len(x), len(self.up)), -torch.inf).scatter(1, chosen, weights).sigmoid()
    rows = (x.repeat(len(self.up), 1) * gates.T.reshape(-1, 1)).view(len(self.up), -1, WIDTH)
    return torch.bmm(activation(torch.bmm(rows, self.up.mT) * self.up_bias[:, None]), self.down.mT).sum(0)


def gated_after(self, x, chosen, weights, blank=0.0):
    gates = x.new_full((len(x), len(self.up)), blank).scatter(1, chosen, weights)
    hidden = (torch.einsum("td,ehd->teh", x, self.up) + self.up_bias).tanh()
    return torch.einsum("te,ted->td", gates, torch.einsum("teh,edh->ted", hidden, self.down))


def gated_by_sample_and_position(self, x, chosen, weights):
    x = x.view(-1, 3, WIDTH)
    best = self.router(x).topk(self.k)
    gates = x.new_full((*x.shape[:2], len(self.up)), -torch.inf).scatter(-1, best.indices, best.values).softmax(-1)
    hidden = (x.view(-1, WIDTH) @ self.up.mT + self.up_bias[:, None]).tanh()
    return ((hidden @ self.down.mT).view(-1, *x.shape) * gates.permute(2, 0, 1)[..., None]).sum(0)


LISTS = [by_positions, by_masks, slot_by_slot, on_copies, by_one_hot, sorted_and_split]
RARER_LISTS = [by_sample_and_position, by_two_masks, after_counting]
STACKS = [over_those_hit, batched, flat_batches, split_for_each_product, gated_before, gated_after]
RARER_STACKS = [gated_by_sample_and_position]


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))


class Mixture(nn.Module):
    """`favour` starts the bias of the router, which `balances` then moves against the load."""

    def __init__(self, form, experts=4, k=2, shared=False, favour=None, balances=False):
        super().__init__()
        self.form, self.k, self.balances = form, k, balances
        self.router, self.shared = nn.Linear(WIDTH, experts), mlp() if shared else None
        self.register_buffer("favour", torch.zeros(experts) + torch.tensor(favour or 0.0))
        if form in STACKS + RARER_STACKS:
            self.up = nn.Parameter(torch.randn(experts, HIDDEN, WIDTH) / 3)
            self.up_bias = nn.Parameter(torch.randn(experts, HIDDEN))
            self.down = nn.Parameter(torch.randn(experts, WIDTH, HIDDEN) / 3)
        else:
            self.experts = nn.ModuleList(mlp() for _ in range(experts))

    def forward(self, x):
        tokens = x.flatten(0, -2)
        scores = self.router(tokens).softmax(-1)
        chosen = (scores + self.favour).topk(self.k).indices
        out = self.form(self, tokens, chosen, scores.gather(1, chosen)).view_as(x)
        load = F.one_hot(chosen, len(self.favour)).sum((0, 1)).to(scores.dtype)
        if self.balances and self.training:
            with torch.no_grad():
                self.favour += 0.01 * (load.mean() - load).sign()
        return x + out + (self.shared(x) if self.shared else 0), (load / len(tokens) * scores.mean(0)).sum()


class Model(nn.Module):
    def __init__(self, form, layers=1, auxiliary=0.0, **options):
        super().__init__()
        self.first, self.auxiliary = nn.Linear(4, WIDTH), auxiliary
        self.layers = nn.ModuleList(Mixture(form, **options) for _ in range(layers))
        self.last = nn.Linear(WIDTH, 3)

    def forward(self, x, y):
        x, balance = self.first(x), 0
        for layer in self.layers:
            x, term = layer(x)
            balance = balance + term
        loss = F.mse_loss(self.last(x), y)
        return loss + self.auxiliary * balance if self.auxiliary else loss


def job(form, dtype=torch.float64, **options):
    def make():
        model = Model(form, **options).to(dtype)
        return model, None, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)

    return make


def batches(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    return [tuple(torch.randn(*shape, n, dtype=dtype, generator=generator) for n in (4, 3)) for shape in shapes]

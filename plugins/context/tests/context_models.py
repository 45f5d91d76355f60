"""Small models with each kind of attention, in float64."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH = 11, 4


def causal(_batch, _rows, _columns):
    return {"is_causal": True}


def unmasked(_batch, _rows, _columns):
    return {}


def padded(batch, rows, columns):
    return {"attn_mask": (columns <= rows) & batch["keep"][:, None, None, :]}


def only_padded(batch, _rows, _columns):
    return {"attn_mask": batch["keep"][:, None, None, :]}


def packed(batch, rows, columns):
    document = batch["starts"].cumsum(1)
    return {"attn_mask": ((document[:, :, None] == document[:, None, :]) & (columns <= rows))[:, None]}


def window(_batch, rows, columns):
    return {"attn_mask": (columns <= rows) & (rows - columns < 3)}


def additive(batch, rows, columns):
    """As older models write it. Left padding gives rows in which every key has the lowest number."""
    lowest = torch.finfo(torch.float64).min
    later = torch.full((len(rows), len(columns)), lowest, dtype=torch.float64).triu(1)
    return {"attn_mask": later[None, None].masked_fill(~batch["keep"].flip(1)[:, None, None, :], lowest)}


def left_padded(batch, rows, columns):
    """Some rows see no key."""
    return {"attn_mask": (columns <= rows) & batch["keep"].flip(1)[:, None, None, :]}


def alibi(_batch, rows, columns):
    slopes = 0.5 ** torch.arange(4, dtype=torch.float64)[:, None, None]
    return {"attn_mask": (slopes * (columns - rows)).masked_fill(columns > rows, -torch.inf)}


def by_products(batch, _rows, _columns):
    """No element-wise formula gives it."""
    keep = batch["keep"].double()[:, None, :, None]
    return {"attn_mask": keep @ keep.mT}


MASKS = [causal, unmasked, padded, only_padded, packed, window, additive, left_padded, alibi, by_products]


def fused(query, key, value, **options):
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=query.shape[1] != key.shape[1], **options)


def repeated(query, key, value, **options):
    key, value = (shared.repeat_interleave(query.shape[1] // key.shape[1], 1) for shared in (key, value))
    return F.scaled_dot_product_attention(query, key, value, **options)


def without_heads(query, key, value, **options):
    return fused(*(t.flatten(0, 1) for t in (query, key, value)), **options).unflatten(0, query.shape[:2])


def spelled_out(query, key, value, attn_mask=None, is_causal=False, fill=-torch.inf, cap=None):
    key, value = (shared.repeat_interleave(query.shape[1] // key.shape[1], 1) for shared in (key, value))
    scores = query @ key.mT / 2
    scores = scores if cap is None else cap * (scores / cap).tanh()
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, fill) if attn_mask.dtype is torch.bool else scores + attn_mask
    return scores.softmax(-1) @ value


def filled(query, key, value, **options):
    return spelled_out(query, key, value, fill=-1e9, **options)


def capped(query, key, value, **options):
    return spelled_out(query, key, value, cap=3.0, **options)


def by_einsum(query, key, value, attn_mask):
    scores = torch.einsum("bkhd,bqhd->bhqk", key.transpose(1, 2), query.transpose(1, 2)) * torch.tensor(0.5)
    weights = torch.where(attn_mask, scores, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bhkd->bqhd", weights, value).transpose(1, 2)


def by_baddbmm(query, key, value, attn_mask):
    added = attn_mask.expand(*query.shape[:3], -1).flatten(0, 1)
    scores = torch.baddbmm(added, query.flatten(0, 1), key.flatten(0, 1).mT, beta=2.0, alpha=0.5)
    return scores.softmax(-1).bmm(value.flatten(0, 1)).unflatten(0, query.shape[:2])


def in_groups(query, key, value, attn_mask):
    scores = query.unflatten(1, (key.shape[1], -1)) @ key[:, :, None].mT
    return (scores.masked_fill(~attn_mask[:, None], -torch.inf).softmax(-1) @ value[:, :, None]).flatten(1, 2)


def with_a_sink(query, key, value, attn_mask):
    scores = (query @ key.mT).masked_fill(~attn_mask, -torch.inf)
    return torch.cat([scores, scores.new_ones(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ value


class Layer(nn.Module):
    def __init__(self, heads, key_heads, value_width, attend, mix):
        super().__init__()
        hidden, self.counts, self.attend = heads * WIDTH, (heads, key_heads, key_heads), attend
        self.norm, self.mix = nn.LayerNorm(hidden), mix(hidden) if mix else None
        self.query, self.key = nn.Linear(hidden, hidden), nn.Linear(hidden, key_heads * WIDTH)
        self.value, self.out = nn.Linear(hidden, key_heads * value_width), nn.Linear(heads * value_width, hidden)

    def forward(self, x, memory, options):
        own = self.norm(x)
        own = own if self.mix is None else self.mix(own)
        shared = own if memory is None else memory
        parts = self.query(own), self.key(shared), self.value(shared)
        parts = [t.unflatten(2, (count, -1)).transpose(1, 2) for t, count in zip(parts, self.counts, strict=True)]
        return x + self.out(self.attend(*parts, **options).transpose(1, 2).flatten(2))


def next_token(logits, batch):
    labels = batch["ids"].masked_fill(~(batch["keep"] & batch["keep"].flip(1)), -100)
    return F.cross_entropy(logits[:, :-1].reshape(-1, VOCAB), labels[:, 1:].reshape(-1))


def each_token(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["ids"].flatten())


class Model(nn.Module):
    def __init__(
        self,
        mask=causal,
        heads=4,
        key_heads=None,
        value_width=WIDTH,
        attend=fused,
        mix=None,
        loss=next_token,
        layers=1,
        positions=40,
    ):
        super().__init__()
        self.mask, self.loss = mask, loss
        self.embed, self.place = nn.Embedding(VOCAB, heads * WIDTH), nn.Embedding(positions, heads * WIDTH)
        self.layers = nn.ModuleList(Layer(heads, key_heads or heads, value_width, attend, mix) for _ in range(layers))
        self.head = nn.Linear(heads * WIDTH, VOCAB)

    def forward(self, ids, keep, starts, source=None):
        batch, rows = {"ids": ids, "keep": keep, "starts": starts}, torch.arange(ids.shape[1])
        x, memory = self.embed(ids) + self.place(rows), None if source is None else self.embed(source)
        options = self.mask(batch, rows[:, None], rows if source is None else torch.arange(source.shape[1]))
        for layer in self.layers:
            x = layer(x, memory, options)
        return self.loss(self.head(x), batch)


def job(mask=causal, dtype=torch.float64, **options):
    def make():
        model = Model(mask, **options).to(dtype)
        return model, None, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    return make


def batches(*lengths, samples=2, source=None):
    generator, made = torch.Generator().manual_seed(1), []
    for length in lengths:
        ids = torch.randint(VOCAB, (samples, length), generator=generator)
        keep = torch.arange(length) < length - torch.arange(samples)[:, None] * 3 % (length // 2 + 1)
        made.append({"ids": ids, "keep": keep, "starts": torch.rand(samples, length, generator=generator) < 0.25})
        if source:
            made[-1]["source"] = torch.randint(VOCAB, (samples, source), generator=generator)
    return made


def strategy(mode="auto", ranks=2, **more):
    return {"context": {"mode": mode}, **more, "mesh": {**more.get("mesh", {}), "cp": ranks}}


def notes(plan):
    return "\n".join(note for note in plan.compiled.notes if note.startswith("context"))


def local_shapes(plan, rank=0):
    """Of each tensor that the rank computes or receives."""
    made = [value for op in plan.program(rank).ops if not op.record.is_view for value in op.results]
    return {tuple(value.local_shape(rank)) for value in made if value.dtype is not None}

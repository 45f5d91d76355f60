"""Small models of padded rows, in the many ways that people write attention, heads and losses."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, HEADS, LONGEST = 19, 8, 4, 12
ATTENTIONS = ["causal", "window", "documents", "both ways", "no mask", "added", "filled", "biased", "triangle", "band"]
LOSSES = [
    *("shifted", "transposed", "likelihood", "weighted", "by mask", "preference", "by hand", "z loss"),
    *("first", "last", "mean"),
]
HEADS_AS = ["plain", "tied", "bias", "scaled", "capped", "matmul", "temperature"]


def attend(form, query, key, value, mask, positions):
    """`mask` has the keys that are no padding."""
    rows, columns = torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
    real, causal = mask[:, None, None, :].bool(), columns <= rows
    if form in ("added", "filled"):
        scores, lowest = query @ key.mT / 2, torch.finfo(torch.float32).min
        if form == "added":
            scores = scores + torch.where(real & causal, 0.0, lowest).to(scores.dtype)
        else:
            scores = scores.masked_fill(~real, -1e9).masked_fill(~causal, -1e9)
        return scores.softmax(-1) @ value
    if form == "triangle":
        return (query @ key.mT).masked_fill(~causal, -torch.inf).softmax(-1) @ value
    if form == "no mask":
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)
    documents = (positions == 0).cumsum(1)
    allowed = {
        "causal": lambda: real & causal,
        "window": lambda: real & causal & (columns > rows - 3),
        "documents": lambda: real & causal & (documents[:, None, :, None] == documents[:, None, None, :]),
        "band": lambda: (rows - columns).abs() < 2,
        "both ways": lambda: real,
        "biased": lambda: torch.where(real, -0.1 * (rows - columns).abs().to(query.dtype), -torch.inf),
    }
    return F.scaled_dot_product_attention(query, key, value, allowed[form]())


class Attention(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.query, self.out = form, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.key, self.value = nn.Linear(WIDTH, WIDTH // 2, bias=False), nn.Linear(WIDTH, WIDTH // 2)

    def forward(self, x, source, mask, positions):
        query, key, value = (
            layer(one).unflatten(2, (-1, WIDTH // HEADS)).transpose(1, 2)
            for layer, one in ((self.query, x), (self.key, source), (self.value, source))
        )
        query = query * torch.arange(x.shape[1]).to(x.dtype).cos()[:, None]
        mixed = attend(self.form, query, key.repeat_interleave(2, 1), value.repeat_interleave(2, 1), mask, positions)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, form, crosses=False):
        super().__init__()
        self.norm, self.attention, self.cross = nn.LayerNorm(WIDTH), Attention(form), crosses and Attention("both ways")
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, x, mask, positions, memory=None, memory_mask=None):
        normed = self.norm(x)
        x = x + self.attention(normed, normed, mask, positions)
        if self.cross:
            x = x + self.cross(x, memory, memory_mask, positions)
        return x + self.down(F.gelu(self.up(x / x.norm(dim=-1, keepdim=True))))


class Model(nn.Module):
    def __init__(self, attention="causal", loss="shifted", head="plain", has_encoder=False, layers=2):
        super().__init__()
        self.loss, self.head_as = loss, head
        self.embed, self.place = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.encoder = has_encoder and Block("both ways")
        self.blocks = nn.ModuleList(Block(attention, has_encoder) for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCAB, bias=head in ("bias", "capped", "temperature"))
        if head == "tied":
            self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.tensor(1.5)) if head == "temperature" else None
        self.register_buffer("class_weights", torch.rand(VOCAB) + 0.5)

    def hidden(self, ids, mask, positions, source, source_mask):
        x = self.embed(ids) + self.place(torch.arange(ids.shape[1]))
        memory = self.encoder(self.embed(source), source_mask, positions) if self.encoder else None
        for block in self.blocks:
            x = block(x, mask, positions, memory, source_mask)
        return x

    def logits(self, x):
        logits = x @ self.head.weight.T if self.head_as == "matmul" else self.head(x)
        if self.head_as == "capped":
            return (logits / 3).tanh() * 3
        return logits / self.temperature if self.head_as == "temperature" else logits * (1 + (self.head_as == "scaled"))

    def forward(self, ids, mask, positions, source, source_mask, targets):
        x, counted = self.hidden(ids, mask, positions, source, source_mask), targets != -100
        if self.loss in ("first", "last", "mean"):
            return F.cross_entropy(self.logits(pooled(self.loss, x, mask)), ids.sum(1) % VOCAB)
        logits, safe = self.logits(x), targets.clamp(min=0)
        if self.loss == "shifted":
            return F.cross_entropy(logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten())
        if self.loss == "transposed":
            return F.cross_entropy(logits.transpose(1, 2), targets, label_smoothing=0.1)
        if self.loss == "likelihood":
            return F.nll_loss(logits.log_softmax(-1).flatten(0, 1), targets.flatten(), self.class_weights)
        if self.loss == "weighted":
            return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), self.class_weights, label_smoothing=0.2)
        if self.loss == "by mask":
            each = F.cross_entropy(logits.flatten(0, 1), safe.flatten(), reduction="none").view_as(targets)
            return (each * counted).sum() / counted.sum()
        if self.loss == "preference":
            picked = logits.log_softmax(-1).gather(2, safe[..., None]).squeeze(2)
            return -F.logsigmoid((picked * counted).sum(1) / 9).mean()
        log_sums = logits.logsumexp(-1)
        penalty = 0.1 * log_sums.square() if self.loss == "z loss" else 0
        each = log_sums - logits.gather(2, safe[..., None]).squeeze(2) + penalty
        return torch.where(counted, each, 0).sum() / counted.sum()


def pooled(how, x, mask):
    if how == "mean":
        return (x * mask[..., None].expand_as(x).to(x.dtype)).sum(1) / mask.sum(1, keepdim=True)
    last = (mask * torch.arange(mask.shape[1])).argmax(1)
    return x[:, 0] if how == "first" else x.gather(1, last[:, None, None].expand(-1, 1, WIDTH)).squeeze(1)


def job(*settings, dtype=torch.float64, **named):
    def make():
        model = Model(*settings, **named).to(dtype)
        return model, None, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)

    return make


def padded_batch(seed, samples=4, length=7, side="right"):
    """Rows of any length, whose first third has no labels. Each holds a document or two."""
    generator = torch.Generator().manual_seed(seed)

    def rows(longest):
        lengths = torch.randint(2, longest + 1, (samples, 1), generator=generator)
        places = torch.arange(longest) - (longest - lengths if side == "left" else 0)
        mask = (places >= 0) & (places < lengths)
        return torch.randint(VOCAB, mask.shape, generator=generator) * mask, mask.long(), places, lengths

    (ids, mask, places, lengths), (source, source_mask, _, _) = rows(length), rows(length - 2)
    targets = ids.roll(1, 0).masked_fill((mask == 0) | (places < lengths // 3), -100)
    positions = (places % torch.randint(2, 6, (samples, 1), generator=generator)).contiguous()
    return dict(ids=ids, mask=mask, positions=positions, source=source, source_mask=source_mask, targets=targets)  # noqa: C408

"""The lines that random models are made of. One that does not fit the tensor at hand is tried and thrown away.

`x` is the running value, with samples along dim 0; `a` is an earlier one; `mask` is `[samples, positions]`.
`M` is a new attribute, made by the text after ` | `. In braces: `d` and `e` are dims of `x` other than the first,
`n` and `c` the sizes of its last dim and of dim 1, `h` and `g` divisors of those, `k` a small size, `b` a truth value.
"""

# ruff: noqa: E501

LAYERS = """
x = M(x) | nn.Linear({n}, {k}, bias={b})
x = M(x) | nn.Linear({n}, {n})
x = x + M(x) | nn.Sequential(nn.Linear({n}, {k}), nn.GELU(), nn.Linear({k}, {n}, bias={b}))
x = M(M(x).tanh()) | nn.Linear({n}, {n})
x = F.linear(M(x).tanh(), M.weight.t()) | nn.Linear({n}, {k})
u, v = M[0](x).chunk(2, -1); x = M[1](F.silu(u) * v) | nn.ModuleList([nn.Linear({n}, 2 * {k}), nn.Linear({k}, {n})])
x = x @ M | weight({n}, {k})
x = x @ (M[0] @ M[1]) + x | nn.ParameterList([weight({n}, 2), weight(2, {n})])
x = x @ F.normalize(M, dim=0) | weight({n}, {k})
x = M @ x | weight({k}, {c})
x = x * M | weight({n})
x = x * M.exp() | weight()
x = x + M[:{c}] | weight({c} + 2, {n})
x = x + M.expand(x.shape[0], -1, -1) | weight(1, {c}, {n})
x = torch.cat([M.expand(x.shape[0], -1, -1), x], 1) | weight(1, 1, {n})
x = x + M(torch.arange(x.shape[1])) | nn.Embedding(12, {n})
x = torch.einsum("b...i,oi->b...o", x, M) | weight({k}, {n})
x = torch.einsum("bti,tio->bto", x, M) | weight({c}, {n}, {k})
x = torch.addmm(M.bias, x.flatten(0, -2), M.weight.T, beta=0.5, alpha=2).unflatten(0, x.shape[:-1]) | nn.Linear({n}, {k})
x = M(x.flatten(0, 1)).unflatten(0, x.shape[:2]) | nn.Linear({n}, {k})
x = M(x.transpose(0, 1)).transpose(0, 1) | nn.Linear({n}, {k})
x = M(x.transpose(0, 1).reshape(-1, {n})).view(x.shape[1], x.shape[0], {k}).transpose(0, 1) | nn.Linear({n}, {k})
x = M(x) | nn.Conv1d({c}, {k}, 3, padding=1, bias={b})
x = M(x) | nn.Conv1d({c}, {c}, 2, groups={g}, stride=2)
x = M(x.transpose(1, 2)).transpose(1, 2) | nn.Conv1d({n}, {k}, 1)
x = M(x) | nn.ConvTranspose1d({c}, {k}, 2)
x = M(x) | nn.Conv2d({c}, {k}, 3, padding=1, padding_mode="circular" if {b} else "zeros")
x = M(x[:, None]) | nn.Sequential(nn.Conv2d(1, {k}, 2), nn.Tanh(), nn.Conv2d({k}, 2, 1))
x = x + 0 | nn.Linear(2, 2)
"""

ATTENTION = """
q, k, v = (t.unflatten(-1, ({h}, -1)).transpose(1, 2) for t in M[0](x).chunk(3, -1)); x = M[1](F.scaled_dot_product_attention(q, k, v, is_causal={b}).transpose(1, 2).flatten(2)) | nn.ModuleList([nn.Linear({n}, 3 * {n}), nn.Linear({n}, {n})])
q, k, v = M[0](x).unflatten(-1, (3, {h}, -1)).permute(2, 0, 3, 1, 4); x = M[1](((q @ k.mT + mask[:, None, None]).softmax(-1) @ v).transpose(1, 2).flatten(2)) | nn.ModuleList([nn.Linear({n}, 3 * {n}), nn.Linear({n}, {n})])
q, k, v = (m(x).unflatten(-1, (-1, 2)).transpose(1, 2) for m in M[:3]); x = M[3](F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)) | nn.ModuleList([nn.Linear({n}, 8), nn.Linear({n}, 4), nn.Linear({n}, 4), nn.Linear(8, {n})])
q, k, v = (m(x).unflatten(-1, (-1, 2)).transpose(1, 2) for m in M[:3]); k, v = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v)); x = M[3](F.scaled_dot_product_attention(q, k, v, torch.ones(x.shape[1], x.shape[1]).tril(int({b})).bool()).transpose(1, 2).flatten(2)) | nn.ModuleList([nn.Linear({n}, 8), nn.Linear({n}, 4), nn.Linear({n}, 4), nn.Linear(8, {n})])
x = F.scaled_dot_product_attention(x, a, a, scale=0.3)
x = F.scaled_dot_product_attention(x, x, x, (mask > 0)[:, None])
x = F.scaled_dot_product_attention(x, x, x, M) | weight({c}, {c})
x = M(x, a, a, key_padding_mask=mask == 0, need_weights={b})[0] | nn.MultiheadAttention({n}, {h}, batch_first=True)
x = M(x) | nn.TransformerEncoderLayer({n}, {h}, {k}, 0.0, "gelu", batch_first=True, norm_first={b})
x = (x @ x.mT).tril().softmax(-1) @ x
"""

# Attention that context parallelism reads a mask from, and ops that move positions a little.
MASKED = """
i = torch.arange({c}); q, k, v = (t.unflatten(-1, ({h}, -1)).transpose(1, 2) for t in M(x).chunk(3, -1)); x = F.scaled_dot_product_attention(q, k, v, (i <= i[:, None]) & (i[:, None] - i < {k})).transpose(1, 2).flatten(2) | nn.Linear({n}, 3 * {n})
i = (1 - mask).cumsum(1); q, k, v = (t.unflatten(-1, ({h}, -1)).transpose(1, 2) for t in M(x).chunk(3, -1)); x = F.scaled_dot_product_attention(q, k, v, (i[:, None] == i[..., None]).tril()[:, None]).transpose(1, 2).flatten(2) | nn.Linear({n}, 3 * {n})
q, k, v = (m(x).unflatten(-1, (-1, 2)).transpose(1, 2) for m in M[:3]); x = M[3](F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)) | nn.ModuleList([nn.Linear({n}, 6), nn.Linear({n}, 2), nn.Linear({n}, 2), nn.Linear(6, {n})])
q, k, v = M(x).unflatten(-1, (3, {h}, -1)).permute(2, 0, 3, 1, 4); x = ((q @ k.mT / 2).masked_fill(mask[:, None, :, None] * mask[:, None, None] == 0, -1e9).softmax(-1) @ v).transpose(1, 2).flatten(2) | nn.Linear({n}, 3 * {n}) ! kinked
q, k, v = M(x).unflatten(-1, (3, {h}, -1)).unbind(2); x = torch.einsum("bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", q, k).masked_fill(mask[:, None, None] == 0, -torch.inf).softmax(-1), v).flatten(2) | nn.Linear({n}, 3 * {n})
x = x + F.scaled_dot_product_attention(x, a[:, 1:], a[:, :-1], is_causal={b})
x = F.scaled_dot_product_attention(x + F.pad(x, (0, 0, 1, -1)), a, a + x[:, -1:], is_causal=True)
x = F.scaled_dot_product_attention(x, a, a, dropout_p=0.25, is_causal={b}) ! random
"""

VIEWS = """
a = x
a = x
x, a = a, x
x = x.transpose({d}, {e})
x = x.transpose({d}, {e}).contiguous()
x = x.movedim({d}, {e})
x = x.unflatten(-1, ({h}, -1))
x = x.unflatten(1, (-1, {g}))
x = x.flatten(-2)
x = x.flatten(1, 2)
x = x.reshape(x.shape[0], {n}, -1)
x = x.reshape(-1, {h}).softmax(-1).view(x.shape)
x = x.flatten().tanh().view(x.shape)
x = x.unsqueeze({d})
x = x.unsqueeze(1).expand(-1, 2, *x.shape[1:])
x = x.narrow({d}, 1, 2)
x = x[..., ::2]
x = x[:, 1:] - x[:, :-1]
x = x.select({d}, -1)
x, a = x.chunk(2, {d})
x, a = x.split([{n} - 1, 1], -1)
x = x.split({h}, -1)[-1]
x = sum(x.unbind({d}))
x = torch.cat([x, a], {d})
x = torch.cat(x.chunk(2, {d})[::-1], {e})
x = torch.cat([x, -x]).tanh()[: x.shape[0]] ! mixes
x = torch.stack([x, x * x], {d})
x = x.flip({d})
x = x.roll(1, {d})
x = x.repeat_interleave(2, {d})
x = x.repeat(1, 1, 2)
x = F.pad(x, (1, 2), value=0.5)
x = F.pad(x, (1, 1), mode="reflect")
x = x[:, [1, 0, 1]]
x = x.index_select({d}, M) | nn.Buffer(torch.tensor([1, 1, 0]))
x = x[torch.arange(x.shape[0]), (mask.sum(1) - 1).long()]
x = x.gather(1, mask.long()[..., None].expand_as(x))
x = x.clone(); x[:, 0] = x[:, -1] * 2
x = x + 1; x[..., :1].mul_(3); x += a
u = x.new_zeros(x.shape[0], {c} + 1, {n}); u[:, 1:] = x; x = u
x = x.index_add(1, torch.tensor([0, 0]), x[:, :2])
x = F.avg_pool1d(x, 2)
x = F.adaptive_avg_pool2d(x, 2)
x = F.interpolate(x, scale_factor=2)
x = x.unfold(-1, 2, 1) ! mixes
x = x.diagonal(0, -1, -2) ! mixes
"""

ARITHMETIC = """
x = x + a
x = x + a
x = x * a
x = torch.sub(x, a, alpha=0.5)
x = x * a.detach()
x = x + (x.tanh() - x).detach()
x = x / (a * a + 1)
x = 1 - x / 2
x = -x + 3
x = x.tanh()
x = x.sigmoid() * x
x = F.gelu(x)
x = F.glu(x, {d})
x = torch.lerp(x, a, 0.3)
x = torch.addcmul(x, x, a, value=0.5)
x = x * mask[..., None]
x = x.masked_fill(mask[..., None] == 0, 0.5)
x = torch.where(mask[..., None] > 0, x, a)
x = x * M | nn.Buffer(torch.linspace(1, 2, {n}), persistent={b})
x = x * torch.tensor([0.5] * {n})
x = x * torch.arange(x.shape[-1]).to(x.dtype).cos()
x = Softened.apply(x) ! mixes
x = x @ Softened.apply(M) | weight({n}, {k}) ! mixes
x = x.relu() ! kinked
x = x.abs() - x.clamp(-0.2, 0.4) ! kinked
x = torch.maximum(x, a) ! kinked
x = x * (a > 0) ! kinked
x = M(x) | nn.PReLU({c}) ! kinked
x = F.dropout(x, 0.25, self.training) ! random
x = x + 0.1 * torch.randn_like(x) * self.training ! random
"""

REDUCTIONS = """
x = x.sum({d}, keepdim={b})
x = x.mean({d}, keepdim={b})
x = x - x.mean(({d}, {e}), keepdim=True)
x = x + x.sum({d}, keepdim=True) / 4 + 1
x = (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
x = x * (x.var({d}, keepdim=True) + 0.5).rsqrt()
x = x / (x.norm(dim={d}, keepdim=True) + 1)
x = x.logsumexp({d}, keepdim={b})
x = x.softmax({d})
x = x.log_softmax({d})
x = x.cumsum({d})
x = x * F.cosine_similarity(x, a + 1, -1)[..., None]
x = x - x.amax({d}, keepdim=True) ! kinked
x = x - x.detach().amin({d}, keepdim=True) ! kinked
x = x.max({d}, keepdim={b}).values ! kinked
x = x.topk(2, {d}).values ! kinked
x = x * F.one_hot(x.argmax(-1), {n}) + x ! kinked
x = F.max_pool1d(x, 2) ! kinked
x = M(x) | nn.LayerNorm({n}, eps=0.1, bias={b})
x = M(x) | nn.LayerNorm(({c}, {n}), eps=0.1)
x = M(x) | nn.RMSNorm({n}, eps=0.1)
x = M(x) | nn.GroupNorm({g}, {c}, eps=0.1)
x = M(x) | nn.InstanceNorm1d({c}, eps=0.1, affine=True)
x = M(x) | nn.BatchNorm1d({c}, eps=0.1, affine={b}) ! mixes
x = M(x) | nn.BatchNorm2d({c}, eps=0.1) ! mixes
x = M(x) | nn.BatchNorm1d({c}, eps=0.1).eval()
x = x - x.mean(0) / 2 ! mixes
x = x / (x.abs().max() + 1) ! mixes kinked
x = x + x.roll(1, 0) ! mixes
x = ((x.flatten(1) @ x.flatten(1).T).softmax(-1) @ x.flatten(1)).view(x.shape) ! mixes
x = x * mask.mean()
x = x - M.clone(); M.lerp_(x.detach().flatten(0, -2).mean(0), 0.1 * self.training) | nn.Buffer(torch.zeros({n})) ! once
M.add_(int(self.training)); x = x * M.to(x.dtype).cos() | nn.Buffer(torch.tensor(0))
x = x + auto.fetch(x.mean({d}, keepdim=True), self.name + "{name}") ! once
auto.fetch(x.square().mean(), self.name + "{name}") ! once
"""

# `out` is `[samples, positions, classes]`. `y` holds class numbers, of which -100 is ignored, or is shaped as `out`.
CLASS_LOSSES = """
F.cross_entropy(out.flatten(0, 1), y.flatten())
F.cross_entropy(out.flatten(0, 1), y.flatten(), reduction="sum") / 8
F.cross_entropy(out.transpose(1, 2), y, label_smoothing=0.1)
F.cross_entropy(out.flatten(0, 1), y.flatten(), torch.linspace(1, 2, out.shape[-1], dtype=out.dtype))
F.cross_entropy(out[:, 0], y[:, 0])
F.nll_loss(out.log_softmax(-1).flatten(0, 1), y.flatten())
F.cross_entropy(out.transpose(1, 2), y, reduction="none").sum() / (y >= 0).sum()
-(out.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[..., 0] * (y >= 0)).mean()
F.cross_entropy(out.flatten(0, 1), y.flatten()) + 0.1 * out.logsumexp(-1).square().mean()
"""

VALUE_LOSSES = """
F.mse_loss(out, y)
F.mse_loss(out, y, reduction="sum") / 16 + 1
F.smooth_l1_loss(out, y)
F.binary_cross_entropy_with_logits(out, y.sigmoid())
F.kl_div(out.log_softmax(-1), y.softmax(-1), reduction="batchmean")
F.cross_entropy(out.flatten(0, 1), y.softmax(-1).flatten(0, 1))
((out - y).square() * (y > -1)).sum() / (y > -1).sum().clamp(min=1)
(out - y).square().mean(0).sum() / 4
2 - F.cosine_similarity(out.flatten(1), y.flatten(1)).mean()
F.mse_loss(out, y).sqrt() ! mixes
F.cross_entropy(out.flatten(1) @ y.flatten(1).T / 4, torch.arange(len(y))) + out.square().mean() ! mixes
"""

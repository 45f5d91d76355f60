"""Attention of one block of queries to one block of keys, with the log of each softmax's sum.

Tensors are `[batch, heads, length, width]`. A causal block is square, and a mask is added to the scores.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

aten = torch.ops.aten
_LARGEST_FLASH_HEAD = 256


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums are kept in."""
    return torch.promote_types(dtype, torch.float32)


def is_fused(device: torch.device, dtype: torch.dtype, widths: tuple[int, int], has_mask: bool) -> bool:
    """Whether a kernel takes such blocks without holding their scores. `widths` are those of keys and of values."""
    if widths[0] != widths[1] or device.type not in ("cpu", "cuda"):
        return False
    fits_flash = dtype.itemsize == 2 and widths[0] % 8 == 0 and widths[0] <= _LARGEST_FLASH_HEAD and not has_mask
    return device.type == "cpu" or fits_flash


class Block(NamedTuple):
    """The operands of one kernel call."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    is_causal: bool
    scale: float

    @property
    def _kernel(self) -> str:
        device, widths = self.query.device, (self.key.shape[-1], self.value.shape[-1])
        is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        fused = is_fused(device, self.query.dtype, widths, self.mask is not None) and not is_old
        return device.type if fused else "plain"

    def forward(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The result, and the log of each row's sum. A row that sees no key has zeros for both."""
        if self._kernel == "cuda":
            return flash_forward(self)
        query, key, value = _widened(self.query, self.key, self.value)
        if self._kernel == "cpu":
            result, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
                query, key, value, 0.0, self.is_causal, attn_mask=self.mask, scale=self.scale
            )
            return result, log_sum
        scores = self._scores(query, key)
        log_sum = scores.logsumexp(-1).nan_to_num(neginf=0.0)
        return scores.softmax(-1).nan_to_num() @ _for_each_head(value, query), log_sum

    def backward(self, gradient: torch.Tensor, result: torch.Tensor, log_sum: torch.Tensor) -> list[torch.Tensor]:
        """This block's terms of the gradients of query, key and value. `result` and `log_sum` are over all keys."""
        if self._kernel == "cuda":
            return flash_backward(self, gradient, result, log_sum)
        gradient, query, key, value, result = _widened(gradient, self.query, self.key, self.value, result)
        if self._kernel == "cpu":
            return list(
                aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    gradient,
                    query,
                    key,
                    value,
                    result,
                    log_sum,
                    0.0,
                    self.is_causal,
                    attn_mask=self.mask,
                    scale=self.scale,
                )
            )
        weights = (self._scores(query, key) - log_sum[..., None]).exp()
        of_weights = gradient @ _for_each_head(value, query).mT
        of_scores = weights * (of_weights - (gradient * result).sum(-1, keepdim=True)) * self.scale
        of_copies = (of_scores.mT @ query, weights.mT @ gradient)
        shared = (term.unflatten(1, (key.shape[1], -1)).sum(2) for term in of_copies)
        return [of_scores @ _for_each_head(key, query), *shared]

    def _scores(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        scores = query @ _for_each_head(key, query).mT * self.scale
        if self.is_causal:
            is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(1)
            scores.masked_fill_(is_later, -torch.inf)
        return scores if self.mask is None else scores + self.mask


def flash_forward(block: Block) -> tuple[torch.Tensor, torch.Tensor]:
    """`Block.forward` by CUDA's flash attention."""
    made = aten._scaled_dot_product_flash_attention(*block[:3], 0.0, block.is_causal, scale=block.scale)
    return made[0], made[1]


def flash_backward(
    block: Block, gradient: torch.Tensor, result: torch.Tensor, log_sum: torch.Tensor
) -> list[torch.Tensor]:
    """`Block.backward` by CUDA's flash attention. Without dropout it reads no state of a generator."""
    state = [torch.empty(shape, dtype=torch.uint64, device=result.device) for shape in ((2,), ())]
    lengths = (None, None, block.query.shape[2], block.key.shape[2])
    return list(
        aten._scaled_dot_product_flash_attention_backward(
            gradient,
            *block[:3],
            result,
            log_sum.contiguous(),
            *lengths,
            0.0,
            block.is_causal,
            *state,
            scale=block.scale,
        )
    )


def _widened(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Most CPUs emulate half precision, far more slowly than they cast."""
    return [tensor.to(wide(tensor.dtype)) for tensor in tensors]


def _for_each_head(shared: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    return shared.repeat_interleave(query.shape[1] // shared.shape[1], 1)

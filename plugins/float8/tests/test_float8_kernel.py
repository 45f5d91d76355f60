"""The path for GPUs: its numbers by torch's CPU kernel, and its operands by torch's checks for CUDA."""

import pytest
import torch

from meshpass_float8 import kernel
from meshpass_float8.ops import MAXIMUM, ROUNDED, SCALE


def rounded(matrix, dims, dtype=torch.float8_e4m3fn):
    scale = SCALE(MAXIMUM(matrix, dims, False), dtype, False)
    return ROUNDED(matrix, scale, dtype), scale


@pytest.fixture
def calls(monkeypatch):
    """The CPU kernel takes any strides and sizes. On the meta device, torch applies CUDA's rules."""
    seen, real = [], torch._scaled_mm

    def checked(*tensors, **options):
        real(*(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors), **options)
        assert tensors[2].numel() == tensors[3].numel() == 1 or options["out_dtype"] is torch.bfloat16
        seen.append(tensors)
        if torch.__version__ < "2.13" and tensors[2].numel() * tensors[3].numel() > 1:
            pytest.skip("This torch's CPU kernel takes one scale for a tensor.")
        return real(*tensors, **options)

    monkeypatch.setattr(torch, "_scaled_mm", checked)
    return seen


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("dims", [([0, 1], [0, 1]), ([1], [1]), ([1], [0, 1])])
def test_it_equals_the_emulation(calls, dims, dtype):
    shapes = [(32, 48, 16), (1, 16, 32), (5, 7, 24), (16, 1, 1)]
    for rows, summed, columns in shapes:
        left, left_scale = rounded(torch.randn(summed, rows).T * 30, dims[0])
        right, right_scale = rounded(torch.randn(columns, summed), dims[1])
        for fast in (False, True):
            found, expected = (
                kernel.scaled_mm(left, right, left_scale, right_scale, dtype, fast, emulate)
                for emulate in (False, True)
            )
            assert found.dtype is dtype and found.is_contiguous()
            assert (found - expected).float().norm() <= max(torch.finfo(dtype).eps, 1e-6) * expected.float().norm()
    assert len(calls) == 2 * len(shapes)


def test_the_checks_for_cuda_are_in_force(calls):
    (left, scale), (right, _) = rounded(torch.randn(4, 7), [0, 1]), rounded(torch.randn(16, 7), [0, 1])
    with pytest.raises(RuntimeError, match="divisible by 16"):
        torch._scaled_mm(left, right.T, scale, scale, out_dtype=torch.float32)


@pytest.mark.parametrize("dims", [[0, 1, 2], [0, 1]])
def test_no_rows_have_a_maximum_of_zero(dims):
    some = torch.randn(2, 3, 16)
    assert torch.equal(MAXIMUM(some, dims, True), some.abs().amax(dims, keepdim=True))
    assert torch.equal(MAXIMUM(some[:0], dims, True), torch.zeros_like(MAXIMUM(some, dims, False)))

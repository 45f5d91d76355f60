"""Rules for ops that work along some dims, which stay unsplit, and treat the other dims alone."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from meshpass.ir import Op
from meshpass.ops import batch_norm, rewrites
from meshpass.ops.rule import Labels, Rule, for_aten, labels_except


def along(op: Op, dims: Iterable[int], linear: bool = False) -> Rule:
    """`dims` of the first operand and of the results stay unsplit, as do the other operands."""
    labels = labels_except(len(op.operands[0].shape), dims)
    others: list[Labels] = ["_" * len(value.shape) for value in op.operands[1:]]
    return Rule.of(op, [labels, *others], [labels] * len(op.results), linear=[[0]] if linear else [])


def along_dim(op: Op) -> Rule:
    """Softmax, scans and sorting."""
    return along(op, [op["dim"]])


def along_last(op: Op, count: int) -> Rule:
    """Pooling and triangles."""
    return along(op, range(-count, 0))


def layer_norm(op: Op) -> Rule:
    """The normalised dims come last."""
    return along_last(op, len(op["normalized_shape"]))


def per_sample(op: Op) -> Rule:
    """Only dim 0 may be split."""
    return along(op, range(1, len(op.operands[0].shape)))


def instance_norm(op: Op) -> Rule | None:
    """Running statistics would mix the samples."""
    return per_sample(op) if op["running_mean"] is None else None


def _family(names: str, dims: int) -> str:
    return " ".join(name.format(dims) for name in names.split())


_POOLS = "max_pool{}d max_pool{}d_with_indices adaptive_max_pool{}d"
_AVERAGES = " avg_pool{}d adaptive_avg_pool{}d"

_BATCH_NORMS = """
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
"""
_WITHOUT_HALF_KERNELS = """
    grid_sampler grid_sampler_2d grid_sampler_3d quantile nanquantile histc _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa stft inverse pinverse cholesky cholesky_solve cholesky_inverse triangular_solve det logdet
    slogdet svd qr geqrf ormqr matrix_exp
"""
_FUNCTIONS = "normalize softmin local_response_norm weight_norm _weight_norm _weight_norm_interface renorm"
"""These mostly reach a program as their parts, which still know the function that they came from."""

RECORDS = [
    *batch_norm.RECORDS,
    *for_aten("softmax _softmax _safe_softmax log_softmax _log_softmax", along_dim, precision="full"),
    *for_aten("cumsum cumprod logcumsumexp", along_dim, precision="full"),
    *for_aten("sort argsort topk", along_dim, gives_positions=True),
    *for_aten("glu", along_dim),
    *for_aten("layer_norm rms_norm", layer_norm, precision="full"),
    *for_aten("group_norm", per_sample, precision="full"),
    *for_aten("instance_norm", instance_norm, precision="full"),
    *for_aten("batch_norm", decompose=batch_norm.decompose, precision="full"),
    *for_aten(_BATCH_NORMS, decompose=batch_norm.decompose),
    *for_aten(_FUNCTIONS + _WITHOUT_HALF_KERNELS, precision="full"),
    *for_aten(_family(_POOLS + _AVERAGES + " upsample_nearest{}d upsample_linear{}d", 1), partial(along_last, count=1)),
    *for_aten(
        _family(_POOLS + _AVERAGES + " upsample_nearest{}d upsample_bilinear{}d", 2), partial(along_last, count=2)
    ),
    *for_aten("upsample_bicubic2d", partial(along_last, count=2)),
    *for_aten("tril triu", partial(along_last, count=2), keep_samples=rewrites.triangle),
    *for_aten(_family(_POOLS + " upsample_nearest{}d upsample_trilinear{}d", 3), partial(along_last, count=3)),
    *for_aten(_family(_AVERAGES, 3), partial(along_last, count=3), precision="full"),
    *for_aten("pixel_shuffle pixel_unshuffle", partial(along_last, count=3)),
]

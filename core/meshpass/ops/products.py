"""The matrix product of operators that loop over products themselves, which a kernel pass may choose."""

from __future__ import annotations

from collections.abc import Callable

import torch

Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, bool], object]


def matrix_product(name: str) -> Product:
    """A function `(left, right, out, adds)` that writes or adds `left @ right` to `out`, which may be wider.

    `name` is that of an operator, as `namespace::name`, or empty for torch's own kernels.
    """
    namespace, _, operator = name.partition("::")
    return getattr(getattr(torch.ops, namespace), operator).default if name else _plain


def _plain(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor, adds: bool) -> object:
    if out.dtype is not left.dtype:
        return (out.add_ if adds else out.copy_)(left @ right)
    return out.addmm_(left, right) if adds else torch.mm(left, right, out=out)

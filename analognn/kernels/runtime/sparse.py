"""Sparse tensors. Noise reaches the zeros too, so effects work on dense values and hand the layout back."""

from __future__ import annotations

import torch
from torch import Tensor

_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
SPARSE = frozenset((torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, *_BLOCKED))


def dense(x: Tensor) -> Tensor:
    return x.to_dense() if x.layout in SPARSE else x


def in_layout_of(like: Tensor, y: Tensor) -> Tensor:
    """The dense `y` in the layout of `like`. It stores what `like` stores, and whatever else is not zero."""
    if like.layout not in SPARSE or y.layout in SPARSE:
        return y
    stored = like.detach().to_sparse()
    mask = y.detach().to_sparse(stored.sparse_dim())
    result = y.sparse_mask((mask + stored.to(y.dtype) if y.shape == like.shape else mask).coalesce())
    if like.is_sparse:
        return result
    blocks = like.values().shape[-2:] if like.layout in _BLOCKED else None
    return result.to_sparse(layout=like.layout, blocksize=blocks)

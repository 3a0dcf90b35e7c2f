"""Telling whether a layer still has the weights that something was derived from."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

from analognn.graph import Product
from analognn.graph.introspect import gathered
from analognn.hardware.functorch_support import ONE_CHIP, on_plain_tensors
from analognn.kernels.reductions import digest_of
from analognn.kernels.runtime.sparse import dense

_SLAB = 2**20  # elements that are copied and hashed at a time
_MAX_KNOWN = 4096
_known: dict[bytes, int] = {}  # fingerprints, by a hash of their matrix's digest


def trained_weights(product: Product) -> Tensor:
    """The values whose change makes a new chip. A computed weight also changes with the splices on its sources."""
    if product.parameter is not None:
        return dense(product.read())
    pairs = zip(product.sources, product.storage.sources, strict=True)
    return torch.cat([dense(gathered(source, owner)).flatten() for source, (owner, _) in pairs])


@on_plain_tensors(ONE_CHIP)
def fingerprint_of(matrix: Tensor) -> int:
    """Checkpoints store it, so it is a standard hash. That is slow, and is worked out once for each quick digest."""
    if (digest := digest_of(matrix)) is None:
        return _hashed(matrix)
    key = hashlib.blake2b(repr(digest[:-1]).encode() + digest[-1]).digest()
    if (known := _known.get(key)) is None:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        known = _known[key] = _hashed(matrix)
    return known


def _hashed(matrix: Tensor) -> int:
    dtype, state = torch.complex64 if matrix.is_complex() else torch.float32, hashlib.blake2b(digest_size=7)
    matrix = torch.atleast_1d(matrix.detach())
    for slab in matrix.split(max(_SLAB * len(matrix) // max(matrix.numel(), 1), 1)):
        state.update(slab.to("cpu", dtype, copy=True).contiguous().numpy(force=True).data)  # or FSDP could not free it
    return int.from_bytes(state.digest())

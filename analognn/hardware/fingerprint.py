"""Telling whether a layer still has the weights that something was derived from."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

from analognn.graph import Product
from analognn.graph.introspect import gathered
from analognn.hardware.functorch_support import ONE_CHIP, on_plain_tensors
from analognn.kernels.runtime.sparse import dense


def trained_weights(product: Product) -> Tensor:
    """The values whose change makes a new chip. A computed weight also changes with the splices on its sources."""
    if product.parameter is not None:
        return dense(product.read())
    pairs = zip(product.sources, product.storage.sources, strict=True)
    return torch.cat([dense(gathered(source, owner)).flatten() for source, (owner, _) in pairs])


@on_plain_tensors(ONE_CHIP)
def fingerprint_of(matrix: Tensor) -> int:
    dtype = torch.complex64 if matrix.is_complex() else torch.float32
    values = matrix.detach().to("cpu", dtype, copy=True).contiguous().numpy(force=True)  # or FSDP could not free it
    return int.from_bytes(hashlib.blake2b(values.data, digest_size=7).digest())

"""Telling whether a layer still has the weights that something was derived from."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

from analognn.graph import Product
from analognn.hardware.functorch_support import ONE_CHIP, on_plain_tensors
from analognn.kernels.runtime.sparse import dense


def trained_weights(product: Product) -> Tensor:
    """The values whose change makes a new chip. A computed weight also changes with the splices on its sources."""
    if product.parameter is not None:
        return dense(product.read())
    return torch.cat([dense(source.detach()).flatten() for source in product.sources])


@on_plain_tensors(ONE_CHIP)
def fingerprint_of(matrix: Tensor) -> int:
    dtype = torch.complex64 if matrix.is_complex() else torch.float32
    values = matrix.detach().to("cpu", dtype).contiguous().numpy(force=True)
    return int.from_bytes(hashlib.blake2b(values.data, digest_size=7).digest())

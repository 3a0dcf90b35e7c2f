"""The remedy for a convolution with a large kernel, such as the first layer of an image model.

An image is nearly constant across such a kernel. A filter for edges cancels that constant, but the errors of its
devices do not, and they can drown the edge. Their share is linear in each channel's mean over the patch. So it is
measured on the chip, and taken off digitally at a small part of the layer's cost.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from analognn.graph import Product
from analognn.graph.introspect import LayerCall
from analognn.hardware.adaptation import Adaptation, patch_work
from analognn.hardware.deployment.padding import Padding

PATCHES = "patch means"
_SHARE = 0.05  # the most digital work that it may take, as a share of the layer's own


def has_large_patches(product: Product) -> bool:
    is_plain_convolution = len(product.shape) > 2 and product.groups == 1 and not product.transposed
    return is_plain_convolution and patch_work(product) <= _SHARE * product.rows * product.outputs


class PatchMeans:
    """Computes layers digitally, and on the way regresses the error of some on the means of their patches."""

    def __init__(self, modules: Mapping[Any, Product]) -> None:
        self._modules = modules
        self._sums: dict[Any, list[Tensor]] = {}

    def __call__(self, call: LayerCall, padding: Padding) -> Tensor:
        module: Any = call.layer.module
        digital, product = call.digital(), call.product
        if module in self._modules and digital.isfinite().all():
            centre = None if module.digital_corrections is None else module.digital_corrections.centre
            x = call.x if centre is None else (call.x - product.per_output(centre)).to(call.x.dtype)
            box = torch.eye(product.channels).to(x).repeat_interleave(product.rows_per_channel, 1)
            means, ideal, actual = (
                padding.vectors(one, product).to("cpu", torch.float64)
                for one in (product(x, box / product.rows_per_channel), digital, call.on_chip())
            )
            if len(means) > 1:
                means, ideal, actual = (one - one.mean(0) for one in (means, ideal, actual))
                sums = [
                    means.T @ means,
                    means.T @ ideal,
                    means.T @ actual,
                    (ideal * actual).sum(),
                    ideal.square().sum(),
                ]
                earlier = self._sums.get(module)
                self._sums[module] = sums if earlier is None else list(map(torch.add, sums, earlier))
        return digital

    def finish(self) -> None:
        for module, (gram, with_ideal, with_actual, common, power) in self._sums.items():
            if power > 0 and gram.trace() > 0:
                error = with_actual - with_ideal * common / power  # what all outputs have lost is left to the gains
                ridge = 1e-4 * gram.diagonal().mean() * torch.eye(len(gram), device="cpu")
                module.set_corrections(module.digital_corrections or Adaptation())
                module.digital_corrections.measure(
                    module,
                    self._modules[module],
                    patches=-torch.linalg.solve(gram + ridge, error).T.float().contiguous(),
                )

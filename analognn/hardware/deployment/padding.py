"""Which vectors of a layer's input stand for padding, by the masks among a batch's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from analognn.graph import Product
from analognn.graph.introspect import LayerCall


class Padding:
    """A mask is `[batch, positions]`. At padding, an "attention_mask" is 0 and torch's "padding_mask" is not.

    A tensor has padding if its leading axes have the sizes of a mask, in either order or flattened.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._masks: list[tuple[Tensor, bool]] = []  # where there is signal, and whether time is likely to come first
        for name, mask in arguments.items():
            if isinstance(mask, Tensor) and mask.ndim == 2 and name.endswith(("attention_mask", "padding_mask")):
                is_torch = name.endswith("padding_mask")
                if not (real := mask == 0 if is_torch else mask != 0).all():
                    self._masks.append((real, is_torch))

    def vectors(self, x: Tensor, product: Product | None = None) -> Tensor:
        """An input or result as `[vectors, channels]`, without padding. Without `product`, channels come last."""
        x = x if product is None else x.movedim(product.channel_dim, -1)
        real = self._real(x.shape[:-1], product)
        return x.reshape(-1, x.shape[-1]) if real is None else x[real.to(x.device)]

    def removed(self, call: LayerCall) -> LayerCall:
        """The same call without padding, or `call` itself if it has none. A convolution's becomes the mean input."""
        x = call.x.movedim(dim := call.product.channel_dim, -1)
        if (real := self._real(x.shape[:-1], call.product)) is None:
            return call
        vectors = x[real := real.to(x.device)]
        return call._replace(x=vectors if dim == -1 else x.where(real[..., None], vectors.mean(0)).movedim(-1, dim))

    def _real(self, shape: torch.Size, product: Product | None) -> Tensor | None:
        owner = None if product is None else product.storage.owner
        time_first = isinstance(owner, nn.MultiheadAttention | NonDynamicallyQuantizableLinear)
        fitting = []
        for mask, may_be_time_first in self._masks:
            if shape == (mask.numel(),):
                fitting.append((mask.T if time_first else mask).flatten())
                continue
            orders = [one for one in ((mask.T, mask) if time_first else (mask, mask.T)) if one.shape == shape]
            fitting += orders if may_be_time_first and not time_first else orders[:1]
        # Where sizes coincide and several fit, it is safer to lose some signal than to take padding for it.
        return torch.stack(fitting).all(0) if fitting else None

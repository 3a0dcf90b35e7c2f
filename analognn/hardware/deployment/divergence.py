"""How far a network's output is from the digital model's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analognn.graph.introspect import flatten
from analognn.hardware.deployment.padding import Padding

_VOCABULARY = 10_000  # entries of an embedding, from which on it is taken for a language model's
_MOST = 2**26  # elements of one output that are compared
_AT_ONCE = 2**20


class Outputs(NamedTuple):
    """What is compared of one call's result. Each tensor is `[vectors, values]`."""

    tensors: list[Tensor]
    are_logits: bool

    @property
    def measure(self) -> str:
        return "KL divergence" if self.are_logits else "relative error"


def outputs_of(result: Any, padding: Padding, model: nn.Module, most: int = _MOST) -> Outputs:
    """The logits, if the result names some or spans a vocabulary. Otherwise its other tensors, but no loss."""
    named = result.items() if isinstance(result, Mapping) else ()
    logits = [value for key, value in named if str(key).endswith("logits") and isinstance(value, Tensor)]
    tensors = [one for one in logits or flatten(result)[0] if one.is_floating_point() or one.is_complex()]
    tensors = [torch.atleast_1d(one.to_dense()) for one in [one for one in tensors if one.ndim] or tensors]
    tensors = [one for one in tensors if one.numel()]
    if not logits:
        words = {one.num_embeddings for one in model.modules() if isinstance(one, nn.Embedding)}
        logits = [one for one in tensors[:1] if one.shape[-1] in words and one.shape[-1] >= _VOCABULARY]
    # With more axes, as in segmentation, the classes are not the last.
    are_logits = bool(logits) and all(one.shape[-1] > 1 and one.ndim <= 3 for one in logits)
    rows = [padding.vectors(one) for one in (logits if are_logits else tensors)]
    return Outputs([one[:: math.ceil(one.numel() / most) or 1].clone() for one in rows], are_logits)


class Divergence:
    """Adds up over batches. For logits it is the mean KL divergence in nats, and otherwise ‖error‖ / ‖digital‖."""

    def __init__(self) -> None:
        self._error = self._size = 0.0
        self._of_logits = False

    def add(self, actual: Outputs, digital: Outputs) -> None:
        self._of_logits = digital.are_logits
        for ours, theirs in _pairs(actual.tensors, digital.tensors):
            wide = torch.promote_types(theirs.dtype, torch.float32)
            ours, theirs = ours.to(wide), theirs.to(wide)
            if digital.are_logits:
                ours, theirs = ours.log_softmax(1), theirs.log_softmax(1)
            # What the digital model masks with an infinity, or fails on, is neither signal nor error.
            counts = theirs.isfinite()
            errors = theirs.exp() * (theirs - ours) if digital.are_logits else (ours - theirs).abs().square()
            self._error += float(errors.where(counts, 0).sum())
            self._size += len(theirs) if digital.are_logits else float(theirs.where(counts, 0).abs().square().sum())

    @property
    def value(self) -> float | None:
        """None if there was nothing to compare. A result that is not finite is infinitely far."""
        if not self._size:
            return None
        mean = max(self._error / self._size, 0.0) if math.isfinite(self._error) else math.inf
        return mean if self._of_logits else math.sqrt(mean)


def _pairs(actual: Sequence[Tensor], digital: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """In pieces. A result whose shape depends on its values, such as a detector's boxes, cannot be compared."""
    pairs: list[tuple[Tensor, Tensor]] = []
    for ours, theirs in zip(actual, digital, strict=False):
        if ours.shape == theirs.shape:
            rows = max(_AT_ONCE // theirs.shape[1], 1)
            pairs += zip(ours.split(rows), theirs.split(rows), strict=True)
    return pairs

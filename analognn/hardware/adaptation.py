"""The digital corrections that `adapt` puts round one layer's chip.

    x ─▶ − centre ─▶ ÷ scale ─▶ rotate ─▶ chip ─▶ + ─▶ × gain + offset ─▶ y
             └──── the digital channels, and W·centre ────┘

The chip holds the weights with the inverse of the scale and the rotation, so on a perfect chip all but the gain and the
offset cancel. The trained weights are never written: what the chip holds is derived from them in each call.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analognn._torch_private import is_plain_eager
from analognn.graph import GraphError, Product
from analognn.graph.introspect import (
    Imprint,
    LayerFacts,
    current_host,
    display,
    reports_changed_by,
    values_of,
    warn,
)
from analognn.hardware.fingerprint import fingerprint_of, trained_weights
from analognn.hardware.functorch_support import ONE_CHIP, on_plain_tensors
from analognn.hardware.statistics import wide
from analognn.kernels import derive, stream_id
from analognn.kernels.backends.kernel import is_plain
from analognn.kernels.reductions import same_bits

_IN_WORDS = {"centre": "centred", "scale": "scaled", "signs": "rotated", "patches": "patch means", "gain": "gains"}
LEFT_OUT = "gains left out"  # the topic of a warning
_MEASURED = ("patches", "gain", "offset", "measured_on")


class Adaptation(nn.Module):
    """Each correction is a buffer, which is None where it is not used. Only the others are in the `state_dict`."""

    centre: Tensor | None  # for each input channel
    scale: Tensor | None
    signs: Tensor | None  # ±1 for each input channel. With them, the channels of each group are rotated
    digital: Tensor | None  # the numbers of the channels that are multiplied digitally
    headroom: Tensor | None  # the factor on a range that follows each input vector
    # The rest make up for the errors of one chip, and are applied only to that.
    patches: Tensor | None  # [outputs, channels]: the factors on the means of a convolution's patch
    gain: Tensor | None  # for each output
    offset: Tensor | None
    measured_on: Tensor | None  # that chip's seed, its age in seconds, and a fingerprint of the layer

    def __init__(self, **corrections: Tensor) -> None:
        super().__init__()
        for name in ("centre", "scale", "signs", "digital", "headroom", *_MEASURED):
            self.register_buffer(name, corrections.get(name))
        self._kept: tuple[dict[str, Imprint], Tensor] | None = None  # the sources of the chip's matrix, and that
        self._printed: tuple[Imprint, int] | None = None  # the weights whose fingerprint was last taken, and that

    @classmethod
    def shaped_like(cls, state: Mapping[str, Tensor]) -> Adaptation:
        with torch.inference_mode(False):
            return cls(**{name: torch.empty_like(value) for name, value in state.items()})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kept": None, "_printed": None}

    def following(self, old: Adaptation | None) -> Adaptation:
        """A copy to take the place of `old`. It need not derive the chip's matrix again if that is the same."""
        new = copy.deepcopy(self)
        if old is not None:
            new._kept, new._printed = old._kept, old._printed
        return new

    def measure(self, layer: Any, product: Product, **corrections: Tensor) -> None:
        """Take corrections that were measured on the chip that `layer` is now."""
        for name, value in corrections.items():
            setattr(self, name, value)
        self.measured_on = torch.tensor(self._chip_of(layer, product), device="cpu")

    def forget_measured(self) -> bool:
        """Whether there was anything."""
        had_some = any(getattr(self, name) is not None for name in _MEASURED)
        for name in _MEASURED:
            setattr(self, name, None)
        return had_some

    def around(
        self, layer: Any, chip: Callable[..., Tensor], x: Tensor, matrix: Tensor, bias: Tensor | None, product: Product
    ) -> Tensor:
        """The layer's result, where `chip` computes a product as the layer does without corrections."""
        if any(buffer.device != matrix.device for buffer in self.buffers()):  # a checkpoint may come from elsewhere
            self.to(matrix.device)
        if x.shape[product.channel_dim] != product.channels:
            return product(x, matrix, bias)  # torch's error is the clearer
        if any(one is not None and len(one) != product.channels for one in (self.centre, self.scale, self.signs)):
            raise GraphError(f'"{display(layer.name)}" has other inputs than adapt fitted it to. Call adapt again.')
        centred = wide(x) if self.centre is None else wide(x) - product.per_output(self.centre)
        (held,) = layer.made_once("adapted", partial(self.for_the_chip, matrix, product))
        with reports_changed_by(partial(self._as_trained, layer, matrix, product)):
            y = chip(self._drive(centred, product).to(x.dtype), held, bias, product)
        total = wide(y)
        if self.digital is not None:
            channels = centred.index_select(product.channel_dim, self.digital).to(x.dtype)
            total = total + product(channels, by_channel(matrix, product)[0, :, self.digital].flatten(1))
        if self.centre is not None:  # a constant, which near the border of a padded image depends on the position
            constant = product.per_output(self.centre).expand(x.shape[product.channel_dim :])
            total = total + product(constant.to(x.dtype), matrix)
        if self._is_on_its_chip(layer, product):
            if self.patches is not None:
                size = product.rows_per_channel
                total = total + product(centred.to(x.dtype), self.patches.repeat_interleave(size, 1).to(x.dtype) / size)
            if self.gain is not None and self.offset is not None:
                total = torch.addcmul(product.per_output(self.offset), total, product.per_output(self.gain))
        return total.to(y.dtype)

    def _drive(self, x: Tensor, product: Product) -> Tensor:
        dim = product.channel_dim
        if (factor := self._factor(product, -1)) is not None:
            x = x * product.per_output(factor)
        if self.signs is not None:
            x = rotate(x.unflatten(dim, (product.groups, -1)), dim).flatten(dim - 1, dim)
        return x

    def _factor(self, product: Product, power: int) -> Tensor | None:
        """For each channel, its scale to this power, with its sign. It is 0 for a digital channel."""
        like = next((one for one in (self.scale, self.signs, self.digital) if one is not None), None)
        if like is None:
            return None
        factor = torch.ones(product.channels, device=like.device) if self.scale is None else wide(self.scale) ** power
        factor = factor if self.signs is None else factor * self.signs
        return factor if self.digital is None else factor.index_fill(0, self.digital, 0)

    def for_the_chip(self, matrix: Tensor, product: Product) -> tuple[Tensor]:
        if (factor := self._factor(product, 1)) is None:
            return (matrix,)
        if (matrix.requires_grad and torch.is_grad_enabled()) or not (is_plain_eager() and is_plain(matrix)):
            return (self._transformed(matrix, factor, product),)
        named = {"scale": self.scale, "signs": self.signs, "digital": self.digital, "matrix": matrix.detach()}
        sources = {name: one for name, one in named.items() if one is not None}
        kept = {} if self._kept is None else self._kept[0]
        if (
            self._kept is None
            or kept.keys() != sources.keys()
            or not all(map(Imprint.matches, kept.values(), sources.values()))
        ):
            with torch.inference_mode(False), torch.no_grad():
                copies = {name: Imprint(one, self.lasting_copy) for name, one in sources.items()}
                self._kept = copies, self._transformed(matrix, factor, product)
        return (self._kept[1],)

    def _transformed(self, matrix: Tensor, factor: Tensor, product: Product) -> Tensor:
        weights = by_channel(wide(matrix), product) * factor.view(product.groups, 1, -1, 1)
        weights = weights if self.signs is None else rotate(weights, 2)
        return weights.reshape(matrix.shape).to(matrix.dtype).contiguous()

    def _as_trained(self, layer: Any, matrix: Tensor, product: Product, held: Tensor) -> Tensor:
        """The weights that would give the model the same results as those that the chip holds."""
        weights = by_channel(wide(held), product)
        weights = weights if self.signs is None else rotate(weights, 2)
        if (factor := self._factor(product, -1)) is not None:
            factor = factor.view(product.groups, 1, -1, 1)
            weights = torch.where(factor == 0, by_channel(matrix.detach(), product), weights * factor)
        weights = weights.reshape(held.shape)
        if self._is_on_its_chip(layer, product):
            size = product.rows_per_channel
            weights = weights if self.patches is None else weights + self.patches.repeat_interleave(size, 1) / size
            weights = weights if self.gain is None else weights * self.gain[:, None]
        return weights.to(held.dtype)

    def lasting_copy(self, tensor: Tensor) -> Tensor:
        """A copy that nothing writes to. Where one is held here already, the layer can share it."""
        for kept in () if self._kept is None else (self._kept[1], self._kept[0]["matrix"].copy):
            if kept is not None and same_bits(kept, tensor):
                return kept
        return tensor.clone()

    def _chip_of(self, layer: Any, product: Product) -> list[int]:
        """A layer's name counts too, since its devices' errors follow from that."""
        seed, age = (layer.seed, int(layer.age)) if hasattr(layer, "chip_instance") else (0, 0)
        return [seed, age, derive(self._fingerprint(trained_weights(product)), stream_id(layer.name)) % 2**63]

    @on_plain_tensors(ONE_CHIP)
    def _fingerprint(self, weights: Tensor) -> int:
        if self._printed is None or not self._printed[0].matches(weights):
            with torch.inference_mode(False):
                self._printed = Imprint(weights, self.lasting_copy), fingerprint_of(weights)
        return self._printed[1]

    def _other_chip(self, layer: Any, product: Product) -> str | None:
        """How the chip differs from the one that was measured. Growing older is no difference, as on a real one."""
        if self.measured_on is None:
            return None
        (seed, age, weights), now = values_of(self.measured_on), self._chip_of(layer, product)
        if weights != now[2]:
            return "before its weights or its place in the model changed"
        if seed != now[0] or age > now[1]:
            return f"on the chip with seed {seed} at an age of {age} s, and this one has seed {now[0]} at {now[1]} s"
        return None

    def _is_on_its_chip(self, layer: Any, product: Product) -> bool:
        """Calibration and training may pass by the devices whose errors were measured."""
        if layer.calibration_asked is not None or layer.training:
            return False
        if (difference := self._other_chip(layer, product)) is None:
            return True
        # Once for the network, until `adapt` is called again.
        if (host := current_host.get()) is not None and LEFT_OUT not in host.said:
            host.said.add(LEFT_OUT)
            warn(
                f'adapt measured the output gains of "{display(layer.name)}" {difference}. So they are left out, and '
                "only the remedies for the inputs act. Call adapt again; with evaluate_chips, do that in the metric."
            )
        return False

    def added_to(self, facts: LayerFacts, layer: Any, product: Product) -> LayerFacts:
        unused = _MEASURED if self._other_chip(layer, product) else ()
        words = [word for name, word in _IN_WORDS.items() if getattr(self, name) is not None and name not in unused]
        count = 0 if self.digital is None else len(self.digital)
        if count:
            words.append(f"{count} of {product.channels} channels digital")
        works = (self.signs, rotation_work), (None if unused else self.patches, patch_work)
        return facts._replace(
            range=facts.range if self.headroom is None else f"{facts.range} × {float(self.headroom):.3g}",
            notes=(f"adapted: {', '.join(words)}",) if words else (),
            digital_rows=count * product.rows_per_channel,
            extra_work=sum(work(product) for one, work in works if one is not None),
        )


def rotate(x: Tensor, dim: int) -> Tensor:
    """The Hartley transform, a rotation of any size that spreads each element over all. It is its own inverse."""
    if x.is_complex():
        return torch.complex(rotate(x.real, dim), rotate(x.imag, dim))
    return _Rotation.apply(x, dim) if x.numel() else x


class _Rotation(torch.autograd.Function):
    """Its matrix is symmetric, so it is its own derivative. Autograd's way through complex numbers is much slower."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, dim: int) -> Tensor:
        half = torch.fft.rfft(x, dim=dim, norm="ortho")
        mirrored = half.narrow(dim, 1, x.shape[dim] - half.shape[dim])
        return torch.cat([half.real - half.imag, (mirrored.real + mirrored.imag).flip(dim)], dim)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.dim = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return rotate(grad, ctx.dim), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return rotate(tangent, ctx.dim)


def rotation_work(product: Product) -> float:
    """Multiply-accumulates for each input vector of the chip: n·log₂n for n channels, as in a fast transform."""
    stride = product.options.get("stride", 1)
    strides = list(stride) if isinstance(stride, list | tuple) else [stride]
    positions = 1 if product.transposed else math.prod(strides) ** ((len(product.shape) - 2) // len(strides))
    return positions * product.channels * math.log2(product.channels // product.groups)


def patch_work(product: Product) -> float:
    """The same for the means of a patch, and their factors."""
    return product.rows + product.channels * product.outputs


def by_channel(matrix: Tensor, product: Product) -> Tensor:
    """As `[groups, outputs, channels, kernel positions]`, the middle two within a group."""
    return matrix.reshape(product.groups, -1, product.channels // product.groups, product.rows_per_channel)

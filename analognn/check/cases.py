"""What is compared. A case runs on a device in a dtype, and gives named tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analognn import hardware, precision
from analognn import nn as effects
from analognn.graph import convert, noise_key
from analognn.kernels import Chain, normal, uniform

Case = Callable[[torch.device, torch.dtype], dict[str, Tensor]]
_SHAPE = 3, 5, 7, 43  # several blocks, the last one not full


def _effect(make: Callable[[], nn.Module], *operands: str, **numbers: float) -> Case:
    def run(device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        x, grad = (normal(_SHAPE, key, device="cpu").to(device, dtype) for key in (1, 2))
        given: dict[str, Any] = {name: uniform(_SHAPE[1:], 3, device="cpu").to(device, dtype) for name in operands}
        y = Chain(make()).to(device).run(x.requires_grad_(), [7], **given, **numbers)
        return {"result": y} | ({"gradient": torch.autograd.grad(y, x, grad)[0]} if y.requires_grad else {})

    return run


def _pulses(device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """The gradient is given, so that every device pulses the very same samples."""
    x, grad = (normal((24, size), size, device="cpu").to(device, dtype) for size in (6, 40))
    model = nn.Sequential(nn.Linear(6, 40, bias=False)).to(device, dtype)
    nn.init.zeros_(weight := model.get_parameter("0.weight"))
    update = hardware.TTv2(granularity=20, chopping=0.3)
    net = convert(model, hardware.PulsedCrossbar(hardware.SoftBounds(0.02, 1.0), update), x)
    with noise_key(5):
        net(x).backward(grad)
    torch.optim.SGD([weight], lr=0.5).step()
    return {"weights": weight}


EFFECTS: dict[str, Case] = {
    "Clamp": _effect(effects.Clamp),
    "GaussianNoise": _effect(partial(effects.GaussianNoise, 0.3)),
    "LaplaceNoise": _effect(partial(effects.LaplaceNoise, 0.3)),
    "UniformNoise": _effect(partial(effects.UniformNoise, 0.3)),
    "MultiplicativeNoise": _effect(partial(effects.MultiplicativeNoise, 0.3)),
    "PoissonNoise": _effect(partial(effects.PoissonNoise, 10)),
    "FixedMismatch": _effect(partial(effects.FixedMismatch, 0.2, 0.2, axis=1, seed=1)),
    "BinaryStep": _effect(effects.BinaryStep),
    "GaussianActivation": _effect(effects.GaussianActivation),
    "MeasuredCurve": _effect(partial(effects.MeasuredCurve, [-1, 0, 2], [0, 0.5, 0.1])),
    "LpNorm": _effect(partial(effects.LpNorm, 2, unit_max=True)),
    "ReducePrecision": _effect(partial(precision.ReducePrecision, 4)),
    "StochasticReducePrecision": _effect(partial(precision.StochasticReducePrecision, 4)),
    "Quantize": _effect(partial(precision.Quantize, 4)),
    "SmallFloat": _effect(partial(precision.SmallFloat, 4, 3)),
    "ReadNoise": _effect(partial(hardware.ReadNoise, 0.3), "power"),
    "IRDrop": _effect(partial(hardware.IRDrop, 500.0), "load", "exposed", rows=512.0),
    "DetectorNoise": _effect(partial(hardware.DetectorNoise, 1e-5)),
    "Pulses": _pulses,
}


class _Layers(nn.Module):
    """Side by side, so that a converter's level that one has rounded otherwise does not spread through the other."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(5, 8, 3), nn.Linear(43, 16)
        with torch.no_grad():
            for key, parameter in enumerate(self.parameters()):
                parameter.copy_(0.1 * normal(parameter.shape, key))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.convolution(x).flatten(), self.linear(x).flatten()])


def _chip(chip: Any) -> Case:
    def run(device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        model, x = _Layers().to(device, dtype), (0.5 * normal(_SHAPE, 11, device="cpu")).to(device, dtype)
        digital, net = copy.deepcopy(model), convert(model, chip, x)
        found: dict[str, Tensor] = {}
        with noise_key(5):
            # Evaluation comes first, while the weights are the same to the last bit on every device.
            if any(getattr(module, "ages", False) for module in net.modules()):
                hardware.drift(net, 86_400)
            with torch.no_grad():
                # Beside the whole result, the chip's own part is small enough to go unnoticed.
                found["error in evaluation"] = net.eval()(x).float() - digital(x).float()
            for stage in "first step", "step after calibration":
                net.train().zero_grad()
                y = net(given := x.clone().requires_grad_())
                y.backward(normal(y.shape, 12, device="cpu").to(y))
                found[f"error in the {stage}"] = y.float() - digital(x).float()
                grads = [one.grad.flatten() for one in (given, *model.parameters()) if one.grad is not None]
                found[f"gradients in the {stage}"] = torch.cat(grads)
                hardware.step(net)
                hardware.calibrate(net, [0.7 * x])
        return found

    return run


CHIPS: dict[str, Case] = {
    "SignalChain": _chip(hardware.SignalChain()),
    "SignalChain with gains": _chip(hardware.SignalChain(autorange=True)),
    "Crossbar": _chip(hardware.Crossbar(rows=16)),
    "Crossbar of ReRAM": _chip(hardware.Crossbar(device=hardware.ReRAM(), input_range="per_vector", stuck_off=0.02)),
    "Crossbar with its circuit": _chip(
        hardware.Crossbar(
            rows=32, wires=hardware.Wires(20, 20), weight_bits=7, slices=2, pass_bits=4, adc=hardware.SARADC()
        )
    ),
    "PulsedCrossbar": _chip(hardware.PulsedCrossbar(rows=32, cols=8)),
    "MZIMesh": _chip(hardware.MZIMesh()),
    "RingBank": _chip(hardware.RingBank()),
}

"""The same chip in other tools, and written by hand. Each function returns a model and its optimiser."""

import functools

import torch
from torch import nn

import analognn as ann

PRECISION, LEAKAGE = 16, 0.5
ADAM = functools.partial(torch.optim.Adam, lr=1e-3)
SGD = functools.partial(torch.optim.SGD, lr=1e-2)
PRODUCTS = nn.Linear, nn.Conv2d


class HandWritten(nn.Module):
    """A layer of the signal chain in plain torch, as a researcher would write it."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.std = layer, ann.nn.GaussianNoise.from_leakage(LEAKAGE, PRECISION).std

    def noisy(self, x):
        return x + self.std * torch.randn_like(x)

    def rounded(self, x):
        x = x.clamp(-1, 1)
        return x + ((x * PRECISION).round() / PRECISION - x).detach()

    def forward(self, x):
        with torch.no_grad():
            errors = [self.noisy(self.rounded(p)) - p for p in self.layer.parameters()]
        weight, bias = (p + error for p, error in zip(self.layer.parameters(), errors, strict=True))
        product = nn.functional.linear if weight.ndim == 2 else nn.functional.conv2d
        return self.rounded(self.noisy(product(self.noisy(self.rounded(x)), weight, bias)))


def by_hand(model, x):
    net = nn.Sequential(*(HandWritten(layer) if isinstance(layer, PRODUCTS) else layer for layer in model))
    return net, ADAM(net.parameters())


def analogvnn(model, x, own_layers=False):
    """With `own_layers`, its `Linear` and `GeLU` stand for torch's. It has no convolution."""
    from analogvnn.nn.activation.Gaussian import GeLU
    from analogvnn.nn.Linear import Linear
    from analogvnn.nn.module.FullSequential import FullSequential
    from analogvnn.nn.noise.GaussianNoise import GaussianNoise
    from analogvnn.nn.normalize.Clamp import Clamp
    from analogvnn.nn.precision.ReducePrecision import ReducePrecision
    from analogvnn.parameter.PseudoParameter import PseudoParameter

    def noise():
        return GaussianNoise(leakage=LEAKAGE, precision=PRECISION)

    def shaping():
        return Clamp(), ReducePrecision(precision=PRECISION)

    def own(layer):
        if own_layers and isinstance(layer, nn.Linear):
            linear = Linear(layer.in_features, layer.out_features)
            linear.load_state_dict(layer.state_dict())
            return linear.to(x.device)
        return GeLU() if own_layers and isinstance(layer, nn.GELU) else layer

    layers = []
    for layer in model:
        is_product = isinstance(layer, PRODUCTS)
        layers += [*shaping(), noise(), own(layer), noise(), *shaping()] if is_product else [own(layer)]
    net, weights = FullSequential(), FullSequential()
    net.add_sequence(*layers)
    weights.add_sequence(*shaping(), noise())
    net.compile(device=x.device)
    weights.compile(device=x.device)
    PseudoParameter.parametrize_module(net, transformation=weights)
    net.loss_function = nn.functional.cross_entropy

    def backpropagate(logits, labels):  # `loss.backward()` would stop at its last detached edge
        net.loss(logits, labels)
        net.backward()

    net.backpropagate = backpropagate
    return net, ADAM(net.parameters())


def _as_our_crossbar(config):
    """The settings that both of IBM's kits spell alike, as in `Crossbar(read_noise=0, ir_drop=0)`."""
    config.mapping.max_input_size = 512
    config.forward.inp_res = config.forward.out_res = 2**8 - 2
    config.forward.out_bound, config.forward.out_noise = 10.0, 0.04
    config.modifier.std_dev, config.clip.sigma = 0.05, 2.5
    config.pre_post.input_range.enable = True
    config.pre_post.input_range.init_from_data = 1  # so that the steps that are timed learn the range
    return config


def aihwkit(model, x):
    from aihwkit.nn.conversion import convert_to_analog
    from aihwkit.optim import AnalogSGD
    from aihwkit.simulator.configs import TorchInferenceRPUConfig
    from aihwkit.simulator.parameters import enums

    config = _as_our_crossbar(TorchInferenceRPUConfig())
    config.mapping.max_output_size = 0
    config.mapping.weight_scaling_omega = 1.0
    config.mapping.weight_scaling_columnwise = config.mapping.out_scaling_columnwise = True
    config.forward.bound_management = enums.BoundManagementType.NONE
    config.forward.noise_management = enums.NoiseManagementType.NONE
    config.modifier.type, config.clip.type = enums.WeightModifierType.ADD_NORMAL, enums.WeightClipType.LAYER_GAUSSIAN
    net = convert_to_analog(model, config).to(x.device)
    return net, AnalogSGD(net.parameters(), **SGD.keywords)


def aihwkit_lightning(model, x):
    from aihwkit_lightning.nn.conversion import convert_to_analog
    from aihwkit_lightning.optim import AnalogOptimizer
    from aihwkit_lightning.simulator.configs import TorchInferenceRPUConfig
    from aihwkit_lightning.simulator.parameters import enums

    config = _as_our_crossbar(TorchInferenceRPUConfig())
    config.forward.out_noise_per_channel = True
    config.modifier.noise_type = enums.WeightNoiseInjectionType.ADD_NORMAL_PER_CHANNEL
    config.clip.type = enums.WeightClipType.LAYER_GAUSSIAN
    net = convert_to_analog(model, config).to(x.device)
    return net, AnalogOptimizer(torch.optim.SGD, net.analog_layers, net.parameters(), **SGD.keywords)

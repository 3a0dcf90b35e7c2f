"""A network with every kind of edit. `python -m tests.workflows.saved_networks FOLDER` writes it as a fixture."""

import sys

import torch
from torch import nn

import analognn as ann
from analognn.hardware import PCM, Crossbar, MeasuredDevice, MZIMesh, RingBank, SignalChain

X = torch.arange(8 * 2 * 4 * 4.0).sin().view(8, 2, 4, 4) + 1


def model():
    layers = [nn.Linear(size, 6) for size in (12, 6, 6, 6)]
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), *layers, nn.ReLU()).eval()


def halved(grad, call):
    return grad / 2


def network():
    torch.manual_seed(0)
    net = ann.convert(model(), Crossbar(rows=8, device=PCM(drift=2)), X, only=["0", "4"])
    for path, chip in ("5", SignalChain(autorange=True)), ("6", MZIMesh(size=4)), ("7", RingBank()):
        net = ann.convert(net, chip, X, only=path)
    ann.hardware.configure(net, only="4", adc_bits=6, device=MeasuredDevice([1, 30], [0.2, 0.5]))
    ann.hardware.program(net, 5)
    ann.hardware.drift(net, 3600)
    ann.hardware.calibrate(net, [X], adc=True)
    ann.hardware.adapt(net, X.split(4), progress=False)
    net.replace("8", lambda old: nn.Sequential(nn.PReLU(), old))
    net.splice(ann.after("2"), ann.precision.Quantize(6, nn.Parameter(torch.tensor(0.8))), ann.nn.Clamp(-0.7, 2))
    net.splice(ann.before(["5", "6"]), ann.nn.GaussianNoise(0.1)).modules[1].std = 0.02
    net.splice(ann.between("1", "2"), ann.nn.MeasuredCurve([-2, 0, 2], [-1, 0, 3]))
    net.splice(ann.param("5.weight"), ann.nn.FixedMismatch(0.1, axis="all"))
    net.splice(ann.on_chip("0", "sums"), ann.nn.StraightThrough(ann.nn.UniformNoise(0.1)))
    net.splice(ann.grad(ann.after("4")), ann.precision.SmallFloat(4, 3))
    net.detach(ann.after("4"))
    net.set_backward("6", ann.nn.FeedbackAlignment())
    net.set_backward("2", halved)
    net.route(ann.after("7"), ann.after("4"), nn.Linear(6, 6))
    return net


def behaviour(net):
    """Its output and its gradients, in evaluation."""
    with ann.noise_key(1):
        y = net.eval()(X)
        grads = torch.autograd.grad(y.square().sum(), list(net.source.parameters()), materialize_grads=True)
    return torch.cat([one.flatten() for one in (y.detach(), *grads)])


if __name__ == "__main__":
    ann.save(net := network(), sys.argv[1])
    with open(f"{sys.argv[1]}/behaviour.txt", "w", encoding="utf-8") as file:
        file.write("".join(f"{value:.7g}\n" for value in behaviour(net).tolist()))

"""The corrections round a layer, against plain PyTorch: on a perfect chip they cancel."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.graph import converted_layers
from analognn.hardware import Crossbar, MZIMesh, RingBank, SignalChain
from analognn.hardware.adaptation import Adaptation, rotate
from tests.graph.helpers import loss_of
from tests.graph.zoo import ZOO

LAYERS = {
    "linear": (lambda: nn.Linear(7, 5), (3, 2, 7)),
    "one vector": (lambda: nn.Linear(7, 5, bias=False), (7,)),
    "empty": (lambda: nn.Linear(7, 5), (0, 7)),
    "padded": (lambda: nn.Conv2d(6, 4, 3, stride=2, padding=1), (2, 6, 5, 7)),
    "unbatched": (lambda: nn.Conv2d(6, 4, (1, 3), padding="same", dilation=2), (6, 5, 7)),
    "groups": (lambda: nn.Conv1d(6, 4, 3, groups=2, padding=2, padding_mode="circular"), (2, 6, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 4, 3, stride=2, output_padding=1), (2, 6, 3, 3)),
    "transposed groups": (lambda: nn.ConvTranspose1d(6, 4, 2, groups=2), (2, 6, 3)),
}


def correct(net, **more):
    """Put random corrections of every kind for the inputs on each layer."""
    for layer in converted_layers(net):
        count = layer.product.channels
        given = {"centre": torch.randn(count), "scale": torch.randn(count).exp(), "signs": torch.randn(count).sign()}
        digital = {"digital": torch.tensor([0, count - 1]).unique()} if layer.product.groups == 1 else {}
        layer.module.set_corrections(Adaptation(**given, **digital, **more).to(layer.product.sources[0].dtype))
    return net


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_on_a_perfect_chip_a_layer_and_its_gradients_are_the_digital_ones(name, training, engine):
    build, shape = LAYERS[name]
    model, x = nn.Sequential(build()).double().train(training), torch.randn(shape).double().requires_grad_()
    net = correct(ann.convert(model, Crossbar.ideal(rows=5), x))
    net.engine = engine
    y, expected, wanted = net(x), model(x), [x, *model.parameters()]
    grad = torch.randn_like(y)
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, wanted, grad), torch.autograd.grad(expected, wanted, grad))
    with torch.no_grad():
        assert_close(net(x), expected)


@pytest.mark.parametrize("name", ["gpt2", "attention", "loose_products", "lstm", "parametrized"])
@pytest.mark.parametrize("chip", [Crossbar.ideal(), SignalChain.ideal(), MZIMesh.ideal(size=4)], ids=type)
def test_they_cancel_in_whole_models_and_on_every_chip(name, chip):
    model, make = ZOO[name]()
    args, kwargs = make(3)
    net = correct(ann.convert(model.eval(), chip, args, kwargs))
    assert_close(loss_of(net(*args, **kwargs)), loss_of(model(*args, **kwargs)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("size", [1, 2, 6, 7])
def test_the_rotation_is_the_hartley_transform(size):
    angles, eye = 2 * np.pi * np.outer(range(size), range(size)) / size, torch.eye(size).double().requires_grad_()
    assert_close(rotate(eye, 1), torch.tensor(np.cos(angles) + np.sin(angles)) / math.sqrt(size))
    assert torch.autograd.gradgradcheck(lambda x: rotate(x, 0) ** 2, eye)


def test_the_chip_follows_the_weights_however_they_are_written():
    model, x = nn.Sequential(nn.Linear(8, 4)).eval(), torch.randn(5, 8)
    net = correct(ann.convert(model, Crossbar.ideal(device=ann.hardware.PCM(0, 0, 0)), x))
    with torch.no_grad():
        net(x)
        model[0].weight.data.mul_(-2)
        assert_close(net(x), model(x), atol=1e-4, rtol=0)
        converted_layers(net)[0].module.digital_corrections.scale.data.mul_(torch.rand(8) + 1)
        assert_close(net(x), model(x), atol=1e-4, rtol=0)


def test_a_backward_rule_gets_the_chip_s_weights_in_the_model_s_terms():
    model, x = nn.Sequential(nn.Linear(8, 4)).eval(), torch.randn(8, 8, requires_grad=True)
    net, seen = correct(ann.convert(model, Crossbar.ideal(device=ann.hardware.PCM()), x)), []
    net.set_backward("0", lambda grad, call: seen.append(call.params["weight"]) or grad @ seen[0])
    net(x).sum().backward()
    with torch.no_grad():
        response = (net(torch.eye(8)) - net(torch.zeros(8, 8))).T
    assert_close(seen[0], response, atol=1e-4, rtol=0)
    assert not torch.allclose(response, model[0].weight, atol=1e-3)


def test_the_phases_that_are_read_are_those_of_the_corrected_weights():
    model, x, scale = nn.Sequential(nn.Linear(4, 3)), torch.randn(2, 4), torch.tensor([1.0, 2.0, 3.0, 0.5])
    net, twin = (ann.convert(copy.deepcopy(model), RingBank(), x) for _ in range(2))
    converted_layers(net)[0].module.set_corrections(Adaptation(scale=scale))
    twin.source[0].weight.data *= scale
    assert_close(ann.hardware.read_phases(net), ann.hardware.read_phases(twin))


def test_digital_work_is_counted():
    model, x = nn.Sequential(nn.Conv2d(16, 8, 3, stride=2, padding=1)), torch.randn(1, 16, 8, 8)
    net = correct(ann.convert(model, Crossbar(), x), patches=torch.zeros(8, 16))
    whole, rotation, patches = 16 * 144 * 8, 64 * 16 * 4, 16 * (144 + 16 * 8)
    assert net.summary().analog_share == pytest.approx(whole * 14 / 16 / (whole + rotation + patches))
    assert "2 of 16 channels digital" in net.summary()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast(dtype):
    model, x = nn.Sequential(nn.Linear(16, 4)).eval(), torch.randn(9, 16)
    net, expected = correct(ann.convert(model, Crossbar.ideal(), x)), model(x)
    with torch.autocast("cpu", dtype):
        assert_close(net(x), expected.to(dtype), atol=0.15, rtol=0)
    assert_close(net.to(dtype)(x.to(dtype)), expected.to(dtype), atol=0.15, rtol=0)


def test_per_sample_gradients_through_torch_func():
    model, x = nn.Sequential(nn.Linear(8, 4)).eval(), torch.randn(5, 8)
    net = correct(ann.convert(model, Crossbar.ideal(), x))
    ours, theirs = (torch.vmap(torch.func.grad(lambda v, m=one: m(v).square().sum()))(x) for one in (net, model))
    assert_close(ours, theirs, atol=1e-4, rtol=0)

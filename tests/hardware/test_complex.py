"""Complex weights and signals: a mesh holds them, the other chips refuse them, and effects see both parts."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import analognn as ann
from analognn.hardware import Crossbar, MZIMesh, RingBank, SignalChain, configure
from analognn.hardware.photonics.detector import BOLTZMANN, CHARGE


class FromParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.real, self.imag = nn.Parameter(torch.randn(5, 6)), nn.Parameter(torch.randn(5, 6))

    def forward(self, x):
        return F.linear(x, torch.complex(self.real, self.imag))


class Adjoint(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 6, dtype=torch.cfloat))

    def forward(self, x):
        return x.conj() @ self.weight.mH


LAYERS = {
    "linear": (lambda: nn.Linear(6, 5, dtype=torch.cfloat), (3, 6), torch.cfloat),
    "double": (lambda: nn.Linear(6, 5, dtype=torch.cdouble), (3, 6), torch.cdouble),
    "convolution": (lambda: nn.Conv1d(4, 6, 3, groups=2, dtype=torch.cfloat), (2, 4, 7), torch.cfloat),
    "computed": (FromParts, (3, 6), torch.cfloat),
    "adjoint": (Adjoint, (3, 6), torch.cfloat),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("make", "shape", "dtype"), LAYERS.values(), ids=LAYERS)
def test_an_ideal_mesh_is_the_complex_layer(make, shape, dtype, training):
    model, x = make(), torch.randn(shape, dtype=dtype, requires_grad=True)
    twin, net = copy.deepcopy(model), ann.convert(model, MZIMesh.ideal(size=4, train_blocks=1), x).train(training)
    for _ in range(2):
        y, expected = net(x), twin(x)
        assert_close(y, expected)
        ours = torch.autograd.grad(y.abs().sum(), [x, *model.parameters()])
        assert_close(ours, torch.autograd.grad(expected.abs().sum(), [x, *twin.parameters()]))
        for parameter in (*model.parameters(), *twin.parameters()):  # the chip must follow the imaginary part too
            parameter.data = parameter.data.conj().resolve_conj()


@pytest.mark.parametrize("training", [False, True])
def test_a_mesh_has_the_same_error_in_both_parts_and_keeps_the_phase(training):
    layer, eye = nn.Linear(64, 64, bias=False, dtype=torch.cfloat), torch.eye(64, dtype=torch.cfloat)
    net = ann.convert(layer, MZIMesh(size=8, power=None, train_blocks=16), eye).train(training)
    weight, used = layer.weight.detach(), net(eye).detach().T
    error = (used - weight) / weight.abs().square().mean().sqrt()
    assert 0.02 < error.real.std() < 0.3 and 0.9 < error.imag.std() / error.real.std() < 1.1
    assert (used * weight.conj()).sum().angle().abs() < 0.01


def test_each_quadrature_has_the_noise_of_its_own_detectors():
    layer, x = nn.Linear(1, 1, bias=False, dtype=torch.cfloat), torch.ones(100_000, 1, dtype=torch.cfloat)
    layer.weight.data.fill_(1j)
    chip = MZIMesh.ideal(size=2, power=1e-4)
    error = torch.view_as_real(ann.convert(layer, chip, x).eval()(x).detach() - 1j)[:, 0]
    current = chip.power * chip.responsivity  # half of the oscillator and half of the signal reach each pair
    variance = chip.bandwidth * (2 * CHARGE * current + 4 * BOLTZMANN * chip.temperature / chip.load) / current**2
    assert_close(error.T.cov() / variance, torch.eye(2), rtol=0, atol=0.02)


@pytest.mark.parametrize("make", [lambda: nn.Linear(6, 5, dtype=torch.cfloat), FromParts], ids=["held", "computed"])
@pytest.mark.parametrize(
    "chip",
    [Crossbar(), Crossbar.ideal(out_noise=0.1), Crossbar.ideal(clip_sigma=2), SignalChain(), RingBank.ideal()],
    ids=range(5),
)
def test_the_other_chips_refuse_complex_weights_by_name(chip, make):
    model = nn.Sequential()
    model.add_module("mixer", make())
    with pytest.raises(ann.GraphError, match=r'"mixer.*" has complex weights.*MZIMesh.*skip='):
        ann.convert(model, chip, torch.randn(3, 6, dtype=torch.cfloat))


@pytest.mark.parametrize(("chip", "setting"), [(Crossbar, {"out_noise": 0.1}), (SignalChain, {"precision": 4})])
def test_an_ideal_chip_takes_complex_weights_until_it_is_given_an_imperfection(chip, setting):
    layer, x = nn.Linear(256, 128, dtype=torch.cfloat), torch.randn(3, 256, dtype=torch.cfloat)
    net = ann.convert(layer, chip.ideal(), x)
    assert_close(net(x), layer(x))
    configure(net, **setting)
    with pytest.raises(ann.GraphError, match="complex weights"):
        net(x)


def spliced(effect, z):
    net = ann.record(nn.Sequential(nn.Identity()), z)
    net.splice(ann.after("0"), effect)
    return net


@pytest.mark.parametrize(
    ("effect", "function"),
    [
        (ann.nn.Clamp(), lambda x: x.clamp(-1, 1)),
        (ann.precision.ReducePrecision(4), lambda x: x + ((4 * x).round() / 4 - x).detach()),
        (ann.precision.SmallFloat(5, 10), lambda x: x + (x.half().float() - x).detach()),
        (ann.precision.Quantize(2, "max"), lambda x: x + ((x / x.abs().max()).round() * x.abs().max() - x).detach()),
    ],
    ids=["clamp", "precision", "float", "converter"],
)
def test_converters_act_on_the_real_and_the_imaginary_part(effect, function, engine):
    z = torch.randn(50, dtype=torch.cfloat, requires_grad=True)
    net = spliced(effect, z)
    net.engine = engine
    y, expected = net(z), torch.complex(function(z.real), function(z.imag))
    assert_close(y, expected)
    seed = torch.randn_like(y)
    assert_close(torch.autograd.grad(y, z, seed), torch.autograd.grad(expected, z, seed))


def test_noise_is_independent_in_the_two_parts():
    z = torch.zeros(100_000, dtype=torch.cfloat)
    noise = torch.view_as_real(spliced(ann.nn.GaussianNoise(2.0), z)(z))
    assert_close(noise.T.cov(), 4 * torch.eye(2), rtol=0, atol=0.08)


@pytest.mark.parametrize(
    "effect",
    [ann.nn.PoissonNoise(10), ann.nn.FixedMismatch(0.1, axis=0), ann.nn.MeasuredCurve([0, 1], [0, 1])],
    ids=lambda effect: type(effect).__name__,
)
def test_an_effect_on_real_signals_refuses_complex_ones(effect):
    z = torch.ones(3, dtype=torch.cfloat)
    with pytest.raises(ann.GraphError, match=rf"At after\(0\), {type(effect).__name__} is defined for real signals"):
        spliced(effect, z)(z)

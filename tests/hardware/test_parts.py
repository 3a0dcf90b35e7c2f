"""Each part of a crossbar can be swapped from outside, and is never skipped, not even on an otherwise ideal chip."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.hardware import (
    Crossbar,
    CrossbarArray,
    InputCoding,
    InputRange,
    ReadOut,
    UpdateRule,
    WeightMapping,
    calibrate,
    configure,
    setting,
)
from analognn.kernels import use_backend

LAYERS = {"linear": (lambda: nn.Linear(12, 3), (6, 12)), "convolution": (lambda: nn.Conv1d(4, 3, 3), (2, 4, 6))}


@pytest.fixture(autouse=True, scope="module")
def _uncompiled():
    with use_backend("torch"):
        yield


@pytest.fixture(params=LAYERS)
def case(request):
    make, shape = LAYERS[request.param]
    return make().double(), torch.randn(shape, dtype=torch.float64, requires_grad=True)


def with_part(method, part):
    return dataclass(frozen=True)(type("Swapped", (Crossbar,), {method: lambda self: part(self)}))


def with_weight(layer, weight):
    twin = copy.deepcopy(layer)
    twin.weight.data = weight.detach()
    return twin


def test_a_range(case):
    class Halved(InputRange):
        def measure(self, x, product):
            return super().measure(x, product) / 2

    layer, x = case
    net = ann.convert(layer, with_part("build_range", Halved).ideal(dac_bits=24), x)
    calibrate(net, [torch.ones_like(x)])
    assert_close(net(x), layer(x.clamp(-0.5, 0.5)), atol=1e-6, rtol=0)


def test_configure_keeps_the_trained_range_when_a_setting_swaps_the_part(case):
    class Doubled(InputRange):
        def measure(self, x, product):
            return 2 * super().measure(x, product)

    @dataclass(frozen=True)
    class Chip(Crossbar):
        doubled: bool = False

        def build_range(self):
            return (Doubled if self.doubled else InputRange)(self)

    layer, x = case
    net = ann.convert(layer, Chip.ideal(dac_bits=24), x)
    calibrate(net, [torch.full_like(x, 0.25)])
    parameters = list(net.parameters())
    configure(net, doubled=True)
    assert all(a is b for a, b in zip(parameters, net.parameters(), strict=True))
    assert_close(net(x), layer(x.clamp(-0.5, 0.5)), atol=1e-6, rtol=0)


def test_a_mapping(case):
    class Signs(WeightMapping):
        def to_conductances(self, weights, low, high):
            return super().to_conductances(weights.sign(), low, high)

    layer, x = case
    net = ann.convert(layer, with_part("build_mapping", Signs).ideal(), x).eval()
    peaks = layer.weight.abs().amax(tuple(range(1, layer.weight.ndim)), keepdim=True)
    assert_close(net(x), with_weight(layer, layer.weight.sign() * peaks)(x))


class TwoPhases(InputCoding):
    def passes(self, x, limit):
        return [(x.relu(), limit), (x - x.relu(), limit)]


@pytest.mark.parametrize("settings", [{}, {"out_bound": 1e6, "rows": 5}], ids=["one product", "tiles"])
def test_the_passes_of_a_coding_add_up_to_the_layer(case, settings):
    layer, x = case
    net = ann.convert(layer, with_part("build_coding", TwoPhases).ideal(**settings), x)
    wrt = [x, *layer.parameters()]
    assert_close(*((y := f(x), torch.autograd.grad(y.sin().sum(), wrt))[0:2] for f in (net, layer)))


def test_each_pass_is_read_out_on_its_own():
    layer, x = nn.Linear(2, 1, bias=False), torch.tensor([[1.0, -0.75]])
    nn.init.ones_(layer.weight)
    assert ann.convert(layer, Crossbar.ideal(out_bound=0.5), x)(x).item() == 0.25
    assert ann.convert(layer, with_part("build_coding", TwoPhases).ideal(out_bound=0.5), x)(x).item() == 0.5 - 0.5


def test_an_array_sets_each_of_its_three_products(case, engine):
    class Odd(CrossbarArray):
        def forward(self, *arguments):
            return [2 * sums for sums in super().forward(*arguments)]

        def backward(self, grads, x, matrix, tiles):
            return super().backward(grads, x, matrix.sign(), tiles)

        def accumulate(self, grads, x, matrix, tiles):
            return super().accumulate(grads, x, matrix, tiles).sign()

    layer, x = case
    net = ann.convert(layer, with_part("build_array", Odd).ideal(rows=5), x)
    net.engine = engine
    y, seed = net(x), torch.randn_like(layer(x))
    assert_close(y, with_weight(layer, 2 * layer.weight)(x))
    grad_x, grad_weight = torch.autograd.grad(y, (x, layer.weight), seed)
    assert_close(grad_x, torch.autograd.grad(with_weight(layer, layer.weight.sign())(x), x, seed)[0])
    assert_close(grad_weight, torch.autograd.grad(layer(x), layer.weight, seed)[0].sign())
    net.engine = "static"
    with pytest.raises(ann.GraphError, match="Odd has products of its own"):
        torch.func.grad(lambda x: net.eval()(x).sum())(x)


class Averaged(ReadOut):
    def read(self, convert, sums, total):
        mean = sum(convert(sums) for _ in range(self.chip.reads)) / self.chip.reads
        return mean if total is None else total + mean


@dataclass(frozen=True)
class Averaging(Crossbar):
    reads: int = setting(4, off=1, at_least=1)

    def build_read_out(self):
        return Averaged(self)


def test_a_read_out_with_a_setting_of_its_own():
    layer, x = nn.Linear(4, 50), torch.zeros(400, 4)
    nn.init.ones_(layer.weight)
    net = ann.convert(layer, Averaging.ideal(out_noise=0.1), x)
    calibrate(net, [torch.ones(1, 4)])
    for reads in 1, 4, 16:
        configure(net, reads=reads)
        assert (net(x) - layer.bias).std().item() == pytest.approx(0.1 / reads**0.5, rel=0.02)
    assert Crossbar.from_dict(Averaging(reads=3).to_dict()) == Averaging(reads=3)


@pytest.mark.parametrize("computed", [False, True])
def test_an_update_rule(case, computed):
    class Positive(UpdateRule):
        def after_step(self, weight):
            weight.clamp_(min=0)

    layer, x = case
    expected = with_weight(layer, layer.weight.relu())(x)
    layer = nn.utils.parametrizations.weight_norm(layer) if computed else layer
    net = ann.convert(layer, with_part("build_update_rule", Positive).ideal(), x)
    net(x).sum().backward()
    torch.optim.SGD(net.parameters(), lr=0).step()
    assert_close(net(x), expected)


def test_an_effect_gets_the_column_sums_that_it_names():
    class Loaded(ann.nn.Elementwise):
        def formula(self, x, noise, load):
            return load

    @dataclass(frozen=True)
    class Chip(Crossbar):
        def output_effects(self):
            return [Loaded()]

    layer, x = nn.Linear(12, 3, bias=False), torch.randn(6, 12)
    assert_close(ann.convert(layer, Chip.ideal(rows=5), x)(x), x.abs() @ layer.weight.abs().T)


class Headroom(InputRange):
    def __init__(self, chip):
        super().__init__(chip)
        self.factor = chip.headroom

    def measure(self, x, product):
        return self.factor * super().measure(x, product)


@dataclass(frozen=True)
class Imperfect(Crossbar):
    headroom: float = 1.0
    mismatch: float = 0.1

    def build_range(self):
        return Headroom(self)

    def input_effects(self):
        return [*super().input_effects(), nn.PReLU()]

    def output_effects(self):
        return [*super().output_effects(), ann.nn.FixedMismatch(self.mismatch, axis=-1)]


@pytest.mark.parametrize("settings", [{"headroom": 8.0}, {"mismatch": 0.3}, {"out_noise": 0.0}, {"dac_bits": None}])
def test_configure_gives_the_chip_that_convert_would_and_keeps_what_was_trained_or_drawn(settings):
    model, x, results = nn.Sequential(nn.Linear(12, 3)).double(), torch.randn(6, 12).double(), []
    for chip, later in (Imperfect(), settings), (Imperfect(**settings), {}):
        torch.manual_seed(1)
        net = ann.convert(model, chip, x).eval()
        slope = next(module.weight for module in net.modules() if isinstance(module, nn.PReLU))
        slope.data.fill_(0.7)
        configure(net, **later)
        assert any(parameter is slope for parameter in net.parameters())
        with ann.noise_key(1):
            results.append(net(x))
    assert_close(*results, rtol=0, atol=0)

"""Both cores behind `convert`."""

import copy
import dataclasses
import io
import math

import pytest
import torch
from torch import nn

import analognn as ann
from analognn.hardware import MZIMesh, RingBank, configure, drift, program, read_phases
from analognn.kernels import use_backend

cores = pytest.mark.parametrize("core", [MZIMesh, RingBank])


@pytest.fixture(autouse=True)
def _no_compiling():
    with use_backend("torch"):
        yield


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x)[0]


LAYERS = {
    "linear": lambda: (nn.Linear(19, 18), torch.randn(3, 19)),
    "convolution": lambda: (nn.Conv2d(3, 5, 3, padding=1), torch.randn(2, 3, 5, 5)),
    "attention": lambda: (Attention(), torch.randn(2, 4, 6)),
    "vector": lambda: (nn.Linear(5, 1, bias=False), torch.randn(5)),
    "grouped": lambda: (nn.Conv1d(8, 6, 5, groups=2, dilation=2, padding_mode="reflect"), torch.randn(8, 12)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), torch.randn(2, 4, 3, 3)),
}
FIXED = [(MZIMesh, "heater_error"), (MZIMesh, "splitter_error"), (RingBank, "detuning_error")]
FRESH = [(MZIMesh, "phase_noise"), (MZIMesh, "power"), (RingBank, "detuning_noise"), (RingBank, "power")]
EXACT = [(MZIMesh, "phase_bits"), (MZIMesh, "crosstalk"), (RingBank, "detuning_bits"), (RingBank, "full_scale")]
EXACT += [(MZIMesh, "loss_db"), *((core, bits) for core in (MZIMesh, RingBank) for bits in ("dac_bits", "adc_bits"))]


def only(core, setting):
    return core.ideal(**{setting: getattr(core(), setting) or {"dac_bits": 6, "adc_bits": 10}.get(setting, 1.0)})


def quiet(core):
    """Every imperfection but those drawn for each call."""
    return core(**{setting: getattr(core.ideal(), setting) for kind, setting in FRESH if kind is core})


@cores
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-11)])
def test_an_ideal_core_equals_the_digital_layer(core, kind, dtype, tolerance):
    model, x = LAYERS[kind]()
    model, x = model.to(dtype), x.to(dtype).requires_grad_()
    results = []
    for module in (model, ann.convert(model, core.ideal(), x)):
        y = module(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def test_the_lists_of_imperfections_are_complete():
    listed = {(core, f.name) for core in (MZIMesh, RingBank) for f in dataclasses.fields(core) if "off" in f.metadata}
    assert listed == {*FIXED, *FRESH, *EXACT, (MZIMesh, "correction")}  # a remedy


@pytest.mark.parametrize(("core", "setting"), FIXED + FRESH + EXACT)
@pytest.mark.parametrize("kind", ["linear", "convolution", "attention"])
def test_each_imperfection_alone_changes_the_result(core, setting, kind):
    model, x = LAYERS[kind]()
    net = ann.convert(model, only(core, setting), x)
    for training in (True, False):
        with torch.set_grad_enabled(training):
            net.train(training)
            assert 1e-3 < (net(x) - model(x)).norm() / model(x).norm() < 0.6


@pytest.mark.parametrize(("core", "setting"), FIXED + FRESH + EXACT)
def test_fixed_errors_follow_the_seed_and_noise_follows_the_call(core, setting):
    model, x = LAYERS["linear"]()
    net = ann.convert(model, only(core, setting), x).eval()
    assert torch.equal(net(x), net(x)) == ((core, setting) not in FRESH)
    results = []
    for seed in (0, 1, 0):
        program(net, seed=seed)
        with ann.noise_key(3):
            results.append(net(x))
    assert torch.equal(results[0], results[1]) == ((core, setting) not in FIXED)
    assert torch.equal(results[0], results[2])


@cores
@pytest.mark.parametrize("kind", ["vector", "grouped", "transposed"])
def test_the_defaults_work_on_every_kind_of_product_and_both_engines(core, kind):
    model, x = LAYERS[kind]()
    net = ann.convert(model, core(), x)
    with ann.noise_key(1):
        static = net(x)
        net.engine = "stepwise"
        torch.testing.assert_close(net(x), static)
    assert 1e-4 < (static - model(x)).norm() / model(x).norm() < 0.7


@cores
def test_two_layers_with_equal_weights_have_errors_of_their_own(core):
    layer, x = LAYERS["linear"]()

    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = layer, copy.deepcopy(layer)

        def forward(self, x):
            return self.a(x) - self.b(x)

    assert ann.convert(Twins(), quiet(core), x)(x).abs().max() > 1e-3


@cores
def test_evaluation_follows_changed_weights_and_settings(core):
    model, x = LAYERS["linear"]()
    net = ann.convert(model, quiet(core), x).eval()
    net(x)
    model.weight.data.neg_()  # leaves no trace in the version counter
    assert torch.equal(net(x), ann.convert(model, quiet(core), x).eval()(x))
    configure(net, size=5)
    assert torch.equal(net(x), ann.convert(model, quiet(core).replace(size=5), x).eval()(x))
    configure(net, power=1e-5)
    assert not torch.equal(net(x), net(x))


@cores
def test_a_saved_or_copied_chip_is_the_same_chip(core):
    model, x = LAYERS["linear"]()
    weight = model.weight.detach().clone()
    net = ann.convert(model, quiet(core), x).eval()
    program(net, seed=5)
    expected = net(x)
    file = io.BytesIO()
    torch.save(net.state_dict(), file)
    fresh = ann.convert(LAYERS["linear"]()[0], quiet(core), x).eval()
    fresh(x)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(fresh(x), expected) and torch.equal(copy.deepcopy(net)(x), expected)
    assert torch.equal(model.weight, weight)


@cores
def test_inputs_get_their_gradient_through_the_chip_and_weights_straight_through(core):
    model, x = nn.Linear(19, 18, bias=False), torch.randn(3, 19, requires_grad=True)
    net = ann.convert(model, quiet(core), x)
    grad = torch.randn(3, 18)
    net(x).backward(grad)
    torch.testing.assert_close(x.grad, grad @ net(torch.eye(19)).T)
    torch.testing.assert_close(model.weight.grad, grad.T @ x)


@cores
def test_nan_reaches_the_outputs_that_it_reaches_in_torch(core):
    model, x = LAYERS["convolution"]()
    net = ann.convert(model, core(), x)
    model.weight.data[1, 0, 0, 0], x[0, 0, 0, 0], x[1, 0, 4, 4] = math.nan, math.nan, math.inf
    assert torch.equal(net(x).isnan(), model(x).isnan()) and torch.equal(net(x).isinf(), model(x).isinf())


@cores
def test_half_precision_autocast_and_empty_batches_work(core):
    model, x = LAYERS["linear"]()
    net, expected = ann.convert(model, core.ideal(power=1e-3), x), model(x)
    assert net(x[:0]).shape == (0, 18)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = net(x)
    for y in (mixed, net.bfloat16()(x.bfloat16())):
        torch.testing.assert_close(y, expected.bfloat16(), atol=0.06, rtol=0)


@cores
def test_training_on_the_chip_learns(core):
    x = torch.randn(64, 8)
    target = (x[:, 0] * x[:, 1] > 0).long()
    net = ann.convert(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2)), core(size=8), x)
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), target).backward()
        optimizer.step()
    assert (net.eval()(x).argmax(1) == target).float().mean() > 0.9


@cores
def test_descriptions_check_their_values_and_survive_a_dict(core):
    hardware = core(size=4, power=None)
    assert ann.hardware.Description.from_dict(hardware.to_dict()) == hardware
    with pytest.raises(ValueError, match="size=0"):
        core(size=0)


def test_photonic_cores_do_not_age_and_other_chips_have_no_phases():
    model, x = LAYERS["linear"]()
    with pytest.raises(ValueError, match="age"):
        drift(ann.convert(model, RingBank(), x), 100)
    with pytest.raises(ValueError, match="no layer on an MZIMesh or a RingBank"):
        read_phases(ann.convert(model, ann.hardware.SignalChain(), x))

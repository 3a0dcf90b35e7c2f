"""The analog forward and backward products."""

import copy

import pytest
import torch
from torch import nn

import analognn as ann
from analognn.hardware import PCM, ConstantStep, PulsedCrossbar, drift
from tests.hardware.pulsed.rig import Rig

FREE = ConstantStep.ideal(step=0.001, bound=10.0)
QUIET = PulsedCrossbar(FREE, out_noise=0.0)
WEIGHTS, GRAD = [[0.5, -0.2, 0.1], [0.3, 0.4, -0.6]], torch.tensor([[0.002, -0.0007]])


def backward(net, x, grad):
    x = x.clone().requires_grad_()
    net(x).backward(grad)
    return x.grad


def rounded(x, bits, bound):
    top = 2 ** (bits - 1) - 1
    return (x.clamp(-bound, bound) / bound * top).round() * bound / top


def through_tile(x, weights):
    scale = x.abs().amax(-1, keepdim=True)
    return scale * rounded(rounded(x / scale, 7, 1) @ weights.T, 9, 12)


def test_the_backward_product_scales_a_small_gradient_into_its_converters():
    found = backward(Rig(QUIET, WEIGHTS).net, torch.ones(1, 3), GRAD)
    assert found[0].tolist() == pytest.approx([0.00075294, -0.00065882, 0.00065882], abs=1e-8)


def test_each_direction_has_its_own_settings():
    x, weights = torch.tensor([[0.3, -0.71, 0.2]]), torch.tensor(WEIGHTS)
    net = Rig(QUIET.replace(backward_dac_bits=None, backward_adc_bits=None), WEIGHTS).net
    assert torch.allclose(backward(net, x, GRAD), GRAD @ weights) and torch.allclose(net(x), through_tile(x, weights))
    net = Rig(PulsedCrossbar.ideal(device=FREE, backward_dac_bits=7, backward_adc_bits=9), WEIGHTS).net
    assert torch.allclose(backward(net, x, GRAD), through_tile(GRAD, weights.T)) and torch.equal(net(x), x @ weights.T)


@pytest.mark.parametrize("training", [True, False])
def test_noise_follows_each_vectors_size_and_a_zero_vector_has_none(training):
    net = Rig(PulsedCrossbar.ideal(out_noise=0.06, backward_out_noise=0.2), torch.zeros(1000, 1000)).net.train(training)
    signal = torch.tensor([[0.0], [1e-12], [5.0]]).expand(3, 1000)
    for found, noise in (net(signal), 0.06), (backward(net, torch.ones(3, 1000), signal), 0.2):
        assert not found[0].any() and (found[1:].double().std(1) / signal[1:, 0]).tolist() == pytest.approx(
            [noise] * 2, 0.08
        )


@pytest.mark.parametrize(("size", "managed"), [(64, 65.12941), (512, 384)])
def test_only_the_forward_product_repeats_a_vector_that_clipped_and_no_gradient_is_masked(size, managed):
    rig, x = Rig(QUIET, torch.full((size, size), 0.5)), torch.full((2, size), 2.0)
    x[1, 1:] = 0  # this one does not clip
    assert rig.net(x)[:, 0].tolist() == pytest.approx([managed, 2 * 11 * 12 / 255])
    assert backward(rig.net, x, torch.full((2, size), 2.0)).unique().tolist() == [24]
    assert torch.equal(rig.weight.grad[0], 2 * x.sum(0))
    ann.hardware.configure(rig.net, bound_management=False)
    assert rig.net(x)[0, 0] == 24


def test_each_tile_has_its_own_scales_and_converters():
    weights, x, grad = torch.randn(6, 10).clamp(-1, 1), torch.randn(5, 10), torch.randn(5, 6)
    net = Rig(QUIET.replace(rows=5, cols=3), weights).net
    expected = sum(map(through_tile, x.chunk(2, 1), weights.chunk(2, 1)))
    assert torch.allclose(net(x), expected, atol=1e-5) and "4 of 5 × 3" in str(net.summary())
    expected = sum(map(through_tile, grad.chunk(2, 1), weights.T.chunk(2, 1)))
    assert torch.allclose(backward(net, x, grad), expected, atol=1e-5)


def test_each_patch_of_a_convolution_is_a_vector():
    model, x = nn.Sequential(nn.Conv2d(2, 3, 3, stride=2, padding=1, bias=False)), torch.randn(2, 2, 6, 6)
    weights, grad = model[0].weight.detach().flatten(1), torch.randn(2, 3, 3, 3)
    net, options = ann.convert(model, QUIET, x), {"kernel_size": 3, "stride": 2, "padding": 1}
    expected = through_tile(nn.functional.unfold(x, **options).mT, weights).mT
    assert torch.allclose(net(x).flatten(2), expected, atol=1e-5)
    expected = nn.functional.fold(through_tile(grad.flatten(2).mT, weights.T).mT, 6, **options)
    assert torch.allclose(backward(net, x, grad), expected, atol=1e-5)


class First(nn.Module):
    def __init__(self, inner, inputs=1):
        super().__init__()
        self.inner, self.inputs = inner, inputs

    def forward(self, x):
        return self.inner(*[x] * self.inputs)[0]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        return self.layer(self.layer(x).relu_())


LAYERS = {
    "linear": (lambda: nn.Linear(6, 5), (2, 3, 6)),
    "one vector": (lambda: nn.Linear(6, 5), (6,)),
    "twice": (Twice, (4, 6)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, dilation=2, padding="same", groups=2), (2, 4, 7)),
    "conv2d": (lambda: nn.Conv2d(3, 4, (2, 3), stride=(2, 1), padding=1, padding_mode="reflect"), (2, 3, 5, 4)),
    "one image": (lambda: nn.Conv2d(3, 3, 3, groups=3), (3, 5, 4)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (2, 2, 3, 3, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1, groups=2), (2, 4, 3, 2)),
    "attention": (lambda: First(nn.MultiheadAttention(6, 2), 3), (3, 2, 6)),
    "lstm": (lambda: First(nn.LSTM(6, 4, bidirectional=True)), (3, 2, 6)),
    "gru": (lambda: First(nn.GRU(6, 4)), (3, 2, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_fine_pulses_on_exact_tiles_make_the_step_of_torch(name, engine):
    build, shape = LAYERS[name]
    model, x = nn.Sequential(build()), torch.randn(shape)
    digital, start = copy.deepcopy(model), nn.utils.parameters_to_vector(model.parameters()).detach()
    device, update = ConstantStep.ideal(step=2e-5, bound=10.0), ann.hardware.PulsedSGD(1023)
    net = ann.convert(model, PulsedCrossbar.ideal(device=device, update=update, rows=4, cols=3), x)
    net.engine, grad = engine, torch.randn_like(digital(x))
    assert torch.allclose(net(x), digital(x), atol=1e-5)
    assert torch.allclose(backward(net, x, grad), backward(digital, x, grad), atol=1e-5)
    for one in net, digital:
        torch.optim.SGD(one.parameters(), lr=2e-3).step()
    found, expected = (nn.utils.parameters_to_vector(one.parameters()) - start for one in (model, digital))
    assert 1e-3 < (found - expected).norm() / expected.norm() < 0.15
    assert all(row["pulses"] for row in ann.hardware.count_pulses(net))


def test_the_sites_show_both_products_in_their_tiles_units():
    net, x = Rig(QUIET, WEIGHTS).net, torch.tensor([[3.0, -1.0, 2.0]])
    step, weights = ann.explain(net, lambda y: (y * GRAD).sum(), x), torch.tensor(WEIGHTS)
    inputs, sums = (ann.on_chip("0", point) for point in ("inputs", "sums"))
    assert torch.allclose(step.value(inputs), rounded(x / 3, 7, 1))
    assert torch.allclose(step.value(sums), rounded(x / 3, 7, 1) @ weights.T)
    assert torch.allclose(step.grad(sums), rounded(GRAD / 0.002, 7, 1))
    assert torch.allclose(step.grad(inputs), rounded(GRAD / 0.002, 7, 1) @ weights)
    assert torch.equal(step.value(ann.on_chip("0", "weights")), weights) and not step.stops
    assert ann.hardware.count_pulses(net)[0]["steps"] == 0


class Shift(nn.Module):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def forward(self, x):
        return x + self.amount


def test_a_splice_in_the_backward_product_acts_before_its_adc_and_leaves_the_update_alone():
    rig, x = Rig(QUIET, WEIGHTS), torch.ones(1, 3)
    rig.net.splice(ann.grad(ann.on_chip("0", "inputs")), Shift(1.0))
    rig.net.splice(ann.grad(ann.on_chip("0", "sums")), ann.nn.Clamp(-0.1, 0.1))
    expected = 0.002 * rounded(torch.tensor([[0.1, -0.1]]) @ torch.tensor(WEIGHTS) + 1, 9, 12)
    assert torch.allclose(backward(rig.net, x, GRAD), expected) and torch.allclose(rig.weight.grad, GRAD.T @ x)
    scaler, given = torch.amp.GradScaler("cpu", 1024.0), x.clone().requires_grad_()
    scaler.scale((rig.net(given) * GRAD).sum()).backward()
    assert torch.allclose(given.grad / 1024, expected)


def test_a_parameter_that_is_spliced_in_gets_its_true_gradient_and_a_stop_stops_the_pulses():
    rig, x = Rig(PulsedCrossbar.ideal(), WEIGHTS), torch.tensor([[3.0, -1.0, 2.0]])
    rig.net.splice(ann.on_chip("0", "sums"), Shift(nn.Parameter(torch.zeros(2))))
    rig.net(x).backward(GRAD)
    assert torch.allclose(list(rig.net.parameters())[-1].grad, 3 * GRAD)
    rig.net.detach(ann.on_chip("0", "sums"))
    rig.net.zero_grad()
    with pytest.warns(UserWarning, match="without any gradient"):
        assert backward(rig.net, x, GRAD) is None and rig.weight.grad is None


@pytest.mark.parametrize("point", ["inputs", "weights", "sums"])
def test_an_open_site_changes_no_bit(point):
    found, x, grad = [], 1 + torch.rand(4, 70), torch.randn(4, 6)
    for is_open in False, True:
        rig = Rig(PulsedCrossbar(cols=4), torch.full((6, 70), 0.4))
        if is_open:
            rig.net.splice(
                ann.grad(ann.on_chip("0", point)) if point == "weights" else ann.on_chip("0", point), Shift(0)
            )
        with ann.noise_key(3):
            found.append([rig.net(x), backward(rig.net, x, grad), rig.step(x, grad)])
    assert all(map(torch.equal, *found))


def test_the_backward_graph_shows_the_backward_converters():
    net = Rig(PulsedCrossbar(backward_adc_bits=5, backward_dac_bits=4), WEIGHTS).net
    graphs = ann.explain(net, torch.sum, torch.ones(1, 3)).to_dict()["graphs"]
    stages = {
        way: [
            (one["name"], one["label"])
            for node in graph["nodes"]
            for one in node["inside"].get("0", {"nodes": []})["nodes"]
        ]
        for way, graph in graphs.items()
    }
    for way, dac, adc in ("forward", 7, 9), ("backward", 4, 5):
        assert [f"bits={dac}" in dict(stages[way])["DAC"], f"bits={adc}" in dict(stages[way])["ADC"]] == [True, True]
    flow = [name for name, _ in reversed(stages["backward"]) if name not in ("devices", "weights")]
    assert flow == ["DAC", "array", "noise", "ADC", "inputs"]
    assert "backward_outputs" in str(net.schedule)


def test_trained_weights_drift_and_are_compensated():
    rig, x = (
        Rig(PulsedCrossbar.ideal(device=ConstantStep(), ageing=PCM(0, 1, 0)), torch.rand(40, 50) / 4),
        torch.eye(50),
    )
    trained = rig.step(torch.randn(4, 50), 0.01 * torch.randn(4, 40)).T
    assert torch.equal(rig.net.eval()(x), trained)
    drift(rig.net, 86_400)
    exponents = -(rig.net(x) / trained).log() / torch.tensor(86_420 / 20).log()
    assert 0.049 <= exponents.mean() < 0.07 and torch.equal(rig.weight.T, trained)
    ann.hardware.configure(rig.net, drift_compensation=True)
    assert rig.net(x).abs().sum().item() == pytest.approx(trained.abs().sum().item(), rel=1e-5)
    assert not torch.allclose(rig.net(x), trained, atol=1e-3) and torch.equal(rig.net.train()(x), trained)


def test_weights_far_beyond_the_bounds_are_warned_of_and_only_training_clips_the_model():
    with pytest.warns(UserWarning, match="weights of up to 3, but its devices hold only -1 to 1"):
        rig = Rig(PulsedCrossbar.ideal(), [[3.0, -0.5]])
        assert rig.net.eval()(torch.eye(2)).flatten().tolist() == [1, -0.5]
    assert rig.weight.tolist() == [[3, -0.5]] and rig.step([[0.0, 0.0]], [[0.0]]).tolist() == [[1, -0.5]]


def test_what_needs_a_derivative_of_the_backward_pass_is_refused():
    net, x = Rig(QUIET, WEIGHTS).net, torch.ones(1, 3, requires_grad=True)
    with pytest.raises(ann.GraphError, match="create_graph"):
        torch.autograd.grad(net(x).sum(), x, create_graph=True)
    with pytest.raises(ann.GraphError, match=r"torch\.func"):
        torch.func.grad(lambda x: net(x).sum())(x)

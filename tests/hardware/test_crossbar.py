"""The tile against closed forms, and against a plain transcription of the formulas on unfolded inputs."""

import copy
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import analognn as ann
from analognn.hardware import PCM, Crossbar, IRDrop, MeasuredDevice, ReRAM, calibrate, drift
from analognn.hardware.tiles import cut
from analognn.kernels import use_backend


@pytest.fixture(autouse=True, scope="module")
def _uncompiled():
    with use_backend("torch"):
        yield


def linear(weight, chip, limit=1.0):
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, dtype=weight.dtype)
    layer.weight.data.copy_(weight)
    x = weight.new_full((1, weight.shape[1]), limit)
    net = ann.convert(layer, chip, x).eval()
    calibrate(net, [x])
    return net


def quantize(x, bits, bound):
    step = bound / (2 ** (bits - 1) - 1)
    x = x.clamp(-bound, bound)
    return x + (step * torch.round(x / step) - x).detach()


def reference(x, weight, bias, chip, limit):
    """Noiseless tiles, for `x` of shape [vectors, rows]."""
    x = quantize(x / limit, chip.dac_bits, 1)
    count = -(-x.shape[1] // chip.rows)
    y = bias
    for part, tile in zip(x.tensor_split(count, 1), weight.tensor_split(count, 1), strict=True):
        scale, n = tile.detach().abs().amax(1), tile.shape[1]
        w = tile / scale[:, None]
        a = 1.75e-6 * n * part.abs() @ w.abs().T
        position = 1 - (1 - torch.arange(n, dtype=x.dtype) / n) ** 2
        drop = chip.ir_drop * (0.5 * a - 0.2 * a**2 + 0.05 * a**3) * ((part * position) @ w.T)
        y = y + limit * scale * quantize(part @ w.T - drop.detach(), chip.adc_bits, chip.out_bound)
    return y


def assert_same_with_gradients(net, layer, x, expect):
    results = []
    for function in (net, expect):
        y = function(x)
        direction = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)
        results.append((y, torch.autograd.grad(y, (x, *layer.parameters()), direction)))
    assert_close(*results)


def test_rows_are_split_evenly_with_the_larger_tiles_first():
    assert [cut(784, 512), cut(512, 512), cut(1025, 512), cut(9, None)] == [(392, 392), (512,), (342, 342, 341), (9,)]


def test_the_converters_have_the_published_levels():
    one = torch.ones(1, 1)
    assert linear(one, Crossbar.ideal(dac_bits=8))(0.3 * one).item() == pytest.approx(0.2992126)
    adc = linear(one, Crossbar.ideal(adc_bits=8))
    assert adc(torch.tensor([[3.3], [0.05], [-11.0]])).flatten().tolist() == pytest.approx([3.3070866, 0.0787402, -10])


@pytest.mark.parametrize(
    ("rows", "w", "x", "drop"), [(512, 1, 1, 65.47832), (512, 0.25, 0.5, 1.19393), (64, 1, 1, 0.15068)]
)
def test_ir_drop_has_the_published_size(rows, w, x, drop):
    ideal = torch.tensor([rows * w * x], dtype=torch.float64)
    exposed = w * x * IRDrop.exposure(rows, ideal).sum()
    assert (ideal - IRDrop()(ideal, load=ideal, exposed=exposed, rows=rows)).item() == pytest.approx(drop, abs=1e-5)
    if w == 1:  # a layer scales its largest weight to 1
        net = linear(ideal.new_full((1, rows), 0.3), Crossbar.ideal(ir_drop=1))
        assert rows - net(ideal.new_ones(1, rows)).item() / 0.3 == pytest.approx(drop, abs=1e-5)


def test_read_noise_has_the_published_size():
    weight = torch.full((200, 513), 0.25)
    weight[:, 0] = 1  # sets the scale, and is not driven
    x = F.pad(torch.full((500, 512), 0.5), (1, 0))
    y = linear(weight, Crossbar.ideal(read_noise=0.0175, rows=None))(x)
    assert y.mean().item() == pytest.approx(64, abs=2e-3)
    assert y.std().item() == pytest.approx(0.0989949, rel=0.01)


def test_output_noise_follows_the_scales_and_adds_up_over_tiles():
    weight = torch.tensor([[1.0], [5.0]]).expand(2, 8)
    y = linear(weight, Crossbar.ideal(out_noise=0.04, rows=2), limit=3.0)(torch.zeros(20_000, 8))
    assert_close(y.std(0), 0.04 * 3 * 4**0.5 * torch.tensor([1.0, 5.0]), rtol=0.02, atol=0)


def test_train_noise_is_one_draw_for_a_batch_and_the_gradient_lands_on_the_clean_weights():
    weight = torch.rand(2, 4000) * torch.tensor([[1.0], [10.0]])
    net = linear(weight, Crossbar.ideal(train_noise=0.1, rows=None))
    x = torch.eye(4000)[:2000].repeat(2, 1)
    assert_close(net(x), x @ weight.T)
    y = net.train()(x)
    assert torch.equal(y[:2000], y[2000:])
    assert_close((y[:2000] - weight.T[:2000]).std(0), torch.tensor([0.1, 1.0]), rtol=0.05, atol=0)
    y.sum().backward()
    assert torch.equal(net.source.weight.grad, x.sum(0).expand(2, -1))


NOISELESS = Crossbar.ideal(dac_bits=5, adc_bits=6, out_bound=1.5, ir_drop=900)


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 20), st.booleans())
def test_a_linear_layer_follows_the_formulas(inputs, outputs, rows, training):
    torch.manual_seed(inputs)
    chip, layer = NOISELESS.replace(rows=rows), nn.Linear(inputs, outputs).double()
    x = torch.randn(6, inputs, dtype=torch.float64, requires_grad=True)
    net = ann.convert(layer, chip, x).train(training)
    calibrate(net, [torch.full_like(x, 1.25)])
    assert_same_with_gradients(net, layer, x, lambda x: reference(x, layer.weight, layer.bias, chip, 1.25))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(("groups", "rows"), [(1, 512), (1, 18), (1, 27), (1, 20), (2, 9), (2, 14)])
def test_a_convolution_is_the_same_tiles_on_unfolded_inputs(groups, rows, backend):
    chip, layer = NOISELESS.replace(rows=rows), nn.Conv2d(6 + 2 * (rows == 27), 4, 3, padding=1, groups=groups).double()
    x = torch.randn(2, layer.in_channels, 5, 5, dtype=torch.float64, requires_grad=True)
    net = ann.convert(layer, chip, x)
    calibrate(net, [torch.full_like(x, 1.25)])

    def unfolded(x):
        patches = F.unfold(x, 3, padding=1).transpose(1, 2).flatten(0, 1)
        parts = zip(
            patches.chunk(groups, 1), layer.weight.flatten(1).chunk(groups), layer.bias.chunk(groups), strict=True
        )
        return torch.cat([reference(*part, chip, 1.25) for part in parts], 1).view(2, 5, 5, 4).permute(0, 3, 1, 2)

    with use_backend(backend):
        assert_same_with_gradients(net, layer, x, unfolded)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x)[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 8, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]


class RightProduct(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(16, 7))

    def forward(self, x):
        return x @ self.w


LAYERS = {
    "linear": (lambda: nn.Linear(16, 12), (5, 16)),
    "convolution": (lambda: nn.Conv2d(4, 6, 3), (2, 4, 6, 6)),
    "attention": (Attention, (2, 5, 16)),
    "one vector": (lambda: nn.Linear(16, 12), (16,)),
    "unbatched": (lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect"), (4, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 4, 2, stride=2), (2, 6, 3, 3)),
    "grouped transposed": (lambda: nn.ConvTranspose1d(8, 6, 3, groups=2), (2, 8, 5)),
    "volume": (lambda: nn.Conv3d(2, 3, 2, dilation=2), (2, 2, 4, 4, 4)),
    "recurrent": (Recurrent, (2, 3, 16)),
    "right product": (RightProduct, (3, 16)),
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("chip", [Crossbar.ideal(), Crossbar.ideal(rows=8, out_bound=1e6, device=PCM.ideal())])
def test_an_ideal_crossbar_is_the_digital_layer(kind, chip, engine):
    make, shape = LAYERS[kind]
    layer, x = make().double(), (50 * torch.randn(shape, dtype=torch.float64)).requires_grad_()
    net = ann.convert(layer, chip, x)
    net.engine = engine
    assert_same_with_gradients(net, layer, x, layer)
    calibrate(net, [x / 10])
    assert_same_with_gradients(net.eval(), layer, x, layer)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_a_fresh_network_is_close_to_digital_at_any_input_size(kind, size):
    make, shape = LAYERS[kind]
    layer, x = make(), torch.randn(shape) * (1 if kind in ("attention", "recurrent") else size)
    net = ann.convert(layer, Crossbar(rows=9), x)
    for training in (True, False):
        error = (net.train(training)(x) - layer(x)).norm() / layer(x).norm()
        assert 0 < error < 0.3


@pytest.mark.parametrize("kind", ["linear", "convolution", "attention"])
@pytest.mark.parametrize(
    "change",
    [
        {"dac_bits": 8},
        {"adc_bits": 8},
        {"out_bound": 1.0},
        {"out_noise": 0.04},
        {"read_noise": 0.0175},
        {"ir_drop": 1.0},
        {"train_noise": 0.05},
        {"stuck_off": 0.05},
        {"stuck_on": 0.05},
        {"device": PCM()},
        {"device": ReRAM()},
        {"device": MeasuredDevice([5, 50], [1, 2])},
    ],
    ids=str,
)
def test_each_imperfection_alone_changes_the_result(kind, change):
    make, shape = LAYERS[kind]
    layer, x = make().double(), torch.randn(shape, dtype=torch.float64)
    net = ann.convert(layer, Crossbar.ideal(**change), x).train("train_noise" in change)
    with torch.no_grad():
        assert (net(x) - layer(x)).abs().max() > 1e-8


@pytest.mark.parametrize("kind", ["linear", "convolution", "attention"])
@pytest.mark.parametrize("change", [{"rows": 8}, {"cols": 2}, {"drift_compensation": False}], ids=str)
def test_tile_sizes_and_compensation_change_an_aged_chip(kind, change):
    make, shape = LAYERS[kind]
    layer, x = make(), torch.randn(shape)
    chip, results = Crossbar.ideal(drift_compensation=True), []
    for each in (chip, chip.replace(**change)):
        net = ann.convert(layer, each, x).eval()
        drift(net, 1e6)
        results.append(net(x))
    assert not torch.allclose(*results, atol=1e-4)


@pytest.mark.parametrize("bits", [8, 4, 3])
def test_a_compensation_that_its_adc_has_misled_is_told(bits, recwarn):
    layer, x = nn.Linear(64, 64, bias=False), torch.rand(64, 64)
    net = ann.convert(layer, Crossbar(adc_bits=bits), x).eval()
    new = net(x).norm()
    drift(net, 31_536_000)
    strength = net(x).norm() / new
    assert ["too coarse for them" in str(one.message) for one in recwarn] == [True] * (bits < 8)
    assert (0.9 < strength < 1.1) == (bits == 8)


def test_the_engines_draw_the_same_noise_and_fused_loops_agree_with_torch():
    model, x = nn.Sequential(nn.Linear(20, 9), nn.Tanh(), nn.Linear(9, 3)), torch.randn(7, 20)
    net, results = ann.convert(model, Crossbar(rows=8), x), []
    calibrate(net, [x / 2])
    for net.engine, backend in [("static", "torch"), ("stepwise", "torch"), ("static", "numba")]:
        with ann.noise_key(3), use_backend(backend):
            y = net(x)
            results.append((y, torch.autograd.grad(y.square().sum(), list(net.parameters()))))
    assert_close(results[0], results[1])
    assert_close(results[0], results[2], atol=1e-4, rtol=1e-4)


def test_tiles_have_the_digital_second_derivatives():
    model, x = nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 2)).double(), torch.randn(2, 3, 7).double()
    results = []
    for function in (ann.convert(model, Crossbar.ideal(rows=3, out_bound=1e3), x), model):
        (slope,) = torch.autograd.grad(function(x.requires_grad_()).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), [x, *model.parameters()]))
    assert_close(*results)


def test_zero_weights_give_the_bias_and_still_learn():
    layer, x = nn.Linear(6, 2), torch.randn(4, 6)
    nn.init.zeros_(layer.weight)
    net = ann.convert(layer, Crossbar(), x)
    for training in (True, False):
        assert_close(net.train(training)(x), layer.bias.expand(4, 2))
    net.train()(x).sum().backward()
    assert_close(layer.weight.grad, x.sum(0).expand(2, 6), atol=0.05, rtol=0)


@pytest.mark.parametrize("kind", ["linear", "convolution"])
@pytest.mark.parametrize("training", [True, False])
def test_nan_stays_where_torch_puts_it_and_empty_batches_pass(kind, training):
    make, shape = LAYERS[kind]
    layer, x = make(), torch.randn(shape)
    net = ann.convert(layer, Crossbar(rows=9), x).train(training)
    x.view(-1)[0] = torch.nan
    assert torch.equal(net(x).isnan(), layer(x).isnan())
    assert net(x[:0]).shape == layer(x[:0]).shape


@pytest.mark.parametrize("kind", ["linear", "convolution"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", [torch.bfloat16, torch.float16, "autocast"], ids=str)
def test_half_precision_keeps_its_type_and_stays_close(kind, training, mode):
    make, shape = LAYERS[kind]
    layer, x = make(), 300 * torch.randn(shape)  # whose square overflows float16
    expected = layer(x)
    net = ann.convert(copy.deepcopy(layer), Crossbar(rows=9), x).train(training)
    if mode != "autocast":
        net, x = net.to(mode), x.to(mode)
    with torch.autocast("cpu", enabled=mode == "autocast"):
        y = net(x)
    assert y.dtype == (torch.bfloat16 if mode == "autocast" else mode)
    assert (y - expected).norm() < 0.3 * expected.norm()
    y.float().mean().backward()
    assert all(p.grad.isfinite().all() for p in net.parameters())


def test_a_subclass_swaps_one_part():
    @dataclass(frozen=True)
    class Saturating(Crossbar):
        def output_effects(self):
            return [nn.Tanh(), *super().output_effects()]

    net = linear(torch.full((1, 2), 0.5), Saturating.ideal(), limit=4.0)
    assert_close(net(torch.tensor([[1.0, 2.0]])), 4 * 0.5 * torch.tensor([[0.75]]).tanh())


def test_a_backward_rule_sees_the_noisy_weights():
    layer, x, seen = nn.Linear(6, 3, bias=False), torch.eye(6, requires_grad=True), []
    net = ann.convert(nn.Sequential(layer), Crossbar.ideal(train_noise=0.2, rows=4, out_bound=10), x)
    net.set_backward("0", lambda grad, call: seen.append(call.params["weight"]) or grad @ seen[-1])
    y = net(x)
    y.sum().backward()
    assert_close(seen[0], y.T)

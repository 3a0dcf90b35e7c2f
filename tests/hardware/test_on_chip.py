"""Sites inside a chip, against the tile's formulas in plain torch."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import analognn as ann
from analognn.analysis import History, diagnose, sensitivity
from analognn.hardware import Crossbar, MZIMesh, SignalChain, calibrate, configure, drift
from analognn.kernels import use_backend

POINTS = ["inputs", "weights", "sums"]
points = pytest.mark.parametrize("point", POINTS)
LIMIT = 1.5


@pytest.fixture(autouse=True)
def _uncompiled(request):
    with use_backend("numba" if "fuse" in request.node.name else "torch"):
        yield


class Bend(ann.nn.Elementwise):
    """It is not linear, so it gives another result in other units."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))

    def formula(self, x, noise):
        return torch.tanh(self.gain * x)


def rounded(x, bits, bound):
    x, step = x.clamp(-bound, bound), bound / (2 ** (bits - 1) - 1)
    return x + (step * (x / step).round() - x).detach()


def by_hand(layer, x, chip, at):
    """A noiseless crossbar in a tile's units. `at(point, tile, tensor)` stands for the sites."""
    x = at("inputs", 0, x / LIMIT if chip.dac_bits is None else rounded(x / LIMIT, chip.dac_bits, 1))
    count = -(-x.shape[1] // chip.rows)
    scales = [tile.detach().abs().amax(1, keepdim=True) for tile in layer.weight.tensor_split(count, 1)]
    weights = torch.cat([tile / s for tile, s in zip(layer.weight.tensor_split(count, 1), scales, strict=True)], 1)
    y = layer.bias
    for k, (part, tile) in enumerate(
        zip(x.tensor_split(count, 1), at("weights", 0, weights).tensor_split(count, 1), strict=True)
    ):
        sums = at("sums", k, part @ tile.T)
        y = y + LIMIT * scales[k].T * (sums if chip.adc_bits is None else rounded(sums, chip.adc_bits, chip.out_bound))
    return y


def converted(chip, engine="static"):
    model, x = nn.Sequential(nn.Linear(11, 3)).double(), torch.randn(7, 11, dtype=torch.float64, requires_grad=True)
    net = ann.convert(model, chip, x)
    net.engine = engine
    calibrate(net, [torch.full_like(x, LIMIT)])
    return net, model[0], x


COARSE = Crossbar.ideal(dac_bits=5, adc_bits=6, out_bound=1.5)
crossbars = pytest.mark.parametrize(
    "chip", [COARSE, COARSE.replace(rows=4), Crossbar.ideal(rows=4)], ids=["one tile", "three tiles", "ideal"]
)


def with_gradients(y, *wrt):
    return y, torch.autograd.grad(y.sin().sum(), wrt)


@points
@crossbars
def test_a_splice_acts_in_the_tiles_units_and_learns(chip, point, engine):
    net, layer, x = converted(chip, engine)
    bends = net.splice(ann.on_chip("0", point), Bend()).modules
    assert len(bends) == (3 if point == "sums" and chip.rows == 4 else 1)
    assert all(any(bend.gain is p for p in net.parameters()) for bend in bends)
    wrt = x, *layer.parameters(), *(bend.gain for bend in bends)
    expected = by_hand(layer, x, chip, lambda name, k, z: torch.tanh(bends[k].gain * z) if name == point else z)
    assert_close(with_gradients(net(x), *wrt), with_gradients(expected, *wrt))


@points
@crossbars
def test_a_gradient_splice_acts_on_the_gradient_in_the_tiles_units(chip, point, engine):
    def at(name, k, z):
        if name == point:
            z.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
        return z

    net, layer, x = converted(chip, engine)
    before, wrt = with_gradients(net(x), x, layer.weight), (x, layer.weight)
    net.splice(ann.grad(ann.on_chip("0", point)), ann.nn.Clamp(-0.05, 0.05))
    actual = with_gradients(net(x), *wrt)
    assert torch.equal(actual[0], before[0]) and not all(map(torch.allclose, actual[1], before[1]))
    assert_close(actual, with_gradients(by_hand(layer, x, chip, at), *wrt))


@pytest.mark.parametrize(("point", "lost"), [("inputs", [0]), ("weights", [1]), ("sums", [0, 1])])
def test_detach_stops_the_gradient_there(point, lost, engine):
    net, layer, x = converted(COARSE.replace(rows=4), engine)
    net.detach(ann.on_chip("0", point))
    with pytest.warns(UserWarning, match=r'without any gradient: "0\.weight"') if 1 in lost else nullcontext():
        grads = torch.autograd.grad(net(x).sum(), (x, layer.weight, layer.bias), allow_unused=True)
    assert [i for i, grad in enumerate(grads) if grad is None or not grad.any()] == lost
    stops = ann.explain(net, torch.sum, x).stops
    assert [stop.what for stop in stops if stop.reason == "detached"] == [f"on_chip(0, {point})"]
    assert ("0.weight" in net.backward_graph) == (1 not in lost)


@crossbars
def test_explain_and_a_history_give_the_values_and_gradients(chip):
    seen = {}

    def at(name, k, z):
        z.retain_grad()
        return seen.setdefault(name, {}).setdefault(f"0[{k}]" if k else "0", z)

    net, layer, x = converted(chip)
    by_hand(layer, x, chip, at).sin().sum().backward()
    step = ann.explain(net, lambda y: y.sin().sum(), x)
    with History(net) as history:
        net(x).sin().sum().backward()
    for point, tensors in seen.items():
        site, grads = ann.on_chip("0", point), {name: z.grad for name, z in tensors.items()}
        values, grads = (tensors["0"], grads["0"]) if len(tensors) == 1 else (tensors, grads)
        assert_close([step.value(site), history.value(site)], [values] * 2)
        assert_close([step.grad(site), step.value(ann.grad(site)), history.grad("loss", site)], [grads] * 3)
    assert "on_chip(0, sums)" in step.sites


NOISY = [Crossbar(rows=4), Crossbar(rows=6), Crossbar.ideal(dac_bits=4), SignalChain(), SignalChain(autorange=True)]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("chip", NOISY, ids=repr)
def test_looking_or_a_neutral_splice_changes_nothing_not_even_the_noise(chip, training):
    model, x = nn.Sequential(nn.Linear(12, 11), nn.Tanh(), nn.Linear(11, 3)), torch.randn(7, 12)
    net = ann.convert(model, chip, x).train(training)
    calibrate(net, [x])
    with ann.noise_key(1):
        before = copy.deepcopy(net)(x)
        assert torch.equal(ann.explain(net, None, x).value(ann.after("2")), before)
        for point in POINTS:
            net.splice(ann.on_chip(nn.Linear, point), ann.nn.GaussianNoise(1e-30))
        assert_close(net(x), before)


def test_the_weights_are_those_that_the_chip_holds():
    layer, x = nn.Linear(6, 4, bias=False), torch.eye(6)
    net = ann.convert(layer, Crossbar.ideal(device=ann.hardware.PCM()), x).eval()
    drift(net, 3e7)
    held = ann.explain(net, None, x).value(ann.on_chip("", "weights"))
    assert held.abs().max() < 0.8
    assert_close(held * layer.weight.abs().amax(1, keepdim=True), net(x).T)


@pytest.mark.parametrize("autorange", [False, True])
def test_the_signal_chain_has_the_three_points(autorange):
    model, x = nn.Sequential(nn.Conv1d(2, 3, 3, bias=False)), torch.randn(4, 2, 6)
    net = ann.convert(model, SignalChain(precision=4, leakage=0, autorange=autorange), x)
    step = ann.explain(net, None, x)
    inputs, weights, sums = (step.value(ann.on_chip("0", point)) for point in POINTS)
    for levels in 4 * inputs, 4 * weights:
        assert_close(levels, levels.round().clamp(-4, 4))
    exact = F.conv1d(inputs, weights.view(3, 2, 3))
    assert_close(sums, exact / (3 * exact.square().mean().sqrt()) if autorange else exact)
    net.splice(ann.on_chip("0", "sums"), ann.nn.Clamp(0, 1))
    assert net(x).min() == 0


def test_each_tile_and_each_call_has_its_own_noise_and_each_tile_its_own_mismatch():
    layer, x = nn.Linear(8, 2000, bias=False), torch.zeros(2, 8)
    nn.init.ones_(layer.weight)
    for effect in ann.nn.GaussianNoise(0.1), ann.nn.FixedMismatch(0.1, axis=-1):
        net = ann.convert(layer, Crossbar.ideal(rows=2), x)
        calibrate(net, [x + 1])
        net.splice(ann.on_chip("", "sums"), effect)
        y = net(x + 0.5)  # each tile's sums are 1
        assert y.std().item() == pytest.approx(0.1 * 4**0.5, rel=0.05)

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            return self.layer(x) - self.layer(x)

    net = ann.convert(Twice(), SignalChain.ideal(), x)
    net.splice(ann.on_chip("layer", "sums"), ann.nn.GaussianNoise(0.1))
    assert net(x).std().item() == pytest.approx(0.1 * 2**0.5, rel=0.05)
    assert list(ann.explain(net, None, x).value(ann.on_chip("layer", "sums"))) == ["layer", "layer#2"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.gru = nn.MultiheadAttention(4, 2, batch_first=True), nn.GRU(4, 4, batch_first=True)
        self.loose = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return self.gru(self.attention(x, x, x)[0])[0] @ self.loose


@pytest.mark.parametrize("hooked", [False, True], ids=["replayed", "opaque"])
@pytest.mark.parametrize(
    ("selector", "halved"),
    [
        ("attention.v_proj", lambda model: model.attention.in_proj_weight[8:]),
        ("attention.out_proj", lambda model: model.attention.out_proj.weight),
        ("gru.weight_hh*", lambda model: model.gru.weight_hh_l0),
        ("loose", lambda model: model.loose),
    ],
)
def test_a_layer_of_any_kind_is_selected_by_its_name(selector, halved, hooked, engine):
    class Half(nn.Module):
        def forward(self, x):
            return x.mul_(0.5)

    model, x = Mixed(), torch.randn(2, 3, 4)
    twin = copy.deepcopy(model)
    if hooked:
        model.register_forward_hook(lambda *_: None)
    net = ann.convert(model, Crossbar.ideal(), x)
    net.engine = engine
    net.splice(ann.on_chip(selector, "weights"), Half())
    with torch.no_grad():
        halved(twin).mul_(0.5)
    assert_close(net(x), twin(x))
    assert sensitivity(net, lambda net: -(net(x) - model(x)).norm(), progress=False).layers[0].cost > 0


def test_new_tiles_get_their_copies_when_the_chip_is_configured():
    net, layer, x = converted(COARSE)
    handle = net.splice(ann.on_chip("0", "sums"), Bend())
    configure(net, rows=4)
    assert len(handle.modules) == 3
    expected = by_hand(
        layer, x, COARSE.replace(rows=4), lambda name, k, z: torch.tanh(0.7 * z) if name == "sums" else z
    )
    assert_close(net(x), expected)


def test_a_splice_is_saved_changed_listed_and_removed():
    net, _, x = converted(COARSE)
    before, other = net(x), copy.deepcopy(net)
    handle = net.splice(ann.on_chip("0", "sums"), Bend())
    handle.set(gain=2.0)
    other.splice(ann.on_chip("0", "sums"), Bend())
    other.load_state_dict(net.state_dict())
    assert "analog.on_chip_sums.0.0.gain" in net.state_dict() and "on chip, sums: Bend" in net.summary()
    assert_close([other(x), pickle.loads(pickle.dumps(net))(x)], [net(x)] * 2)
    assert diagnose(net, torch.sum, x).weakest.layer == "0"
    handle.remove()
    assert torch.equal(net(x), before)


@pytest.mark.parametrize("chip", [Crossbar(), SignalChain()], ids=["crossbar", "chain"])
def test_a_splice_fuses_with_the_chips_own_effects(chip):
    model, x = nn.Sequential(nn.Linear(11, 3)), torch.randn(7, 11)
    net = ann.convert(model, chip, x)
    calibrate(net, [x])
    for point in POINTS:
        net.splice(ann.on_chip("0", point), ann.nn.LaplaceNoise(0.01))
    net.splice(ann.grad(ann.on_chip("0", "inputs")), ann.nn.UniformNoise(0.1), ann.nn.Clamp())
    with ann.noise_key(1):
        fused = with_gradients(net(x.requires_grad_()), x, model[0].weight)
        with use_backend("torch"):
            assert_close(fused, with_gradients(net(x), x, model[0].weight), atol=1e-4, rtol=1e-4)
    lines = {line.strip().partition(": ")[0]: line for line in repr(net.schedule).splitlines()}
    for point in POINTS:
        line = lines[f"on_chip(0, {point})"]
        assert line.count("(fused, numba)") == 1 and "LaplaceNoise" in line and "->" not in line
        assert "Quantize" in line or "GaussianNoise" in line
    assert "UniformNoise + Clamp (fused, numba)" in lines["grad(on_chip(0, inputs))"]


def test_a_splices_own_operand_is_not_taken_for_the_chips():
    class Peak(ann.nn.Elementwise):
        def operands(self, x):
            return {"level": x.abs().amax()}

        def formula(self, x, noise, level):
            return x / level

    layer, x = nn.Linear(5, 3), torch.randn(7, 5)
    net = ann.convert(layer, SignalChain.ideal(autorange=True), x)
    net.splice(ann.on_chip("", "sums"), Peak())
    assert ann.explain(net, None, x).value(ann.on_chip("", "sums")).abs().max() == pytest.approx(1)
    assert_close(net(x), ann.explain(net, None, x).value(ann.after("")))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda net: net.splice(ann.on_chip("0", "sum"), nn.Tanh()),
            'no point "sum". It has "inputs", "weights", "sums"',
        ),
        (
            lambda net: net.detach(ann.on_chip(nn.Linear, "sums")),
            '"1" is on MZIMesh, which has no point "sums". It has none',
        ),
        (lambda net: net.splice(ann.on_chip(["0", "2"], "sums"), nn.Tanh()), '"2" is on no chip.*"0", "1"'),
        (lambda net: net.splice(ann.on_chip("fc", "sums"), nn.Tanh()), "matches no module"),
        (lambda net: net.route(ann.after("2"), ann.on_chip("0", "sums")), "inside a chip"),
        (lambda net: ann.explain(net, None, torch.ones(2, 4)).value(ann.on_chip("0", "adc")), 'It has "inputs"'),
    ],
)
def test_a_site_that_does_not_exist_is_refused_and_changes_nothing(edit, message):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    net = ann.convert(ann.convert(model, Crossbar(), x, only="0"), MZIMesh.ideal(size=4), x, only="1")
    summary = net.summary()
    with pytest.raises(ann.GraphError, match=message):
        edit(net)
    assert net.summary() == summary

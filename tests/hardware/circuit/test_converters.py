"""Slices, streamed inputs, bound management and table ADCs, against CrossSim 3.2, aihwkit 1.1 and closed forms."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.hardware import SARADC, Crossbar, MeasuredADC, MeasuredDevice, WeightMapping, calibrate, write_ranges
from analognn.hardware.crossbar.circuit.adc_tables import Thresholds

W = torch.tensor([[1, -0.5, 0.25, -0.1], [0.3, 0.7, -0.9, 0.05]], dtype=torch.float64)
X = torch.tensor([[1, 0.6, -0.3, 0.8]], dtype=torch.float64)


class Unscaled(WeightMapping):
    def scales(self, matrix, tiles):
        return matrix.new_ones(len(matrix), len(tiles.sizes))


@dataclass(frozen=True)
class AsGiven(Crossbar):
    """It does not scale each output to a largest weight of 1."""

    def build_mapping(self):
        return Unscaled(self)


def layer_on(weights, limit=1.0, **settings):
    layer = nn.Linear(*weights.shape[::-1], bias=False, dtype=weights.dtype)
    layer.weight.data = weights.clone()
    net = ann.convert(layer, AsGiven.ideal(**settings), weights[:1]).eval()
    if net.analog.hardware.get_submodule("(model)").has_input_range is not None:
        write_ranges(net, {"(model)": limit})
    return net


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("mapping", "accumulate", "has_adc", "expected"),
    [
        ("differential", "digital", False, [0.552306, 0.996625]),
        ("offset", "analog", False, [0.552306, 0.996625]),
        ("differential", "analog", True, [0.684164, 1.106737]),
        ("offset", "analog", True, [0.420822, 1.024497]),
        ("differential", "digital", True, [0.540432, 1.092363]),
        ("offset", "digital", True, [0.521435, 1.027372]),
    ],
)
def test_slices_and_passes_equal_crosssim(mapping, accumulate, has_adc, expected, training):
    cells = {"weight_bits": 8, "slices": 2, "on_off_ratio": 10, "mapping": mapping}
    adc = {"adc_bits": 5, "out_bound": 2.3} if has_adc else {}
    net = layer_on(W, dac_bits=4, pass_bits=1, accumulate=accumulate, **cells, **adc).train(training)
    assert net(X)[0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("mapping", ["differential", "offset"])
@pytest.mark.parametrize(("bits", "slices"), [(2, 1), (4, 1), (8, 2), (7, 2), (8, 3), (9, 3), (6, 6), (16, 8)])
def test_any_slices_add_up_to_the_rounded_weights_and_pass_the_whole_gradient(bits, slices, mapping):
    w, top = 2 * torch.rand(5, 7, dtype=torch.float64) - 1, 2 ** (bits - 1) - 1
    net = layer_on(w, weight_bits=bits, slices=slices, mapping=mapping, on_off_ratio=7, rows=4, out_bound=1e6)
    x, upstream = torch.randn(3, 7, dtype=torch.float64, requires_grad=True), torch.randn(3, 5, dtype=torch.float64)
    rounded = (w * top).round() / top
    for training in False, True:
        y = net.train(training)(x)
        assert_close(
            (y, *torch.autograd.grad(y, (x, net.weight), upstream)), (x @ rounded.T, upstream @ rounded, upstream.T @ x)
        )
    planes = ann.hardware.read_conductances(net)["(model)"][0]["target"]
    assert (
        len(planes) == slices * (1 if mapping == "offset" else 2)
        and 25 / 7 - 1e-9 <= planes.min() <= planes.max() <= 25
    )


@dataclass(frozen=True)
class Even(ann.hardware.Device):
    """The same error in every cell."""

    window = (0.0, 1.0)

    def conductance(self, target, age, draw):
        return target + 0.01 * draw("programming")


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({}, 2**0.5),
        ({"on_off_ratio": 2}, 2**0.5 / 0.5),
        ({"mapping": "offset"}, 2),
        ({"mapping": "offset", "on_off_ratio": 10}, 2 / 0.9),
        ({"weight_bits": 8}, 2**0.5),
        ({"weight_bits": 8, "slices": 2}, 1.89 * 2**0.5),
        ({"weight_bits": 8, "slices": 7}, 2**0.5 / 3**0.5),
    ],
)
def test_what_a_mapping_makes_of_a_device_error(settings, factor):
    w, identity = (127 * (2 * torch.rand(200, 200) - 1)).round() / 127, torch.eye(200)
    for net in layer_on(w, device=Even(), **settings), layer_on(w, train_noise=0.01, **settings).train():
        pair = 2**0.5 if net.training and "mapping" not in settings else 1  # training adds its noise to the difference
        assert (net(identity) - w.T).std().item() * pair == pytest.approx(0.01 * factor, rel=0.02)


@pytest.mark.parametrize(
    ("accumulate", "noise", "factor"),
    [
        ("digital", "out_noise", 0.582),
        ("digital", "read_noise", 0.582),
        ("analog", "read_noise", 0.582),
        ("analog", "out_noise", 1),
    ],
)
def test_the_noise_of_seven_passes(accumulate, noise, factor):
    net = layer_on(torch.ones(1, 1), dac_bits=8, pass_bits=1, accumulate=accumulate, **{noise: 0.1})
    assert net(torch.ones(40_000, 1)).std().item() == pytest.approx(0.1 * factor, rel=0.015)


@pytest.mark.parametrize(("rows", "plain", "managed", "passes"), [(64, 24, 65.12941, 3), (512, 24, 384, 5)])
def test_bound_management_equals_aihwkit(rows, plain, managed, passes):
    settings, x = (
        {"dac_bits": 7, "adc_bits": 9, "out_bound": 12, "input_range": "per_vector"},
        torch.full((1, rows), 2.0),
    )
    assert layer_on(torch.full((3, rows), 0.5), **settings)(x)[0].tolist() == pytest.approx([plain] * 3)
    net, attempts = layer_on(torch.full((3, rows), 0.5), bound_management=True, **settings), []
    net.analog.hardware.get_submodule("(model)").outputs.register_forward_hook(lambda *_: attempts.append(1))
    assert net(x)[0].tolist() == pytest.approx([managed] * 3) and len(attempts) == passes


def test_each_position_and_array_of_a_convolution_repeats_by_itself():
    layer = nn.Conv1d(4, 2, 1, bias=True)
    layer.weight.data = torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, 0.4]])[..., None]
    x = torch.tensor([[0.96, 0.3], [0.96, 0.1], [0.3, 0.3], [0.1, 0.1]])[None]
    chip = Crossbar.ideal(rows=2, cols=1, dac_bits=4, out_bound=1.5, bound_management=True)
    write_ranges(net := ann.convert(layer, chip, x), {"(model)": 1.0})
    expected = layer((x * 7).round() / 7).detach()
    expected[0, 0, 0] += 2 * (2 * 3 / 7 - 1)  # only this sum of the first tile clipped, and halved it has 3 steps
    assert_close(net(x), expected)


def test_a_successive_approximation_adc_equals_crosssim():
    errors = torch.tensor([[0.1, -0.1, 0.05, 0, 0.02]], dtype=torch.float64)
    table = SARADC(mismatch=0.1, offset=0.1).tables(3, 1, lambda shape: 10 * errors)
    expected = [-0.721594, -0.453307, -0.268291, -0.000001, 0.268288, 0.453303, 0.721590]
    assert (table[0] + 0.02).tolist() == pytest.approx(expected, abs=1e-6)
    inputs = torch.tensor([[-0.76], [-0.48], [-0.01], [0.24], [0.26], [0.46], [0.72]])
    net = layer_on(torch.ones(1, 1), adc_bits=3, out_bound=1, adc=MeasuredADC(table[0]))
    assert net(inputs).flatten().tolist() == [-0.875, -0.625, 0.125, 0.125, 0.375, 0.625, 0.875]


def thresholds(errors, bits):
    """Spear et al., for one converter without an offset."""
    capacitors = [2**place + errors[place] * 2 ** (place / 2) for place in range(bits)]
    feedback = 2 ** (bits - 1) + errors[bits] * 2 ** ((bits - 1) / 2)
    for signed in range(-(2 ** (bits - 1)), 2 ** (bits - 1)):
        total = sum(one for place, one in enumerate(capacitors) if abs(signed) >> place & 1)
        level = math.copysign(total, signed) / capacitors[-1] + 2**-bits
        yield level / (1 + (feedback + total) / (1e5 * feedback)) - 2**-bits


@pytest.mark.parametrize(("mismatch", "steps"), [(0.01, 0.16), (0.05, 0.78), (0.15, 2.3)])
def test_the_worst_threshold_at_eight_bits_and_the_codes_of_a_binary_search(mismatch, steps):
    draws = torch.randn(1000, 10, dtype=torch.float64)
    tables = SARADC(mismatch=mismatch).tables(8, 1000, lambda shape: draws)
    worst = (tables * 128 - torch.arange(-127, 128)).abs().amax(1)
    assert worst.median().item() == pytest.approx(steps, rel=0.1)
    z, searched, raw = (
        2 * torch.rand(2000, dtype=torch.float64) - 1,
        [],
        list(thresholds((mismatch * draws[0]).tolist(), 8)),
    )
    for value in z.tolist():
        code = 0
        for bit in reversed(range(8)):
            code |= (value > raw[code | 1 << bit]) << bit
        searched.append((2 * code + 1) / 256 - 1)
    assert Thresholds(8, 1.0)(z, tables=tables[:1], axis=0).tolist() == searched


def test_a_weak_amplifier_moves_the_thresholds_inwards():
    """With a gain of 4, the top threshold of 3 bits settles at (3/4 + 1/8) / (1 + 7/16) - 1/8, or 0.484, not 3/4."""
    x = torch.tensor([[0.48], [0.49]])
    for gain, codes in (4, [6, 7]), (1e5, [5, 5]):
        chip = Crossbar.ideal(adc_bits=3, out_bound=1, adc=SARADC(0, gain=gain))
        nn.init.ones_((layer := nn.Linear(1, 1, bias=False)).weight)
        write_ranges(net := ann.convert(layer, chip, x).eval(), {"(model)": 1.0})
        assert net(x).flatten().tolist() == [(2 * code + 1) / 8 - 1 for code in codes]


def test_neighbouring_columns_share_a_converter_and_a_seed_picks_its_errors():
    net = layer_on(torch.ones(6, 1), cols=3, adc_bits=6, out_bound=1, adc=SARADC(0.2, columns=2))
    ramp = torch.linspace(-1.2, 1.2, 999)[:, None].requires_grad_()
    y = net(ramp)
    assert [torch.equal(y[:, at], y[:, at + 1]) for at in range(5)] == [True, False, False, True, False]
    assert torch.equal(torch.autograd.grad(y[:, 0].sum(), ramp)[0], (ramp.abs() <= 1).float())
    assert torch.equal(net.train()(ramp), y)
    ann.hardware.program(net, seed=1)
    assert not torch.equal(net(ramp), y)


@pytest.mark.parametrize(
    ("bits", "absolute", "rms"),
    [(4, (2.05, 0.0852), (2.5, 0.1138)), (6, (2.65, 0.0238), (3.25, 0.0329)), (8, (3.1, 0.0067), (3.95, 0.0094))],
)
def test_an_adcs_error_on_normal_sums(bits, absolute, rms):
    z = torch.randn(200_000)
    for power, (bound, error) in (1, absolute), (2, rms):
        found = (ann.precision.Quantize(bits, bound)(z) - z).abs().pow(power).mean().pow(1 / power)
        assert found.item() == pytest.approx(error, rel=0.04)


@pytest.mark.parametrize(
    "settings",
    [{"mapping": "offset"}, {"weight_bits": 8, "slices": 4}, {"dac_bits": 8, "pass_bits": 1, "accumulate": "digital"}],
    ids=str,
)
def test_calibration_fits_the_adc_to_the_sums_that_it_really_reads(settings):
    layer, x, largest = nn.Linear(256, 16), 3 * torch.rand(64, 256), []
    net = ann.convert(layer, Crossbar.ideal(adc_bits=12, out_bound=1.0, **settings), x).eval()
    calibrate(net, [x], quantile=1, adc=True)
    with ann.kernels.observe(
        lambda effect, z, *_: getattr(effect, "bits", 0) == 12 and largest.append(z.abs().max() / effect.bound)
    ):
        error = (net(x) - layer(x)).norm() / layer(x).norm()
    assert max(largest).item() == pytest.approx(1, abs=0.03) and error < 0.05


def test_an_adc_table_from_a_file(tmp_path):
    (path := tmp_path / "adc.csv").write_text("Sweep 3\r\nCode;Schwelle (mV)\r\n3;110,5\r\n1;-90\r\n2;4\r\n", "utf-16")
    assert MeasuredADC.from_csv(path, full_scale=200).thresholds == (-0.45, 0.02, 0.5525)
    with pytest.raises(ValueError, match=r"adc\.csv.*thresholds\[0\] is -90.*full_scale"):
        MeasuredADC.from_csv(path)
    for text, words in ("1,-0.5\n2,0\n4,0.5", "code 4 follows 2"), ("-0.5,1\n0,2\n0.5,3", "whole codes first"):
        path.write_text(text)
        with pytest.raises(ValueError, match=words):
            MeasuredADC.from_csv(path)


def test_the_ratio_is_measured_from_the_top_of_a_devices_window():
    net = layer_on(W, device=MeasuredDevice([2, 50], [0, 0]), on_off_ratio=5, mapping="offset")
    assert ann.hardware.read_conductances(net)["(model)"][0]["target"][0].T.tolist() == (30 + 20 * W).tolist()
    assert_close(net(X), X @ W.T)


def error_of(net, layer, x):
    with torch.no_grad(), ann.noise_key(0):
        y = net(x)
        with torch.autocast("cpu", enabled=False):
            expected = x.float() @ layer.weight.float().T
    return float((y - expected).norm() / expected.norm())


@pytest.mark.filterwarnings("ignore:On its chip")
@pytest.mark.parametrize("adc", [None, SARADC()])
def test_drift_is_compensated_where_one_device_is_less_than_a_step_of_the_adc(adc):
    torch.manual_seed(0)
    layer, x, errors = nn.Linear(512, 64, bias=False), torch.rand(64, 512), []
    for converter in {"adc": adc}, {"adc_bits": None, "out_bound": None}:
        net = ann.convert(layer, Crossbar(mapping="offset", ir_drop=0, **converter), x).eval()
        calibrate(net, [x], adc="adc" in converter)
        ann.hardware.drift(net, 3e7)
        errors.append(error_of(net, layer, x))
    assert errors[0] < 2 * errors[1] < 1


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("autocast", [True, False])
def test_an_offset_cancels_in_half_precision(autocast, training):
    torch.manual_seed(0)
    dtype = torch.float32 if autocast else torch.bfloat16
    layer, x = nn.Linear(512, 64, bias=False, dtype=dtype), torch.rand(64, 512, dtype=dtype)
    net = ann.convert(layer, Crossbar.ideal(mapping="offset", weight_bits=12, slices=3), x).train(training)
    with torch.autocast("cpu", enabled=autocast):
        assert error_of(net, layer, x) < 0.005
        y = net(x)
    assert y.dtype == torch.bfloat16
    y.sum().backward()
    assert_close(layer.weight.grad, x.sum(0).expand(64, -1), rtol=0.02, atol=0)


@pytest.mark.parametrize("convolution", [False, True])
def test_the_floor_of_a_pair_adds_read_noise(convolution):
    """With a ratio of 2, a pair holds 1 and 1/2 for a weight of 1, and the reading is doubled."""
    layer, x = (nn.Conv1d(2, 4, 3), torch.ones(4000, 2, 3)) if convolution else (nn.Linear(6, 4), torch.ones(4000, 6))
    nn.init.ones_(layer.weight)
    net = ann.convert(layer, Crossbar.ideal(rows=4, on_off_ratio=2, read_noise=0.1), x).eval()
    write_ranges(net, {"(model)": 1.0})
    with ann.noise_key(0):
        assert (net(x) - layer(x)).std().item() == pytest.approx(2 * 0.1 * math.sqrt(6 * 1.5), rel=0.03)


def test_the_formula_follows_the_circuit_as_the_floor_rises():
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 64, bias=False), torch.randn(256, 256).sign()
    wires = ann.hardware.Wires(0, 0.35, g_max=5, topology="B")
    chips = [Crossbar.ideal(on_off_ratio=10, **one) for one in ({"ir_drop": 1}, {"wires": wires})]
    formula, circuit = (error_of(ann.convert(layer, chip, x).eval(), layer, x) for chip in chips)
    assert formula == pytest.approx(circuit, rel=0.1)


def test_a_table_is_ranked_as_one_fault():
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(128, 64)
    net = ann.convert(layer, Crossbar.ideal(dac_bits=12, adc_bits=5, out_bound=10, adc=SARADC()), x).eval()
    calibrate(net, [x])
    ranking = ann.analysis.sensitivity(net, lambda net: -error_of(net, layer, x), by="effect", progress=False)
    assert [row.layer for row in ranking.layers] == ["adc", "dac_bits"]
    assert ranking.layers[0].alone == pytest.approx(ranking.analog, rel=0.05)
    assert ranking.layers[0].without > -0.01


def test_a_tables_setting_needs_its_kind():
    with pytest.raises(ValueError, match=r"'mismatch' of a TableADC needs a \"kind\".*SARADC"):
        Crossbar.from_dict({"adc": {"mismatch": 0.1}})

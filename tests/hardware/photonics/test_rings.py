import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import analognn as ann
from analognn.hardware import Product, RingBank, read_phases
from analognn.hardware.photonics.rings import add_drop, squared_sine


def run(hardware, matrix, x=None):
    product = Product("layer", tuple(matrix.shape))
    x = torch.eye(matrix.shape[1], dtype=matrix.dtype) if x is None else x
    return hardware.build(product)(x, matrix, None, product)


def textbook(detuning, r=0.95, a=0.99):
    denominator = 1 + a**2 * r**4 - 2 * a * r**2 * detuning.cos()
    return r**2 * (1 + a**2 - 2 * a * detuning.cos()) / denominator, a * (1 - r**2) ** 2 / denominator


@pytest.mark.parametrize(
    ("detuning", "expected"),
    [
        (0, (0.007953, 0.829357, 0.821403)),
        (0.1, (0.444765, 0.464180, 0.019415)),
        (math.pi, (0.996860, 0.002625, -0.994235)),
    ],
)
def test_a_ring_has_the_published_transmissions(detuning, expected):
    through, drop = (port.item() for port in add_drop(torch.tensor(detuning, dtype=torch.float64), 0.95, 0.99))
    assert (through, drop, drop - through) == pytest.approx(expected, abs=1e-6)


def test_the_through_port_is_an_all_pass_ring_whose_loss_includes_the_second_coupler():
    # torchonn's all-pass ring, (a, r) = (0.987, 0.99).
    through, _ = add_drop(torch.tensor([0, 0.05, math.pi], dtype=torch.float64), 0.99, 0.987 / 0.99)
    assert through.tolist() == pytest.approx([0.017207, 0.826652, 0.999869], abs=1e-6)
    detuning = torch.linspace(0, 0.05, 100_001, dtype=torch.float64)
    drop = add_drop(detuning, 0.99, 0.987 / 0.99)[1]
    assert math.pi / detuning[drop >= drop[0] / 2][-1] == pytest.approx(135.79, abs=0.02)  # the finesse


@given(st.floats(0, math.pi), st.floats(0.5, 0.99))
def test_a_lossless_ring_keeps_all_power(detuning, r):
    assert sum(add_drop(torch.tensor(detuning, dtype=torch.float64), r, 1.0)).item() == pytest.approx(1)


@given(st.floats(0.01, 3), st.floats(0.8, 0.99), st.floats(0.9, 1))
def test_the_detuning_for_a_weight_gives_that_weight(detuning, r, a):
    through, drop = textbook(torch.tensor(detuning, dtype=torch.float64), r, a)
    assert 2 * squared_sine(drop - through, r, a).sqrt().asin().item() == pytest.approx(detuning, rel=1e-6)


def test_weights_beyond_the_reach_of_a_ring_are_clipped():
    hardware = RingBank.ideal(full_scale=1.0, max_detuning=math.pi)
    assert hardware.weight_range == pytest.approx((-0.994235, 0.821403), abs=1e-6)
    result = run(hardware, torch.tensor([[2.0, -2, 1, -1.9]])).flatten()
    assert result.tolist() == pytest.approx([2 * 0.821403, 2 * -0.994235, 1, -1.9], abs=1e-5)


def test_a_ring_that_cannot_reach_both_signs_is_refused():
    with pytest.raises(ValueError, match=r"needs both signs\. Raise max_detuning"):
        RingBank(max_detuning=0.05)
    with pytest.raises(ValueError, match=r"needs both signs\. Raise round_trip"):
        RingBank(round_trip=0.5)


def test_the_detunings_that_are_read_out_make_the_matrix_that_the_layer_applies():
    x = torch.eye(10, dtype=torch.float64)
    net = ann.convert(nn.Sequential(nn.Linear(10, 30, bias=False)).double(), RingBank.ideal(detuning_bits=3), x)
    controls = read_phases(net)["0"]
    assert controls["detuning"].unique().tolist() == pytest.approx([0.4 * k / 7 for k in range(7)])
    through, drop = textbook(controls["detuning"])
    torch.testing.assert_close(net(x).T, (drop - through) * controls["gain"][:, [0] * 8 + [1] * 2])


@pytest.mark.parametrize("setting", ["detuning_noise", "detuning_error"])
def test_a_detuning_error_moves_a_weight_by_the_slope_of_the_resonance(setting):
    detuning = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    through, drop = textbook(detuning)
    slope = torch.autograd.grad(drop - through, detuning)[0].item()
    matrix = torch.tensor([[0.821403, 0.019415]]).repeat(20_000, 1)
    result = run(RingBank.ideal(**{setting: 0.001}), matrix)[1]
    assert result.std().item() == pytest.approx(0.001 * abs(slope), rel=0.02)


def test_detectors_see_both_ports_and_a_signed_input_takes_a_second_pass():
    hardware = RingBank.ideal(size=2, power=1e-3, responsivity=1.0)
    matrix = torch.tensor([[0.821403, 0.019415, 3 * 0.821403]])  # two banks, with the gains 1 and 3
    x = torch.tensor([[1.0, 2, 0.5], [1, -2, 0.5]])  # its gain is 2
    y = run(hardware, matrix, x.repeat(100_000, 1, 1)).squeeze(-1)
    on, off = 0.007953 + 0.829357, 0.444765 + 0.464180
    shot, thermal = 1.79007e-3**2 * (0.5 * on + off + 9 * 0.25 * on), 1.82032e-3**2 * (1 + 9)
    assert y.var(0).tolist() == pytest.approx([4 * (shot + thermal), 4 * (shot + 2 * thermal)], rel=0.02)
    torch.testing.assert_close(y.mean(0), x @ matrix[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("change", [{"self_coupling": 0.9}, {"round_trip": 0.98}, {"max_detuning": 0.8}, {"size": 2}])
def test_each_part_of_the_ring_design_changes_the_result(change):
    layer, x = torch.nn.Linear(8, 4), torch.randn(5, 8)
    with ann.noise_key(1):
        usual, again, changed = (ann.convert(layer, RingBank(**settings), x)(x) for settings in ({}, {}, change))
    assert torch.equal(usual, again) and not torch.allclose(usual, changed)

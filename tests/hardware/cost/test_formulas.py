"""`cost` on single tiles and cores, against figures from a separate NumPy transcription of the published formulas.

Energies are in pJ, times in ns, powers in mW and areas in µm².
"""

import itertools
import math

import pytest
import torch
from torch import nn

import analognn as ann
from analognn.hardware import Crossbar, MeasuredDevice, MZIMesh, RingBank, Technology, cost, read_phases, write_ranges


def uniform(microsiemens):
    """Perfect devices. With weights of ±1, each pair then conducts this much."""
    return MeasuredDevice(levels=(0, microsiemens), spread=(0, 0))


def signed(*sizes):
    model = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in itertools.pairwise(sizes)))
    for layer in model:
        layer.weight.data = 2.0 * torch.randint(2, layer.weight.shape) - 1
    return model


def one_tile(chip, outputs, x, technology=None):
    net = ann.convert(signed(x.shape[1], outputs), chip, x)
    write_ranges(net, {"0": 1.0})
    return cost(net, x, technology=technology).per_sample(len(x))


def in_pj(found):
    return {name: 1e12 * energy for name, energy in found.components.items()}


def ninth(rows):
    """Inputs whose mean square is exactly 1/9, and which a DAC does not round."""
    return torch.eye(9)[:, torch.arange(rows) % 9]


@pytest.mark.parametrize(
    ("rows", "columns", "parts", "energy", "time", "area"),
    [
        (512, 512, (165.888, 93.207, 358.955, 41.804), 659.9, 264.94, 161_826),
        (392, 256, (127.008, 35.681, 179.478, 20.902), 363.1, 214.78, 78_601),
        (256, 128, (82.944, 11.651, 89.739, 10.451), 194.8, 157.95, 37_990),
        (128, 10, (41.472, 0.455, 7.011, 0.816), 49.8, 104.45, 2_872),
    ],
)
def test_a_tile(rows, columns, parts, energy, time, area):
    found = one_tile(Crossbar(device=uniform(8)), columns, ninth(rows))
    assert in_pj(found) == pytest.approx(dict(zip(("DAC", "array", "ADC", "sum"), parts, strict=True)), abs=6e-4)
    assert 1e12 * found.energy == pytest.approx(energy, abs=0.06)
    assert 1e9 * found.latency == pytest.approx(time, abs=0.006)
    assert 1e12 * found.area == pytest.approx(area, abs=0.6)


def test_a_network_of_four_tiles():
    x = ninth(784)
    net = ann.convert(signed(784, 256, 128, 10), Crossbar(device=uniform(8)), x)
    write_ranges(net, dict.fromkeys("012", 1.0))

    class Ninth(nn.Module):
        def forward(self, x):
            return 0 * x + ninth(x.shape[1])

    net.splice(ann.before(["1", "2"]), Ninth())
    found = cost(net, x).per_sample(9)
    assert [row["tiles"] for row in found.layers] == [2, 1, 1]
    assert [row["use"] for row in found.layers] == [392 / 512, 0.5, 0.25]
    assert (1e12 * found.energy, 1e9 * found.latency) == pytest.approx((970.68, 477.19), abs=0.01)
    assert 1e12 * found.area == pytest.approx(198_064, abs=1)
    assert found.tops_per_watt == pytest.approx(483.7, abs=0.05)
    assert found.throughput == pytest.approx(1e9 / 214.78, rel=1e-4)


@pytest.mark.parametrize(
    ("bits", "expected"),
    [
        (4, (0.3242, 183.0, 9.25, 0.719, 0.719, 0.162, 0.4464, 0.740)),
        (6, (0.4893, 617.7, 13.87, 0.829, 0.829, 0.243, 1.1905, 1.110)),
        (8, (0.7011, 2084.7, 18.49, 1.33, 1.33, 0.324, 3.5714, 1.480)),
        (10, (1.6593, 7035.6, 23.12, 2.57, 10.8, 0.405, 11.4286, 1.850)),
        (12, (14.5615, 23744.3, 27.74, 22.6, 104, 0.486, 38.0952, 2.220)),
    ],
)
def test_converters_scale_with_their_bits(bits, expected):
    plain = Technology()
    fitted = [Technology(adc_rate=rate).adc_energy(bits) for rate in (1e8, 1e9)]
    adc = plain.adc_energy(bits), plain.adc_area(bits), 1e-3 * plain.adc_time(bits, 256)
    others = plain.dac_energy(bits), plain.fast_dac_energy(bits), plain.fast_adc_energy(bits)
    assert [1e12 * one for one in (*adc, *others)] == pytest.approx(expected[:3] + expected[5:], rel=5e-4)
    assert [1e12 * one for one in fitted] == pytest.approx(expected[3:5], rel=5e-3)


def test_the_fitted_adc_at_32_nm_and_zigzags_own_cycle():
    technology = Technology(adc_rate=1e9, feature_size=32e-9)
    assert (1e12 * technology.adc_energy(8), 1e12 * technology.adc_area(8)) == pytest.approx((1.7137, 5972), rel=1e-4)
    assert 1e9 * Technology().adc_time(8, 128) == pytest.approx(11.80672)
    assert Technology().dac_energy(1) == Technology().adc_area(1) == 0


def half_on(rows, level=1.0):
    return level * torch.eye(2)[:, torch.arange(rows) % 2]


@pytest.mark.parametrize(
    ("phases", "bare", "whole", "time", "efficiency"),
    [(1, 1947.9, 13_438, 145.5, 9.76), (4, 2797.9, 48_756, 582, 2.69)],
)
def test_hermes(phases, bare, whole, time, efficiency):
    chip = Crossbar(rows=256, cols=256, device=uniform(10))
    found = one_tile(chip, 256, half_on(256), Technology.hermes(sign_phases=phases))
    parts = in_pj(found)
    assert parts["array"] == pytest.approx(1664.6, abs=0.05)
    assert 1e12 * found.energy - parts["overhead"] == pytest.approx(bare, abs=0.1)
    assert (1e12 * found.energy, 1e9 * found.latency) == pytest.approx((whole, time), rel=2e-4)
    assert (found.tops_per_watt, 1e6 * found.area) == pytest.approx((efficiency, 0.571), rel=2e-3)
    assert "overhead of 78.97 mW" in str(found)


@pytest.mark.parametrize(
    ("bits", "adc_bits", "time", "bare", "whole"),
    [
        (2, 3, 1470, 128.2, 45.1),
        (2, 4, 1770, 109.3, 37.8),
        (3, 5, 2610, 73.4, 25.5),
        (4, 6, 3990, 55.1, 17.5),
        (5, 7, 6450, 43.9, 11.6),
        (6, 8, 11070, 35.9, 7.3),
    ],
)
def test_neurram(bits, adc_bits, time, bare, whole):
    device = MeasuredDevice(levels=(1, 4), spread=(0, 0))  # the idle device draws current too
    chip = Crossbar(rows=128, cols=256, dac_bits=bits, pass_bits=1, adc_bits=adc_bits, device=device)
    found = one_tile(chip, 256, half_on(128), Technology.neurram())
    assert 1e9 * found.latency == pytest.approx(time)
    assert 65_536 / (1e12 * found.energy - in_pj(found)["overhead"]) == pytest.approx(bare, abs=0.06)
    assert found.tops_per_watt == pytest.approx(whole, abs=0.06)
    assert adc_bits != 8 or 1e6 * found.area == pytest.approx(0.62, abs=0.005)


def test_isaac():
    """Its 16 one-bit passes are 17 bits with a sign. Of an offset weight's eight cells, each is at 400 µS."""
    device = MeasuredDevice(levels=(400, 400.0001), spread=(0, 0))
    chip = Crossbar.isaac(dac_bits=17, adc_bits=8, on_off_ratio=None, device=device)
    timing = {"adc_time_per_bit": 0, "adc_time_per_row": 0, "adc_setup_time": 1e-9 / 1.28, "read_time": 1e-9}
    technology = Technology(columns_per_adc=128, sample_and_hold=True, cell_area=16, feature_size=32e-9, **timing)
    found = one_tile(chip, 16, half_on(128), technology)
    assert in_pj(found) == pytest.approx({"DAC": 0, "array": 2097.2, "ADC": 1435.8, "sum": 167.2}, abs=0.06)
    assert (1e9 * found.latency, 1e12 * found.area) == pytest.approx((1600, 2489), abs=0.5)
    assert found.tops_per_watt == pytest.approx(1.11, abs=0.005)


def core(chip, x, technology=None):
    net = ann.convert(nn.Sequential(nn.Linear(chip.size, chip.size)), chip, x)
    found = cost(net, x, technology=technology).per_sample(len(x))
    return net, found, {name: 5 * energy for name, energy in in_pj(found).items()}  # mW, at five symbols a ns


@pytest.mark.parametrize(
    ("size", "powers", "holding", "total", "area"),
    [
        (16, (19510.5, 285.7, 36.0, 83.2, 118.4), 15840, 35873.8, 4.8301),
        (8, (258.1, 142.9, 18.0, 41.6, 59.2), 4080, 4599.8, 1.3230),
    ],
)
def test_a_mesh(size, powers, holding, total, area):
    """The check values have every phase at π."""
    net, found, parts = core(MZIMesh(size=size, dac_bits=8, adc_bits=8), torch.randn(3, size))
    phases = torch.cat([one.flatten() for name, one in read_phases(net)["0"].items() if "_" in name or name == "psi"])
    assert len(phases) == 2 * size**2 + size
    assert parts.pop("holding") == pytest.approx(holding * phases.mean().item() / math.pi, rel=1e-6)
    assert list(parts.values()) == pytest.approx(powers, abs=0.06)
    assert sum(parts.values()) + holding == pytest.approx(total, abs=0.1)
    assert (1e9 * found.latency, 1e6 * found.area) == pytest.approx((0.2, area), abs=1e-4)


def test_a_mesh_with_mems_shifters_and_one_with_its_own_loss():
    x = torch.randn(3, 8)
    _, found, parts = core(MZIMesh(size=8), x, Technology(heater_power=0))
    assert (sum(parts.values()), found.tops_per_watt) == pytest.approx((519.8, 1.2313), rel=1e-4)
    assert "dac_bits is off, and is counted as 8" in str(found)
    # The simulation lets 14 of the 17 MZIs dim the light at the detectors, so the laser makes up for only 3.
    laser = core(MZIMesh(size=8, loss_db=0.1, power=1e-3), x)[2]["laser"]
    assert laser == pytest.approx(8 * (10 ** ((1.2 + 0.3) / 10) + 1) / 0.2)


def test_a_ring_bank_takes_two_symbols_for_a_signed_input():
    x = torch.rand(4, 8)
    _, found, parts = core(RingBank(dac_bits=8, adc_bits=8), x)
    assert list(parts.values()) == pytest.approx([73.3, 142.9, 11.3, 76.8, 41.6, 59.2], abs=0.06)
    assert (found.tops_per_watt, 1e6 * found.area) == pytest.approx((1.5801, 0.2420), abs=1e-4)
    x[0, 3] = -1
    mixed = core(RingBank(), x)[1]
    assert (mixed.energy, mixed.latency) == pytest.approx((1.25 * found.energy, 1.25 * found.latency), rel=1e-9, abs=0)


def test_the_photonic_parts_give_the_powers_of_two_other_designs():
    """The converters, modulators and receivers of Lightening-Transformer's LT-B and of Lightmatter's chip."""
    technology = Technology()
    dacs = [1e3 * 1440 * 5e9 * technology.fast_dac_energy(bits) for bits in (4, 8)]
    adcs = [1e3 * 576 * 5e9 * technology.fast_adc_energy(bits) for bits in (4, 8)]
    assert dacs + adcs == pytest.approx([3214.3, 25714.3, 2131.2, 4262.4], abs=0.06)
    each = technology.fast_dac_energy(10), technology.modulator_energy, technology.fast_adc_energy(11)
    watts = [512 * 0.5e9 * energy for energy in each] + [512 * technology.receiver_power]
    assert watts == pytest.approx([2.92, 0.12, 0.52, 2.66], abs=0.007)

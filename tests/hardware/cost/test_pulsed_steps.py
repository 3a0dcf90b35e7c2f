"""A pulsed crossbar's cost, against a plain crossbar's and against the pulses that it has counted."""

import copy
import math

import pytest
import torch
from torch import nn

import analognn as ann
from analognn.hardware import Crossbar, PulsedCrossbar, Technology, cost, count_pulses

PLAIN = Technology()


def close(expected):
    return pytest.approx(expected, rel=1e-5, abs=0)


def trained(update, steps=2, between=None, **options):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)), torch.randn(4, 6)
    net = ann.convert(model, PulsedCrossbar(update=update, backward_adc_bits=5), x, **options)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.3)
    for _ in range(steps):
        optimizer.zero_grad()
        net(x).square().sum().backward()
        if between is not None:
            between(net, x)
        optimizer.step()
    return net, x


@pytest.mark.parametrize("bound", [12.0, 1.1])
def test_inference_costs_what_it_does_on_a_crossbar_with_the_same_conductances(bound):
    model, x = nn.Sequential(nn.Conv1d(4, 6, 3, groups=2)), 2.0 * torch.randint(2, (3, 4, 5)) - 1
    model[0].weight.data = 2.0 * torch.randint(2, model[0].weight.shape) - 1
    settings = {"rows": 3, "cols": 2, "dac_bits": 7, "adc_bits": 9, "out_bound": bound, "bound_management": True}
    pulsed, plain = (cost(ann.convert(model, kind.ideal(**settings), x), x) for kind in (PulsedCrossbar, Crossbar))
    assert pulsed.components == close(plain.components)
    assert (pulsed.latency, pulsed.area) == close((plain.latency, plain.area))
    assert (pulsed.components["DAC"] > 1.5 * 9 * 8 * 3 * PLAIN.dac_energy(7)) == (bound < 3)
    assert pulsed.training is None and "no training step has been made" in str(pulsed)


def test_a_step_adds_the_backward_product_of_all_but_the_first_layer_and_the_counted_pulses():
    net, x = trained(ann.hardware.PulsedSGD())
    state = copy.deepcopy(net.state_dict())
    found = cost(net, x, technology=Technology(pulse_energy=3e-12))
    assert all(torch.equal(value, state[key]) for key, value in net.state_dict().items())
    first, last = found.training.layers
    each = 3 * PLAIN.dac_energy(7) + 5 * (PLAIN.adc_energy(5) + 13 * 6.3e-15 * 0.81)
    assert (first["backward_energy"], last["backward_energy"]) == close((0, 4 * each + last["array_energy"]))
    pulses = 3e-12 * sum(row["pulses"] for row in count_pulses(net)) / 2
    assert found.training.energy == close(found.energy + last["backward_energy"] + pulses) and pulses > 0
    backward = 4 * (10e-9 + 8 * PLAIN.adc_time(5, 3))
    assert found.training.latency == close(found.latency + backward + 2 * 4 * 31 * 10e-9)
    assert "assumptions and no published figures" in str(found)
    assert str(ann.hardware.Cost.from_dict(found.to_dict())) == str(found)
    assert found.per_sample(4).training.energy == close(found.training.energy / 4)


def test_a_transfer_reads_the_fast_array_and_mixed_precision_computes_digitally():
    net, x = trained(ann.hardware.TikiTaka())
    found = cost(net, x).training
    column = PLAIN.adc_energy(9) + 17 * 6.3e-15 * 0.81
    assert found.components["transfer"] == close(4 * (2 * PLAIN.dac_energy(7) + (5 + 3) * column))
    assert found.components["pulses"] == close(sum(r["pulses"] + r["fast_pulses"] for r in count_pulses(net)) / 2e12)

    found = cost(*trained(ann.hardware.MixedPrecision(), skip="0")).training
    assert found.components["digital"] == close(0.23e-12 * 4 * (3 * 6 * 5 + 5 * 3))


def test_a_step_is_unknown_if_a_layer_is_on_a_chip_that_cannot_train():
    net, x = trained(ann.hardware.PulsedSGD(), only="2")
    found = cost(ann.convert(net, Crossbar(), x, only="0"), x)
    assert found.energy > 0 and math.isnan(found.training.energy) and "training on Crossbar" in str(found)


def test_its_converters_can_be_searched():
    net, x = trained(ann.hardware.TTv2())
    state, wanted = copy.deepcopy(net.state_dict()), net.source(x).detach()
    front = ann.hardware.search(
        net, lambda net: -(net(x) - wanted).norm(), x, {"adc_bits": [4, 9]}, trials=2, chips=1, progress=False
    )
    assert all(torch.equal(value, state[key]) for key, value in net.state_dict().items())
    assert [point.settings["0"] for point in front] == [{"adc_bits": 4}, {"adc_bits": 9}]


def test_asking_in_the_middle_of_a_step_does_not_change_the_training():
    plain, asked = (trained(ann.hardware.TTv2(), between=between)[0].state_dict() for between in (None, cost))
    assert all(torch.equal(value, asked[key]) for key, value in plain.items())

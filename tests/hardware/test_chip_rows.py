"""A row of `evaluate_chips` is measured at the seed and the age that it names, whatever its metric does."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.hardware import PCM, Crossbar, ReRAM, RingBank, calibrate, configure, drift, evaluate_chips, program

CHIP, AGES = Crossbar.ideal(device=PCM()), [0, 3e7]
X = torch.randn(5, 12, generator=torch.Generator().manual_seed(0))


def layer_on(chip):
    return ann.convert(nn.Linear(12, 4, bias=False), chip, X)


def measured(net, metric, chips=(3, 4)):
    return torch.tensor([row["value"] for row in evaluate_chips(net, metric, chips=chips, ages=AGES, progress=False)])


def by_hand(weight, chip=CHIP):
    net, results = layer_on(chip).eval(), []
    net.source.weight.data.copy_(weight)
    for seed in 3, 4:
        for age in AGES:
            program(net, seed)
            drift(net, age)
            results.append(net(X).detach())
    return torch.stack(results)


def swaps(net, weight):
    real, net.source.weight.data = net.source.weight.data, weight
    result = net(X)
    net.source.weight.data = real
    return result


def trains(net, weight):
    with torch.enable_grad():
        net.train()(X).sum().backward()
    net.source.weight.data.copy_(weight)
    return net.eval()(X)


def loads(net, weight):
    other = layer_on(CHIP)
    other.source.weight.data.copy_(weight)
    program(other, 99)
    net.load_state_dict(other.state_dict())
    return net(X)


def calibrates(net, weight):
    calibrate(net, [X])
    return swaps(net, weight)


def copies(net, weight):
    return swaps(copy.deepcopy(net), weight)


def leaves_a_mess(net, weight):
    result = swaps(net, weight)
    program(net.train(), 99)
    return result


@pytest.mark.parametrize("metric", [swaps, trains, loads, calibrates, copies, leaves_a_mess])
def test_other_weights_are_measured_at_the_rows_seed_and_age(metric):
    weight = torch.randn(4, 12).sign()
    expected = by_hand(weight)
    assert_close(measured(layer_on(CHIP), lambda net: metric(net, weight)), expected)
    assert expected[1].norm() < 0.7 * expected[0].norm()


def test_another_device_is_measured_at_the_rows_age_and_does_not_stay():
    def metric(net):
        configure(net, device=ReRAM())
        configure(net, device=PCM(drift=2))
        return net(X)

    net = layer_on(CHIP).eval()
    before = net(X)
    assert_close(measured(net, metric), by_hand(net.source.weight, CHIP.replace(device=PCM(drift=2))))
    assert torch.equal(net(X), before)


def test_a_layer_that_the_metric_is_the_first_to_reach_keeps_the_age():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.usual, self.rare = nn.Linear(12, 4), nn.Linear(12, 4, bias=False)

        def forward(self, x, rare=False):
            return self.rare(x) if rare else self.usual(x)

    def metric(net):
        first = net(X, True)
        net.source.rare.weight.neg_()
        return net(X, True).norm() / first.norm()

    net = ann.convert(Branches(), CHIP.replace(learn_range=False), X)
    with pytest.warns(UserWarning, match="ran for the first time"):
        (row,) = evaluate_chips(net, metric, chips=1, ages=[3e7], progress=False)
    assert row["value"] == pytest.approx(1, abs=0.25)  # a new chip would give twice as much


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda net: net.train(), r"in training mode.*net.eval\(\)"),
        (lambda net: drift(net, 5), "at seed 3 and age 5.0"),
        (lambda net: program(net, 8), "at seed 8"),
        (lambda net: configure(net, device=None), "Nothing in this network can age"),
    ],
)
def test_a_row_that_would_be_mislabelled_is_refused(action, message):
    net = layer_on(CHIP).eval()
    drift(net, 100)
    before = net(X)
    with pytest.raises(ValueError, match=message):
        measured(net, lambda net: (action(net), net(X))[1])
    assert torch.equal(net(X), before)


def test_rings_may_be_measured_in_training_mode():
    net = layer_on(RingBank.ideal(detuning_error=0.01))
    rows = [evaluate_chips(net, lambda net, m=mode: net.train(m)(X), chips=2, progress=False) for mode in (True, False)]
    assert rows[0] == rows[1]


def test_afterwards_new_weights_make_a_new_chip_again():
    net, kept = layer_on(CHIP).eval(), []
    measured(net, lambda net: kept.extend([copy.deepcopy(net), pickle.loads(pickle.dumps(net))]) or 0.0, chips=[3])
    program(net, 3)
    drift(net, 3e7)
    weight = torch.randn(4, 12)
    for one in net, *kept[-2:]:
        assert_close(swaps(one, weight), by_hand(weight)[0])

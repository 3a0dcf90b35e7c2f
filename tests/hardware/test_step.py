"""The step event belongs to a network's own parameters, and `hardware.step` stands in for an optimiser."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.hardware import Crossbar, SignalChain, step
from analognn.kernels import use_backend

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
GAINS = SignalChain(autorange=True)
chips = pytest.mark.parametrize("chip", [Crossbar(clip_sigma=1.0), GAINS], ids=["crossbar", "gains"])


@pytest.fixture(autouse=True)
def _uncompiled():
    with use_backend("torch"):
        yield


def network(chip, **options):
    return ann.convert(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), chip, X, **options)


def backward(net):
    net.zero_grad()
    with ann.noise_key(1):
        net(X).square().mean().backward()
    return copy.deepcopy(net.state_dict())


@chips
def test_a_hand_written_update_and_step_equal_an_optimiser(chip, engine):
    net = network(chip)
    net.engine = engine
    twin = copy.deepcopy(net)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for _ in range(3):
        backward(net), backward(twin)
        optimizer.step()
        with torch.no_grad():
            for parameter in net.parameters():
                parameter -= 0.1 * parameter.grad
        net.zero_grad()
        step(net)
        step(net)  # nothing is left to do
        assert_close(net.state_dict(), twin.state_dict())


@chips
def test_another_networks_step_changes_nothing(chip):
    net, other = network(chip), network(chip)
    before, _ = backward(net), backward(other)
    torch.optim.SGD(other.parameters(), 0.1).step()
    step(other)
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    step(nn.ModuleList([other, net]))
    assert not all(map(torch.equal, net.state_dict().values(), before.values()))


@pytest.mark.parametrize("trained", ["a digital head", "a splice"])
def test_the_gains_of_frozen_layers_follow_any_optimiser_of_the_network(trained):
    net = network(GAINS, skip="2").requires_grad_(False)
    parameters = net.source[2] if trained == "a digital head" else net.splice(ann.after("2"), nn.PReLU()).modules[0]
    optimizer = torch.optim.SGD(parameters.requires_grad_().parameters(), 0.1)
    assert backward(net)["analog.hardware.0.input_gain.held"] == 0
    optimizer.step()
    assert net.state_dict()["analog.hardware.0.input_gain.held"] > 0


def test_step_clips_after_a_search_without_gradients_but_not_frozen_weights():
    net = network(Crossbar.ideal(clip_sigma=1.0))
    first, last = net.source[0].weight, net.source[2].weight.requires_grad_(False)
    expected = first.clamp(-first.std(), first.std()), last.clone()
    with torch.no_grad():
        net(X)
    step(net)
    assert_close((first, last), expected)


@chips
def test_a_network_that_waits_for_a_step_can_be_freed(chip):
    net = network(chip)
    net.splice(ann.on_chip("0", "sums"), nn.PReLU())
    net(X)
    gone = [weakref.ref(part) for part in (net.source, ann.graph.converted_layers(net)[0].module)]
    del net
    gc.collect()
    gc.collect()
    assert [one() for one in gone] == [None, None]


def test_step_refuses_a_plain_model():
    with pytest.raises(ann.GraphError, match="step found no converted layer"):
        step(nn.Linear(2, 2))

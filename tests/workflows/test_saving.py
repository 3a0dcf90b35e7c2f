"""State dicts, copies and pickles."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import analognn as ann


def train(net, x, steps=2):
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    torch.manual_seed(5)
    for _ in range(steps):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
    return net


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def saved_and_loaded(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_a_checkpoint_keeps_parameter_identity_and_changes_no_later_step(net, make, x):
    state, other = saved_and_loaded(train(net, x).state_dict()), make()
    parameters = list(other.parameters())
    other.load_state_dict(state)
    assert all(a is b for a, b in zip(parameters, other.parameters(), strict=True))
    assert_same(train(net, x), train(other, x))
    with ann.noise_key(1):
        assert torch.equal(net.eval()(x), other.eval()(x))


def test_digital_weights_load_and_export(net, x):
    fresh, digital = copy.deepcopy(net), copy.deepcopy(net.source)
    keys = list(digital.state_dict())
    assert [key for key in net.state_dict() if not key.startswith("analog.")] == keys
    train(net, x)
    exported = copy.deepcopy(digital)
    exported.load_state_dict(net.source.state_dict())
    assert torch.equal(exported[4].weight, net.state_dict()["4.weight"])
    assert not torch.equal(exported[4].weight, digital[4].weight)
    net.load_state_dict(digital.state_dict())
    assert_same(net, fresh)


def test_a_checkpoint_of_other_edits_is_refused(net):
    with pytest.raises(RuntimeError, match=r"Unexpected.*analog\."):
        ann.record(net.source, torch.zeros(2, 2, 4, 4)).load_state_dict(net.state_dict())


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net)), lambda net: saved_and_loaded(net, weights_only=False)],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_shares_nothing_and_trains_alike(duplicate, steps, net, x):
    other = duplicate(train(net, x, steps))
    assert other.engine == net.engine and not set(net.modules()) & set(other.modules())
    before = copy.deepcopy(net.state_dict())
    train(other, x)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert_same(train(net, x), other)


def test_selectors_need_not_be_picklable_and_tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    net = ann.convert(model, ann.hardware.SignalChain(), x := torch.randn(2, 3), only=lambda path, module: path == "1")
    other = pickle.loads(pickle.dumps(net))
    assert other.source[0].weight is other.source[1].weight
    with ann.noise_key(1):
        assert torch.equal(net(x), other(x))


def test_weight_averaging(net, x):
    averaged, weights = AveragedModel(net), []
    for _ in range(3):
        averaged.update_parameters(train(net, x, 1))
        weights.append(net.source[4].weight.detach().clone())
    torch.testing.assert_close(averaged.module.source[4].weight, torch.stack(weights).mean(0))
    assert not torch.equal(averaged.eval()(x), averaged(x))


def test_a_network_pickled_in_format_1_opens_whole(x):
    """The file holds a trained network with an edit of each kind, its state dict, and its output under key 1."""
    kept = torch.load(Path(__file__).with_name("network_format1.pt"), weights_only=False)
    torch.testing.assert_close(kept["network"].state_dict(), kept["state"], rtol=0, atol=0)
    with ann.noise_key(1):
        torch.testing.assert_close(kept["network"](x), kept["output"], rtol=1e-3, atol=1e-3)


def more_format_1():
    return torch.load(Path(__file__).with_name("networks_format1.pt"), weights_only=False)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["reram", "measured", "mesh", "rings", "gains", "wired", "feedback"])
def test_every_chip_and_wiring_pickled_in_format_1_opens_whole(name, training):
    """Each network is stored with its state dict, and with its output and gradients under key 1 in both modes."""
    stored = more_format_1()
    kept = stored["networks"][name]
    net = kept["network"].train(training)
    torch.testing.assert_close(net.state_dict(), kept["state"], rtol=0, atol=0)
    with ann.noise_key(1):
        y = net(stored["x"])
    grads = torch.autograd.grad(y.square().sum(), [p for p in net.parameters() if p.requires_grad])
    torch.testing.assert_close((y, grads), kept["results"][training], rtol=1e-3, atol=1e-3)


def test_sites_pickled_in_format_1_open():
    assert more_format_1()["sites"] == [ann.grad(ann.after("0")), ann.param("*.weight")]

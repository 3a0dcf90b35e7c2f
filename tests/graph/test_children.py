"""A child that is reached through the network has the chips and edits, and is otherwise the model's own."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import analognn as ann
from analognn.hardware import SignalChain
from tests.graph.helpers import Scale, Shift, mlp

X = torch.linspace(-1, 2, 12).reshape(3, 4)
COARSE = SignalChain.ideal(precision=4)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 2)])

    def forward(self, x):
        return self.layers[1](self.first(x))

    def first(self, x):
        return self.layers[0](x)

    def each(self, x):
        for layer in self.layers:
            yield (x := layer(x))


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.heads = Encoder(), nn.ModuleDict({"decoder": nn.Linear(2, 4)})

    def forward(self, x):
        return self.heads["decoder"](self.encoder(x))


def on_chip(layer, x):
    rounded = ann.precision.ReducePrecision(4)
    return rounded(nn.functional.linear(rounded(x), rounded(layer.weight), rounded(layer.bias)))


WAYS = {
    "call": lambda net: net.encoder(X),
    "forward": lambda net: net.encoder.forward(X),
    "after eval": lambda net: net.encoder.eval()(X),
    "method": lambda net: net.encoder.layers[1](net.encoder.first(X)),
    "generator": lambda net: list(net.encoder.each(X))[-1],
    "get_submodule": lambda net: net.get_submodule("encoder")(X),
    "children": lambda net: nn.Sequential(*list(net.children())[:1])(X),
    "iteration": lambda net: nn.Sequential(*net.encoder.layers)(X),
    "copy": lambda net: copy.deepcopy(net.encoder)(X),
    "pickle": lambda net: pickle.loads(pickle.dumps(net.encoder))(X),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_child_runs_on_its_chips_with_its_edits(way):
    net = ann.convert(model := Autoencoder(), COARSE, X)
    net.splice(ann.after("encoder.layers.0"), Shift(0.3))
    net.splice(ann.grad(ann.param("*.weight")), Scale(2.0))
    first, second = model.encoder.layers
    expected = on_chip(second, on_chip(first, X) + 0.3)
    torch.testing.assert_close(y := WAYS[way](net), expected)
    if way not in ("copy", "pickle"):
        found, plain = (torch.autograd.grad(result.sum(), first.weight)[0] for result in (y, expected))
        torch.testing.assert_close(found, 2 * plain)
    torch.testing.assert_close(model.encoder(X), second(first(X)))


def test_the_parts_together_are_the_whole():
    net = ann.convert(Autoencoder(), COARSE, X)
    net.splice(ann.before("heads.decoder"), Scale(2.0))
    assert torch.equal(next(iter(net.heads.values()))(net.encoder(X)), net(X))


def test_a_childs_parameters_and_attributes_are_the_models():
    net = ann.convert(model := mlp(), COARSE, X)
    assert net.fc1.weight is model.fc1.weight and isinstance(net.fc1, nn.Linear) and net.fc1 == model.fc1
    assert [id(p) for p in net.fc1.parameters()] == [id(p) for p in model.fc1.parameters()]
    net.fc1.note = "set"
    net.fc1.requires_grad_(False)
    prune.l1_unstructured(net.fc2, "weight", 0.5)
    assert model.fc1.note == "set" and not model.fc1.weight.requires_grad and prune.is_pruned(model.fc2)


def test_a_child_that_is_put_back_into_the_model_leaves_the_model_digital():
    net = ann.convert(model := mlp(), COARSE, X)
    digital, analog = model(X), net(X)
    net.fc3 = nn.Sequential(net.fc3, nn.Identity())
    assert type(model.fc3[0]) is nn.Linear and torch.equal(model(X), digital) and torch.equal(net(X), analog)


def test_a_converted_sequential_is_a_sequence():
    net = ann.convert(model := mlp(), COARSE, X)
    assert len(net) == len(list(net)) == 5 and net[0].weight is model[0].weight
    torch.testing.assert_close(net[:2](X), on_chip(model.fc1, X).tanh())
    assert torch.equal(net[2:](net[:2](X)), net(X))
    net[-1] = nn.Linear(5, 7)
    assert net(X).shape == (3, 7) and model[-1].out_features == 7
    assert list(reversed(net._modules.items())) == list(net._modules.items())[::-1]


def test_a_network_whose_model_is_no_sequence_is_true_and_has_no_length():
    net = ann.record(Autoencoder(), X)
    assert net and net.encoder is net.source.encoder
    with pytest.raises(TypeError, match="Autoencoder"):
        len(net)


def test_a_route_is_refused_only_where_a_child_would_need_it():
    net = ann.record(model := mlp(), X)
    ann.nn.direct_feedback_alignment(net)
    with torch.no_grad():
        assert torch.equal(net.fc1(X), model.fc1(X))
    with pytest.raises(ann.GraphError, match="cannot honour route"):
        net.fc1(X)


def test_a_forward_that_is_wrapped_through_the_network_is_on_the_chip_once():
    net = ann.convert(model := mlp(), COARSE, X)
    before, digital, inner = net(X), model(X), net.fc3.forward
    net.fc3.forward = lambda x: 2 * inner(x)
    torch.testing.assert_close(net(X), 2 * before)
    torch.testing.assert_close(model(X), 2 * digital)

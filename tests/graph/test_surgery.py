"""Chips and edits stay on a model that is pruned, reparametrised, wrapped or given a new head afterwards."""

import copy
import pickle
import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import analognn as ann
from analognn.graph import converted_layers
from analognn.graph.edit.sites import weight_names
from analognn.graph.network import planner_of
from analognn.hardware import Crossbar, SignalChain, calibrate, configure, drift, program
from tests.graph.helpers import Model, Scale, Shift, mlp, step

X = torch.linspace(-1, 2, 24).reshape(6, 4)
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def prune_for_good(model):
    prune.remove(prune.l1_unstructured(model.fc2, "weight", 0.3), "weight")


SURGERY = {
    "prune": lambda model: prune.l1_unstructured(model.fc2, "weight", 0.3),
    "weight_norm": lambda model: parametrizations.weight_norm(model.fc2),
    "hooked weight_norm": lambda model: nn.utils.weight_norm(model.fc2),
    "spectral_norm": lambda model: nn.utils.spectral_norm(model.fc2),
    "new head": lambda model: setattr(model, "fc3", nn.Linear(5, 7)),
    "deeper head": lambda model: setattr(model, "fc3", nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 2))),
    "LoRA": lambda model: setattr(model, "fc2", LoRA(model.fc2)),
    "wrapped": lambda model: setattr(model, "fc2", nn.Sequential(nn.Identity(), model.fc2)),
}


def operate(model, surgery):
    torch.manual_seed(2)
    SURGERY[surgery](model)


def deployed(model):
    net = ann.convert(model, Crossbar(), X).eval()
    weights = [name for name in weight_names(planner_of(net).index) if re.fullmatch(r"fc\d(.\d|.base)?.weight", name)]
    net.splice(ann.param(weights), ann.nn.GaussianNoise(nn.Parameter(torch.tensor(0.05))))
    net.splice(ann.after("fc?"), Shift(0.1))
    configure(net, adc_bits=6)
    configure(net, only="fc2", out_noise=0.2)
    program(net, seed=3)
    drift(net, 3e7)
    return net


@pytest.mark.parametrize("surgery", SURGERY)
@pytest.mark.parametrize("through", [copy.copy, lambda net: pickle.loads(pickle.dumps(net))], ids=["same", "pickled"])
def test_surgery_afterwards_gives_the_network_that_surgery_before_does(surgery, through):
    twin = copy.deepcopy(model := mlp().eval())
    late = deployed(model)
    late(X)
    late = through(late) if through is not copy.copy else late
    operate(late.source, surgery)
    operate(twin, surgery)
    early = deployed(twin)
    assert {*late.state_dict()} == {*early.state_dict()}
    torch.testing.assert_close(step(late.eval(), X), step(early, X))
    described = [
        {one.name: (one.hardware, one.module.chip_instance) for one in converted_layers(net)} for net in (late, early)
    ]
    assert described[0] == described[1] and {instance for _, instance in described[0].values()} == {(3, 3e7)}


@pytest.mark.parametrize("surgery", ["prune", "weight_norm", "hooked weight_norm", "LoRA", "wrapped"])
def test_a_splice_on_one_weight_stays_on_the_weight_that_is_used(surgery, engine):
    twin = copy.deepcopy(model := mlp())
    net = ann.record(model, X)
    net.engine = engine
    handle = net.splice(ann.param("fc2.weight"), Shift(0.0))
    handle.modules[0].amount = 0.5
    twin.fc2.register_forward_hook(lambda module, args, y: y + 0.5 * args[0].sum(1, keepdim=True))
    for source in model, twin:
        operate(source, surgery)
    torch.testing.assert_close(step(net, X), step(twin, X))
    assert (len(handle.modules) == 1 and "weight: Shift" in net.summary()) or "after: Shift" in net.summary()


@pytest.mark.parametrize("surgery", ["prune", "weight_norm", "new head", "wrapped"])
def test_ranges_survive_and_the_optimiser_still_has_them(surgery):
    net = ann.convert(model := mlp(), Crossbar(), X)
    calibrate(net, [X])
    limits = {parameter: parameter.item() for name, parameter in net.named_parameters() if "limit" in name}
    operate(model, surgery)
    drift(net, 3600)
    net.eval()(X)
    assert {p: p.item() for name, p in net.named_parameters() if "limit" in name} == limits


def test_pruning_again_and_for_good_keeps_the_age():
    net = ann.convert(model := mlp(), Crossbar(), X).eval()
    drift(net, 3600)
    for change in SURGERY["prune"], SURGERY["prune"], prune_for_good:
        change(model)
        net(X)
        assert [layer.module.age for layer in converted_layers(net)] == [3600] * 3


def test_an_optimiser_made_after_surgery_has_the_new_layers_ranges():
    net = ann.convert(model := mlp(), Crossbar(), X)
    operate(model, "LoRA")
    before = set(net.parameters())
    net(X)
    assert set(net.parameters()) == before and len(converted_layers(net)) == 5


def test_a_head_that_is_taken_off_and_put_back_has_its_range_and_its_splice():
    net = ann.convert(model := mlp(), Crossbar(), X).eval()
    net.splice(ann.param("*.weight"), Scale(1.0)).modules[-1].factor = 2.0
    calibrate(net, [X])
    with ann.noise_key(1):
        before, head, model.fc3 = net(X), model.fc3, nn.Identity()
        assert net(X).shape == (6, 5) and not [key for key in net.state_dict() if "fc3" in key]
        model.fc3 = head
        assert torch.equal(net(X), before)


def test_an_edit_that_has_lost_its_last_match_says_so():
    net = ann.record(model := mlp(), X)
    net.splice(ann.param("fc3.weight"), Scale(2.0))
    model.fc3 = nn.Identity()
    with pytest.warns(UserWarning, match="no longer matches"):
        net(X)


def test_a_splice_follows_a_weight_into_a_wrapper_and_leaves_new_adapters_alone():
    class Adapted(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.frozen, self.adapter = layer.weight, nn.Linear(5, 3)

        def forward(self, x):
            return x @ self.frozen.T + self.adapter(x)

    net = ann.record(model := mlp(), X)
    net.splice(ann.param("*3.weight"), Scale(0.0))
    model.fc3 = Adapted(model.fc3)
    torch.testing.assert_close(net(X), model.fc3.adapter(model[:4](X)))


def test_what_was_skipped_stays_digital_when_it_moves():
    net = ann.convert(model := mlp(), SignalChain(), X, skip="fc2")
    operate(model, "LoRA")
    net(X)
    assert [layer.name for layer in converted_layers(net)] == ["fc1", "fc3"]


def test_other_weights_through_functional_call_stay_on_the_chip():
    net = ann.convert(model := mlp(), SignalChain.ideal(precision=4), X)
    other = ann.convert(mlp(), SignalChain.ideal(precision=4), X)
    for hooked in False, True:
        if hooked:
            model.register_forward_hook(lambda *_: None)
        with warnings.catch_warnings(action="error"):
            assert torch.equal(torch.func.functional_call(net, dict(other.source.named_parameters()), X), other(X))


def recurrent():
    return Model(lambda self, x: self.rnn(x)[0] @ self.w, rnn=nn.LSTM(4, 3), w=nn.Parameter(torch.randn(3, 2)))


PRUNED = {"rnn.weight_hh_l0": lambda model: (model.rnn, "weight_hh_l0"), "w": lambda model: (model, "w")}


@pytest.mark.parametrize("name", PRUNED)
def test_a_pruned_weight_of_any_name_keeps_its_range_settings_and_age(name):
    net = ann.convert(model := recurrent(), Crossbar(), X).eval()
    configure(net, only=name, adc_bits=5)
    calibrate(net, [X])
    drift(net, 3600)

    def described():
        net(X)
        layers = converted_layers(net)
        return sorted(
            (one.hardware.adc_bits, one.module.range.limit.item(), one.module.chip_instance) for one in layers
        )

    before = described()
    prune.l1_unstructured(*PRUNED[name](model), 0.3)
    assert described() == before and before[0][0] == 5


@pytest.mark.parametrize("name", PRUNED)
def test_a_skipped_weight_stays_digital_when_it_is_pruned(name):
    net = ann.convert(model := recurrent(), Crossbar(), X, skip=name)
    share = net.summary().analog_share
    prune.l1_unstructured(*PRUNED[name](model), 0.3)
    net(X)
    assert net.summary().analog_share == share < 1


def test_edits_and_settings_follow_the_layers_that_an_insertion_renumbers():
    net = ann.convert(model := nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), SignalChain.ideal(), X)
    net.splice(ann.after("1"), Shift(0.5))
    configure(net, only="0", precision=4)
    before = net(X)
    model.insert(0, nn.Identity())
    torch.testing.assert_close(net(X), before)

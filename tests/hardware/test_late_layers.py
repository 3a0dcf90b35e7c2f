"""A layer that first runs after `convert` is on the same chip as one that was there from the start."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.graph import converted_layers
from analognn.hardware import Crossbar, ReRAM, SignalChain, calibrate, configure, drift, evaluate_chips, program
from analognn.kernels import use_backend

pytestmark = pytest.mark.filterwarnings("ignore:.*ran for the first time", "ignore:Drift compensation multiplies")
X = torch.randn(60, 6, generator=torch.Generator().manual_seed(0))
ONE = X[:1]


@pytest.fixture(autouse=True)
def _uncompiled():
    with use_backend("torch"):
        yield


class Loose(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        return x @ self.w


class Experts(nn.Module):
    """The first row goes to the first expert, and the others to all three."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.shared, self.experts = nn.Linear(6, 6), nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6), Loose()])

    def forward(self, x):
        hidden, pick = self.shared(x), (x - ONE).abs().sum(1).mul(7).long() % 3
        out = torch.zeros_like(x)
        for k, expert in enumerate(self.experts):
            if ((pick == k) & hidden[:, 0].isfinite()).any():
                out[pick == k] = expert(hidden[pick == k])
        return out


def nets(chip=Crossbar(), engine="static"):  # noqa: B008
    """One whose example reaches a single expert, and one whose example reaches all."""
    late, early = (ann.convert(Experts(), chip, example).eval() for example in (ONE, X))
    late.engine = engine
    assert (len(converted_layers(late)), len(converted_layers(early))) == (2, 4)
    return late, early


def result(net):
    with ann.noise_key(1):
        return net(X)


def chips(net):
    return {layer.name: (layer.module.seed, layer.module.age, layer.hardware) for layer in converted_layers(net)}


STORIES = {
    "settings, seed and age": lambda net: (configure(net, adc_bits=4), program(net, 7), drift(net, 3e7)),
    "a new chip": lambda net: (drift(net, 3e7), program(net, 7)),
    "one that has yet to run": lambda net: configure(net, only="experts.1", adc_bits=3),
    "the newest setting": lambda net: [
        configure(net, only, adc_bits=bits) for only, bits in [(None, 3), ("experts", 4), (None, 5), ("experts.2", 6)]
    ],
    "another device": lambda net: (drift(net, 3e7), configure(net, device=ReRAM())),
    "a splice": lambda net: net.splice(ann.on_chip("experts", "sums"), ann.nn.GaussianNoise(0.5)),
    "a splice on one that has yet to run": lambda net: net.splice(ann.on_chip("experts.1", "sums"), nn.Tanh()),
    "calibration": lambda net: calibrate(net, [X]),
    "many chips": lambda net: (
        program(net, 7),
        evaluate_chips(net, lambda n: n(X).sum(), chips=2, ages=[9], progress=False),
    ),
}


@pytest.mark.parametrize("duplicate", [lambda net: net, lambda net: pickle.loads(pickle.dumps(net))], ids=["", "copy"])
@pytest.mark.parametrize("story", STORIES)
def test_a_late_layer_is_what_an_early_one_would_be(story, duplicate, engine):
    late, early = nets(engine=engine)
    for net in late, early:
        STORIES[story](net)
    late = duplicate(late)
    assert_close(result(late), result(early), rtol=1e-5, atol=1e-5)
    assert chips(late) == chips(early)


def test_a_setting_that_a_late_layer_could_not_take_is_refused_at_once():
    late, early = nets()
    with pytest.raises(ValueError, match="adc_bits"):
        configure(late, only="experts.1", adc_bits=0)
    assert_close(result(late), result(early))


@pytest.mark.parametrize("chip", [Crossbar(), SignalChain(autorange=True)], ids=["crossbar", "gains"])
@pytest.mark.parametrize("built", ["late", "early"])
def test_a_layer_that_calibration_missed_says_so_once(chip, built):
    net = nets(chip)[built == "early"]
    calibrate(net, [ONE])
    with pytest.warns(UserWarning, match="has no input range") as caught:
        net(X)
    names = sorted(str(one.message).split('"')[1] for one in caught if "range" in str(one.message))
    assert names == ["experts.1", "experts.2.w"] and caught[-1].filename == __file__
    net(X)


def trained(net):
    net.train()(X)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(2):
        step(net, optimizer)
    return optimizer


def step(net, optimizer):
    optimizer.zero_grad()
    result(net).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("chip", [Crossbar(), SignalChain(autorange=True)], ids=["crossbar", "gains"])
def test_a_checkpoint_and_its_optimiser_go_on_in_a_fresh_conversion(chip, engine):
    net, fresh = nets(chip, engine)[0], nets(chip, engine)[0].train()
    for each in net, fresh:
        each.splice(ann.on_chip("experts", "sums"), ann.precision.Quantize(8, nn.Parameter(torch.tensor(9.0))))
    optimizer = trained(net)
    fresh.load_state_dict(net.state_dict())
    assert_close(fresh.state_dict(), net.state_dict(), rtol=0, atol=0)  # nothing is lost before the layers have run
    resumed = torch.optim.Adam(fresh.parameters(), 0.01)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(net, optimizer)
    step(fresh, resumed)
    assert_close(fresh.state_dict(), net.state_dict())


AFTERWARDS = [lambda net: None, lambda net: (program(net, 9), drift(net, 50)), lambda net: configure(net, adc_bits=3)]


@pytest.mark.parametrize("afterwards", AFTERWARDS)
@pytest.mark.parametrize(("saved_ran", "fresh_ran"), [(True, False), (False, True), (False, False)])
def test_a_checkpoint_brings_its_chip_whichever_layers_have_run(saved_ran, fresh_ran, afterwards):
    (net, _), (fresh, _) = nets(), nets()
    program(net, 7)
    drift(net, 3e7)
    program(fresh, 2)
    for each, ran in (net, saved_ran), (fresh, fresh_ran):
        each(X if ran else ONE)
    fresh.load_state_dict(net.state_dict())
    afterwards(net), afterwards(fresh)
    assert_close(result(fresh), result(net))
    assert chips(fresh) == chips(net)


def test_a_digital_checkpoint_makes_the_chip_new_for_late_layers_too():
    late, early = nets()
    program(late, 7)
    drift(late, 3e7)
    late.load_state_dict(late.source.state_dict())
    assert_close(result(late), result(early))


def test_a_checkpoint_of_another_conversion_is_still_refused():
    whole, part = nets()[1], ann.convert(Experts(), Crossbar(), X, skip="experts.1")
    with pytest.raises(RuntimeError, match=r"Unexpected.*experts/1"):
        part.load_state_dict(whole.state_dict())
    with pytest.raises(RuntimeError, match=r"Missing.*experts/1"):
        whole.load_state_dict(part.state_dict())


def halve_the_weights(net):
    net.source.load_state_dict({key: value / 2 for key, value in net.source.state_dict().items()})


@pytest.mark.parametrize(
    "change",
    [
        lambda net: configure(net, only=["shared", "experts.0"], device=None),
        lambda net: configure(net, only="experts.1", device=ReRAM()),
        halve_the_weights,
    ],
    ids=["others' device", "its device", "weights"],
)
def test_what_restarts_the_age_of_an_early_layer_restarts_that_of_a_late_one(change):
    results = []
    for net in nets():
        drift(net, 3600)
        change(net)
        with ann.noise_key(1):
            results.append((net(X), {layer.name: layer.module.age for layer in converted_layers(net)}))
    assert_close(*results, rtol=0, atol=0)


def test_a_checkpoint_brings_the_tiles_and_the_order_of_its_late_layers():
    def new():
        model = Experts()
        model.experts[2] = nn.Sequential(Loose(), nn.Linear(2, 6))
        model.experts[2][0].w = nn.Parameter(torch.randn(6, 2))
        net = ann.convert(model, Crossbar(rows=3), ONE)
        net.splice(ann.on_chip("", "sums"), ann.nn.FixedMismatch(0.1, axis=-1))
        return net

    saved, fresh, ran = new(), new(), new()
    saved(X)
    ran.experts[2](X)
    for net in fresh, ran:
        net.load_state_dict(saved.state_dict())
        assert [*net.state_dict()] == [*saved.state_dict()]
        with ann.noise_key(1):
            assert torch.equal(net(X), saved(X))


def test_the_analyses_know_a_layer_that_first_runs_under_them():
    late, _ = nets()
    ranking = ann.analysis.sensitivity(late, lambda net: -(net(X) - late.source(X)).norm(), progress=False)
    assert abs(ranking.digital) < 1e-4 and {"experts.1", "experts.2"} < {row.layer for row in ranking.layers}
    with ann.analysis.History(late) as history:
        y = late(X)
    drift(late, 3e7)
    assert_close(history.value("output"), y)


def test_calibrate_counts_a_batch_that_takes_a_new_branch_once():
    gains = []
    for net in nets(SignalChain(autorange=True)):
        calibrate(net, [ONE, 3 * X])
        gains.append(net.state_dict()["analog.hardware.shared.input_gain.running"])
    assert_close(*gains)

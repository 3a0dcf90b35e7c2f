"""`ann.save` and `ann.load`: the loaded network is the saved one, in its outputs, its gradients and its training."""

import copy
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.graph import converted_layers
from analognn.hardware import Crossbar, Device, MZIMesh, configure, drift, program
from analognn.kernels import Elementwise, use_backend
from tests.graph.helpers import loss_of, mlp
from tests.graph.zoo import ZOO, gpt2_model
from tests.hardware.test_late_layers import ONE, Experts
from tests.hardware.test_late_layers import X as ALL
from tests.workflows.saved_networks import X, behaviour, halved, model, network
from tests.workflows.test_saving import assert_same, train

FIXTURE = Path(__file__).parent / "saved_format1"
x = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _uncompiled():
    with use_backend("torch"):
        yield


def same_outputs(a, b, *args, **kwargs):
    with ann.noise_key(2):
        return torch.equal(*(loss_of(net(*args, **kwargs)) for net in (a, b)))


def test_every_kind_of_chip_and_edit_comes_back_and_trains_alike(tmp_path, engine):
    (net := network()).engine = engine
    ann.save(net, tmp_path)
    loaded = ann.load(tmp_path, model(), X[:2], classes=[halved])
    assert torch.equal(behaviour(loaded), behaviour(net)) and loaded.engine == engine
    assert [name for name, _ in loaded.named_parameters()] == [name for name, _ in net.named_parameters()]
    assert loaded.analog.replace.get_submodule("8.0.1") is loaded.source[8]
    assert_same(train(loaded.train(), X), train(net.train(), X))


def test_format_1_opens():
    expected = torch.tensor(list(map(float, (FIXTURE / "behaviour.txt").read_text().split())))
    assert_close(behaviour(ann.load(FIXTURE, model(), X, classes=[halved])), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "attention", "lstm", "parametrized", "embedding_with_tied_head"])
def test_other_models(name, tmp_path):
    (first, make), (second, _) = ZOO[name](), ZOO[name]()
    args, kwargs = make(3)
    net = ann.convert(first.eval(), Crossbar(), args, kwargs)
    program(net, 3)
    drift(net, 1e5)
    ann.save(net, tmp_path)
    assert same_outputs(ann.load(tmp_path, second.eval(), args, kwargs), net, *args, **kwargs)


def test_each_effect_and_rule_of_the_package(tmp_path):
    net, fresh = ann.record(mlp(), x), mlp()
    effects = [ann.nn.BinaryStep(), ann.nn.GaussianActivation(), ann.nn.LaplaceNoise(0.1), ann.nn.LpNorm(2)]
    effects += [ann.nn.PoissonNoise(50), ann.precision.StochasticReducePrecision(8), ann.nn.Clamp(-torch.inf, 1)]
    net.splice(ann.after("fc2"), ann.nn.Chain(*effects[1:]), ann.precision.Quantize(8, torch.tensor(2.0)))
    net.splice(ann.grad(ann.after("fc1")), effects[0])
    net.set_backward("fc3", ann.nn.SurrogateRule(copy.deepcopy(net.source.fc3)))
    net.set_backward("act", ann.nn.IdentityRule())
    ann.nn.direct_feedback_alignment(other := ann.record(mlp(), x))
    for one in net, other:
        ann.save(one, tmp_path)
        assert_same(train(ann.load(tmp_path, fresh, x), x), train(one, x))


@pytest.mark.filterwarnings("ignore:.*ran for the first time")
@pytest.mark.parametrize(
    ("saved_on", "loaded_on"), [(ONE, ONE), (ONE, ALL), (ALL, ONE)], ids=["neither", "load", "save"]
)
def test_layers_that_one_of_the_examples_misses_get_the_settings_the_seed_and_the_age(saved_on, loaded_on, tmp_path):
    net = ann.convert(Experts().eval(), Crossbar(), saved_on)
    configure(net, only="experts.1", out_noise=0.5)
    program(net, 4)
    drift(net, 1e6)
    ann.save(net, tmp_path)
    assert same_outputs(ann.load(tmp_path, Experts().eval(), loaded_on), net, ALL)


def test_a_layer_that_was_moved_keeps_its_settings(tmp_path):
    def wrapped(model):
        model.fc2 = nn.Sequential(model.fc2)
        return model

    configure(net := ann.convert(mlp(), Crossbar(), x), only="fc2", adc_bits=3)
    wrapped(net.source)
    net(x)
    ann.save(net, tmp_path)
    loaded = ann.load(tmp_path, wrapped(mlp()), x)
    assert {one.name: one.hardware.adc_bits for one in converted_layers(loaded)} == {"fc1": 8, "fc2.0": 3, "fc3": 8}


@pytest.mark.parametrize("dtype", [torch.complex128, torch.bfloat16])
def test_other_types(dtype, tmp_path):
    net = ann.convert(nn.Linear(4, 3, dtype=dtype), MZIMesh(size=4), x.to(dtype))
    ann.save(net, tmp_path)
    with ann.noise_key(0):
        assert torch.equal(ann.load(tmp_path, nn.Linear(4, 3, dtype=dtype), x.to(dtype))(x.to(dtype)), net(x.to(dtype)))


def test_a_hand_wired_network(tmp_path):
    def wired():
        graph = nx.DiGraph([(ann.INPUT, "fc"), ("fc", ann.OUTPUT)])
        graph.nodes["fc"]["module"] = nn.Linear(4, 2)
        return ann.from_graph(graph)

    ann.save(net := ann.convert(wired(), Crossbar(), x), tmp_path)
    assert same_outputs(ann.load(tmp_path, wired(), x), net, x)


def test_a_user_s_classes_must_be_passed_in(tmp_path):
    @dataclass(frozen=True)
    class Leaky(Device):
        loss: float = 0.1
        window = (0.0, 10.0)

        def conductance(self, target, age, draw):
            return target * (1 - self.loss)

    class Bend(Elementwise):
        def __init__(self, amount):
            super().__init__()
            self.amount = amount

        def formula(self, x, noise):
            return x + self.amount * x * x

    net = ann.convert(mlp().eval(), Crossbar(device=Leaky(0.3)), x)
    net.splice(ann.after("fc1"), Bend(0.5))
    ann.save(net, tmp_path)
    with pytest.raises(ann.GraphError, match=r"classes=\[Bend, Leaky\]"):
        ann.load(tmp_path, mlp(), x)
    assert same_outputs(ann.load(tmp_path, mlp().eval(), x, classes=[Leaky, Bend]), net, x)


def test_a_converted_layer_that_was_replaced_keeps_its_own_chip(tmp_path):
    net = ann.convert(mlp().eval(), Crossbar(), x)
    net.replace("fc2", copy.deepcopy)
    ann.hardware.calibrate(net, [x])
    for _ in range(2):
        ann.save(net, tmp_path)
        saved, net = net, ann.load(tmp_path, mlp().eval(), x)
        assert same_outputs(saved, net, x)


def test_what_an_object_holds_comes_back_as_it_was_and_no_constructor_runs_again(tmp_path):
    @dataclass
    class Percent:
        share: float
        weight: torch.Tensor
        place: tuple = (torch.device("cpu"), 1j)

        def __post_init__(self):
            self.share /= 100

        def __call__(self, grad, call):
            return self.share * grad @ self.weight.T

    net = train(ann.convert(mlp(), Crossbar(), x), x)
    net.analog.requires_grad_(False)
    net.set_backward("fc3", Percent(50, net.source.fc3.weight.detach().T))  # it follows the weight
    norm = net.splice(ann.after("fc1"), nn.BatchNorm1d(net.source.fc1.out_features)).modules[0]
    train(net, x)
    norm.eval()
    ann.save(net, tmp_path)
    assert_same(train(ann.load(tmp_path, mlp(), x, classes=Percent), x), train(net, x))
    net.set_backward("fc3", Percent(50, Path("weights")))
    with pytest.raises(ann.GraphError, match='"weight" is or holds a PosixPath'):
        ann.save(net, tmp_path)


def test_what_was_added_takes_the_type_of_the_model(tmp_path):
    (net := ann.record(mlp(), x)).splice(ann.before("fc1"), nn.Linear(4, 4))
    ann.save(net, tmp_path)
    assert_close(ann.load(tmp_path, mlp().double(), x.double())(x.double()).float(), net(x))


def test_a_model_with_other_code_is_warned_of(tmp_path):
    class Block(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + x

    (net := ann.record(Block(nn.Linear(4, 4), nn.Tanh()), x)).splice(ann.after("add#1"), ann.nn.GaussianNoise(1.0))
    ann.save(net, tmp_path)
    assert same_outputs(ann.load(tmp_path, Block(nn.Linear(4, 4), nn.Tanh()), x), net, x)
    with pytest.warns(UserWarning, match='"add#1", which this model does not call'):
        ann.load(tmp_path, nn.Sequential(nn.Linear(4, 4), nn.Tanh()), x)
    with pytest.warns(UserWarning, match='"1" is a ReLU, but was a Tanh'):
        ann.load(tmp_path, Block(nn.Linear(4, 4), nn.ReLU()), x)


def test_a_save_that_fails_leaves_the_last_one_and_a_good_one_leaves_no_litter(tmp_path, monkeypatch):
    ann.save(net := ann.convert(mlp(), Crossbar(), x), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    first, handle = copy.deepcopy(net), train(net, x).set_backward("act", lambda grad, call: grad)
    with pytest.raises(ann.GraphError, match=r'set_backward\("act"\) cannot be saved.*with def'):
        ann.save(net, tmp_path)
    handle.remove()
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"analognn\.json"):
        patch.setattr(Path, "write_bytes", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        ann.save(net, tmp_path)
    assert_same(ann.load(tmp_path, mlp(), x), first)
    ann.save(net, tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: setattr(m, "fc3", nn.Linear(m.fc3.in_features, 11)), 'another shape for "fc3.weight"'),
        (lambda m: setattr(m, "extra", nn.Linear(1, 1)), 'also has "extra.weight"'),
        (lambda m: delattr(m, "act"), 'has no module "act"'),
        (lambda m: setattr(m.fc2, "bias", m.fc1.bias), 'tying of "fc1.bias", "fc2.bias"'),
    ],
)
def test_another_model_is_refused_and_left_alone(change, words, tmp_path):
    (net := ann.convert(mlp(), Crossbar(), x)).splice(ann.after("act"), ann.nn.Clamp())
    ann.save(train(net, x), tmp_path)
    change(other := mlp())
    before = copy.deepcopy(other)
    with pytest.raises(ann.GraphError, match=words):
        ann.load(tmp_path, other, x)
    assert_same(other, before)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format": 1', '"format": 2', "newer analognn"),
        ('"tensors": "', '"tensors": "../', "no name for its file"),
        ('"$object": "GaussianNoise"', '"$object": "pathlib.Path"', "names 'pathlib.Path'"),
        ('"$name": "own.halved"', '"$name": "torch.load"', "names 'torch.load'"),
        ('"std": 0.02', '"std": -1', "GaussianNoise's std"),
        ('"rows": 8', '"rows": 0', "rows must be at least 1"),
        ('"name": "adc_bits"', '"name": "bits"', "Crossbar has no setting 'bits'"),
        ('"engine"', '"motor"', "'engine' is missing"),
        ('"edits": [', '"edits": ', "damaged: Expecting"),
    ],
)
def test_a_changed_index_gets_a_message_that_names_the_cause(old, new, words, tmp_path):
    index = Path(shutil.copytree(FIXTURE, tmp_path / "copy")) / "analognn.json"
    assert old in index.read_text()
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(ann.GraphError, match=words):
        ann.load(index.parent, model(), X, classes=[halved])


def test_missing_cut_and_oversized_files_and_an_index_that_windows_saved(tmp_path):
    ann.save(net := ann.convert(mlp(), Crossbar(), x), tmp_path)
    index, (tensors,) = tmp_path / "analognn.json", tmp_path.glob("*.safetensors")
    text = json.dumps(json.loads(index.read_text()), indent=2)
    for encoding in "utf-16", "utf-8-sig":
        index.write_text(text, encoding, newline="\r\n")
        assert_same(ann.load(tmp_path, mlp(), x), net)
    for spoil, kind, words in (
        (lambda: tensors.write_bytes(tensors.read_bytes()[:-9]), ann.GraphError, "safetensors is damaged"),
        (tensors.unlink, FileNotFoundError, "whole folder"),
        (lambda: index.write_bytes(bytes(64 * 2**20 + 1)), ann.GraphError, "64 MiB"),
        (index.unlink, FileNotFoundError, "no analognn.json"),
    ):
        spoil()
        with pytest.raises(kind, match=words):
            ann.load(tmp_path, mlp(), x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_save_pretrained_writes_the_network_beside_the_digital_model(tmp_path):
    ids = torch.randint(1, 20, (2, 8))
    net = ann.convert(gpt2_model(use_cache=False).eval(), Crossbar(), ids, skip="lm_head")
    drift(net, 1e6)
    net.save_pretrained(tmp_path)
    digital = type(net.source).from_pretrained(tmp_path)
    assert same_outputs(digital, net.source, ids) and same_outputs(ann.load(tmp_path, digital, ids), net, ids)
    net.set_backward("lm_head", lambda grad, call: None)
    (tmp_path / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="only the digital model.*earlier save"):
        net.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists() and not (tmp_path / "analognn.json").exists()
    assert not hasattr(ann.record(mlp(), x), "save_pretrained")

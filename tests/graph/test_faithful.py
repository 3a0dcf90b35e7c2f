"""Unedited or on an ideal chip, a network does what a plain twin of its model does, whatever happens between calls."""

import contextvars
import copy
import gc
import itertools
import types
import weakref
from dataclasses import asdict, dataclass

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import analognn as ann
from analognn.experiment import build_model
from analognn.graph.engines.replay import CHANGES
from analognn.hardware import Crossbar, SignalChain
from tests.graph.helpers import Model, Scale, Shift, assert_like_source, mlp, step
from tests.graph.zoo import gpt2_model

X = torch.linspace(-1, 2, 20).reshape(5, 4)
SETTINGS = {"gain": 1.0}


@pytest.fixture(params=["recorded", "ideal chip", "idle splices"])
def network(request, engine):
    def make(model, *args):
        net = ann.convert(model, Crossbar.ideal(), args) if request.param == "ideal chip" else ann.record(model, args)
        if request.param == "idle splices":
            net.splice(ann.param("*"), ann.nn.GaussianNoise(0.0))
            net.splice(ann.before(lambda path, module: bool(path)), ann.nn.GaussianNoise(0.0))
        net.engine = engine
        return net

    return make


def gained(self, x):
    return self.fc(x) * SETTINGS["gain"]


class Annealed(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.fc, self.conv = nn.Linear(4, 4), nn.Conv1d(1, 1, 3, padding=1)
        self.temperature, self.sizes, self.config = 1.0, [1.0], types.SimpleNamespace(inner={"bias": 0.0})
        self.activation, self.plain = torch.tanh, torch.ones(4)
        self.register_buffer("bank", torch.rand(2, 4))
        self.register_buffer("mask", None)
        self.register_buffer("first", ones := torch.ones(4))
        self.register_buffer("second", ones)

    @property
    def sharpness(self):
        return self.scale / self.temperature

    def forward(self, x):
        y = self.activation(self.fc(x * self.first)) * self.second * self.sharpness * len(self.plain) * self.plain[0]
        y = self.conv(y if self.mask is None else y * self.mask[0]) if y.dim() == 3 else self.conv(y[:, None])[:, 0]
        y = y if self.mask is None else y * self.mask
        return (y + self.config.inner["bias"]) * sum(self.sizes) / len(self.bank) * getattr(self.fc.bias, "gain", 1)


def patch_forward(model):
    model.fc.forward = types.MethodType(lambda self, x: 2 * nn.Linear.forward(self, x), model.fc)


def other_class(model):
    model.__class__ = type("Doubled", (Annealed,), {"forward": lambda self, x: 2 * Annealed.forward(self, x)})


def dilate(model):
    model.conv.dilation = model.conv.padding = (2,)


CHANGED = {
    "attribute": lambda model: setattr(model, "temperature", 5.0),
    "over a class attribute": lambda model: setattr(model, "scale", 3.0),
    "function": lambda model: setattr(model, "activation", torch.sin),
    "list": lambda model: model.sizes.append(2.0),
    "nested": lambda model: model.config.inner.update(bias=1.0),
    "plain tensor": lambda model: setattr(model, "plain", torch.ones(2)),
    "plain tensor's values": lambda model: model.plain.mul_(2),
    "grown buffer": lambda model: setattr(model, "bank", torch.ones(8, 4)),
    "buffer that was None": lambda model: setattr(model, "mask", torch.arange(4.0)),
    "split buffers": lambda model: setattr(model, "second", torch.arange(4.0)),
    "a parameter's attribute": lambda model: setattr(model.fc.bias, "gain", 2),
    "layer's options": dilate,
    "padding mode": lambda model: setattr(model.conv, "padding_mode", "circular"),
    "patched layer": patch_forward,
    "patched model": lambda model: setattr(model, "forward", lambda x: model.fc(x)),
    "class": other_class,
    "hook": lambda model: model.fc.register_forward_hook(lambda module, args, y: -y),
    "parameter": lambda model: setattr(model.fc, "weight", nn.Parameter(torch.eye(4))),
    "child": lambda model: setattr(model, "conv", nn.Identity()),
}


@pytest.mark.parametrize("change", CHANGED)
def test_a_change_between_calls_is_followed(network, change):
    twin = copy.deepcopy(model := Annealed())
    net = network(model, X)
    before = [net(X) for _ in range(4)][-1]
    assert "opaque" not in net.summary()
    for source in model, twin:
        CHANGED[change](source)
    assert_like_source(net, X, reference=twin)
    assert not torch.allclose(net(X), before)


def test_globals_closures_and_classes_are_followed(network, monkeypatch):
    offset = 0.0
    model = nn.Sequential(Model(gained, fc=nn.Linear(4, 4)), Model(lambda self, x: x + offset), Annealed())
    net = network(model, X)
    for change in (
        lambda: monkeypatch.setitem(SETTINGS, "gain", 2.0),
        lambda: monkeypatch.setitem(globals(), "SETTINGS", {"gain": 3.0}),
        lambda: monkeypatch.setattr(Annealed, "scale", 2.0),
        lambda: monkeypatch.setattr(nn.Linear, "forward", lambda self, x: -F.linear(x, self.weight, self.bias)),
    ):
        for _ in range(4):
            net(X)
        change()
        torch.testing.assert_close(net(X), model(X))
    offset = 1.0
    torch.testing.assert_close(net(X), model(X))


def test_an_attribute_that_keeps_changing_ends_the_recording_and_is_named():
    net = ann.record(model := Annealed(), X)
    for count in range(2 * CHANGES):
        model.temperature = 1.0 + count
        assert torch.equal(net(X), model(X))
    assert '"temperature", which keeps changing' in net.summary()
    net.reset_recordings()
    assert str(net.schedule).startswith("static schedule")


class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.voltage = 0.0

    def forward(self, x):
        self.voltage = 0.9 * self.voltage + x
        return self.voltage.sigmoid()


def reset_the_child(self, x):
    self.neuron.voltage = 0.0
    return self.neuron(self.fc(x)) + self.neuron(x)


def count_in_a_namespace(self, x):
    self.state.step += 1
    return self.fc(x) * self.state.step


def log_in_a_nested_list(self, x):
    self.log["sizes"].append(len(x))
    return self.fc(x) * len(self.log["sizes"])


def count_in_an_array(self, x):
    self.counts[0] += 1
    return self.fc(x) * float(self.counts[0])


def take_a_new_branch(self, x):
    self.calls += 1
    return self.fc(self.other(x) if self.calls > 2 else x)


def update_a_momentum_encoder(self, x):
    with torch.no_grad():
        self.other.weight.lerp_(self.fc.weight, 0.1)
    return self.fc(x) * self.other(x)


def constrain_the_weights(self, x):
    self.fc.weight.data = torch.renorm(self.fc.weight.data * 1.5, 2, 0, 0.25)
    self.other.weight.data.clamp_(-0.1, 0.1)
    return self.other(self.fc(x))


def seed_the_generator(self, x):
    torch.manual_seed(5)
    return self.fc(x) + torch.rand(4)


def write_to_the_argument(self, x):
    return self.fc(x.mul_(2))


STATEFUL = [
    *(reset_the_child, count_in_a_namespace, log_in_a_nested_list, count_in_an_array, take_a_new_branch),
    *(update_a_momentum_encoder, constrain_the_weights, seed_the_generator, write_to_the_argument),
]


@pytest.mark.parametrize("forward", STATEFUL)
def test_state_advances_once_in_each_call_and_never_in_recording(network, forward):
    state = {"state": types.SimpleNamespace(step=0), "log": {"sizes": []}, "counts": np.zeros(1), "calls": 0}
    twin = copy.deepcopy(model := Model(forward, fc=nn.Linear(4, 4), other=nn.Linear(4, 4), neuron=Neuron(), **state))
    net = network(model, X)
    for rows in 5, 3, 5, 2:
        net.summary()
        ours, theirs = X[:rows].clone(), X[:rows].clone()
        torch.testing.assert_close(net(ours), twin(theirs))
        torch.testing.assert_close((ours, model.state_dict()), (theirs, twin.state_dict()))
        assert_like_source(net, X[:rows], reference=twin)
    assert (model.state, model.log, model.calls) == (twin.state, twin.log, twin.calls)


def test_what_is_printed_counted_or_hooked_happens_once_for_each_call(network, capsys):
    rows, counter, variable = [], itertools.count(), contextvars.ContextVar("rows")

    def forward(self, x):
        print("called")
        next(counter)
        variable.set(len(x))
        return self.body(x)

    hooked = mlp()
    hooked.act.register_forward_hook(lambda module, args, y: rows.append(y))
    nets = network(hooked, X), network(Model(forward, body=mlp()), X)
    assert rows == []
    capsys.readouterr()
    first = next(counter)
    for net, batch in itertools.product(nets, X.split(2)):
        net(batch)
    torch.testing.assert_close(torch.cat(rows), hooked.fc1(X).tanh())
    assert capsys.readouterr().out == "called\n" * 3 and next(counter) == first + 4 and variable.get() == 1


@dataclass
class State:
    hidden: torch.Tensor


@pytest.mark.parametrize("kind", [dict, list, State])
def test_state_that_is_passed_in_is_updated(network, kind):
    def cell(self, x, state):
        key = 0 if kind is list else "hidden"
        store = vars(state) if kind is State else state
        store[key] = self.fc(x) + 0.5 * store[key]
        return store[key].tanh()

    def new():
        return [torch.zeros(5, 4)] if kind is list else kind(hidden=torch.zeros(5, 4))

    model = Model(lambda self, x, state: self.cell(x, state), cell=Model(cell, fc=nn.Linear(4, 4)))
    net, ours, theirs = network(model, X, new()), new(), new()
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(net(X, ours), model(X, theirs))


@pytest.mark.parametrize("differentiate", [torch.autograd.grad, torch.autograd.backward])
def test_a_gradient_through_state_is_right_or_refused(engine, differentiate):
    model = nn.Sequential(nn.Linear(4, 4), Neuron())

    def gradient(run):
        model[1].voltage, model[0].weight.grad = 0.0, None
        found = differentiate(sum(run(X).sum() for _ in range(3)), inputs=[model[0].weight])
        return model[0].weight.grad if found is None else found[0]

    net = ann.convert(model, SignalChain.ideal(), X)
    net.engine = engine
    if engine == "static":
        torch.testing.assert_close(gradient(net), gradient(model))
    else:
        with pytest.raises(ann.GraphError, match="state from an earlier call"):
            gradient(net)


@pytest.mark.parametrize("differentiate", [torch.autograd.grad, torch.autograd.backward])
def test_a_loss_that_leaves_by_an_attribute_is_right_or_refused(engine, differentiate):
    def forward(self, x):
        self.losses = [(hidden := self.fc(x)).abs().mean()]
        return hidden

    def gradient(run):
        model.fc.weight.grad = None
        found = differentiate(run(X).sum() + model.losses[0], inputs=[model.fc.weight])
        return model.fc.weight.grad if found is None else found[0]

    net = ann.record(model := Model(forward, fc=nn.Linear(4, 4)), X)
    net.engine = engine
    if engine == "static":
        torch.testing.assert_close(gradient(net), gradient(model))
    else:
        with pytest.raises(ann.GraphError, match="other way than as a result"):
            gradient(net)


def hebbian(self, x):
    self.fc.weight.data = self.fc.weight.data + 0.01 * x[:4]
    return self.fc(x)


def clip_in_place(self, x):
    with torch.no_grad():
        self.fc.weight.mul_(0.9)
        self.fc.weight[0] = self.other.weight[1].clone().clamp_(-0.1, 0.1)
    return self.fc(x)


def average_with_foreach(self, x):
    with torch.no_grad():
        torch._foreach_lerp_(list(self.other.parameters()), list(self.fc.parameters()), 0.25)
    return self.other(self.fc(x))


def binarise_and_restore(self, x):
    saved = self.fc.weight.data.clone()
    self.fc.weight.data = saved.sign()
    with torch.no_grad():
        y = self.fc(x)
    self.fc.weight.data = saved
    return self.other(y)


@pytest.mark.parametrize(
    "forward",
    [
        constrain_the_weights,
        update_a_momentum_encoder,
        hebbian,
        clip_in_place,
        average_with_foreach,
        binarise_and_restore,
    ],
)
def test_a_write_reaches_the_parameter_without_the_splice_and_the_product_has_both(engine, forward):
    twin = copy.deepcopy(model := Model(forward, fc=nn.Linear(4, 4), other=nn.Linear(4, 4)))
    net = ann.record(model, X)
    net.engine = engine
    net.splice(ann.param("*.weight"), Shift(1.0))
    for layer in twin.fc, twin.other:
        layer.register_forward_hook(lambda module, args, y: y + args[0].sum(1, keepdim=True))
    for _ in range(2):
        assert_like_source(net, X, reference=twin)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_an_embedding_keeps_its_max_norm_under_a_splice(engine):
    twin = copy.deepcopy(model := nn.Sequential(nn.Embedding(6, 4, max_norm=0.5)))
    net, ids = ann.record(model, torch.tensor([0])), torch.tensor([1, 2])
    net.engine = engine
    net.splice(ann.param("*"), Scale(0.5))
    torch.testing.assert_close(net(ids), 0.5 * twin(ids))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("kind", ["function", "script", "closure", "recurrent"])
def test_a_param_splice_reaches_a_weight_however_it_is_read(engine, kind):
    def make():
        torch.manual_seed(0)
        layer = nn.Linear(4, 4, bias=False)
        weights = [layer.weight]
        return {
            "function": lambda: Model(lambda self, x: Product.apply(x, self.fc.weight), fc=layer),
            "script": lambda: nn.Sequential(torch.jit.script(layer)),
            "closure": lambda: Model(lambda self, x: x @ weights[0].T, fc=layer),
            "recurrent": lambda: nn.LSTM(4, 4, bias=False),
        }[kind]()

    net, twin, x = ann.record(make(), X), make(), X.clone().requires_grad_()
    net.engine = engine
    net.splice(ann.param("*"), Shift(0.5))
    for parameter in twin.parameters():
        parameter.data += 0.5
    assert_like_source(net, x, reference=twin)


def test_a_rule_before_a_layer_that_writes_in_place_is_the_same_with_a_hook(engine):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 4))
    net = ann.record(model, X)
    net.engine = engine
    net.set_backward("1", ann.nn.FeedbackAlignment())
    replayed = step(net, X)
    model.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(step(net, X), replayed)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_whose_result_is_not_used_has_its_splices(mode):
    def forward(self, x):
        self.relu(hidden := self.fc(x))
        hidden[:, 0] = 5.0
        return hidden

    net = ann.record(model := Model(forward, fc=nn.Linear(4, 4), relu=nn.ReLU(inplace=True)), X)
    net.splice(ann.before("relu"), Scale(-1.0))
    net.splice(ann.after("relu"), Shift(1.0))
    net.splice(ann.after("setitem#1"), Scale(2.0))
    model.register_forward_hook(lambda *_: None)
    expected = 2 * ((-model.fc(X)).relu() + 1).index_fill(1, torch.tensor(0), 5.0)
    with mode():
        torch.testing.assert_close(net(X), expected)


@pytest.mark.parametrize("chip", [SignalChain(), Crossbar()], ids=["chain", "crossbar"])
def test_own_code_has_the_noise_and_the_gradients_of_the_replay(chip, engine):
    net = ann.convert(model := mlp(), chip, X)
    net.engine = engine
    net.splice(ann.param("fc2.weight"), ann.nn.GaussianNoise(0.1))
    net.splice(ann.grad(ann.between("fc1", "act")), ann.nn.GaussianNoise(0.1))
    ann.hardware.calibrate(net, [X])
    replayed = step(net, X)
    model.fc1.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(step(net, X), replayed, rtol=0, atol=0)
    assert 'own code runs, with the edits applied as it goes, because "fc1" has hooks' in net.summary()


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_checkpointing_inside_a_language_model_saves_memory_and_keeps_the_noise():
    net, ids = ann.convert(model := gpt2_model(use_cache=False), Crossbar(), ids := torch.randint(20, (2, 9))), ids
    net.splice(ann.param("*c_fc.weight"), ann.nn.GaussianNoise(0.01))
    ann.hardware.calibrate(net, [ids])

    def saved():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            net(ids)
        return sum(sizes)

    plain, everything = step(net, ids), saved()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(step(net, ids), plain)
    assert saved() < everything / 2


def test_reentrant_checkpointing_works_where_no_edit_is_inside():
    def forward(self, x):
        return checkpoint(self.body, self.fc(x), use_reentrant=True)

    model = Model(forward, fc=nn.Linear(4, 4), body=mlp())
    assert_like_source(ann.convert(model, Crossbar.ideal(), X, skip="body"), X)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: build_model("mlp", (1, 8, 8)), (1, 8, 8)),
        (lambda: build_model("cnn", (3, 32, 32)), (3, 32, 32)),
        (torchvision.models.resnet18, (3, 32, 32)),
    ],
    ids=["mlp", "cnn", "resnet18"],
)
def test_ordinary_models_are_replayed(make, shape):
    net = ann.convert(make(), SignalChain.ideal(), torch.zeros(2, *shape))
    assert str(net.schedule).startswith("static schedule") and "opaque" not in net.summary()


def test_the_graphs_show_inside_a_model_that_runs_its_own_code_and_follow_its_attributes():
    def forward(self, x):
        self.state.step += 1
        return self.second(x) if self.state.late else self.first(x)

    state = types.SimpleNamespace(step=0, late=False)
    net = ann.record(Model(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4), state=state), X)
    assert "first" in net.forward_graph and 'opaque: sets "step"' in net.summary()
    assert "own code" in str(net.schedule)
    state.late = True
    assert "second" in net.forward_graph and "first" not in net.forward_graph and state.step == 0


def test_an_analysis_sees_the_model_as_it_is_now():
    twin = copy.deepcopy(model := Model(count_in_a_namespace, fc=nn.Linear(4, 4), state=types.SimpleNamespace(step=0)))
    net = ann.record(model, X)
    for _ in range(3):
        assert ann.explain(net, torch.sum, X).loss == pytest.approx(twin(X).sum().item())
        net(X)


def test_a_step_of_own_code_leaves_nothing_for_the_garbage_collector(engine):
    """Noisy copies of all weights, left in cycles, would fill a GPU long before Python collects them."""
    made = []

    class Watched(nn.Module):
        def forward(self, x):
            made.append(weakref.ref((y := x + 0.1).untyped_storage()))
            return y

    def forward(self, x):
        self.calls = 1
        return self.body(checkpoint(self.fc, self.fc(x), use_reentrant=False))

    net = ann.convert(Model(forward, fc=nn.Linear(4, 4), body=mlp()), Crossbar(), X)
    net.engine = engine
    for site in ann.param("*.weight"), ann.after(nn.Linear), ann.on_chip("fc", "weights"):
        net.splice(site, Watched())
    net.set_backward(["fc", "body.fc2"], ann.nn.FeedbackAlignment())
    net.route(ann.after("body.fc3"), ann.after("body.fc1"), nn.Linear(3, 6))
    step(net, X)
    gc.disable()
    try:
        made.clear()
        step(net, X)
        assert made and [storage() for storage in made] == [None] * len(made)
    finally:
        gc.enable()


@dataclass
class Options:
    gain: float = 1.0

    def __call__(self, x):
        return self.gain * x

    def __getitem__(self, name):
        return self.gain


def matched(self, x):
    match self.options:
        case Options(gain=gain):
            return self.fc(x) * gain


READS = {
    "getattr": lambda self, x: self.fc(x) * getattr(self.options, "ga" + self.ending),
    "call": lambda self, x: self.options(self.fc(x)),
    "item": lambda self, x: self.fc(x) * self.options["gain"],
    "asdict": lambda self, x: self.fc(x) * asdict(self.options)["gain"],
    "match": matched,
}


@pytest.mark.parametrize("way", READS)
def test_a_setting_is_followed_however_it_is_read(network, way):
    net = network(model := Model(READS[way], fc=nn.Linear(4, 4), options=Options(), ending="in"), X)
    before = net(X)
    model.options.gain = 3.0
    torch.testing.assert_close(net(X), 3 * before)


def test_a_layers_own_helper_is_followed_when_it_is_patched(network):
    net = network(model := nn.Sequential(nn.Conv1d(5, 2, 3)), X)
    before = net(X)
    model[0]._conv_forward = lambda x, weight, bias: 2 * F.conv1d(x, weight, bias)
    torch.testing.assert_close(net(X), 2 * before)


def test_recording_leaves_no_trace_in_classes_generators_or_what_special_methods_reach(network):
    entered = []

    class Timer:
        def __enter__(self):
            entered.append(1)

        def __exit__(self, *error):
            pass

    class Counted(nn.Module):
        calls = 0

        def __init__(self):
            super().__init__()
            self.fc, self.timer, self.rng = nn.Linear(4, 4), Timer(), np.random.default_rng(0)

        def forward(self, x):
            Counted.calls += 1
            with self.timer:
                return self.fc(x) + self.rng.random()

    net = network(model := Counted(), X)
    torch.testing.assert_close(net(X), model.fc(X) + np.random.default_rng(0).random())
    assert (Counted.calls, entered) == (1, [1])

"""Where recording stops: what cannot be replayed still runs, with its edits, or is refused."""

import copy
import random

import pytest
import torch
from torch import nn

import analognn as ann
from analognn.graph import converted_layers
from analognn.graph.engines.planner import SIGNATURES
from analognn.graph.network import planner_of
from tests.graph.helpers import Model, Scale, Shift, assert_like_source, mlp
from tests.graph.zoo import gpt2_model

X = torch.linspace(-1, 2, 12).reshape(3, 4)


def two_ways(condition):
    def forward(self, x):
        hidden = self.first(x)
        return self.up(hidden) if condition(x, hidden) else self.down(hidden)

    return Model(forward, first=Scale(2.0), up=nn.Linear(4, 2), down=nn.Linear(4, 2))


@pytest.mark.parametrize(
    ("condition", "opaque"), [(lambda x, hidden: x.sum() > 0, False), (lambda x, hidden: hidden.sum() > 0, True)]
)
def test_a_branch_that_was_not_recorded_gets_its_edits_and_its_chip(condition, opaque, engine):
    net = ann.convert(model := two_ways(condition), ann.hardware.SignalChain.ideal(), X)
    net.engine = engine
    net.splice(ann.after(nn.Linear), Shift(5.0))
    for x in X, -X, X:
        torch.testing.assert_close(net(x), model(x) + 5)
    assert [layer.name for layer in converted_layers(net)] == ["up", "down"]
    assert ("opaque: branches" in net.summary()) == opaque


def through_numpy(self, x):
    return self.fc(x) + torch.from_numpy(x.detach().numpy().cumsum(1))


def with_python_noise(self, x):
    return self.fc(x) * random.random()


def counting(self, x):
    self.calls += 1
    return self.fc(x) * self.calls


def with_item(self, x):
    return self.fc(x) / x.max().item()


def with_a_mask(self, x):
    positive = self.fc(x)[x > 0]
    return positive.sum() / len(positive)


@pytest.mark.parametrize("forward", [through_numpy, with_python_noise, counting, with_item, with_a_mask])
def test_what_cannot_be_replayed_never_goes_stale(forward, engine):
    model = Model(forward, fc=nn.Linear(4, 4, bias=False), calls=0)
    reference = copy.deepcopy(model)
    reference.fc.weight.data *= 2
    net = ann.record(model, X)
    net.engine = engine
    net.splice(ann.param("fc.weight"), Scale(2.0))
    for seed, x in enumerate([X, 3 * X + 1, -X]):
        random.seed(seed)
        found = net(x)
        random.seed(seed)
        torch.testing.assert_close(found, reference(x))


def test_a_site_out_of_reach_in_an_opaque_node_is_refused():
    net = ann.record(two_ways(lambda x, hidden: hidden.sum() > 0), X)
    with pytest.raises(ann.GraphError, match="opaque, as it branches"):
        net.splice(ann.between("first", "up"), Shift(1.0))


def test_arguments_that_are_not_tensors_pick_the_recording(engine):
    model = Model(
        lambda self, x, *, power, extra=None: {"y": x**power + (0 if extra is None else extra["z"]), "n": power}
    )
    net = ann.record(model, X, {"power": 2})
    net.engine = engine
    for kwargs in {"power": 2}, {"power": 3}, {"power": 3, "extra": {"z": X}}:
        torch.testing.assert_close(net(X, **kwargs), model(X, **kwargs))


def test_a_changed_attribute_is_followed_with_or_without_a_reset():
    net = ann.record(model := Model(lambda self, x: self.act(x) * self.gain, act=nn.Tanh(), gain=1.0), X)
    net(X)
    model.gain = 2.0
    net.reset_recordings()
    assert torch.equal(net(X), 2 * X.tanh())
    net.gain = 3.0
    assert torch.equal(net(X), 3 * X.tanh())
    model.gain = 4.0
    assert torch.equal(net(X), 4 * X.tanh())


def test_a_swapped_layer_and_a_new_hook_are_noticed(engine):
    net = ann.record(model := mlp(), X)
    net.engine = engine
    net(X)
    model.fc3 = nn.Linear(5, 7)
    model.act.register_forward_hook(lambda module, args, y: -y)
    assert_like_source(net, X)


def test_recordings_are_bounded():
    net = ann.record(mlp(), X)
    for batch in range(1, SIGNATURES + 10):
        net(torch.zeros(batch, 4))
    assert len(planner_of(net).recordings) == SIGNATURES


def test_a_failed_recording_leaves_the_model_as_it_was():
    model = mlp()
    attributes = [set(vars(module)) for module in model.modules()]
    with pytest.raises(RuntimeError, match='"fc1"'):
        ann.record(model, torch.zeros(3, 9))
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_a_recurrent_layer_meets_its_chip_at_every_time_step(engine):
    net = ann.convert(model := nn.RNN(3, 4), ann.hardware.SignalChain.ideal(precision=4), x := torch.randn(5, 2, 3))
    net.engine = engine
    rounded, state, states = ann.precision.ReducePrecision(4), torch.zeros(2, 4), []

    def chip(x, weight, bias):
        return rounded(nn.functional.linear(rounded(x), rounded(weight), rounded(bias)))

    for row in x:
        state = chip(row, model.weight_ih_l0, model.bias_ih_l0) + chip(state, model.weight_hh_l0, model.bias_hh_l0)
        states.append(state := state.tanh())
    torch.testing.assert_close(net(x)[0], torch.stack(states))


def test_padded_batches_reach_the_chip_where_torch_would_take_its_fast_path(engine):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, mask = torch.randn(2, 4, 8), {"src_key_padding_mask": torch.tensor([[0, 0, 0, 1], [0, 0, 1, 1]]).bool()}
    net = ann.convert(model, ann.hardware.SignalChain(), x, mask, only="*self_attn")
    net.engine = engine
    assert [layer.name[-6:] for layer in converted_layers(net)] == ["q_proj", "k_proj", "v_proj", "t_proj"]
    with torch.inference_mode():
        assert not torch.equal(net(x, **mask), net(x, **mask))


def doubled_gpt2(engine):
    model, ids = gpt2_model().eval(), torch.randint(1, 20, (2, 5))
    reference = copy.deepcopy(model)
    for name, parameter in reference.named_parameters():
        parameter.data *= 3 if "c_attn.weight" in name else 1
    net = ann.convert(model, ann.hardware.SignalChain.ideal(), ids)
    net.splice(ann.param("*c_attn.weight"), Scale(3.0))
    net.engine = engine
    return net, reference, ids


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_key_value_cache_gives_the_edited_result(engine):
    net, reference, ids = doubled_gpt2(engine)
    with torch.no_grad():
        cache = net(ids[:, :3]).past_key_values
        steps = [net(ids[:, [position]], past_key_values=cache).logits for position in (3, 4)]
        torch.testing.assert_close(torch.cat(steps, 1), reference(ids).logits[:, 3:], rtol=1e-4, atol=1e-4)


def test_generate_runs_with_the_edits():
    net, reference, ids = doubled_gpt2("static")
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, expected, digital = (model.generate(ids, **settings).logits for model in (net, reference, net.source))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(found[0], digital[0], atol=1e-2) and net.config is net.source.config
    net.splice(ann.after("transformer.ln_f#1"), Scale(2.0))
    with pytest.raises(ann.GraphError, match=r"generate\(\) is not recorded"):
        net.generate(ids, **settings)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_gradient_through_a_cache_is_right_or_refused(engine):
    net, reference, ids = doubled_gpt2(engine)

    def gradient(model):
        logits = model(ids[:, 3:], past_key_values=model(ids[:, :3]).past_key_values).logits
        return torch.autograd.grad(logits.square().sum(), model.transformer.wpe.weight)

    if engine == "static":
        torch.testing.assert_close(gradient(net), gradient(reference), rtol=1e-3, atol=1e-3)
    else:
        with pytest.raises(ann.GraphError, match="use_cache=False"):
            gradient(net)


def test_a_second_input_in_the_place_of_kwargs_is_explained():
    with pytest.raises(TypeError, match=r"not a Tensor. Give several inputs as one tuple"):
        ann.record(nn.Bilinear(2, 2, 2), torch.ones(2), torch.ones(2))

"""Every product with a weight is on the chip, excluded, or named in a warning whose advice works."""

import copy
import re

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import analognn as ann
from analognn.graph import converted_layers
from analognn.hardware import Crossbar, SignalChain
from tests.graph.helpers import Model, assert_like_source, mlp, step

X = torch.linspace(-1, 2, 24).reshape(6, 4).sin()


class Doubling:
    """A chip whose effect is known exactly: the digital model with twice the weights."""

    def build(self, product):
        return Model(lambda self, x, matrix, bias, product: product(x, 2 * matrix, bias))


def weight(*shape):
    return nn.Parameter(torch.randn(*shape) / 2)


def doubled(model, *names):
    twin = copy.deepcopy(model)
    for name in names:
        twin.get_parameter(name).data *= 2
    return twin


def assert_doubles(net, twin, x, names):
    found, expected = step(net, x), step(twin, x)
    for name in names:
        expected["parameters"][name] *= 2
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def state_in_an_attribute(self, x):
    self.state = (x + self.state.detach() @ self.recurrent).tanh()
    return self.state


def state_written_in_place(self, x):
    y = torch.addmm(x, self.state.clone(), self.recurrent.T).tanh()
    self.state.copy_(y.detach())
    return y


def state_that_starts_empty(self, x):
    state = torch.zeros_like(x) if self.late is None else self.late
    self.late = (y := (x + torch.einsum("bi,io->bo", state, self.recurrent)).tanh()).detach()
    return y


def fixed_features(self, x):
    return (self.state + 1) @ self.recurrent


@pytest.mark.parametrize(
    "forward", [state_in_an_attribute, state_written_in_place, state_that_starts_empty, fixed_features]
)
def test_state_times_a_matrix_is_on_the_chip(forward, engine):
    model = Model(forward, recurrent=weight(4, 4), state=torch.zeros(6, 4), late=None)
    twin, net = doubled(model, "recurrent"), ann.convert(model, Doubling(), X, strict=True)
    net.engine = engine
    assert net.summary().analog_share == 1
    for _ in range(3):
        assert_doubles(net, twin, X, ["recurrent"])


def test_a_power_iteration_only_computes_a_weight():
    def forward(self, x):
        with torch.no_grad():
            self.u.copy_(F.normalize(F.normalize(self.u @ self.w) @ self.w.T))
        return F.linear(x, self.w / (self.u @ self.w).norm())

    twin = copy.deepcopy(model := Model(forward, w=weight(3, 4), u=torch.ones(1, 3)))
    net = ann.convert(model, Doubling(), X, strict=True)
    for _ in range(2):
        torch.testing.assert_close(net(X), 2 * twin(X))


def picked_one_by_one(self, x):
    choice, y = x.argmax(1) % 3, x.new_zeros(len(x), 8)
    for expert in choice.unique():
        y[choice == expert] = F.linear(x[choice == expert], self.stack[expert])
    return y


def needs_grouped_products():
    if not hasattr(F, "grouped_mm"):
        pytest.skip("this torch has no grouped product on the CPU")


def grouped(self, x):
    needs_grouped_products()
    choice, order = (x.argmax(1) % 3).sort()
    ends = choice.bincount(minlength=3).cumsum(0).int()
    return F.grouped_mm(x[order], self.stack.transpose(1, 2), offs=ends)[order.argsort()]


EXPERTS = {
    "picked": picked_one_by_one,
    "grouped": grouped,
    "gathered": lambda self, x: torch.bmm(self.stack[x.argmax(1) % 3], x[:, :, None])[:, :, 0],
    "top two": lambda self, x: torch.einsum("bi,bkoi->bko", x, self.stack[x[:, :3].topk(2).indices]),
    "index_select": lambda self, x: x[:, None] @ self.stack.index_select(0, x.argmax(1) % 3).mT,
    "bmm": lambda self, x: torch.bmm(x.view(3, 2, 4), self.stack.mT),
    "baddbmm": lambda self, x: torch.baddbmm(x[0, :1], x.view(3, 2, 4), self.stack.mT, alpha=0.5, beta=2),
    "broadcast": lambda self, x: x @ self.stack.permute(0, 2, 1),
    "batched": lambda self, x: self.stack @ x.view(2, 3, 4, 1),
    "einsum": lambda self, x: torch.einsum("...i,eoi->...eo", x.view(2, 3, 4), self.stack),
    "summed": lambda self, x: torch.einsum("bei,eoi->bo", x.view(2, 3, 4), self.stack),
}


@pytest.mark.parametrize("way", EXPERTS)
def test_each_expert_of_a_stack_is_a_layer_on_the_chip(way, engine):
    model = Model(EXPERTS[way], stack=weight(3, 8, 4))
    net = ann.convert(model, Doubling(), X, strict=True)
    net.engine = engine
    layers = [(layer.name, layer.product.outputs, layer.product.rows) for layer in converted_layers(net)]
    assert layers == [(f"stack.{expert}", 8, 4) for expert in range(3)] and net.summary().analog_share == 1
    for x in X, -X:
        assert_doubles(net, doubled(model, "stack"), x.clone().requires_grad_(), ["stack"])
        assert torch.allclose(ann.explain(net, None, x).value(ann.after("")), net(x))


def test_an_expert_is_the_same_programmed_layer_however_it_is_reached():
    model = Model(picked_one_by_one, stack=weight(3, 8, 4))
    net = ann.convert(model, Crossbar.ideal(device=ann.hardware.PCM()), X).eval()
    ann.hardware.drift(net, 3600)
    first = net(X)
    assert not torch.allclose(first, model(X), atol=1e-2)
    for way in "grouped", "gathered":
        model.function = EXPERTS[way]
        torch.testing.assert_close(net(X), first)
    assert len(converted_layers(net)) == 3


def mixtral(way):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(
        **sizes, **heads, use_cache=False, experts_implementation=way, initializer_range=0.3
    )
    return transformers.MixtralForCausalLM(config).eval()


@pytest.mark.parametrize("way", ["eager", "grouped_mm", "batched_mm"])
def test_mixtrals_experts_are_on_the_chip_and_are_counted(way):
    if way == "grouped_mm":
        needs_grouped_products()
    model, tokens = mixtral(way), torch.arange(16).view(2, 8)
    net = ann.convert(model, Doubling(), tokens, only="*.experts", strict=True)
    names = [name for name, _ in model.named_parameters() if ".experts." in name]
    assert_doubles(net, doubled(model, *names), tokens, names)
    # For each token: four projections, the router, the head, two experts, attention over 8 tokens.
    layers, experts, attention = 4 * 16 * 16 + 16 * 4 + 16 * 50, 2 * 3 * 16 * 32, 2 * 8 * 16
    assert net.summary().analog_share == pytest.approx(experts / (layers + experts + attention), abs=2e-3)
    skipping = ann.convert(model, Doubling(), tokens, skip="*.experts", strict=True)
    assert skipping.summary().analog_share == pytest.approx(layers / (layers + experts + attention), abs=2e-3)


def scripted(x, w):
    return x @ w


DIGITAL = {
    "outer product": lambda self, x: torch.einsum("bd,dn->bdn", self.fc(x), self.w).sum(1),
    "multiply and add": lambda self, x: (self.fc(x)[:, :, None] * self.w).sum(1),
    "tensordot": lambda self, x: torch.tensordot(self.fc(x), self.w, 1),
    "distance": lambda self, x: torch.cdist(self.fc(x), self.w),
    "vector": lambda self, x: self.fc(x) @ self.w[0],
    "mixed stack": lambda self, x: (
        torch.einsum("be,eo->bo", self.fc(x), self.w) * self.w[0].exp() + x @ self.w.expand(6, 4, 4).mul(2)
    ),
    "also on the chip": lambda self, x: torch.tensordot(self.fc(x), self.fc.weight, 1),
    "from the data": lambda self, x: F.linear(x, self.fc(x)),
    "script": lambda self, x: self.script[0](self.fc(x), self.w),
    "looked up": lambda self, x: (self.fc(x)[:, None] @ self.w[x[:, :4].argsort(1)]).squeeze(1),
    "attention": lambda self, x: F.scaled_dot_product_attention(self.fc(x), self.w, self.w),
    "plain list": lambda self, x: self.extra[0](self.fc(x)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("way", DIGITAL)
def test_what_stays_digital_is_named_and_the_advice_changes_nothing_else(way):
    parts = {
        "fc": nn.Linear(4, 4),
        "w": weight(4, 4),
        "extra": [nn.Linear(4, 4)],
        "script": [torch.jit.script(scripted)],
    }
    model = nn.Sequential(nn.Linear(4, 4), Model(DIGITAL[way], **parts))
    with pytest.warns(UserWarning, match="stays digital") as caught:
        net = ann.convert(model, SignalChain(), X)
    advice = [re.search(r'skip="([^"]*)"', str(one.message))[1] for one in caught if "digital" in str(one.message)]
    quiet = ann.convert(model, SignalChain(), X, skip=advice, strict=True)
    quiet(X)
    assert quiet.summary().analog_share == net.summary().analog_share < 1
    with pytest.raises(ann.GraphError, match="stays digital"):
        ann.convert(model, SignalChain(), X, strict=True)


@pytest.mark.parametrize("product", [F.linear, lambda x, w: x @ w.T])
@pytest.mark.parametrize("hooked", [False, True])
def test_weights_that_come_as_an_argument_later_are_named(product, hooked):
    model = Model(lambda self, x, w=None: product(x, self.w if w is None else w), w=weight(3, 4))
    if hooked:
        model.register_forward_hook(lambda *_: None)
    net, strict = (ann.convert(model, SignalChain(), X, strict=flag) for flag in (False, True))
    with pytest.warns(UserWarning, match="functional_call"):
        net(X, model.w - 0.1)
    net(X, model.w - 0.1)
    for _ in range(2):
        with pytest.raises(ann.GraphError, match="it is an argument"):
            strict(X, model.w - 0.1)
    assert strict(X).shape == (6, 3)


def test_a_branch_that_first_runs_later_is_checked_too():
    def forward(self, x):
        return self.pair(x, x) if self.fc(x).sum() > 100 else self.fc(x)

    model = Model(forward, fc=nn.Linear(4, 4), pair=nn.Bilinear(4, 4, 2))
    net = ann.convert(model, SignalChain.ideal(), X, strict=True)
    model.fc.bias.data += 100
    with pytest.raises(ann.GraphError, match=r'"pair\.weight" stays digital.*skip="pair"'):
        net(X)


def test_a_weight_that_is_constrained_or_logged_raises_no_alarm():
    def forward(self, x):
        self.fc.weight.data = self.fc.weight.data.clamp(-0.3, 0.3)
        self.histogram = self.fc.weight.detach().numpy().round(1)
        return self.fc(x)

    model = Model(forward, fc=nn.Linear(4, 4))
    assert_like_source(ann.convert(model, SignalChain.ideal(), X, strict=True), X)


def test_a_weight_that_the_model_caches_stays_on_the_chip():
    def forward(self, x):
        self.cached = self.w.tanh() if self.cached is None else self.cached
        return F.linear(x, self.cached)

    net = ann.convert(model := Model(forward, w=weight(3, 4), cached=None), Doubling(), X, strict=True)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(net(X), 2 * X @ model.w.tanh().T)


def test_a_network_that_a_hook_calls_keeps_to_its_own_chips():
    teacher, seen = ann.convert(mlp(), Doubling(), X), []
    student = ann.convert(model := mlp(), SignalChain(), X, strict=True)
    model.register_forward_hook(lambda module, args, y: seen.append(teacher(*args)))
    student(X)
    assert torch.equal(seen[0], teacher(X))

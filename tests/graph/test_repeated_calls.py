"""A network that has made the same call again and again must still notice every change."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import analognn as ann


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.extra = nn.Sequential()

    def forward(self, x, other=None):
        y = self.extra(self.body(x)).reshape(len(x), -1)
        first = self.body[0].weight
        # A recording holds each of these as a constant.
        facts = self.training, self.body.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        facts += first.requires_grad, first is self.body[2].weight, x.requires_grad, x.is_contiguous(), other is None
        return y + sum(fact * 2.0**i for i, fact in enumerate(facts))


def global_hook(_model):
    return nn.modules.module.register_module_forward_hook(lambda m, args, y: -y if isinstance(m, nn.Tanh) else None)


def swap_children(model):
    children = model.body._modules
    children["0"], children["2"] = children["2"], children["0"]


CHANGES = {
    "eval": lambda model: model.eval(),
    "one flag": lambda model: setattr(model.body, "training", False),
    "no_grad": lambda model: torch.no_grad(),
    "inference": lambda model: torch.inference_mode(),
    "autocast": lambda model: torch.autocast("cpu", torch.bfloat16),
    "frozen": lambda model: model.body[0].requires_grad_(False),
    "tied": lambda model: setattr(model.body[2], "weight", model.body[0].weight),
    "no bias": lambda model: setattr(model.body[2], "bias", None),
    "new child": lambda model: model.extra.append(nn.Sigmoid()),
    "other child": lambda model: model.body.__setitem__(1, nn.ReLU()),
    "order": swap_children,
    "hook": lambda model: model.body[1].register_forward_hook(lambda m, args, y: 2 * y),
    "container's hook": lambda model: model.body.register_forward_pre_hook(lambda m, args: -args[0]),
    "global hook": global_hook,
}
X = torch.linspace(-1, 1, 12).reshape(3, 4)


@pytest.fixture
def settled():
    torch.manual_seed(0)
    model = Model()
    twin, net = copy.deepcopy(model), ann.record(model, X)
    before = [net(X) for _ in range(5)][-1]
    return net, twin, before


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_model_or_the_mode_is_noticed(settled, change):
    net, twin, before = settled
    results = []
    for model, source in (net, net.source), (twin, twin):
        made = CHANGES[change](source)
        with made if isinstance(made, contextlib.AbstractContextManager) else contextlib.nullcontext():
            results.append([model(X) for _ in range(6)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(results[0][0].float(), before)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((X[:2],), {}),
        ((X.clone().requires_grad_(),), {}),
        ((X.T.contiguous().T,), {}),
        ((X, X), {}),
        ((X, 1), {}),
        ((X,), {"other": X}),
    ],
)
def test_other_arguments_are_noticed(settled, args, kwargs):
    net, twin, before = settled
    for _ in range(6):
        assert torch.equal(net(*args, **kwargs), twin(*args, **kwargs))
    assert torch.equal(net(X), before)


def test_an_argument_of_another_kind_is_noticed():
    class Adding(nn.Module):
        def forward(self, x, y):
            return x + (y is x) + 2 * torch.is_tensor(y) + 4 * getattr(y, "is_sparse", False)

    net = ann.record(Adding(), (X, X.clone()))
    for other in X.clone(), X, 3, X.clone(), None, X.clone(), X.to_sparse():
        for _ in range(6):
            assert torch.equal(net(X, other), net.source(X, other))


def test_an_edit_and_its_removal_are_noticed(settled):
    net, twin, before = settled
    handle = net.splice(ann.after("body.1"), nn.ReLU())
    twin.body[1] = nn.Sequential(nn.Tanh(), nn.ReLU())
    for _ in range(6):
        assert torch.equal(net(X), twin(X))
    handle.remove()
    assert torch.equal(net(X), before)


def test_a_branch_on_the_input_is_taken_afresh():
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x - 1

    net = ann.record(Branching(), torch.ones(2))
    assert [net(torch.ones(2) * sign)[0].item() for sign in [1] * 6 + [-1]] == [2] * 6 + [-2]

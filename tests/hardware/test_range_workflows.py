"""Input ranges and clipping hold in the ways that people train, beyond one optimiser on `net.parameters()`."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.graph import converted_layers
from analognn.hardware import Crossbar, calibrate
from analognn.kernels import use_backend

DAC = Crossbar.ideal(dac_bits=8)
X = 0.2 * torch.randn(64, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _uncompiled():
    with use_backend("torch"):
        yield


def limits(net):
    return [layer.module.range.limit.item() for layer in converted_layers(net)]


def train(net, optimizers, steps, x=X, after=lambda: None):
    for _ in range(steps):
        net.zero_grad()
        net(x).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        after()


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(
    "x", [X.sigmoid(), X - 5, torch.full_like(X, 7.0), X.relu()], ids=["sigmoid", "offset", "constant", "relu"]
)
def test_the_first_range_covers_inputs_with_a_mean(x, backend):
    with use_backend(backend):
        net = ann.convert(layer := nn.Linear(6, 8, bias=False), DAC, x)
        train(net, [torch.optim.SGD(net.parameters(), lr=0)], 1, x)
        assert limits(net) == pytest.approx([(x.mean().abs() + 3 * x.std()).item()], rel=1e-5)
        assert (net(x) - layer(x)).norm() < 0.2 * layer(x).norm()


@pytest.mark.parametrize("mode", [False, True], ids=["evaluation", "training"])
def test_a_copy_that_is_given_only_the_parameters_has_the_range(mode):
    net = ann.convert(nn.Linear(6, 3), DAC, X)
    target = copy.deepcopy(net).train(mode)
    train(net, [torch.optim.SGD(net.parameters(), 0.01)], 3)
    with torch.no_grad():
        for ours, theirs in zip(target.parameters(), net.parameters(), strict=True):
            ours.copy_(theirs)
        assert torch.equal(target(10 * X), net(10 * X)) and not torch.allclose(
            net(10 * X), net.source(10 * X), atol=0.1
        )


class Masters:
    """An optimiser that works on copies, as mixed precision and ZeRO do."""

    def __init__(self, net):
        self.pairs = [(p, p.detach().clone().requires_grad_()) for p in net.parameters()]
        self.optimizer = torch.optim.AdamW([master for _, master in self.pairs], 1e-3)

    def step(self):
        for parameter, master in self.pairs:
            master.grad = parameter.grad
        self.optimizer.step()
        for parameter, master in self.pairs:
            parameter.data.copy_(master)


def test_master_copies_are_told_of_step_and_then_keep_their_range():
    net = ann.convert(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3)), DAC, X)
    masters = Masters(net)
    with pytest.warns(UserWarning, match=r"still unset.*ann\.hardware\.step") as caught:
        train(net, [masters], 210)
    assert len(caught) == 1
    train(net, [masters], 120, after=lambda: ann.hardware.step(net))
    assert limits(net)[0] == pytest.approx(3 * X.std().item())


def test_many_calls_without_training_raise_no_alarm():
    net = ann.convert(model := nn.RNN(6, 4), DAC, x := X.repeat(4, 1)[:, None])
    net(x)[0].sum().backward()
    assert not any(layer.has_range for layer in converted_layers(net))
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert all(layer.has_range for layer in converted_layers(net))


def test_an_optimiser_without_the_ranges_sets_them_also_for_frozen_layers_and_is_named_once():
    model = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 3))
    net = ann.convert(model, DAC, X)
    with pytest.warns(UserWarning, match=r"does not hold.*net\.parameters\(\)") as caught:
        train(net, [torch.optim.SGD(model[1].parameters(), 0.01)], 120)
    assert len(caught) == 1 and limits(net)[0] == pytest.approx(3 * X.std().item())


def test_ranges_in_a_second_optimiser_are_learned_without_a_warning():
    net = ann.convert(model := nn.Linear(6, 3), DAC, X)
    calibrate(net, [X])
    before = limits(net)
    train(net, [torch.optim.SGD(model.parameters(), 0.01), torch.optim.SGD(net.analog.parameters(), 0.1)], 10)
    assert limits(net) != before


class SignFeedback(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.sign(), grad.T @ x


class Signed(nn.Linear):
    def forward(self, x):
        return SignFeedback.apply(x, self.weight)


def test_a_product_inside_a_function_gets_a_range_a_gradient_for_it_and_clipping(engine):
    layer = Signed(6, 50, bias=False)
    layer.weight.data[0, 0] = 1.5
    bound, net = 2.5 * layer.weight.std(), ann.convert(nn.Sequential(layer), DAC.replace(clip_sigma=2.5), X)
    net.engine = engine
    train(net, [torch.optim.SGD(net.parameters(), 0)], 1)
    assert all(parameter.grad is not None for parameter in net.parameters())
    assert limits(net) == pytest.approx([3 * X.std().item()])
    assert_close(layer.weight.max(), bound)


@pytest.mark.parametrize("sigmas", [2.5, "auto"])
def test_an_outer_step_of_maml_sets_the_range_and_clips(sigmas):
    net = ann.convert(layer := nn.Linear(6, 50, bias=False), DAC.replace(clip_sigma=sigmas), X)
    (inner,) = torch.autograd.grad(net(X).square().mean(), layer.weight, create_graph=True)
    torch.func.functional_call(net, {"weight": layer.weight - 0.01 * inner}, X).square().mean().backward()
    layer.weight.grad[0, 0] = -1.5
    with warnings.catch_warnings(action="error"):
        torch.optim.SGD(net.parameters(), 1).step()
    assert layer.weight[0, 0] < 1 and limits(net) == pytest.approx([3 * X.std().item()])


@pytest.mark.parametrize("value", [-0.02, 0.02])
def test_initialising_every_parameter_sets_no_range(value):
    torch.manual_seed(0)
    model, x = nn.Linear(16, 4), torch.randn(32, 16)
    net = ann.convert(model, Crossbar.ideal(dac_bits=8), x).eval()
    for parameter in net.parameters():
        nn.init.constant_(parameter, value)
    with pytest.warns(UserWarning, match="counts as unset"):
        torch.testing.assert_close(net(x), model(x), atol=0.005, rtol=0)

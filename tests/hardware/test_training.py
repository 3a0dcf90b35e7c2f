"""Weight clipping and learned input ranges, under plain optimisers."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import analognn as ann
from analognn.graph import converted_layers
from analognn.hardware import Crossbar, calibrate, configure
from analognn.kernels import use_backend

CLIPPING, DAC = Crossbar.ideal(clip_sigma=2.0), Crossbar.ideal(dac_bits=8)


@pytest.fixture(autouse=True)
def _uncompiled():
    with use_backend("torch"):
        yield


def outlying(layer):
    nn.init.normal_(layer.weight)
    layer.weight.data[(0,) * layer.weight.ndim] = 9
    return layer


def step(net, x, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = net(x).float().square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)


def limits(net):
    return [layer.module.range.limit for layer in converted_layers(net)]


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.01),
    "fused adam": lambda parameters: torch.optim.Adam(parameters, fused=True),
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, lr=0.01, max_iter=2),
}


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")  # LBFGS does that in torch 2.8
def test_a_step_of_any_optimiser_clips_the_weights(name, backend, engine):
    layer, x = outlying(nn.Linear(30, 10)), torch.randn(8, 30)
    twin, optimizer = copy.deepcopy(layer), OPTIMIZERS[name](layer.parameters())
    with use_backend(backend):
        net = ann.convert(layer, CLIPPING, x)
        net.engine = engine
        step(net, x, optimizer)
    step(twin, x, OPTIMIZERS[name](twin.parameters()))
    bound = 2 * twin.weight.std()
    assert_close(layer.weight, twin.weight.clamp(-bound, bound))
    assert_close(layer.bias, twin.bias)


def test_channels_last_weights_are_clipped():
    layer, x = outlying(nn.Conv2d(4, 8, 3)).to(memory_format=torch.channels_last), torch.randn(2, 4, 5, 5)
    net, bound = ann.convert(layer, CLIPPING, x), 2 * layer.weight.std()
    step(net, x, torch.optim.SGD(net.parameters(), lr=1e-9))
    assert_close(layer.weight.abs().max(), bound)


def test_nothing_but_a_step_on_the_chip_clips():
    layer, other, x = outlying(nn.Linear(30, 10)), nn.Linear(30, 1), torch.randn(8, 30)
    before = layer.weight.clone()
    net = ann.convert(layer, CLIPPING, x)
    step(layer, x, torch.optim.SGD(layer.parameters(), lr=0))  # the digital source
    net.load_state_dict(layer.state_dict())
    loss = net(x).sum() + net(x).sum()
    step(other, x, torch.optim.SGD(other.parameters(), lr=0.1))  # between a forward and its backward
    loss.backward()
    net.eval()(x)
    assert torch.equal(layer.weight, before)


def test_frozen_and_constant_weights_are_not_clipped():
    model, x = nn.Sequential(outlying(nn.Linear(30, 10)), nn.Linear(10, 7)), torch.randn(8, 30)
    model[0].weight.requires_grad_(False)
    nn.init.constant_(model[1].weight, 0.3)
    net = ann.convert(model, CLIPPING, x)
    step(net, x, torch.optim.SGD(net.parameters(), lr=0))
    assert model[0].weight.max() == 9
    assert (model[1].weight == 0.3).all()


def test_a_computed_weight_is_clipped_on_its_way_to_the_chip():
    layer, x = nn.utils.parametrizations.weight_norm(outlying(nn.Linear(30, 10, bias=False))), torch.eye(30)
    net = ann.convert(layer, CLIPPING, x)
    assert_close(net(x), layer.weight.T)
    step(net, x, torch.optim.SGD(net.parameters(), lr=0.01))
    bound = 2 * layer.weight.std()
    loaded = ann.convert(copy.deepcopy(layer), CLIPPING, x)
    loaded.load_state_dict(net.state_dict())
    assert_close(loaded.eval()(x), layer.weight.clamp(-bound, bound).T)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_the_range_starts_as_the_mean_of_three_sigmas_over_a_hundred_steps(backend):
    layer = nn.Linear(8, 2)
    net, optimizer = ann.convert(layer, DAC, torch.randn(4, 8)), torch.optim.SGD(layer.parameters(), lr=0)
    batches = [torch.randn(40, 8) * (index + 1) + 0.1 for index in range(103)]
    with use_backend(backend):
        for x in batches:
            step(net, x, optimizer)
    assert_close(limits(net)[0], 3 * torch.stack([x.std() for x in batches[:100]]).mean())


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_batches_without_a_spread_leave_the_range_alone(backend):
    layer, x = nn.Linear(8, 2), torch.randn(4, 8)
    net = ann.convert(layer, DAC, x)
    with use_backend(backend):
        for odd in (x[:0], torch.full_like(x, 0.3), x / 0, x * torch.nan):
            net(odd)
        step(net, x, torch.optim.SGD(net.parameters(), lr=0))
    assert_close(limits(net)[0], 3 * x.std())


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(
    ("x", "grad", "expected"),
    [
        ([3, -3, 0.5], [-1, 0.5, 7], -3),  # the published example
        ([3, -3, 0.5], [1, -0.5, 7], 0),  # clipped inputs never narrow it
        ([1, -1, 0.5], [-1, 0.5, 7], 0.002),  # nothing clips: it decays
        ([3, -3, 0.5], [-torch.inf, 0.5, 7], 0),
    ],
)
@pytest.mark.parametrize("chip", [DAC, DAC.replace(out_bound=10, rows=2)], ids=["whole", "tiled"])
def test_the_gradient_of_the_range_follows_the_recipe(x, grad, expected, chip, backend, engine):
    layer, x = nn.Linear(3, 1, bias=False), torch.tensor([x], dtype=torch.float32)
    net = ann.convert(layer, chip, x)
    net.engine = engine
    calibrate(net, [torch.full_like(x, 2)])
    layer.weight.data.copy_(torch.tensor([grad]))
    with use_backend(backend):
        net(x).sum().backward()
    assert limits(net)[0].grad.item() == pytest.approx(expected)


@pytest.mark.parametrize("learn", [True, False])
def test_training_widens_a_range_that_is_too_narrow(learn):
    layer, x = nn.Linear(8, 4).requires_grad_(False), torch.randn(64, 8)
    net = ann.convert(layer, DAC.replace(learn_range=learn), x)
    calibrate(net, [torch.full_like(x, 0.5)])
    net.requires_grad_()
    layer.weight.requires_grad_(False)
    optimizer, target = torch.optim.Adam(net.parameters(), lr=0.05), layer(x).detach()
    for _ in range(40):
        step(lambda x: net(x) - target, x, optimizer)
    assert limits(net)[0] > 1.5 if learn else limits(net)[0] == 0.5


@pytest.mark.parametrize("calibrated", [False, True])
def test_every_parameter_gets_a_gradient(calibrated):
    model, x = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Conv1d(3, 3, 1), nn.Linear(4, 2)), torch.randn(5, 2, 6)
    net = ann.convert(model, Crossbar(), x)
    if calibrated:
        calibrate(net, [x / 4])
    net(x).sum().backward()
    assert all(parameter.grad is not None for parameter in net.parameters())
    assert (limits(net)[0].grad.item() < 0) == calibrated


def test_without_a_dac_the_range_is_not_learned():
    net = ann.convert(nn.Linear(8, 2), Crossbar(dac_bits=None), torch.randn(4, 8))
    assert not limits(net)[0].requires_grad
    configure(net, dac_bits=6)
    assert limits(net)[0].requires_grad


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_nothing(reentrant, engine):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    batches, states = torch.randn(3, 4, 8), []
    for checkpointed in (False, True):
        net = ann.convert(copy.deepcopy(model), Crossbar(), batches[0])
        net.engine = engine
        call = (lambda x, net=net: checkpoint(net, x, use_reentrant=reentrant)) if checkpointed else net
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        torch.manual_seed(1)
        for x in batches:
            step(call, x.clone().requires_grad_(), optimizer)
        states.append(net.state_dict())
    assert_close(*states)


def test_a_resumed_run_continues_exactly():
    x = torch.randn(4, 8)
    nets = [ann.convert(nn.Linear(8, 8), Crossbar(), x) for _ in range(2)]
    step(nets[0], x, torch.optim.SGD(nets[0].parameters(), lr=0.1))
    nets[1].load_state_dict(nets[0].state_dict())
    for net in nets:
        with ann.noise_key(0):
            step(net, 2 * x, torch.optim.SGD(net.parameters(), lr=0.1))
    assert_close(nets[0].state_dict(), nets[1].state_dict(), rtol=0, atol=0)


def test_an_averaged_model_uses_the_trained_range():
    x = torch.randn(4, 8)
    net = ann.convert(nn.Linear(8, 2), DAC, x)
    average = torch.optim.swa_utils.AveragedModel(net)
    step(net, x, torch.optim.SGD(net.parameters(), lr=0.1))
    average.update_parameters(net)
    assert torch.equal(average.eval()(9 * x), net.eval()(9 * x))


def test_a_network_that_never_stepped_can_be_freed():
    x = torch.randn(4, 8)
    net = ann.convert(nn.Linear(8, 2), Crossbar(), x)
    net(x)
    alive = [weakref.ref(each) for each in (converted_layers(net)[0].module, limits(net)[0], net.source)]
    del net
    gc.collect()
    gc.collect()
    assert [each() for each in alive] == [None] * 3


def test_importing_hooks_nothing_into_torch():
    code = "import analognn.hardware; import sys; "
    code += "sys.exit(len(sys.modules['torch.optim.optimizer']._global_optimizer_post_hooks))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("make", [lambda: nn.Linear(6, 4), lambda: nn.Conv1d(3, 4, 3)], ids=["linear", "convolution"])
def test_a_step_never_reads_a_value_back_from_the_device(make):
    """The meta device holds no values, so reading one raises."""
    model = make()
    (layer,) = converted_layers(ann.convert(model, Crossbar(rows=3), torch.randn(2, 3, 6)))
    module, product, x = layer.module.to("meta"), layer.product, torch.empty(2, 3, 6, device="meta")
    optimizer = torch.optim.SGD([*model.to("meta").parameters(), *module.parameters()], lr=0.1)
    for expected in (1, 2, 100):  # unset, warming up, learning
        step(lambda x: module(x, product.to_matrix(model.weight), model.bias, product), x, optimizer)
        assert module.range._steps == expected
        module.range._steps = 100 if expected == 2 else expected

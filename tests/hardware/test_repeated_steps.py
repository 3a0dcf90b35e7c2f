"""A layer that has made the same call again and again launches its kernels by shortcuts.

Each story here is told twice: with those and without them. Every bit must be the same.
"""

import contextlib
import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import analognn as ann
from analognn.hardware import Crossbar, SignalChain
from analognn.hardware.crossbar.input_range import DECAY, range_gradient
from analognn.kernels import Chain, observe, use_backend
from analognn.kernels.runtime.variant import Variant

CHAIN = SignalChain()
CROSSBAR = Crossbar(read_noise=0, ir_drop=0, rows=8)
both_chips = pytest.mark.parametrize("chip", [CHAIN, CROSSBAR], ids=["chain", "crossbar"])


def data(step, shape=(6,), dtype=torch.float32):
    return torch.randn(*shape, 24, dtype=dtype, generator=torch.Generator().manual_seed(step))


def network(chip, bias=True, dtype=torch.float32, engine="static"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 7, bias), nn.Tanh(), nn.Linear(7, 16, bias)).to(dtype)
    net = ann.convert(model, chip, data(0, dtype=dtype))
    net.engine = engine
    ann.hardware.calibrate(net, [data(0, dtype=dtype)])
    return net


def layers(net):
    return [layer.module for layer in ann.graph.converted_layers(net)]


def train(net, steps, batch=data, call=None):
    """Every result, gradient and weight on the way."""
    optimizer, seen = torch.optim.SGD(net.parameters(), 0.1), []
    for step in range(steps):
        optimizer.zero_grad()
        x = batch(step)
        y = net(x) if call is None else call(net, x)
        y.sin().sum().backward()
        optimizer.step()
        tensors = [y, x.grad, *(p.grad for p in net.parameters()), *net.parameters()]
        seen += [None if tensor is None else tensor.detach().clone() for tensor in tensors]
    return seen


def compare(story):
    actual = story()
    with mock.patch.object(Variant, "_remember"):
        torch.testing.assert_close(actual, story(), rtol=0, atol=0, equal_nan=True)


@both_chips
@pytest.mark.parametrize(
    ("bias", "dtype", "engine", "shape", "wants_x"),
    [
        (True, torch.float32, "static", (6,), False),
        (True, torch.float32, "static", (1,), True),
        (False, torch.float32, "static", (2, 3), True),
        (True, torch.float32, "stepwise", (5, 2, 30), False),
        (True, torch.float64, "static", (4, 9), True),
    ],
)
def test_training_gives_the_same(chip, bias, dtype, engine, shape, wants_x):
    def batch(step):
        return data(step, shape, dtype).requires_grad_(wants_x)

    compare(lambda: train(network(chip, bias, dtype, engine), 6, batch))


@pytest.mark.parametrize(
    "chip",
    [
        SignalChain(rounding="stochastic", noise="laplace"),
        SignalChain(normalization=None, leakage=0),
        SignalChain(normalization="l2"),
        SignalChain(precision=None, leakage=0, normalization=None),
        SignalChain(autorange=True),
        Crossbar(read_noise=0, ir_drop=0, learn_range=False, clip_sigma=None),
        Crossbar(read_noise=0, ir_drop=0, out_bound=0.5, dac_bits=3),
        Crossbar(read_noise=0, ir_drop=0, rows=5),  # unequal tiles
        Crossbar(read_noise=0, ir_drop=0, train_noise=0),
        Crossbar(),
    ],
    ids=repr,
)
def test_other_settings_give_the_same(chip):
    compare(lambda: train(network(chip), 5))


def test_the_signal_chain_trains_on_triton_too():
    pytest.importorskip("triton")
    with use_backend("triton"):
        compare(lambda: train(network(CHAIN), 3))


@pytest.mark.parametrize("clipped", [3, 3000], ids=["few", "many"])
def test_a_first_layers_range_has_the_gradient_of_a_later_ones(clipped):
    x, grads = data(1, (400,)).clamp(-1, 1), []
    x.view(-1)[torch.randperm(x.numel())[:clipped]] *= 1e3
    for wants_x in (False, True):
        net = network(CROSSBAR)
        net(x.clone().requires_grad_(wants_x)).sin().sum().backward()
        grads.append(layers(net)[0].range.limit.grad)
    assert grads[0] < 0
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("pressure", [-0.5, -3e4, -3e38])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_ranges_gradient_overflows_as_a_product_does(pressure, dtype):
    limit, x, grad = torch.tensor(3.0, dtype=dtype), torch.zeros(100), torch.zeros(100)
    x[0], grad[0] = 5, pressure
    torch.testing.assert_close(range_gradient(limit, x, grad), limit * (pressure + DECAY))


def noise_of(chain):
    return next(effect for effect in chain if isinstance(effect, ann.nn.GaussianNoise))


def doubled(_module, _args, y):
    return 2 * y


@contextlib.contextmanager
def global_hook(_net):
    def hook(module, args, y):
        return 2 * y if isinstance(module, Chain) else None

    with nn.modules.module.register_module_forward_hook(hook):
        yield


CHANGES = {
    "a setting": lambda net: setattr(noise_of(layers(net)[0].outputs), "std", 0.5),
    "a tensor as a setting": lambda net: setattr(noise_of(layers(net)[1].weights), "std", torch.tensor(0.5)),
    "a new effect": lambda net: layers(net)[1].inputs.append(ann.nn.Clamp(-0.1, 0.1)),
    "a curved effect": lambda net: layers(net)[1].outputs.append(nn.Tanh()),
    "a new chain": lambda net: setattr(
        layers(net)[0], "weights", Chain(*layers(net)[0].weights[:2], ann.nn.Clamp(0, 1))
    ),
    "a chain's hook": lambda net: layers(net)[0].inputs.register_forward_hook(doubled),
    "an effect's hook": lambda net: noise_of(layers(net)[0].outputs).register_forward_hook(doubled),
    "a chain's forward": lambda net: setattr(layers(net)[0].inputs, "forward", lambda x, **_: -x),
    "a global hook": global_hook,
    "a frozen weight": lambda net: net.source[0].weight.requires_grad_(False),
    "a frozen bias": lambda net: net.source[2].bias.requires_grad_(False),
    "a splice": lambda net: net.splice(ann.param("*.weight"), ann.nn.GaussianNoise(0.3)),
    "autocast": lambda net: torch.autocast("cpu", torch.bfloat16),
    "configure": lambda net: ann.hardware.configure(
        net, **({"precision": 2} if isinstance(layers(net)[0].hardware, SignalChain) else {"rows": 12})
    ),
}


@both_chips
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_acts_at_the_next_call(chip, change):

    def story(make=CHANGES[change]):
        net = network(chip)
        train(net, 6)
        made = make(net)
        with made if isinstance(made, contextlib.AbstractContextManager) else contextlib.nullcontext():
            return train(net, 4)

    compare(story)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(story(), story(lambda net: None))


def test_a_crossbar_leaves_training_and_its_range_freezes():
    def story():
        net = network(CROSSBAR)
        seen = train(net, 4) + train(net.eval(), 3) + train(net.train(), 2)
        layers(net)[0].range.limit.requires_grad_(False)
        layers(net)[1].range.learns = False
        return seen + train(net, 2)

    compare(story)


@both_chips
def test_observers_function_modes_and_the_torch_back_end_see_inside(chip):
    class Counting(torch.overrides.TorchFunctionMode):
        def __init__(self):
            super().__init__()
            self.names = []

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.names.append(func.__name__)
            return func(*args, **(kwargs or {}))

    def story():
        net, effects = network(chip), []
        train(net, 4)
        with observe(lambda effect, x, y, operands: effects.append(y)):
            net(data(0))
        with Counting() as mode:
            net(data(0))
        with use_backend("torch"):
            return effects, mode.names.count("run_effects"), train(net, 2)

    compare(story)


@both_chips
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_call(chip, reentrant):
    def story():
        net = network(chip)
        seen = train(net, 4, lambda step: data(step).requires_grad_())
        return seen + train(
            net, 3, lambda step: data(step).requires_grad_(), lambda net, x: checkpoint(net, x, use_reentrant=reentrant)
        )

    compare(story)


@both_chips
def test_several_calls_before_one_backward_pass_and_nan(chip):
    def story():
        net, poisoned = network(chip), data(9)
        poisoned[2, 3] = torch.nan
        seen = train(net, 3, call=lambda net, x: net(x) * net(2 * x) + net(-x).relu_())
        return seen + train(net, 2, lambda step: poisoned)

    compare(story)


@both_chips
def test_a_backward_rule_is_told_the_noisy_weights(chip):
    def story():
        net, seen = network(chip), []

        def rule(grad, call):
            seen.append(call.params["weight"].clone())
            return grad @ call.params["weight"]

        net.set_backward("2", rule)
        return train(net, 5), seen

    compare(story)


@both_chips
def test_copies_leave_the_shortcuts_behind_and_a_dropped_network_is_freed(chip):
    def story():
        net = network(chip)
        train(net, 4)
        copies = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
        noise_of(layers(net)[0].outputs).std = 9.0
        gone = weakref.ref(layers(net)[0])
        del net
        gc.collect()
        assert gone() is None
        return [train(other, 3) for other in copies]

    compare(story)

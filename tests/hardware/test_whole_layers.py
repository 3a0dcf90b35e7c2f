"""A small dense layer runs as one autograd node from its third call on. Nothing may tell that from its `forward`."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import analognn as ann
from analognn.hardware import Crossbar, SignalChain, whole
from analognn.hardware.crossbar.input_range import DECAY, gradient_under
from analognn.kernels import Chain, observe, use_backend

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


@pytest.fixture
def compare(monkeypatch):
    """Runs a story with and without the single node, checks every bit, and returns how often the node ran."""

    def run(story):
        calls, apply = [], whole._apply
        with monkeypatch.context() as patch:
            patch.setattr(whole, "_apply", lambda *args: calls.append(1) or apply(*args))
            actual = story()
        with monkeypatch.context() as patch:
            patch.setattr(whole.WholeLayer, "_as_one_node", lambda *args: None)
            torch.testing.assert_close(actual, story(), rtol=0, atol=0, equal_nan=True)
        return len(calls)

    return run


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
def test_training_gives_the_same_bits(compare, chip, bias, dtype, engine, shape, wants_x):
    def batch(step):
        return data(step, shape, dtype).requires_grad_(wants_x)

    assert compare(lambda: train(network(chip, bias, dtype, engine), 6, batch)) == 8


@pytest.mark.parametrize(
    ("chip", "calls"),
    [
        (SignalChain(rounding="stochastic", noise="laplace"), 6),
        (SignalChain(normalization=None, leakage=0), 6),
        (SignalChain(normalization="l2"), 0),
        (SignalChain(precision=None, leakage=0, normalization=None), 0),
        (SignalChain(autorange=True), 0),
        (Crossbar(read_noise=0, ir_drop=0, learn_range=False, clip_sigma=None), 6),
        (Crossbar(read_noise=0, ir_drop=0, out_bound=0.5, dac_bits=3), 6),
        (Crossbar(read_noise=0, ir_drop=0, rows=5), 0),  # unequal tiles
        (Crossbar(read_noise=0, ir_drop=0, train_noise=0), 0),
        (Crossbar(), 0),
    ],
    ids=repr,
)
def test_other_settings_give_the_same_bits(compare, chip, calls):
    assert compare(lambda: train(network(chip), 5)) == calls


def test_the_signal_chain_is_one_node_on_triton_too(compare):
    pytest.importorskip("triton")
    with use_backend("triton"):
        assert compare(lambda: train(network(CHAIN), 3)) == 2


@pytest.mark.parametrize("clipped", [3, 3000], ids=["few", "many"])
def test_a_first_layers_range_has_the_gradient_of_a_later_ones(clipped):
    """Where few inputs clip, a first layer takes its input's gradient at those alone."""
    x, grads = data(1, (400,)).clamp(-1, 1), []
    x.view(-1)[torch.randperm(x.numel())[:clipped]] *= 1e3
    for wants_x in (False, True):
        net = network(CROSSBAR)
        net(x.clone().requires_grad_(wants_x)).sin().sum().backward()
        grads.append(layers(net)[0].range.limit.grad)
    assert grads[0] < 0
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("pressure", [-0.5, -1e6, -1e39])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_ranges_gradient_overflows_as_a_product_does(pressure, dtype):
    limit = torch.tensor(2.0, dtype=dtype)
    torch.testing.assert_close(gradient_under(limit, torch.zeros(100), pressure, 1.0), limit * (pressure + DECAY))


@pytest.mark.parametrize(("batch", "name"), [(2**20 // 24, "_WholeBackward"), (2**20 // 24 + 1, "_FusedBackward")])
def test_only_a_small_layer_is_one_node(batch, name):
    net, x = ann.convert(nn.Linear(24, 2), CHAIN, data(0)), data(0, (batch,))
    assert [net(x) for _ in range(3)][-1].grad_fn.name() == name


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
def test_a_change_acts_at_the_next_call(compare, monkeypatch, chip, change):
    monkeypatch.setattr(whole, "_PAUSE", 1)  # so that new passes are made after the change, too

    def story(make=CHANGES[change]):
        net = network(chip)
        train(net, 6)
        made = make(net)
        with made if isinstance(made, contextlib.AbstractContextManager) else contextlib.nullcontext():
            return train(net, 4)

    assert compare(story) >= 8
    with pytest.raises(AssertionError):
        torch.testing.assert_close(story(), story(lambda net: None))


def test_a_crossbar_leaves_training_and_its_range_freezes(compare):
    def story():
        net = network(CROSSBAR)
        seen = train(net, 4) + train(net.eval(), 3) + train(net.train(), 2)
        layers(net)[0].range.limit.requires_grad_(False)
        layers(net)[1].range.learns = False
        return seen + train(net, 2)

    assert compare(story) == 8


@both_chips
def test_observers_function_modes_and_the_torch_back_end_see_inside(compare, chip):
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

    assert compare(story) == 4


@both_chips
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_call(compare, chip, reentrant):
    def story():
        net = network(chip)
        seen = train(net, 4, lambda step: data(step).requires_grad_())
        return seen + train(
            net, 3, lambda step: data(step).requires_grad_(), lambda net, x: checkpoint(net, x, use_reentrant=reentrant)
        )

    assert compare(story) == 4 + 6 * reentrant


@both_chips
def test_second_and_batched_derivatives(monkeypatch, chip):
    def story():
        net, x = network(chip, dtype=torch.float64), data(1, dtype=torch.float64).requires_grad_()
        wrt = [x, *net.source.parameters()]
        y = [net(x) for _ in range(3)][-1]
        batched = torch.autograd.grad(y, wrt, torch.randn(3, *y.shape).double(), True, is_grads_batched=True)
        first = torch.autograd.grad(y.sin().sum(), wrt, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), wrt)
        return y.grad_fn.name(), (batched, first, second)

    name, actual = story()
    monkeypatch.setattr(whole.WholeLayer, "_as_one_node", lambda *args: None)
    assert name == "_WholeBackward" and all(grad.any() for grad in actual[2])
    torch.testing.assert_close(actual, story()[1])


@both_chips
def test_several_calls_before_one_backward_pass_and_nan(compare, chip):
    def story():
        net, poisoned = network(chip), data(9)
        poisoned[2, 3] = torch.nan
        seen = train(net, 3, call=lambda net, x: net(x) * net(2 * x) + net(-x).relu_())
        return seen + train(net, 2, lambda step: poisoned)

    assert compare(story) == 18


@both_chips
def test_a_backward_rule_is_told_the_noisy_weights(compare, chip):
    def story():
        net, seen = network(chip), []

        def rule(grad, call):
            seen.append(call.params["weight"].clone())
            return grad @ call.params["weight"]

        net.set_backward("2", rule)
        return train(net, 5), seen

    assert compare(story) >= 3


@both_chips
def test_copies_leave_the_passes_behind_and_a_dropped_network_is_freed(compare, chip):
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

    assert compare(story) == 8


def test_a_setting_that_changes_at_every_step_is_seldom_built_in(monkeypatch):
    made, make = [], whole._made
    monkeypatch.setattr(whole, "_made", lambda *args: made.append(1) or make(*args))
    net = network(CHAIN)
    for step in range(50):
        noise_of(layers(net)[0].outputs).std = 1 / (step + 1)
        net(data(0))
    assert len(made) == 2  # one for each layer

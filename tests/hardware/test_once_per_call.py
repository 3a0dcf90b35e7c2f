"""In training, a layer that runs many times in one call has one draw of weight noise, and one noisy copy."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import analognn as ann
from analognn.graph.product import collecting_reports
from analognn.hardware import Crossbar, MZIMesh, RingBank, SignalChain

NOISY_WEIGHTS = {
    "crossbar": Crossbar.ideal(train_noise=0.1),
    "unequal tiles": Crossbar.ideal(train_noise=0.1, rows=5),
    "chain": SignalChain(normalization=None, rounding=None, noise=None, weight_noise="gaussian"),
    "mesh": MZIMesh.ideal(size=4, phase_noise=0.05, train_blocks=2),
    "rings": RingBank.ideal(detuning_noise=0.01),
}
chips = pytest.mark.parametrize("chip", NOISY_WEIGHTS.values(), ids=NOISY_WEIGHTS)
chips_with_sites = pytest.mark.parametrize("chip", [Crossbar(), SignalChain(autorange=True)], ids=["crossbar", "chain"])


class Cells(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        state, outputs = None, []
        for step in x:
            state = self.cell(step, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return (torch.stack(outputs),)


class Repeats(nn.Module):
    """On the identity matrix, each result is the weight that the chip used."""

    def __init__(self, width=7, times=5, between=None):
        super().__init__()
        self.layer, self.times, self.between = nn.Linear(width, width, bias=False), times, between

    def forward(self, x):
        results = []
        for step in range(self.times):
            if self.between is not None and step == 3:
                self.between(self.layer.weight)
            results.append(self.layer(x).T)
        return torch.stack(results)


RECURRENT = {
    "lstm": lambda: nn.LSTM(7, 7),
    "gru": lambda: nn.GRU(7, 7, 2, bidirectional=True),
    "rnn": lambda: nn.RNN(7, 7),
    "lstm cell": lambda: Cells(nn.LSTMCell(7, 7)),
    "gru cell": lambda: Cells(nn.GRUCell(7, 7)),
}


def copies_saved(function, size):
    """How many pieces of memory with at least `size` bytes the backward pass keeps."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    return sum(storage.nbytes() >= size for storage in saved.values())


@chips
@pytest.mark.parametrize("make", RECURRENT.values(), ids=RECURRENT)
def test_a_recurrent_layer_is_the_digital_one_with_one_set_of_noisy_weights(chip, make, engine):
    model, x = make(), torch.randn(5, 2, 7)
    twin, net = copy.deepcopy(model), ann.convert(model, chip, x)
    net.engine = engine
    with collecting_reports() as reports:
        y = net(x)[0]
    twins = dict(zip(model.parameters(), twin.parameters(), strict=True))
    for product, matrix, bias in reports:
        assert not torch.equal(matrix, product.parameter)
        twins[product.parameter].data = matrix
        twins[getattr(product.storage.owner, product.storage.attribute.replace("weight", "bias"))].data = bias
    expected = twin(x)[0]
    assert_close(y, expected)
    (y.square().sum() + expected.square().sum()).backward()
    for ours, theirs in twins.items():
        assert_close(ours.grad, theirs.grad)


@chips
def test_each_call_has_its_own_noise_which_is_that_of_a_layer_that_runs_once(chip):
    model, eye = Repeats(), torch.eye(7)
    once = copy.deepcopy(model)
    once.times = 1
    net, single = ann.convert(model, chip, eye), ann.convert(once, chip, eye)
    with ann.noise_key(3):
        assert torch.equal(net(eye), single(eye).expand(5, 7, 7))
    assert not torch.equal(net(eye), net(eye))


@pytest.mark.parametrize("name", ["chain", "mesh", "rings"])
def test_evaluation_draws_for_each_use(name):
    first, second, *_ = ann.convert(Repeats(), NOISY_WEIGHTS[name], torch.eye(7)).eval()(torch.eye(7))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("chip", [Crossbar(), SignalChain(), MZIMesh(), RingBank()], ids=lambda c: type(c).__name__)
def test_the_backward_pass_keeps_the_weight_and_one_noisy_copy(chip, autocast):
    x = torch.randn(2, 48, requires_grad=True)
    net = ann.convert(Repeats(48, times=12), chip, x)
    with torch.autocast("cpu", enabled=autocast):
        assert copies_saved(lambda: net(x), 48 * 48) == 2


@chips_with_sites
@pytest.mark.parametrize("backward", [False, True])
def test_splices_at_the_weights_keep_no_more_for_a_longer_sequence(chip, backward):
    x = torch.randn(12, 1, 48)
    net, site = ann.convert(nn.RNN(48, 48), chip, x), ann.on_chip("", "weights")
    net.splice(ann.grad(site) if backward else site, ann.nn.GaussianNoise(0.1), ann.nn.Clamp(-0.5, 0.5))
    assert copies_saved(lambda: net(x), 48 * 48 + 1) == copies_saved(lambda: net(x[:3]), 48 * 48 + 1)


@pytest.mark.parametrize("chip", [Crossbar.ideal(), SignalChain.ideal()], ids=["crossbar", "chain"])
@pytest.mark.parametrize("make", [lambda: ann.nn.MultiplicativeNoise(0.3), lambda: nn.Dropout(0.5)])
def test_a_splice_at_the_weights_draws_once_and_passes_the_gradient_of_every_use(chip, make, engine):
    model, eye = Repeats(), torch.eye(7)
    net = ann.convert(model, chip, eye)
    net.engine = engine
    net.splice(ann.on_chip("layer", "weights"), effect := make())
    used, weight = net(eye), model.layer.weight
    assert torch.equal(used, used[0].expand(5, 7, 7)) and not torch.allclose(used[0], weight)
    used.sum().backward()
    slope = used[0].detach() / weight.detach() if isinstance(effect, nn.Dropout) else torch.ones(7, 7)
    assert_close(weight.grad, 5 * slope)


@pytest.mark.parametrize("spliced", [False, True])
@pytest.mark.parametrize("write", [lambda w: w.data.mul_(2), lambda w: setattr(w, "data", 2 * w.data)])
def test_a_weight_that_changes_during_the_call_is_followed(write, spliced):
    model, eye = Repeats(between=write), torch.eye(7)
    model.register_forward_hook(lambda *_: None)  # so that its own code runs
    net = ann.convert(model, Crossbar.ideal(train_noise=0.1), eye)
    if spliced:
        net.splice(ann.on_chip("layer", "weights"), ann.nn.GaussianNoise(0.1))
    used = net(eye)
    assert_close(used, used[0] * torch.tensor([1, 1, 1, 2, 2])[:, None, None])  # the noise is a share of the largest


def test_a_weight_that_is_computed_for_each_use_gets_its_own_value_and_gradient():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(7, 7))

        def forward(self, x):
            equal = [(self.weight + factor * (self.weight - self.weight.detach())) for factor in (0, 1, 2)]
            return torch.stack([F.linear(x, weight).T for weight in (*equal, 2 * self.weight)])

    model, eye = Scaled(), torch.eye(7)
    net = ann.convert(model, Crossbar.ideal(), eye)
    net.splice(ann.on_chip("", "weights"), ann.nn.Clamp(-2, 2))
    used = net(eye)
    used.sum().backward()
    assert_close(used, model(eye))
    assert_close(model.weight.grad, torch.full((7, 7), 1.0 + 2 + 3 + 2))


def test_a_view_that_is_taken_for_each_use_shares_the_splices_result():
    class Transposes(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(48, 48))

        def forward(self, steps):
            return torch.stack([x @ self.weight.T for x in steps])

    model, x = Transposes(), torch.randn(8, 1, 48) / 8
    net, weight = ann.convert(model, SignalChain.ideal(), x), model.weight
    net.splice(ann.on_chip("", "weights"), ann.nn.Clamp())
    assert copies_saved(lambda: net(x), 48 * 48) == copies_saved(lambda: net(x[:3]), 48 * 48)
    assert_close(*(torch.autograd.grad(y.square().sum(), weight) for y in (net(x), x @ weight.clamp(-1, 1).T)))


def test_a_rule_decides_the_gradient_of_each_use():
    model, eye = Repeats(), torch.eye(7)
    net, kept = ann.convert(model, Crossbar.ideal(), eye), iter([True, False, True, False, False])
    net.splice(ann.on_chip("layer", "weights"), ann.nn.GaussianNoise(0.1))
    net.set_backward("layer", lambda grad, call: ann.Gradients(None, {} if next(kept) else {"weight": None}))
    net(eye).sum().backward()
    assert_close(model.layer.weight.grad, torch.full((7, 7), 2.0))


@chips_with_sites
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_round_the_network_repeats_the_noise(chip, reentrant):
    x = torch.randn(5, 2, 7, requires_grad=True)
    net = ann.convert(model := nn.GRU(7, 7), chip, x)
    net.splice(ann.on_chip("", "weights"), ann.nn.GaussianNoise(0.1), ann.nn.Clamp(-0.5, 0.5))
    gradients = []
    for call in lambda: net(x)[0], lambda: checkpoint(lambda x: net(x)[0], x, use_reentrant=reentrant):
        net.zero_grad()
        with ann.noise_key(1):
            call().square().sum().backward()
        gradients.append(model.weight_hh_l0.grad)
    assert torch.equal(*gradients)


def test_nothing_is_kept_after_the_call():
    x = torch.randn(2, 7)
    net = ann.convert(Repeats(), Crossbar(), x)
    net.splice(ann.on_chip("layer", "weights"), ann.nn.Clamp())
    net.splice(ann.grad(ann.on_chip("layer", "weights")), ann.nn.GaussianNoise(0.1))
    with collecting_reports() as reports:
        net(x).sum().backward()
    memory = weakref.ref(reports[-1][1].untyped_storage())
    del reports
    gc.collect()
    assert memory() is None


def test_torch_func_sees_the_same_noise():
    x = torch.randn(2, 7)
    net = ann.convert(Repeats(), NOISY_WEIGHTS["chain"], x)
    with ann.noise_key(1):
        assert_close(torch.func.jacrev(net)(x), torch.autograd.functional.jacobian(net, x))

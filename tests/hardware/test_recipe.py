"""The default recipe: training for the chip's age, and clipping that spares the weights which it was given."""

import copy
import dataclasses
import pickle
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import analognn as ann
from analognn.hardware import PCM, Crossbar, Device, MeasuredDevice, ReRAM, calibrate, configure, drift
from analognn.kernels import use_backend

YEAR = 31_536_000
AUTO = Crossbar.ideal(clip_sigma="auto")


@pytest.fixture(autouse=True)
def _uncompiled():
    with use_backend("torch"):
        yield


@dataclass(frozen=True)
class Fading(Device):
    """Every conductance is 1 / (1 + age) of what was written."""

    window, ages = (0.0, 1.0), True

    def conductance(self, target, age, draw):
        return target / (1 + age)


def in_training(net, x, keys=200):
    results = []
    for key in range(keys):
        with ann.noise_key(key), torch.no_grad():
            results.append(net.train()(x))
    return results


def test_without_compensation_all_layers_of_a_call_have_drifted_alike_and_every_age_is_met():
    model, x = nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(2))), torch.randn(5, 6)
    net = ann.convert(model, Crossbar.ideal(device=Fading(), train_age=3), x)
    strengths = sorted({round((y.norm() / model(x).norm()).sqrt().item(), 4) for y in in_training(net, x)})
    assert_close(torch.tensor(strengths), 4 ** -torch.linspace(1, 0, 32), rtol=0, atol=1e-3)
    with ann.noise_key(1):
        y = net(x)
        found, plain = (torch.autograd.grad(z.sum(), model[0].weight)[0] for z in (y, model(x)))
    assert_close(found, plain * y.norm() / model(x).norm())


def test_with_compensation_training_meets_the_saturation_of_a_new_and_of_an_old_chip():
    layer, x = nn.Linear(32, 1, bias=False), torch.ones(1, 32)
    nn.init.ones_(layer.weight)
    net = ann.convert(layer, Crossbar.ideal(device=Fading(), drift_compensation=True, out_bound=4, train_age=3), x)
    calibrate(net, [x])
    seen, new = [y.item() for y in in_training(net, x)], net.eval()(x).item()
    drift(net, 3)
    assert (min(seen), max(seen), new, net(x).item()) == pytest.approx((4, 16, 4, 16))


def test_the_noise_in_training_grows_as_that_of_a_real_year_on_pcm():
    layer, x = nn.Linear(256, 64, bias=False), torch.eye(256)
    layer.weight.data = (torch.randn(64, 256) / 2.5).clamp(-1, 1)
    net = ann.convert(layer, Crossbar.ideal(device=PCM(), drift_compensation=True, train_noise=0.05, train_age=YEAR), x)
    errors, real = [(y - layer(x)).std().item() for y in in_training(net, x, 100)], []
    for age in 0, YEAR:
        drift(net, age)
        real.append((net.eval()(x) - layer(x)).std().item())
    assert min(errors) == pytest.approx(0.05, rel=0.05)
    assert max(errors) / min(errors) == pytest.approx(real[1] / real[0], rel=0.1)


@pytest.mark.parametrize("device", [None, ReRAM(), PCM(drift=0), MeasuredDevice([0, 10], [0.1, 0.2])], ids=str)
def test_train_age_does_nothing_on_a_device_without_drift(device):
    model, x = nn.Linear(8, 4), torch.randn(5, 8)
    nets = [ann.convert(model, Crossbar(device=device, train_age=age), x) for age in (YEAR, None)]
    assert_close(*(in_training(net, x, 5) for net in nets), rtol=0, atol=0)


def test_the_age_follows_the_key_on_both_engines_under_checkpointing_and_at_open_sites(engine):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)), torch.randn(5, 8, requires_grad=True)
    net = ann.convert(model, Crossbar(), x)
    calibrate(net, [x])

    def gradient(call):
        torch.manual_seed(3)
        return torch.autograd.grad(call(x).square().sum(), x)

    expected = gradient(net)
    net.engine = engine
    assert_close(gradient(lambda x: checkpoint(net, x, use_reentrant=False)), expected)
    net.splice(ann.on_chip("", "weights"), ann.nn.GaussianNoise(0.0))
    assert_close(gradient(net), expected, rtol=1e-4, atol=1e-4)


def test_the_recipe_does_not_change_evaluation():
    model, x, results = nn.Linear(8, 4), torch.randn(5, 8), []
    for chip in Crossbar(), Crossbar(clip_sigma=2.5, train_age=None):
        drift(net := ann.convert(model, chip, x).eval(), 3600)
        with ann.noise_key(0):
            results.append(net(x))
    assert torch.equal(*results)


def test_a_chip_that_was_stored_without_train_age_keeps_its_recipe():
    released = Crossbar(clip_sigma=2.5, train_age=None)
    written = {key: value for key, value in released.to_dict().items() if key != "train_age"}
    stored = copy.copy(released)
    del vars(stored)["train_age"]
    assert Crossbar.from_dict(written) == pickle.loads(pickle.dumps(stored)) == released
    assert (
        Crossbar.from_dict({"adc_bits": 6}).train_age == YEAR and Crossbar.from_dict(Crossbar().to_dict()) == Crossbar()
    )


def with_outliers(weight):
    nn.init.normal_(weight, std=0.1).view(-1)[::97] *= 40


STARTS = {
    "sparse": lambda weight: weight.mul_(torch.rand_like(weight) < 0.1),
    "one-signed": lambda weight: weight.abs_().add_(1),
    "identity": nn.init.eye_,
    "heavy-tailed": with_outliers,
    "normal": nn.init.kaiming_normal_,
    "zero": nn.init.zeros_,
}


def started(start, kind=nn.Linear):
    layer = kind(64, 64, bias=False)
    with torch.no_grad():
        STARTS[start](layer.weight)
    return layer


def train(net, optimizer, loss, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(net).backward()
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("start", STARTS)
def test_auto_changes_no_weight_at_a_rate_of_zero(start, dtype):
    layer, x = started(start).to(dtype), torch.randn(8, 64, dtype=dtype)
    before, net = layer.weight.clone(), ann.convert(layer, Crossbar(), x)
    net.splice(ann.param("weight"), ann.nn.Clamp(-0.01, 0.01))  # what reaches the chip is not what is trained
    train(net, torch.optim.SGD(net.parameters(), lr=0), lambda net: net(x).float().square().mean(), 3)
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("start", STARTS)
def test_auto_lets_any_start_be_fine_tuned_as_plain_torch_would(start):
    twin = copy.deepcopy(layer := started(start))
    growth = 1.0 if start == "heavy-tailed" else 1.3  # the largest of a row grows only with the rest
    target, x = growth * layer.weight.detach().T, torch.eye(64)
    for model, runner in (layer, ann.convert(layer, AUTO, x)), (twin, twin):
        torch.manual_seed(1)
        loss = lambda net: (net(x) - target + 0.02 * torch.randn(64, 64)).square().sum()  # noqa: E731
        train(runner, torch.optim.SGD(model.parameters(), lr=0.02), loss, 150)
    assert (layer.weight - twin.weight).norm() < 0.05 * twin.weight.norm() + 0.05


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(30, 10), lambda: nn.ConvTranspose1d(30, 10, 3)], ids=["linear", "conv"]
)
def test_auto_keeps_a_step_from_pushing_weights_past_three_and_a_half_deviations(make, backend):
    layer = make()
    x = torch.randn(8, 30, *layer.weight.shape[2:])
    with use_backend(backend):
        net, pushed = ann.convert(layer, AUTO, x), layer.weight.detach().clone()
        net(x)
        pushed.view(-1)[::50] += 0.5
        layer.weight.data.copy_(pushed)
        ann.hardware.step(net)
    bound = 3.5 * (2 / torch.pi) ** 0.5 * pushed.square().sum() / pushed.abs().sum()
    assert_close(layer.weight.detach(), pushed.clamp(-bound, bound))
    assert bound < pushed.max()


def test_from_scratch_auto_gives_the_weights_as_much_of_the_tile_as_the_number_does():
    x, use = torch.randn(2048, 96), {}
    labels = (x[:, :2].sum(1) > 0).long()
    for sigmas in "auto", 3.5, None:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(96, 64), nn.Tanh(), nn.Linear(64, 2))
        net = ann.convert(model, Crossbar.ideal(clip_sigma=sigmas), x)
        with warnings.catch_warnings(action="ignore"):
            train(
                net,
                torch.optim.Adam(net.parameters(), 0.01),
                lambda net: nn.functional.cross_entropy(net(x), labels),
                100,
            )
        weight = model[0].weight.detach()
        use[sigmas] = (weight.abs().max() / weight.std()).item()
    assert use["auto"] == pytest.approx(use[3.5], abs=0.2) and use[None] > use[3.5] + 0.4


def test_auto_leaves_a_pruned_layer_as_it_is():
    layer, x = prune.l1_unstructured(nn.Linear(64, 64), "weight", 0.9), torch.randn(8, 64)
    net = ann.convert(layer, AUTO, x)
    train(net, torch.optim.SGD(net.parameters(), lr=0), lambda net: net(x).sum(), 2)
    assert_close(net.eval()(x), layer(x))


def test_a_computed_weight_that_was_trained_under_a_number_is_still_clipped_under_auto():
    layer, x = nn.utils.parametrizations.weight_norm(started("normal")), torch.eye(64)
    net = ann.convert(layer, Crossbar.ideal(clip_sigma=2.5), x)
    train(net, torch.optim.SGD(net.parameters(), lr=0), lambda net: net(x).sum(), 1)
    before = net.eval()(x)
    configure(net, clip_sigma="auto")
    assert torch.equal(net(x), before) and not torch.equal(before, layer(x))


@pytest.mark.parametrize("start", ["sparse", "one-signed", "identity", "heavy-tailed"])
def test_a_number_that_removes_much_of_a_layer_warns_once(start):
    model, x = nn.Sequential(started(start), started(start)), torch.randn(8, 64)
    net = ann.convert(model, Crossbar.ideal(clip_sigma=2.5), x)
    with pytest.warns(UserWarning, match=r'clip_sigma=2\.5 cuts .* shared with the source.*"auto"') as caught:
        train(net, torch.optim.SGD(net.parameters(), lr=0), lambda net: net(x).sum(), 3)
    assert len(caught) == 1


@pytest.mark.parametrize("size", [0, 0.01, 0.1, 0.5, 1])
def test_a_quieter_device_is_not_trained_with_far_more_noise(size):
    def spread(**settings):
        torch.manual_seed(0)
        model, x = nn.Linear(64, 64, bias=False), torch.eye(64)
        device = ann.hardware.PCM(programming_noise=size, flicker_noise=size)
        net = ann.convert(model, Crossbar.ideal(train_noise=0.05, device=device, **settings), x)
        with torch.no_grad():
            return torch.stack([net(x) - model(x) for _ in range(60)]).std()

    assert 1 < spread(train_age=3e7, drift_compensation=True) / spread() < 1.7


def test_a_device_that_holds_a_list_can_be_trained_for():
    @dataclasses.dataclass(frozen=True)
    class Tabled(ann.hardware.PCM):
        table: list = dataclasses.field(default_factory=list)

    outputs = []
    for device in Tabled(), ann.hardware.PCM():
        torch.manual_seed(0)
        outputs.append(ann.convert(nn.Linear(4, 4), Crossbar(device=device), torch.ones(2, 4))(torch.ones(2, 4)))
    assert torch.equal(*outputs)


def test_weights_that_are_loaded_between_a_call_and_a_step_are_not_cut():
    torch.manual_seed(0)
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    net, loaded = ann.convert(model, Crossbar(), x), {"weight": torch.randn(64, 64), "bias": torch.zeros(64)}
    loaded["weight"][:, 3] = 8
    net(x)
    model.load_state_dict(loaded)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0).step()
    assert torch.equal(model.weight, loaded["weight"])

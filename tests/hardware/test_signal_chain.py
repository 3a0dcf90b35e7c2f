import copy
import itertools
import math
import os
import subprocess
import sys
import tomllib

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import analognn as ann
from analognn.hardware import SignalChain, calibrate, configure
from analognn.kernels import noise_scope, use_backend

SIGNALS = ("input", "weight", "output")


@pytest.fixture(autouse=True)
def _reference():
    with use_backend("torch"):
        yield


def rounded(x, precision=16):
    x = x.clamp(-1, 1)
    return x + (x.sign() * (x.abs() * precision - 0.5).ceil() / precision - x).detach()


def rms(x):
    return x.detach().square().mean().sqrt()


def linear(hardware, inputs=8, outputs=4, bias=True):
    return ann.convert(nn.Sequential(nn.Linear(inputs, outputs, bias)), hardware, torch.randn(2, inputs))


def levels(net):
    state = net.state_dict()
    return [value.item() for key, value in state.items() if key.startswith("analog.") and key.endswith("running")]


def train(net, x):
    optimiser = torch.optim.SGD(net.parameters(), lr=0.0)
    net(x).sum().backward()
    optimiser.step()


@pytest.mark.parametrize(
    ("layer", "shape", "product"), [(nn.Linear(8, 4), (16, 8), F.linear), (nn.Conv2d(2, 3, 2), (4, 2, 5, 5), F.conv2d)]
)
def test_a_noiseless_layer_equals_the_formula_with_its_gradients(engine, layer, shape, product):
    layer, x = copy.deepcopy(layer), torch.randn(shape, requires_grad=True)
    layer.weight.data.normal_(0, 0.7)  # some weights clip, and must get a gradient all the same
    net = ann.convert(nn.Sequential(layer), SignalChain(leakage=0), x)
    net.engine = engine
    weight, bias = (rounded(p.detach()).requires_grad_() for p in layer.parameters())
    sums = product(rounded(x), weight, bias)
    expected = rounded(sums.detach()) + (sums - sums.detach()) * (sums.abs() <= 1)
    y, grad = net(x), torch.randn_like(expected)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(
        torch.autograd.grad(y, [x, *layer.parameters()], grad), torch.autograd.grad(expected, [x, weight, bias], grad)
    )


def test_an_ideal_chain_is_the_digital_layer():
    net, x = linear(SignalChain.ideal()), 5 * torch.randn(3, 8)
    assert torch.equal(net(x), net.source(x))


@pytest.mark.parametrize("noise", ["gaussian", "laplace", "uniform", "poisson"])
@pytest.mark.parametrize("signal", SIGNALS)
def test_each_signal_leaks_as_asked_with_each_noise(signal, noise):
    hardware = SignalChain(leakage=0.25, normalization=None, noise=None, **{f"{signal}_noise": noise})
    shape = (1, 40_000) if signal == "weight" else (40_000, 1)
    net = linear(hardware, 1, shape[1], bias=False).eval()
    nn.init.ones_(net.source[0].weight)
    assert (net(torch.ones(shape[0], 1)) != 1).float().mean().item() == pytest.approx(0.25, abs=0.01)


def test_the_bias_draws_its_own_noise():
    net = linear(SignalChain(input_noise=None, output_noise=None, rounding=None, normalization=None), 1, 20_000)
    for parameter in net.parameters():
        nn.init.zeros_(parameter)
    assert net(torch.ones(1, 1)).std().item() == pytest.approx(math.sqrt(2) * 0.046331, rel=0.02)


def test_every_choice_changes_the_result():
    norms = [f"{norm}{form}" for norm in ("l1", "l2") for form in ("", "_max", "_tensor")] + ["l1_tensor_max", None]
    choices = {
        "normalization": norms,
        "rounding": ["stochastic", None],
        "noise": ["laplace", "uniform", "poisson", None],
    }
    settings = [{}, {"precision": 32}, {"leakage": 0.25}, {"autorange": True}]
    settings += [
        {prefix + step: option}
        for prefix in ("", "input_", "weight_", "output_")
        for step, options in choices.items()
        for option in options
    ]
    product, results = ann.hardware.Product("layer", (32, 8)), []
    x, matrix = torch.randn(64, 8), torch.randn(32, 8)
    for setting in settings:
        with noise_scope(0):
            results.append(SignalChain(2**16).replace(**setting).build(product)(x, matrix, None, product))
    for (i, a), (j, b) in itertools.combinations(enumerate(results), 2):
        assert not torch.equal(a, b), (settings[i], settings[j])


def test_normalisation_is_chosen_for_each_signal():
    net = linear(SignalChain.ideal(input_normalization="l2", weight_normalization="l1_tensor_max"), bias=False)
    x, weight = torch.randn(5, 8), net.source[0].weight
    torch.testing.assert_close(net(x), F.normalize(x) @ weight.T / weight.abs().max())


def test_settings_come_from_toml_and_go_back():
    hardware = SignalChain.from_dict(tomllib.loads('precision = 4\nnoise = "laplace"\nweight_rounding = "off"'))
    assert hardware == SignalChain(4, noise="laplace", weight_rounding=None)
    assert SignalChain.from_dict(hardware.to_dict()) == hardware


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"leakage": 1.0}, "leakage=1.0.*at least 0 and below 1"),
        ({"leakage": -0.1}, "leakage=-0.1"),
        ({"precision": 0}, "precision=0.*at least 1"),
        ({"precision": None}, "needs precision.*leakage=0"),
        ({"input_noise": "pink"}, "'pink'.*'gaussian'"),
        ({"precision": 4, "leakage": 0.9, "noise": "poisson"}, "No Poisson rate"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises((ValueError, TypeError), match=words):
        SignalChain(**settings)


@pytest.mark.parametrize("autorange", [False, True])
def test_a_rule_sees_the_noisy_weights(engine, autorange):
    net = linear(
        SignalChain(autorange=autorange, input_noise=None, output_noise=None, output_rounding=None), bias=False
    )
    configure(net, output_normalization=None)
    net.engine, seen = engine, []
    net.set_backward("0", lambda grad, call: seen.append(call.params["weight"]))
    y = net(torch.eye(8, requires_grad=True))
    y.sum().backward()
    torch.testing.assert_close(seen[0], y.detach().T)
    assert not torch.allclose(seen[0], net.source[0].weight, atol=1e-3)


@pytest.mark.parametrize("training", [False, True])
def test_autorange_equals_the_formula_before_any_training(engine, training):
    layer, x = nn.Conv1d(4, 3, 2), (7 * torch.randn(16, 4, 5) ** 3).requires_grad_()
    layer.bias.data += 50
    net = ann.convert(nn.Sequential(layer), SignalChain(leakage=0, autorange=True), x).train(training)
    net.engine = engine
    x_level, w_level = 4 * rms(x), layer.weight.detach().abs().max()
    assert x_level < x.abs().max()
    weight = layer.weight + (rounded(layer.weight / w_level) * w_level - layer.weight).detach()
    sums = F.conv1d(rounded(x / x_level) * x_level, weight)
    expected = rounded(sums / (3 * rms(sums))) * 3 * rms(sums) + layer.bias[:, None]
    y, grad, wanted = net(x), torch.randn_like(expected), [x, *layer.parameters()]
    torch.testing.assert_close(y, expected)
    # A weight's gradient sums terms of up to 1,000, in an order that depends on the processor.
    grads, expected_grads = (torch.autograd.grad(one, wanted, grad) for one in (y, expected))
    torch.testing.assert_close(grads, expected_grads, rtol=1e-5, atol=1e-4)


def test_autorange_rescues_small_weights():
    errors = []
    for autorange in (False, True):
        net, x = linear(SignalChain(autorange=autorange), 512, 32).eval(), torch.rand(64, 512)
        errors.append(rms(net(x) - net.source(x)) / rms(net.source(x)))
    assert errors[1] < 0.25 < 1 < errors[0]


def test_gains_run_in_training_freeze_in_evaluation_and_are_saved():
    net, x = linear(SignalChain(leakage=0, autorange=True)), torch.rand(32, 8)
    x[0, 0] = 1
    assert levels(net) == [0, 0]
    train(net, x)
    train(net, 3 * x)
    assert levels(net)[0] == pytest.approx(0.9 * 1 + 0.1 * 3)
    trained = levels(net)
    for uninformative in (0 * x, x * math.nan, x[:0]):
        net(uninformative)
        assert levels(net)[0] == trained[0]
    trained = levels(net)
    y = net.eval()(torch.cat([x, 100 * x]))
    assert levels(net) == trained
    assert torch.equal(y[:32], net(x))
    fresh = linear(SignalChain(leakage=0, autorange=True)).eval()
    fresh.load_state_dict(net.state_dict())
    assert torch.equal(fresh(torch.cat([x, 100 * x])), y)
    fresh.load_state_dict(net.source.state_dict())
    assert levels(fresh) == [0, 0]


def test_in_training_a_gain_lags_its_batch_by_a_quarter_at_most():
    net, x = linear(SignalChain.ideal(autorange=True, input_normalization="clamp")), torch.ones(4, 8)
    calibrate(net, [3 * x])
    torch.testing.assert_close(net(3.7 * x), net.source(3 * x))
    torch.testing.assert_close(net(10 * x), net.source(8 * x))


def test_calibration_sets_gains_after_autorange_is_turned_on():
    net, x = linear(SignalChain(leakage=0)), torch.ones(4, 8)
    configure(net, autorange=True)
    calibrate(net, [2 * x, 0 * x, 4 * x])
    assert levels(net)[0] == 3
    assert torch.equal(net.eval()(9 * x), net(3 * x))
    before = levels(net)
    with pytest.raises(RuntimeError):
        calibrate(net, [x, torch.ones(4, 9)])
    assert levels(net) == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_neither_gains_nor_gradients(reentrant):
    plain, x = linear(SignalChain(autorange=True), 8, 8), torch.randn(16, 8, requires_grad=True)
    train(plain, x)
    saving = copy.deepcopy(plain)
    for net, run in ((plain, plain), (saving, lambda x: checkpoint(saving, x, use_reentrant=reentrant))):
        net.zero_grad()
        torch.manual_seed(1)
        run(3 * run(2 * x)).square().sum().backward()
    assert levels(saving) == levels(plain)
    torch.testing.assert_close(saving.source[0].weight.grad, plain.source[0].weight.grad)


@pytest.mark.parametrize("autorange", [False, True])
def test_the_fused_chain_equals_the_reference(autorange):
    net, x = linear(SignalChain(autorange=autorange)).eval(), torch.randn(32, 8, requires_grad=True)
    results = []
    for backend in ("torch", "numba"):
        with use_backend(backend), ann.noise_key(3):
            y = net(x)
            results.append((y, *torch.autograd.grad(y.square().sum(), [x, *net.parameters()])))
    torch.testing.assert_close(*results)


def test_autorange_runs_in_half_precision():
    net, x = linear(SignalChain(autorange=True)), torch.randn(32, 8)
    with torch.autocast("cpu"):
        assert net(x).dtype == torch.bfloat16
    net.bfloat16()
    train(net, x.bfloat16())
    assert rms((net.eval()(x.bfloat16()) - net.source(x.bfloat16())).float()) < 0.25


def _train_one_rank(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    net = linear(SignalChain(autorange=True))
    ddp = nn.parallel.DistributedDataParallel(net)
    for _ in range(2):
        train(ddp, torch.full((4, 8), 1.0 + 2 * rank))
    torch.save(net.state_dict(), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_gains_are_the_mean_over_ddp_ranks(tmp_path):
    script = (
        "import pathlib, runpy, sys; "
        "runpy.run_path(sys.argv[1])['_train_one_rank'](int(sys.argv[2]), pathlib.Path(sys.argv[3]))"
    )
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "ANALOGNN_BACKEND": "torch",
    }
    ranks = [
        subprocess.Popen([sys.executable, "-c", script, __file__, str(rank), tmp_path], env=environment)
        for rank in (0, 1)
    ]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [value.item() for key, value in first.items() if "input_gain" in key] == pytest.approx([2, 2])

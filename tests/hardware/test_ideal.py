"""`ideal(setting=...)` turns on whatever that setting needs in order to act."""

import dataclasses

import pytest
import torch
from torch import nn

import analognn as ann
from analognn.hardware import PCM, SARADC, Crossbar, MZIMesh, ReRAM, RingBank, SignalChain, Wires, calibrate, drift
from analognn.kernels import use_backend

STEPS = {"normalization": ("l1", "l2"), "rounding": ("stochastic", "nearest"), "noise": ("poisson", "laplace")}
DETECTOR = {
    "dac_bits": (4, 6),
    "adc_bits": (4, 6),
    "power": (1e-5, 1e-4),
    "bandwidth": (1e9, 1e11),
    "load": (5.0, 50.0),
    "temperature": (0.0, 300.0),
    "responsivity": (0.1, 1.0),
    "dark_current": (1e-2, 1e-1),
}
# Two values of each setting, which must give different results.
VALUES = {
    SignalChain: {"precision": (4, 8), "leakage": (0.1, 0.5), "autorange": (True, False)}
    | {prefix + step: pair for prefix in ("", "input_", "weight_", "output_") for step, pair in STEPS.items()},
    Crossbar: dict.fromkeys(("dac_bits", "adc_bits"), (4, 6))
    | dict.fromkeys(("out_bound", "out_noise", "read_noise", "train_noise", "clip_sigma"), (0.1, 0.5))
    | dict.fromkeys(("stuck_off", "stuck_on"), (0.1, 0.5))
    | dict.fromkeys(("drift_compensation", "learn_range"), (True, False))
    | {"ir_drop": (1e3, 1e4), "device": (PCM(), ReRAM()), "train_age": (1e3, 1e7)}
    | {"input_range": ("per_vector", "static")}
    | {"wires": (Wires(99, 99), Wires(999, 999)), "weight_bits": (3, 5), "adc": (SARADC(), SARADC(0.2))},
    MZIMesh: dict.fromkeys(("heater_error", "crosstalk", "phase_noise", "splitter_error"), (0.01, 0.1))
    | {"phase_bits": (4, 6), "phase_lock": (False, True), "correction": (True, False), "loss_db": (0.1, 0.5)}
    | DETECTOR,
    RingBank: dict.fromkeys(("detuning_error", "detuning_noise"), (0.01, 0.1))
    | {"detuning_bits": (4, 6), "full_scale": (1.0, 2.0)}
    | DETECTOR,
}
GEOMETRY = {
    SignalChain: {},
    # These only change what other errors do. tests/hardware/circuit shows that each acts.
    Crossbar: {"rows": 3, "cols": 3, "mapping": "offset", "on_off_ratio": 5, "slices": 1}
    | {"pass_bits": None, "accumulate": "analog", "bound_management": False},
    MZIMesh: {"size": 4, "train_blocks": 1},
    RingBank: {"size": 4, "self_coupling": 0.9, "round_trip": 0.98, "max_detuning": 0.5},
}


def behaviour(chip):
    """The outputs of a training step, and those of the aged chip afterwards."""
    torch.manual_seed(0)
    net, x = nn.Linear(8, 6), torch.randn(64, 8)
    with ann.noise_key(0), use_backend("torch"):
        if chip is not None:
            calibrate(net := ann.convert(net, chip, x), [x])
        (y := net(x)).square().mean().backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
        if getattr(chip, "device", None) is not None:
            drift(net, 86_400)
        return torch.cat([y, net.eval()(x)]).detach()


def differ(a, b):
    return not torch.allclose(a, b, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", VALUES)
def test_every_setting_is_covered(kind):
    assert {field.name for field in dataclasses.fields(kind)} == {*VALUES[kind], *GEOMETRY[kind]}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, values in VALUES.items() for name in values])
def test_a_setting_acts_when_it_is_the_only_one_given(kind, name):
    first, second = (kind.ideal(**{name: value}) for value in VALUES[kind][name])
    assert differ(result := behaviour(first), behaviour(None)) and differ(result, behaviour(second))
    assert differ(result, behaviour(first.replace(**{name: getattr(second, name)})))


@pytest.mark.parametrize("kind", VALUES)
def test_the_geometry_leaves_a_chip_exact(kind):
    assert not differ(behaviour(kind.ideal(**GEOMETRY[kind])), behaviour(None))


@pytest.mark.parametrize(
    ("given", "brought"),
    [
        ({"noise": "poisson"}, {"leakage": 0.5, "precision": 16}),
        ({"noise": "poisson", "precision": 4}, {"leakage": 0.5}),
        ({"input_noise": "uniform"}, {"leakage": 0.5, "precision": 16, "noise": None}),
        ({"input_noise": "uniform", "leakage": 0.1}, {"precision": 16}),
        ({"weight_rounding": "nearest"}, {"precision": 16, "rounding": None}),
        ({"autorange": True}, {"normalization": "clamp"}),
        ({"autorange": True, "leakage": 0.1}, {"precision": 16}),
        ({"noise": None, "input_rounding": "same", "autorange": False}, {}),
        ({"noise": "poisson", "leakage": 0}, {}),
    ],
)
def test_no_more_is_turned_on_than_is_needed(given, brought):
    assert SignalChain.ideal(**given) == SignalChain(precision=None, leakage=0, normalization=None).replace(
        **given, **brought
    )

"""Devices and updates, against closed forms and against values that aihwkit 1.1.0's simulator also gives."""

import math
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import analognn as ann
from analognn.hardware import (
    AGAD,
    ConstantStep,
    MixedPrecision,
    PulsedCrossbar,
    PulsedDevice,
    PulsedSGD,
    SoftBounds,
    TikiTaka,
    TTv2,
    count_pulses,
)
from analognn.hardware.pulsed.pulsing import reference, trains
from tests.hardware.pulsed.rig import Rig, same_state

exact = PulsedCrossbar.ideal
SIXTEENTHS = SoftBounds.ideal(step=1 / 16, bound=1.0)
WIDE = ConstantStep.ideal(step=2**-10, bound=64.0)  # whose sums are exact


def test_a_trains_slots_and_chances():
    slots, x_factor, grad_factor = trains.train_shape(1.0, 0.25, 0.01, 0.001, 31)
    assert (slots, 0.5 * x_factor, 0.2 * grad_factor) == pytest.approx((3, 0.456435, 0.730297), abs=1e-6)
    assert slots * 0.5 * x_factor * 0.2 * grad_factor == pytest.approx(1)
    assert trains.train_shape(0.0, 1.0, 0.01, 0.001, 31)[0] == 0


def test_the_mean_update_is_that_of_sgd_and_its_variance_that_of_coincidences():
    x, grad, lr, count = torch.tensor([[1.0, 0.5, -0.3, 0.0]]), torch.tensor([[0.25, -0.2, 0.05]]), 0.01, 3000
    chip = exact(device=ConstantStep.ideal(step=0.001), rows=4)  # each tile is one trial
    pulses = Rig(chip, torch.zeros(3, 4 * count), lr).step(x.repeat(1, count), grad).view(3, count, 4).transpose(0, 1)
    pulses, mean = pulses / 0.001, -lr * grad.T * x / 0.001
    chance = mean.abs() / 3
    variance = 3 * chance * (1 - chance)
    assert ((pulses.mean(0) - mean).abs() <= 4 * (variance / count).sqrt()).all()
    assert torch.allclose(pulses.var(0), variance, rtol=0.15)
    # Two devices on one output line share its train.
    shared = 3 * 0.730297 * (1 - 0.730297) * 0.912871 * 0.456435
    assert torch.cov(pulses[:, 1, :2].T)[0, 1].item() == pytest.approx(shared, rel=0.2)


def test_a_train_is_cut_short_at_its_longest():
    assert Rig(exact(device=WIDE), [[0.0]], lr=1).step([[1.0]], [[-1.0]]).item() == 31 * WIDE.step
    assert Rig(exact(device=WIDE, update=PulsedSGD(5)), [[0.0]], lr=1).step([[1.0]], [[1.0]]).item() == -5 * WIDE.step


def single_pulses(device, signs, weights=((0.0,),)):
    """One pulse to every device for each sign."""
    rig = Rig(exact(device=device, update=PulsedSGD(1)), weights, lr=1e3)
    outputs, rows = rig.weight.shape
    return rig.step(torch.ones(len(signs), rows), -torch.tensor(signs)[:, None].expand(-1, outputs))


def test_soft_bounds_approach_their_bound_geometrically():
    assert single_pulses(SoftBounds.ideal(step=0.002, bound=1.0), [1.0] * 500).item() == pytest.approx(
        0.632489, abs=2e-6
    )


SETTLED = (0.0012 * 0.9992 - 0.0008) / (1 - 0.9988 * 0.9992)  # after a down pulse: 0.1996, beside the balance of 0.2


def test_alternating_pulses_settle_at_the_balance_point_which_the_reference_makes_zero():
    device, signs = SoftBounds.ideal(step=0.0012, bound=1.0, asymmetry=1 / 3, reference=False), [1.0, -1.0] * 8000
    assert single_pulses(device, signs).item() == pytest.approx(SETTLED, abs=2e-5)
    assert single_pulses(device.replace(reference=True), signs).item() == pytest.approx(SETTLED - 0.2, abs=2e-5)
    mirrored = device.replace(asymmetry=-1 / 3)
    assert single_pulses(mirrored, [-sign for sign in signs]).item() == pytest.approx(-SETTLED, abs=2e-5)


ZEROS = torch.zeros(100, 200)


def test_the_spreads_from_device_to_device():
    up, down = (single_pulses(ConstantStep(pulse_noise=0.0), [sign], ZEROS) / 0.001 for sign in (1.0, -1.0))
    assert (up.mean().item(), up.std().item()) == pytest.approx((1, 0.3), rel=0.02)
    assert ((up + down) / 2).std().item() == pytest.approx(0.01, rel=0.03)
    coarse = ConstantStep.ideal(step=1.0, bound_spread=0.3)
    high, low = (single_pulses(coarse, [sign] * 2, ZEROS).flatten() for sign in (1.0, -1.0))
    assert [high.mean(), high.std(), low.mean(), low.std()] == pytest.approx([0.6, 0.18, -0.6, 0.18], rel=0.02)
    assert abs(torch.corrcoef(torch.stack([high, low]))[0, 1]) < 0.03
    wrong = SoftBounds.ideal(step=0.1, bound=1.0, reference_spread=0.05, reference_offset=0.2)
    settled = single_pulses(wrong, [1.0, -1.0] * 50, ZEROS)
    assert (settled.mean().item(), settled.std().item()) == pytest.approx((-0.2 - 0.1 / 1.9, 0.05), rel=0.03)


@pytest.mark.parametrize(("additive", "spread"), [(False, 0.15), (True, 0.3)])
def test_the_noise_of_a_pulse_shrinks_near_a_bound_unless_it_is_additive(additive, spread):
    device = SoftBounds.ideal(step=0.01, bound=1.0, pulse_noise=0.3, additive_noise=additive)
    steps = (single_pulses(device, [1.0], ZEROS + 0.5) - 0.5) / 0.01
    assert (steps.mean().item(), steps.std().item()) == pytest.approx((0.5, spread), rel=0.02)


def test_write_noise_does_not_add_up_and_pulse_noise_does():
    for settings_, expected in ({"write_noise": 2.0}, 2.0), ({"pulse_noise": 0.3}, 0.3 * 5):
        steps = single_pulses(ConstantStep.ideal(**settings_), [1.0] * 25, ZEROS) / 0.001
        assert (steps.mean().item(), steps.std().item()) == pytest.approx((25, expected), rel=0.02)


def test_the_reram_preset():
    quiet = SoftBounds.reram(step=1.0, pulse_noise=0.0, write_noise=0.0, step_spread=0.0)
    high, low = (single_pulses(quiet, [sign] * 20, ZEROS) for sign in (1.0, -1.0))
    assert [high.mean(), high.std(), low.mean(), low.std()] == pytest.approx([1.25, 0.3, -0.75, 0.3], rel=0.03)
    first = single_pulses(SoftBounds.reram(), [1.0], ZEROS)
    assert first.std().item() == pytest.approx(0.002 * math.hypot(56, 3.75), rel=0.02)


def test_stuck_devices_stay_within_a_tenth_whatever_is_written_or_pulsed():
    device = ConstantStep.ideal(step=0.01, stuck=0.1, write_noise=0.1)
    up, down = (single_pulses(device, [sign] * 3, ZEROS + 0.4) for sign in (1.0, -1.0))
    stuck = up[up == down]
    assert len(stuck) / up.numel() == pytest.approx(0.1, rel=0.1) and stuck.abs().max() <= 0.1
    assert stuck.std().item() == pytest.approx(0.1 / math.sqrt(3), rel=0.05)


@dataclass(frozen=True)
class Exponential(PulsedDevice):
    def response(self, position, up):
        return torch.exp(-2 * position) * torch.where(up, 1.0, 0.5)


@dataclass(frozen=True)
class Tabled(PulsedDevice):
    def response(self, position, up):  # an index cannot be compiled
        return torch.tensor([1.0, 0.5])[(position > 0.1).long()]


@pytest.mark.parametrize("kind", [Exponential, Tabled])
def test_a_users_device_is_one_formula(kind):
    device, weight = kind.ideal(step=0.05, bound=1.0, reference=False), torch.tensor(0.0)
    for sign in (signs := [1.0] * 6 + [-1.0] * 3):
        weight = weight + sign * 0.05 * device.response(sign * weight, torch.tensor(sign > 0))
    assert single_pulses(device, signs).item() == pytest.approx(weight.item(), abs=1e-6)


def test_a_users_device_is_read_against_its_own_balance_point():
    assert single_pulses(Exponential.ideal(step=0.002, bound=1.0), [1.0, -1.0] * 3000).abs() < 0.002
    unreferenced = Exponential.ideal(step=0.002, bound=1.0, reference=False)
    assert single_pulses(unreferenced, [1.0, -1.0] * 3000).item() == pytest.approx(math.log(2) / 4, abs=0.002)


def test_mixed_precision_sends_whole_steps_and_keeps_the_rest():
    rig = Rig(exact(device=SIXTEENTHS, update=MixedPrecision()), [[0.0]])
    for _ in range(10):
        rig.step([[1.0]], [[-0.07]])
    assert (rig.weight.item(), -rig["buffer"].item()) == pytest.approx((0.275804, -0.0375), abs=1e-6)
    assert count_pulses(rig.net) == [{"layer": "0", "weights": 1, "steps": 10, "pulses": 5, "fast_pulses": 0}]


BUFFERED = {"fast_lr": 1 / 8, "granularity": None, "auto_scale": False}


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(
    ("kind", "options", "grad", "offset", "expected"),
    [
        (TTv2, {}, -1, 0.0, (0.994276, 0, 0.895529)),
        (TTv2, {}, 1, -0.3, (-0.695993, 0, -0.824925)),
        (TTv2, {"chopping": 0.25, "regular_chopping": True}, -1, 0.0, (-0.251122, 0, 0.275804)),
        (TTv2, {"chopping": 0.25, "regular_chopping": True}, 1, -0.3, (0.549405, -0.824108, -0.275804)),
        (AGAD, {"chopping": 0.25, "tail": 2}, -1, 0.0, (-0.251122, 0, 0.475540)),
        (AGAD, {"chopping": 0.25, "tail": 2}, 1, -0.3, (0.549405, 0, -0.475540)),
    ],
)
def test_one_weight_after_40_samples(kind, options, grad, offset, expected, backend):
    update = kind(**BUFFERED, **options, fast_device=SIXTEENTHS.replace(reference_offset=offset))
    rig = Rig(exact(device=SIXTEENTHS, update=update), [[0.0]], lr=1.5 / 16)
    with ann.kernels.use_backend(backend):
        for batch in 1, 7, 32:
            rig.step(torch.ones(batch, 1), torch.full((batch, 1), grad))
    assert (rig["fast"].item(), rig["buffer"].item(), rig.weight.item()) == pytest.approx(expected, abs=2e-6)


def test_auto_scaling_sends_the_largest_entry_a_share_of_the_longest_train():
    rig = Rig(exact(device=WIDE, update=TTv2(fast_lr=0.5)), [[0.0]])
    rig.step(torch.full((2000, 1), 0.37), torch.full((2000, 1), 1e-5))
    assert count_pulses(rig.net)[0]["fast_pulses"] / 2000 == pytest.approx(15.5, abs=0.06)


def test_the_running_means_start_at_their_first_value_and_skip_zeros():
    rig = Rig(exact(update=TTv2()), [[0.0]])
    rig.step([[0.0], [2.0], [0.0], [4.0]], [[1.0], [0.0], [3.0], [1.0]])
    assert rig["peaks"].tolist() == pytest.approx([2 + 0.0025 * 2, 1.005 - 0.0025 * 0.005])


def test_granularity_makes_up_for_a_wide_layer_and_a_share_of_the_buffer_can_stay():
    device, x, grad = ConstantStep.ideal(step=1 / 16, bound=1.0), torch.ones(2, 8), -torch.ones(2, 1)
    update = TTv2(fast_lr=1 / 8, granularity=128, auto_scale=False, transfer_every=2)
    rig = Rig(exact(device=device, update=update), torch.zeros(1, 8))
    rig.step(x, grad)
    assert rig["buffer"].tolist() == [0.5 * 8 * 2 / (1 / 16 * 128) * 0.25, *[0] * 7]
    rig = Rig(exact(device=device, update=update.replace(granularity=16, kept=0.25)), torch.zeros(1, 8))
    assert rig.step(x, grad)[0].tolist() == [1 / 16, *[0] * 7] and rig["buffer"][0] == 0.25 * 2


def test_random_chopping_flips_as_often_as_it_says():
    rig = Rig(exact(update=TTv2(chopping=0.2)), torch.zeros(1, 4000))
    rig.step(torch.zeros(4000, 4000), torch.zeros(4000, 1))
    assert (rig["choppers"] < 0).float().mean().item() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(("every", "expected"), [(1, [1 + 4, 2, 3]), (2, [2, 4, 0]), ("batch", [4, 0, 0])])
def test_tiki_taka_reads_one_column_after_another(every, expected):
    update = TikiTaka(fast_lr=WIDE.step, transfer_lr=2, transfer_every=every, gamma=0.5)
    rig = Rig(exact(device=WIDE, update=update), torch.zeros(1, 3))
    shown = rig.step(torch.ones(4, 3), -torch.ones(4, 1))
    assert (rig["fast"] / WIDE.step).tolist() == [4, 4, 4] and (rig["weights"] / WIDE.step).tolist() == expected
    assert torch.equal(shown[0], rig["weights"] + 0.5 * rig["fast"])


def test_the_fast_array_is_read_through_the_forward_noise_and_adc():
    update, silence = TTv2(granularity=None, transfer_lr=WIDE.step), (torch.zeros(1, 1), torch.zeros(1, 5000))
    rig = Rig(PulsedCrossbar(WIDE, update, backward_out_noise=1.0), torch.zeros(5000, 1), lr=1)
    rig.step(*silence)
    levels = rig["buffer"] / (12 / 255)
    assert torch.allclose(levels, levels.round(), atol=1e-4)
    assert rig["buffer"].std().item() == pytest.approx(math.hypot(0.06, 12 / 255 / 12**0.5), rel=0.04)


def test_setting_a_weight_writes_it_within_its_bounds_and_clears_what_is_hidden_behind_it():
    rig = Rig(exact(device=SIXTEENTHS, update=TTv2(**BUFFERED)), torch.zeros(1, 4), lr=1e-3)
    rig.step(torch.ones(4, 4), -torch.ones(4, 1))
    rig.weight.data[0, :2] = torch.tensor([0.123, 7.0])
    assert rig.net(torch.eye(4)).flatten().tolist() == pytest.approx([0.123, 1, 0, 0])
    assert rig.step(torch.zeros(1, 4), torch.zeros(1, 1))[0].tolist() == pytest.approx([0.123, 1, 0, 0])
    assert [(rig[name] != 0).tolist() for name in ("fast", "buffer")] == [[False, False, True, True]] * 2


DEVICES = [SoftBounds(0.05, 1.0), SoftBounds.reram(step=0.05, write_noise=2.0, stuck=0.1, reference_spread=0.1)]
UPDATES = [
    PulsedSGD(4),
    MixedPrecision(),
    TikiTaka(0.3, max_pulses=4),
    TikiTaka(0.3, 2, 0.5, transfer_every="batch", max_pulses=4),
    TTv2(0.5, granularity=20, transfer_every=3, max_pulses=4, kept=0.1),
    TTv2(0.5, granularity=20, chopping=0.3, max_pulses=4),
    AGAD(0.5, granularity=20, chopping=0.5, tail=1, max_pulses=4, fast_device=DEVICES[0]),
]


def trained(chip, build, shape, backend, steps=2):
    torch.manual_seed(0)
    net = ann.convert(nn.Sequential(build()), chip, torch.zeros(shape))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        y = net(torch.randn(shape).relu())
        y.backward(0.2 * torch.randn_like(y))
        with ann.kernels.use_backend(backend):
            optimizer.step()
    return net


@pytest.mark.parametrize("update", UPDATES, ids=lambda update: type(update).__name__)
@settings(max_examples=4)
@given(st.sampled_from(DEVICES), st.integers(1, 2), st.integers(1, 5), st.sampled_from([None, 2]), st.integers(1, 3))
def test_the_loop_equals_the_reference(update, device, groups, outputs, cols, channels):
    chip = PulsedCrossbar(device, update, rows=4, cols=cols)
    arguments = lambda: nn.Conv1d(groups * channels, groups * outputs, 2, groups=groups), (2, groups * channels, 6)
    assert same_state(trained(chip, *arguments, "numba"), trained(chip, *arguments, "torch"))


@pytest.mark.parametrize("update", [UPDATES[at] for at in (0, 1, 2, 5)], ids=lambda update: type(update).__name__)
@pytest.mark.parametrize("shape", [(1100, 3), (3, 1100)])
def test_the_loop_equals_the_reference_beyond_its_queue(update, shape, monkeypatch):
    arguments = PulsedCrossbar(DEVICES[1], update), lambda: nn.Linear(*shape), (6, shape[0])
    monkeypatch.setattr(reference, "_MOST_PAIRS", 30_000)
    expected = trained(*arguments, "torch", steps=1)
    monkeypatch.setattr(reference, "_send_one_each", None)
    assert same_state(trained(*arguments, "numba", steps=1), expected) and count_pulses(expected)[0]["pulses"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("update", UPDATES, ids=lambda update: type(update).__name__)
def test_a_gpu_sends_the_same_pulses(update):
    x, grad, found = torch.randn(20, 6), 0.2 * torch.randn(20, 30), []
    for device in "cpu", "cuda":
        rig = Rig(PulsedCrossbar(DEVICES[1], update), torch.zeros(30, 6))
        rig.net.to(device)
        with ann.noise_key(1):
            found.append(rig.step(x.to(device), grad.to(device)).cpu())
    assert torch.isclose(*found, atol=1e-5).float().mean() > 0.98


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: SoftBounds(1.0, 0.02), "swapped"),
        (lambda: PulsedDevice(), "has no response"),
        (lambda: PulsedCrossbar(ann.hardware.PCM()), "instance of PulsedDevice"),
        (lambda: PulsedCrossbar(update=TTv2), "instance of PulsedUpdate"),
        (lambda: TTv2(regular_chopping=True), "needs chopping"),
        (lambda: TikiTaka(transfer_every=0), "at least 1"),
        (lambda: PulsedCrossbar(backward_out_bound=None), "backward_adc_bits=None"),
    ],
)
def test_bad_settings_are_refused(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


def test_a_description_goes_through_plain_values_and_a_partial_table_keeps_the_default_device():
    chip = PulsedCrossbar(DEVICES[1], UPDATES[-1], backward_adc_bits=None)
    assert PulsedCrossbar.from_dict(chip.to_dict()) == chip
    assert PulsedCrossbar.from_dict({"device": {"stuck": 0.1}}).device == PulsedCrossbar().device.replace(stuck=0.1)

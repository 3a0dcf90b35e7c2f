"""Fitting a device to a table that a known law has made."""

import numpy as np
import pytest
import torch

from analognn.hardware import MeasuredPulses, MixedPrecision, PulsedCrossbar, PulsedSGD
from tests.hardware.pulsed.rig import Rig


def cycles(up=0.02, down=0.05, length=150, runs=4, pulse_noise=0.0, read_noise=0.0, seed=0):
    """Soft bounds at 10 and 50 µS, from the lower one."""
    rng, values = np.random.default_rng(seed), [10.0]
    for run in range(runs):
        for _ in range(length):
            change = down * (10 - values[-1]) if run % 2 else up * (50 - values[-1])
            values.append(values[-1] + change + pulse_noise * rng.normal())
    return np.arange(len(values)), np.array(values) + read_noise * rng.normal(size=len(values))


def test_the_fitted_device_repeats_the_table_under_the_chips_own_pulses():
    pulses, conductances = cycles(runs=2)
    device = MeasuredPulses.fit(pulses, conductances, reference=False)
    rig = Rig(PulsedCrossbar.ideal(device=device, update=PulsedSGD(1)), [[-1.0]], lr=1e3)
    weights = [rig.step(torch.ones(30, 1), torch.full((30, 1), sign)).item() for sign in [-1.0] * 5 + [1.0] * 5]
    expected = 2 * (conductances[30::30] - 10) / (conductances.max() - 10) - 1
    assert weights == pytest.approx(expected, abs=2e-3) and device.turns == (150,)
    measured, fitted = device.plot().axes[0].lines
    assert np.array_equal(measured.get_ydata(), conductances) and np.allclose(
        fitted.get_ydata(), conductances, atol=0.02
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("pulse_noise", "read_noise"), [(0.2, 0.0), (0.0, 0.5), (0.4, 0.4)])
def test_the_two_noises_are_told_apart(pulse_noise, read_noise, seed):
    device = MeasuredPulses.fit(*cycles(runs=12, pulse_noise=pulse_noise, read_noise=read_noise, seed=seed))
    up, down = 0.02 * 21, 0.05 * 19  # in µS, at the middle
    assert device.step == pytest.approx(down / 19, rel=0.25) and device.asymmetry == pytest.approx(
        up / down - 1, abs=0.12
    )
    assert device.write_noise * down == pytest.approx(read_noise, rel=0.3, abs=0.06)
    assert device.pulse_noise * np.hypot(up, down) / 2**0.5 == pytest.approx(pulse_noise, rel=0.3)
    assert np.abs(np.array(device.turns) - np.arange(150, 1800, 150)).max() <= 5


def test_a_linear_device_that_starts_downwards_in_siemens_and_is_read_every_fifth_pulse():
    pulses = np.arange(0, 401, 5)
    device = MeasuredPulses.fit(pulses + 1000, 1e-6 * (5 + np.abs(pulses - 200) / 10), bound=0.6)
    assert (device.step, device.asymmetry, device.up_saturation) == pytest.approx((0.006, 0, 0), abs=1e-4)
    assert device.turns == (1200,) and device.pulse_noise < 1e-3


def test_a_file_reads_like_its_numbers_and_the_device_is_saved_whole(tmp_path):
    pulses, conductances = cycles(length=20)
    rows = (f"{n};{g!r}".replace(".", ",") for n, g in zip(pulses, conductances.tolist(), strict=True))
    (path := tmp_path / "pulses.csv").write_text("Pulse;G (µS)\r\n" + "\r\n".join(rows), "utf-8-sig")
    device = MeasuredPulses.from_csv(path, step_spread=0.2)
    assert device == MeasuredPulses.fit(pulses, conductances).replace(step_spread=0.2)
    chip = PulsedCrossbar(device, MixedPrecision())
    assert PulsedCrossbar.from_dict(chip.to_dict()) == chip
    path.write_text("\n".join(f"{g},{n}" for n, g in zip(pulses, conductances, strict=True)))
    with pytest.raises(ValueError, match=r"pulses\.csv: .*columns swapped"):
        MeasuredPulses.from_csv(path)


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        (cycles(runs=1), {}, "only one way"),
        ((range(9), [1.0] * 9), {}, "only one way"),
        (cycles(), {"turns": [150, 900]}, "fewer than 4 points"),
        (([0, 1, 2, 3, 0, 1, 2, 3], [1, 2, 3, 4, 4, 3, 2, 1]), {}, "Pulse 0 follows 3"),
        ((range(9), [1.0] * 8), {}, "9 pulse numbers and 8"),
    ],
)
def test_a_table_that_cannot_be_fitted_is_refused(table, options, words):
    with pytest.raises(ValueError, match=words):
        MeasuredPulses.fit(*table, **options)


def test_a_poor_fit_is_warned_of():
    with pytest.warns(UserWarning, match="misses the table by"):
        MeasuredPulses.fit(range(201), [*[10.0] * 50, *[50.0] * 100, *[10.0] * 51], turns=[100])


@pytest.mark.parametrize(("length", "noise"), [(60, 0.0), (100, 0.2)])
def test_a_constant_step_that_stops_at_its_rails_is_not_taken_for_soft_bounds(length, noise):
    run = np.minimum(np.arange(1, length + 1), 40.0)
    values = np.concatenate([[0], run, 40 - run, run, 40 - run]) + noise * np.random.default_rng(0).normal(
        size=4 * length + 1
    )
    device = MeasuredPulses.fit(range(len(values)), 10 + values)
    assert device.step == pytest.approx(0.05, rel=0.03) and device.pulse_noise < 0.15
    assert [device.up_saturation, device.down_saturation, device.asymmetry] == pytest.approx([0, 0, 0], abs=0.06)


@pytest.mark.parametrize("value", [0.0, 90.0])
def test_a_stray_reading_is_left_out_with_a_warning(value):
    pulses, conductances = cycles()
    clean, conductances[100] = MeasuredPulses.fit(pulses, conductances), value
    with pytest.warns(UserWarning, match="left out 1 reading.*pulse 100"):
        device = MeasuredPulses.fit(pulses, conductances)
    assert device.turns == clean.turns and (device.step, device.asymmetry) == pytest.approx(
        (clean.step, clean.asymmetry), 1e-3
    )

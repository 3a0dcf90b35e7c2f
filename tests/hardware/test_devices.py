"""Each spread is read off exactly, by setting one draw to 1 and the others to 0."""

import numpy as np
import pytest
import torch

from analognn.hardware import PCM, MeasuredDevice, ReRAM

HOUR, DAY, YEAR = 3600, 86_400, 365 * 86_400


def read(device, target, age=0, drawn="none", size=1.0):
    target = torch.tensor(target, dtype=torch.float64)
    return device.conductance(target, age, lambda name: torch.full_like(target, size * name.startswith(drawn))).numpy()


@pytest.mark.parametrize(
    ("level", "spread", "mean", "std", "flicker"),
    [
        (0, 0.26348, 0.1, 0.045, 0.2),
        (0.1, 0.44825, 0.06009, 0.02288, 0.03931),
        (0.25, 0.68141, 0.049, 0.01143, 0.02167),
        (0.5, 0.95271, 0.049, 0.008, 0.01381),
        (1, 1.05538, 0.049, 0.008, 0.0088),
    ],
)
def test_pcm_has_the_published_constants(level, spread, mean, std, flicker):
    target = 25 * level or 1e-9  # a conductance of exactly 0 shows no ratio

    def exponent(drawn):
        return -np.log(read(PCM(), target, HOUR, drawn) / target) / np.log(3620 / 20)

    assert read(PCM(), target, 0, "programming") - target == pytest.approx(spread, abs=1e-5)
    assert exponent("none") == pytest.approx(mean, abs=1e-5)
    assert exponent("drift") - exponent("none") == pytest.approx(std, abs=1e-5)
    assert (read(PCM(), target, 0, "flicker") / target - 1) / 4.18382 == pytest.approx(flicker, abs=1e-5)


@pytest.mark.parametrize(
    ("age", "kept", "accumulated"),
    [(0, 1, 4.18382), (HOUR, 0.77513, 4.76475), (DAY, 0.66352, 5.08681), (YEAR, 0.49695, 5.63696)],
)
def test_pcm_drifts_and_flickers_with_time(age, kept, accumulated):
    held = read(PCM(), 25.0, age)
    assert held / 25 == pytest.approx(kept, abs=1e-5)
    assert (read(PCM(), 25.0, age, "flicker") / held - 1) / 0.0088 == pytest.approx(accumulated, abs=1e-5)


def test_each_pcm_setting_scales_its_effect():
    assert read(PCM(programming_noise=2), 25.0, 0, "programming") - 25 == pytest.approx(2 * 1.05538)
    assert read(PCM(drift=2), 25.0, YEAR) / 25 == pytest.approx(0.49695**2, abs=1e-5)
    assert read(PCM(flicker_noise=2), 25.0, 0, "flicker") / 25 - 1 == pytest.approx(2 * 0.0088 * 4.18382, abs=1e-6)
    assert read(PCM.ideal(), 10.0, YEAR, "") == 10


@pytest.mark.parametrize(
    ("age", "spreads"),
    [(1, (2.2583, 2.0229, 1.103)), (DAY, (3.7208, 3.9090, 2.651)), (2 * DAY, (3.6638, 3.9291, 2.677))],
)
def test_reram_has_the_published_spread_and_no_mean_drift(age, spreads):
    targets = [10.0, 20.0, 40.0]
    assert read(ReRAM(), targets, age).tolist() == targets
    assert read(ReRAM(), targets, age, "spread") - targets == pytest.approx(spreads, abs=1e-4)
    assert (read(ReRAM(0.5), targets, age, "spread") - targets) * 2 == pytest.approx(spreads, abs=1e-4)


@pytest.mark.parametrize("device", [PCM(), ReRAM(), MeasuredDevice([0, 9], [1, 1])], ids=repr)
def test_a_conductance_is_never_negative(device):
    assert read(device, [0.0, 0.1], 1, "", size=-5).tolist() == [0, 0]


def test_a_measured_table_is_interpolated():
    levels, spread = np.array([2.0, 10, 50]), np.array([0.1, 0.5, 0.3])
    targets = np.linspace(2, 50, 25)
    errors = read(MeasuredDevice(levels, spread), targets, 0, "programming") - targets
    assert errors == pytest.approx(np.interp(targets, levels, spread))


@pytest.mark.parametrize(
    ("levels", "spread", "message"),
    [
        ([1], [1], "at least two"),
        ([1, 2], [1], "2 levels and 1 spreads"),
        ([2, 1], [1, 1], "Sort the table"),
        ([1, 2], [1, -1], r"spread\[1\] is -1"),
        ([1, float("nan")], [1, 1], r"levels\[1\] is nan"),
    ],
)
def test_a_bad_table_is_refused(levels, spread, message):
    with pytest.raises(ValueError, match=message):
        MeasuredDevice(levels, spread)


@pytest.mark.parametrize(
    "content",
    [
        b"2,0.1\n10,0.5\n50,0.3\n",
        "Wafer 3\r\nG (µS);σ (µS)\r\n50;0,3\r\n2;0,1\r\n10;0,5\r\n".encode("utf-16"),
        "level (µS)\tspread (µS)\n10\t0.5\n50\t0.3\n2\t0.1\n10\t0.5\n".encode("cp1252"),
    ],
)
def test_a_table_loads_from_a_file_in_any_row_order(tmp_path, content):
    (tmp_path / "device.csv").write_bytes(content)
    assert MeasuredDevice.from_csv(tmp_path / "device.csv") == MeasuredDevice([2, 10, 50], [0.1, 0.5, 0.3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2,0.1\n10,0.5\n2,0.2\n", "device.csv: line 3 .*another spread for the level of line 1"),
        ("2,0.1,7\n10,0.5,7\n", "device.csv: line 1 .*two columns, level and then spread"),
        ("spread,level\n0.1,2\n0.5,10\n", "device.csv: .*columns swapped"),
        ("2,0.1\n", "device.csv: line 1 .*at least 2"),
        ("2,0.1\n10,-0.5\n", r"spread\[1\] is -0.5"),
    ],
)
def test_a_bad_file_is_refused_in_the_words_of_a_device(tmp_path, text, message):
    (tmp_path / "device.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        MeasuredDevice.from_csv(tmp_path / "device.csv")


def test_the_decimal_mark_of_a_file_can_be_given(tmp_path):
    (tmp_path / "device.csv").write_text("2;1\n10;1,250\n")
    with pytest.raises(ValueError, match="ambiguous"):
        MeasuredDevice.from_csv(tmp_path / "device.csv")
    assert MeasuredDevice.from_csv(tmp_path / "device.csv", decimal=",").spread == (1, 1.25)

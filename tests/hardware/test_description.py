import dataclasses
import json
import tomllib

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from analognn.hardware import PCM, Crossbar, Description, MeasuredDevice, MZIMesh, ReRAM, RingBank

TABLE = MeasuredDevice([2, 10, 50], [0.1, 0.5, 0.3])


def test_a_photonic_core_takes_its_own_settings_by_position_and_its_detector_s_by_name():
    assert MZIMesh(8, 6) == MZIMesh(size=8, phase_bits=6)
    assert RingBank(4, 0.9) == RingBank(size=4, self_coupling=0.9)


def test_the_defaults_are_the_standard_tile():
    assert dataclasses.astuple(Crossbar())[:12] == (512, None, 8, 8, 10, 0.04, 0.0175, 1, 0.05, "auto", (1, 1, 1), True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        Crossbar().rows = 3


@given(
    st.builds(
        Crossbar,
        rows=st.none() | st.integers(1, 4096),
        adc_bits=st.none() | st.integers(1, 24),
        out_noise=st.floats(0, 10),
        drift_compensation=st.booleans(),
        device=st.sampled_from([None, PCM(drift=2), ReRAM(), TABLE]),
    )
)
def test_a_description_survives_toml_and_json(chip):
    assert Description.from_dict(tomllib.loads(tomli_w.dumps(chip.to_dict()))) == chip
    assert Crossbar.from_dict(json.loads(json.dumps(chip.to_dict()))) == chip


def test_a_device_may_be_given_by_its_name_or_by_its_settings_alone():
    assert Crossbar.from_dict({"device": "reram"}) == Crossbar(device=ReRAM())
    assert Crossbar.from_dict({"device": {"drift": 2}}) == Crossbar(device=PCM(drift=2))
    assert Crossbar.from_dict({"device": None}) == Crossbar(device=None)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"adc_bit": 4}, ValueError, 'Did you mean "adc_bits"'),
        ({"device": {"drfit": 1}}, ValueError, 'Did you mean "drift"'),
        ({"device": "flash"}, ValueError, "no kind of Device.*PCM"),
        ({"device": {"kind": "Device"}}, ValueError, "base"),
        ({"device": {"kind": "MeasuredDevice"}}, TypeError, "levels"),
        ({"kind": "PCM"}, ValueError, "no kind of Crossbar"),
        ({"rows": 0}, ValueError, "rows must be at least 1, or None"),
        ({"rows": 2.5}, TypeError, "rows must be a whole number"),
        ({"dac_bits": True}, TypeError, "dac_bits=True"),
        ({"out_noise": float("nan")}, ValueError, "finite"),
        ({"out_noise": -1}, ValueError, "at least 0"),
        ({"out_noise": "off"}, TypeError, "a number"),
        ({"out_bound": "off"}, ValueError, "needs out_bound"),
        ({"device": 3}, TypeError, "Device"),
        ({"stuck_on": 0.6, "stuck_off": 0.6}, ValueError, "sum"),
    ],
)
def test_bad_settings_are_refused_by_name(values, error, message):
    with pytest.raises(error, match=message):
        Crossbar.from_dict(values)


def test_numpy_numbers_become_plain_ones():
    chip = Crossbar(rows=np.int64(64), out_noise=np.float32(0.5))
    assert (type(chip.rows), type(chip.out_noise)) == (int, float)


def test_ideal_brings_what_a_setting_needs_and_nothing_else():
    assert Crossbar.ideal(adc_bits=4) == Crossbar.ideal().replace(adc_bits=4, out_bound=10)
    assert Crossbar.ideal(adc_bits=4, out_bound=3).out_bound == 3
    assert Crossbar.ideal(drift_compensation=True).device == PCM()
    assert Crossbar.ideal(device=ReRAM()).drift_compensation is False
    with pytest.raises(ValueError, match="needs out_bound"):
        Crossbar.ideal(adc_bits=4, out_bound=None)
    with pytest.raises(ValueError, match='Did you mean "ir_drop"'):
        Crossbar.ideal(irdrop=1)

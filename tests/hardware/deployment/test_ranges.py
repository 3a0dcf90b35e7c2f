"""Per-vector ranges, the options and the warning of `calibrate`, and ranges that are set by hand."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.graph import converted_layers
from analognn.hardware import Crossbar, MZIMesh, SignalChain, calibrate, configure, read_ranges, write_ranges
from analognn.hardware.quantile import Quantile
from tests.graph.helpers import mlp

pytestmark = pytest.mark.filterwarnings("error:On its chip")


def linear(chip, rows=8):
    return ann.convert(nn.Sequential(nn.Linear(rows, 16, bias=False)), chip, torch.ones(2, rows)).eval()


def bound_of(net):
    return converted_layers(net)[0].module.hardware.out_bound


def test_each_vector_keeps_its_own_range_through_calibration_and_training():
    net, x = linear(Crossbar.ideal(dac_bits=4, input_range="per_vector")), torch.randn(6, 8)
    x *= torch.logspace(-3, 3, 6)[:, None]
    calibrate(net, [x])
    for _ in range(3):
        net.train()(x).sum().backward()
        torch.optim.SGD(net.parameters(), 1e-5).step()
    peak = x.abs().amax(1, keepdim=True)
    for training in True, False:
        assert_close(net.train(training)(x) / peak, net.source((7 * x / peak).round() / 7))
    assert read_ranges(net) == {"0": None} and "per vector" in net.summary()
    assert [name for name, one in net.named_parameters() if one.requires_grad] == ["0.weight"]
    configure(net, input_range="static")
    assert read_ranges(net)["0"] == pytest.approx(float(x.abs().max()), rel=0.01)


def test_chips_that_were_stored_without_the_setting_are_static():
    values = Crossbar(train_age=5).to_dict()
    del values["input_range"]
    assert Crossbar.from_dict(values) == Crossbar(train_age=5)
    del values["train_age"]
    assert Crossbar.from_dict(values) == Crossbar(train_age=None)


@given(st.sampled_from([0.1, 0.5, 0.9, 0.999, 0.99995, 1.0]), st.sampled_from([1, 50, 90_000]), st.integers(1, 3))
def test_a_streamed_quantile_is_numpy_s(share, size, parts):
    values, quantile = torch.randn(parts, size) ** 3, Quantile(share)
    for part in values:
        quantile.add(torch.cat([part, torch.tensor([math.nan, -math.inf])]))
    is_exact = (1 - share) * values.numel() < 2**16
    assert quantile.value(values.device) == pytest.approx(
        np.quantile(values.abs().double(), share), rel=1e-9 if is_exact else 0.004
    )


def test_the_quantile_is_the_share_of_inputs_within_the_range():
    net, x = linear(Crossbar()), torch.randn(4000, 8)
    calibrate(net, x.split(500), quantile=0.95)
    assert read_ranges(net)["0"] == pytest.approx(1.96, abs=0.03)


@pytest.mark.parametrize("input_range", ["static", "per_vector"])
def test_fitting_the_adc_rescues_a_layer_of_signs_and_is_saved(input_range):
    net, x = linear(Crossbar(input_range=input_range), 512), torch.randn(4000, 512).sign()
    net.source[0].weight.data.sign_()
    fresh = copy.deepcopy(net)

    def error(net):
        with torch.no_grad(), ann.noise_key(0):
            return (net(x) - net.source(x)).norm() / net.source(x).norm()

    with pytest.warns(UserWarning, match="far from the digital.*train for the chip"):
        calibrate(net, [x])
    assert error(net) > 0.65 and bound_of(net) == 10
    unfitted = copy.deepcopy(net.state_dict())
    calibrate(net, iter([x]), adc=True)
    assert error(net) < 0.17 and bound_of(net) == pytest.approx(4.06 * math.sqrt(512), rel=0.1)
    fresh.load_state_dict(net.state_dict())
    assert error(fresh) == error(net) and f"out_bound={bound_of(net)}" in fresh.summary()
    ann.hardware.evaluate_chips(net, lambda net: configure(net, out_bound=5) or 0, chips=1, progress=False)
    configure(net, out_noise=0.04)
    assert error(net) == error(fresh)
    fresh.load_state_dict(unfitted)
    configure(net, out_bound=10)
    assert bound_of(fresh) == 10 and net.state_dict().keys() == unfitted.keys() and error(net) == error(fresh)


def test_each_tile_of_a_convolution_counts_for_the_adc():
    model, x = nn.Sequential(nn.Conv1d(4, 3, 5)), torch.randn(9, 4, 12)
    net = ann.convert(model, Crossbar.ideal(rows=8, out_bound=1), x).eval()
    calibrate(net, [x], quantile=1, adc=True)
    sums = ann.explain(net, None, x).value(ann.on_chip("0", "sums")).values()
    assert len(sums) == 3 and bound_of(net) == pytest.approx(max(float(one.abs().max()) for one in sums))


@pytest.mark.parametrize(
    ("chip", "options", "kind", "words"),
    [
        (Crossbar(), {"quantile": 99.9}, ValueError, "0.999 for 99.9%"),
        (Crossbar(), {"quantile": math.nan}, ValueError, "above 0"),
        (Crossbar(), {"quantile": "max"}, TypeError, "'max'"),
        (Crossbar(), {"adc": 8}, TypeError, "True or False"),
        (Crossbar.ideal(dac_bits=4), {"adc": True}, ValueError, "no effect.*out_bound"),
        (SignalChain(autorange=True), {"quantile": 0.9}, ValueError, "no effect on this SignalChain"),
    ],
)
def test_an_option_that_cannot_act_is_refused(chip, options, kind, words):
    with pytest.raises(kind, match=words):
        calibrate(linear(chip), [torch.ones(2, 8)], **options)


def test_calibrate_names_the_worst_layer_and_adapt_and_leaves_no_mark():
    model, x, calls = mlp().eval(), torch.randn(64, 4), []
    calibrate(net := ann.convert(model, Crossbar(), x), [x])  # near enough, so no warning
    configure(net, only="fc2", out_noise=30)
    model.fc1.register_forward_hook(lambda *_: calls.append(1))
    generator = torch.get_rng_state()
    with pytest.warns(UserWarning, match=r'worst layer is "fc2".*ann\.hardware\.adapt') as caught:
        calibrate(net, iter([x]))
    assert caught[0].filename == __file__ and len(calls) == 1
    after = torch.get_rng_state()
    torch.set_rng_state(generator)
    net(x)
    assert torch.equal(after, torch.get_rng_state())  # as after the one call that calibration needs


def test_a_head_whose_outputs_all_move_together_is_named_as_the_worst():
    model, x = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 100), nn.LogSoftmax(1)), torch.randn(64, 16)
    model[1].weight.data += 5 * torch.randn(64)  # the softmax takes this off, but not the noise that comes with it
    configure(net := ann.convert(model, Crossbar(), x), only="0", out_noise=0.2)
    with pytest.warns(UserWarning, match='worst layer is "1"'):
        calibrate(net, [x])


@pytest.mark.parametrize("chip", [Crossbar.ideal(dac_bits=4), SignalChain.ideal(autorange=True)], ids=type)
def test_a_range_that_is_written_clips_there_and_is_saved(chip):
    net, x = linear(chip), 10 * torch.randn(5, 8).sign()
    assert read_ranges(net) == {"0": None} and "unset" in net.summary()
    write_ranges(net, {"0": torch.tensor(0.5)})
    assert_close(ann.explain(net, None, x).value(ann.on_chip("0", "inputs")), x.sign())
    (fresh := linear(chip)).load_state_dict(net.state_dict())
    assert read_ranges(fresh) == {"0": 0.5}
    if isinstance(chip, Crossbar):
        assert_close(net(x), net.source(x.clamp(-0.5, 0.5)))
        net.train()(x).sum().backward()
        torch.optim.SGD(net.parameters(), 0.0).step()
        assert read_ranges(net) == {"0": 0.5}  # no warm-up overwrites it


def test_a_refused_range_changes_none():
    net = ann.convert(ann.convert(mlp(), Crossbar(), x := torch.randn(2, 4), skip="fc3"), MZIMesh(), x, only="fc3")
    for wrong, words in ({"fc2": 0}, "positive"), ({"fc22": 1}, 'Did you mean "fc2"'), ({"fc3": 1}, "no fixed range"):
        with pytest.raises(ValueError, match=words):
            write_ranges(net, {"fc1": 2.0} | wrong)
    write_ranges(net, read_ranges(net))
    assert read_ranges(net) == dict.fromkeys(["fc1", "fc2", "fc3"]) and list(read_ranges(net, "fc2")) == ["fc2"]


def test_the_layers_of_two_networks_keep_apart():
    both = nn.ModuleDict({"a": linear(Crossbar()), "b": linear(Crossbar())})
    write_ranges(both, {"b.0": 2})
    assert read_ranges(both) == {"a.0": None, "b.0": 2}


def test_the_summary_has_each_layer_s_matrix_tiles_and_range():
    model, x = nn.Sequential(nn.Conv1d(100, 40, 7), nn.Linear(1, 20)), torch.ones(1, 100, 7)
    net = ann.convert(ann.convert(model, Crossbar(cols=16), x, only="0"), MZIMesh(), x, only="1")
    write_ranges(net, {"0": 2.5})
    first, second = (" ".join(line.split()) for line in net.summary().splitlines()[2:4])
    assert first == "0 Conv1d Crossbar 700 × 40 6 of 350 × 14 2.5" and second == "1 Linear MZIMesh 1 × 20 2 of 16 × 16"

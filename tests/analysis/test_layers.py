"""Layer diagnostics and sensitivity, against closed forms."""

import copy
import math
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import analognn as ann
from analognn.analysis import diagnose, sensitivity
from analognn.nn import Clamp, GaussianNoise
from tests.graph.helpers import Scale, Shift, loss_of, mlp
from tests.graph.zoo import ZOO


def test_ratios_bits_and_clipping_equal_their_closed_forms():
    x = 2 * torch.rand(200_000) - 1
    net = ann.record(nn.Sequential(nn.Identity(), nn.Identity(), nn.Identity()), x)
    net.splice(ann.after("0"), GaussianNoise(0.1 / math.sqrt(3)))
    net.splice(ann.before("1"), Scale(1.0))
    net.splice(ann.after("2"), Clamp(-0.5, 0.5))
    diagnosis = diagnose(net, None, x)
    noisy, clean, clipping = diagnosis.layers
    assert noisy.snr_db == noisy.own_snr_db == pytest.approx(20, abs=0.1) and noisy.clipped is None
    assert clean.snr_db == noisy.snr_db and clean.own_snr_db == math.inf
    assert clipping.clipped == pytest.approx(0.5, abs=0.01) and clipping.clipped_at == "after(2)[0] Clamp"
    assert clipping.own_snr_db == pytest.approx(10 * math.log10(8), abs=0.1) and diagnosis.weakest is clipping
    assert diagnosis.snr_db["before(2)"] == noisy.snr_db and "after(2)[0] Clamp" in repr(diagnosis)


def test_an_ideal_converter_has_its_bits_on_a_full_scale_sine():
    net = ann.record(nn.Sequential(nn.Identity()), x := torch.arange(50_000.0).sin())
    net.splice(ann.after("0"), ann.precision.Quantize(8))
    assert diagnose(net, None, x).layers[0].effective_bits == pytest.approx(8, abs=0.05)


def test_the_cosine_is_between_the_gradient_used_and_the_true_one():
    net = ann.record(model := mlp(), x := torch.randn(9, 4))
    net.set_backward("fc3", ann.nn.FeedbackAlignment())
    net.set_backward("act", lambda grad, call: 0 * grad)
    used, true = (torch.autograd.grad(loss_of(one(x)), model.fc2.parameters()) for one in (net, model))
    expected = torch.cosine_similarity(*(torch.cat([g.flatten() for g in grads]) for grads in (used, true)), 0)
    cosines = [row.gradient_cosine for row in diagnose(net, loss_of, x).layers]
    assert cosines == pytest.approx([0, expected.item(), 1], abs=1e-5) and expected < 0.9


@pytest.mark.parametrize("name", ["gpt2", "attention", "loose_products", "lstm", "parametrized", "custom_function"])
def test_every_layer_on_a_chip_has_a_row_and_dropout_counts_as_no_error(name):
    model, make = ZOO[name]()
    args, kwargs = make(3)
    net = ann.convert(model, ann.hardware.SignalChain.ideal(), args, kwargs)
    net.splice(ann.after(""), GaussianNoise(0.0))  # its key is one more draw than the digital model makes
    rows = diagnose(net, loss_of, args, kwargs).layers
    assert all(row.snr_db > 80 for row in rows)
    assert all(row.gradient_cosine is None or row.gradient_cosine > 0.999 for row in rows)
    ann.hardware.configure(net, precision=4)
    spoiled = {row.layer for row in diagnose(net, loss_of, args, kwargs).layers if row.own_snr_db < 60}
    ranked = sensitivity(net, lambda net: loss_of(net(*args, **kwargs)), progress=False)
    assert spoiled | {"(model)"} == {row.layer for row in ranked.layers}


def test_the_cost_of_each_layer_is_what_it_takes_from_the_metric():
    model = nn.Sequential(nn.Identity(), nn.Identity(), nn.Identity(), nn.Linear(1, 1))
    model[3].load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([0.25])})
    net = ann.convert(model, ann.hardware.SignalChain.ideal(precision=1), x := torch.zeros(1, 1))
    net.splice(ann.after("0"), Shift(-1.0))
    net.splice(ann.before("1"), Shift(-2.0), Shift(-2.0))
    net.replace("2", lambda module: Shift(-2.0))
    state = copy.deepcopy(net.state_dict())
    ranking = sensitivity(net, lambda net: net(x).sum(), progress=False)
    assert [(row.layer, row.cost) for row in ranking.layers] == [("1", 4), ("2", 2), ("0", 1), ("3", 0.25)]
    assert (ranking.digital, ranking.analog) == (0.25, -7) and net(x) == -7 and net.training and model[3].training
    torch.testing.assert_close(net.state_dict(), state)
    with pytest.raises(ValueError, match="original network"):
        sensitivity(net, lambda _: net(x).sum(), progress=False)
    with pytest.raises(ann.GraphError, match="no hardware"):
        sensitivity(ann.record(model, x), lambda net: 1.0)


@pytest.mark.parametrize("layer", ["fc1", "fc2"])
def test_the_example_finds_the_converter_whose_range_is_too_small(layer, tmp_path, capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/find_the_bad_layer.py"))["main"]
    main(["--layer", layer, "--epochs", "20", "--out", str(tmp_path / "report.html")])
    assert f'"{layer}" adds most error' in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count(f'<tr class="worst"><td>{layer}<') == page.count('class="worst"') == 2


def squared_error(model, x):
    return lambda net: -(net(x) - model(x)).square().mean()


def test_each_effect_costs_the_power_of_its_error():
    model, x = nn.Sequential(nn.Linear(4, 1, bias=False)), 2 * torch.rand(100_000, 4) - 1
    model[0].weight.data.fill_(1)
    chip = ann.hardware.Crossbar.ideal(dac_bits=4, adc_bits=5, out_bound=3, out_noise=0.2, train_noise=0.1)
    ann.hardware.write_ranges(net := ann.convert(model, chip, x), {"0": 1.0})
    net.splice(ann.after("0"), GaussianNoise(0.1))
    ranking = sensitivity(net, squared_error(model, x), by="effect", progress=False)
    saturation = float((model(x).detach().abs() - 3).relu().square().mean())
    expected = {"out_noise": 0.04, 'splice(after("0"))': 0.01, "dac_bits": 4 / 49 / 12, "adc_bits": 0.2**2 / 12}
    assert {row.layer: -row.alone for row in ranking.layers} == pytest.approx(
        expected | {"out_bound": saturation}, rel=0.03
    )
    assert ranking.digital == 0 and ranking.verdict.startswith('"out_noise" costs most: turning only it off')
    assert "only it off" in repr(ranking) and "Only it off" in ann.analysis.report(ranking)
    assert ann.graph.converted_layers(net)[0].module.hardware == chip


def test_effects_are_ranked_at_the_chip_s_seed_and_age():
    model, x = mlp().eval(), torch.randn(64, 4)
    net = ann.convert(model, ann.hardware.Crossbar.ideal(device=ann.hardware.PCM()), x)
    ann.hardware.program(net, 5)
    ann.hardware.drift(net, 1e7)
    ranking = sensitivity(net, metric := squared_error(model, x), "effect", progress=False)
    assert [row.layer for row in ranking.layers[:1]] == ["device.drift"] and len(ranking.layers) == 3
    assert ranking.analog == metric(net)
    ann.hardware.configure(net, device=ann.hardware.PCM(0, 1, 0))
    assert ranking.layers[0].alone == metric(net)


def test_a_signal_chain_s_noise_is_ranked_apart_from_its_rounding():
    model, x = mlp().eval(), torch.randn(64, 4)
    net = ann.convert(model, ann.hardware.SignalChain(), x)
    rows = {row.layer: row for row in sensitivity(net, squared_error(model, x), "effect", progress=False).layers}
    rounding = ann.convert(model, ann.hardware.SignalChain.ideal(precision=16), x)
    assert rows.keys() == {"precision", "leakage", "normalization"} and rows["leakage"].alone < 0
    assert rows["precision"].alone == squared_error(model, x)(rounding)
    with pytest.raises(ValueError, match="'effects' is unknown"):
        sensitivity(net, lambda net: 0, by="effects")


def test_diagnose_copies_no_parameter_and_still_sees_its_noise(monkeypatch):
    net = ann.record(model := nn.Sequential(nn.Linear(300, 200), nn.Linear(200, 100)), x := torch.randn(2, 300))
    net.splice(ann.param("1.weight"), ann.nn.MultiplicativeNoise(0.1))
    sizes, clone = [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda x, **options: sizes.append(x.numel()) or clone(x, **options))
    ratios = diagnose(net, loss_of, x).snr_db
    assert ratios["param(1.weight)"] == pytest.approx(20, abs=0.3) and ratios["param(0.weight)"] == math.inf
    assert max(sizes) < model[0].weight.numel()

"""`search`, against trying every design by hand."""

import copy
import itertools
import sys

import pytest
import torch
from torch import nn

import analognn as ann
from analognn.hardware import Crossbar, DesignPoint, calibrate, configure, cost, evaluate_chips, read_ranges, search

CHIP = Crossbar.ideal(dac_bits=8, adc_bits=8, out_bound=3.0)
BITS = {"adc_bits": [3, 8]}
X = torch.randn(32, 16, generator=torch.Generator().manual_seed(1))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 48), nn.Tanh(), nn.Linear(48, 3))


def closeness_to(model, x=X):
    with torch.no_grad():
        wanted = model(x)
    return lambda net: -(net(x) - wanted).square().mean()


def searched(net, space=BITS, trials=4, **options):
    metric = options.pop("metric", None) or closeness_to(net.source)
    return search(net, metric, X, space, trials=trials, **{"progress": False, "chips": 1} | options)


def test_the_front_is_that_of_all_designs_and_each_point_can_be_applied_and_saved(tmp_path):
    metric, designs = closeness_to(mlp()), []
    for bits in itertools.product([3, 8, None], repeat=2):
        skip = [name for name, one in zip("02", bits, strict=True) if one is None]
        net = ann.record(mlp(), X) if len(skip) == 2 else ann.convert(mlp(), CHIP, X, skip=skip or None)
        for name in {"0", "2"} - set(skip):
            configure(net, only=name, adc_bits=bits[name == "2"])
            calibrate(net, [X])
        designs.append((cost(net, X).energy, metric(net.eval()).item(), bits))
    best = sorted(one for one in designs if not any(other[0] < one[0] and other[1] >= one[1] for other in designs))

    net = ann.convert(mlp(), CHIP, X)
    front = searched(net, trials=50)
    assert front.trials == 9 and len(best) > 3
    for point, (energy, value, bits) in zip(front[::-1], best[::-1], strict=True):  # digital layers come back
        assert [own and own["adc_bits"] for own in point.settings.values()] == list(bits)
        assert (point.energy, point.metric) == pytest.approx((energy, value), rel=1e-5, abs=0)
        point.save(tmp_path / "point.json")
        assert DesignPoint.load(tmp_path / "point.json").apply(net) is net
        ann.save(net, tmp_path / "net")
        again = ann.load(tmp_path / "net", mlp(), X).eval()
        assert (cost(again, X).energy, metric(again).item()) == pytest.approx((energy, value), rel=1e-5, abs=0)
    assert front.cheapest(at_least=best[1][1] - 1e-9) is front[1]
    with pytest.raises(ValueError, match="No point reaches"):
        front.cheapest(at_least=1)
    assert "No overhead" in str(front) and "compare designs" in ann.analysis.report(front)


def test_the_ranking_is_that_of_sensitivity_and_leads_the_first_mixed_candidate():
    model, seen = mlp(), []
    model[2].weight.data[:, 0] *= 30  # one large weight wastes the ADC's range
    net, closeness = ann.convert(model, CHIP, X), closeness_to(model)

    def metric(net):
        seen.append([layer.module.hardware.adc_bits for layer in ann.graph.converted_layers(net)])
        return closeness(net)

    front = searched(net, trials=3, metric=metric, digital=False)
    assert next(bits for bits in seen if bits[0] != bits[1]) == [3, 8]
    front.uniform[0].apply(net)
    assert front.ranking == ann.analysis.sensitivity(net, closeness, progress=False).layers


@pytest.mark.filterwarnings("ignore:Drift compensation multiplies")  # some candidates have an ADC of 3 bits
def test_the_front_is_scored_on_other_chips_at_the_same_age_and_nothing_changes(capsys):
    net, seen = ann.convert(mlp(), Crossbar(), X), set()
    calibrate(net, [3 * X], adc=True)
    ann.hardware.program(net, 5)
    ann.hardware.drift(net, 3600)
    closeness = closeness_to(net.source)

    def metric(net):
        seen.add(ann.graph.converted_layers(net)[0].module.chip_instance)
        return closeness(net)

    state, generator, summary = copy.deepcopy(net.state_dict()), torch.get_rng_state(), net.summary()
    front = searched(net, trials=2, metric=metric, chips=2, progress=True)
    assert state.keys() == net.state_dict().keys() and net.summary() == summary and net.training
    assert all(torch.equal(value, state[key]) for key, value in net.state_dict().items())
    assert torch.equal(generator, torch.get_rng_state())
    assert seen == {(5, 3600), (6, 3600), (7, 3600)} and front.chips == (6, 7)
    assert "final scoring" in capsys.readouterr().err

    rows = evaluate_chips(front[0].apply(net), closeness, chips=front.chips, ages=[3600], progress=False)
    values = torch.tensor([row["value"] for row in rows])
    assert (front[0].metric, front[0].std) == pytest.approx((values.mean().item(), values.std().item()), rel=1e-4)
    assert read_ranges(net)["0"] == pytest.approx(front.original.ranges["0"] / 3)
    assert front[0].adc_ranges["2"] != front.original.adc_ranges["2"]


def test_an_interrupted_search_goes_on_as_an_unbroken_one(tmp_path):
    net, space, path = ann.convert(mlp(), CHIP, X), {"adc_bits": [3, 8], "dac_bits": [3, 8]}, tmp_path / "a" / "log"
    closeness, calls, stop = closeness_to(net.source), [], [None]

    def metric(net):
        calls.append(None)
        if len(calls) == stop[0]:
            raise KeyboardInterrupt
        return closeness(net)

    whole = searched(net, space, 10, metric=metric)
    needed, stop[0], calls[:] = len(calls), 16, []
    with pytest.raises(KeyboardInterrupt):
        searched(net, space, 10, metric=metric, storage=path)
    with path.open("ab") as file:
        file.write(b'{"op_code":4,"wor')
    stop[0], calls[:] = None, []
    assert searched(net, space, 10, metric=metric, storage=path).to_dict() == whole.to_dict()
    assert len(calls) == needed - 15 + 2  # only the network as given is scored again
    for change, words in ({"space": BITS}, "its space"), ({"metric": lambda net: 1.0}, "whose metric gave"):
        with pytest.raises(ValueError, match=words):
            searched(net, **{"space": space, "storage": path} | change)
    net.source[0].bias.data += 1
    with pytest.raises(ValueError, match="its weights"):
        searched(net, space, storage=path)
    path.write_text("my notes")
    with pytest.raises(ValueError, match="holds no search"):
        searched(net, storage=path)
    assert path.read_text() == "my notes"


def test_layers_that_share_a_parameter_go_digital_together_and_each_chip_gets_its_own_settings():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 2)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    net = ann.convert(Attending(), CHIP, X, skip="attention.out_proj")
    net = ann.convert(net, ann.hardware.RingBank.ideal(), X, only="attention.out_proj")
    front = searched(net, {"detuning_bits": [3], "pass_bits": [3, 4], "dac_bits": [4, 6]}, trials=20)
    assert front.trials == 4 * 3  # four bits in a pass need more in the DAC
    for point in front:
        settings = point.settings
        assert settings["attention.q_proj"] == settings["attention.v_proj"] != {"pass_bits": 4, "dac_bits": 4}
        assert cost(point.apply(net), X).energy == pytest.approx(point.energy, rel=1e-6, abs=0)


def test_a_converter_that_is_off_does_not_win_without_a_word():
    front = searched(ann.convert(mlp(), CHIP, X), {"adc_bits": [3, None]}, trials=2)
    assert front.notes == ("Point 1: In all layers, adc_bits is off, and is counted as 8.",)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"space": {"adc_bit": [4]}}, ValueError, 'Did you mean "adc_bits"'),
        ({"space": {"adc_bits": 4}}, TypeError, r"such as \[4\]"),
        ({"space": {"adc_bits": []}}, ValueError, "is empty"),
        ({"space": {"adc_bits": [4, 40]}}, ValueError, "adc_bits=40"),
        ({"space": {"adc_bits": [4.5]}}, TypeError, "whole number"),
        ({"space": {"out_bound": [4]}, "adc": True}, ValueError, "Leave one of them out"),
        ({"storage": "sqlite:///search.db"}, ValueError, "no database"),
        ({"trials": 0}, ValueError, "trials is 0"),
        ({"batches": X}, TypeError, r"Pass \[batch\]"),
        ({"metric": lambda net: net(X)}, TypeError, "one number"),
        ({"metric": lambda net: float("nan"), "trials": 3}, ValueError, "finite metric"),
    ],
)
def test_bad_input_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        searched(ann.convert(mlp(), CHIP, X), **options)


def test_what_cannot_be_searched_or_applied_is_refused(monkeypatch, tmp_path):
    net = ann.convert(mlp(), CHIP, X)
    with pytest.raises(ValueError, match="called the original network"):
        searched(net, metric=lambda _: net(X).sum())
    with pytest.raises(ann.GraphError, match="no cost model"):
        searched(ann.convert(mlp(), ann.hardware.SignalChain(), X), {"precision": [4]})
    point, other = searched(net, trials=1)[0], ann.convert(mlp(), CHIP.replace(adc_bits=5), X, only="0")
    with pytest.raises(ann.GraphError, match='settings for "2"'):
        point.apply(other)
    assert "adc_bits=5" in other.summary()
    (tmp_path / "point.json").write_text('{"format": 1}')
    with pytest.raises(ValueError, match="lacks 'metric'"):
        DesignPoint.load(tmp_path / "point.json")
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ImportError, match=r"analognn\[search\]"):
        searched(net)


def test_a_loss_that_is_not_negated_is_pointed_out():
    net = ann.convert(mlp(), CHIP, X)
    closeness = closeness_to(net.source)
    with pytest.warns(UserWarning, match="for a loss or an error return its negative"):
        front = searched(net, trials=2, metric=lambda net: -closeness(net))
    assert "return its negative" in str(front)


def test_a_point_that_keeps_the_settings_is_applied_without_the_output_gains_that_it_was_scored_without():
    from analognn.hardware.adaptation import Adaptation

    net = ann.convert(mlp(), CHIP, X)
    net.analog.hardware.get_submodule("2").set_corrections(Adaptation(gain=torch.full((3,), 2.0), offset=torch.ones(3)))
    (point,) = searched(net, {"adc_bits": [8]}, trials=1, digital=False)
    with pytest.warns(UserWarning, match='output gains that adapt measured in "2"'):
        point.apply(net)
    assert closeness_to(net.source)(net.eval()).item() == pytest.approx(point.metric, rel=1e-5, abs=0)


def test_a_front_that_is_all_digital_says_how_to_compare_analog_designs():
    front = searched(ann.convert(mlp(), ann.hardware.RingBank.ideal(), X), {"adc_bits": [8]})
    assert len(front) == 1 and "digital=False" in str(front) and "whole call" in str(front)

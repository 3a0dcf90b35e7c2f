"""`cost` on whole networks: what it counts, in which order, and what it says that it leaves out."""

import copy
import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import analognn as ann
from analognn.hardware import (
    Cost,
    Crossbar,
    Estimate,
    MZIMesh,
    RingBank,
    SignalChain,
    Technology,
    calibrate,
    cost,
    read_conductances,
    write_ranges,
)

QUIET = Crossbar(out_noise=0, read_noise=0, rows=7, cols=3)  # with devices, and no noise that differs between calls
HEAT = 0.2**2 * 10e-9 * 1e-6  # J in one µS at full scale


def close(expected, rel=1e-6):
    """pytest's own absolute tolerance is a picojoule."""
    return pytest.approx(expected, rel=rel, abs=0)


def ranged(model, chip, x, **options):
    net = ann.convert(model, chip, x, **options)
    if isinstance(chip, Crossbar):
        write_ranges(net, dict.fromkeys(ann.hardware.read_ranges(net), 1.0))
    return net


def rows_of(found):
    return {row["layer"]: row for row in found.layers}


def mlp():
    return nn.Sequential(nn.Linear(10, 8), nn.ReLU(), nn.Linear(8, 4))


CHIPS = [
    QUIET,
    QUIET.replace(pass_bits=2),
    QUIET.replace(pass_bits=3, accumulate="digital", weight_bits=6, slices=2, mapping="offset"),
    QUIET.replace(bound_management=True, out_bound=1.0),
    MZIMesh(size=4, power=None, phase_noise=0),
    RingBank(size=4, power=None, detuning_noise=0),
]


@pytest.mark.parametrize("chip", CHIPS)
def test_energy_and_time_add_up_over_a_batch(chip):
    a, b = torch.rand(3, 10), 2 * torch.rand(5, 10) - 1
    net = ranged(mlp(), chip, a)
    one, other, both = cost(net, a), cost(net, b), cost(net, torch.cat([a, b, a, b]))
    assert both.energy == close(2 * (one.energy + other.energy))
    assert both.area == one.area
    assert getattr(chip, "bound_management", False) or both.latency == close(2 * (one.latency + other.latency))


@pytest.mark.parametrize("chip", CHIPS)
def test_a_convolution_costs_what_the_dense_layer_of_its_patches_does(chip):
    options = {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 2}
    conv, dense, x = nn.Conv2d(2, 5, **options), nn.Linear(18, 5), torch.rand(2, 2, 9, 9) - 0.03
    dense.weight.data = conv.weight.data.flatten(1)
    patches = F.unfold(x, **options).mT
    first, second = (cost(ranged(nn.Sequential(m), chip, y), y) for m, y in ((conv, x), (dense, patches)))
    assert first.components == close(second.components, rel=1e-5)
    assert (first.latency, first.area, first.multiply_adds) == close((second.latency, second.area, 2 * 16 * 18 * 5))


def test_each_group_of_a_convolution_has_its_own_arrays():
    chip, x = Crossbar(device=None), torch.rand(2, 4, 5, 5)
    whole, halves = nn.Conv2d(4, 6, 3, groups=2), [nn.Conv2d(2, 3, 3), nn.Conv2d(2, 3, 3)]
    for half, weight in zip(halves, whole.weight.data.chunk(2), strict=True):
        half.weight.data = weight
    parts = [cost(ranged(nn.Sequential(m), chip, y), y) for m, y in zip(halves, x.chunk(2, 1), strict=True)]
    found = cost(ranged(nn.Sequential(whole), chip, x), x)
    assert (found.energy, found.area) == close((parts[0].energy + parts[1].energy, 2 * parts[0].area))
    assert (found.latency, found.layers[0]["tiles"]) == (parts[0].latency, 2)


def heat_of(net, x):
    """From the conductances that a lab would be given, and the inputs after an 8-bit DAC."""
    power = ((127 * x.clamp(-1, 1)).round() / 127).square().sum(0)
    tiles = read_conductances(net)["0"]
    rows = (tile["present"].sum((0, 2)) for tile in tiles)
    return HEAT * sum(float(g @ power[tile["first_row"] :][: len(g)]) for g, tile in zip(rows, tiles, strict=True))


@pytest.mark.parametrize("settings", [{}, {"weight_bits": 6, "slices": 2, "on_off_ratio": 5.0, "stuck_on": 0.2}])
def test_the_arrays_energy_follows_the_devices_as_they_are_now(settings):
    x = 3 * torch.rand(6, 10) - 1.5
    net = ranged(nn.Sequential(nn.Linear(10, 8)), QUIET.replace(**settings), x)
    ann.hardware.program(net, 3)
    assert (new := cost(net, x).components["array"]) == close(heat_of(net, x), rel=1e-5)
    ann.hardware.drift(net, 1e7)
    assert 0.8 * new > cost(net, x).components["array"] == close(heat_of(net, x), rel=1e-5)
    measured = read_conductances(net)
    measured["0"][0]["present"] += 3
    ann.hardware.write_conductances(net, measured)
    assert cost(net, x).components["array"] == close(heat_of(net, x), rel=1e-5)


def test_streamed_bits_are_each_driven_and_converted_once_or_in_each_pass():
    model, x = nn.Sequential(nn.Linear(1, 1, bias=False)), torch.tensor([[-0b1001110 / 127]])
    added, each = (
        cost(ranged(model, Crossbar(device=None, pass_bits=2, accumulate=how), x), x) for how in ("analog", "digital")
    )
    plain = Technology()
    for found, conversions in (added, 1), (each, 4):
        assert found.components["array"] == close(25 * HEAT * (2**2 + 3**2 + 0 + 1) / 9, rel=1e-5)
        assert found.components["DAC"] == close(4 * plain.dac_energy(2))
        assert found.components["ADC"] == close(conversions * plain.adc_energy(8))
        assert found.latency == close(4 * 10e-9 + conversions * 8 * plain.adc_time(8, 1))


def test_bound_management_repeats_only_the_vector_and_the_tile_that_clipped():
    model = nn.Sequential(nn.Linear(8, 1, bias=False))
    nn.init.ones_(model[0].weight)
    x = torch.tensor([[1.0, 1, 1, 1, 0, 0, 0, 0], [0.0] * 8])  # a sum of 4 fits after two halvings
    chip = Crossbar.ideal(rows=4, dac_bits=16, adc_bits=8, out_bound=1.5)
    once, managed = (cost(ranged(model, chip.replace(bound_management=on), x), x) for on in (False, True))
    assert managed.components["ADC"] == close(once.components["ADC"] * 6 / 4)
    assert managed.components["array"] == close(once.components["array"] * (1 + 1 / 4 + 1 / 16), rel=1e-3)
    assert managed.latency == close(2 * once.latency)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.short, self.last = nn.Linear(4, 4), nn.Linear(4, 64), nn.Linear(64, 2)
        self.long = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 64))

    def forward(self, x):
        x = self.first(x)
        return self.last(self.short(x).add_(self.long(x)))


@pytest.mark.parametrize("own_code", [False, True])
def test_latency_is_the_longest_path(own_code, engine):
    x = torch.rand(3, 4)
    net = ranged(Branches(), Crossbar(), x)
    net.engine = engine
    if own_code:
        net.source.register_forward_hook(lambda *_: None)
    found = cost(net, x)
    times = {name: row["time"] for name, row in rows_of(found).items()}
    assert found.latency == close(sum(times.values()) - times["short"])
    assert found.throughput == close(1 / times["last"])


def test_a_fused_splice_does_not_cut_the_path():
    x = torch.rand(3, 10)
    net = ranged(mlp(), Crossbar.ideal(dac_bits=8), x)
    net.splice(ann.after("0"), ann.nn.Clamp())
    with ann.kernels.use_backend("numba"):
        found = cost(net, x)
    assert found.latency == close(sum(row["time"] for row in found.layers))
    assert 'splice(after("0"))' in found.left_out


def test_a_layer_that_is_called_twice_takes_turns_and_has_one_area():
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower = nn.Linear(4, 4)

        def forward(self, a, b=None):
            return self.tower(a) if b is None else self.tower(a) - self.tower(b)

    x = torch.rand(3, 4)
    net = ranged(Twins(), QUIET, x)
    once, twice = cost(net, x), cost(net, (x,), {"b": x})
    assert (twice.energy, twice.latency, twice.area) == close((2 * once.energy, 2 * once.latency, once.area))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 4, bidirectional=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][-1])


def test_the_steps_of_a_recurrent_layer_follow_each_other_and_its_directions_do_not():
    x = torch.rand(5, 2, 3)
    rows = rows_of(found := cost(ranged(Recurrent(), Crossbar(), x), x))
    assert rows["lstm.weight_hh_l0"]["vectors"] == 10
    assert found.latency == close(rows["lstm.weight_hh_l0"]["time"] + rows["head"]["time"])


def transformer():
    return nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 2)).eval()


@pytest.mark.parametrize(
    ("build", "shape", "skip", "digital"),
    [
        (mlp, (3, 10), "2", 3 * 8 * 4),
        (Recurrent, (5, 2, 3), "lstm", 2 * 10 * 16 * (3 + 4)),
        (transformer, (2, 5, 8), None, 2 * 2 * 5 * 5 * 8),
        (transformer, (2, 5, 8), "0", 2 * 2 * 5 * 5 * 8 + 10 * (4 * 8 * 8 + 2 * 8 * 16)),
    ],
)
def test_digital_products_get_the_allowance(build, shape, skip, digital):
    x = torch.rand(shape)
    net = ranged(build(), Crossbar(), x, skip=skip)
    found = cost(net, x)
    assert found.components["digital"] == close(0.23e-12 * digital)
    assert digital / found.multiply_adds == close(1 - net.summary().analog_share)
    assert found.energy == close(sum(found.components.values()))
    assert "allowance of 230 fJ each, with no time" in str(found)
    assert torch.backends.mha.get_fastpath_enabled()


def test_digital_products_take_time_if_they_are_given_a_rate():
    x = torch.rand(3, 10)
    net = ranged(mlp(), Crossbar(), x, skip="2")
    assert cost(net, x, technology=Technology(digital_rate=1e6)).latency == close(cost(net, x).latency + 96e-6)
    assert math.isnan(cost(ann.record(mlp(), x), x).latency)


def test_computing_a_weight_is_free_and_a_weight_outside_a_product_is_named():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.table = (
                nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
                nn.Parameter(torch.ones(4, 4)),
            )

        def forward(self, x):
            return (self.layer(x)[..., None] * self.table).sum(-1)

    x = torch.rand(3, 4)
    found = cost(ranged(Odd(), Crossbar(), x, skip="table"), x)
    assert list(rows_of(found)) == ["layer"] and found.left_out == ('a use of "table" in no product',)


def test_the_digital_corrections_of_adapt_are_charged():
    from analognn.hardware.adaptation import Adaptation

    x = torch.rand(3, 16)
    net = ranged(nn.Sequential(nn.Linear(16, 4)), QUIET, x)
    net.analog.hardware.get_submodule("0").set_corrections(Adaptation(signs=torch.ones(16), digital=torch.tensor([2])))
    found = cost(net, x)
    assert found.components["digital"] == close(0.23e-12 * 3 * (4 + 16 * 4))  # one channel, and a rotation
    assert found.multiply_adds == 3 * 16 * 4


def test_a_chip_without_a_model_is_named_and_never_free():
    x = torch.rand(3, 10)
    found = cost(ann.convert(ranged(mlp(), Crossbar(), x, only="0"), SignalChain(), x, only="2"), x)
    assert all(map(math.isnan, (found.energy, found.latency, found.area, found.tops_per_watt, found.throughput)))
    assert found.unknown == ["2"] and rows_of(found)["0"]["energy"] > 0
    assert "no cost model for SignalChain" in str(found)
    stored = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert stored["energy"] is None and str(Cost.from_dict(stored)) == str(found)


def test_a_module_that_is_a_device_of_its_own_is_named():
    class Bench(nn.Tanh):
        is_hardware = True

    x = torch.rand(3, 10)
    assert cost(ranged(mlp().append(Bench()), Crossbar(), x), x).unknown == ["3"]


def own_chip(answer):
    class Layer(nn.Module):
        def forward(self, x, matrix, bias, product):
            return product(x, matrix, bias)

        def cost(self, use, technology):
            return answer(use)

    class Mine:
        def build(self, product):
            return Layer()

    return Mine()


def test_a_users_chip_gives_its_own_cost():
    x = torch.ones(3, 10)
    chip = own_chip(lambda use: Estimate({"light": 1e-12 * use.x.sum()}, 1e-9 * use.vectors, use.matrix.numel() * 1e-9))
    found = cost(ann.convert(nn.Sequential(nn.Linear(10, 8)), chip, x), x)
    assert (found.components["light"], found.latency, found.area) == close((30e-12, 3e-9, 80e-9))
    with pytest.raises(TypeError, match=r"Layer.cost returned 1e-12.*Estimate"):
        cost(ann.convert(mlp(), own_chip(lambda use: 1e-12), x), x)
    with pytest.raises(ValueError, match="time is -1"):
        Estimate(time=-1)


def test_a_users_part_gives_its_own_cost_or_is_named():
    class Silent(ann.hardware.ReadOut):
        pass

    class Twice(ann.hardware.ReadOut):
        def cost(self, work, technology):
            return (once := super().cost(work, technology)).then(once)

    def on(part):
        chip = type("Chip", (Crossbar,), {"build_read_out": lambda self: part(self)})()
        return cost(ranged(mlp(), chip, x), x)

    x = torch.rand(3, 10)
    silent, twice = on(Silent), on(Twice)
    assert "In all layers, Silent has no cost of its own" in str(silent) and not twice.notes
    assert (twice.components["ADC"], twice.area) == close((2 * silent.components["ADC"], silent.area))


class Rare(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.usual, self.rare, self.calls = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2), 0

    def forward(self, x):
        self.calls += 1
        layer = self.usual if x.sum() > 0 else self.rare
        return layer(F.dropout(self.norm(x.mul_(2)), training=True))


@pytest.mark.parametrize("sign", [1, -1])
def test_nothing_changes(sign):
    x = torch.rand(3, 4)
    net = ann.convert(Rare(), Crossbar(), x)
    calibrate(net, [x.clone()], quantile=1)
    ann.hardware.drift(net, 3600)
    net.source.usual.weight.data += 0.1  # an evaluation would now start its age again
    net.source.norm.eval()
    given, state, generator, calls = sign * x, copy.deepcopy(net.state_dict()), torch.get_rng_state(), net.calls
    found = cost(net, given)
    assert net.state_dict().keys() == state.keys()
    assert all(torch.equal(value, state[key]) for key, value in net.state_dict().items())
    assert torch.equal(generator, torch.get_rng_state()) and torch.equal(given, sign * x)
    assert net.training and not net.source.norm.training and net.calls == calls
    assert cost(net, given) == found
    # A layer that the call passes by keeps its area, and one that it is the first to reach is counted once.
    assert [(row["vectors"], row["area"] > 0) for row in found.layers] == (
        [(3, True)] if sign > 0 else [(0, True), (3, True)]
    )


def test_every_table_says_what_it_is_for():
    x = torch.rand(3, 10)
    net = ann.convert(mlp(), Crossbar(), x)
    text = str(cost(net, x))
    assert all(words in text for words in ("No overhead", "compare designs", "includes ReLU", "range is unset"))
    page = ann.analysis.report(cost(net, x, technology=Technology.neurram()))
    assert "An overhead of 642 µW" in page and "compare designs" in page and "<svg" in page


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda net, x: cost(net.source, x), ann.GraphError, "ann.convert"),
        (lambda net, x: cost(x, net), TypeError, "network first"),
        (lambda net, x: cost(net, x, Technology()), TypeError, "technology="),
        (lambda net, x: cost(net, x, technology="hermes"), TypeError, r"Technology.hermes\(\)"),
        (lambda net, x: cost(net, x).per_sample(0), ValueError, "size of the batch"),
        (lambda net, x: Technology(read_time=10), ValueError, "read_time"),
        (lambda net, x: Technology(read_voltage=200), ValueError, "read_voltage"),
        (lambda net, x: Technology(heater_power=30), ValueError, "heater_power"),
        (lambda net, x: Technology.hermes(phases=4), ValueError, "sign_phases"),
    ],
)
def test_bad_input_is_refused(call, error, words):
    x = torch.rand(3, 10)
    with pytest.raises(error, match=words):
        call(ann.convert(mlp(), Crossbar(), x), x)


def test_a_pruned_or_fixed_matrix_is_counted_under_its_own_name():
    from torch.nn.utils import prune

    class Projecting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.rand(3, 4))

        def forward(self, x):
            return x @ self.table.T

    model, x = mlp().append(Projecting()), torch.rand(3, 10)
    for layer in model[0], model[2]:
        prune.l1_unstructured(layer, "weight", 0.5)
    found = cost(ranged(model, Crossbar(), x, skip="2"), x)
    assert {row["layer"]: row["multiply_adds"] for row in found.layers} == {"0": 240, "2": 96, "3.table": 36}
    assert not any("weight_orig" in one for one in found.left_out)


def test_what_lies_around_a_network_is_listed_too():
    x = torch.rand(3, 10)
    found = cost(nn.Sequential(ranged(mlp(), Crossbar(), x), nn.LayerNorm(4), nn.Linear(4, 2)), x)
    assert found.left_out == ("LayerNorm", "ReLU") and found.components["digital"] == close(0.23e-12 * 24)


def test_a_diverged_network_says_why_its_energy_is_unknown():
    x = torch.rand(3, 10)
    found = cost(ranged(mlp(), Crossbar(), x), math.nan * x)
    assert 'energy of "0"' in found.verdict and "nan" not in str(found)
    assert "weights are finite" in ann.analysis.report(found)


def test_a_dict_of_keywords_in_the_place_of_the_arguments_is_pointed_out():
    x = torch.rand(3, 10)
    with pytest.raises((TypeError, AttributeError), match="kwargs=batch"):
        cost(ranged(mlp(), Crossbar(), x), {"input": x})


def test_a_presets_overhead_is_not_passed_off_as_that_of_a_photonic_core():
    x = torch.rand(3, 10)
    net = ranged(mlp(), RingBank(), x)
    assert "fitted to crossbars" in str(cost(net, x, technology=Technology.hermes()))
    assert "fitted to crossbars" not in str(cost(net, x))

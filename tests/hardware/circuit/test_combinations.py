"""The circuit's settings on every kind of layer, together, in files, and where they make no sense."""

import copy
import csv
import pickle
import runpy
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.cli import main
from analognn.experiment import chips, config
from analognn.experiment.sweep import grid
from analognn.hardware import SARADC, Crossbar, MeasuredADC, MeasuredDevice, MZIMesh, RingBank, Wires, calibrate


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


LAYERS = {
    "linear": (lambda: nn.Linear(12, 6), (9, 12)),
    "convolution": (lambda: nn.Conv2d(4, 6, 3, groups=2), (3, 4, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 4, 3, stride=2), (4, 5)),
    "attention": (lambda: Attention(8, 2), (5, 3, 8)),
}
# A chip, and the change that must show.
BASE = Crossbar(rows=7, out_bound=1.5)
CHANGES = {
    "wires": (BASE.replace(ir_drop=0), {"wires": Wires(100, 100)}),
    **{
        f"wires.{name}": (BASE.replace(wires=Wires(100, 100)), {"wires": Wires(100, 100).replace(**{name: value})})
        for name, value in {
            "row_ohms": 400,
            "column_ohms": 400,
            "driver_ohms": 400,
            "sense_ohms": 400,
            "g_max": 90,
            "topology": "B",
            "programming": "through",
        }.items()
    },
    "cols": (BASE.replace(wires=Wires(400, 100)), {"cols": 2}),
    "weight_bits": (BASE, {"weight_bits": 4}),
    "slices": (BASE.replace(weight_bits=6), {"slices": 2}),
    "mapping": (BASE, {"mapping": "offset"}),
    "on_off_ratio": (BASE, {"on_off_ratio": 5}),
    "pass_bits": (BASE, {"pass_bits": 1}),
    "accumulate": (BASE.replace(pass_bits=2), {"accumulate": "digital"}),
    "bound_management": (BASE.replace(out_bound=0.5), {"bound_management": True}),
    "adc": (BASE, {"adc": SARADC()}),
    "correction": (MZIMesh(size=4), {"correction": True}),
    "loss_db": (MZIMesh(size=4), {"loss_db": 0.3}),
    **{
        f"{kind.__name__} {name}": (kind(size=4), {name: 5})
        for kind in (MZIMesh, RingBank)
        for name in chips.CONVERTERS
    },
}


@cache
def results(chip, kind, dtype=torch.float32):
    """The digital result, and the chip's in training and in evaluation."""
    torch.manual_seed(0)
    make, shape = LAYERS[kind]
    model, x = make().to(dtype), torch.randn(shape).to(dtype)
    with ann.noise_key(0):
        calibrate(net := ann.convert(model, chip, x), [x], **({"quantile": 1} if isinstance(chip, Crossbar) else {}))
        return [
            (y := call(x), torch.autograd.grad(y.square().sum(), [*model.parameters()]))
            for call in (model, net, lambda x: net.eval()(x))
        ]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("name", CHANGES)
def test_each_setting_changes_the_result_in_both_modes(name, kind):
    chip, change = CHANGES[name]
    for (before, _), (after, grads) in zip(
        results(chip, kind)[1:], results(chip.replace(**change), kind)[1:], strict=True
    ):
        assert not torch.allclose(before, after, atol=1e-4)
        assert all(grad.isfinite().all() for grad in grads) and grads[0].any()


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_combination_of_fine_parts_is_close_to_digital(data):
    def one_of(*options):
        return data.draw(st.sampled_from(options))

    chip = {"rows": one_of(5, 512), "cols": one_of(2, None), "dac_bits": 16, "adc_bits": 24, "out_bound": 40.0}
    chip |= one_of({}, {"weight_bits": 16}, {"weight_bits": 15, "slices": 3}) | one_of({}, {"on_off_ratio": 4.0})
    chip |= one_of({}, {"wires": Wires(0.01, 0.01, programming=one_of("blind", "through"))})
    chip |= one_of({}, {"mapping": "offset"}, {"wires": Wires(0.01, 0.01, topology="B")})
    chip |= one_of(
        {}, {"pass_bits": 4}, {"pass_bits": 6, "accumulate": "digital"}, {"bound_management": True, "out_bound": 2.0}
    )
    chip |= one_of({}, {"input_range": "per_vector"}) | one_of({}, {"device": ann.hardware.ReRAM(0)})
    digital, *on_chip = results(Crossbar.ideal(**chip), one_of(*LAYERS), torch.float64)
    for y, grads in on_chip:
        assert (y - digital[0]).norm() < 0.003 * digital[0].norm()
        assert (grads[-2] - digital[1][-2]).norm() < 0.01 * digital[1][-2].norm()


EVERYTHING = Crossbar(
    rows=7,
    cols=4,
    wires=Wires(20, 20),
    weight_bits=6,
    slices=2,
    mapping="offset",
    on_off_ratio=20,
    pass_bits=4,
    bound_management=True,
    adc=SARADC(),
)


@pytest.mark.parametrize(("dtype", "engine"), [(torch.float32, "stepwise"), (torch.bfloat16, "static")])
def test_everything_at_once_is_saved_analysed_and_configured(dtype, engine, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 3)).to(dtype)

    net = ann.convert(build(), Crossbar(), x := torch.randn(9, 12).to(dtype))
    ann.hardware.configure(net, **vars(EVERYTHING))
    net.engine = engine
    net(x).sum().backward()
    torch.optim.SGD(net.parameters(), 0.01).step()
    ann.hardware.drift(net.eval(), 1e5)
    ann.save(net, tmp_path)
    with ann.noise_key(1):
        y = net(x)
        for twin in ann.load(tmp_path, build().eval(), x), copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
            assert y.dtype == dtype and torch.equal(twin(x), y)
        for point in "inputs", "weights", "sums":
            net.splice(ann.grad(ann.on_chip("0", point)), ann.nn.Clamp(-1e9, 1e9))
        assert torch.equal(net(x), y)
    assert Crossbar.from_dict(EVERYTHING.to_dict()) == EVERYTHING and "2 slices" in str(net.summary())
    ranked = str(ann.analysis.sensitivity(net, lambda net: -(net(x) - net.source(x)).norm().item(), by="effect"))
    assert all(name in ranked for name in ("wires", "weight_bits", "on_off_ratio", "adc ")) and "ir_drop" not in ranked


@pytest.mark.parametrize("training", [False, True])
def test_a_splice_at_the_weights_sees_them_whole(training):
    chip = Crossbar.ideal(weight_bits=16, slices=4, mapping="offset")
    net = ann.convert(layer := nn.Linear(5, 3, bias=False), chip, x := torch.eye(5)).train(training)
    net.splice(ann.on_chip(nn.Linear, "weights"), ann.nn.Clamp(-0.5, 0.5))
    limit = layer.weight.abs().amax(1, keepdim=True) / 2
    assert_close(net(x), layer.weight.clamp(-limit, limit).T, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Crossbar(wires=Wires(), ir_drop=2), "take the place of the IR-drop formula"),
        (lambda: Crossbar(wires=Wires(topology="B"), mapping="offset"), "about pairs of devices"),
        (lambda: Crossbar(slices=2), "needs weight_bits, which is off. Give weight_bits a value, or slices=1"),
        (lambda: Crossbar(weight_bits=4, slices=5), "a slice would be empty"),
        (lambda: Crossbar(weight_bits=8, slices=5), "a slice would be empty. Use 4"),
        (lambda: Crossbar(weight_bits=1), "at least 2"),
        (lambda: Crossbar(on_off_ratio=1), "greater than 1"),
        (lambda: Crossbar(on_off_ratio=30, device=MeasuredDevice([2, 50], [0, 0])), "allows at most 25"),
        (lambda: Crossbar(pass_bits=1, dac_bits=None), "needs dac_bits"),
        (lambda: Crossbar(pass_bits=8), "an input has 7 bits"),
        (lambda: Crossbar(accumulate="digital"), "needs pass_bits"),
        (lambda: Crossbar(bound_management=True, out_bound=None, adc_bits=None), "needs out_bound"),
        (lambda: Crossbar(bound_management=True, pass_bits=1, accumulate="digital"), "clip as before"),
        (lambda: Crossbar(bound_management=True, dac_bits=3), "cannot be halved"),
        (lambda: Crossbar(adc=SARADC(), adc_bits=None), "needs adc_bits"),
        (lambda: Crossbar(adc=SARADC(), adc_bits=16), "at most 12 bits"),
        (lambda: Crossbar(adc=MeasuredADC([-0.5, 0, 0.5])), "Give adc_bits=2"),
        (lambda: MeasuredADC([0, 0.5]), "2 thresholds"),
        (lambda: MeasuredADC([0, 0.5, 0.4]), "must not fall"),
        (lambda: Wires(-1), "at least 0"),
        (lambda: MZIMesh(size=64, loss_db=3), "378 dB"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(make, words):
    with pytest.raises(ValueError, match=words):
        make()


@pytest.mark.parametrize(("name", "error"), [("standard", 0.2), ("isaac", 0.03), ("prime", 0.2), ("hermes", 0.2)])
def test_a_preset_computes_a_layer_and_says_what_is_sourced(name, error):
    preset, layer, x = getattr(Crossbar, name), nn.Linear(200, 8), torch.rand(32, 200)
    calibrate(net := ann.convert(layer, preset(), x).eval(), [x], adc=name == "prime")
    assert (net(x) - layer(x)).norm() < error * layer(x).norm()
    assert preset(rows=64) == preset().replace(rows=64) and "ourced" in preset.__doc__


SWEEP = """
data = {train_images = 64, test_images = 32}
training.epochs = 1
evaluation.chips = 1
model = {name = "mlp"}
analysis = false
[hardware]
name = "hermes"
weight_bits = 5
adc = {kind = "SARADC", mismatch = 0.1}
[grid]
hardware.wires.row_ohms = [2]
hardware.slices = [1, 2]
"""


def test_files_reach_every_part_and_change_a_preset(tmp_path, monkeypatch):
    monkeypatch.setenv("ANALOGNN_BACKEND", "torch")
    (path := tmp_path / "s.toml").write_text(SWEEP)
    last = grid.read(path).trials[-1].experiment
    expected = Crossbar.hermes(weight_bits=5, slices=2, adc=SARADC(0.1), wires=Wires(2, programming="through"))
    assert chips.describe(last.hardware) == chips.describe(config.resolve(last.table()).hardware) == expected
    assert main(["sweep", str(path), "--out", str(tmp_path / "out"), "--jobs", "1"]) == 0
    with (tmp_path / "out/results.csv").open() as file:
        assert len({row["test_loss"] for row in csv.DictReader(file)}) == 2


def test_another_hardware_flag_carries_no_converter_into_optics_and_nothing_into_a_preset():
    table = {"hardware": {"name": "pcm", "adc_bits": 6, "skip": ["fc1"]}}
    for name, dropped in ("reram", []), ("mzi", ["adc_bits"]), ("isaac", ["adc_bits"]):
        assert config.override(table, {"hardware.name": name})[1] == dropped


@pytest.mark.parametrize(
    ("name", "flags"),
    [("wire_resistance", ["--sizes", "256", "--ohms", "3"]), ("slices_and_adc_bits", ["--bits", "6"])],
)
def test_the_examples_run(name, flags, tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[3] / f"examples/{name}.py"))
    example["main"]([*flags, "--epochs", "1", "--chips", "1", "--out", str(tmp_path / "picture.png")])
    assert (tmp_path / "picture.png").stat().st_size > 5000 and flags[1] in capsys.readouterr().out

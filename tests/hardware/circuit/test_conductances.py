"""Conductances on their way to a lab and back."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import analognn as ann
from analognn.hardware import PCM, Crossbar, Wires, read_conductances, write_conductances

X = torch.eye(5)


def build(chip=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 3, bias=False))
    return ann.convert(model, chip or Crossbar.ideal(rows=3, cols=2, device=PCM()), X).eval()


def output(net):
    with ann.noise_key(0):
        return net(X).detach()


def rebuilt(tiles, key):
    """The weights, [rows, outputs], as a lab would work them out."""
    weights = torch.zeros(5, 3)
    for tile in tiles:
        part = (tile[key][0] - tile[key][1]) / 25 * tile["scale"]
        weights[tile["first_row"] :, tile["first_column"] :][: len(part), : part.shape[1]] = part
    return weights


def test_targets_are_the_weights_and_present_values_are_what_the_chip_multiplies_by():
    ann.hardware.drift(net := build(), 1e6)
    tiles = read_conductances(net)["0"]
    assert [tuple(tile["target"].shape) for tile in tiles] == [(2, 3, 2), (2, 3, 1), (2, 2, 2), (2, 2, 1)]
    assert_close(rebuilt(tiles, "target"), net[0].weight.detach().T)
    assert_close(rebuilt(tiles, "present"), output(net))
    net[0].weight.data *= 2  # so the chip is new again
    assert_close(rebuilt(read_conductances(net)["0"], "present"), output(net))


@pytest.mark.parametrize("form", ["dict", "values.safetensors", "folder"])
@pytest.mark.parametrize(
    "chip",
    [
        Crossbar(rows=3, cols=2),
        Crossbar(wires=Wires(99, 99, g_max=70, programming="through"), weight_bits=6, slices=2, mapping="offset"),
    ],
    ids=["plain", "sliced"],
)
def test_one_chips_conductances_make_another_that_chip(chip, form, tmp_path):
    first, second = build(chip), build(chip)
    ann.hardware.program(first, seed=1)
    values = read_conductances(first)
    if form != "dict":
        values.save(tmp_path / form)
    assert not torch.allclose(output(second), output(first))
    write_conductances(second, values if form == "dict" else tmp_path / form)
    assert_close(output(second), output(first))
    (third := build(chip)).load_state_dict(second.state_dict())
    ann.save(second, tmp_path / "saved")
    for twin in third, copy.deepcopy(second), ann.load(tmp_path / "saved", build(chip).source, X):
        assert torch.equal(output(twin), output(second)) and "measured" in str(twin.summary())


def test_what_is_left_out_stays_and_a_chip_without_devices_takes_them_too():
    net, expected = build(Crossbar.ideal(rows=3, cols=2)), build().source(X).detach()
    for tile, (row, column) in (0, (0, 0)), (3, (3, 2)):
        tiles = read_conductances(net)["0"]
        present = torch.full_like(tiles[tile]["present"], torch.nan)
        present[:, 0, 0] = torch.tensor([20.0, 15.0])
        write_conductances(net, {"0": [{"present": present.numpy()} if at == tile else None for at in range(4)]})
        expected[row, column] = 0.2 * tiles[tile]["scale"][0]
        assert_close(output(net), expected)


def halved(net):
    values = read_conductances(net)
    for tile in values["0"]:
        tile["present"] = tile["target"] / 2
    return values


def test_measured_values_last_until_program_and_never_serve_other_weights():
    net = build()
    simulated, state = output(net), copy.deepcopy(net.state_dict())
    write_conductances(net, values := halved(net))
    ann.analysis.sensitivity(net, lambda net: output(net).sum(), progress=False)
    assert_close(output(net), net.source(X) / 2)
    with pytest.raises(ValueError, match="cannot be aged"):
        ann.hardware.drift(net, 99)
    for change in (
        lambda one: one[0].weight.data[0].neg_(),
        lambda one: one.splice(ann.param("0.weight"), ann.nn.GaussianNoise(0.1)),
        lambda one: ann.hardware.configure(one, mapping="offset"),
    ):
        change(other := copy.deepcopy(net))
        with pytest.raises(ann.GraphError, match=r"holds measured conductances.*program"):
            output(other)
    for undo in ann.hardware.program, lambda net: net.load_state_dict(state):
        write_conductances(net, values)
        undo(net)
        assert torch.equal(output(net), simulated)


def test_adapt_fits_its_gains_to_the_measured_devices():
    write_conductances(net := build(), halved(net))
    ann.hardware.adapt(net, [torch.randn(2048, 5)], progress=False)
    assert_close(output(net), net.source(X), rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda v: v.update(fc=v["0"]), "no crossbar 'fc'"),
        (lambda v: v["0"].pop(), "got 3 tiles.*its 4"),
        (lambda v: v["0"][1].update(present=v["0"][1]["present"].mT), r"shape \(2, 1, 3\)"),
        (lambda v: v["0"][1].pop("present"), 'no entry "present"'),
        (lambda v: v["0"][3]["present"][1, 1].fill_(-0.5), "-0.5 µS in plane 1, row 1, column 0"),
        (lambda v: v["0"][3]["present"].mul_(1e-6), "Give µS"),
        (lambda v: v["0"][3]["present"].mul_(1e3), "Give µS"),
        (lambda v: v["0"][2]["target"].mul_(0.9), "measured for other weights"),
    ],
)
def test_bad_values_are_named_and_change_nothing(spoil, words):
    net = build()
    before, values = output(net), halved(net)
    spoil(values)
    with pytest.raises(ValueError, match=words):
        write_conductances(net, values)
    assert torch.equal(output(net), before)


def test_files_as_a_lab_saves_them(tmp_path):
    read_conductances(net := build()).save(tmp_path)
    with pytest.raises(FileExistsError, match="may hold measurements"):
        read_conductances(net).save(tmp_path)
    with pytest.raises(ValueError, match="name a folder"):
        read_conductances(net).save(tmp_path / "g.csv")
    for file in tmp_path.glob("*.present.csv"):
        file.unlink()
    with pytest.raises(ValueError, match=r"no measured.*layer_0\.tile0\.plane0\.present\.csv"):
        write_conductances(net, tmp_path)
    wide, narrow = (tmp_path / f"layer_0.tile{tile}.plane1.present.csv" for tile in (2, 3))
    wide.write_text("Chip 7, 25 °C\r\nBL0;BL1\r\n1,5;2\r\n3;4,25\r\n;\r\n", "utf-16")
    narrow.write_text("G\n1,5\n2,25\n")
    before = read_conductances(net)["0"]
    write_conductances(net, tmp_path)
    after = read_conductances(net)["0"]
    assert [tile["present"][1].tolist() for tile in after[2:]] == [[[1.5, 2], [3, 4.25]], [[1.5], [2.25]]]
    assert torch.equal(after[2]["present"][0], before[2]["present"][0])
    wide.write_text("NaN,7\n8,nan\n")
    narrow.write_text("5.5,\n6,\n")
    write_conductances(net, tmp_path)
    assert [tile["present"][1].tolist() for tile in read_conductances(net)["0"][2:]] == [
        [[1.5, 7], [8, 4.25]],
        [[5.5], [6]],
    ]
    for text, words in ("0,1\n1,2\n3,4", "3 rows of numbers"), ("0,1,2\n1,3,4", "not two numbers|no line holds"):
        wide.write_text(text)
        with pytest.raises(ValueError, match=rf"tile2.*({words}).*without row or column numbers"):
            write_conductances(net, tmp_path)
    with pytest.raises(ValueError, match=r"no safetensors file.*their folder"):
        write_conductances(net, narrow)
    wide.rename(tmp_path / "layer_0.tile2.plane1.present (1).csv")
    with pytest.raises(ValueError, match=r"of no array.*tile2\.plane1\.present\.csv"):
        write_conductances(net, tmp_path)


def test_the_picture_shows_each_weights_error_and_the_tiles():
    net = build(Crossbar.ideal(rows=3, cols=2, wires=Wires(999, 999), mapping="offset"))
    weights, errors = ann.analysis.draw_tiles(net, "0").axes[:2]
    w = net[0].weight.detach().T
    scale = torch.cat([part.abs().amax(0).expand_as(part) for part in w.split(3)])
    assert_close(torch.tensor(errors.images[0].get_array().data), (output(net) - w) * w.sign() / scale)
    assert_close(torch.tensor(weights.images[0].get_array().data), w / scale)
    assert len(errors.lines) == 2
    with pytest.raises(ann.GraphError, match="read_phases"):
        read_conductances(build(ann.hardware.RingBank()))


def test_what_would_pass_the_measured_devices_by_is_refused():
    write_conductances(net := build(), read_conductances(net))
    with pytest.raises(ValueError, match=r"measured conductances, but evaluate_chips.*program"):
        ann.hardware.evaluate_chips(net, lambda net: net(X).sum(), chips=1, progress=False)
    with pytest.raises(ValueError, match=r"measured conductances, but sensitivity.*program"):
        ann.analysis.sensitivity(net, lambda net: net(X).sum(), by="effect", progress=False)


def test_an_old_chips_measurements_are_compensated_at_the_age_that_they_are_written_at():
    chip = Crossbar.ideal(device=PCM(), drift_compensation=True)
    ann.hardware.drift(old := build(chip), 3e7)
    ann.hardware.drift(net := build(chip), 3e7)
    write_conductances(net, read_conductances(old))
    assert_close(output(net), output(old))
    with pytest.raises(ValueError, match=r"program.*then drift, and then write"):
        ann.hardware.drift(net, 4e7)


def test_adapt_keeps_the_weights_that_the_lab_has_programmed():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 16)), torch.randn(256, 32) * torch.logspace(-1, 1, 32) + 3
    net = ann.convert(model, Crossbar(), x).eval()
    plain = read_conductances(net)["0"][0]["target"]
    ann.hardware.adapt(net, [x], progress=False)
    assert not torch.allclose(read_conductances(net)["0"][0]["target"], plain)
    errors, (tile,) = [(net(x) - model(x)).norm()], (values := read_conductances(net))["0"]
    tile["present"] *= 0.5
    write_conductances(net, values)
    errors.append((net(x) - model(x)).norm())
    ann.hardware.adapt(net, [x], progress=False)
    assert (net(x) - model(x)).norm() < 2 * errors[0] < errors[1] / 2
    assert torch.equal(read_conductances(net)["0"][0]["target"], tile["target"])


@pytest.mark.filterwarnings("ignore:.*clip_sigma")
def test_a_computed_weight_is_exported_as_it_was_clipped():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 3, bias=False))
    prune.l1_unstructured(model[0], "weight", 0.5)
    net = ann.convert(model, Crossbar.ideal(clip_sigma=1.5, weight_bits=12), X)
    net(X).sum().backward()
    torch.optim.SGD(net.parameters(), 0.0).step()
    expected = output(net.eval())
    assert not torch.allclose(expected, model(X), atol=0.01)
    assert_close(rebuilt((values := read_conductances(net))["0"], "present"), expected)
    write_conductances(net, values)
    assert_close(output(net), expected)


def test_the_summary_counts_the_arrays_of_a_depthwise_convolution():
    net = ann.convert(
        nn.Sequential(nn.Conv2d(4, 8, 3, groups=4)), Crossbar(wires=Wires(), cols=3), torch.ones(1, 4, 3, 3)
    )
    assert len(read_conductances(net)["0"]) == 4
    assert "4 of 9 × 2" in str(net.summary())

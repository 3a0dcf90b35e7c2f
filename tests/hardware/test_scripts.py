"""The hardware examples and benchmarks, at a tiny size."""

import runpy
from pathlib import Path

import pytest
from PIL import Image

from analognn.kernels import use_backend

ROOT = Path(__file__).parents[2]
# The mean and the standard deviation that aihwkit 1.1.0's PCMLikeNoiseModel.apply_noise gives.
AIHWKIT = {("1 s", 0.1): (0.0954, 0.0254), ("1 hour", 0.5): (0.3852, 0.0425), ("1 year", 1.0): (0.4988, 0.0660)}


def run(script, *arguments):
    with use_backend("torch"):
        return runpy.run_path(str(ROOT / script))["main"](list(map(str, arguments)))


@pytest.mark.parametrize(("name", "lines"), [("accuracy_over_time", 9), ("compare_chips", 7)])
def test_an_example_prints_its_figures_and_draws_them(name, lines, tmp_path, capsys):
    run(f"examples/{name}.py", "--epochs", 1, "--chips", 1, "--out", tmp_path / "plot.png")
    assert len(capsys.readouterr().out.splitlines()) == lines
    with Image.open(tmp_path / "plot.png") as picture:
        assert len(picture.getcolors(2**24)) > 50


def test_a_network_trained_for_pcm_still_reads_digits_after_a_year():
    assert run("benchmarks/chip_accuracy.py", "--epochs", 6, "--chips", 2, "--seeds", 1)[-1][1] > 85


def test_pcm_weights_have_the_statistics_that_aihwkit_gives():
    rows = run("benchmarks/pcm_statistics.py", "--alone", "--weights", 20_000)
    found = {(row["age"], row["weight"]): (float(row["mean"]), float(row["std"])) for row in rows}
    for key, expected in AIHWKIT.items():
        assert found[key] == pytest.approx(expected, rel=0.03)


def test_a_convolutional_network_learns_on_its_chip():
    rows = runpy.run_path(str(ROOT / "examples/train_on_chip.py"))["main"](["--epochs", "2"])
    accuracy = {name: new for name, new, *_ in rows}
    assert min(accuracy["Tiki-Taka"], accuracy["TTv2"]) > max(70, accuracy["Pulsed SGD"])


def test_the_cost_model_is_within_a_quarter_of_two_measured_chips():
    rows = run("benchmarks/cost_validation.py")
    assert len(rows) == 8 and max(abs(row[key]) for row in rows for key in ("off by", "time off by")) < 0.25


def test_the_energy_examples_compare_their_designs(tmp_path):
    pictures = [("--out", tmp_path / name) for name in ("chips.png", "bits.png")]
    rows = run("examples/compare_energy.py", "--epochs", 1, "--hidden", 8, "--chips", 1, *pictures[0])
    crossbar, hermes, heaters, mems, rings = (row[3] for row in rows)
    assert crossbar < hermes and crossbar < rings < mems < heaters
    sizes = "--trials", 2, "--search-images", 4, "--test-images", 16
    searched, uniform = run("examples/search_converter_bits.py", *sizes, *pictures[1])
    assert searched[0][0] <= uniform[0][0] < uniform[-1][0] and all(path.stat().st_size for _, path in pictures)

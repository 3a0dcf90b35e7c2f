"""A run's cost: in its metrics, its report, a sweep's tables, and from `analognn cost`."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import analognn as ann
from analognn.experiment import load_data, load_run

RUN = """
analysis = false
data = {train_images = 64, test_images = 8}
model.hidden = [16]
training.epochs = 1
evaluation.chips = 0
"""


def test_a_run_stores_and_prints_the_cost_of_one_image(study):
    stored = study.finish(RUN + 'hardware.name = "pcm"')["cost"]
    x = load_data("digits").test.subset(8)[:][0]
    assert stored["energy"] == pytest.approx(ann.hardware.cost(load_run("run"), x).energy / 8, rel=1e-6, abs=0)
    printed = study("cost", "run").out
    assert f"For each sample: {1e12 * stored['energy']:.4g} pJ" in printed and "No overhead" in printed

    assert study("report", "run").status == 0
    page = Path("run/report.html").read_text("utf-8")
    assert 'id="cost-components"' in page and "compare designs" in page and page.count("<svg") == 3

    Path("own.toml").write_text('preset = "hermes"\noverhead_power = 2e-3')
    assert "overhead of 78.97 mW" in study("cost", "run", "--technology", "hermes").out
    assert "overhead of 2 mW" in study("cost", "run", "--technology", "own.toml").out
    study("cost", "run", "--technology", "hermis").refused('Did you mean "hermes"')
    Path("own.toml").write_text("read_time = 10")
    study("cost", "run", "--technology", "own.toml").refused("own.toml", "read_time")
    study("cost", ".").refused("holds no run")

    metrics = study.metrics()
    Path("run/metrics.json").write_text(json.dumps(metrics | {"cost": {"layers": 3}}))
    study("cost", "run").refused("not as analognn wrote it")
    del metrics["cost"]
    Path("run/metrics.json").write_text(json.dumps(metrics))
    assert study("cost", "run").out == printed


def test_a_run_of_the_first_release_is_measured_from_its_checkpoint(study):
    Path("old").mkdir()
    shutil.copy(Path(__file__).parent / "format1.pt", "old/checkpoint.pt")
    result = study("cost", "old")
    assert result.status == 0 and "fc1" in result.out and "compare designs" in result.out


def test_own_code_is_loaded_only_when_it_is_trusted(study):
    stored = study.finish(RUN.replace("model.hidden = [16]", 'model.name = "nets:fixed"') + 'hardware.name = "digital"')
    assert stored["cost"]["energy"] == pytest.approx(640 * 0.23e-12, abs=0)
    study("cost", "run", "--technology", "hermes").refused("--trust-model")
    assert "1.282 pJ each" in study("cost", "run", "--technology", "hermes", "--trust-model").out


def test_a_sweep_has_the_energy_in_its_tables_and_draws_it(study):
    Path("s.toml").write_text(RUN + 'grid.hardware.name = ["ring", "signal-chain", "digital"]')
    result = study("sweep", "s.toml", "--out", "out", "--jobs", 1)
    results, summary = (
        list(csv.DictReader(Path("out", f"{n}.csv").read_text().splitlines())) for n in ("results", "summary")
    )
    energy = study.metrics(f"out/{results[0]['folder']}")["cost"]["energy"]
    for ring, chain, digital in results, summary:
        assert "adc_bits is off, and is counted as 8" in ring["cost_note"]
        assert "allowance of 230 fJ" in digital["cost_note"] and not digital.get("area")
        assert float(ring["energy"]) == energy and "No overhead" in ring["cost_note"]
        assert chain["energy"] == "" and "no cost model for SignalChain" in chain["cost_note"]
    assert f"{1e9 * energy:.4g} nJ" in result.out and "unknown" in result.out and "compare designs" in result.out
    assert "allowance of 230 fJ" in result.out and "cost_note in summary.csv" in result.out
    assert Path("out/energy.png").read_bytes().startswith(b"\x89PNG")

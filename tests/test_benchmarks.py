"""The speed benchmarks run, and their contenders do the same work. No time is asserted."""

import importlib
import re
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    return importlib.import_module


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:To copy construct")
@pytest.mark.parametrize("contender", ["hand-written", "AnalogVNN", "AnalogVNN with torch's layers"])
def test_a_contender_simulates_the_same_signal_chain(contender, load):
    workloads, speed = load("workloads"), load("speed")
    outputs = []
    for build in workloads.ours(speed.SignalChain(), speed.ADAM), speed.PEERS[contender][1]:
        model, x, _ = workloads.workload("mlp", batch=4)
        net = build(model, x)[0]
        outputs.append(torch.stack([net(x).detach() for _ in range(60)]))
    assert outputs[0].std(0).mean().item() == pytest.approx(outputs[1].std(0).mean().item(), rel=0.1)
    assert (outputs[0].mean(0) - outputs[1].mean(0)).abs().mean() < 0.3 * outputs[0].std(0).mean()


def test_the_speed_table_has_a_row_for_each_chip(load, capsys):
    load("speed").main(["--parts", "training", "--models", "mlp", "--rounds", "2", "--alone", "--devices", "cpu"])
    assert capsys.readouterr().out.count("| mlp") == 7


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_scaling_benchmark_reports_each_stage(load, capsys):
    load("scaling").main(["--nodes", "10", "--steps", "40", "--rounds", "1"])
    printed = capsys.readouterr().out
    assert printed.count("MiB") == 4 and all(f"| {stage}" in printed for stage in ("record", "edit", "compile"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:To copy construct")
def test_a_contender_that_skips_its_backward_pass_is_caught(load):
    workloads, analogvnn = load("workloads"), load("contenders").analogvnn

    def with_plain_backward(model, x):
        net, optimizer = analogvnn(model, x)
        del net.backpropagate
        return net, optimizer

    workloads.training_step(analogvnn, *workloads.workload("mlp"), check=True)
    with pytest.raises(RuntimeError, match="as they were"):
        workloads.training_step(with_plain_backward, *workloads.workload("mlp"), check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_wire_benchmark_compares_two_solvers_that_agree(load, capsys):
    load("wires").main(["--size", "16", "--rounds", "1"])
    assert float(re.search(r"differ by at most (\S+)", capsys.readouterr().out)[1]) < 1e-9


@pytest.mark.parametrize("model", ["mlp", "resnet18"])
def test_the_manual_gives_the_present_launch_counts(model, load):
    pytest.importorskip("triton")
    launches = load("launches")
    page = (Path(__file__).parent.parent / "docs/machines.md").read_text("utf-8")
    rows = {cells[1]: cells[2:] for line in page.splitlines() if len(cells := re.split(r" *\| *", line)) == 5}
    digital = launches.count(model).total()
    for label, (chip, dtype) in launches.CHIPS.items():
        added = launches.count(model, chip, dtype).total() - digital
        stated, base = (int(rows[row][model != "mlp"].split()[0]) for row in (label, "Digital"))
        assert added == stated - base, label


def test_the_on_chip_benchmark_has_a_row_for_each_method(load, capsys, tmp_path):
    options = ["--data", "digits", "--images", "30", "--epochs", "1", "--seeds", "1"]
    load("on_chip").main([*options, "--plot", str(tmp_path / "curves.png")])
    assert capsys.readouterr().out.count("–") >= 9 and (tmp_path / "curves.png").exists()

"""The benchmark of published results, at a tiny size."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from analognn.kernels import use_backend

# What `published.py tile` gives for aihwkit 1.1.0, in percent.
AIHWKIT = [11.19, 13.47, 14.02, 15.63, 19.60, 11.19, 14.00]


@pytest.fixture(scope="module")
def published():
    with use_backend("torch"):
        yield SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "published.py")))


def first_figures(printed):
    rows = [line.split("|") for line in printed.splitlines() if line.startswith("|")][2:]
    return [float(row[2]) for row in rows]


def test_the_standard_tile_has_the_error_that_aihwkit_gives(published, capsys):
    published.main(["tile", "--seeds", "1", "--vectors", "50"])
    assert first_figures(capsys.readouterr().out) == pytest.approx(AIHWKIT, abs=0.6)


def test_each_method_has_a_row_and_backpropagation_learns(published, capsys):
    published.main(["alignment", "--data", "digits", "--width", "400", "--epochs", "1", "--seeds", "1"])
    errors = first_figures(capsys.readouterr().out)
    assert len(errors) == 3 and errors[0] < 60  # from zero, the others need more than these 23 steps


@pytest.mark.parametrize("method", ["Feedback alignment", "Direct feedback alignment"])
def test_feedback_reaches_the_first_layer_where_backpropagation_meets_zero_weights(published, method):
    net = published.network(method, x := torch.rand(4, 6), width=8)
    fed_back, true = (torch.autograd.grad(one(x).sum(), net.source[0].weight)[0] for one in (net, net.source))
    assert fed_back.all() and not true.any()

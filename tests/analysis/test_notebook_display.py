"""What IPython's own formatter makes of each result, as the last expression of a cell."""

import copy
import pickle

import pytest
import torch
from bs4 import BeautifulSoup
from IPython.core.formatters import DisplayFormatter
from torch import nn

import analognn as ann
from analognn.analysis import diagnose, draw, draw_tiles, report, sensitivity
from analognn.analysis.drawing import framing
from analognn.hardware import Crossbar, adapt, calibrate, configure, cost, search

X = torch.linspace(-2, 2, 32).reshape(8, 4)
NAMES = ["<img src=x onerror=alert(1)>", '"&lt;</td>', "$a$ größe\x01", "007"]


@pytest.fixture(autouse=True)
def _no_kernels():
    with ann.kernels.use_backend("torch"):
        yield


def chain(names):
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(4, 4))
    return model


def converted(names=NAMES):
    net = ann.convert(chain(names), Crossbar(), X).eval()
    calibrate(net, [X])
    return net


def score(net):
    return -(net(X) - net.source(X)).norm()


def shown(result):
    return DisplayFormatter().format(result)[0]


def parsed(result):
    return BeautifulSoup(shown(result)["text/html"], "html.parser")


def cells(page):
    return [[cell.text for cell in row.find_all("td")] for row in page.select("tbody tr")]


RESULTS = {
    "summary": lambda net: net.summary(),
    "diagnosis": lambda net: diagnose(net, torch.sum, X),
    "ranking": lambda net: sensitivity(net, score, progress=False),
    "cost": lambda net: cost(net, X),
    "front": lambda net: search(net, score, X, {"adc_bits": [4, 8]}, trials=2, progress=False),
    "adapt": lambda net: adapt(net, [X], progress=False),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_a_table_has_the_printed_words_and_figures_and_names_stay_text(kind):
    result = RESULTS[kind](converted())
    page = parsed(result)
    assert shown(result)["text/plain"] == str(result) == repr(result)
    printed = [word for word in str(result).replace("\x01", "\\x01").split() if set(word) != {"-"}]
    assert page.get_text(" ").split() == printed and cells(page)
    assert {tag.name for tag in page.find_all()} <= {"div", "table", "thead", "tbody", "tr", "th", "td", "p", "br"}
    assert "mathjax_ignore" in page.div["class"]
    if kind not in ("front", "adapt"):
        assert {name.replace("\x01", "\\x01") for name in NAMES} <= {row[0] for row in cells(page)}


def test_a_network_shows_its_summary_and_is_left_as_it_was():
    net = ann.convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), Crossbar(), X).eval()
    net.splice(ann.after("0"), ann.nn.GaussianNoise(0.25), ann.nn.Clamp())
    net.train()  # so that it must be recorded again
    state, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    assert shown(net) == shown(net.summary()) and "GaussianNoise(std=0.25)" in parsed(net).text
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(torch.get_rng_state(), generator) and repr(net).startswith("Network(")


def test_a_network_that_no_longer_runs_still_shows_and_says_why():
    net = ann.record(model := chain(["a", "b"]), X)
    model.b = nn.Linear(5, 4)
    (text,) = shown(net).values()
    assert "in_features=5" in text and "There is no summary" in text


def test_a_long_table_is_shortened_but_keeps_its_worst_row():
    net = converted([f"fc{number}" for number in range(45)])
    configure(net, only="fc22", out_bound=0.001)
    layers = diagnose(net, None, X)
    for result in net, layers, cost(net, X):
        names = [row[0] for row in cells(parsed(result))]
        assert {"fc0", "…", "fc44"} <= set(names) and "fc21" not in names
        assert all("This is shortened" in text and "fc21 " not in text for text in shown(result).values())
    (marked,) = parsed(layers).select("tr[style]")
    assert marked.td.text == layers.weakest.layer == "fc22" and "fc21" in str(layers)
    assert len(shown(net.schedule)["text/plain"].splitlines()) < 45 < len(repr(net.schedule).splitlines())


def test_a_very_long_name_is_cut():
    net = ann.record(chain(["a" * 100_000]), X)
    assert all(len(text) < 50_000 for result in (net, net.schedule) for text in shown(result).values())


def test_a_short_schedule_and_a_data_set_show_as_text():
    schedule = converted(["fc"]).schedule
    assert shown(schedule) == {"text/plain": repr(schedule)}
    data = ann.experiment.load_data("digits")
    assert shown(data) == {"text/plain": "<Data 'digits': 1,438 training and 359 test images in 10 classes>"}


def test_texts_are_still_texts():
    net = converted()
    for text in net.summary(), report(diagnose(net, None, X)):
        restored = pickle.loads(pickle.dumps(text))
        assert isinstance(text, str) and restored == text == "".join(text) and shown(restored) == shown(text)


def test_a_page_shows_in_a_frame_of_its_own_unless_it_is_too_large(monkeypatch):
    step = ann.explain(converted(), torch.sum, X)
    page = report(step, title='"><b>')
    for result, text in (page, page), (step, step.to_html()):
        (frame,) = parsed(result).find_all()
        assert frame.name == "iframe" and frame["srcdoc"] == text and frame["sandbox"] == ["allow-scripts"]
        assert len(shown(result)["text/plain"]) < 100
    monkeypatch.setattr(framing, "MAX_CHARACTERS", 1000)
    for result in page, step:
        (text,) = shown(result).values()
        assert "too large for a notebook" in text


def test_pictures_show_without_pyplot():
    net = converted(["fc"])
    assert shown(draw_tiles(net, "fc"))["image/png"][:4] in (b"\x89PNG", "iVBO")  # older IPython keeps it as bytes
    assert " at 0x" not in shown(draw(net))["text/plain"]

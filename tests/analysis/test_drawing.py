"""DOT, pages and TensorBoard events, read back with the tools that they are for."""

import json
import shutil
import subprocess
import xml.etree.ElementTree as ET
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import analognn as ann
from analognn.analysis import diagnose, draw, report
from analognn.cli import main
from analognn.experiment import build_model
from tests.graph.helpers import mlp

X = torch.linspace(-2, 2, 12).reshape(3, 4)
NASTY = ["<script>alert(1)</script>", '"];n9[label="x', "a\\Nb\\", "<b>&lt;", "{a|b}:c/^d", "größe\x01"]
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def edited():
    net = ann.convert(mlp(), ann.hardware.SignalChain(), X)
    net.splice(ann.after("fc1"), ann.nn.GaussianNoise(0.25))
    net.set_backward("act2", ann.nn.IdentityRule())
    net.detach(ann.before("fc2"))
    net.route(ann.after("fc3"), ann.after("act"), nn.Linear(3, 6))
    return net


def nasty():
    model = nn.Sequential()
    for name in NASTY:
        model.add_module(name, nn.Linear(4, 4))
    return ann.convert(model, ann.hardware.SignalChain(), X)


def texts(svg):
    return [element.text for element in ET.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def graph_def(folder):
    events = EventAccumulator(str(folder))
    return {node.name: node for node in events.Reload().Graph().node}


def test_tensorboard_gets_both_graphs_with_groups_shapes_and_settings(tmp_path):
    ann.write_tensorboard(net := edited(), tmp_path)
    forward, backward = graph_def(tmp_path / "forward"), graph_def(tmp_path / "backward")
    for nodes, graph in (forward, net.forward_graph), (backward, net.backward_graph):
        known_as = {name: node.attr["node"].s.decode() for name, node in nodes.items()}
        edges = [(known_as[given.split(":")[0]], known_as[name]) for name in nodes for given in nodes[name].input]
        outer = [name for name in nodes if "/inside " not in name]
        assert sorted(known_as[name] for name in outer) == sorted(graph)
        assert sorted(edge for edge in edges if set(edge) <= set(graph)) == sorted(graph.edges())
    noise = forward["fc1/GaussianNoise after"]
    assert b"std=0.25" in noise.attr["settings"].s and noise.input == ["fc1/Linear on SignalChain"]
    assert [dim.size for dim in noise.attr["_output_shapes"].list.shape[0].dim] == [3, 6]
    assert {"rule IdentityRule", "route Linear", "stop"} <= {node.op for node in backward.values()}


def test_odd_names_leave_the_tensorboard_graph_whole(tmp_path):
    ann.write_tensorboard(net := nasty(), tmp_path)
    nodes = graph_def(tmp_path / "forward")
    assert len([name for name in nodes if "/inside " not in name]) == len(net.forward_graph)
    assert all(set(node.input) <= set(nodes) for node in nodes.values())


def upstream(nodes, name):
    """The last part of each name, along the first inputs."""
    return [name.rpartition("/")[2], *(upstream(nodes, nodes[name].input[0]) if nodes[name].input else [])]


def test_a_converted_layer_opens_in_tensorboard_and_in_a_picture(tmp_path):
    net = ann.convert(mlp(), ann.hardware.Crossbar(read_noise=0), X)
    net.splice(ann.on_chip("fc2", "sums"), nn.Softsign())
    net.splice(ann.grad(ann.on_chip("fc2", "inputs")), nn.Hardtanh())
    ann.write_tensorboard(net, tmp_path)
    forward, backward = graph_def(tmp_path / "forward"), graph_def(tmp_path / "backward")
    stages = ["ADC", "noise", "IRDrop", "spliced at sums", "array", "DAC", "inputs"]
    assert upstream(forward, forward["fc2/Linear on Crossbar"].input[-1]) == stages
    assert upstream(backward, "fc2/inside fc2/inputs")[:4] == ["inputs", "DAC", "spliced at inputs", "array"]
    assert "fc2" in net.forward_graph and "ADC" not in draw(net).dot
    for picture in draw(net, block="fc2"), draw(net, fold=False):
        assert all(word in picture.dot for word in [*stages, "Softsign", "bound=10"]) and "Hardtanh" not in picture.dot
    assert "Hardtanh" in draw(net, backward=True, block="fc2").dot
    assert "PCM(" in draw(net.eval(), block="fc2").dot


@pytest.mark.parametrize("chip", [ann.hardware.MZIMesh(size=4), ann.hardware.RingBank()], ids=["mesh", "rings"])
def test_a_photonic_layer_opens_too(chip):
    dot = draw(ann.convert(mlp(), chip, X), block="fc1").dot
    assert all(word in dot for word in ("DAC", "array", "DetectorNoise"))


@needs_dot
def test_a_picture_shows_the_edits_and_saves(tmp_path):
    net = edited()
    forward = texts(draw(net)._repr_mimebundle_()["image/svg+xml"])
    assert {"GaussianNoise(std=0.25)", "on SignalChain", " 3×6 detached"} <= set(forward)
    assert {"rule: IdentityRule()", "stop(before(fc2))"} <= set(texts(draw(net, backward=True).to_svg()))
    draw(net).save(tmp_path / "graph.dot")
    draw(net).save(tmp_path / "graph.PNG")
    assert texts(subprocess.check_output(["dot", "-Tsvg", tmp_path / "graph.dot"])) == forward
    assert (tmp_path / "graph.PNG").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match=r"\.svg"):
        draw(net).save(tmp_path / "graph.txt")


@needs_dot
def test_names_stay_text_in_dot():
    assert {name.replace("\x01", "\\x01") for name in NASTY} <= set(texts(draw(nasty()).to_svg()))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key in ("src", "href", "xlink:href") and value[0] != "#"]

    def handle_data(self, data):
        self.text.append(data)


def test_names_stay_text_in_a_page_that_needs_nothing_else():
    net = nasty()
    page = Page(report(ann.explain(net, torch.sum, X), diagnose(net, torch.sum, X), title="<i>title"))
    assert page.tags.count("script") == 1 and "i" not in page.tags and not page.links
    assert {"<i>title", *NASTY[:-1]} <= set(page.text)


def test_without_graphviz_the_page_has_the_rest_and_says_what_to_install(monkeypatch):
    explanation = ann.explain(net := edited(), torch.sum, X)
    monkeypatch.setenv("PATH", "")
    text = " ".join(Page(explanation.to_html()).text)
    assert "Install Graphviz" in text and "custom rule IdentityRule" in text
    assert "Install Graphviz" in draw(net)._repr_mimebundle_()["text/plain"] and draw(net).dot.startswith("digraph")


def test_the_blocks_of_a_resnet_fold_and_open():
    net = ann.record(build_model("resnet18", (3, 8, 8)), torch.zeros(2, 3, 8, 8))
    assert draw(net).dot.count("BasicBlock") == 8 and draw(net).dot.count("shape=") < 25
    assert draw(net, fold=False).dot.count("shape=") == len(net.forward_graph)
    assert "layer2.0.downsample.0" in draw(net, block="layer2.0").dot
    with pytest.raises(ann.GraphError, match=r'"layer1\.0"'):
        draw(net, block="layer1")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name in ("true", "false"):
        (folder / "run.toml").write_text(f'analysis = {name}\nhardware = "pcm"\ntraining.epochs = 2')
        assert main(["train", str(folder / "run.toml"), "--out", str(folder / name)]) == 0
    return folder


def test_a_run_logs_graphs_histograms_and_sites_and_is_not_changed_by_that(runs):
    tags = EventAccumulator(str(runs / "true")).Reload().Tags()
    assert {"snr_db/after(fc2)", "snr_db/before(fc3)", "clipped/fc1 inputs.1 Quantize"} <= set(tags["scalars"])
    assert {"weights/fc1.weight", "signals/after(fc1)"} <= set(tags["histograms"])
    assert graph_def(runs / "true/forward") and graph_def(runs / "true/backward")
    watched, plain = (torch.load(runs / name / "checkpoint.pt")["network"] for name in ("true", "false"))
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)


def test_the_report_of_a_run(runs, capsys):
    assert main(["report", str(runs / "true")]) == main(["report", str(runs / "false")]) == 0
    full, bare = ((runs / name / "report.html").read_text(encoding="utf-8") for name in ("true", "false"))
    assert all(f'id="{part}"' in full for part in ("curves", "layers", "sensitivity", "records"))
    assert not Page(full).links and 'id="curves"' in bare and "analysis = true" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metrics.json", None, "holds no metrics.json"),
        ("metrics.json", '{"history": [', "damaged"),
        ("metrics.json", '{"finished": true, "history": [{}]}', "not as analognn wrote it"),
        ("analysis.json", json.dumps({"format": 2}), "Upgrade"),
        ("analysis.json", json.dumps({"step": {"graphs": 3}}), "not as analognn wrote it"),
    ],
)
def test_a_bad_run_folder_gets_one_message(file, content, message, runs, tmp_path, capsys):
    folder = shutil.copytree(runs / "true", tmp_path / "run")
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)
    assert main(["report", str(folder)]) == 2 and message in capsys.readouterr().err


def test_the_files_of_a_run_in_format_1_give_a_whole_report(tmp_path):
    assert main(["report", str(Path(__file__).with_name("run_format1")), "--out", str(tmp_path / "old.html")]) == 0
    text = " ".join(Page((tmp_path / "old.html").read_text(encoding="utf-8")).text)
    assert all(words in text for words in ("adds most error", "All digital", "To fc1.weight", "Epoch"))


def test_a_failed_analysis_does_not_stop_the_run_and_the_report_says_why(tmp_path, monkeypatch, capsys):
    def broken(*_):
        raise KeyError("no such layer")

    monkeypatch.setattr(ann.analysis, "diagnose", broken)
    with pytest.warns(UserWarning, match="Training goes on"):
        assert main(["train", "--epochs", "2", "--out", str(tmp_path)]) == 0
    assert main(["report", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "Test accuracy" in printed and "no such layer" in printed

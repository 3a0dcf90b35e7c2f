"""A real TensorBoard server on loopback, and the report, in headless Chromium."""

import itertools
import re
import shutil
import subprocess
import sys

import pytest
import torch

import analognn as ann
from analognn.experiment import build_model

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not (shutil.which("chromium") and shutil.which("dot")), reason="needs Chromium and dot")
X = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
TOP = "node => node.getBoundingClientRect().top"
expect = playwright.expect


def converted(name):
    net = ann.convert(build_model(name, X.shape[1:]), ann.hardware.SignalChain(), X)
    net.splice(ann.grad(ann.after(torch.nn.Linear)), ann.precision.Quantize(8, "max"))
    return net


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        # No name resolves, so nothing can reach beyond this machine.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-background-networking"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1300, "height": 900})
    page.set_default_timeout(60_000)
    yield page
    page.close()


@pytest.fixture(scope="module")
def tensorboard(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    for name in ("mlp", "resnet18"):
        ann.write_tensorboard(converted(name), logs / name)
    options = ["--logdir", logs, "--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    with subprocess.Popen(
        [sys.executable, "-m", "tensorboard.main", *options], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
        finally:
            server.kill()


def show_graph(page, address, run):
    for _ in range(100):  # the server reads the runs after it has started
        if len(page.request.get(f"{address}/data/plugin/graphs/info").json()) == 4:
            break
        page.wait_for_timeout(200)
    page.goto(f"{address}/#graphs")
    page.locator("g.node[data-name='output']").wait_for()
    page.locator(".runs-row paper-dropdown-menu").first.click()
    page.locator("paper-item:visible", has_text=run).click()


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("model", "groups"), [("mlp", ["fc1", "fc2", "fc3"]), ("resnet18", ["layer1", "layer4", "fc"])]
)
def test_tensorboard_draws_both_graphs(model, groups, direction, tensorboard, page):
    show_graph(page, tensorboard, f"{model}/{direction}")
    # TensorBoard draws from the bottom up, so the order of the layers tells which graph is on the page.
    names = [*groups, "output"][:: 1 if direction == "forward" else -1]
    for _ in range(200):
        tops = [page.locator(f"g.node[data-name='{name}']").evaluate(TOP) for name in names]
        if all(lower > upper + 20 for lower, upper in itertools.pairwise(tops)):
            break
        page.wait_for_timeout(200)
    else:
        pytest.fail(f"{names} are drawn at {tops}")
    assert page.locator("g.edge").count() >= 5
    page.locator(f"g.node[data-name='{groups[-1]}'] > g.nodeshape").dblclick()
    inner = "Linear on SignalChain" if direction == "forward" else "Quantize grad after"
    page.locator(f"g.node[data-name='{groups[-1]}/{inner}']").wait_for()
    chip = f"{groups[-1]}/inside {groups[-1]}"
    page.locator(f"g.node[data-name='{chip}'] > g.nodeshape").dispatch_event("dblclick")
    page.locator(f"g.node[data-name='{chip}/ADC']").wait_for()


def test_a_click_in_the_report_opens_a_block_and_then_a_record(page, tmp_path):
    errors, requests = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    (file := tmp_path / "step.html").write_text(ann.explain(converted("resnet18"), torch.sum, X).to_html(), "utf-8")
    page.goto(file.as_uri())
    page.locator("g.node:visible", has_text="layer2.0").click()
    page.locator("g.node:visible", has_text=re.compile(r"layer2\.0\.conv1\s*Conv2d")).click()
    record = page.locator(".record:visible")
    expect(record.locator("h3")).to_have_text("layer2.0.conv1")
    expect(record).to_contain_text("To layer2.0.conv1.weight")
    expect(record).to_contain_text("on_chip(layer2.0.conv1, sums)")
    page.get_by_role("button", name="Open layer2.0.conv1", exact=True).click()
    expect(page.locator(".view:visible")).to_contain_text("ADC")
    page.get_by_role("button", name="Backward").click()
    page.locator("g.node:visible", has_text="Quantize").click()
    expect(record).to_contain_text("passed through Quantize")
    assert errors == [] and requests == [file.as_uri()]
